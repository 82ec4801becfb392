"""Compares what two checkouts dispatch, over a wide grid of calls. This builds and runs nothing."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fmha_ref.backends.interface import with_checkout
from fmha_ref.families.choice import Choice, KernelInstance
from fmha_ref.families.kernel import Direction
from fmha_ref.families.plans.change import Change, Reach
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import dispatch
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import DoesNotBuild, FmhaError, NoKernel, NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.workflows.recipe import Recipe

Lengths = int | tuple[int, ...]  # a tuple is group mode
_Pair = tuple[Lengths, Lengths]
_Options = dict[str, Any]
AnyChange = Change[Any]

# Each list starts with what is most used.
_DTYPES = {"forward": ("bf16", "fp16", "fp8", "mxfp8", "mxfp4"), "backward": ("bf16", "fp16")}
_HDIMS = ((128, 128), (64, 64), (192, 128), *((n, n) for n in (256, 192, 96, 32, 160, 80, 72, 40, 100)), (96, 128))
_USUAL_HDIMS = 5  # the first so many
_MASKS: tuple[_Options, ...] = (
    {},
    {"mask": "bottom_right"},
    {"mask": "top_left"},
    {"mask": "bottom_right", "window": (50, 7)},
)
_FEATURES: dict[str, _Options] = {
    "bias": {"bias": True},
    "alibi": {"alibi": True},
    "dropout": {"dropout_p": 0.25},
    "sink_logits": {"sink_logits": True},
    "softcap": {"softcap": 4.0},
    "sink_tokens": {"sink_tokens": 4, "mask": "top_left", "window": (50, 0)},
}
# Tails, whole tiles of every size, each on one side only, few rows, and enough rows for the largest tiles.
_LENGTHS: tuple[_Pair, ...] = (
    *((70, 90), (70, 70), (70, 256), (256, 90), (256, 256), (384, 384), (64, 64)),
    *((9, 90), (1, 256), (32, 256), (2050, 90), (2048, 256)),
    *(((70, 33), (90, 20)), ((9, 5), (90, 20))),
)


class Call(NamedTuple):
    """A kind of call that reaches a kernel, with lengths that do."""

    spec: Spec
    direction: Direction
    options: Mapping[str, Any]  # of `make_problem`, but for the lengths
    lengths: _Pair

    def problem(self, **changes: Any) -> Problem:
        """The problem of this call."""
        seqlen_q, seqlen_k = self.lengths
        return make_problem(**{"seqlen_q": seqlen_q, "seqlen_k": seqlen_k, **self.options, **changes})

    def recipe(self) -> Recipe:
        """The same, with seeded inputs."""
        return Recipe(self.problem(), self.direction, str(self.spec))


@dataclass
class Touched:
    """A kernel that the change reaches."""

    name: str  # HEAD's
    reach: Reach
    calls: list[Call] = field(default_factory=list)  # one of each kind; first, that with most lengths

    @property
    def title(self) -> str:
        """The kernel's name, with its GPU."""
        return f"{self.calls[0].spec.arch} {self.name}"


@dataclass
class Survey:
    """The result for one spec and one pass."""

    spec: Spec
    direction: Direction
    calls: int = 0
    lost: list[tuple[Call, str, str]] = field(default_factory=list)  # each with BASE's kernel, and HEAD's cause
    touched: dict[str, Touched] = field(default_factory=dict)  # by `Reach.kernel`
    does_not_build: str = ""  # HEAD's error
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # why some of HEAD's dispatch is not known


class Dispatcher:
    """One checkout under one spec."""

    def __init__(self, spec: Spec, direction: Direction, sources: Sources) -> None:
        self._spec = spec
        self._direction = direction
        self._sources = sources
        self._specs: dict[str, Spec] = {}  # by dtype, with what the checkout settles

    def __call__(self, problem: Problem, placement: Placement | None = None) -> Choice[KernelInstance]:
        """What it launches."""
        try:
            if problem.dtype not in self._specs:
                self._specs[problem.dtype] = with_checkout(self._spec, problem, self._sources)[0]
            choices = dispatch(self._specs[problem.dtype], problem, self._direction, placement, self._sources)
        except NoKernel as error:
            return Choice(None, cause=str(error))
        return choices[self._direction]


def survey(change: AnyChange, chunk: list[tuple[Spec, Direction]], threads: int | None = None) -> list[Survey]:
    """This runs on a worker."""
    return [_survey(change, spec, direction) for spec, direction in chunk]


def _survey(change: AnyChange, spec: Spec, direction: Direction) -> Survey:
    found = Survey(spec, direction)
    base = Dispatcher(spec, direction, change.base)
    head = Dispatcher(spec, direction, change.head)
    base_builds = True
    doubts: list[str] = []
    hits: Counter[tuple[str, str]] = Counter()
    for call, problem in _calls(spec, direction, change):
        found.calls += 1
        try:
            now = head(problem)
        except DoesNotBuild as error:
            found.does_not_build = str(error)
            return found
        except NotModelled as error:
            doubts.append(str(error))
            continue
        doubts += now.doubts
        before = None
        try:
            before = now.instance if change.same_dispatch else (base(problem).instance if base_builds else None)
        except DoesNotBuild as error:
            base_builds = False
            found.notes.append(f"BASE does not build, so HEAD is judged alone: {error}")
        except NotModelled:
            pass
        if now.instance is None and before:
            found.lost.append((call, before.name, now.cause))
        elif now.instance and (reach := change.reach(before, now.instance)):
            touched = found.touched.setdefault(reach.kernel, Touched(now.instance.name, reach))
            hits[reach.kernel, _kind(call)] += 1
            if hits[reach.kernel, _kind(call)] == 1:
                touched.calls.append(call)
    for kernel, touched in found.touched.items():
        touched.calls.sort(key=lambda call: -hits[kernel, _kind(call)])
        touched.name = head(touched.calls[0].problem()).require().name
    (found.notes if change.same_dispatch else found.unchecked).extend(dict.fromkeys(doubts))
    return found


def _kind(call: Call) -> str:
    return f"{call.options} {isinstance(call.lengths[0], tuple)}"


def _calls(spec: Spec, direction: Direction, change: AnyChange) -> Iterator[tuple[Call, Problem]]:
    paged = [(dict(options), _LENGTHS[:1]) for options in change.paged_calls(spec)]
    for options, all_lengths in paged or _kinds_of_call(direction, change):
        for lengths in all_lengths:
            call = Call(spec, direction, options, lengths)
            try:
                problem = call.problem()
            except FmhaError:  # such as a feature that does not go with this type
                break
            yield call, problem


def _kinds_of_call(direction: Direction, change: AnyChange) -> Iterator[tuple[_Options, Sequence[_Pair]]]:
    """The 8-bit types, and each optional feature by itself, are tried on fewer shapes."""
    extras = [options for name, options in _FEATURES.items() if name in change.features]
    if direction == "backward" and change.features:
        extras.append({"deterministic": True})
    for dtype, (hdim, hdim_v) in itertools.product(_DTYPES[direction], dict.fromkeys(_HDIMS + change.hdims)):
        plain = {"dtype": dtype, "hdim": hdim, "hdim_v": hdim_v}
        is_16_bit = dtype in ("bf16", "fp16")
        is_usual = (hdim, hdim_v) in _HDIMS[:_USUAL_HDIMS] + change.hdims
        if is_16_bit or is_usual:
            yield from ((plain | mask, _LENGTHS) for mask in _MASKS)
        if is_16_bit and is_usual:
            yield from ((plain | mask | extra, _LENGTHS[::4]) for extra in extras for mask in _MASKS[:2])
