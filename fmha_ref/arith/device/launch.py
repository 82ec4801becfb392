"""Traces a kernel, has Triton compile it, and launches it on torch's current GPU. No launch waits for the GPU."""

import hashlib
import linecache
import math
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import make_backend

from fmha_ref.arith.device.source import DeviceVec, Pointer, Source, Strided, triton_type
from fmha_ref.arith.formats import BF16, FP16
from fmha_ref.arith.vector import Vec

_LARGEST_KEPT = 1 << 16  # bytes of a constant that stays on the GPU
LARGEST_PINNED = 1 << 26  # bytes. A larger copy goes the slow way, since torch never frees pinned memory.
_HALVES = {torch.bfloat16: BF16.dtype, torch.float16: FP16.dtype}
_OPTIONS = {
    "enable_fp_fusion": False,  # a * b + c rounds twice
    "enable_reflect_ftz": False,  # on NVIDIA, floor and fma keep subnormals
    "sanitize_overflow": False,  # integers wrap
    "num_stages": 1,
}


class Place(NamedTuple):
    """Where a lane is in its launch, as int64."""

    program: Vec
    lane: Vec

    def among(self, count: Vec) -> Vec:
        """The lane's number in the launch. From here on, only the first `count` lanes reach memory."""
        source = self.lane.builder
        number = self.program * source.lanes + self.lane
        source.active = number < count
        return number


