"""Holds a GPU to the CPU on boundary inputs, before it computes anything with a step.

A compiler that fuses a multiply with an add, or a GPU that flushes subnormals, would otherwise give wrong bits in
silence. Each function takes the `Ops` of both, and raises `Unavailable` if they differ.
"""

from collections.abc import Callable

import numpy as np
import torch

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.device.launch import download
from fmha_ref.arith.formats import Format
from fmha_ref.arith.matrix.cores import MatrixCore
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.mx.p_cast import NarrowCast
from fmha_ref.problem.errors import Unavailable
from fmha_ref.tiles.lane_steps import Rescale
from fmha_ref.tiles.ops import Loaded, Ops, RunningMax
from fmha_ref.tiles.sums import Carry, RowSum

_SIZE = 32  # lines and columns of each entry
_EDGES = (0.0, -0.0, np.inf, -np.inf, 1.0, -1.0, -126.0, -149.0, 128.0, 2.0**-149, 2.0**-126, 2.0**-24)
# The least and the greatest exponent of a, b and c in each entry: the fast path, its edges, and beyond them.
_PRODUCT_RANGES = (
    ((-2, 2), (-2, 2), (-2, 6)),
    ((-14, 0), (-14, 0), (0, 24)),
    ((-14, 14), (-14, 14), (-40, 40)),
    ((-48, -46), (-47, -46), (-95, -90)),
    ((-110, -94), (-6, 0), (-60, -55)),
    ((10, 23), (10, 23), (-95, 99)),
    ((-135, -120), (-20, 15), (-150, -120)),
    ((-26, -5), (-26, -5), (-60, -10)),
    ((60, 64), (58, 63), (120, 127)),
)


def _spread(rng: np.random.Generator, low: int, high: int, lines: int = _SIZE, columns: int = _SIZE) -> np.ndarray:
    """Both signs, some zeros, and exponents from low to high. Half have short fractions, which make ties common."""
    shape = lines, columns
    fraction = np.where(rng.random(shape) < 0.5, rng.random(shape), rng.integers(0, 4, shape) / 4)
    size = (1 + fraction) * 2.0 ** rng.integers(low, high + 1, shape)
    return (size * rng.choice([-1, -1, -1, 0, 1, 1, 1], shape)).astype(np.float32)


def _boundary_tile(seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    tile = np.stack([_spread(rng, *exponents) for exponents in ((-3, 7), (-30, 17), (-150, -120), (-150, 127))])
    tile[-1, 0] = rng.choice(_EDGES, _SIZE)
    return tile


def _compare(what: str, device: Ops, host: Ops, step: Callable[[Ops], object], nans_too: bool = False) -> None:
    """`step` gives a tile or a tuple of them. Unless `nans_too`, any NaN counts as any other."""
    with np.errstate(all="ignore"):
        results = [each if isinstance(each, tuple) else (each,) for each in (step(device), step(host))]
    for tile, expected in zip(*results, strict=True):
        if expected is None:
            continue
        got = download(tile).view(expected.dtype)
        words = [np.ascontiguousarray(x).view(f"u{x.itemsize}") for x in (got, expected)]
        differs = words[0] != words[1]
        if expected.dtype == np.float32 and not nans_too:
            differs &= ~(np.isnan(got) & np.isnan(expected))
        if differs.any():
            raise Unavailable(
                f"{torch.cuda.get_device_name()} does not give the CPU's bits for {what}: {differs.sum()} of "
                f"{differs.size} boundary values differ, first {words[0][differs][0]:#x} for {words[1][differs][0]:#x}"
                ". Use --device cpu, and report this with your versions of torch and Triton"
            )


def vector_steps(device: Ops, host: Ops) -> None:
    """The multiplies, adds and fmas of both passes."""
    x, y = _boundary_tile(0), _boundary_tile(1)
    scales = np.full(len(x), 0.127517, np.float32)
    unfused = np.arange(_SIZE) % 2 == 1
    order = RowSum((Carry((0, (1, 2))), Carry((3, 4), fused=False)))

    def softmax(ops: Ops) -> tuple[object, ...]:
        m, alpha, skipped = (ops.array(each.copy()) for each in (y[:, 0], y[:, 1], y[:, 2] > 0))
        state = RunningMax(m, alpha, skipped, (int(Rescale.FUSED), np.float32(8), True))
        return ops.online_exponents(ops.array(x.copy()), scales, unfused, state), m, alpha, skipped

    steps: dict[str, Callable[[Ops], object]] = {
        "the online softmax": softmax,
        "a row sum": lambda ops: ops.row_sum(order, *map(ops.array, (abs(y[:, :2]), abs(x), abs(y[:, 3])))),
        "a multiply": lambda ops: ops.scale_rows(ops.array(x.copy()), ops.array(y[:, 0].copy())),
        "dS": lambda ops: ops.score_gradient(ops.array(x), ops.array(y.copy()), ops.array(x[:, 1].copy())),
    }
    for what, step in steps.items():
        _compare(what, device, host, step)


def exp2(device: Ops, host: Ops, functions: SpecialFunctions) -> None:
    """Both have these functions."""
    _compare(f"{functions.name}'s exp2", device, host, lambda ops: ops.exp2(ops.array(_boundary_tile(2))))


def soft_cap(device: Ops, host: Ops, functions: SpecialFunctions) -> None:
    """Both have these functions."""
    x = _boundary_tile(3)
    scales = np.ones(len(x), np.float32)
    what = f"the soft cap with {functions.name}'s rcp"
    _compare(what, device, host, lambda ops: ops.soft_cap(ops.array(x.copy()), scales, np.float32(3)))


def cast(device: Ops, host: Ops, rule: Cast) -> None:
    """The values and the codes."""
    x = _boundary_tile(4)

    def both(ops: Ops) -> tuple[object, ...]:
        return ops.cast(rule, ops.array(x.copy())), ops.narrow(rule, ops.array(x))

    _compare(f"the cast to {rule.format.name}", device, host, both, nans_too=True)


def narrow_cast(device: Ops, host: Ops, rule: NarrowCast) -> None:
    """The values, the block scales and the counts."""
    p = abs(_boundary_tile(5))
    real_rows = np.full(len(p), _SIZE - 1)
    _compare("the cast of P", device, host, lambda ops: ops.cast_narrow(rule, ops.array(p.copy()), real_rows))


def matrix_core(device: Ops, host: Ops, core: MatrixCore, left: Format, right: Format | None, saturate: bool) -> None:
    """Both the fast path and the definition."""
    gemm = Gemm(core, left, right_format=right, saturate=saturate)
    rng = np.random.default_rng(6)
    depth = 2 * _SIZE
    a = Cast(left).round(np.stack([_spread(rng, *ranges[0], _SIZE, depth) for ranges in _PRODUCT_RANGES]))
    b = Cast(right or left).round(np.stack([_spread(rng, *ranges[1], depth) for ranges in _PRODUCT_RANGES]))
    c = np.stack([_spread(rng, *ranges[2]) for ranges in _PRODUCT_RANGES])
    a_scales = rng.integers(120, 135, (len(a), _SIZE, 2)).astype(np.uint8)

    def multiply(ops: Ops) -> object:
        scales = [ops.array(x.copy()) if core.scaled else None for x in (a_scales, a_scales.mT)]
        loaded = Loaded(ops.array(a), scales[0], np.arange(len(a)))
        return ops.gemm(gemm, loaded, ops.array(b), ops.array(c.copy()), scales[1])

    _compare(f"the {core.name} matrix core on {left.name}", device, host, multiply, nans_too=True)
