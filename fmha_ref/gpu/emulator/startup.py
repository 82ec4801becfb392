"""What the runtime and the hardware set up before a kernel's first instruction."""

import math
import struct
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fmha_ref.arith.gpus import Gpu
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.atomics.space import align
from fmha_ref.gpu.code_object import CodeObject, KernelInfo
from fmha_ref.gpu.emulator.instruction_sets import isa_of, vector_registers
from fmha_ref.gpu.emulator.state import (
    ALL,
    ARGUMENTS_BASE,
    EXEC,
    FP16_OVFL,
    HOSTCALL_BASE,
    LANES,
    LDS_ACCESSES,
    M32,
    NEVER_PENDING,
    PACKET_BASE,
    POISON,
    QUEUES,
    SCC,
    SCRATCH_BASE,
    TTMP,
    WAVE,
)
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import BadInput, NotModelled

_MAX_SCRATCH = 1 << 17
_DYNAMIC_STACK = 1024  # bytes of a lane that HIP adds by default, for a kernel with recursion or indirect calls
_SIMDS = 4  # over which the waves of a workgroup are spread
_SWIZZLE, _ADD_TID = 1 << 31, 1 << 23  # in the second and the fourth word of a gfx9 descriptor
_SCRATCH_DESCRIPTOR = [SCRATCH_BASE & M32, SCRATCH_BASE >> 32 | _SWIZZLE, M32, _ADD_TID]
_ARGUMENT_SLACK = 1024  # scalar loads are wide, and preloading has a reach of its own


