"""Every reproduction, by name."""

import difflib

from fmha_ref.problem.errors import BadInput
from fmha_ref.workflows.repro import aiter, atomics, dispatch, gfx1250, machine_code, mx, padding
from fmha_ref.workflows.repro.entry import Repro

_PARTS = atomics, padding, aiter, gfx1250, dispatch, mx, machine_code
GALLERY = {repro.name: repro for part in _PARTS for repro in part.REPROS}


def find(name: str) -> Repro:
    if name not in GALLERY:
        near = difflib.get_close_matches(name, GALLERY, 1, 0)[0]
        raise BadInput(f"there is no reproduction {name!r}. Did you mean {near}? `fmha-ref repro` lists them all")
    return GALLERY[name]
