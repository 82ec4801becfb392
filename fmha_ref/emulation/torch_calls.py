"""Every call of torch within a block: a GPU device becomes the CPU, and poison follows the values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fmha_ref.atomics.report import Finding
from fmha_ref.emulation import poison

Torch = Any  # whatever a call of torch takes or gives
GPU = torch.device("cuda", 0)
_ON_THE_GPU = "_fmha_ref_on_the_gpu"  # marks a storage that `.cuda()` need not copy
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# With these a result is checked or summed up, so all of it matters. Any other may be given a padded buffer.
_USE_EVERY_ELEMENT = {
    *("allclose", "isclose", "equal", "eq", "ne", "isnan", "isfinite", "sub", "rsub"),
    *("sum", "mean", "max", "min", "amax", "amin", "norm", "item", "tolist", "numpy", "array"),
}


def _is_gpu(device: object) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _is_device(x: object) -> bool:
    return isinstance(x, int | str | torch.device) and not isinstance(x, bool)


def to_cpu(device: object) -> object:
    """The CPU for a GPU. Anything else stays."""
    return "cpu" if _is_device(device) and _is_gpu(device) else device


def _tensors_in(nested: object) -> list[torch.Tensor]:
    tensors = (each for each in tree_leaves(nested) if type(each) in (torch.Tensor, torch.nn.Parameter))
    return [each for each in tensors if each.is_cpu and torch._C._has_storage(each)]


def _is_marked(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _ON_THE_GPU)


class GpuAsCpu(TorchFunctionMode):
    """`report` is told of unwritten elements that a call uses."""

    def __init__(self, report: Callable[[Finding], None]) -> None:
        super().__init__()
        self.report = report

    def __torch_function__(self, function: Torch, types: Torch, args: Torch = (), kwargs: Torch = None) -> Torch:
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        is_attribute = name in ("__get__", "__set__") and function.__self__ is not torch.Tensor.grad
        if function is torch.device or is_attribute:
            return function(*args, **kwargs)
        if name in ("pin_memory", "record_stream", "get_device"):
            return {"pin_memory": args[0], "get_device": 0}.get(name)
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            kwargs.pop("device", None)
            function, args = torch.Tensor.to, (args[0], GPU if name == "cuda" else "cpu")
        sources = _tensors_in((args, kwargs))
        devices = [each for each in (kwargs.get("device"),) if each is not None]
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            devices += filter(_is_device, args)
            args = list(map(to_cpu, args))
        on_the_gpu = _is_gpu(devices[0]) if devices else any(map(_is_marked, sources))
        if function is torch.Tensor.to and sources and on_the_gpu != _is_marked(sources[0]):
            kwargs["copy"] = True
        if "device" in kwargs:
            kwargs["device"] = to_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        if name.strip("_") in _USE_EVERY_ELEMENT:
            for hole in filter(None, map(poison.hole_in, sources)):
                self.report(hole)
        result = self._call(function, args, kwargs)
        _label(name, sources, _tensors_in(result), on_the_gpu)
        return result

    def _call(self, function: Torch, args: Torch, kwargs: Torch) -> Torch:
        """A mode is off while it handles a call. A user's `custom_op` needs it on again, and its body for the GPU."""
        name = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", None)
        bodies = OPDEFS[name]._backend_fns if name in OPDEFS else {}
        body = bodies.get("cuda") or bodies.get(None)
        if not name or not body:
            return function(*args, **kwargs)
        with torch.library._scoped_library(name.partition("::")[0], "IMPL") as library:
            library.impl(name, partial(self._within, body), "CPU", allow_override=True)
            return function(*args, **kwargs)

    def _within(self, body: Torch, *args: Torch, **kwargs: Torch) -> Torch:
        with GpuAsCpu(self.report):
            return body(*args, **kwargs)


def _label(name: str, sources: list[torch.Tensor], results: list[torch.Tensor], on_the_gpu: bool) -> None:
    """Note on each new storage where it is meant to be, and what of it is unwritten."""
    old = {each.untyped_storage().data_ptr() for each in sources}
    takes_values = not name.endswith("_like") and not name.startswith("new_")
    for result in results:
        if result.untyped_storage().data_ptr() in old and result.numel():
            continue
        if on_the_gpu:
            setattr(result.untyped_storage(), _ON_THE_GPU, True)
        if name in _EMPTY:
            poison.fill(result)
        elif takes_values and name != "__get__":
            for source in sources:
                poison.carry(source, result)
