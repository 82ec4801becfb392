"""Makes the CPU stand in for torch's GPU. To code outside torch, every tensor then seems to be on `cuda:0`."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.utils._device

from fmha_ref.arith.gpus import Gpu
from fmha_ref.atomics.report import Finding
from fmha_ref.emulation.torch_calls import GPU, GpuAsCpu, to_cpu

_ROCM = "7.1.0"
_MEMORY = 64 << 30  # bytes that the GPU is said to have


class _DeviceNumber(int):
    arch: str

    def __hash__(self) -> int:
        return hash(self.arch)


def device_number(gpu: Gpu) -> int:
    """0, with a hash of its own. Triton keeps compiled kernels by device, and each architecture needs other ones."""
    number = _DeviceNumber()
    number.arch = gpu.name
    return number


def _seeming(name: str, value: object) -> property:
    """An attribute of tensors that has this value for the user's code. torch itself must go on seeing the truth."""
    true = getattr(torch._C.TensorBase, name)

    def get(tensor: torch.Tensor) -> object:
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return true.__get__(tensor) if caller in ("torch", "fmha_ref") or not tensor.is_cpu else value

    return property(get)


class _Stream:
    """A stream or an event. Everything runs at once, and nothing has a time."""

    cuda_stream = 0
    device = GPU

    def __init__(self, *_: object, **__: object) -> None: ...
    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *_: object) -> None: ...
    def record_event(self, *_: object) -> "_Stream":
        return self

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def elapsed_time(self, _: object) -> float:
        return math.nan

    record = wait = wait_stream = wait_event = synchronize = __exit__


class _Current(nullcontext):
    """In place of `torch.cuda.device`."""


def _giving(value: object) -> Callable[..., object]:
    return lambda *_, **__: value


def _is_amd(gpu: Gpu) -> bool:
    return gpu.name.startswith("gfx")


def _cuda_functions(gpu: Gpu) -> dict[str, object]:
    """What stands in for each name of `torch.cuda`."""
    if _is_amd(gpu):
        name = f"AMD {gpu.name} (emulated)"
        capability = int(gpu.name[3:-2]), int(gpu.name[-2])
    else:
        name = f"NVIDIA {gpu.name} (emulated)"
        capability = int(gpu.name[2:-1]), int(gpu.name[-1])
    properties = SimpleNamespace(
        name=name,
        gcnArchName=gpu.name,
        major=capability[0],
        minor=capability[1],
        multi_processor_count=gpu.compute_units,
        warp_size=gpu.wave_size,
        total_memory=_MEMORY,
        shared_memory_per_block=gpu.lds_bytes,
        shared_memory_per_multiprocessor=gpu.lds_bytes,
        max_threads_per_multi_processor=2048,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": device_number(gpu),
        "get_device_name": name,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "stream": _Stream(),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
        **dict.fromkeys(("init", "synchronize", "set_device", "set_stream", "empty_cache", "reset_peak_memory_stats")),
    }
    return {name: _giving(answer) for name, answer in answers.items()} | {
        "device": _Current,
        "Stream": _Stream,
        "Event": _Stream,
        "manual_seed": torch.default_generator.manual_seed,
        "manual_seed_all": torch.default_generator.manual_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    }


def _accelerator_functions() -> dict[str, object]:
    """What stands in for each name of `torch.accelerator`. In a build for CUDA these would ask for its driver."""
    answers = {"device_count": 1, "current_device_index": 0, "current_stream": _Stream(), "device_index": _Current()}
    answers |= dict.fromkeys(("synchronize", "set_device_index", "set_stream", "empty_cache"))
    return {name: _giving(answer) for name, answer in answers.items()}


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: object = "cpu") -> torch.Generator:
        return torch._C.Generator(to_cpu(device))


def _with_cpu_first(usual: Callable[..., None], keyword: str) -> Callable[..., None]:
    """An `__init__` whose first argument is a device."""

    def start(self: object, *args: object, **kwargs: object) -> None:
        device, *rest = args or [kwargs.pop(keyword)]
        usual(self, to_cpu(device), *rest, **kwargs)

    return start


def _autocast_functions() -> dict[object, dict[str, object]]:
    """What code asks about the GPU's autocast, the CPU's answers."""
    is_enabled, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype
    cast = vars(torch.amp.autocast_mode)["_cast"]
    return {
        torch: {
            "is_autocast_enabled": lambda device_type="cuda": is_enabled(str(to_cpu(device_type))),
            "get_autocast_dtype": lambda device_type: dtype_of(str(to_cpu(device_type))),
            "get_autocast_gpu_dtype": lambda: dtype_of("cpu"),
        },
        torch.amp.autocast_mode: {"_cast": lambda value, device_type, dtype: cast(value, to_cpu(device_type), dtype)},
    }


@contextmanager
def on_the_cpu(gpu: Gpu, report: Callable[[Finding], None]) -> Iterator[None]:
    """`report` is told of unwritten elements that torch uses."""
    mode = partial(GpuAsCpu, report)
    usual_backward = torch.autograd._engine_run_backward

    def run_backward(*args: object, **kwargs: object) -> object:
        with mode():  # A mode is off while it handles a call, and `backward` is one.
            return usual_backward(*args, **kwargs)

    restore = torch.serialization.default_restore_location
    default_device = torch.utils._device.DeviceContext
    stand_ins: dict[object, dict[str, object]] = {
        torch.cuda: _cuda_functions(gpu),
        torch.accelerator: _accelerator_functions(),
        torch.cuda.nvtx: dict.fromkeys(("range_push", "range_pop", "mark"), _giving(0)),
        torch.Tensor: {"is_cuda": _seeming("is_cuda", True), "device": _seeming("device", GPU)},
        torch.serialization: {"default_restore_location": lambda storage, place: restore(storage, str(to_cpu(place)))},
        torch.version: {"hip": _ROCM if _is_amd(gpu) else None},
        torch: {"Generator": _AnyGenerator("Generator", (), {})},
        torch.autograd: {"_engine_run_backward": run_backward},
        torch.autocast: {"__init__": _with_cpu_first(torch.autocast.__init__, "device_type")},
        default_device: {"__init__": _with_cpu_first(default_device.__init__, "device")},
    }
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        for owner, values in (*stand_ins.items(), *_autocast_functions().items()):
            for name, value in values.items():
                stack.enter_context(patch.object(owner, name, value))
        with mode():
            yield
