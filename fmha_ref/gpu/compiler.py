"""Compiles kernels: for AMD with the clang inside PyPI's ziglang, so without ROCm, and for NVIDIA with NVRTC."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Literal

from fmha_ref.gpu.store import digest, stored
from fmha_ref.problem.errors import BadInput, DoesNotBuild, Unavailable, missing_extra

HEADER = Path(__file__).with_name("include") / "fmha_hip.h"
LIBRARY = HEADER.with_name("fmha_hip_library.h")  # the rest of what ordinary kernels call
_AS_USERS_BUILD = ("-O3", "-std=c++20", "-g", "-fno-discard-value-names", "-include", str(LIBRARY))
_OWN_INCLUDE = re.compile(rb"[#.]\s*(include|incbin|embed)(?!\s*<\w)")
_HIP_HEADERS = ("runtime", "runtime_api", "version", "fp16", "bf16", "bfloat16")  # HEADER stands in for each


class CompileError(DoesNotBuild):
    """The compiler refused a source."""


def compile_kernel(source: str, arch: str, language: Literal["hip", "assembly"] = "hip") -> Path:
    """The code object of a small source text, cached. HIP source needs no includes.

    Assembly must hold its own `.amdhsa_kernel` descriptor and `.amdgpu_metadata`.
    """

    def build(folder: Path) -> None:
        file = folder / ("kernel.hip" if language == "hip" else "kernel.s")
        out = folder / "kernel.co"
        file.write_text(source, "utf-8")
        if language == "hip":
            compile_hip(file, out, arch, ["-O3", "-std=c++20"])
        else:
            _assemble(file, out, arch)

    return stored("small", digest(compiler_identity(), arch, language, source), build) / "kernel.co"


def compile_users_source(source: Path | str, arch: str, flags: Sequence[str] = ()) -> bytes:
    """The code object of a user's HIP or assembly file, or of HIP text, with debug information and argument names.

    It is cached if no other file or flag can take part.
    """

    def build(folder: Path) -> None:
        out = folder / "kernel.co"
        if isinstance(source, str):
            (folder / "source.hip").write_text(source, "utf-8")
            unplaced = [f"-ffile-prefix-map={folder}/=", "-ffile-compilation-dir=."]
            compile_hip(folder / "source.hip", out, arch, [*_AS_USERS_BUILD, *unplaced, *flags])
        elif source.suffix.lower() == ".s":
            _assemble(source.absolute(), out, arch, ["-g", *flags])
        else:
            compile_hip(source.absolute(), out, arch, [*_AS_USERS_BUILD, *flags])

    text = source.encode() if isinstance(source, str) else source.read_bytes()
    if flags or _OWN_INCLUDE.search(text):
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder))
            return Path(folder, "kernel.co").read_bytes()
    headers = (file.read_bytes() for file in sorted(LIBRARY.parent.glob("*.h")))
    place = "" if isinstance(source, str) else os.fsencode(source.absolute())
    key = digest(compiler_identity(), *headers, *_AS_USERS_BUILD, arch, place, text)
    return (stored("small", key, build) / "kernel.co").read_bytes()


def _assemble(source: Path, out: Path, arch: str, flags: Sequence[str] = ()) -> None:
    target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={_checked(arch)}", "-nogpulib"]
    _zig("clang", *target, *flags, "-c", source, "-o", out.with_suffix(".o"))
    link_shared(out.with_suffix(".o"), out)


def compile_hip(source: Path, out: Path, arch: str, flags: Sequence[str]) -> None:
    """The device half of a HIP source, as a linked code object."""
    device = [f"--offload-arch={_checked(arch)}", "--offload-device-only", "--no-gpu-bundle-output"]
    _zig("clang", *_hip_options(), *device, *flags, "-c", source, "-o", out)


def compile_for_host(source: Path, out: Path, flags: Sequence[str]) -> None:
    """The host half of a HIP source, as an object whose unused functions the linker can drop."""
    host = ["--offload-host-only", "-fPIC", "-ffunction-sections", "-fdata-sections", "-fvisibility=hidden"]
    _zig("clang", *_hip_options(), *host, *flags, "-c", source, "-o", out)


def link_shared(source: Path, out: Path, *options: str | Path) -> None:
    """Link one object into a shared library or a code object."""
    _zig("ld.lld", "-shared", *options, source, "-o", out)


@functools.cache
def compiler_identity() -> str:
    """What, besides source and flags, decides a build."""
    _executable()  # raises if there is no compiler
    return f"ziglang {importlib.metadata.version('ziglang')} {platform.machine()} {digest(HEADER.read_bytes())}"


def host_support() -> Path:
    """The folder of headers that every compile reads. A precompiled header is bound to its path."""
    return stored("compiler", digest(str(_executable()), compiler_identity()), _write_support)


def _checked(arch: str) -> str:
    if not re.fullmatch("gfx[0-9a-f]{3,4}", arch):
        raise BadInput(f"{arch} is not an AMD GPU target such as gfx942")
    return arch


def _executable() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise missing_extra("kernels", "Building a kernel")
    if sys.platform != "linux":
        raise Unavailable("real kernels are built and run on Linux only")
    return Path(package.origin).with_name("zig")


def _zig(*arguments: str | Path) -> None:
    done = subprocess.run([_executable(), *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line[:400] for line in done.stderr.splitlines() if "error" in line]
        reason = "\n".join(errors[:5]) or done.stderr[-1000:] or f"exit status {done.returncode} (out of memory?)"
        raise CompileError(f"{arguments[0]} failed:\n{reason}")


def _hip_options() -> list[str]:
    support = host_support()
    bare = ["-x", "hip", "-nogpulib", "-nogpuinc", "-nostdinc", "-w", f"-B{support}", f"-I{support}"]
    return [*bare, *json.loads((support / "libc++.json").read_text()), "-include", str(support / HEADER.name)]


def _write_support(folder: Path) -> None:
    """HIP's headers, a linker where clang's HIP driver looks for one, and the options for zig's own libc++."""
    (folder / HEADER.name).write_bytes(HEADER.read_bytes())
    (folder / "hip").mkdir()
    for name in _HIP_HEADERS:
        (folder / "hip" / f"hip_{name}.h").touch()
    for name in ("lld", "ld.lld"):
        run = f'exec {shlex.quote(str(_executable()))} ld.lld "$@"'
        (folder / name).write_text(f'#!/bin/sh\nif [ "$1" = -flavor ]; then shift 2; fi\n{run}\n')
        (folder / name).chmod(0o755)
    (folder / "libc++.json").write_text(json.dumps(_standard_library_options(folder)))


