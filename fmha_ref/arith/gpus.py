"""One record for each GPU: what the models, the probes and the emulator need to know about it.

To add a GPU that shares another's instructions, add one `_like(...)` line to `GPUS`. A new instruction set also needs
its matrix instructions in `gpu/probes/matrix.py` and, to be emulated, an entry in `gpu/emulator/instruction_sets.py`.

The records name the arithmetic and do not hold it, so this file does not import numba. No file with jitted functions
may import it, or every new GPU would make all of them compile again.
"""

from dataclasses import dataclass, replace
from typing import Literal

from fmha_ref.arith.formats import E4M3, E4M3_FNUZ, Format
from fmha_ref.problem.errors import BadInput

KIB = 1024


@dataclass(frozen=True, kw_only=True, eq=False)
class Gpu:
    """The facts about one architecture. Each field says where its values come from."""

    name: str
    """As in a kernel spec. For AMD, it is LLVM's name of the target."""
    vendor: Literal["amd", "nvidia"] = "amd"
    instruction_set: str
    """The title of the vendor's ISA manual. GPUs that have the same one share probes and emulated instructions."""
    elf_machine: int | None
    """`EF_AMDGPU_MACH` in a code object's header, from LLVM's ELF.h."""
    compute_units: int
    """`multiProcessorCount` of the usual product, from its data sheet. RDNA counts pairs of compute units."""
    other_compute_units: tuple[int, ...] = ()
    """The same for other products of this architecture."""
    wave_size: int
    """Lanes in a wave, as the compiler builds kernels by default."""
    lds_bytes: int
    """The most LDS (shared memory) that one workgroup can have, from the ISA manual."""
    matrix_core: str
    """The entry of `matrix.cores.CORES` for bf16 and fp16. It lists its source, and the GPUs it was measured on."""
    narrow_matrix_core: str | None
    """The same for operands of 8 bits or fewer."""
    functions: str = "amd"
    """The entry of `special.FUNCTIONS` for exp2, log2 and rcp. It lists the GPUs it was measured on."""
    fp8: Format = E4M3
    """The type of an fp8 tensor, from the ISA manual. A GPU without fp8 instructions has that of its libraries."""
    casts_to_fp8: bool = False
    """Whether an instruction converts float32 to fp8, from the ISA manual. If not, kernels do it in software."""
    casts_to_bf16: bool = False
    """The same for bf16."""
    atomic_add: str
    """The entry of `atomics.adds.NATIVE_ADDS`. From AMD's manuals, and measured on sm90."""
    atomic_add_is_a_loop: bool = False
    """Whether the compiler turns a plain `atomicAdd` of a float into a compare-and-swap loop, as its output shows."""
    range_rule: str = "dword_rule"
    """The entry of `atomics.guards.RANGE_RULES`, which says where each was measured. Only AMD has buffer bounds."""
    raw_buffer_flags: int = 0
    """The last word of the descriptor of a plain buffer, as AMD's kernel libraries write it."""


