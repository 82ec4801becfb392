"""Which instances a build of CK has: those that the generator's `--receipt` and `--optdim` keep.

A head dim that is left out goes to the next larger tile, padded. A feature that is left out has no kernel.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fmha_ref.families.ck.conditions import Facts, first_failure, parse_conditions
from fmha_ref.families.ck.releases import CkRelease, GeneratorFlags, release_of
from fmha_ref.families.ck.tile_tables import Row, TileT, receipt_lines
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.problem import DType, Pass

# 0 is the generator's default, and 1 adds a last resort for any head dim. 2 is flash-attention's, 3 that of the
# backward example, and 4 PyTorch's. AITER has 100 to 400 for its Python modules and 600 for its C++ library.
RECEIPTS = ("0", "1", "2", "3", "4", "100", "200", "300", "400", "600")


class Kept(NamedTuple):
    """What a receipt keeps of the instances that have a call's type and features."""

    hdims: tuple[int, ...] = ()  # If it is not empty, only tiles with these head dims.
    equal_pads: bool = False  # Only backward instances that pad Q and V alike.


def flags_of(spec: Spec, direction: Pass) -> GeneratorFlags:
    """The flags with which one pass was generated: the spec's, or else those of its release."""
    release = release_of(spec)
    flags = release.forward_flags if direction == "forward" else release.backward_flags
    for suffix in ("",) if direction == "forward" else ("", "_backward"):
        receipt = int(spec.choice(f"receipt{suffix}", RECEIPTS, str(flags.receipt)))
        flags = GeneratorFlags(receipt, _optdim_option(spec, f"optdim{suffix}", flags.optdim))
    return flags


def _optdim_option(spec: Spec, name: str, default: tuple[int, ...]) -> tuple[int, ...]:
    text = spec.options.get(name)
    if text is None:
        return default
    if text == "all":
        return ()
    if not re.fullmatch(r"[0-9]{1,3}(\+[0-9]{1,3})*", text):
        raise BadInput(f"{name}={text} is not valid; give the tiles' head dims, as in 32+64+128+256, or all")
    return tuple(map(int, text.split("+")))


def kept_by(receipt: int, release: CkRelease, api: str, dtype: DType, facts: Facts) -> Kept:
    """`api` is forward, split, pagedkv, batch_prefill or backward. Raises NoKernel if nothing is kept for the call."""
    lines = [line for line in receipt_lines(release) if (line["receipt"], line["api"]) == (receipt, api)]
    if not lines:
        return Kept()
    line = next((line for line in lines if line["dtype"] == dtype), None)
    failure = first_failure(parse_conditions(line["needs"]), facts) if line else f"not built for {dtype}"
    if line is None or failure:
        raise NoKernel(f"with --receipt {receipt}, {release} is {failure}; receipt=0 is a build of everything")
    return Kept(tuple(int(hdim) for hdim in line["hdims"].split("/") if hdim), bool(line["equal_pads"]))


def generated_rows(rows: Sequence[Row[TileT]], flags: GeneratorFlags, kept: Kept) -> Sequence[Row[TileT]]:
    """The rows whose head dim both flags keep. Raises NoKernel if there is none."""
    for hdims in (flags.optdim, kept.hdims):
        if hdims:
            rows = [row for row in rows if row.tile.hdim_q in hdims]
    if not rows:
        raise NoKernel(f"{flags} keeps none of its tiles")
    return rows
