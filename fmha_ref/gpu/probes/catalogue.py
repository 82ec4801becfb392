"""Every probe of an architecture."""

from fmha_ref.gpu.probes.buffers import buffer_probes
from fmha_ref.gpu.probes.matrix import matrix_probes
from fmha_ref.gpu.probes.probe import Probe
from fmha_ref.gpu.probes.scalar import scalar_probes
from fmha_ref.problem.errors import NotModelled


def probes_of(arch: str) -> list[Probe]:
    if not (matrix := matrix_probes(arch)):
        raise NotModelled(
            f"there are no probes for {arch}: they cover gfx90a, gfx942, gfx950, gfx11, gfx12, and sm80 on"
        )
    return [*matrix, *scalar_probes(arch), *buffer_probes(arch)]