@dataclass(frozen=True)
class Startup:
    """A launch's arguments, and the state in which its waves start. Raises BadInput if a GPU would refuse it."""

    code: CodeObject
    info: KernelInfo
    gpu: Gpu
    grid: Dim3
    block: Dim3
    arguments: bytes
    dynamic_lds: int

    def __post_init__(self) -> None:
        label, info = self.code.label, self.info
        if min(self.block) < 1 or self.threads > min(info.max_workgroup_size, 1024):
            raise BadInput(f"{label} takes 1 to {min(info.max_workgroup_size, 1024)} threads, not {self.block}")
        if min(self.grid) < 0 or max(self.grid) > M32:
            raise BadInput(f"{self.grid} is no grid")
        wanted = info.lds_bytes + self.dynamic_lds
        if self.dynamic_lds < 0 or wanted > self.gpu.lds_bytes:
            raise BadInput(f"{label} asks for {wanted} bytes of LDS; {self.gpu.name} has {self.gpu.lds_bytes}")
        if self.registers * -(-len(self.waves) // _SIMDS) > isa_of(self.gpu).simd_registers:
            raise BadInput(
                f"{label} asks for {self.registers} vector registers in each of {len(self.waves)} waves. "
                f"{self.gpu.name} has {isa_of(self.gpu).simd_registers} for the waves of each of its {_SIMDS} SIMDs"
            )
        if info.scratch_bytes > _MAX_SCRATCH:
            raise BadInput(
                f"{label} asks for {info.scratch_bytes} bytes of scratch a lane; the limit is {_MAX_SCRATCH}"
            )
        if self.mode & ~(0x30 | FP16_OVFL) != 0xC0 or self.mode >> 4 & 3 in (1, 2):
            raise NotModelled(f"{label} starts in a rounding or denormal mode that is not emulated")

    @property
    def threads(self) -> int:
        """How many a workgroup has."""
        return math.prod(self.block)

    @property
    def lds_bytes(self) -> int:
        """A workgroup's LDS, rounded up as the hardware allocates it."""
        return align(self.info.lds_bytes + self.dynamic_lds, isa_of(self.gpu).lds_granule)

    @property
    def registers(self) -> int:
        """How many vector registers the descriptor asks for, in each wave."""
        return vector_registers(self.gpu, self.info.descriptor)

    @property
    def scratch_bytes(self) -> int:
        """For each lane."""
        return align(self.info.scratch_bytes, 4) + _DYNAMIC_STACK * (self.info.descriptor.properties >> 11 & 1)

    @property
    def residents(self) -> int:
        """The most workgroups that the GPU could hold at once. It may hold fewer."""
        by_registers = _SIMDS * (isa_of(self.gpu).simd_registers // self.registers) // len(self.waves)
        by_lds = 2 * self.gpu.lds_bytes // max(self.lds_bytes, 1)  # a pair of RDNA's compute units counts as one
        by_waves = 64 // len(self.waves)
        return self.gpu.compute_units * max(min(by_registers, by_lds, by_waves), 1)

    @property
    def mode(self) -> int:
        """The rounding and denormal fields of MODE, and FP16_OVFL."""
        rsrc1 = self.info.descriptor.rsrc1
        return rsrc1 >> 12 & 0xFF | FP16_OVFL * (rsrc1 >> 26 & 1)

    @cached_property
    def argument_segment(self) -> np.ndarray:
        """The caller's arguments, and the hidden ones."""
        values = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": self.dynamic_lds}
        values["hidden_hostcall_buffer"] = HOSTCALL_BASE
        for axis, count, size in zip("xyz", self.grid, self.block, strict=True):
            values |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        size = max(self.info.kernarg_bytes, len(self.arguments), *(a.offset + a.size for a in self.info.hidden))
        segment = bytearray(self.arguments.ljust(align(size, 4) + _ARGUMENT_SLACK, b"\0"))
        for hidden in self.info.hidden:
            value = values.get(hidden.kind, 0).to_bytes(max(hidden.size, 8), "little")
            segment[hidden.offset : hidden.offset + hidden.size] = value[: hidden.size]
        return np.frombuffer(segment, np.uint8)

    @property
    def dispatch_packet(self) -> np.ndarray:
        """HSA's packet for this launch, from which a kernel may read its sizes."""
        sizes = [count * size & M32 for count, size in zip(self.grid, self.block, strict=True)]
        fields = 0, 3, *self.block, *sizes, self.info.scratch_bytes, self.lds_bytes, ARGUMENTS_BASE
        return np.frombuffer(bytearray(struct.pack("<5H2x5I8xQ16x", *fields)), np.uint8)

    @cached_property
    def waves(self) -> np.ndarray:
        """The state of each wave, all but the workgroup's ids."""
        size = self.gpu.wave_size
        waves = np.zeros(-(-self.threads // size), WAVE)
        waves["number"], waves["mode"] = np.arange(len(waves)), self.mode
        waves["ftz"] = SMALLEST_NORMAL * (self.mode >> 4 & 3 == 0)
        registers = waves["s"]
        user = self._user_registers()
        registers[:, :SCC] = POISON
        registers[:, ALL : ALL + 2] = M32
        registers[:, : len(user)] = user
        for number in range(len(waves)):
            on = (1 << min(size, self.threads - number * size)) - 1
            registers[number, EXEC : EXEC + 2] = on & M32, on >> 32
            waves["seen"][number, number * QUEUES + LDS_ACCESSES] = NEVER_PENDING
        return waves

    @cached_property
    def thread_ids(self) -> np.ndarray:
        """v0 of each wave: x, y and z in ten bits each."""
        thread = np.arange(len(self.waves))[:, None] * self.gpu.wave_size + np.arange(LANES)
        width, height, _ = self.block
        return thread % width | thread // width % height << 10 | thread // (width * height) << 20

    def set_ids(self, waves: np.ndarray, workgroup: Dim3) -> None:
        """Write a workgroup's ids into the scalar registers of its waves."""
        x, y, z = workgroup
        rsrc2 = self.info.descriptor.rsrc2
        registers = waves["s"]
        if isa_of(self.gpu).ids_in_ttmp:
            registers[:, TTMP + 6 : TTMP + 10] = 0, (z << 16 | y) & M32, 0, x
            registers[:, TTMP + 8] = 1 << 30 | waves["number"] << 25
        else:
            ids = [index for axis, index in enumerate(workgroup) if rsrc2 >> 7 + axis & 1]
            if self.info.descriptor.properties & rsrc2 & 1:  # it has scratch memory, and a descriptor for it
                ids += [POISON] * (rsrc2 >> 10 & 1)  # the workgroup's info
                ids.append(0)  # the wave's offset from that descriptor's base
            first = rsrc2 >> 1 & 31
            registers[:, first : first + len(ids)] = ids

    def _user_registers(self) -> list[int]:
        descriptor = self.info.descriptor
        packet, arguments = ([base & M32, base >> 32] for base in (PACKET_BASE, ARGUMENTS_BASE))
        # In the order of their bits: scratch descriptor, packet, queue, arguments, dispatch id, flat scratch, its size.
        unknown = [POISON] * 2
        offered = _SCRATCH_DESCRIPTOR, packet, unknown, arguments, [0, 0], unknown, [self.info.scratch_bytes]
        words = [word for bit, values in enumerate(offered) if descriptor.properties >> bit & 1 for word in values]
        first = descriptor.preload >> 7
        count = min(descriptor.preload & 127, 32)
        return words + self.argument_segment.view(np.uint32)[first : first + count].tolist()
