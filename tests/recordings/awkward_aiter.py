"""AITER's objects as subjects of the awkward cases."""

import zlib
from dataclasses import replace

from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.families.aiter.v3.objects import BackwardObject
from fmha_ref.problem.case import Case
from tests.families import aiter_objects
from tests.recordings.awkward import CASES, ONE_THREAD, Outcome, Subject, on_the_emulator, on_the_model

# Every object runs these: lengths of 0 and 1, equal strides, and offsets past 4 GiB with a carry.
FOR_EVERY_OBJECT = ("q1", "mixed", "row=batch", "carry", "carrystarts")
# One object of each design also runs these, and a fifth of the remaining cases in turn.
FOR_EVERY_DESIGN = (
    *FOR_EVERY_OBJECT,
    *("q1long", "k1", "q0", "k0", "equal", "row0q", "own", "batches", "heads"),
    *("acrossbatch", "acrosshead", "rows4g", "keys4g"),
)
_REMAINING = tuple(name for name in CASES if name not in FOR_EVERY_DESIGN)


def _cdna_subject(kernel) -> Subject:
    options = {"hdim": kernel.hdim_q, "hdim_v": kernel.hdim_v, "dtype": kernel.dtype, "mask": kernel.mask}
    square = 0
    if isinstance(kernel, BackwardObject):
        if not kernel.pads_lengths:
            square = 192 if kernel.release.unpadded_a32_whole_tiles and kernel.atomic_bits == 32 else 64
        has_exact_twin = kernel.group and (kernel.arch, kernel.hdim_q) == ("gfx942", 128)
        if kernel.padding == "pddv" or (kernel.pads_hdim and has_exact_twin):
            options |= {"hdim": 96, "hdim_v": 96}
        if kernel.mask == "window":
            options |= {"mask": "bottom_right", "window": (400, 2)}
    names = aiter_objects.label(kernel), aiter_objects.spec_of(kernel), aiter_objects.pass_of(kernel)
    return Subject(*names, options, kernel.group, square=square)


def _gfx1250_subjects():
    for mask, suffix in (("none", ""), ("bottom_right", "_causal")):
        spec = "aiter_v3:gfx1250,version=2026,dispatch=forced"
        options = {"hdim": 128, "mask": mask}
        yield Subject(f"2026/gfx1250/fwd_bf16{suffix}", spec, "forward", options)
        yield Subject(f"2026/gfx1250/fwd_mxfp8{suffix}", spec, "forward", options | {"dtype": "mxfp8"}, keys=128)
        yield Subject(f"2026/gfx1250/bwd_bf16{suffix}", spec, "backward", options, rows=128, keys=128)


def subjects() -> list[tuple[Subject, tuple[str, ...]]]:
    """Each modelled object, and its cases. Objects that differ only in type or rounding share their address code."""
    found = []
    designs = set()
    for kernel in aiter_objects.modelled(2025) + aiter_objects.modelled(2026):
        design = replace(kernel, dtype="fp8" if kernel.dtype == "fp8" else "bf16", rounding=None)
        in_turn = _REMAINING[zlib.crc32(aiter_objects.label(kernel).encode()) % 5 :: 5]
        found.append((_cdna_subject(kernel), FOR_EVERY_OBJECT if design in designs else FOR_EVERY_DESIGN + in_turn))
        designs.add(design)
    return found + [(subject, tuple(CASES)) for subject in _gfx1250_subjects()]


def _takes_stages_from_ck(case: Case) -> bool:
    kernel = kernel_of(case).passes[case.pass_].instance
    return isinstance(kernel, BackwardObject) and kernel.dot_do_o is None


def _of_own_stages(case: Case, outputs, report) -> Outcome:
    """Without what CK's dot_do_o and convert_dq do. Those have awkward cases of their own."""
    kernel = kernel_of(case).passes[case.pass_].instance
    from_ck = ("d", "dq") if kernel.atomic_bits == 32 else ("d",)
    return Outcome.of(case, {name: x for name, x in outputs.items() if name not in from_ck}, report, kernel.files)


def model(case: Case) -> Outcome:
    if not _takes_stages_from_ck(case):
        return on_the_model(case)
    result = run(case, "model", ONE_THREAD)
    return _of_own_stages(case, result.outputs, result.memory)


def emulate(case: Case) -> Outcome:
    version = kernel_of(case).spec.options["version"]
    if not _takes_stages_from_ck(case):
        return on_the_emulator(case, aiter_objects.sources_of(version))
    d = run(case, "model", ONE_THREAD).outputs["d"]
    outputs, emulated = aiter_objects.emulate(case, d, replace(ONE_THREAD.emulator, threads=1))
    return _of_own_stages(case, outputs, emulated.report)
