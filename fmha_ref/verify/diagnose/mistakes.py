"""Common mistakes: what a kernel, or its caller, may have computed in place of the problem that the user gave.

Each is tried on the dump's worst blocks. It is judged by distance and not by bits, since the build may be wrong too.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import norm

from fmha_ref.arith.arrays import fma_array
from fmha_ref.arith.casts import widen
from fmha_ref.atomics.layout import dense_strides
from fmha_ref.backends.float64 import forward_rows
from fmha_ref.families.alterations import borrow_strides, unmask_key_tail
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.masks import CAUSAL, UNBOUNDED
from fmha_ref.problem.placement import Place
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import SCALES, Tensors, axis_names, is_pool, logical_shapes
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.elementwise import LOG2E, LOG2E_64
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.host import HEADS_FIRST
from fmha_ref.tiles.softmax import Scalars
from fmha_ref.verify.blocks import Block, Side
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.resolve.candidates import make_kernel
from fmha_ref.verify.resolve.sample import DumpSample, first_blocks

_CLOSER = 8  # a suspect brings some output at least this many times closer
_UNRELATED = 0.5  # and leaves none as far off as this
_MAIN_LAUNCHES = ("forward", "dq_dk_dv")


@dataclass(frozen=True)
class Mistake:
    """A change to the problem's options, to the kernel's pipeline, or to the case's tensors and their places."""

    text: str = ""
    options: Mapping[str, object] = field(default_factory=dict)
    alter_pipeline: Callable[[Forward | Backward], Forward | Backward] = lambda pipeline: pipeline
    alter_case: Callable[[Case], Case] = lambda case: case
    directions: tuple[Direction, ...] = ("forward", "backward")  # the passes that make the mistake

    def kernel(self, case: Case, spec: Spec, only: Direction | None = None) -> Kernel:
        """The spec's kernel, with the mistake in the passes that make it."""
        kernel = make_kernel(case, spec, only)
        passes = dict(kernel.passes)
        for direction in passes.keys() & self.directions:
            if self.options:
                passes |= make_kernel(_with_options(case, self.options), spec, direction).passes
            pipeline = self.alter_pipeline(passes[direction].pipeline)
            passes[direction] = passes[direction]._replace(pipeline=pipeline, fingerprint=None)
        return replace(kernel, passes=passes)


def _with_options(case: Case, options: Mapping[str, Any]) -> Case:
    return replace(case, problem=replace(case.problem, **options))


def _float64(case: Case, block: Block, options: Mapping[str, object]) -> Tensors:
    """A block of the forward in float64, with these options of the problem changed."""
    forward = _with_options(replace(case, pass_="forward"), options)
    return forward_rows(forward, block.sequence, block.head, slice(block.start, block.stop))


def suspects(comparison: Comparison, blocks: list[Block]) -> tuple[list[Mistake], int]:
    """The mistakes that bring the dump closest, each in the passes that it helps; and how many were tried.

    `blocks` are those that differ, with each side's worst first.
    """
    worst: dict[Side, Block] = {}
    for block in blocks:
        worst.setdefault(block.side, block)
    # If only one side of the backward is wrong, a mistake must also leave the other side right.
    for block in first_blocks(comparison.case, comparison.resolved):
        if any(block.direction == each.direction for each in blocks):
            worst.setdefault(block.side, block)
    sample = DumpSample(comparison.case, worst.values())
    before = {direction: sample.distances(comparison.resolved, direction) for direction in sample.directions}
    before = {direction: distances for direction, distances in before.items() if any(distances.values())}

    mistakes = list(_all_mistakes(comparison, sample))
    scored = []
    for mistake in mistakes:
        case = mistake.alter_case(comparison.case)
        altered = sample if case is comparison.case else DumpSample(case, sample.blocks)
        helped: dict[Direction, dict[str, float]] = {}
        for direction in [each for each in before if each in mistake.directions]:
            try:
                kernel = replace(mistake, directions=(*helped, direction)).kernel(case, comparison.resolved.spec)
                after = altered.distances(kernel, direction)
            except FmhaError:  # this pass has no kernel for the other problem
                continue
            if _is_closer(before[direction], after):
                helped[direction] = after
        if not helped or ("forward" in helped and not _shows_in_forward(mistake, sample)):
            continue
        assert comparison.model.kernel
        if mistake.options and len(helped) < len(comparison.model.kernel.passes):  # its flag would change both passes
            mistake = replace(mistake, text=f"in the {next(iter(helped))} alone, {mistake.text}")
        remaining = sum(sum(distances.values()) for distances in (before | helped).values())
        scored.append((remaining, replace(mistake, directions=tuple(helped))))
    least = min((remaining for remaining, _ in scored), default=0)
    return [mistake for remaining, mistake in scored if remaining == least], len(mistakes)


