"""`Ops` on a GPU. Tiles are torch tensors there, and no step that every problem has waits for the GPU.

IEEE 754 leaves the sign and payload of a NaN open, and processors differ in them. So no NaN may leave the GPU. Where
one would, or anything else cannot have the CPU's bits, `NeedsCpu` is raised, and the caller starts again on the CPU.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import gcd

import numpy as np
import torch

from fmha_ref.arith import exp2_lanes, special
from fmha_ref.arith.arrays import Elementwise
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.device import casts, matrix
from fmha_ref.arith.device.errors import NeedsCpu
from fmha_ref.arith.device.lanewise import grid_over, lanewise
from fmha_ref.arith.device.launch import constant, current_gpu, download, empty, launch, upload
from fmha_ref.arith.formats import E8M0, format_of
from fmha_ref.arith.matrix.gemm import Gemm, ScaledGemm
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.arith.vector import Vec
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.device_adds import Mirrors
from fmha_ref.atomics.device_copies import Copier
from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.space import Allocation
from fmha_ref.mx.p_cast import BlockCast, NarrowCast, UnscaledCast
from fmha_ref.problem.tensors import MX_BLOCK
from fmha_ref.tiles import device_check, device_steps, lane_steps
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.elementwise import LN2, LOG2E, ONE
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.ops import OWN_STEP, Loaded, Ops, RunningMax
from fmha_ref.tiles.sums import RowSum
from fmha_ref.tiles.work import Rect

_EXP2: dict[Elementwise, Callable[[Vec], Vec]] = {
    special.AMD.exp2: exp2_lanes.amd,
    special.SM90.exp2: exp2_lanes.sm90,
    special.Flushed(special.SM90.exp2): device_steps.flushed_sm90_exp2,
}
_BYTES_A_SCORE = 1024  # of the GPU's memory, for each score of a step: its tiles, the walked ones, and shares of dQ
_LARGEST_STEP = 2**26  # scores. A step then takes several times as long as the host needs to launch it.
_NEEDS_CPU = ("it met a NaN, whose bits differ between processors", "an operand of a product has more than 16 bits")
_CHECKED: set[Hashable] = set()


@dataclass
class _Ran:
    """What a pass has done where."""

    gpu: str | None = None  # its name, once a launch has used it
    on_cpu: dict[str, None] = field(default_factory=dict)  # the parts, in order


@dataclass(frozen=True)
class DeviceOps(Ops):
    """For one pass, on torch's current GPU. Use it from one thread."""

    threads: int = 1  # of the host, for its copies
    ran: _Ran = field(default_factory=_Ran, compare=False)

    takes_threads = False

    @cached_property
    def _host(self) -> Ops:
        return Ops(self.functions, self.ftz)

    @cached_property
    def _needs_cpu(self) -> torch.Tensor:
        """A flag for each of `_NEEDS_CPU`, which kernels set."""
        return upload(np.zeros(len(_NEEDS_CPU), np.int32))

    @cached_property
    def _copier(self) -> Copier:
        return Copier(self.threads)

    @cached_property
    def _mirrors(self) -> Mirrors:
        return Mirrors(self._copier, self._needs_cpu)

    def _check(self, check: Callable[..., None], *subject: Hashable) -> None:
        """Hold this GPU to the CPU, once in each process."""
        key = current_gpu(), check, *subject
        if key in _CHECKED:
            return
        _CHECKED.add(key)  # at once, since the check calls the step that asks for it
        try:
            check(DeviceOps(self.functions, self.ftz), self._host, *subject)
        except BaseException:
            _CHECKED.remove(key)
            raise

    def _watch(self, x: torch.Tensor) -> None:
        self._needs_cpu[0] |= x.isnan().any()

    def _settle(self) -> None:
        """Wait for the GPU, and give up if anything so far needs the CPU."""
        for reason, is_set in zip(_NEEDS_CPU, download(self._needs_cpu), strict=True):
            if is_set:
                raise NeedsCpu(reason)

    @contextmanager
    def running(self) -> Iterator[None]:
        """See `Ops`."""
        self.ran.gpu = torch.cuda.get_device_name()
        try:
            self._check(device_check.vector_steps)
            yield
            self._settle()
            self._mirrors.release_all()
        except torch.cuda.OutOfMemoryError as error:
            raise NeedsCpu("the GPU has too little free memory") from error
        finally:
            self._copier.wait()

    def on_cpu(self, part: str | None = None) -> Ops:
        """See `Ops`."""
        if part:
            self.ran.on_cpu[part] = None
        return self._host

    def notes(self, direction: str) -> tuple[str, ...]:
        """See `Ops`."""
        parts = "; ".join(self.ran.on_cpu)
        if not self.ran.gpu:
            return (f"The model's {direction} ran on the CPU: {parts}.",)
        but = f", but on the CPU: {parts}" if parts else ""
        return (f"The model's {direction} was computed on {self.ran.gpu}{but}.",)

    def step_size(self, threads: int) -> int:
        """See `Ops`."""
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        return min(total // _BYTES_A_SCORE, _LARGEST_STEP)

    def array(self, values: np.ndarray) -> torch.Tensor:
        """See `Ops`."""
        return upload(values)

    def numpy(self, tile: torch.Tensor | np.ndarray) -> np.ndarray:
        """See `Ops`. What is on the host already stays as it is."""
        if isinstance(tile, np.ndarray):
            return tile
        if tile.dtype == torch.float32:
            self._watch(tile)
        self._settle()
        return download(tile)

    def zeros(self, batch: int, lines: int, columns: int) -> torch.Tensor:
        """See `Ops`."""
        return empty(batch, lines, columns).zero_()

    def gather(self, rectangles: Rectangles) -> torch.Tensor:
        """See `Ops`. The elements cross to the GPU in their own type."""
        form = format_of(rectangles.dtype)
        codes = self._copier.load(rectangles)
        return codes if form.bits == 32 or form == E8M0 else casts.widen(form, codes)

    def write(self, rectangles: Rectangles, values: torch.Tensor | np.ndarray, add: AtomicAdd | None) -> None:
        """See `Ops`."""
        if add is None:
            self._mirrors.release(rectangles.allocation)
            self._copier.store(rectangles, self.numpy(values))
        elif not (isinstance(values, torch.Tensor) and self._mirrors.add(rectangles, values, add)):
            self.release(rectangles.allocation)
            self.on_cpu("some atomic adds").write(rectangles, self.numpy(values), add)

    def release(self, allocation: Allocation) -> None:
        """See `Ops`."""
        self._mirrors.release(allocation)
        self._copier.wait(allocation)

    def gemm(
        self,
        gemm: Gemm,
        a: torch.Tensor | Loaded,
        b: torch.Tensor | Loaded,
        acc: torch.Tensor | None = None,
        b_scales: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """See `Ops`."""
        if type(gemm) not in (Gemm, ScaledGemm):
            raise NeedsCpu("this kernel has a matrix product of its own kind")
        self._check(device_check.matrix_core, gemm.core, gemm.format, gemm.right_format, gemm.saturate)
        left, left_index, rows = self._operand(_Packer(self, gemm, 0), a, None)
        right, right_index, columns = self._operand(_Packer(self, gemm, 1), b, b_scales)
        out = empty(len(a), rows, columns) if acc is None else acc
        matrix.multiply(gemm, out, (left, right), (left_index, right_index), from_zero=acc is None)
        return out

    @staticmethod
    def _operand(
        pack: "_Packer", x: torch.Tensor | Loaded, scales: torch.Tensor | None
    ) -> tuple[matrix.Packed, torch.Tensor, int]:
        """The packed matrices, which of them each entry has, and their rows or columns."""
        packed, lines = x.form(pack) if isinstance(x, Loaded) else pack(x, scales)
        return packed, constant(x.index if isinstance(x, Loaded) else np.arange(len(x))), lines

    def mask(self, s: torch.Tensor, window: Window, at: Batch) -> torch.Tensor:
        """See `Ops`. The host masks one head's zeros, in the rectangles that need it, and all heads follow those."""
        cut = [n for n, rect in enumerate(at.rects) if _may_hide(window, rect)]
        if not cut:
            return s
        one_head = Batch(at.heads.cut(0, 1), at.rects[cut[0] : cut[-1] + 1])
        zeros = self._host.mask(np.zeros((len(one_head), *s.shape[1:]), np.float32), window, one_head)
        scores = s.view(len(at.rects), len(at.heads), -1)[cut[0] : cut[-1] + 1]
        lanewise(device_steps.masked, scores, scores, constant(zeros.reshape(len(zeros), 1, -1) != 0))
        return s

    def soft_cap(self, s: torch.Tensor, scale_log2: np.ndarray, cap: np.float32) -> torch.Tensor:
        """See `Ops`."""
        if self.functions.exp2 not in _EXP2:
            return self.apply(lambda x: self._host.soft_cap(x, scale_log2, cap), s, "the soft cap")
        self._check(device_check.soft_cap, self.functions)
        factors = constant(scale_log2 * LN2 * (ONE / cap))[:, None, None]
        reciprocals = _reciprocals(current_gpu(), self.functions)
        return lanewise(device_steps.soft_capped, s, s, factors, LOG2E * cap, _EXP2[self.functions.exp2], reciprocals)

    def online_exponents(
        self, s: torch.Tensor, scale_log2: np.ndarray, unfused: np.ndarray, state: RunningMax
    ) -> torch.Tensor:
        """See `Ops`."""
        offsets = empty(*state.m.shape)
        results = state.m, state.alpha, state.skip_rescale, offsets
        form, threshold, guarded_max = state.rule
        rule = form, threshold, int(guarded_max)
        launch(device_steps.take_maximum, grid_over(*offsets.shape), s, constant(scale_log2), results, rule, self.ftz)
        return self.exponents(s, scale_log2, offsets, unfused)

    def exponents(
        self, s: torch.Tensor, scale_log2: np.ndarray, offsets: torch.Tensor, unfused: np.ndarray
    ) -> torch.Tensor:
        """See `Ops`."""
        scales = constant(scale_log2)[:, None, None]
        is_unfused = constant(unfused)[None, : s.shape[1], None]
        return lanewise(device_steps.exponent, s, s, scales, offsets[:, None], is_unfused, self.ftz)

    def exp2(self, x: torch.Tensor) -> torch.Tensor:
        """See `Ops`."""
        if isinstance(x, np.ndarray):  # an epilogue's, of each row's statistics
            return self._host.exp2(x)
        if self.functions.exp2 not in _EXP2:
            return self.apply(self._host.exp2, x, "exp2")
        self._check(device_check.exp2, self.functions)
        tile = x if x.ndim == 3 else x[None]
        lanewise(_EXP2[self.functions.exp2], tile, tile)
        return x

    def row_sum(self, order: RowSum, sums: torch.Tensor, p: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
        """See `Ops`."""
        launch(device_steps.row_sum, grid_over(*alpha.shape), order, sums, p, alpha, self.ftz)
        return sums

    def scale_rows(self, o: torch.Tensor, factors: torch.Tensor, skipped: torch.Tensor | None = None) -> torch.Tensor:
        """See `Ops`."""
        is_skipped = constant(np.zeros((1, 1), bool)) if skipped is None else skipped
        return lanewise(device_steps.scaled_unless, o, o, factors[:, None], is_skipped[:, None], self.ftz)

    def scale(self, x: torch.Tensor, factor: np.float32 | None) -> torch.Tensor:
        """See `Ops`."""
        return x if factor is None else lanewise(lane_steps.scaled, x, x, np.float32(factor), self.ftz)

    def cast(self, rule: Cast, x: torch.Tensor) -> torch.Tensor:
        """See `Ops`."""
        self._check(device_check.cast, rule)
        if rule.format.bits < 8:  # the sign of a NaN would become that of a number
            self._watch(x)
        return casts.round_to(rule, x, x)

    def narrow(self, rule: Cast, x: torch.Tensor) -> torch.Tensor:
        """See `Ops`."""
        self._check(device_check.cast, rule)
        self._watch(x)
        return casts.round_to(rule, x, empty(*x.shape)) if rule.format.bits == 32 else casts.encode(rule, x)

    def encode(self, rule: Cast, x: torch.Tensor) -> np.ndarray:
        """See `Ops`."""
        return self.numpy(self.narrow(rule, x)).view(rule.format.dtype)

    def cast_narrow(
        self, rule: NarrowCast, p: torch.Tensor, real_rows: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """See `Ops`."""
        if not isinstance(rule, UnscaledCast | BlockCast):
            values, scales, lost = self.on_cpu("the cast of P").cast_narrow(rule, self.numpy(p), real_rows)
            return upload(values), None if scales is None else upload(scales), upload(lost)
        self._check(device_check.narrow_cast, rule)
        if rule.cast.format.bits < 8:  # as in `cast`
            self._watch(p)
        batch, keys, rows = p.shape
        shape = batch, keys // gcd(keys, MX_BLOCK), rows
        counts = empty(3, *shape, dtype=torch.uint8)
        scales = factor = block_scales = None
        if isinstance(rule, BlockCast):
            scales = empty(*shape, dtype=torch.uint8)
            block_scales = scales, rule.reciprocal, np.int32(rule.least)
        else:
            factor = rule.factor
        arguments = p, constant(real_rows), rule.cast.rule, factor, block_scales, counts
        launch(device_steps.cast_narrow, grid_over(*shape), *arguments)
        return p, scales, counts.view(3, -1).sum(1)

    def score_gradient(self, p: torch.Tensor, dp: torch.Tensor, d: torch.Tensor) -> torch.Tensor:
        """See `Ops`."""
        return lanewise(lane_steps.score_gradient, dp, p, dp, d[:, None], self.ftz)

    def apply(self, function: Callable[[np.ndarray], np.ndarray], x: torch.Tensor, part: str) -> torch.Tensor:
        """See `Ops`."""
        return x.copy_(upload(self.on_cpu(part).apply(function, self.numpy(x), part)))

    def each(
        self,
        step: Callable[..., None],
        tile: torch.Tensor,
        arguments: Iterable[tuple[object, ...]],
        part: str = OWN_STEP,
    ) -> torch.Tensor:
        """See `Ops`."""
        return self.apply(lambda x: self._host.each(step, x, arguments), tile, part)


@dataclass(frozen=True)
class _Packer:
    """Packs one side of a product. Equal ones give equal forms, so `Loaded` keeps one for them all."""

    ops: DeviceOps
    gemm: Gemm
    side: int

    def __call__(self, x: torch.Tensor, scales: torch.Tensor | None) -> tuple[matrix.Packed, int]:
        gemm = self.gemm
        if isinstance(gemm, ScaledGemm) and gemm.side == ("left", "right")[self.side]:
            product = lanewise(lane_steps.scaled, empty(*x.shape), x, gemm.factor, np.float32(0))
            x = self.ops.cast(Cast(gemm.format), product)
        if not self.side:
            x = x.mT
            scales = None if scales is None else scales.mT
        return matrix.pack(gemm, self.side, x, scales, self.ops._needs_cpu[1:]), x.shape[2]


def _may_hide(window: Window, rect: Rect) -> bool:
    has_other_splits = rect.work.split_start > rect.k_start or rect.work.split_end < rect.k_end
    return has_other_splits or not window.shows_all(rect.k_start, rect.k_end, rect.q_start, rect.q_end)


@cache
def _reciprocals(gpu: Hashable, functions: SpecialFunctions) -> torch.Tensor:
    significands = (ONE.view(np.int32) + np.arange(2**23, dtype=np.int32)).view(np.float32)
    return upload(functions.rcp(significands))
