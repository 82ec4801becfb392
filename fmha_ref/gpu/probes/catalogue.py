"""Every probe of a GPU."""

from dataclasses import replace

from fmha_ref.arith.gpus import GPUS, Gpu
from fmha_ref.gpu.probes.buffers import buffer_probes
from fmha_ref.gpu.probes.matrix import matrix_probes
from fmha_ref.gpu.probes.probe import Probe
from fmha_ref.gpu.probes.scalar import scalar_probes
from fmha_ref.problem.errors import NotModelled

# Probes are how a new GPU is measured, so one that has no record yet borrows a relative's, by the start of its name.
_RELATIVES = {"gfx11": "gfx1100", "gfx120": "gfx1201", "gfx125": "gfx1250", "sm": "sm90"}


def gpu_to_probe(arch: str) -> Gpu:
    """The record of an architecture, or that of a relative under this name."""
    if arch in GPUS:
        return GPUS[arch]
    too_old = arch.startswith("sm") and int(arch[2:]) < 80  # it has no bf16 matrix instruction
    for start, relative in _RELATIVES.items():
        if arch.startswith(start) and not too_old:
            return replace(GPUS[relative], name=arch)
    raise NotModelled(f"there are no probes for {arch}: they cover gfx90a, gfx942, gfx950, gfx11, gfx12, and sm80 on")


def probes_of(gpu: Gpu) -> list[Probe]:
    """The probes of its matrix instructions, special functions, casts, atomic add and buffer bounds."""
    return [*matrix_probes(gpu), *scalar_probes(gpu), *buffer_probes(gpu)]
