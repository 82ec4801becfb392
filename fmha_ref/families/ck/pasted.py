"""The problem that CK's example runners and AITER's benchmarks build from their flags.

Sources: composable_kernel example/ck_tile/01_fmha (amd-aiter 0.1.7.post2.dev18, and rocm-libraries 036dc481f3), and
ROCm/aiter op_tests/cpp/mha (e4048607a5).
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.families.ck.pasted_flags import Flags, Program
from fmha_ref.families.pasted.command import Pasted, Values, dense_places
from fmha_ref.families.pasted.seeded import draw_lengths, mt19937
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import MAX_SEQLEN, MAX_SLICES, DType, Problem

_DTYPES: dict[str, DType] = {"fp16": "fp16", "bf16": "bf16", "fp8bf16": "fp8", "mxfp8": "mxfp8", "mxfp4": "mxfp4"}
_OTHER_PRECISIONS = ("fp32", "fp8", "bf8", "fp8fp32")
_QSCALES = {"fp8": ("pt", "1"), "mxfp8": ("mx", "4"), "mxfp4": ("mx", "4")}
_VALUES: dict[str, Values] = {"0": "integers", "ui": "integers", "ni": "integers", "nf": "normal"}
_VALUES |= dict.fromkeys(("1", "uf", "2", "tf", "3"), "uniform")
_ALIGNMENTS = {"t": "top_left", "1": "top_left", "b": "bottom_right", "2": "bottom_right"}


def parse(program: Program, words: Sequence[str]) -> Pasted:
    flags = Flags(program, words)
    notes: list[str] = []
    if flags.text("init") not in _VALUES:
        raise flags.wrong("init", f"one of {', '.join(_VALUES)}")
    problem = _problem(flags, notes)
    if not program.forward:
        notes.append(f"{program.name} gives the kernel its CPU reference's o and lse")
    elif not flags.flag("lse"):
        notes.append("without -lse=1 the runner's kernel stores no LSE; `run` gives it all the same, unless lse=false")
    kernel = _kernel(flags, problem, notes)
    return Pasted(
        problem=problem,
        pass_="forward" if program.forward else "backward",
        placement=_placement(flags, problem),
        values=_VALUES[flags.text("init")],
        seed=flags.integer("seed") % 2**32,
        lse=not program.forward or flags.flag("lse"),
        notes=tuple(notes),
        **kernel,
    )


def _problem(flags: Flags, notes: list[str]) -> Problem:
    batch, heads, hdim = (flags.integer(name) for name in ("b", "h", "d"))
    for name, value, most in (("b", batch, MAX_SLICES), ("d", hdim, MAX_SEQLEN)):
        if not 1 <= value <= most:
            raise flags.wrong(name, f"a number from 1 to {most}")
    dtype = _dtype(flags)
    # The runner takes the root in float32, which can differ in the last bit from Python's hdim ** -0.5.
    scale = flags.number("scale_s" if flags.program.forward else "scale") or 1 / float(np.sqrt(np.float32(hdim)))
    dropout_p = flags.number("p_drop")
    if dropout_p and flags.integer("num_splits") > 1:
        notes.append("split-KV kernels have no dropout: the runner ignores -p_drop")
        dropout_p = 0
    return Problem(
        dtype=dtype,
        heads=heads,
        kv_heads=_or_else(flags.integer("h_k"), heads),
        hdim_q=hdim,
        hdim_v=_or_else(flags.integer("d_v"), hdim),
        softmax_scale=scale,
        softcap=flags.number("logits_soft_cap"),
        deterministic=flags.flag("deterministic"),
        dropout_p=dropout_p,
        dropout_seed=flags.integer("drop_seed") % 2**64 if dropout_p else 0,
        dropout_offset=flags.integer("drop_offset") % 2**64 if dropout_p else 0,
        sink_logits=flags.flag("init_sink"),
        **_sequences(flags, batch, 2 if dtype == "mxfp4" else 1, notes),
        **_mask(flags),
        **_bias(flags, batch, notes),
    )


def _or_else(value: int, otherwise: int) -> int:
    return otherwise if value < 0 else value


def _dtype(flags: Flags) -> DType:
    precision = flags.text("prec")
    if precision in _OTHER_PRECISIONS:
        raise NotModelled(f"-prec={precision} is not modelled; these are: {', '.join(_DTYPES)}")
    allowed = list(_DTYPES)[: None if flags.program.forward else 2]
    if precision not in allowed:
        raise flags.wrong("prec", f"one of {', '.join(allowed)}")
    if flags.text("squant") != "auto" and flags.flag("squant"):
        raise NotModelled("-squant, the static quantisation of 2025, is not modelled; -qscale=pt is")
    scales = _QSCALES.get(_DTYPES[precision], ("n", "0"))
    if flags.text("qscale") not in scales:
        raise NotModelled(f"-prec={precision} is modelled with -qscale={scales[0]}, not -qscale={flags.text('qscale')}")
    return _DTYPES[precision]


def _sequences(flags: Flags, batch: int, key_multiple: int, notes: list[str]) -> dict[str, Any]:
    if flags.integer("mode") not in (0, 1):
        raise flags.wrong("mode", "0 (batch) or 1 (group)")
    group = flags.integer("mode") == 1
    queries = flags.integers("s")[: batch if group else 1]
    keys = [_or_else(k, q) for k, q in zip(_stretched(flags.integers("s_k"), len(queries)), queries, strict=True)]
    pads = {side: _stretched(flags.integers(f"s_{side}pad", "-1")[: len(queries)], batch) for side in "qk"}
    if group:
        queries, keys = _draw_missing(flags, batch, queries, keys, pads["k"][-1], notes)
    keys = [n + -n % key_multiple for n in keys]  # a 4-bit V holds keys in pairs
    fields: dict[str, Any] = {}
    for side, lengths in (("q", queries), ("k", keys)):
        fields[f"seqlens_{side}"] = tuple(_stretched(lengths, batch))
        if group:
            fields[f"starts_{side}"] = (0, *itertools.accumulate(pads[side] if pads[side][0] > 0 else lengths))
    return fields


def _stretched(values: list[int], count: int) -> list[int]:
    return (values + values[-1:] * count)[:count]


def _draw_missing(
    flags: Flags, batch: int, queries: list[int], keys: list[int], key_pad: int, notes: list[str]
) -> tuple[list[int], list[int]]:
    """Lengths that the line leaves out come from the seed. CK caps those of q at their mean, so only k's vary."""
    words, missing = mt19937(flags.integer("seed") % 2**32), batch - len(queries)
    if flags.program.aiter and not flags.program.forward:
        queries, keys = (draw_lengths(words, batch, lengths[0], -1) for lengths in (queries, keys))
        repeatable = batch == 1
    else:
        queries = queries + draw_lengths(words, missing, queries[-1], queries[-1])
        keys = keys + draw_lengths(words, missing, keys[-1], key_pad)
        repeatable = missing < 2 or flags.integer("seed") != 0
    if not repeatable:
        notes.append(f"{flags.program.name} draws other lengths on every run; this is one such draw")
    if missing:
        notes.append(f"lengths drawn as the runner draws them: q {queries[:16]}, k {keys[:16]}")
    return queries, keys


