"""Small kernels in assembly or HIP, and a way to run them on arrays."""

import struct

import numpy as np
import pytest

import fmha_ref
from fmha_ref.arith.gpus import GPUS
from fmha_ref.atomics.space import AddressSpace, Allocation
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.compiler import compile_kernel
from fmha_ref.gpu.emulator import machine
from fmha_ref.gpu.emulator.disassembler import find_library, find_objdump
from fmha_ref.gpu.emulator.instruction_sets import isa_of
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.problem.errors import Unavailable

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")  # one for each instruction set
_ASSEMBLY = """
.text
.globl kernel
.p2align 8
.type kernel,@function
kernel:
{load}
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel kernel
.amdhsa_group_segment_fixed_size {lds}
.amdhsa_private_segment_fixed_size {scratch}
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_next_free_vgpr {registers}
.amdhsa_next_free_sgpr 64
{directive}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: kernel, .symbol: kernel.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8,
     .group_segment_fixed_size: {lds}, .private_segment_fixed_size: {scratch}, .wavefront_size: {lanes},
     .sgpr_count: 64, .vgpr_count: 256, .max_flat_workgroup_size: 1024,
     .args: [{{.offset: 0, .size: 16, .value_kind: by_value}}]}}
.end_amdgpu_metadata
"""


def needs_decoder(arch):
    pytest.importorskip("ziglang", reason="needs the kernels extra")
    if isa_of(GPUS[arch]).needs_objdump or not find_library():
        try:
            find_objdump()
        except Unavailable as error:
            pytest.skip(str(error))


def assemble(arch, body, lds=0, scratch=0, registers=256):
    """A kernel with its two pointers in s[8:9] and s[10:11]. `|` separates instructions; gfx9 has x in s2."""
    needs_decoder(arch)
    lanes = GPUS[arch].wave_size
    source = _ASSEMBLY.format(
        load=f"s_load_{'dwordx4' if lanes == 64 else 'b128'} s[8:11], s[0:1], 0\n"
        + ("s_wait_kmcnt 0" if arch.startswith("gfx12") else "s_waitcnt lgkmcnt(0)"),
        body=body.replace(" | ", "\n"),
        lds=lds,
        scratch=scratch,
        lanes=lanes,
        registers=registers,
        directive=".amdhsa_accum_offset 256"
        if lanes == 64
        else ""
        if arch == "gfx1250"
        else ".amdhsa_wavefront_size32 1",
    )
    return CodeObject.load(compile_kernel(source, arch, "assembly"))


def compile_hip(arch, source):
    needs_decoder(arch)
    return CodeObject.load(compile_kernel(source, arch))


def run(code, *arrays, grid=1, threads=None, fill=0, settings=None, **options):
    """Each array is an allocation and an argument, and is updated in place."""
    allocations = [Allocation(f"array {n}", n + 1 << 36, x.nbytes, 0) for n, x in enumerate(arrays)]
    for allocation, x in zip(allocations, arrays, strict=True):
        allocation.data[: x.nbytes] = x.reshape(-1).view(np.uint8)
    arguments = struct.pack(f"<{len(arrays)}Q", *(allocation.base for allocation in allocations))
    block = (threads or GPUS[code.arch].wave_size, 1, 1)
    space, settings = AddressSpace(allocations, fill), settings or EmulatorSettings(threads=1)
    result = machine.launch(space, code, (grid, 1, 1), block, arguments, settings=settings, **options)
    for allocation, x in zip(allocations, arrays, strict=True):
        x.reshape(-1).view(np.uint8)[:] = allocation.data[: x.nbytes]
    return result


def on_registers(arch, body, inputs, outputs, settings=None, **options):
    """Run `body` on one wave, with inputs[n] in v(8 + n). Returns that many registers from v(64) on."""
    lanes, word = GPUS[arch].wave_size, "dword" if GPUS[arch].wave_size == 64 else "b32"
    inputs = np.array([np.broadcast_to(x, lanes) for x in inputs], np.uint32).reshape(-1, lanes)
    out = np.zeros((outputs, lanes), np.uint32)
    at = "v_lshl_add_u32 v1, v0, 2, s20 | s_addk_i32 s20, " + str(4 * lanes)
    loads = ["s_mov_b32 s20, 0", *(f"{at} | global_load_{word} v{8 + n}, v1, s[8:9]" for n in range(len(inputs)))]
    stores = ["s_mov_b32 s20, 0", *(f"{at} | global_store_{word} v1, v{64 + n}, s[10:11]" for n in range(outputs))]
    everyone = "s_mov_b64 exec, -1" if lanes == 64 else "s_mov_b32 exec_lo, -1"
    code = assemble(arch, " | ".join([*loads, body, everyone, *stores]), **options)
    run(code, inputs, out, settings=settings)
    return out


def findings_of(code, *arrays, grid=1, threads=None, **options):
    """The faults of an assembled kernel. Its two pointers are the members of its one argument."""
    first, second = [*arrays, np.zeros(1024, np.uint32), np.zeros(1024, np.uint32)][:2]
    block = threads or GPUS[code.arch].wave_size
    return fmha_ref.launch(code.image, grid=grid, block=block, args=[first, second], **options).memory.faults
