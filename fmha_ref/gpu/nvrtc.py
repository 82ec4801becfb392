"""Compiles a small CUDA source with NVRTC, which comes with PyTorch's CUDA wheels and with the CUDA toolkit."""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

from fmha_ref.gpu.compiler import CompileError
from fmha_ref.problem.errors import Unavailable


def compile_cuda(source: str, arch: str) -> bytes:
    """Machine code for an architecture such as sm90."""
    nvrtc, program = _load(), c_void_p()
    if nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None):
        raise CompileError("NVRTC could not start")
    try:
        options = (c_char_p * 1)(f"--gpu-architecture=sm_{arch.removeprefix('sm')}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC failed for {arch}:\n{log[:2000]}")
        return _fetch(nvrtc, program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _fetch(nvrtc: ctypes.CDLL, program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def _load() -> ctypes.CDLL:
    folders = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/*/lib")]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "lib64")
    for folder in folders:
        if found := sorted(folder.glob("libnvrtc.so*")):
            for builtins in sorted(folder.glob("libnvrtc-builtins.so*"))[:1]:  # NVRTC opens this by its bare name
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(found[0]))
    try:
        return ctypes.CDLL("libnvrtc.so")
    except OSError as error:
        raise Unavailable("building for an NVIDIA GPU needs NVRTC. Run: pip install nvidia-cuda-nvrtc") from error