@dataclass(frozen=True)
class Grid:
    """So many programs, each with `lanes` lanes on `threads` threads."""

    programs: int
    lanes: int
    threads: int
    registers: int | None = None  # of a thread, at most, where the compiler takes such a limit

    @classmethod
    def of(cls, count: int, lanes_per_thread: int = 1) -> "Grid":
        """At least `count` lanes. A thread with several has all their loads under way at once."""
        threads = 128
        lanes = threads * lanes_per_thread
        return cls(-(-count // lanes), lanes, threads)


@dataclass
class Kernel:
    """A traced kernel."""

    function: triton.JITFunction
    used: list[int]  # which of the flattened arguments it takes
    tables: list[np.ndarray]
    tables_on: dict[Hashable, list[torch.Tensor]] = field(default_factory=dict)  # by `current_gpu`


_KERNELS: dict[Hashable, Kernel] = {}


def launch(body: Callable[..., None], grid: Grid, *arguments: object) -> None:
    """Run `body(place, *arguments)` in every lane.

    It sees a tensor as a `Strided`, an int as an int64 scalar, an np.int32 or np.float32 as a scalar of that type, and
    a tuple as a tuple of such. Anything else reaches it as it is, and each such value has a compilation of its own.
    """
    if not grid.programs:
        return
    flat: list[object] = []
    key = body, grid.lanes, _flatten(arguments, flat)
    if key not in _KERNELS:
        _KERNELS[key] = trace(body, grid.lanes, arguments)
    kernel = _KERNELS[key]
    gpu = current_gpu()
    if gpu not in kernel.tables_on:
        kernel.tables_on[gpu] = [upload(table) for table in kernel.tables]
    options = options_for(_target(gpu), grid.threads, grid.registers)
    kernel.function[(grid.programs,)](*(flat[n] for n in kernel.used), *kernel.tables_on[gpu], **options)


def current_gpu() -> Hashable:
    """Stands for the GPU that launches go to. Under `emulate`, each architecture is another."""
    number = torch.cuda.current_device()
    return number, hash(number)


@cache
def _target(gpu: Hashable) -> object:
    return triton.runtime.driver.active.get_current_target()


@cache
def options_for(target: "triton.backends.compiler.GPUTarget", threads: int, registers: int | None) -> dict[str, object]:
    """The options of a compilation, without those that this vendor's compiler does not know."""
    known = vars(make_backend(target).parse_options({"enable_fp_fusion": False}))
    options = {name: value for name, value in (_OPTIONS | {"maxnreg": registers}).items() if name in known}
    return options | {"num_warps": threads // target.warp_size}


def _flatten(argument: object, flat: list[object]) -> Hashable:
    """Append what is passed at run time, and return what decides the code."""
    if isinstance(argument, torch.Tensor):
        flat += argument, *argument.shape, *argument.stride()
        return argument.dtype, argument.ndim
    if isinstance(argument, tuple):
        return tuple([_flatten(member, flat) for member in argument])
    if type(argument) in (int, np.int32, np.float32):
        flat.append(argument.item() if isinstance(argument, np.generic) else argument)
        return type(argument).__name__
    return argument


def trace(body: Callable[..., None], lanes: int, arguments: tuple[object, ...]) -> Kernel:
    """The kernel that `launch` runs for arguments of these kinds."""
    source = Source(lanes)
    annotations: dict[str, str] = {}
    names = (f"a{n}" for n in count())
    place = Place(source.value("tl.program_id(0).to(tl.int64)", np.int64), source.lane.to(np.int64))
    body(place, *(_traced(argument, source, names, annotations) for argument in arguments))
    statements = "".join(f"    {line}\n" for line in source.lines)
    used = sorted({int(number) for number in re.findall(r"\ba(\d+)\b", statements)})
    parameters = [f"a{n}" for n in used] + [f"table{n}" for n in range(len(source.tables))]
    declared = ", ".join(name + annotations.get(name, "") for name in parameters)
    name = body.__name__.strip("_")
    function = _defined(name, f"def {name}({declared}):\n{statements}")
    # Otherwise Triton compiles again whenever a length is 1 or a multiple of 16.
    jitted = triton.jit(function, do_not_specialize=parameters, do_not_specialize_on_alignment=parameters)
    return Kernel(jitted, used, source.tables)


def _traced(argument: object, source: Source, names: Iterator[str], annotations: dict[str, str]) -> object:
    """What the body sees of an argument. It takes a name for each value that `_flatten` appends."""

    def scalar(dtype: type) -> Vec:
        name = next(names)
        annotations[name] = f": {triton_type(dtype)}"
        return DeviceVec(source, name, dtype)

    if isinstance(argument, torch.Tensor):
        base = Pointer(source, next(names), np.dtype(str(argument.dtype).removeprefix("torch.")))
        shape = [scalar(np.int64) for _ in argument.shape]
        return Strided(base, shape, [scalar(np.int64) for _ in argument.shape])
    if isinstance(argument, tuple):
        members = [_traced(member, source, names, annotations) for member in argument]
        return getattr(argument, "_make", tuple)(members)
    if type(argument) in (int, np.int32, np.float32):
        return scalar(np.int64 if type(argument) is int else type(argument))
    return argument


def _defined(name: str, text: str) -> Callable[..., None]:
    """Triton reads a function's source through `inspect`, which finds it in `linecache`. So no file is needed."""
    file = f"fmha_ref_{name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope: dict = {"__name__": __name__, "tl": tl}
    exec(compile(text, file, "exec"), scope)
    return scope[name]


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """An uninitialised tensor on the GPU."""
    return torch.empty(shape, dtype=dtype, device="cuda")


def upload(x: np.ndarray) -> torch.Tensor:
    """A copy of an array on the GPU. Elements of one byte become uint8, and those of two int16."""
    if x.nbytes > LARGEST_PINNED:
        return torch.from_numpy(np.require(x.view(_held_as(x.dtype)), requirements=("C", "W"))).to("cuda")
    return upload_filled(x.shape, x.dtype, lambda staged: np.copyto(staged, x))


def upload_filled(shape: tuple[int, ...], dtype: np.dtype, fill: Callable[[np.ndarray], None]) -> torch.Tensor:
    """As `upload`, of an array that `fill` writes."""
    is_pinned = math.prod(shape) * dtype.itemsize <= LARGEST_PINNED
    staged = torch.empty(shape, dtype=getattr(torch, _held_as(dtype).name), device="cpu", pin_memory=is_pinned)
    fill(staged.numpy().view(dtype))
    return staged.to("cuda", non_blocking=True)


def _held_as(dtype: np.dtype) -> np.dtype:
    return np.dtype({1: np.uint8, 2: np.int16}.get(dtype.itemsize, dtype))


def constant(x: np.ndarray) -> torch.Tensor:
    """As `upload`, for an array that no kernel changes. A small one that comes again is not copied again."""
    if x.nbytes > _LARGEST_KEPT:
        return upload(x)
    return _kept(current_gpu(), x.tobytes(), x.dtype, x.shape)


@lru_cache(maxsize=1024)
def _kept(gpu: Hashable, content: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return upload(np.frombuffer(content, dtype).reshape(shape))


def download(x: torch.Tensor) -> np.ndarray:
    """A C-contiguous copy of a tensor on the host. This waits for the GPU."""
    if x.dtype in _HALVES:
        return download(x.view(torch.int16)).view(_HALVES[x.dtype])
    copy = x.contiguous().to("cpu", non_blocking=x.nbytes <= LARGEST_PINNED)  # which gives pinned memory
    torch.cuda.current_stream().synchronize()
    return copy.numpy()
