"""The rules of `make lint` that ruff and import-linter cannot state. It prints each breach, and then exits with 1."""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import grimp

PACKAGE = Path("fmha_ref")
MOST_USES_OF_ANY = 150

ATTENTION = "attention softmax seqlen seqlens hdim lse dq dk dv query queries causal varlen gqa"
FAMILIES = "ck aiter flashattention flash"
UNKNOWN_WORDS = {  # what each package may not know, in its names, strings or comments
    "gpu": f"{ATTENTION} {FAMILIES}",
    "atomics": f"{ATTENTION} {FAMILIES}",
    "backends": FAMILIES,
    "verify": FAMILIES,
}


def circles_of_imports() -> Iterator[str]:
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(PACKAGE.name, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            yield f"a circle of imports: {' -> '.join(circle)}"
            imports[circle[0]].remove(circle[1])


def unknown_words(path: Path, source: str) -> Iterator[str]:
    """Underscores and capitals divide words, so `dq_acc` holds the word `dq` and `CkTree` the word `ck`."""
    package = path.parts[1]
    unknown = set(UNKNOWN_WORDS.get(package, "").split())
    for number, line in enumerate(source.splitlines(), start=1):
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", line)}
        if words & unknown:
            yield f"{path}:{number}: {package}/ may not know {', '.join(sorted(words & unknown))}"


def comparisons_with_years(path: Path, tree: ast.Module) -> Iterator[str]:
    """A release is a row of named behaviours, and code asks for the behaviour."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.MatchValue) and _has_year(node):
            yield f"{path}:{node.lineno}: a comparison with a year; name the behaviour in the release's record"


def _has_year(node: ast.AST) -> bool:
    """Whether the node is a year, or holds one as an operand or in a literal collection."""
    if isinstance(node, ast.Constant):
        return re.fullmatch(r"20[23]\d", str(node.value)) is not None
    if isinstance(node, ast.Compare | ast.MatchValue | ast.Tuple | ast.List | ast.Set):
        return any(_has_year(child) for child in ast.iter_child_nodes(node))
    return False


def uses_of_any(tree: ast.Module) -> int:
    """Count every mention in code, the import included."""
    names = [getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name")]
    return names.count("Any")


def breaches() -> Iterator[str]:
    """Check every rule on every file of the package."""
    yield from circles_of_imports()
    any_count = 0
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        tree = ast.parse(source)
        yield from unknown_words(path, source)
        yield from comparisons_with_years(path, tree)
        any_count += uses_of_any(tree)
    if any_count > MOST_USES_OF_ANY:
        yield f"Any occurs {any_count} times, and at most {MOST_USES_OF_ANY} are allowed"


if __name__ == "__main__":
    sys.exit("\n".join(breaches()) or 0)
