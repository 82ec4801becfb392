"""Neighbouring problems: what a kernel, or its caller, may have computed in place of the problem posed."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from fmha_ref.arith.arrays import fma_array
from fmha_ref.arith.casts import widen
from fmha_ref.atomics.layout import dense_strides
from fmha_ref.backends.float64 import row_block
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.placement import Place
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import SCALES, axis_names, logical_shapes
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.elementwise import LOG2E, LOG2E_64
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.host import HEADS_FIRST
from fmha_ref.tiles.launches import main_launch
from fmha_ref.tiles.mask import FAR
from fmha_ref.tiles.softmax import Scalars
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.resolve.candidates import make_kernel
from fmha_ref.verify.resolve.sample import DumpSample, first_blocks

CLOSER = 8  # a suspect brings some output at least this many times closer
_UNRELATED = 0.5  # and leaves none as far off as this


def _same(x: Any) -> Any:
    return x


@dataclass(frozen=True)
class Mistake:
    """An altered problem, record or input. The default is none."""

    text: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # of the problem
    record: Callable[[Any], Any] = _same  # alters a pipeline
    read: Callable[[Case], Case] = _same  # alters the inputs, or their places
    directions: tuple[Direction, ...] = ("forward", "backward")

    def kernel(self, case: Case, spec: Spec, only: Direction | None = None) -> Kernel:
        """The spec's kernel, with the mistake in the passes that make it."""
        kernel = make_kernel(case, spec, only)
        passes = dict(kernel.passes)
        mistaken = replace(case, problem=replace(case.problem, **self.options)) if self.options else case
        for direction in kernel.passes.keys() & self.directions:
            pass_kernel = (
                make_kernel(mistaken, spec, direction).passes[direction] if self.options else passes[direction]
            )
            passes[direction] = pass_kernel._replace(pipeline=self.record(pass_kernel.pipeline))
        return replace(kernel, passes=passes)


def suspects(found: Comparison, blocks: list[Block]) -> tuple[list[Mistake], int]:
    """The mistakes that bring these blocks closest, each in the passes that it helps; and how many were tried.

    They are judged on each side's worst block, by distance and not by bits, since the build may be another as well.
    """
    worst = [next(each) for _, each in groupby(blocks, lambda block: block.side)]
    # A mistake must also leave right the side of a pass that is right.
    differing = {block.direction for block in worst}
    sides = {block.side for block in worst}
    worst += [
        block
        for block in first_blocks(found.case, found.resolved)
        if block.direction in differing and block.side not in sides
    ]
    sample = DumpSample(found.case, worst)
    before = {direction: sample.distances(found.resolved, direction) for direction in sample.directions}
    before = {direction: distances for direction, distances in before.items() if any(distances.values())}
    mistakes = list(_neighbours(found, sample))
    scored = []
    for mistake in mistakes:
        case = mistake.read(found.case)
        posed = sample if case is found.case else DumpSample(case, worst)
        helped: dict[Direction, dict[str, float]] = {}
        for direction in (each for each in before if each in mistake.directions):
            try:
                kernel = replace(mistake, directions=(*helped, direction)).kernel(case, found.resolved.spec)
                after = posed.distances(kernel, direction)
            except FmhaError:  # this pass has no kernel for the other problem
                continue
            if _closer(before[direction], after):
                helped[direction] = after
        if helped and _can_be_told(mistake, sample, "forward" in helped):
            left = sum(sum(distances.values()) for distances in (before | helped).values())
            scored.append((left, _in_passes(mistake, tuple(helped), found)))
    least = min((left for left, _ in scored), default=0)
    return [mistake for left, mistake in scored if left == least], len(mistakes)


def _in_passes(mistake: Mistake, directions: tuple[Direction, ...], found: Comparison) -> Mistake:
    """A flag changes both passes, so the text says where only one of a dump's two has the other problem."""
    assert found.model.kernel
    if mistake.options and len(directions) < len(found.model.kernel.passes):
        return replace(mistake, text=f"in the {directions[0]} alone, {mistake.text}", directions=directions)
    return replace(mistake, directions=directions)


