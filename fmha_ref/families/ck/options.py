"""The spec options of `ck_tile`, and the readers of those whose values have a syntax of their own."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fmha_ref.families.ck.instances import PAGED_FUNCTIONS
from fmha_ref.families.ck.receipts import flags_of
from fmha_ref.families.ck.releases import CkRelease
from fmha_ref.families.ck.tile_tables import forward_pipelines
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Pass, Problem

# Each option, and the pass that reads it.
OPTIONS: Mapping[str, Pass] = {
    # Which instances exist
    **CkRelease.spec_options(),  # `version`, and the behaviours that change bits
    "targets": "both",  # the generator's --targets; `default` is its own, gfx9 and gfx950
    "receipt": "both",  # its --receipt; see receipts.py
    "optdim": "both",  # its --optdim
    "receipt_backward": "backward",  # by default the same as `receipt`
    "optdim_backward": "backward",
    "instances": "forward",  # one of INSTANCE_LISTS
    # Whether the generator wrote instances for this call's features alone, as in AITER. Head dims 192/128 then find a
    # kernel with a bias or dropout too.
    "filtered": "forward",
    # Which instance runs
    "pipeline": "forward",
    "splits": "forward",  # if not 0, the split-KV forward with this many splits
    "paged": "forward",  # which kernel takes paged KV; see paged_dispatch.py
    "kv_table": "forward",  # one of KV_TABLES
    "kv_layout": "forward",  # one of KV_LAYOUTS
    "lse": "forward",  # whether the instance stores LSE
    "tile": "both",  # The forward's tile, or the backward's if that runs alone. So too with `pad`.
    "pad": "both",
    "tile_backward": "backward",
    "pad_backward": "backward",
    # How it was compiled and is called
    "bf16_cast": "both",
    "unfused_keys": "both",  # the positions in a key tile at which the exponent is not one fma
    "unfused_keys_backward": "backward",  # by default the same as `unfused_keys`
    "rescale_fma": "forward",  # whether the softmax's rescale factor comes from an fma
    "row_sum_fma": "forward",  # whether l = alpha * l + rowsum(P) is an fma even under the conditional rescale
    "atomics": "backward",  # `buffer` atomics, which have a bound, or `raw` pointers, which have none
    "dq_acc_layout": "backward",
}
INSTANCE_OPTIONS = ("targets", "receipt", "optdim", "receipt_backward", "optdim_backward", "instances", "filtered")

MAX_TILE = 512
MAX_SPLITS = 128
# The tensor that holds batch prefill's table, by CK's name for each kind.
KV_TABLES = {"sglang": "kv_page_indices", "vllm": "block_table"}
KV_LAYOUTS = ("linear", "vectorized")  # of its pools; see paged_kv.py

# For each revision of the forward's instances, the pad variants that it replaced, by pipeline and usual variant.
# rocm-libraries #6526 was reverted because its replacement left some shapes without a kernel.
INSTANCE_LISTS: dict[str, dict[tuple[str, str], str]] = {"shipped": {}, "pr6526": {("qr_async", "tftt"): "ffff"}}


class BackwardPads(NamedTuple):
    """The backward's pad flags: 0 for the tile's head dim, 8 for a multiple of 8, and 1 for any.

    `spad` is None if the option does not give it.
    """

    dpad: int
    dvpad: int
    spad: bool | None


def pipeline_option(spec: Spec) -> str | None:
    """The forward pipeline that the spec asks for, if any."""
    return spec.choice("pipeline", forward_pipelines()) if "pipeline" in spec.options else None


def splits_option(spec: Spec) -> int:
    """The number of splits of the keys; 0 for the usual forward."""
    return spec.integer("splits", 0, 0, MAX_SPLITS)


def tile_option(spec: Spec, name: str) -> tuple[int, int] | None:
    """The query rows and the keys of a tile, written as in `128x64`."""
    if name not in spec.options:
        return None
    match = re.fullmatch("([0-9]{1,4})x([0-9]{1,4})", spec.options[name])
    if not match or not all(0 < int(size) <= MAX_TILE and int(size) % 16 == 0 for size in match.groups()):
        raise BadInput(
            f"{name}={spec.options[name]} is not a tile; give query rows x keys, as in 128x64, "
            f"each a multiple of 16 up to {MAX_TILE}"
        )
    return int(match[1]), int(match[2])


def forward_pad_option(spec: Spec) -> str | None:
    """The forward's pad flags: t or f for each of spad, skpad, dpad and dvpad."""
    pad = spec.options.get("pad")
    if pad is not None and not re.fullmatch("[tf]{4}", pad):
        raise BadInput(f"pad={pad} is not valid; give t or f for each of spad, skpad, dpad and dvpad, as in tftt")
    return pad


def backward_pad_option(spec: Spec, name: str, problem: Problem) -> BackwardPads | None:
    """dpad and dvpad, as in `88` or `tf`; or the forward's four letters, of which skpad has no meaning here."""
    if name not in spec.options:
        return None
    match = re.fullmatch("(?:([tf])[tf])?([tf018])([tf018])", spec.options[name])
    if not match:
        raise BadInput(
            f"{name}={spec.options[name]} is not valid; give dpad and dvpad (each 0, 8 or 1), as in 88, "
            "or t or f for each of spad, skpad, dpad and dvpad"
        )
    spad, dpad, dvpad = match.groups()
    values = {"0": 0, "1": 1, "8": 8, "f": 0, "t": 1 if problem.hdim_q % 8 or problem.hdim_v % 8 else 8}
    return BackwardPads(values[dpad], values[dvpad], None if spad is None else spad == "t")


def check_dispatch_options(spec: Spec, problem: Problem) -> None:
    """Refuse a bad value in the options of either dispatcher, since one spec serves both passes.

    `pad` is left to the dispatcher that reads it, because the two have different syntax.
    """
    flags_of(spec, "backward")
    tile_option(spec, "tile")
    pipeline_option(spec)
    spec.choice("instances", INSTANCE_LISTS)
    splits_option(spec)
    spec.choice("paged", PAGED_FUNCTIONS)
    spec.choice("kv_table", KV_TABLES)
    spec.choice("kv_layout", KV_LAYOUTS)
    spec.flag("lse", True)
    tile_option(spec, "tile_backward")
    backward_pad_option(spec, "pad_backward", problem)