def _mask(flags: Flags) -> dict[str, Any]:
    text = flags.text("mask")
    if text == "0":
        return {}
    if text in _ALIGNMENTS:
        return {"mask": _ALIGNMENTS[text], "window": (-1, 0)}
    if match := re.fullmatch(r"x([tb]):(-?[0-9]{1,9})", text):
        size = int(match[2])
        return {"mask": _ALIGNMENTS[match[1]], "window": (size // 2, size - 1 - size // 2) if size > 0 else (-1, 0)}
    if match := re.fullmatch(r"([tb]):(-?[0-9]{1,9}),(-?[0-9]{1,9})(?:,([0-9]{1,9}))?", text):
        window = int(match[2]), int(match[3])
        return {"mask": _ALIGNMENTS[match[1]], "window": window, "sink_tokens": int(match[4] or 0)}
    if text.startswith("g:"):
        raise NotModelled(f"-mask={text}, CK's generic mask for debugging, is not modelled; use t:l,r or b:l,r")
    raise flags.wrong("mask", "0, 1, 2, t, b, t:l,r, b:l,r, xt:w or xb:w")


def _bias(flags: Flags, batch: int, notes: list[str]) -> dict[str, Any]:
    kind, _, rank = flags.text("bias").partition(":")
    elementwise = kind in ("1", "e", "elementwise") and rank in ("", "0", "1", "2")
    if flags.flag("dbias") and not elementwise:
        raise BadInput("-dbias=1 needs an elementwise bias: -bias=e")
    if elementwise:
        if rank not in ("", "0"):
            notes.append(f"the runner broadcasts one bias over batch and heads, also for -bias={flags.text('bias')}")
        if not flags.program.forward and not flags.flag("dbias"):
            notes.append("without -dbias=1 the runner's kernel stores no dbias; the model gives it all the same")
        return {"bias": (1, 1)}
    if kind in ("2", "a", "alibi") and rank in ("", "0", "1"):
        return {"alibi": (batch if rank == "1" else 1,)}
    if flags.text("bias") not in ("0", "n"):
        raise flags.wrong("bias", "n, e, e:1, e:2, a or a:1")
    return {}


def _placement(flags: Flags, problem: Problem) -> Placement:
    inputs, outputs = ("bhsd" if flags.flag(name) else "bshd" for name in ("iperm", "operm"))
    orders = dict.fromkeys("qkv", inputs) | {"o": outputs}
    if not flags.program.forward:
        # With grouped heads, the kernel writes dk and dv for each query head, which the logical tensors are not.
        orders |= {"do": outputs} | dict.fromkeys(("dq", "dk", "dv") if problem.group == 1 else ("dq",), inputs)
    column_major, scaled = flags.text("vlayout", "r") != "r", problem.dtype.startswith("mx")
    if scaled and not column_major:
        raise BadInput(f"-prec={flags.text('prec')} needs -vlayout=c: CK's MX kernels read V with its keys contiguous")
    if column_major and not scaled:
        raise NoKernel(f"-vlayout={flags.text('vlayout')}: CK generates column-major V only for mxfp8 and mxfp4")
    if column_major:
        orders["v"] = "bhds" if inputs == "bhsd" else "bdhs"
    return Placement(dense_places(problem, orders))


def _kernel(flags: Flags, problem: Problem, notes: list[str]) -> dict[str, Any]:
    program = flags.program
    if flags.flag("fwd_v3") or flags.flag("bwd_v3"):
        return _assembly_kernel(flags, notes)
    if program.aiter:
        notes.append(f"without -{'fwd' if program.forward else 'bwd'}_v3=1, {program.name} runs CK Tile's kernel")
    options = {}
    if (splits := flags.integer("num_splits", "1")) < 1:
        raise NotModelled(f"-num_splits={splits} leaves the count to the runner's heuristic, which is not modelled")
    if splits > 1:
        options["splits"] = str(splits)
        notes.append("a runner built without the fwd_splitkv API, as by default, ignores -num_splits")
    plain = not (problem.features & {"varlen", "bias", "alibi", "sink_logits"}) and problem.mask == "none"
    if plain and problem.group > 1 and all(map(flags.flag, ("pack_gqa", "iperm", "operm"))):
        notes.append("CK 2026's runner folds these grouped heads into seqlen_q; -pack_gqa=0 gives the modelled launch")
    # Each backward is built to round to nearest, and so is CK's own forward on RDNA.
    rounding = ("",) if not program.forward else () if program.aiter else ("gfx11", "gfx120")
    return {"family": "ck_tile", "options": options, "bf16_casts": dict.fromkeys(rounding, "nearest_even")}


def _assembly_kernel(flags: Flags, notes: list[str]) -> dict[str, Any]:
    if flags.integer("v3_bf16_cvt") not in V3_CASTS:
        raise flags.wrong("v3_bf16_cvt", "0, 1 or 2")
    if flags.integer("num_splits", "1") != 1:
        raise NotModelled("-num_splits with -fwd_v3=1: the assembly kernels do not split")
    if flags.text("bwd_v3") == "2":
        notes.append("-bwd_v3=2 does not force CK, whatever its help says: the program reads it as true")
    notes.append(
        f"where no assembly kernel fits, {flags.program.name} falls back to CK Tile: use --kernel ck_tile:ARCH"
    )
    options = {} if flags.program.forward else {"atomic_bits": "32" if flags.flag("v3_atomic_fp32") else "16"}
    # Later architectures convert in hardware, and have one rounding only.
    return {
        "family": "aiter_v3",
        "options": options,
        "bf16_casts": {"gfx942": V3_CASTS[flags.integer("v3_bf16_cvt")]},
    }
