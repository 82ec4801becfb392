"""Packs a kernel's arguments and sizes its grid by calling CK's own host code.

The generated source of the kernel and ck_packer.h are compiled into a shared library for this machine. So only the
names of the arguments are known here, and not their layout.
"""

import ctypes
import functools
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fmha_ref.arith.gpus import gpu_named
from fmha_ref.families.choice import total_lengths
from fmha_ref.families.ck.plans.build import LANGUAGE_FLAGS, CompileUnit
from fmha_ref.families.ck.plans.tree import CkTree
from fmha_ref.gpu.compiler import compile_for_host, compiler_identity, host_support, link_shared
from fmha_ref.gpu.plan import Dim3
from fmha_ref.gpu.store import digest, stored
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.operand import as_int32

FieldValue = int | float | tuple[int, int]  # The pair is dropout's seed and offset.
Fields = Mapping[str, FieldValue]

_INTERFACE = Path(__file__).with_name("ck_packer.h")
_HOST_FLAGS = (*LANGUAGE_FLAGS, "-O1", "-fno-threadsafe-statics", "-ftrivial-auto-var-init=zero")
_COMMON_HEADERS = ("core", "host/kernel_launch", "ops/fmha", "ops/epilogue")
# When loaded, the library would register its kernel with the HIP runtime, which is absent. So its constructors go.
_LINKER_SCRIPT = "SECTIONS { /DISCARD/ : { *(.init_array*) *(.ctors*) } } INSERT BEFORE .text;\n"
_CPP_RUNTIME = ("_Z", "__cxa", "__gxx", "_Unwind", "__hip", "hip", "atexit")
# The next three are as in ck_packer.h.
_VALUE = np.dtype([("given", "i8"), ("integer", "u8"), ("second", "u8"), ("real", "f8")])
_DEVICE = np.dtype([("arch", "S32"), ("compute_units", "i4"), ("wave_size", "i4")])
_FIRST_MISFIT = -3  # The status for a value that does not fit in field n is this, less n.
_MAX_ARGUMENT_BYTES = 4096


class Packer:
    """The host code of one kernel. `fields` names the members of its argument struct."""

    def __init__(self, tree: CkTree, unit: CompileUnit, compute_units: int) -> None:
        self.name = unit.name
        self.fields = tree.argument_fields(unit.api)
        self._library = _load(_build(tree, unit, self.fields))
        wave_size = gpu_named(unit.arch).wave_size
        self._device = np.array((unit.arch.encode(), compute_units, wave_size), _DEVICE)

    def pack(self, fields: Fields) -> tuple[bytes, Dim3]:
        """The argument struct and the grid. A field that is left out keeps CK's default."""
        missing = [name for name, value in fields.items() if value and name not in self.fields]
        if missing:
            raise BadInput(f"this problem needs {', '.join(missing)}, which the arguments of this CK do not have")
        values = np.array([_encode(fields.get(name)) for name in self.fields], _VALUE)
        out = np.zeros(_MAX_ARGUMENT_BYTES, np.uint8)
        grid = np.zeros(3, np.uint32)
        size = self._call("fmha_pack", values, out, out.size, grid)
        if size <= _FIRST_MISFIT:
            name = self.fields[_FIRST_MISFIT - size]
            value = fields[name]
            if "stride" in name and isinstance(value, int) and value != as_int32(value):
                return self.pack({**fields, name: as_int32(value)})  # as every caller's conversion does
            raise BadInput(f"{name} is {value}, which does not fit in that argument of CK")
        x, y, z = grid.tolist()
        return out[:size].tobytes(), (x, y, z)

    def workspace(self, problem: Problem) -> tuple[np.ndarray, int]:
        """For a backward that manages its own workspace: the bytes in front of dq_acc, and the size of dq_acc."""
        sizes = np.array([problem.batch, problem.hdim_q, problem.heads, *total_lengths(problem)], np.int32)
        starts = [None if side is None else np.array(side, np.int32) for side in (problem.starts_q, problem.starts_k)]
        out = np.zeros(2**16 + 64 * (problem.batch + int(self._device["compute_units"])), np.uint8)
        dq_acc_bytes = np.zeros(1, np.int64)
        size = self._call("fmha_prepare_workspace", out, out.size, sizes, *starts, dq_acc_bytes)
        return out[:size], int(dq_acc_bytes[0])

    def _call(self, function: str, *arguments: np.ndarray | int | None) -> int:
        words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in (self._device, *arguments)]
        entry = getattr(self._library, function)
        entry.restype = ctypes.c_int64
        status = int(entry(*map(ctypes.c_void_p, words)))
        if _FIRST_MISFIT < status < 0:
            raise BadInput(f"CK's host code for {self.name} refused this problem, or needs the real HIP runtime")
        return status


