"""A Triton driver whose GPU is the emulator."""

import inspect
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
import torch
import triton
from triton.backends.amd.driver import ty_to_cpp
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.compiler import ASTSource

from fmha_ref.arith.gpus import Gpu
from fmha_ref.atomics.host_arrays import ArrayMemory, HostArray
from fmha_ref.emulation import poison
from fmha_ref.emulation.record import Emulation
from fmha_ref.emulation.torch_calls import GPU
from fmha_ref.emulation.torch_device import device_number
from fmha_ref.gpu.arguments import Field, host_array
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.gpu.emulator.errors import KernelStopped
from fmha_ref.gpu.emulator.instruction_sets import vector_registers
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.launch import Call
from fmha_ref.gpu.store import digest
from fmha_ref.problem.errors import BadInput, NotModelled, Unavailable

Triton = Any  # one of Triton's objects, which differ between its releases
_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}
_MOST_THREADS = 1024


class EmulatorDriver(DriverBase):
    """Triton asks this for the GPU's properties, and to load and launch kernels."""

    def __init__(self, gpu: Gpu, settings: EmulatorSettings, run: Emulation) -> None:
        self.gpu = gpu
        self.settings = settings
        self.run = run
        self.utils = self
        self.launcher_cls = Launcher
        self.config: dict[str, object] = {}  # what the autotuner has chosen for the launch under way
        self.trial: str | None = None  # with `dry` it is not run, and with `copied` on copies of its arguments

    @classmethod
    def is_active(cls) -> bool:
        """Whether it can be used."""
        return True

    def map_python_to_cpp_type(self, ty: str) -> str:
        """As AMD's driver does."""
        return ty_to_cpp(ty)

    def get_current_target(self) -> GPUTarget:
        """What kernels are compiled for."""
        return GPUTarget("hip", self.gpu.name, self.gpu.wave_size)

    def get_active_torch_device(self) -> torch.device:
        """The stand-in."""
        return GPU

    def get_device_interface(self) -> object:
        """torch's module for that device."""
        return torch.cuda

    def get_current_device(self) -> int:
        """There is one."""
        return device_number(self.gpu)

    def set_current_device(self, device: int) -> None:
        """There is one."""

    def get_current_stream(self, device: int | None = None) -> int:
        """There is one."""
        return 0

    def get_benchmarker(self) -> Callable[..., object]:
        """`autotuning` has replaced it."""
        return triton.testing.do_bench

    def get_device_properties(self, device: int) -> dict[str, object]:
        """With the keys of AMD's driver. Nothing has a clock."""
        return {
            "arch": self.gpu.name,
            "max_shared_mem": self.gpu.lds_bytes,
            "max_num_regs": 65536,
            "multiprocessor_count": self.gpu.compute_units,
            "warpSize": self.gpu.wave_size,
            "max_threads_per_sm": 2048,
            "cooperativeLaunch": 1,
        } | dict.fromkeys(("sm_clock_rate", "mem_clock_rate", "mem_bus_width"), 0)

    def load_binary(self, name: str, image: bytes, shared: int, device: int) -> tuple[None, CodeObject, int, int, int]:
        """The module, the function, its registers and spills, and the most threads. No module has to be unloaded."""
        code = _loaded(image, name)
        kernel = code.kernel(name)
        registers = vector_registers(self.gpu, kernel.descriptor)
        return None, code, registers, kernel.scratch_bytes // 4, _MOST_THREADS


_loaded = lru_cache(maxsize=256)(CodeObject.load)


