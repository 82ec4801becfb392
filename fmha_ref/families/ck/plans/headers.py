"""Which of a tree's headers a kernel is made from. They decide whether it is rebuilt, and whether a change reaches it.

Every kernel includes every pipeline, through one header that lists them. But a pipeline is a template, and does
nothing unless it is named. So under pipeline/ and kernel/ a header counts only if a name that it defines is used.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fmha_ref.families.plans.source_text import bare_code, bare_cpp, until_edited
from fmha_ref.gpu.store import digest

INCLUDED_ONLY = 9  # the distance of a header that counts, though no chain of names leads to it
_TEMPLATES_ONLY = ("fmha/pipeline", "fmha/kernel")
_INCLUDE = re.compile(r'^# ?include ?["<](.*?)[">]', re.MULTILINE)
_DIRECTIVE = re.compile(r"^#(?:.*\\\n)*.*", re.MULTILINE)
_DEFINITION = re.compile(r"\b(?:struct|class|enum class|enum struct|enum|using|concept) (\w+)|(\w+) ?[(=]")
_NO_NAMES = {"void", "decltype", "sizeof", "static_assert", "typename", "class", "operator", "__attribute__", "defined"}


class Header(NamedTuple):
    """What a source file says to other files."""

    digest: str
    includes: tuple[str, ...]
    directives: str  # its lines for the preprocessor, which act even if no name is used
    defines: frozenset[str]
    mentions: frozenset[str]


def _scan(code: str) -> Header:
    directives = _DIRECTIVE.findall(code)
    macros = set(re.findall(r"^# ?define (\w+)", code, re.MULTILINE))
    macros -= set(re.findall(r"^# ?undef (\w+)", code, re.MULTILINE))  # those that the file keeps to itself
    names = {kind or other for kind, other in _DEFINITION.findall(_outside_bodies(_DIRECTIVE.sub("", code)))}
    return Header(
        digest=digest(code),
        includes=tuple(_INCLUDE.findall(code)),
        directives="\n".join(directives),
        defines=frozenset({*names, *macros} - _NO_NAMES),
        mentions=frozenset(re.findall(r"[A-Za-z_]\w*", code)),
    )


def _outside_bodies(code: str) -> str:
    """The code that lies directly in a namespace, without templates' parameters."""
    kept = []
    is_body: list[bool] = []  # for each open brace
    for text, brace in re.findall(r"([^{}]*)([{}]|\Z)", code):
        if not any(is_body):
            kept.append(text)
        if brace == "{":
            is_body.append(not re.search(r"\bnamespace[\w: ]*\s*$", text))
        elif is_body:
            is_body.pop()
    return re.sub(r"template ?<(?:[^<>]|<[^<>]*>)*>", "", ";".join(kept))


@until_edited
def _header(path: Path) -> Header:
    return _scan(bare_code(path))


class Headers:
    """The headers that one source includes, as they are now."""

    def __init__(self, source: str, folders: Sequence[Path]) -> None:
        self._source = _scan(bare_cpp(source))
        self._folders = folders
        self.included: dict[Path, Header] = {}
        self._include(self._source, folders[-1])
        self.distances = self._distances()  # for each header that counts, how many names lie between it and the source

    @property
    def digest(self) -> str:
        """A key for the source and all that it is made from. It is the same in another copy of the tree."""
        parts = (each.digest if path in self.distances else each.directives for path, each in self.included.items())
        return digest(self._source.digest, *parts)

    @property
    def digest_of_all(self) -> str:
        """A key that also changes with a header which is included and not used."""
        return digest(self._source.digest, *(each.digest for each in self.included.values()))

    def _include(self, header: Header, beside: Path) -> None:
        for name in header.includes:
            path = next((folder / name for folder in (*self._folders, beside) if (folder / name).is_file()), None)
            if path and path not in self.included:
                self.included[path] = _header(path)
                self._include(self.included[path], path.parent)

    def _distances(self) -> dict[Path, int]:
        definers: dict[str, list[Path]] = {}
        for path, header in self.included.items():
            for name in header.defines:
                definers.setdefault(name, []).append(path)
        found: dict[Path, int] = {}

        def follow(start: Iterator[tuple[Header, int]]) -> None:
            waiting = deque(start)
            while waiting:
                header, distance = waiting.popleft()
                for name in header.mentions & definers.keys():
                    for path in definers[name]:
                        if path not in found:
                            found[path] = min(distance, INCLUDED_ONLY)
                            waiting.append((self.included[path], distance + 1))

        follow(iter([(self._source, 0)]))
        rest = [path for path in self.included if path not in found and not _holds_templates_only(path)]
        found |= dict.fromkeys(rest, INCLUDED_ONLY)
        follow((self.included[path], INCLUDED_ONLY) for path in rest)
        return found


def _holds_templates_only(path: Path) -> bool:
    return path.parent.as_posix().endswith(_TEMPLATES_ONLY)