def _encode(value: FieldValue | None) -> tuple[int, int, int, float]:
    """A `_VALUE`. The C++ side takes the member that suits the field's type."""
    if value is None:
        return 0, 0, 0, 0.0
    if isinstance(value, tuple):
        return 1, *value, 0.0
    return 1, int(value) % 2**64, 0, float(value)


@functools.cache
def _load(library: Path) -> ctypes.PyDLL:
    return ctypes.PyDLL(str(library))  # holds the GIL, which guards the library's globals


def _build(tree: CkTree, unit: CompileUnit, fields: list[str]) -> Path:
    source = _source(unit.source(tree), unit, fields)

    def build(folder: Path) -> None:
        (folder / "packer.cpp").write_text(source, "utf-8")
        # A checkout changes with every edit, so only the wheel's headers are worth 44 MB precompiled.
        shared = ["-include-pch", str(_precompiled_headers(tree))] if tree.pinned else []
        with tree.compiling(unit.name):
            compile_for_host(folder / "packer.cpp", folder / "packer.o", [*_HOST_FLAGS, *tree.includes, *shared])
        _link(folder / "packer.o", folder / "packer.so")
        (folder / "packer.o").unlink()

    key = digest(compiler_identity(), tree.build_key(source), _LINKER_SCRIPT, *_HOST_FLAGS)
    return stored("ck-host", key, build) / "packer.so"


def _source(generated: str, unit: CompileUnit, fields: list[str]) -> str:
    kernel = re.search(r"using\s+(fmha\w*_kernel(?:_\d+)?)\s*=", generated)
    if not kernel:
        raise BadInput(f"the generated source of {unit.name} defines no fmha_kernel type")
    stage = "" if unit.stage == "forward" else f"_{unit.stage}"
    if unit.v3:
        stage = "_v3"
    lines = [
        generated,
        f"using Kernel = {kernel[1]};",
        f"using Args = fmha_{unit.api}_args;",
        f"#define MAKE_KARGS_AND_GRID fmha_{unit.api}{stage}_create_kargs_and_grids",
        "#define FIELDS(X) " + " ".join(f"X({name})" for name in fields),
        _INTERFACE.read_text("utf-8").replace("#pragma once", ""),
    ]
    return "\n".join(lines)


def _precompiled_headers(tree: CkTree) -> Path:
    def build(folder: Path) -> None:
        includes = [f'#include "ck_tile/{name}.hpp"' for name in _COMMON_HEADERS]
        header = stored("ck-headers", digest(*includes), lambda to: (to / "ck.hpp").write_text("\n".join(includes)))
        emit = ["-Xclang", "-emit-pch", "-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates"]
        compile_for_host(header / "ck.hpp", folder / "ck.pch", [*_HOST_FLAGS, *tree.includes, *emit])

    return stored("ck-headers", digest(str(host_support()), str(tree.root), *_HOST_FLAGS), build) / "ck.pch"


def _link(source: Path, out: Path) -> None:
    """Link twice. The first link tells which symbols of the C++ and HIP runtimes are used; the second stubs them."""
    from elftools.elf.elffile import ELFFile

    script = out.with_name("packer.ld")
    script.write_text(_LINKER_SCRIPT)
    options = ("--gc-sections", "-Bsymbolic", "-T", str(script))
    link_shared(source, out, *options)
    with out.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()  # type: ignore[union-attr]
        wanted = [symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"]
    link_shared(source, out, *options, *(f"--defsym={s}=fmha_give_up" for s in wanted if s.startswith(_CPP_RUNTIME)))