class Launcher:
    """Triton makes one for each compiled kernel, and keeps it."""

    def __init__(self, source: Triton, metadata: Triton) -> None:
        self.signature = {str(name): kind for name, kind in source.signature.items()}
        self.metadata = metadata

    def __call__(self, x: int, y: int, z: int, stream: int, code: CodeObject, *rest: Triton) -> None:
        """Launch the kernel."""
        _, about, on_enter, on_exit, *values = rest
        driver = triton.runtime.driver._active
        if not isinstance(driver, EmulatorDriver) or driver.gpu.name != code.arch:
            raise Unavailable(
                f"{code.label} was loaded by fmha_ref.emulate for {code.arch}, and runs only in such a block"
            )
        if driver.trial == "dry":
            return
        if on_enter:
            on_enter(about)
        try:
            with torch._C.DisableTorchFunction():
                self._run(driver, code, (int(x), int(y), int(z)), values)
        except (NotModelled, BadInput) as error:  # The program may catch it.
            driver.run.refused.append(str(error))
            raise
        if on_exit:
            on_exit(about)

    def _run(self, driver: EmulatorDriver, code: CodeObject, grid: tuple[int, int, int], values: list[object]) -> None:
        metadata = self.metadata
        if getattr(metadata, "num_ctas", 1) != 1:
            raise NotModelled(f"{code.label} has num_ctas={metadata.num_ctas}; clusters are not emulated")
        kernel = code.kernel(metadata.name)
        given = zip(self.signature.items(), values, strict=True)
        flat = [each for (name, kind), value in given for each in self._flattened(name, kind, value)]
        for scratch in ("global_scratch", "profile_scratch"):
            size = getattr(metadata, f"{scratch}_size", 0) * math.prod(grid)
            flat.append(host_array(scratch, np.zeros(size, np.uint8)) if size else bytes(8))
        fields = [Field(slot.offset, value) for slot, value in zip(kernel.explicit, flat, strict=False)]
        block = metadata.num_warps * metadata.warp_size, 1, 1
        call = Call(code, kernel, grid, block, metadata.shared, fields, spare_reads=True)
        options = driver.config | {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
        config = ", ".join(f"{name}={value}" for name, value in options.items())
        is_trial = driver.trial == "copied"
        stage = f"{kernel.name} ({config})" if is_trial else kernel.name
        memory = ArrayMemory(call.arrays, copied=is_trial)
        try:
            launched = call.emulate(memory, driver.settings, config, stage)
        except KernelStopped as error:
            driver.run.launches.append(call.stopped(error, config, stage))
            raise
        holes = launched.memory.find("unwritten")
        if not is_trial:
            poison.note_holes(memory, holes, stage)
        faults = tuple(fault for fault in launched.memory.faults if fault not in holes)
        driver.run.launches.append(replace(launched, memory=replace(launched.memory, faults=faults)))

    def _flattened(self, name: str, kind: str | tuple, value: Triton) -> Iterator[bytes | HostArray]:
        """The kernel's arguments that one of the function's stands for."""
        if isinstance(kind, tuple):
            for number, (inner, member) in enumerate(zip(kind, value, strict=True)):
                yield from self._flattened(f"{name}[{number}]", inner, member)
        elif kind.startswith("tensordesc"):
            yield from self._descriptor(name, value)
        elif kind.startswith("*"):
            yield _pointer(name, value)
        elif kind in _FLOATS:
            with np.errstate(over="ignore"):
                yield np.array(value, _FLOATS[kind]).tobytes()
        elif kind != "constexpr":
            size = max(int(kind[1:]) // 8, 1)
            yield (int(value) % 2 ** (8 * size)).to_bytes(size, "little")

    def _descriptor(self, name: str, descriptor: Triton) -> Iterator[bytes | HostArray]:
        """Without hardware for them, a descriptor is passed as its parts."""
        if getattr(self.metadata, "tensordesc_meta", None):
            raise NotModelled(f"{name} is a tensor descriptor from the host, which is not emulated on this GPU")
        yield _pointer(name, descriptor.base)
        yield from _numbers("q", [*descriptor.shape, *descriptor.strides])
        yield from _numbers("?", [descriptor.padding == "nan", descriptor.round_f32_to_tf32])
        yield from _numbers("i", descriptor.shape)
        yield from _numbers("q", descriptor.strides)


def _numbers(letter: str, values: Sequence[int]) -> Iterator[bytes]:
    return (struct.pack(f"<{letter}", value) for value in values)


def _pointer(name: str, value: Triton) -> bytes | HostArray:
    while not isinstance(value, torch.Tensor) and hasattr(value, "base"):  # as `triton.reinterpret` wraps a tensor
        value = value.base
    if isinstance(value, torch.Tensor):
        return replace(host_array(name, value), poison_unit=poison.unit_of(value))
    if value is None or isinstance(value, int) or hasattr(value, "data_ptr"):
        return struct.pack("<Q", value.data_ptr() if hasattr(value, "data_ptr") else value or 0)
    raise BadInput(f"{name} is a pointer, but {type(value).__name__} is given")


@contextmanager
def activated(gpu: Gpu, settings: EmulatorSettings, run: Emulation) -> Iterator[EmulatorDriver]:
    """Make the emulator Triton's driver. Asking Triton for the one before would fail on a machine without a GPU."""
    if triton.knobs.runtime.interpret:
        raise BadInput("TRITON_INTERPRET is set, so Triton would compile nothing for the emulator. Unset it")
    driver = EmulatorDriver(gpu, settings, run)
    usual_hash = ASTSource.hash

    def hash_with_file(source: ASTSource) -> str:
        """Triton's key leaves out the file, so a cached kernel could have the line tables of a copy elsewhere."""
        return digest(usual_hash(source), os.fsencode(inspect.getfile(source.fn.fn)))

    with patch.object(triton.runtime.driver, "_active", driver), patch.object(ASTSource, "hash", hash_with_file):
        yield driver
