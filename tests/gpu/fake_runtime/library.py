"""Builds the stand-in runtime, and points the binding at it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fmha_ref.gpu.compiler import compiler_identity, link_shared
from fmha_ref.gpu.store import digest, stored

SOURCE = Path(__file__).with_name("symbols.c")


def use_fake_gpu(monkeypatch, arch, **more):
    """From now on, both runtimes have one device of this architecture, which is the emulator."""
    pytest.importorskip("ziglang")

    def build(folder):
        command = [sys.executable, "-m", "ziglang", "clang", "-O1", "-fPIC", "-c", SOURCE, "-o", folder / "symbols.o"]
        subprocess.run(command, check=True)
        link_shared(folder / "symbols.o", folder / "libfake.so")

    library = stored("tests", digest(compiler_identity(), SOURCE.read_bytes()), build) / "libfake.so"
    monkeypatch.setenv("FMHA_REF_HIP_LIBRARY", str(library))
    monkeypatch.setenv("FMHA_REF_CUDA_LIBRARY", str(library))
    monkeypatch.setenv("FMHA_REF_GPU_TIMEOUT", "600")  # the emulator may have to compile itself first
    monkeypatch.setenv("FAKE_GPU", json.dumps({"arch": arch, **more}))
