"""Compares the names of CK's kernels across trees, whose generators spell one kernel in different ways."""

import difflib
import re
from collections.abc import Iterable

_SYNONYMS = {"_tl": "_trload", "_dropout_w16": "_dropout_wg16"}
# A feature that is off, which an older tree may not know, and hints that change no bit.
_SAYS_NOTHING = re.compile(r"n[a-z]+|o-?\d+|maxq0")
_MOST_SHOWN = 3


def essence(name: str, block_n0: int = 0) -> list[str]:
    """The words of a name that tell kernels apart. `block_n0` is the key tile of the backward that it is part of."""
    for short, long in _SYNONYMS.items():
        name = re.sub(rf"{short}(?=_|$)", long, name)
    # dot_do_o and convert_dq have 64 rows in every tree. Only some trees name them, or add the key tile.
    rows = ("b64", "b64x0", f"b64x{block_n0}")
    return [word for word in name.split("_") if word not in rows and not _SAYS_NOTHING.fullmatch(word)]


def describe_nearest(wanted: str, names: Iterable[str], block_n0: int = 0) -> str:
    """A line for each of the names that are most like the wanted one, with the words in which it differs."""
    words = essence(wanted, block_n0)
    changes = {name: _changes(words, essence(name, block_n0)) for name in names}
    # The features are the problem's, so an instance with another tile or other pads is nearer than one without them.
    nearest = sorted(changes, key=lambda name: (sum(map(_is_feature, changes[name])), len(changes[name]), name))
    return "\n".join(f"  {name}\n    has {', '.join(map(_phrase, changes[name]))}" for name in nearest[:_MOST_SHOWN])


def _changes(wanted: list[str], found: list[str]) -> list[tuple[str, str]]:
    """Each run of words that differs: as it was wanted, and as it was found."""
    edits = difflib.SequenceMatcher(None, wanted, found, autojunk=False).get_opcodes()
    return [("_".join(wanted[a:b]), "_".join(found[c:d])) for kind, a, b, c, d in edits if kind != "equal"]


def _is_feature(change: tuple[str, str]) -> bool:
    words = "_".join(change).split("_")
    return not all(re.fullmatch(r"|[brw][\dx]+|p[dks][\w]*|maxq\d+", word) for word in words)


def _phrase(change: tuple[str, str]) -> str:
    wanted, found = change
    if wanted and found:
        return f"{found} for {wanted}"
    return found or f"no {wanted}"