def _shows_in_forward(mistake: Mistake, sample: DumpSample) -> bool:
    """False if the dump's outputs are by definition the same without it. With one key, O is V at any scale."""
    if not mistake.options:
        return True
    block = sample.blocks_of("forward")[0]
    right = _float64(sample.case, block, {})
    wrong = _float64(sample.case, block, mistake.options)
    names = right.keys() & sample.case.outputs.keys()
    return any(not np.allclose(right[name], wrong[name], rtol=1e-7, atol=0) for name in names)


def _is_closer(before: dict[str, float], after: dict[str, float]) -> bool:
    helps = any(after[name] * _CLOSER < before[name] for name in before)
    return helps and all(after[name] <= min(2 * before[name] + 1e-6, _UNRELATED) for name in before)


def _all_mistakes(comparison: Comparison, sample: DumpSample) -> Iterator[Mistake]:
    case = comparison.case
    yield from _masks(case.problem)
    yield from _scales(case.problem, _scale_from_lse(sample) or _scale_from_gradients(comparison, sample))
    yield Mistake("the padding of the last key tile is not masked", alter_pipeline=unmask_key_tail)
    for formula in _LSE_IN_BASE_2:
        yield Mistake("LSE is in base 2", alter_pipeline=partial(_in_base_2, formula))
    yield from _strides(case)
    yield from _copies(case)
    yield from _block_scales(case)


def _masks(problem: Problem) -> Iterator[Mistake]:
    left, right = problem.window
    aligned = "bottom_right" if problem.mask == "none" else problem.mask
    masks = {("none", UNBOUNDED): "there is no mask"}
    masks[aligned, CAUSAL] = "the window is ignored" if problem.windowed else "the mask is causal"
    if problem.seqlens_q != problem.seqlens_k:
        other = "top_left" if aligned == "bottom_right" else "bottom_right"
        window = CAUSAL if problem.mask == "none" else problem.window
        masks[other, CAUSAL] = "the mask is causal"
        masks[other, window] = f"the mask is aligned {other.replace('_', '-')}"
    if left > 0:
        masks[aligned, (left - 1, right)] = masks[aligned, (left + 1, right)] = "the window is off by one"
    if right >= 0:
        masks[aligned, (left, right + 1)] = "the window is off by one"
    for (mask, window), text in masks.items():
        if (mask, window) != (problem.mask, problem.window):
            flag = f" --window {window[0]},{window[1]}" if mask != "none" and window != CAUSAL else ""
            yield Mistake(f"{text} (--mask {mask}{flag})", {"mask": mask, "window": window})


def _scales(problem: Problem, fitted: float | None) -> Iterator[Mistake]:
    scale = problem.softmax_scale
    padded = 1 << (problem.hdim_q - 1).bit_length()
    known = {
        "1/sqrt(hdim)": problem.hdim_q**-0.5,
        f"1/sqrt({padded}), for the padded head dim": padded**-0.5,
        "left out": 1.0,
        "1/hdim": 1 / problem.hdim_q,
        "applied twice": scale**2,
        "times log2(e)": scale * LOG2E_64,
        "over log2(e)": scale / LOG2E_64,
    }
    if fitted:
        known["another"] = fitted
    seen = [scale]
    for text, value in known.items():
        if not any(math.isclose(value, earlier, rel_tol=2e-6) for earlier in seen):
            seen.append(value)
            yield Mistake(f"the softmax scale is {text} (--scale {np.float32(value)!s})", {"softmax_scale": value})


def _scale_from_lse(sample: DumpSample) -> float | None:
    """The scale that gives some rows the dump's LSE, in float64."""
    case = sample.case
    block = sample.blocks[0]
    if block.side != "forward" or "lse" not in case.outputs:
        return None
    block = block._replace(start=max(block.stop - 16, block.start))
    got = block.of(case.problem, "lse", case.tensors["lse"])

    def excess(scale: float) -> float:
        return float(np.mean(_float64(case, block, {"softmax_scale": scale})["lse"] - got))

    return _root(excess, case.problem.softmax_scale, 1e-6)


def _scale_from_gradients(comparison: Comparison, sample: DumpSample) -> float | None:
    """If only the backward differs: the scale at which the model's gradients in a block have the dump's size."""
    if sample.directions != ["backward"] or max(sample.distances(comparison.resolved, "backward").values()) < 2**-9:
        return None
    one_block = DumpSample(sample.case, sample.blocks[-1:])

    def excess(scale: float) -> float:
        mistake = Mistake(options={"softmax_scale": scale}, directions=("backward",))
        outputs = next(one_block.replay(mistake.kernel(comparison.case, comparison.resolved.spec), "backward"))
        ratios = [norm(widen(each.expected)) / norm(widen(each.got)) for each in outputs if each.name != "d"]
        return float(sum(map(np.log, ratios)))

    return _root(excess, comparison.case.problem.softmax_scale, 5e-4)