_GFX90A = Gpu(
    name="gfx90a",
    instruction_set="CDNA2",
    elf_machine=0x3F,
    compute_units=104,  # MI210, or one die of an MI250
    other_compute_units=(110,),  # one die of an MI250X
    wave_size=64,
    lds_bytes=64 * KIB,
    matrix_core="cdna2",
    narrow_matrix_core="cdna2_fp32",  # fp8 is widened for the float32 instruction
    fp8=E4M3_FNUZ,
    atomic_add="flushes_inputs",
    atomic_add_is_a_loop=True,
    raw_buffer_flags=0x00020000,
)
_GFX942 = Gpu(
    name="gfx942",
    instruction_set="CDNA3",
    elf_machine=0x4C,
    compute_units=304,  # MI300X
    other_compute_units=(228, 80, 64),  # MI300A, and two sizes of MI308
    wave_size=64,
    lds_bytes=64 * KIB,
    matrix_core="cdna3",
    narrow_matrix_core="cdna3_fp8",
    fp8=E4M3_FNUZ,
    casts_to_fp8=True,
    atomic_add="flushes_inputs",
    raw_buffer_flags=0x00020000,
)
_GFX950 = Gpu(
    name="gfx950",
    instruction_set="CDNA4",
    elf_machine=0x4F,
    compute_units=256,  # MI355X
    wave_size=64,
    lds_bytes=160 * KIB,
    matrix_core="cdna3",
    narrow_matrix_core="cdna4_narrow",
    casts_to_fp8=True,
    casts_to_bf16=True,
    atomic_add="flushes_inputs",
    raw_buffer_flags=0x00020000,
)
_GFX1100 = Gpu(
    name="gfx1100",
    instruction_set="RDNA3",
    elf_machine=0x41,
    compute_units=48,  # RX 7900 XTX
    other_compute_units=(42, 40),  # RX 7900 XT and GRE
    wave_size=32,
    lds_bytes=64 * KIB,
    matrix_core="rdna3",
    narrow_matrix_core=None,
    atomic_add="flushes_inputs",
    atomic_add_is_a_loop=True,
    raw_buffer_flags=0x31004000,
)
_GFX1201 = Gpu(
    name="gfx1201",
    instruction_set="RDNA4",
    elf_machine=0x4E,
    compute_units=32,  # RX 9070 XT
    other_compute_units=(28,),  # RX 9070
    wave_size=32,
    lds_bytes=64 * KIB,
    matrix_core="rdna4",
    narrow_matrix_core="rdna4_fp8",
    casts_to_fp8=True,
    atomic_add="keeps_subnormals",
    raw_buffer_flags=0x31004000,
)
_GFX1250 = Gpu(
    name="gfx1250",
    instruction_set="GFX1250",
    elf_machine=0x49,
    compute_units=256,  # as in AITER's build targets
    wave_size=32,
    lds_bytes=320 * KIB,
    matrix_core="cdna3",  # both cores are assumed: there are no captures from this GPU
    narrow_matrix_core="cdna4_narrow",
    casts_to_fp8=True,
    casts_to_bf16=True,
    atomic_add="keeps_subnormals",
    range_rule="gfx1250_rule",
)
_SM90 = Gpu(
    name="sm90",
    vendor="nvidia",
    instruction_set="PTX",
    elf_machine=None,
    compute_units=132,  # H100 SXM
    wave_size=32,
    lds_bytes=227 * KIB,
    matrix_core="sm90",
    narrow_matrix_core="sm90_fp8",
    functions="sm90",
    casts_to_fp8=True,
    casts_to_bf16=True,
    atomic_add="flushes_all",
)


def _like(twin: Gpu, name: str, *, elf_machine: int, compute_units: int) -> Gpu:
    """A GPU with the instructions of `twin`. The evidence of its kernels still says what was measured where."""
    return replace(twin, name=name, elf_machine=elf_machine, compute_units=compute_units, other_compute_units=())


GPUS = {
    gpu.name: gpu
    for gpu in (
        _GFX90A,
        _GFX942,
        _GFX950,
        _GFX1100,
        _like(_GFX1100, "gfx1101", elf_machine=0x46, compute_units=30),  # RX 7800 XT
        _like(_GFX1100, "gfx1102", elf_machine=0x47, compute_units=16),  # RX 7600
        _like(_GFX1100, "gfx1103", elf_machine=0x44, compute_units=6),  # Radeon 780M
        _like(_GFX1100, "gfx1150", elf_machine=0x43, compute_units=8),  # Radeon 890M
        _like(_GFX1100, "gfx1151", elf_machine=0x4A, compute_units=20),  # Radeon 8060S
        _like(_GFX1100, "gfx1152", elf_machine=0x55, compute_units=4),  # Radeon 860M
        _like(_GFX1201, "gfx1200", elf_machine=0x48, compute_units=16),  # RX 9060 XT
        _GFX1201,
        _GFX1250,
        _SM90,
    )
}


def gpu_named(arch: str) -> Gpu:
    """The record of an architecture. Raises BadInput if there is none."""
    if arch not in GPUS:
        raise BadInput(f"there is no model of the GPU {arch!r}; use one of {', '.join(GPUS)}")
    return GPUS[arch]
