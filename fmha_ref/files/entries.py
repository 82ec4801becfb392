"""What files hold before any name in them has been given a meaning, and how a message shows it."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from fmha_ref.problem.case import Digits
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.printing import first_of, printable
from fmha_ref.problem.selection import Selection

# By the user's names: arrays, RawBytes, TextValues, Skipped, and whatever plain values a pickle or JSON can hold.
Entries = dict[str, object]

MAX_OPTION_ITEMS = 4  # a tensor with more elements is no option
_MOST_LISTED = 24
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class RawBytes:
    """A file with neither shape nor type."""

    data: np.ndarray  # uint8


@dataclass(frozen=True)
class TextValues:
    """Numbers read from text, which has no shape and may have lost digits."""

    values: np.ndarray  # float64
    digits: Digits


@dataclass(frozen=True)
class Skipped:
    """Something that was not read: an object of a foreign class in a pickle, or a file of no known format."""

    what: str
    may_be_tensor: bool
    file_size: int | None = None  # None if it is no file
    settings: tuple[tuple[str, str], ...] = ()  # a text file's lines of the form `name: value`


@dataclass(frozen=True)
class Header:
    """What a case file or a raw folder states beyond its tensors and options."""

    tensors: frozenset[str]  # the entries that it holds itself, typed and in logical order
    placement: Placement
    selection: Selection
    evidence: str | None
    provenance: Mapping[str, str]  # these are entries too, since one may be an option under another name
    digits: Mapping[str, Digits]
    missing: tuple[str, ...] = ()  # tensors that a manifest lists, and whose files are gone
    outputs_replaced: bool = False  # other files hold the outputs to check


@dataclass(frozen=True)
class Dump:
    """Everything in the files of one attention call."""

    entries: Entries
    header: Header | None = None
    named_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the entries of each file given by name
    notes: tuple[str, ...] = ()


def is_tensor(value: object) -> bool:
    """Whether an entry is an array with axes, or the untyped contents of a file."""
    return isinstance(value, RawBytes | TextValues) or (isinstance(value, np.ndarray) and value.ndim > 0)


def element_counts(value: object) -> list[float]:
    """How many floating-point values the entry may hold. Untyped bytes may be 16-bit ones, or float32."""
    if isinstance(value, TextValues):
        return [len(value.values)]
    if isinstance(value, list) and any(isinstance(item, float) for item in value):
        return [len(value)]
    if isinstance(value, RawBytes):
        return [len(value.data) / 2, len(value.data) / 4]
    if isinstance(value, Skipped) and value.file_size is not None and value.may_be_tensor:
        return [value.file_size / 2, value.file_size / 4]
    if not isinstance(value, np.ndarray) or value.dtype.kind in "bUS" or value.dtype == np.int64:
        return []
    return [value.size, value.size / 2, value.size / 4] if value.dtype == np.uint8 else [value.size]


def plain_value(value: object) -> object:
    """Python's own value for one that is stored as a small tensor, or as the text of safetensors' metadata."""
    if isinstance(value, TextValues):
        value = value.values
    if isinstance(value, np.ndarray) and value.size <= MAX_OPTION_ITEMS:
        value = value.item() if value.size == 1 else value.ravel().tolist()
    if isinstance(value, bytes):
        value = value.decode("latin1")  # options are ASCII words
    if not isinstance(value, str):
        return value
    # Undo `str()` for numbers, flags, None and tuples of those.
    words = value[:200].strip().lower().strip("()[]").rstrip(",").split(",")
    try:
        items = [_scalar(word.strip()) for word in words]
    except ValueError:
        return value
    return items[0] if len(items) == 1 else items


def _scalar(word: str) -> float | None:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


def same_value(a: object, b: object) -> bool:
    """Whether two entries are copies. Tensors must have the same bits."""
    if isinstance(a, TextValues) and isinstance(b, TextValues):
        return np.array_equal(a.values, b.values, equal_nan=True)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and is_tensor(a):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if isinstance(a, RawBytes) and isinstance(b, RawBytes):
        return np.array_equal(a.data, b.data)
    if isinstance(a, RawBytes) and isinstance(b, np.ndarray):
        return len(a.data) == b.nbytes and a.data.tobytes() == b.tobytes()
    a = plain_value(a)
    b = plain_value(b)
    return not is_tensor(a) and not is_tensor(b) and a == b


def describe(value: object) -> str:
    """A few words for anything that a file can hold, however large or deep."""
    if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "biufU":
        return describe(value.item())
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, RawBytes):
        return f"{len(value.data)} bytes"
    if isinstance(value, TextValues):
        return f"{len(value.values)} numbers"
    if isinstance(value, Skipped):
        return value.what
    short = reprlib.Repr()
    short.maxlevel = 2
    short.maxstring = 60
    return short.repr(value)


def escaped(name: str) -> str:
    """A name from a file, made safe to print on one line of a terminal."""
    return printable(name).replace("\n", r"\n").replace("\t", r"\t")


def shortlist(names: Iterable[str]) -> str:
    """The first of these names, for a message."""
    return first_of([escaped(name[:200]) for name in names], _MOST_LISTED) or "nothing"


def listing(entries: Entries) -> str:
    """The first of these entries, each with its shape or value, for a message."""
    return shortlist(f"{name[:60]} ({describe(value)})" for name, value in entries.items())
