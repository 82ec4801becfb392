"""Probes of matrix instructions. Each wave executes one, on a block of operands of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.formats import BF16, E2M1, E4M3, E4M3_FNUZ, FP16, FP32, Format
from fmha_ref.arith.gpus import Gpu
from fmha_ref.arith.matrix.block import SCALE_BLOCK
from fmha_ref.arith.matrix.cores import CORES, MatrixCore
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.gpu.probes.probe import Experiment, Probe, boundary_values, hexadecimal, spread_values

Map = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]  # (lane, element) to two indices
_Index = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Fragments:
    """Which element of each matrix a lane holds in each of its registers."""

    shape: tuple[int, int, int]  # m, n, k
    counts: tuple[int, int, int]  # elements in a lane: of a, of b, of c and d
    a: Map  # row, k
    b: Map  # column, k
    d: Map  # row, column
    scale: Map | None = None  # row or column, block; for the four bytes of a scale register


def _amd(m: int, k: int, wave: int, k_of: _Index, row_of: _Index, scale: Map | None = None) -> Fragments:
    """`k_of` and `row_of` take the lane's group of m lanes, and the element."""

    def operand(lane: np.ndarray, e: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return lane % m, k_of(lane // m, e)

    held = m * k // wave
    counts = (held, held, m * m // wave)
    return Fragments((m, m, k), counts, operand, operand, lambda lane, r: (row_of(lane // m, r), lane % m), scale)


def _cdna_row(group: np.ndarray, r: np.ndarray) -> np.ndarray:
    return 4 * group + r % 4 + 8 * (r // 4)


def _mfma(m: int, k: int) -> Fragments:
    return _amd(m, k, 64, lambda group, e: group * (m * k // 64) + e, _cdna_row)


def _scaled_mfma(m: int, k: int) -> Fragments:
    def k_of(group: np.ndarray, e: np.ndarray) -> np.ndarray:
        return e // 16 * (k // 2) + 16 * group + e % 16

    return _amd(m, k, 64, k_of, _cdna_row, scale=lambda lane, byte: (lane % m, lane // m))


def _gfx12_wmma(k: int, run: int, scale: Map | None = None) -> Fragments:
    """The two halves of the wave take turns, `run` elements at a time."""
    return _amd(16, k, 32, lambda half, e: (2 * (e // run) + half) * run + e % run, lambda half, r: 8 * half + r, scale)


_GFX11_WMMA = replace(_amd(16, 16, 32, lambda half, e: e, lambda half, r: 2 * r + half), counts=(16, 16, 8))
_NVIDIA_MMA = Fragments(
    shape=(16, 8, 16),
    counts=(8, 4, 4),
    a=lambda lane, e: (lane // 4 + 8 * (e // 2 % 2), 2 * (lane % 4) + e % 2 + 8 * (e // 4)),
    b=lambda lane, e: (lane // 4, 2 * (lane % 4) + e % 2 + 8 * (e // 2)),
    d=lambda lane, r: (lane // 4 + 8 * (r // 2), 2 * (lane % 4) + r % 2),
)
_NVIDIA_BODY = """float d[4];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.%s.%s.f32 {%%0,%%1,%%2,%%3}, {%%4,%%5,%%6,%%7}, {%%8,%%9}, "
        "{%%10,%%11,%%12,%%13};"
        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
        : "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3]), "r"(in[4]), "r"(in[5]), "f"(__uint_as_float(in[6])),
          "f"(__uint_as_float(in[7])), "f"(__uint_as_float(in[8])), "f"(__uint_as_float(in[9])));
    for (int r = 0; r < 4; ++r) out[r] = __float_as_uint(d[r]);"""


class _Instruction(NamedTuple):
    name: str
    format: Format
    fragments: Fragments
    body: str


def _builtin(
    builtin: str, form: Format, fragments: Fragments, operand: str, arguments: str = "a, b, c, 0, 0, 0"
) -> _Instruction:
    """AMD's instruction that `__builtin_amdgcn_BUILTIN` gives. `operand` is the C type of a and b."""
    words = fragments.counts[0] * form.bits // 32
    results = fragments.counts[2]
    scales = f"const int sa = in[{2 * words + results}], sb = in[{2 * words + results + 1}];"
    body = f"""const auto a = load<{operand}>(in), b = load<{operand}>(in + {words});
    const auto c = load<Vector<float, {results}>>(in + {2 * words});
    {scales if fragments.scale else ""}
    store(out, __builtin_amdgcn_{builtin}({arguments}));"""
    return _Instruction("v_" + builtin.partition("_w32")[0] + "_fp4" * (form is E2M1), form, fragments, body)


_CDNA = tuple(
    _builtin(f"mfma_f32_{m}x{m}x{k}{suffix}", form, _mfma(m, k), f"Vector<{element}, 4>")
    for m, k in ((32, 8), (16, 16))
    for suffix, form, element in (("bf16_1k", BF16, "short"), ("f16", FP16, "_Float16"))
)
_SIXTEEN_BIT = (("bf16", BF16, "__bf16"), ("f16", FP16, "_Float16"))
_CDNA4 = (
    *(
        _builtin(f"mfma_f32_{m}x{m}x{k}_{suffix}", form, _mfma(m, k), f"Vector<{element}, 8>")
        for m, k in ((32, 16), (16, 32))
        for suffix, form, element in _SIXTEEN_BIT
    ),
    *(
        _builtin(
            f"mfma_scale_f32_{m}x{m}x{k}_f8f6f4",
            E4M3,
            _scaled_mfma(m, k),
            "Vector<int, 8>",
            "a, b, c, 0, 0, 0, sa, 0, sb",
        )
        for m, k in ((32, 64), (16, 128))
    ),
    _builtin(
        "mfma_scale_f32_32x32x64_f8f6f4",
        E2M1,
        replace(_mfma(32, 64), scale=_scaled_mfma(32, 64).scale),
        "Vector<int, 8>",  # of which fp4 uses the first four
        "a, b, c, 4, 4, 0, sa, 0, sb",
    ),
)
_RDNA_TYPES = (("bf16", BF16, "short"), ("f16", FP16, "_Float16"))
_RDNA3 = tuple(
    _builtin(f"wmma_f32_16x16x16_{suffix}_w32", form, _GFX11_WMMA, f"Vector<{element}, 16>", "a, b, c")
    for suffix, form, element in _RDNA_TYPES
)
_RDNA4 = (
    *(
        _builtin(f"wmma_f32_16x16x16_{suffix}_w32_gfx12", form, _gfx12_wmma(16, 4), f"Vector<{e}, 8>", "a, b, c")
        for suffix, form, e in _RDNA_TYPES
    ),
    _builtin("wmma_f32_16x16x16_fp8_fp8_w32_gfx12", E4M3, _gfx12_wmma(16, 8), "Vector<int, 2>", "a, b, c"),
)
_GFX1250 = (
    *(
        _builtin(
            f"wmma_f32_16x16x32_{suffix}", form, _gfx12_wmma(32, 8), f"Vector<{element}, 16>", "0, a, 0, b, 0, c, 0, 0"
        )
        for suffix, form, element in _SIXTEEN_BIT
    ),
    _builtin(
        "wmma_scale_f32_16x16x128_f8f6f4",
        E4M3,
        _gfx12_wmma(128, 16, scale=lambda lane, byte: (lane % 16, byte)),
        "Vector<int, 16>",
        "0, a, 0, b, 0, c, 0, 0, sa, 0, 0, sb, 0, 0",
    ),
)
# By instruction set.
_INSTRUCTIONS = {
    "CDNA2": _CDNA,
    "CDNA3": (*_CDNA, _builtin("mfma_f32_32x32x16_fp8_fp8", E4M3_FNUZ, _mfma(32, 16), "long")),
    "CDNA4": (*_CDNA, *_CDNA4, _builtin("mfma_f32_32x32x16_fp8_fp8", E4M3, _mfma(32, 16), "long")),
    "RDNA3": _RDNA3,
    "RDNA4": _RDNA4,
    "GFX1250": _GFX1250,
    "PTX": tuple(
        _Instruction(f"mma_m16n8k16_{name}", form, _NVIDIA_MMA, _NVIDIA_BODY % (name, name))
        for name, form, _ in _SIXTEEN_BIT
    ),
}


def matrix_probes(gpu: Gpu) -> list[Probe]:
    """The probes of the GPU's matrix instructions for 16 bits and fewer."""
    probes = []
    for name, form, fragments, body in _INSTRUCTIONS[gpu.instruction_set]:
        group = "matrix" if form.bits == 16 else "matrix_narrow"
        probes.append(Probe(name, group, body, partial(_experiment, form, fragments, gpu.wave_size)))
    return probes


def _block(rng: np.random.Generator, form: Format, shape: tuple[int, int, int], turn: int) -> list[np.ndarray]:
    """a, b transposed, and c. The kinds take turns: ordinary, spread out, cancelling, and two of boundary values."""
    m, n, k = shape
    shapes = ((form, (m, k)), (form, (n, k)), (FP32, (m, n)))
    if turn % 8 >= 6:
        return [boundary_values(rng, kind, size, finite=turn % 8 == 6) for kind, size in shapes]
    a, b, c = (spread_values(rng, kind, size, (0, 0, 2, 6, 12, 1)[turn % 8]) for kind, size in shapes)
    if turn % 8 == 5:
        c = -(a.astype(np.float64) @ b.astype(np.float64).T).astype(np.float32)
    return [a, b, c]


def _experiment(form: Format, fragments: Fragments, wave: int, rng: np.random.Generator, waves: int) -> Experiment:
    m, n, k = fragments.shape
    a, b, c = map(np.stack, zip(*(_block(rng, form, fragments.shape, turn) for turn in range(waves)), strict=True))
    scales = [rng.integers(120, 135, (waves, rows, k // SCALE_BLOCK), np.uint8) for rows in (m, n) if fragments.scale]
    lanes = np.arange(wave)[:, None]

    def registers(blocks: np.ndarray, where: Map, count: int) -> np.ndarray:
        first, second = np.broadcast_arrays(*where(lanes, np.arange(count)), np.arange(count))[:2]
        held = np.ascontiguousarray(blocks[:, first, second]).view(np.uint8)
        if blocks.dtype == E2M1.dtype:
            held = (held[..., ::2] & 0xF | held[..., 1::2] << 4).astype(np.uint8)
        return held.view(np.uint32).reshape(waves * wave, -1)

    def decode(words: np.ndarray) -> np.ndarray:
        d = np.empty_like(c)
        d[:, *fragments.d(lanes, np.arange(words.shape[1]))] = words.view(np.float32).reshape(waves, wave, -1)
        return d

    def predict(core: MatrixCore) -> np.ndarray:
        gemm = Gemm(core, form)
        d = c.copy()
        for i in range(waves):
            left, right = (scales[0][i], scales[1][i].T) if scales else (None, None)
            gemm.accumulate(
                d[i], gemm.left(a[i].astype(np.float32), left), gemm.right(b[i].astype(np.float32).T, right)
            )
        return d

    def operands(index: tuple[int, ...]) -> dict[str, str]:
        i, row, column = index
        named = {"a": a[i, row], "b": b[i, column], "c": c[index]}
        if scales:
            named |= {"a_scales": scales[0][i, row], "b_scales": scales[1][i, column]}
        return {name: hexadecimal(values) for name, values in named.items()}

    maps = fragments.a, fragments.b, fragments.d
    parts = list(map(registers, (a, b, c), maps, fragments.counts))
    parts += [registers(blocks, fragments.scale, 4) for blocks in scales if fragments.scale]
    cores = [core for core in CORES.values() if form.name in core.formats and (core.scaled or not scales)]
    predictions = {core.name: predict(core) for core in cores}
    return Experiment(np.hstack(parts), np.zeros_like(parts[2]), decode, predictions, operands)
