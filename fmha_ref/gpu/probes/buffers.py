"""Probes of the range check of AMD's buffer instructions. Every address, kept or not, is inside the probe's arrays."""

from functools import partial

import numpy as np

from fmha_ref.arith.gpus import Gpu
from fmha_ref.atomics.guards import RANGE_RULES
from fmha_ref.gpu.probes.probe import Experiment, Probe

_WORDS = 4  # that a thread has in each array, so a wave's part is four times as long as its lanes' offsets
_ARGUMENTS = """const unsigned first = blockIdx.x * {wave} * 4;
    const int bound = __builtin_amdgcn_readfirstlane(all_in[first]) & 0xffff;
    const int soffset = __builtin_amdgcn_readfirstlane(all_in[first + 1]) & 0xffff;
    """
_MARK = 0x10000  # set in every input word, so that a loaded word is never zero


def descriptor(gpu: Gpu, base: str, size: str) -> str:
    """An expression for a raw buffer of `size` bytes."""
    return f"__builtin_amdgcn_make_buffer_rsrc((void*)({base}), 0, {size}, {gpu.raw_buffer_flags:#x})"


def buffer_probes(gpu: Gpu) -> list[Probe]:
    """A load and an atomic add that cross the end of a buffer. NVIDIA has no such instructions."""
    if gpu.vendor == "nvidia":
        return []
    wave = gpu.wave_size
    where = "4 * threadIdx.x, soffset, 0"
    source, target = (descriptor(gpu, f"{array} + first", "bound") for array in ("all_in", "all_out"))
    load = f"store(out, __builtin_amdgcn_raw_buffer_load_b128({source}, {where}));"
    add = f"__builtin_amdgcn_raw_ptr_buffer_atomic_fadd_f32(1.0f, {target}, {where});"
    arguments = _ARGUMENTS.format(wave=wave)
    return [
        Probe(name, "buffer_range", arguments + body, partial(_experiment, wave, dwords), gpu.range_rule)
        for name, body, dwords in (("buffer_load_b128_range", load, 4), ("buffer_atomic_add_range", add, 1))
    ]


def _experiment(wave: int, dwords: int, rng: np.random.Generator, waves: int) -> Experiment:
    """Lane l accesses `dwords` dwords at byte 4 l + soffset. The results say which of them were in range."""
    bounds = 2 * rng.integers(0, 2 * wave, (waves, 1, 1))
    soffsets = 4 * rng.integers(0, 4, (waves, 1, 1)) ** 2
    inputs = np.full((waves, wave * _WORDS), _MARK, np.uint32)
    inputs[:, :2] |= np.hstack([bounds[:, 0], soffsets[:, 0]]).astype(np.uint32)
    within = 4 * np.arange(dwords)
    in_lane = 4 * np.arange(wave)[:, None] + within

    def decode(words: np.ndarray) -> np.ndarray:
        if dwords > 1:
            return words.reshape(waves, wave, dwords) != 0
        return np.take_along_axis(words.reshape(waves, -1, 1), (in_lane + soffsets) // 4, 1) != 0

    def operands(index: tuple[int, ...]) -> dict[str, int]:
        i, lane, dword = index
        return {"num_records": bounds[i].item(), "soffset": soffsets[i].item(), "voffset": 4 * lane, "dword": dword}

    predictions = {
        name: rule.keeps(in_lane + soffsets, 4, within, 4 * dwords, bounds) for name, rule in RANGE_RULES.items()
    }
    predictions["cdna_manual"] = in_lane < bounds  # neither soffset nor the end of a dword counts
    return Experiment(
        inputs.reshape(-1, _WORDS), np.zeros((waves * wave, _WORDS), np.uint32), decode, predictions, operands
    )
