"""`python llvm_listing.py LIBRARY ARCH FEATURES < code`: prints each instruction's offset and text.

It is a process of its own because LLVM's disassembler can abort on damaged code.
"""

import ctypes
import sys
from collections.abc import Iterator

_VOP3 = (0xD4, 0xD5, 0xD6, 0xD7, 0xCC)  # the top bytes of these encodings on RDNA, with VOP3P's last
_ZERO = 0x80  # as a source


def main(library: str, arch: str, features: str) -> None:
    """Disassemble standard input with the C API of this LLVM library."""
    llvm = ctypes.CDLL(library)
    pointer = ctypes.c_void_p
    size = ctypes.c_uint64
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        llvm[f"LLVMInitializeAMDGPU{part}"]()
    create, decode = llvm.LLVMCreateDisasmCPUFeatures, llvm.LLVMDisasmInstruction
    create.restype, create.argtypes = pointer, [pointer, pointer, pointer, pointer, ctypes.c_int, pointer, pointer]
    decode.restype, decode.argtypes = size, [pointer, pointer, size, size, pointer, size]
    context = create(b"amdgcn-amd-amdhsa", arch.encode(), features.encode(), None, 0, None, None)
    code = sys.stdin.buffer.read()
    text = ctypes.create_string_buffer(512)
    offset = 0
    lines = []
    while offset < len(code):
        for candidate in _readings(code[offset : offset + 32], is_rdna=bool(features)):
            if used := decode(context, candidate, len(candidate), offset, text, len(text)):
                break
        word = int.from_bytes(code[offset : offset + 4], "little")
        lines.append(f"{offset} {' '.join(text.value.decode().split()) if used else f'.long {word:#010x}'}")
        offset += used or 4
    print("\n".join(lines))


def _readings(code: bytes, is_rdna: bool) -> Iterator[bytes]:
    """Newer compilers fill an unused source with the constant 0, where this LLVM wants no bit set."""
    yield code
    sources = int.from_bytes(code[4:8], "little")
    for low in (18, 9):
        if is_rdna and code[3] in _VOP3 and sources >> low & 511 == _ZERO:
            sources ^= _ZERO << low
            yield code[:4] + sources.to_bytes(4, "little") + code[8:]


if __name__ == "__main__":
    main(*sys.argv[1:])
