"""`python llvm_listing.py LIBRARY ARCH < code`: prints each instruction's offset and text.

It is a process of its own because LLVM's disassembler can abort on damaged code.
"""

import ctypes
import sys


def main(library: str, arch: str) -> None:
    """Disassemble standard input with the C API of this LLVM library."""
    llvm = ctypes.CDLL(library)
    pointer = ctypes.c_void_p
    size = ctypes.c_uint64
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        llvm[f"LLVMInitializeAMDGPU{part}"]()
    create, decode = llvm.LLVMCreateDisasmCPU, llvm.LLVMDisasmInstruction
    create.restype, create.argtypes = pointer, [pointer, pointer, pointer, ctypes.c_int, pointer, pointer]
    decode.restype, decode.argtypes = size, [pointer, pointer, size, size, pointer, size]
    context = create(b"amdgcn-amd-amdhsa", arch.encode(), None, 0, None, None)
    code = sys.stdin.buffer.read()
    text = ctypes.create_string_buffer(512)
    offset = 0
    lines = []
    buffer = ctypes.create_string_buffer(code)
    while offset < len(code):
        used = decode(context, ctypes.addressof(buffer) + offset, len(code) - offset, offset, text, len(text))
        word = int.from_bytes(code[offset : offset + 4], "little")
        lines.append(f"{offset} {' '.join(text.value.decode().split()) if used else f'.long {word:#010x}'}")
        offset += used or 4
    print("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