def _standard_library_options(folder: Path) -> list[str]:
    (folder / "empty.cpp").touch()
    command = [str(_executable()), "c++", "-target", f"{platform.machine()}-linux-musl", "-###", "-c", "empty.cpp"]
    own_cache = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(folder / "zig"), "ZIG_LOCAL_CACHE_DIR": str(folder / "zig")}
    words = shlex.split(subprocess.run(command, cwd=folder, env=own_cache, capture_output=True, text=True).stderr)
    options = []
    for option, value in itertools.pairwise(words):
        if option in ("-D", "-isystem"):
            options += [option, value if option == "-D" else os.path.normpath(folder / value)]
    if "-isystem" not in options:
        raise Unavailable(f"{_executable()} does not tell where its C++ headers are. Reinstall ziglang")
    return options


def compile_cuda(source: str, arch: str) -> bytes:
    """Machine code for an architecture such as sm90. NVRTC comes with PyTorch's CUDA wheels and the CUDA toolkit."""
    nvrtc = _load_nvrtc()
    program = c_void_p()
    if nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None):
        raise CompileError("NVRTC could not start")
    try:
        options = (c_char_p * 1)(f"--gpu-architecture=sm_{arch.removeprefix('sm')}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            log = _nvrtc_output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC failed for {arch}:\n{log[:2000]}")
        return _nvrtc_output(nvrtc, program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _nvrtc_output(nvrtc: ctypes.CDLL, program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def _load_nvrtc() -> ctypes.CDLL:
    folders = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/*/lib")]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "lib64")
    for folder in folders:
        found = sorted(folder.glob("libnvrtc.so*"))
        if found:
            for builtins in sorted(folder.glob("libnvrtc-builtins.so*"))[:1]:  # NVRTC opens this by its bare name
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(found[0]))
    try:
        return ctypes.CDLL("libnvrtc.so")
    except OSError as error:
        raise Unavailable("building for an NVIDIA GPU needs NVRTC. Run: pip install nvidia-cuda-nvrtc") from error
