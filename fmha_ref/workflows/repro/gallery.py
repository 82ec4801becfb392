"""Every reproduction, by name."""

import difflib

from fmha_ref.problem.errors import BadInput
from fmha_ref.workflows.repro import aiter, aiter_paged, ck, ck_paged, machine_code, mx
from fmha_ref.workflows.repro.entry import Repro

_PARTS = (ck, ck_paged, aiter, mx, machine_code, aiter_paged)
GALLERY = {repro.name: repro for part in _PARTS for repro in part.REPROS}


def find(name: str) -> Repro:
    """The reproduction with this name."""
    if name not in GALLERY:
        near = difflib.get_close_matches(name, GALLERY, 1, 0)[0]
        raise BadInput(f"there is no reproduction {name!r}. Did you mean {near}? `fmha-ref repro` lists them all")
    return GALLERY[name]
