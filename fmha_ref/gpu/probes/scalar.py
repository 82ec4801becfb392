"""Probes of instructions that take one or two floats in each lane: exp2, log2, rcp, casts and the atomic add."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from fmha_ref.arith.casts import Cast, Overflow, Rounding
from fmha_ref.arith.formats import BF16, FP16, FP32, Format
from fmha_ref.arith.gpus import Gpu
from fmha_ref.arith.special import FUNCTIONS
from fmha_ref.atomics.adds import NATIVE_ADDS
from fmha_ref.gpu.probes.buffers import descriptor
from fmha_ref.gpu.probes.probe import Experiment, Probe, boundary_values, hexadecimal, random_bits, spread_values

Model = Callable[[np.ndarray], np.ndarray]
Draw = Callable[[np.random.Generator, int], np.ndarray]

_SAMPLES_PER_WAVE = 1024  # for each matrix instruction that the other probes run, since these cost far less
# Where each function is mostly used: exp2 below 0, and the others on sums of its results.
_WORKING_RANGES: dict[str, Draw] = {
    "exp2": lambda rng, count: -rng.uniform(0, 32, count) * rng.choice([1, 1, 4, 2**-6], count),
    "log2": lambda rng, count: 2 ** (rng.uniform(-1, 16, count) * rng.choice([1, 1, 2**-8], count)),
    "rcp": lambda rng, count: 2 ** rng.uniform(-1, 16, count),
}


def scalar_probes(gpu: Gpu) -> list[Probe]:
    """The probes of the GPU's special functions, casts and float32 atomic add."""
    return [*_function_probes(gpu), *_cast_probes(gpu), _atomic_probe(gpu)]


def _function_probes(gpu: Gpu) -> list[Probe]:
    names = {"exp2": ("ex2", "exp", "exp2f"), "log2": ("lg2", "log", "logf"), "rcp": ("rcp", "rcp", "rcpf")}
    probes = []
    for function, (ptx, amd, builtin) in names.items():
        if gpu.vendor == "nvidia":
            name = f"{ptx}_approx_f32"
            body = f'float y; asm("{ptx}.approx.f32 %0, %1;" : "=f"(y) : "f"(__uint_as_float(*in)));'
            body += " *out = __float_as_uint(y);"
        else:
            name = f"v_{amd}_f32"
            body = f"store(out, __builtin_amdgcn_{builtin}(load<float>(in)));"
        models = {functions.name: getattr(functions, function) for functions in FUNCTIONS.values()}
        probes.append(Probe(name, "functions", body, partial(_unary, _WORKING_RANGES[function], FP32, models)))
    return probes


def _cast_probes(gpu: Gpu) -> list[Probe]:
    even, zero = Rounding.NEAREST_EVEN, Rounding.TRUNCATE
    if gpu.vendor == "nvidia":
        body = 'unsigned short y; asm("cvt.rn.%s.f32 %%0, %%1;" : "=h"(y) : "f"(__uint_as_float(*in))); *out = y;'
        casts = [(f"cvt_rn_{name}_f32", form, even, body % name) for name, form in (("f16", FP16), ("bf16", BF16))]
    else:
        x = "load<float>(in)"
        narrow = "*out = __builtin_bit_cast(unsigned short, (%s)load<float>(in));"
        casts = [
            ("v_cvt_f16_f32", FP16, even, narrow % "_Float16"),
            ("v_cvt_pkrtz_f16_f32", FP16, zero, f"store(out, __builtin_amdgcn_cvt_pkrtz({x}, {x}));"),
        ]
        if gpu.casts_to_bf16:
            casts.append(("v_cvt_pk_bf16_f32", BF16, even, narrow % "__bf16"))
        if gpu.casts_to_fp8:
            body = f"*out = __builtin_amdgcn_cvt_pk_fp8_f32({x}, {x}, 0, false);"
            casts.append(("v_cvt_pk_fp8_f32", gpu.fp8, even, body))
    return [
        Probe(name, "casts", body, partial(_unary, partial(_near_ties, form), form, _cast_models(form)), rounding.value)
        for name, form, rounding, body in casts
    ]


def _cast_models(form: Format) -> dict[str, Model]:
    return {
        "nearest_even": Cast(form).encode,
        "truncate": Cast(form, Rounding.TRUNCATE).encode,
        "saturating": Cast(form, overflow=Overflow.SATURATE).encode,
    }


def _near_ties(form: Format, rng: np.random.Generator, count: int) -> np.ndarray:
    """Values of the format plus half a step, give or take one float32 step. Below its normal range, any values."""
    with np.errstate(invalid="ignore"):
        words = random_bits(rng, form, (count,)).astype(np.float32).view(np.int32)
    halves = rng.integers(1, 4, count) << (22 - form.fraction_bits)
    return (words + halves + rng.integers(-1, 2, count)).astype(np.int32).view(np.float32)


def _unary(draw: Draw, form: Format, models: Mapping[str, Model], rng: np.random.Generator, waves: int) -> Experiment:
    quarter = waves * _SAMPLES_PER_WAVE // 4
    others = random_bits(rng, FP32, (quarter,)), boundary_values(rng, FP32, (quarter,), finite=False)
    x = np.concatenate([draw(rng, 2 * quarter).astype(np.float32), *others])
    return Experiment(
        inputs=x.view(np.uint32)[:, None],
        outputs=np.zeros((len(x), 1), np.uint32),
        decode=lambda words: words[:, 0].astype(f"u{form.dtype.itemsize}").view(form.dtype),
        predictions={name: model(x) for name, model in models.items()},
        operands=lambda index: {"x": hexadecimal(x[index])},
    )


def _atomic_probe(gpu: Gpu) -> Probe:
    if gpu.vendor == "nvidia":
        name, body = "atomic_add_f32", "atomicAdd((float*)out, __uint_as_float(*in));"
    else:
        buffer = descriptor(gpu, f"all_out + blockIdx.x * {gpu.wave_size}", str(4 * gpu.wave_size))
        name = "buffer_atomic_add_f32"
        body = f"__builtin_amdgcn_raw_ptr_buffer_atomic_fadd_f32(load<float>(in), {buffer}, 4 * threadIdx.x, 0, 0);"
    return Probe(name, "atomic_add", body, _sums, gpu.atomic_add)


def _sums(rng: np.random.Generator, waves: int) -> Experiment:
    shape = (2, waves * _SAMPLES_PER_WAVE // 2)
    old, added = np.hstack([spread_values(rng, FP32, shape, 14), boundary_values(rng, FP32, shape, finite=False)])
    return Experiment(
        inputs=added.view(np.uint32)[:, None],
        outputs=old.view(np.uint32)[:, None],
        decode=lambda words: words[:, 0].view(np.float32),
        predictions={name: add.add(old, added) for name, add in NATIVE_ADDS.items()},
        operands=lambda index: {"old": hexadecimal(old[index]), "added": hexadecimal(added[index])},
    )