def _root(excess: Callable[[float], float], start: float, precision: float) -> float | None:
    """The shortest decimal that is near a scale at which `excess` is 0, by the secant method."""
    if start <= 0:
        return None
    points = [(scale, excess(scale)) for scale in (start * 1.5, start)]
    for _ in range(12):
        (a, at_a), (b, at_b) = points[-2:]
        if at_a == at_b:
            return None
        scale = b - at_b * (b - a) / (at_b - at_a)
        if not 0 < scale < 1e4:
            return None
        if math.isclose(scale, b, rel_tol=precision):
            short = (float(f"{scale:.{digits}g}") for digits in range(1, 9))
            return next(value for value in short if math.isclose(value, scale, rel_tol=2 * precision))
        points.append((scale, excess(scale)))
    return None


# The ways to compute it, which round differently.
_LSE_IN_BASE_2: tuple[Callable[[Forward, np.ndarray, np.ndarray, Scalars], np.ndarray], ...] = (
    lambda kernel, m, row_sum, scalars: kernel.epilogue.lse(m, row_sum, scalars) * LOG2E,
    lambda kernel, m, row_sum, scalars: scalars.scale_log2 * m + kernel.functions.log2(row_sum),
    lambda kernel, m, row_sum, scalars: fma_array(m, scalars.scale_log2, kernel.functions.log2(row_sum)),
)


def _in_base_2(formula: Callable[..., np.ndarray], pipeline: Forward | Backward) -> Forward | Backward:
    if isinstance(pipeline, Forward):
        return replace(pipeline, epilogue=replace(pipeline.epilogue, lse=partial(formula, pipeline)))
    softmax = replace(pipeline.softmax, lse_log2=lambda lse: np.where(lse == -np.inf, np.float32(0), lse))
    return replace(pipeline, softmax=softmax)


def _strides(case: Case) -> Iterator[Mistake]:
    """A tensor is addressed with another's strides."""
    shapes = logical_shapes(case.problem)
    placement = case.placement
    for name, lender in (("do", "o"), ("o", "do"), ("do", "q"), ("v", "k"), ("k", "q")):
        in_d = "o" in (name, lender)
        text = f"{name} is read with the strides of {lender}" + (" when D is computed" if in_d else "")
        borrow = partial(borrow_strides, launches=["dot_do_o"] if in_d else _MAIN_LAUNCHES, name=name, lender=lender)
        directions: tuple[Direction, ...] = ("forward", "backward") if name in ("k", "v") else ("backward",)
        mistake = Mistake(text, alter_pipeline=borrow, directions=directions)
        if is_pool(case.problem, name):
            continue
        if shapes[name] == shapes[lender] and placement[name].strides != placement[lender].strides:
            yield mistake
        elif in_d and placement[name].strides is None:
            # Most file formats lose strides, so the usual pair of layouts of O and dO is tried even without them.
            for moved in (name, lender):
                strides = dense_strides(axis_names("o", case.problem.varlen), shapes[moved], HEADS_FIRST)
                laid = replace(placement, tensors={**placement.tensors, moved: Place(strides)})
                move = partial(replace, placement=laid)
                yield replace(mistake, text=f"{text}, and {moved} lies heads first", alter_case=move)


def _copies(case: Case) -> Iterator[Mistake]:
    """A dump may hold a view, though the call was given `.contiguous()` of it."""
    places = case.placement.tensors
    for name in [name for name in case.inputs if case.placement[name].strides]:
        dense = replace(case.placement, tensors={**places, name: replace(places[name], strides=None)})
        label = case.label(name)
        text = f"the kernel was given a contiguous copy of {label}, and the dump holds the view: save the copy"
        yield Mistake(text, alter_case=partial(replace, placement=dense))


def _block_scales(case: Case) -> Iterator[Mistake]:
    for name in [name for name in SCALES if name in case.tensors]:
        x = case.tensors[name]
        others = {"is ignored, as if every scale were 1": np.ones_like(x)}
        if x.shape[-2] > 1:
            others["is that of head 0 in every head"] = np.broadcast_to(x[..., :1, :], x.shape)
            others["is that of the next head"] = np.roll(x, -1, axis=-2)
            others["is that of the head before"] = np.roll(x, 1, axis=-2)
        for text, values in others.items():
            yield Mistake(f"{name} {text}", alter_case=partial(replace, tensors=case.tensors | {name: values}))
