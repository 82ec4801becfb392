"""The `torch` backend: the user's installed aiter, flash_attn or PyTorch kernels, on ROCm or CUDA."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Tensor
from fmha_ref.backends.gpu_spec import spec_for_device
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.backends.repeats import Repeats
from fmha_ref.backends.torch_libraries import Library, open_library
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import with_call
from fmha_ref.families.spec import Spec
from fmha_ref.mx.layouts import AITER_K_OVER_READ
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError, NotModelled, Unavailable, missing_extra
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, logical_shapes
from fmha_ref.tiles import host


class Gpu(NamedTuple):
    device: Any  # torch's
    name: str
    arch: str
    compute_units: int


def run(case: Case, settings: Settings) -> Run:
    _refuse_what_a_library_decides(case, settings)
    repeats, torch = Repeats(settings.repeat, case.problem.deterministic), _import_torch()
    gpu, asked = current_gpu(torch), Spec.parse(case.kernel) if case.kernel else None
    options = spec_for_device(asked or Spec("", gpu.arch), gpu.name, gpu.arch, gpu.compute_units).options
    family = asked.family if asked else None
    library = open_library(torch, settings.library, family)
    defaults = library.defaults(gpu.arch, family)
    stated = with_call(replace(defaults, options=options), case.call)
    case = replace(case, kernel=str(defaults.with_options(**stated.options)))
    kernel = kernel_of(case)
    for direction, pass_kernel in kernel.passes.items():
        tensors = {**case.inputs, **repeats.outputs}
        memory = host.lay_out(pass_kernel.pipeline, case.problem, case.placement, tensors)
        host.upload(memory, tensors)
        inputs = {n: _to_device(torch, x, gpu) for n, x in memory.tensors.items() if x.layout.role is Role.INPUT}
        # flash_attn_func pads head dims, as `memory` has them; whatever else it changes, the call below it does.
        padded = replace(case.problem, hdim_q=memory.problem.hdim_q, hdim_v=memory.problem.hdim_v)
        once = partial(_call, torch, library, kernel, direction, case.problem, padded, inputs)
        repeats.add(once(), once)
    return Run(
        case=case,
        backend="torch",
        outputs=repeats.outputs,
        kernel=kernel,
        produced_by="hardware",
        unstable=repeats.unstable,
        notes=(*_notes(library, gpu, kernel, case), *library.notes, *kernel.notes, *repeats.notes),
    )


def current_gpu(torch: Any) -> Gpu:
    if not torch.cuda.is_available():
        raise Unavailable(f"the torch backend needs a GPU, and torch {torch.__version__} finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    found = torch.cuda.get_device_properties(device)
    arch = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"
    return Gpu(device, found.name, arch, found.multi_processor_count)


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise missing_extra("torch", "The torch backend") from error
    return torch


def _refuse_what_a_library_decides(case: Case, settings: Settings) -> None:
    problem, placement = case.problem, case.placement
    placed = any(p.base is not None or p.size is not None or p.after for p in placement.tensors.values())
    if placed or placement.fill or placement.tight:
        raise NotModelled("PyTorch places tensors itself: base, size, after, fill and tight need the hip backend")
    if settings.sources != Sources():
        raise BadInput("the torch backend runs what is installed; --aiter-root, --ck-root and --code-object need hip")
    if problem.mask == "top_left":
        raise NotModelled("these libraries align every mask bottom_right; the hip backend runs top_left")


def _to_device(torch: Any, tensor: Tensor, gpu: Gpu) -> Any:
    """With the strides that the model has. Swizzled scales are only a buffer."""
    data = np.concatenate([tensor.allocation.data, np.zeros(AITER_K_OVER_READ, np.uint8)])
    flat = torch.from_numpy(data).to(gpu.device).view(getattr(torch, tensor.dtype.name))
    return flat if tensor.layout.swizzle else flat.as_strided(tensor.layout.shape, tensor.layout.strides)


def _call(
    torch: Any, library: Library, kernel: Kernel, direction: Direction, asked: Problem, padded: Problem, inputs: Any
) -> Tensors:
    pass_kernel, shapes, kept = kernel.passes[direction], logical_shapes(padded), logical_shapes(asked)
    dtypes = {layout.name: layout.dtype for layout in pass_kernel.pipeline.layouts}

    def to_host(name: str, x: Any) -> np.ndarray:
        data = torch.empty(x.numel(), dtype=x.dtype).copy_(x.reshape(-1)).view(torch.uint8).numpy()
        return data.view(dtypes[name]).reshape(shapes[name])[..., : kept[name][-1]]

    try:
        outputs = library.call(kernel.spec, pass_kernel.options, direction, padded, inputs)
        return {name: to_host(name, x) for name, x in outputs.items()}
    except FmhaError:
        raise
    except (RuntimeError, TypeError, ValueError, AssertionError, AttributeError) as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        # Not Unavailable, which would end a sweep: the library may well take the next case.
        raise FmhaError(f"{library.title} failed in the {direction}: {reason}") from error


def _notes(library: Library, gpu: Gpu, kernel: Kernel, case: Case) -> Iterator[str]:
    problem = case.problem
    yield f"Ran {library.title} on {gpu.name} ({gpu.compute_units} compute units)."
    if strided := [name for name, place in case.placement.tensors.items() if place.strides and name not in case.inputs]:
        yield f"The library lays out its own outputs, so the strides of {', '.join(strided)} hold for the model only."
    if kernel.spec.family in ("ck_tile", "aiter_v3") and problem.host_seqlen_q == 1:
        yield "With one query row the library drops a causal mask and turns a GQA group into rows; the model does not."