def _can_be_told(mistake: Mistake, sample: DumpSample, in_forward: bool) -> bool:
    """False if the dump's outputs are, by definition, the same with and without it: one key's O is V at any scale."""
    if not (mistake.options and in_forward):
        return True
    block = sample.blocks_of("forward")[0]
    posed = replace(sample.case, pass_="forward")
    mistaken = replace(posed, problem=replace(posed.problem, **mistake.options))
    right, wrong = (
        row_block(each, block.sequence, block.head, slice(block.start, block.stop)) for each in (posed, mistaken)
    )
    return any(not np.allclose(right[name], wrong[name], rtol=1e-7, atol=0) for name in posed.outputs)


def _closer(before: dict[str, float], after: dict[str, float]) -> bool:
    helps = any(after[name] * CLOSER < before[name] for name in before)
    return helps and all(after[name] <= min(2 * before[name] + 1e-6, _UNRELATED) for name in before)


def _neighbours(found: Comparison, sample: DumpSample) -> Iterator[Mistake]:
    case = found.case
    yield from _masks(case.problem)
    yield from _scales(case.problem, _scale_from_lse(sample) or _scale_from_gradients(found, sample))
    yield Mistake("the padding of the last key tile is not masked", record=_unmasked)
    for lse in _BASE_2:
        yield Mistake("LSE is in base 2", record=partial(_in_base_2, lse))
    yield from _strides(case)
    yield from _copies(case)
    yield from _block_scales(case)


def _masks(problem: Problem) -> Iterator[Mistake]:
    (left, right), aligned = problem.window, "bottom_right" if problem.mask == "none" else problem.mask
    other = "top_left" if aligned == "bottom_right" else "bottom_right"
    masks = {("none", (-1, -1)): "there is no mask"}
    masks[aligned, (-1, 0)] = "the window is ignored" if problem.windowed else "the mask is causal"
    if problem.seqlens_q != problem.seqlens_k:
        masks[other, (-1, 0)] = "the mask is causal"
        masks[other, problem.window if problem.mask != "none" else (-1, 0)] = (
            f"the mask is aligned {other.replace('_', '-')}"
        )
    for window in ((left - 1, right), (left + 1, right)) * (left > 0) + ((left, right + 1),) * (right >= 0):
        masks[aligned, window] = "the window is off by one"
    for (mask, window), text in masks.items():
        if (mask, window) != (problem.mask, problem.window):
            flags = f"--mask {mask}" + " --window {},{}".format(*window) * (mask != "none" and window != (-1, 0))
            yield Mistake(f"{text} ({flags})", {"mask": mask, "window": window})


def _scales(problem: Problem, fitted: float | None) -> Iterator[Mistake]:
    scale, padded = problem.softmax_scale, 1 << (problem.hdim_q - 1).bit_length()
    known = {
        "1/sqrt(hdim)": problem.hdim_q**-0.5,
        f"1/sqrt({padded}), for the padded head dim": padded**-0.5,
        "left out": 1.0,
        "1/hdim": 1 / problem.hdim_q,
        "applied twice": scale**2,
        "times log2(e)": scale * LOG2E_64,
        "over log2(e)": scale / LOG2E_64,
    }
    seen = [scale]
    for text, value in (known | ({"another": fitted} if fitted else {})).items():
        if not any(math.isclose(value, earlier, rel_tol=2e-6) for earlier in seen):
            seen.append(value)
            yield Mistake(f"the softmax scale is {text} (--scale {np.float32(value)!s})", {"softmax_scale": value})


def _scale_from_lse(sample: DumpSample) -> float | None:
    """The scale that gives some rows the dump's LSE, in float64."""
    case, block = sample.case, sample.blocks[0]
    if block.side != "forward" or "lse" not in case.outputs:
        return None
    block = block._replace(start=max(block.stop - 16, block.start))
    got, forward = block.of(case.problem, "lse", case.tensors["lse"]), replace(case, pass_="forward")

    def excess(scale: float) -> float:
        posed = replace(forward, problem=replace(case.problem, softmax_scale=scale))
        return float(np.mean(row_block(posed, block.sequence, block.head, slice(block.start, block.stop))["lse"] - got))

    return _root(excess, case.problem.softmax_scale, 1e-6)


def _scale_from_gradients(found: Comparison, sample: DumpSample) -> float | None:
    """Where only the backward differs: the scale at which the model gives a block's gradient the dump's size."""
    if sample.directions != ["backward"] or max(sample.distances(found.resolved, "backward").values()) < 2**-9:
        return None
    sample = DumpSample(sample.case, sample.blocks[-1:])

    def excess(scale: float) -> float:
        kernel = Mistake(options={"softmax_scale": scale}, directions=("backward",)).kernel(
            found.case, found.resolved.spec
        )
        outputs = [each for each in next(sample.replay(kernel, "backward")) if each.name != "d"]
        sizes = [(np.linalg.norm(widen(each.expected)), np.linalg.norm(widen(each.got))) for each in outputs]
        return float(sum(np.log(own / got) for own, got in sizes))

    return _root(excess, found.case.problem.softmax_scale, 5e-4)


