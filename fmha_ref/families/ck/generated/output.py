"""All that a tree's generator writes for one pass and one set of flags. It runs once, and the result is cached."""

import gzip
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fmha_ref.families.ck.generated import cpp
from fmha_ref.families.ck.instances import GeneratedKernel
from fmha_ref.families.ck.plans.tree import CkTree, UnknownTarget, instance_name
from fmha_ref.families.ck.releases import GeneratorFlags
from fmha_ref.families.plans.source_text import bare_cpp
from fmha_ref.gpu.store import digest, stored

_LAYOUT = "2"  # of the cached file
_ALIAS = re.compile(r"using (\w+) ?=\s?([^;]*);")


@dataclass(frozen=True)
class Generated:
    """The dispatcher, and the kernels by their traits. If the generator does not know the GPU, `refusal` says so."""

    dispatcher: cpp.Dispatcher
    kernels: dict[str, GeneratedKernel]
    refusal: str
    has_dispatcher: bool  # whether it wrote that file at all


def generated(tree: CkTree, api: str, targets: tuple[str, ...], flags: GeneratorFlags) -> Generated:
    """`api` is fwd or bwd. Raises DoesNotBuild if the generator fails."""
    optdim = ",".join(map(str, flags.optdim or (-1,)))
    options = [f"--api={api}", f"--receipt={flags.receipt}", f"--optdim={optdim}"]
    targets = targets if tree.takes_targets else ()

    def generate(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as out:
            try:
                tree.run_generator(targets, [*options, f"--output_dir={out}"])
                record = _read(Path(out))
            except UnknownTarget as error:
                record = {"functions": {}, "constants": {}, "kernels": {}, "uses": [], "refusal": str(error)}
        (folder / "generated.json.gz").write_bytes(gzip.compress(json.dumps(record, default=vars).encode(), 1))

    key = digest(_LAYOUT, tree.generator_digest, *targets, *options)
    notice = f"asking CK's generator what fmha_{api} dispatches (up to half a minute, once)"
    return _load(stored("ck-dispatch", key, generate, notice) / "generated.json.gz")


def _read(folder: Path) -> dict[str, object]:
    dispatcher = cpp.Dispatcher({}, {})
    has_dispatcher = False
    kernels: dict[str, tuple[str, str, int]] = {}
    uses: dict[str, int] = {}
    for file in sorted(folder.rglob("*.cpp")):
        code = bare_cpp(file.read_text("utf-8-sig", "replace"))
        if file.stem.endswith("_api"):
            dispatcher = cpp.parse(code)
            has_dispatcher = True
            continue
        includes = re.findall(r"^#include.*", code, re.MULTILINE)
        names = sorted(set(re.findall(r"[A-Za-z_]\w*", code)) - {"true", "false"})
        used = uses.setdefault("\n".join([*includes, " ".join(names)]), len(uses))
        for traits in _own_traits(code):
            kernels.setdefault(traits, (instance_name(file), digest(code), used))
    return {**vars(dispatcher), "kernels": kernels, "uses": list(uses), "has_dispatcher": has_dispatcher}


def _own_traits(code: str) -> Iterator[str]:
    aliases = dict(_ALIAS.findall(code))
    for text in aliases.values():
        if re.match(r"fmha_\w+_traits_ ?<", text):
            yield cpp.spelled_alike(re.sub(r"\w+", lambda word: aliases.get(word[0], word[0]), text))


@lru_cache(maxsize=16)
def _load(path: Path) -> Generated:
    def revive(fields: dict[str, Any]) -> object:
        return cpp.Block(**fields) if "is_else" in fields else fields

    record = json.loads(gzip.decompress(path.read_bytes()), object_hook=revive)
    kernels = {
        traits: GeneratedKernel(name, source_digest, record["uses"][used])
        for traits, (name, source_digest, used) in record["kernels"].items()
    }
    dispatcher = cpp.Dispatcher(record["functions"], record["constants"])
    return Generated(dispatcher, kernels, record.get("refusal", ""), record.get("has_dispatcher", False))
