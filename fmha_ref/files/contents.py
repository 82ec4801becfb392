"""What the files of one attention call hold, before any name in them has been given a meaning."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fmha_ref.files.stored import Entries
from fmha_ref.problem.case import Digits
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.selection import Selection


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
    only_poses: bool = False  # other files hold the outputs to check


@dataclass(frozen=True)
class Dump:
    """Everything in the files of one attention call, by the user's names."""

    entries: Entries
    header: Header | None = None
    named_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the entries of each file given by name
    notes: tuple[str, ...] = ()