def _root(excess: Callable[[float], float], start: float, precision: float) -> float | None:
    """The shortest decimal that is near a scale at which `excess` is 0, by secants."""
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


def _unmasked(pipeline: Forward | Backward) -> Forward | Backward:
    return pipeline.with_window(lambda window: window._replace(keys=FAR))


_BASE_2: tuple[Callable[[Forward, np.ndarray, np.ndarray, Scalars], np.ndarray], ...] = (
    lambda kernel, m, total, scalars: kernel.epilogue.lse(m, total, scalars) * LOG2E,
    lambda kernel, m, total, scalars: scalars.scale_log2 * m + kernel.functions.log2(total),
    lambda kernel, m, total, scalars: fma_array(m, scalars.scale_log2, kernel.functions.log2(total)),
)


def _in_base_2(lse: Callable[..., np.ndarray], pipeline: Forward | Backward) -> Forward | Backward:
    if isinstance(pipeline, Forward):
        return replace(pipeline, epilogue=replace(pipeline.epilogue, lse=partial(lse, pipeline)))
    softmax = replace(pipeline.softmax, lse_log2=lambda lse: np.where(lse == -np.inf, np.float32(0), lse))
    return replace(pipeline, softmax=softmax)


def _strides(case: Case) -> Iterator[Mistake]:
    """Most file formats lose strides, so for O and dO the usual pair of layouts is tried even if the dump has none."""
    shapes, placement, axes = logical_shapes(case.problem), case.placement, axis_names("o", case.problem.varlen)
    pairs = (
        ("dot_do_o", "do", "o"),
        ("dot_do_o", "o", "do"),
        ("main", "do", "q"),
        ("main", "v", "k"),
        ("main", "k", "q"),
    )
    for stage, name, other in pairs:
        text = f"{name} is read with the strides of {other}" + " when D is computed" * (stage == "dot_do_o")
        ways: tuple[Direction, ...] = ("forward", "backward") if name in "kv" else ("backward",)
        mistake = Mistake(text, record=partial(_with_strides_of, stage, name, other), directions=ways)
        if shapes[name] == shapes[other] and placement[name].strides != placement[other].strides:
            yield mistake
        elif stage == "dot_do_o" and placement[name].strides is None:
            for moved in (name, other):
                place = Place(dense_strides(axes, shapes[moved], HEADS_FIRST))
                laid = replace(placement, tensors={**placement.tensors, moved: place})
                yield replace(
                    mistake, text=f"{text}, and {moved} lies heads first", read=partial(replace, placement=laid)
                )


def _copies(case: Case) -> Iterator[Mistake]:
    """A dump may hold a view, though the call was given `.contiguous()` of it."""
    places = case.placement.tensors
    for name in (name for name in case.inputs if case.placement[name].strides):
        dense = replace(case.placement, tensors={**places, name: replace(places[name], strides=None)})
        label = case.labels.get(name, name)
        text = f"the kernel was given a contiguous copy of {label}, and the dump holds the view: save the copy"
        yield Mistake(text, read=partial(replace, placement=dense))


def _with_strides_of(launch: str, name: str, other: str, pipeline: Forward | Backward) -> Forward | Backward:
    launch = main_launch(pipeline).name if launch == "main" else launch
    guard = pipeline.guards.get(launch, {}).get(name)
    return pipeline.with_guard(launch, name, replace(guard, strides_of=other)) if guard else pipeline


def _block_scales(case: Case) -> Iterator[Mistake]:
    for name in (name for name in SCALES if name in case.tensors):
        x = case.tensors[name]
        others = {"is ignored, as if every scale were 1": np.ones_like(x)}
        if x.shape[-2] > 1:
            others["is that of head 0 in every head"] = np.broadcast_to(x[..., :1, :], x.shape)
            others["is that of the next head"] = np.roll(x, -1, axis=-2)
            others["is that of the head before"] = np.roll(x, 1, axis=-2)
        for text, values in others.items():
            yield Mistake(f"{name} {text}", read=partial(replace, tensors=case.tensors | {name: values}))
