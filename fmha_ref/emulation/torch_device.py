"""Makes the CPU stand in for torch's GPU. To code outside torch, every tensor then seems to be on `cuda:0`."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from fmha_ref.arith.gpus import Gpu
from fmha_ref.atomics.report import Finding
from fmha_ref.emulation import poison

Torch = Any  # whatever a call of torch takes or gives
_GPU = torch.device("cuda", 0)
_ROCM = "7.1.0"
_MEMORY = 64 << 30  # bytes that the GPU is said to have
_ON_THE_GPU = "_fmha_ref_on_the_gpu"  # marks a storage that `.cuda()` need not copy
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# With these a result is checked or summed up, so all of it matters. A cast or a copy may be of a padded buffer.
_USE_EVERY_ELEMENT = {"allclose", "isclose", "equal", "sub", "sum", "mean", "max", "min", "amax", "amin", "norm"}


class _DeviceNumber(int):
    arch: str

    def __hash__(self) -> int:
        return hash(self.arch)


def device_number(gpu: Gpu) -> int:
    """0, with a hash of its own. Triton keeps compiled kernels by device, and each architecture needs other ones."""
    number = _DeviceNumber()
    number.arch = gpu.name
    return number


def _is_gpu(device: object) -> bool:
    return type(device) is not bool and (isinstance(device, int) or str(device).startswith("cuda"))


def _to_cpu(device: object) -> object:
    return "cpu" if isinstance(device, int | str | torch.device) and _is_gpu(device) else device


def _is_plain(x: object) -> bool:
    is_tensor = type(x) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and isinstance(x, torch.Tensor) and x.is_cpu and torch._C._has_storage(x)


def _is_marked(x: object) -> bool:
    return _is_plain(x) and isinstance(x, torch.Tensor) and hasattr(x.untyped_storage(), _ON_THE_GPU)


class _GpuAsCpu(TorchFunctionMode):
    """Sees every call of torch."""

    def __init__(self, report: Callable[[Finding], None]) -> None:
        super().__init__()
        self.report = report

    def __torch_function__(self, function: Torch, types: Torch, args: Torch = (), kwargs: Torch = None) -> Torch:
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if function is torch.device or name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        if name in ("pin_memory", "record_stream", "get_device"):
            return {"pin_memory": args[0], "get_device": 0}.get(name)
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            kwargs.pop("device", None)
            function, args = torch.Tensor.to, (args[0], _GPU if name == "cuda" else "cpu")
        devices = [each for each in (kwargs.get("device"),) if each is not None]
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            devices += [each for each in args if type(each) in (int, _DeviceNumber, str, torch.device)]
            args = [_to_cpu(each) if type(each) is not bool else each for each in args]
        on_the_gpu = _is_gpu(devices[0]) if devices else any(map(_is_marked, args))
        if function is torch.Tensor.to and devices and on_the_gpu != _is_marked(args[0]):
            kwargs["copy"] = True
        if "device" in kwargs:
            kwargs["device"] = _to_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        if name.strip("_") in _USE_EVERY_ELEMENT:
            for hole in filter(None, (poison.take_hole(each, name) for each in args if _is_plain(each))):
                self.report(hole)
        result = function(*args, **kwargs)
        if _is_plain(result) and name in _EMPTY:
            poison.fill(result)
        if _is_plain(result) and on_the_gpu:
            setattr(result.untyped_storage(), _ON_THE_GPU, True)
        return result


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
    device = _GPU

    def __init__(self, *_: object, **__: object) -> None: ...
    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *_: object) -> None: ...
    def record_event(self, *_: object) -> "_Stream":
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: object) -> float:
        return math.nan

    record = wait = wait_stream = wait_event = synchronize = __exit__


def _giving(value: object) -> Callable[..., object]:
    return lambda *_, **__: value


def _cuda_functions(gpu: Gpu) -> dict[str, object]:
    """What stands in for each name of `torch.cuda`."""
    name = f"AMD {gpu.name} (emulated)"
    capability = int(gpu.name[3:-2]), int(gpu.name[-2])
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
        **dict.fromkeys(("device", "stream"), nullcontext()),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("init", "synchronize", "set_device", "set_stream", "empty_cache", "reset_peak_memory_stats")),
    }
    return {name: _giving(answer) for name, answer in answers.items()} | {
        "Stream": _Stream,
        "Event": _Stream,
        "manual_seed": torch.default_generator.manual_seed,
        "manual_seed_all": torch.default_generator.manual_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    }


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: object = "cpu") -> torch.Generator:
        return torch._C.Generator(_to_cpu(device))


def _with_cpu_first(usual: Callable[..., None], keyword: str) -> Callable[..., None]:
    """An `__init__` whose first argument is a device."""

    def start(self: object, *args: object, **kwargs: object) -> None:
        device, *rest = args or [kwargs.pop(keyword)]
        usual(self, _to_cpu(device), *rest, **kwargs)

    return start


@contextmanager
def on_the_cpu(gpu: Gpu, report: Callable[[Finding], None]) -> Iterator[None]:
    """`report` is told of unwritten elements that torch uses."""
    mode = partial(_GpuAsCpu, report)
    usual_backward = torch.autograd._engine_run_backward

    def run_backward(*args: object, **kwargs: object) -> object:
        with mode():  # A mode is off while it handles a call, and `backward` is one.
            return usual_backward(*args, **kwargs)

    default_device = torch.utils._device.DeviceContext
    stand_ins: dict[object, dict[str, object]] = {
        torch.cuda: _cuda_functions(gpu),
        torch.Tensor: {"is_cuda": _seeming("is_cuda", True), "device": _seeming("device", _GPU)},
        torch.version: {"hip": _ROCM},
        torch: {"Generator": _AnyGenerator("Generator", (), {})},
        torch.autograd: {"_engine_run_backward": run_backward},
        torch.autocast: {"__init__": _with_cpu_first(torch.autocast.__init__, "device_type")},
        default_device: {"__init__": _with_cpu_first(default_device.__init__, "device")},
    }
    with ExitStack() as stack:
        for owner, values in stand_ins.items():
            for name, value in values.items():
                stack.enter_context(patch.object(owner, name, value))
        with mode():
            yield
