"""What every probe is: a kernel body, words for each thread to read, and each candidate model's answer."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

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
    inputs: np.ndarray  # uint32 [threads, words]; whole waves of threads
    outputs: np.ndarray  # uint32 [threads, words]: what the output buffer holds before the kernel runs
    decode: Callable[[np.ndarray], np.ndarray]  # from the output buffer to results, shaped as the predictions
    predictions: Mapping[str, Callable[[], np.ndarray]]  # by candidate
    operands: Callable[[tuple[int, ...]], dict[str, Any]]  # what went into the result at an index


@dataclass(frozen=True)
class Probe:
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
    """The device's results."""
    buffers, wave = (experiment.inputs, experiment.outputs), gpu.wave_size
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
