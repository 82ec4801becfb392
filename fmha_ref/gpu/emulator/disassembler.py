"""A code object's instructions as text, by LLVM."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu, isa_of
from fmha_ref.problem.errors import BadInput, Unavailable

_OBJDUMP_VERSION = 22


@lru_cache(maxsize=32)
def disassemble(code: CodeObject) -> dict[int, str]:
    """The text of each instruction, by ascending address. A word that is no instruction reads `.long`."""
    if isa_of(emulated_gpu(code.arch)).needs_objdump:
        listing = _by_objdump(code, _with_repaired_tensor_instructions(code))
    elif library := find_library():
        listing = _by_library(code, library)
    else:
        listing = _by_objdump(code, code.image)
    return {address: re.sub(r" ?/\*.*?\*/", "", text).strip() for address, text in listing}


def _features(code: CodeObject) -> str:
    """Without this one, LLVM leaves out which half of a register a 16-bit instruction of RDNA uses."""
    return "+real-true16" if emulated_gpu(code.arch).wave_size == 32 else ""


def _output(code: CodeObject, command: list[str], given: bytes = b"") -> str:
    done = subprocess.run(command, input=given, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-300:] or f"exit status {done.returncode}"
        raise BadInput(f"LLVM cannot disassemble {code.label}, which may be corrupt: {reason}")
    return done.stdout.decode(errors="replace")


def find_library() -> Path | None:
    """The LLVM inside rocm-llvm-python. That has wheels for x86-64 Linux only, and none for the newest Pythons."""
    package = importlib.util.find_spec("rocm")
    folders = (package.submodule_search_locations or []) if package else []
    return next((file for folder in folders for file in Path(folder).glob("llvm/librocmllvm.so")), None)


def _by_library(code: CodeObject, library: Path) -> list[tuple[int, str]]:
    script = Path(__file__).with_name("llvm_listing.py")
    text = code.text
    command = [sys.executable, "-I", "-S", str(script), str(library), code.arch, _features(code)]
    lines = _output(code, command, code.image[text.offset : text.offset + text.size]).splitlines()
    return [(text.address + int(offset), rest) for offset, _, rest in (line.partition(" ") for line in lines)]


def find_objdump() -> str:
    """An llvm-objdump that knows every emulated GPU."""
    for folder in os.get_exec_path():
        for candidate in sorted(Path(folder).glob("llvm-objdump*"), reverse=True):
            if shutil.which(candidate) and _version(str(candidate)) >= _OBJDUMP_VERSION:
                return str(candidate)
    needed = f"llvm-objdump {_OBJDUMP_VERSION} or later on PATH. It is in Debian's llvm-22 and conda-forge's llvm-tools"
    if find_library():
        raise Unavailable(f"decoding gfx1250 needs {needed}")
    raise Unavailable(
        "rocm-llvm-python is not installed: the 'kernels' extra has it only on x86-64 Linux with Python 3.14 or "
        f"earlier. Without it, decoding machine code needs {needed}"
    )


@cache
def _version(program: str) -> int:
    try:
        found = re.search(rb"version (\d+)", subprocess.run([program, "--version"], capture_output=True).stdout)
    except OSError:
        return 0
    return int(found[1]) if found else 0


def _by_objdump(code: CodeObject, image: bytes) -> list[tuple[int, str]]:
    with tempfile.NamedTemporaryFile(suffix=".co") as file:
        file.write(image)
        file.flush()
        listing = _output(code, [find_objdump(), "-dz", f"--mcpu={code.arch}", f"--mattr={_features(code)}", file.name])
    return [(int(found[2], 16), found[1]) for found in re.finditer(r"^\t(.*?)// ([0-9A-F]{12}):", listing, re.M)]


def _with_repaired_tensor_instructions(code: CodeObject) -> bytes:
    """The assembler of AMD's hand-written kernels leaves two unused fields zero, where LLVM wants fixed values."""
    image = bytearray(code.image)
    words = np.frombuffer(image, np.uint32, code.text.size // 4, code.text.offset)
    at = np.flatnonzero((words[:-2] | 0x4000 == 0xD0314000) & (words[1:-1] == 0))
    words[at] |= 0x00400001
    words[at + 1] = 0x7C000000
    return bytes(image)
