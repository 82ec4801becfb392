"""The `torch` backend: calls a GPU library that the user has installed, on ROCm or CUDA."""

import contextlib
import pkgutil
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Tensor
from fmha_ref.backends.hardware import Repeats, spec_for_device, with_pci_id
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import FAMILIES, TORCH_LIBRARIES, family_named, with_call
from fmha_ref.families.spec import Spec
from fmha_ref.families.torch_library import Library, LibraryCall, NotInstalled
from fmha_ref.gpu.device import pci
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError, NotModelled, Unavailable, missing_extra
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, logical_shapes
from fmha_ref.tiles import host

if TYPE_CHECKING:
    import torch

_SPARE_BYTES = 1024  # behind each input, since some kernels prefetch this far past the end of a tensor


class TorchDevice(NamedTuple):
    """The GPU that PyTorch is using."""

    device: "torch.device"
    name: str
    arch: str
    compute_units: int
    pci_id: int | None = None

    def tensor(self, values: np.ndarray) -> "torch.Tensor":
        """A copy of an array on this GPU."""
        import torch

        return torch.tensor(values, device=self.device)


def run(case: Case, settings: Settings) -> Run:
    """Run the case with a library. The GPU and the installed build complete the case's spec."""
    _refuse_what_a_library_decides(case, settings)
    repeats = Repeats(settings.repeat)
    gpu = current_gpu()
    asked = Spec.parse(case.kernel) if case.kernel else Spec("", gpu.arch)
    asked = spec_for_device(asked, gpu.name, gpu.arch, gpu.compute_units)
    library = _open_library(settings.library, asked)
    defaults = library.default_spec(gpu.arch, asked.family or None)
    stated = with_call(replace(defaults, options=asked.options), case.call)
    case = replace(case, kernel=str(with_pci_id(defaults.with_options(**stated.options), gpu.pci_id)))
    kernel = kernel_of(case)

    for direction, pass_kernel in kernel.passes.items():
        tensors = {**case.inputs, **repeats.outputs}
        memory = host.lay_out(pass_kernel.pipeline, case.problem, case.placement, tensors)
        host.upload(memory, tensors)
        inputs = {name: _to_device(x, gpu) for name, x in memory.tensors.items() if x.layout.role is Role.INPUT}
        # Where the model's host drops the sink, the library is given it all the same and must drop it itself.
        if "sink" in tensors and "sink" not in inputs:
            inputs["sink"] = gpu.tensor(tensors["sink"])
        # A library's outermost function pads head dims, as `memory` has. We call the one below it, which does the rest.
        padded = replace(case.problem, hdim_q=memory.problem.hdim_q, hdim_v=memory.problem.hdim_v)
        dtypes = {name: x.dtype for name, x in memory.tensors.items() if x.layout.role is not Role.INPUT}
        call = LibraryCall(kernel.spec, pass_kernel.options, direction, padded, inputs, frozenset(dtypes))
        run_once = partial(_outputs, library, call, dtypes, case.problem)
        repeats.add(run_once(), run_once)

    notes = [f"Ran {library.title} on {gpu.name} ({gpu.compute_units} compute units)."]
    strided = ", ".join(n for n, place in case.placement.tensors.items() if place.strides and n not in case.inputs)
    if strided:
        notes.append(f"The library lays out its own outputs, so the strides of {strided} hold for the model only.")
    return repeats.result(case, "torch", kernel, [*notes, *library.notes(kernel.spec, case.problem), *kernel.notes])


def current_gpu() -> TorchDevice:
    """Raises Unavailable if there is no PyTorch, or it finds no GPU."""
    try:
        import torch
    except ImportError as error:
        raise missing_extra("torch", "The torch backend") from error
    if not torch.cuda.is_available():
        raise Unavailable(f"the torch backend needs a GPU, and torch {torch.__version__} finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    found = torch.cuda.get_device_properties(device)
    arch = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"
    has_address = torch.version.hip and hasattr(found, "pci_bus_id")  # older PyTorch does not give it
    pci_id = pci.device_id(found.pci_domain_id, found.pci_bus_id, found.pci_device_id) if has_address else None
    return TorchDevice(device, found.name, arch, found.multi_processor_count, pci_id)


def _open_library(name: str | None, asked: Spec) -> Library:
    """By default, the one that the spec needs. Failing that, on ROCm the first that is installed; else PyTorch."""
    import torch

    if name is None and asked.family in FAMILIES:
        name = asked.options.get("host") or family_named(asked.family).torch_library
    if name is None:
        *packages, name = TORCH_LIBRARIES
        for package in packages if torch.version.hip else ():
            with contextlib.suppress(NotInstalled):
                return pkgutil.resolve_name(TORCH_LIBRARIES[package])()
    if name not in TORCH_LIBRARIES:
        raise BadInput(f"there is no library {name!r}; use one of {', '.join(TORCH_LIBRARIES)}")
    return pkgutil.resolve_name(TORCH_LIBRARIES[name])()


def _refuse_what_a_library_decides(case: Case, settings: Settings) -> None:
    placement = case.placement
    placed = any(p.base is not None or p.size is not None or p.after for p in placement.tensors.values())
    if placed or placement.fill or placement.tight:
        raise NotModelled("PyTorch places tensors itself: base, size, after, fill and tight need the hip backend")
    if settings.sources != Sources():
        raise BadInput("the torch backend runs what is installed; a checkout or --code-object needs the hip backend")
    if case.problem.paging:
        raise NotModelled("the torch backend does not call a library with paged KV; the hip backend runs those kernels")
    if case.problem.mask == "top_left":
        raise NotModelled("these libraries align every mask bottom_right; the hip backend runs top_left")


def _to_device(tensor: Tensor, gpu: TorchDevice) -> "torch.Tensor":
    """A copy with the strides that the model has. Swizzled scales have no strides, and stay a flat buffer."""
    import torch

    data = np.concatenate([tensor.allocation.data, np.zeros(_SPARE_BYTES, np.uint8)])
    flat = gpu.tensor(data).view(getattr(torch, tensor.dtype.name))
    return flat if tensor.layout.swizzle else flat.as_strided(tensor.layout.shape, tensor.layout.strides)


def _outputs(library: Library, call: LibraryCall, dtypes: dict[str, np.dtype], asked: Problem) -> Tensors:
    """Run the call once. Its outputs come back as arrays, without the padding of the head dims."""
    import torch

    shapes = logical_shapes(call.problem)
    asked_shapes = logical_shapes(asked)
    outputs = {}
    try:
        returned = library.run(call)
        for name, x in returned.items():
            if name not in call.outputs:  # such as an LSE that the kernel does not store
                continue
            data = torch.empty(x.numel(), dtype=x.dtype).copy_(x.reshape(-1)).view(torch.uint8).numpy()
            outputs[name] = data.view(dtypes[name]).reshape(shapes[name])[..., : asked_shapes[name][-1]]
    except FmhaError:
        raise
    except (RuntimeError, TypeError, ValueError, AssertionError, AttributeError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        # Not Unavailable, which would end a sweep: the library may well take the next case.
        raise FmhaError(f"{library.title} failed in the {call.direction}: {reason}") from error
    return outputs
