"""What a probe is, how it is built and run, and the kinds of values that probes draw."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.formats import Format
from fmha_ref.arith.gpus import Gpu
from fmha_ref.gpu.compiler import compile_cuda, compile_kernel
from fmha_ref.gpu.device.device import Device

_AMD_PRELUDE = """
template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
template <class T> __device__ T load(const unsigned* words) {
    T value;
    __builtin_memcpy(&value, words, sizeof value);
    return value;
}
template <class T> __device__ void store(unsigned* words, T value) { __builtin_memcpy(words, &value, sizeof value); }
"""
_KERNEL = """
extern "C" __global__ void {name}(const unsigned* all_in, unsigned* all_out, unsigned in_words, unsigned out_words) {{
    const unsigned thread = blockIdx.x * {wave} + threadIdx.x;
    const unsigned* in = all_in + thread * in_words;
    unsigned* out = all_out + thread * out_words;
    {body}
}}
"""


@dataclass(frozen=True)
class Experiment:
    """A probe's inputs, and what each candidate model says the results will be."""

    inputs: np.ndarray  # uint32 [threads, words]; whole waves of threads
    outputs: np.ndarray  # uint32 [threads, words]: what the output buffer holds before the kernel runs
    decode: Callable[[np.ndarray], np.ndarray]  # from the output buffer to results, shaped as the predictions
    predictions: Mapping[str, np.ndarray]  # by candidate
    operands: Callable[[tuple[int, ...]], Mapping[str, str | int]]  # what went into the result at an index


@dataclass(frozen=True)
class Probe:
    """A kernel that executes one instruction."""

    name: str  # of the instruction, and of its kernel
    group: str  # the part of the arithmetic that it tests
    body: str  # reads its thread's words at `in`, and writes at `out`
    experiment: Callable[[np.random.Generator, int], Experiment]  # from a generator and a number of waves
    expected: str | None = None  # the candidate that the models are fixed to; None where a kernel spec can choose


def build_probes(probes: Sequence[Probe], gpu: Gpu) -> bytes:
    """One image with a kernel for each probe."""
    source = "".join(_KERNEL.format(name=probe.name, wave=gpu.wave_size, body=probe.body) for probe in probes)
    if gpu.vendor == "nvidia":
        return compile_cuda(source, gpu.name)
    return compile_kernel(_AMD_PRELUDE + source, gpu.name).read_bytes()


def run_probe(device: Device, gpu: Gpu, image: bytes, probe: Probe, experiment: Experiment) -> np.ndarray:
    """Run a probe of `image` on the experiment's inputs, and return the device's results."""
    buffers = (experiment.inputs, experiment.outputs)
    wave = gpu.wave_size
    addresses = [device.allocate(buffer.nbytes) for buffer in buffers]
    for address, buffer in zip(addresses, buffers, strict=True):
        device.write(address, buffer)
    arguments = struct.pack("<QQII", *addresses, *(buffer.shape[1] for buffer in buffers))
    device.launch(image, probe.name, (len(experiment.inputs) // wave, 1, 1), (wave, 1, 1), arguments)
    words = device.read(addresses[1], experiment.outputs.nbytes).view(np.uint32).reshape(experiment.outputs.shape)
    for address in addresses:
        device.free(address)
    return experiment.decode(words)


def hexadecimal(values: np.ndarray | np.generic) -> str:
    """The bits of each value."""
    flat = np.ascontiguousarray(values).reshape(-1)
    return " ".join(f"0x{word:0{2 * flat.itemsize}x}" for word in flat.view(f"u{flat.itemsize}").tolist())


def random_bits(rng: np.random.Generator, form: Format, shape: tuple[int, ...]) -> np.ndarray:
    """Every code equally likely."""
    return rng.integers(0, 2**form.bits, shape, np.dtype(f"u{form.dtype.itemsize}")).view(form.dtype)


def boundary_values(rng: np.random.Generator, form: Format, shape: tuple[int, ...], finite: bool) -> np.ndarray:
    """Exponents at the ends and the middle of the range, with fractions that are empty, full or one bit."""
    top = 2 ** (form.bits - 1 - form.fraction_bits) - 1
    bias = 1 - form.min_exponent
    full = 2**form.fraction_bits - 1
    exponents = rng.choice([0, 0, 1, 2, bias - 1, bias, bias, bias + 1, top - 1, top], shape)
    fractions = rng.choice([0, 0, 1, full, full - 1, (full + 1) // 2, full // 2], shape)
    codes = rng.integers(0, 2, shape) << (form.bits - 1) | exponents << form.fraction_bits | fractions
    values = codes.astype(f"u{form.dtype.itemsize}").view(form.dtype)
    if finite:
        with np.errstate(invalid="ignore"):
            values[~np.isfinite(values.astype(np.float32))] = 0
    return values


def spread_values(rng: np.random.Generator, form: Format, shape: tuple[int, ...], octaves: int) -> np.ndarray:
    """Normal values, each scaled by a power of two within `octaves` of 1."""
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-octaves, octaves + 1, shape)
    return np.clip(values, -form.largest, form.largest).astype(np.float32).astype(form.dtype)
