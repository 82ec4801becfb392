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
from fmha_ref.problem.errors import BadInput, Unavailable, missing_extra

_OBJDUMP_VERSION = 22


@lru_cache(maxsize=32)
def disassemble(code: CodeObject) -> dict[int, str]:
    """The text of each instruction, by ascending address. A word that is no instruction reads `.long`."""
    listing = _by_objdump(code) if isa_of(emulated_gpu(code.arch)).needs_objdump else _by_library(code)
    return {address: re.sub(r" ?/\*.*?\*/", "", text).strip() for address, text in listing}


def _output(code: CodeObject, command: list[str], given: bytes = b"") -> str:
    done = subprocess.run(command, input=given, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-300:] or f"exit status {done.returncode}"
        raise BadInput(f"LLVM cannot disassemble {code.label}, which may be corrupt: {reason}")
    return done.stdout.decode(errors="replace")


def _by_library(code: CodeObject) -> list[tuple[int, str]]:
    package = importlib.util.find_spec("rocm")
    folders = (package.submodule_search_locations or []) if package else []
    libraries = [file for folder in folders for file in Path(folder).glob("llvm/librocmllvm.so")]
    if not libraries:
        raise missing_extra("kernels", "Decoding machine code")
    script = Path(__file__).with_name("llvm_listing.py")
    text = code.text
    command = [sys.executable, "-I", "-S", str(script), str(libraries[0]), code.arch]
    lines = _output(code, command, code.image[text.offset : text.offset + text.size]).splitlines()
    return [(text.address + int(offset), rest) for offset, _, rest in (line.partition(" ") for line in lines)]


def find_objdump() -> str:
    """An llvm-objdump that knows gfx1250."""
    for folder in os.get_exec_path():
        for candidate in sorted(Path(folder).glob("llvm-objdump*"), reverse=True):
            if shutil.which(candidate) and _version(str(candidate)) >= _OBJDUMP_VERSION:
                return str(candidate)
    raise Unavailable(
        f"decoding gfx1250 needs llvm-objdump {_OBJDUMP_VERSION} or later on PATH. "
        "It is in Debian's llvm-22 and conda-forge's llvm-tools"
    )


@cache
def _version(program: str) -> int:
    try:
        found = re.search(rb"version (\d+)", subprocess.run([program, "--version"], capture_output=True).stdout)
    except OSError:
        return 0
    return int(found[1]) if found else 0


def _by_objdump(code: CodeObject) -> list[tuple[int, str]]:
    image = bytearray(code.image)
    _repair_tensor_instructions(np.frombuffer(image, np.uint32, code.text.size // 4, code.text.offset))
    with tempfile.NamedTemporaryFile(suffix=".co") as file:
        file.write(image)
        file.flush()
        listing = _output(code, [find_objdump(), "-dz", f"--mcpu={code.arch}", file.name])
    return [(int(found[2], 16), found[1]) for found in re.finditer(r"^\t(.*?)// ([0-9A-F]{12}):", listing, re.M)]


def _repair_tensor_instructions(words: np.ndarray) -> None:
    """The assembler of AMD's hand-written kernels leaves two unused fields zero, where LLVM wants fixed values."""
    at = np.flatnonzero((words[:-2] | 0x4000 == 0xD0314000) & (words[1:-1] == 0) & (words[2:] >> 16 == 0x7C7C))
    words[at] |= 0x00400001
    words[at + 1] = 0x7C000000
