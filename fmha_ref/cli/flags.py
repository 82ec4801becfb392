"""Flags that several commands share.

Each dataclass here is a group of flags, and its docstring is the title of their panel in the help. A command that is
decorated with `grouped` takes such a group as one parameter. A class that inherits from several groups joins them.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option
from typer.models import ArgumentInfo, ParameterInfo

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.masks import MASK_HELP
from fmha_ref.problem.options import SHAPE_HELP, OptionValue
from fmha_ref.problem.problem import OPTIONS

JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
BackendFlag = Annotated[str, Option(help="What runs the kernel: model, float64, emulator, hip or torch.")]
ProfileFlag = Annotated[Path | None, Option(help="Use your GPU's measured arithmetic, from fmha-ref calibrate.")]
OverwriteFlag = Annotated[bool, Option("--overwrite", help="Replace an output file that exists.")]
QuantiseFlag = Annotated[
    str | None, Option("--quantise", "--quantize", help="First quantise 16-bit inputs to fp8, mxfp8 or mxfp4.")
]
DeviceFlag = Annotated[
    str, Option(help="What computes the model: cpu, or cuda for any vendor's GPU. It changes no bit.")
]
ThreadsFlag = Annotated[int | None, Option(help="CPU threads. They change no bit. By default every core.")]


@dataclass(frozen=True)
class _KernelFlags:
    """Kernel (these override what a file says)."""

    kernel: Annotated[
        str | None,
        Option(
            metavar="SPEC",
            help="The kernel, as FAMILY:ARCH and any OPTION=VALUE. "
            "For example ck_tile:gfx942,version=2025 or aiter:gfx950 or flash_attn_2:sm90.",
        ),
    ] = None
    profile: ProfileFlag = None
    pass_: Annotated[str | None, Option("--pass", help="forward, backward or both.")] = None
    dtype: Annotated[str | None, Option(help=SHAPE_HELP["dtype"] + " A raw fp8 dump is e4m3fn or e4m3fnuz.")] = None


@dataclass(frozen=True)
class _OptionFlags:
    """Options of the problem (these override what a file says)."""

    causal: Annotated[bool, Option("--causal", help=MASK_HELP["causal"])] = False
    mask: Annotated[str | None, Option(help=MASK_HELP["mask"])] = None
    window: Annotated[str | None, Option(metavar="LEFT,RIGHT", help=MASK_HELP["window"])] = None
    # This stands for one flag for each option that Problem declares. It holds those given, by Problem's field names.
    problem_options: Mapping[str, OptionValue] = field(default_factory=dict)


@dataclass(frozen=True)
class _DumpFlags:
    """Reading a dump."""

    layout: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]AXES",
            help="All tensors' axes, or one's: bshd, bhsd, or kv=HND for a pool. By default inferred.",
        ),
    ] = None
    shape: Annotated[list[str] | None, Option(metavar="NAME=1x2x3x4", help="The shape of a raw tensor.")] = None
    map_: Annotated[list[str] | None, Option("--map", metavar="q=NAME", help="The dump's name for a tensor.")] = None
    ignore: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Leave out entries of the dump, as in ref_out,'*_ck'; or gaps, the rows between sequences.",
        ),
    ] = None


@dataclass(frozen=True)
class _PlacementFlags:
    """Where tensors lie in memory."""

    memory: Annotated[
        str | None,
        Option(metavar="JSON", help="""A tensor's strides, base, size or neighbour: '{"dq_acc": {"size": 40000}}'."""),
    ] = None
    tight: Annotated[bool, Option("--tight", help="Place allocations back to back.")] = False
    poison: Annotated[
        bool, Option("--poison", help="Fill outputs, unused memory and a seeded pool's unused slots with NaN.")
    ] = False


@dataclass(frozen=True)
class _SelectionFlags:
    """Computing a part of a large problem."""

    only_batches: Annotated[str | None, Option(metavar="LIST", help="Only these batch entries, as in 0,6-7.")] = None
    only_heads: Annotated[str | None, Option(metavar="LIST", help="Only these query heads.")] = None
    only_rows: Annotated[str | None, Option(metavar="LIST", help="Only these rows of each output.")] = None


@dataclass(frozen=True)
class InputFlags(_SelectionFlags, _PlacementFlags, _DumpFlags, _OptionFlags, _KernelFlags):
    """The flags that go with any input, a dump included. The help shows the last base first."""


@dataclass(frozen=True)
class ShapeFlags:
    """Seeded inputs, in place of INPUT."""

    batch: Annotated[int | None, Option(help=SHAPE_HELP["batch"])] = None
    heads: Annotated[int | None, Option(help=SHAPE_HELP["heads"])] = None
    kv_heads: Annotated[int | None, Option(help=SHAPE_HELP["kv_heads"])] = None
    seqlen_q: Annotated[str | None, Option(help=SHAPE_HELP["seqlen_q"])] = None
    seqlen_k: Annotated[str | None, Option(help=SHAPE_HELP["seqlen_k"])] = None
    starts_q: Annotated[str | None, Option(help=SHAPE_HELP["starts_q"])] = None
    starts_k: Annotated[str | None, Option(help=SHAPE_HELP["starts_k"])] = None
    hdim: Annotated[int | None, Option(help=SHAPE_HELP["hdim"])] = None
    hdim_v: Annotated[int | None, Option(help=SHAPE_HELP["hdim_v"])] = None
    bias: Annotated[bool | None, Option("--bias", help=SHAPE_HELP["bias"])] = None
    alibi: Annotated[bool | None, Option("--alibi", help=SHAPE_HELP["alibi"])] = None
    sink_logits: Annotated[bool | None, Option("--sink-logits", help=SHAPE_HELP["sink_logits"])] = None
    page_size: Annotated[int | None, Option(help=SHAPE_HELP["page_size"])] = None
    pages: Annotated[int | None, Option(help=SHAPE_HELP["pages"])] = None
    block_table: Annotated[str | None, Option(metavar="JSON", help=SHAPE_HELP["block_table"])] = None
    mla: Annotated[bool | None, Option("--mla", help=SHAPE_HELP["mla"])] = None
    seed: Annotated[int | None, Option(help="The seed of the values. By default 0.")] = None
    values: Annotated[
        str | None, Option(help="The distribution: normal (the default), uniform, integers, peaked or extreme.")
    ] = None


@dataclass(frozen=True)
class ProblemFlags(ShapeFlags, InputFlags):
    """The flags of every command that takes one problem."""

    words: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT",
            help="A case file, a dump's files or folder, or a test program's command line in quotes. "
            "Without it, inputs are generated from a seed.",
        ),
    ] = None


@dataclass(frozen=True)
class CpuFlags:
    """CPU time."""

    threads: ThreadsFlag = None
    yes: Annotated[bool, Option("--yes", help="Do all the work: take no sample, and start even above an hour.")] = False


@dataclass(frozen=True)
class SourceFlags:
    """Where real kernels come from."""

    aiter_root: Annotated[Path | None, Option(help="Your AITER checkout, in place of the pinned wheel.")] = None
    ck_root: Annotated[Path | None, Option(help="Your Composable Kernel checkout.")] = None
    code_object: Annotated[
        list[str] | None,
        Option(metavar="[STAGE=]FILE[@SYMBOL]", help="Your own code object, for the main kernel or for STAGE."),
    ] = None

    def check_sources(self, backend: str) -> None:
        """Refuse these flags with a backend that would ignore them."""
        given = list(given_flags(self, SourceFlags))
        if given and backend in ("model", "float64", "torch"):
            raise BadInput(f"{flag_name(given[0])} is for --backend emulator or hip, not for {backend}")


@dataclass(frozen=True)
class RunFlags(SourceFlags, CpuFlags, ProblemFlags):
    """The flags of every command that runs one problem."""

    @property
    def files_read(self) -> list[str | Path | None]:
        """The files that the command reads, which none of its outputs may replace."""
        return [*(self.words or ()), self.profile, *(self.code_object or ())]


@dataclass(frozen=True)
class GridFlags(SourceFlags):
    """The problems, and what runs them."""

    grid: Annotated[str, Argument(metavar="GRID", help="A TOML grid of problems, or a shipped suite's name.")] = field(
        kw_only=True
    )
    kernel: Annotated[str | None, Option(metavar="SPEC", help="Use this kernel in place of the grid's.")] = None
    profile: ProfileFlag = None
    backend: BackendFlag = "model"

    @property
    def files_read(self) -> list[str | Path | None]:
        """The files that the command reads, which none of its outputs may replace."""
        return [self.grid, self.profile, *(self.code_object or ())]


@dataclass(frozen=True)
class EmulatorFlags:
    """With --backend emulator."""

    waves: Annotated[str | None, Option(help="How waves take turns: lockstep (the default) or to_barrier.")] = None
    workgroup: Annotated[
        str | None, Option(metavar="TILE,HEAD,BATCH", help="Run only this workgroup of the main kernel.")
    ] = None
    max_instructions: Annotated[int | None, Option(help="Stop a workgroup after this many instructions.")] = None


@dataclass(frozen=True)
class GpuFlags:
    """With --backend hip or torch."""

    repeat: Annotated[int, Option(help="Run this many times, and show which outputs vary.")] = 1
    library: Annotated[str | None, Option(help="What the torch backend calls: aiter, flash_attn or pytorch.")] = None


@dataclass(frozen=True)
class PoolFlags:
    """Where it runs."""

    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None
    jobs: Annotated[int | None, Option(min=1, max=1024, help="Local processes. By default one a core.")] = None
    threads: Annotated[int | None, Option(min=1, max=1024, help="Threads a case. By default 1 in a worker.")] = None

    def __post_init__(self) -> None:
        if self.jobs and self.scheduler:
            raise BadInput("--jobs counts local processes, so it cannot be used with --scheduler")


def flag_name(parameter: str) -> str:
    """`--kv-heads` for `kv_heads`."""
    return "--" + parameter.replace("_", "-")


def given_flags(flags: object, group: type) -> dict[str, Any]:
    """The flags of one group that the user gave, by their parameters' names."""
    values = {name: getattr(flags, name) for name in inspect.get_annotations(group)}
    return {name: value for name, value in values.items() if value not in (None, [], ())}


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as flags, and hand the command the dataclass."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)}
    flags = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in groups]
    for group in groups.values():
        flags += _flags_of(group)
    for flag in flags:
        kind, info = get_args(flag.annotation)
        if kind in (bool, bool | None):
            info.metavar = ""  # Typer would show `<bool>`, as if the switch took a value.

    @functools.wraps(command)
    def wrapper(**given: object) -> None:
        options = {option.field: given.pop(option.short_name, None) for option in OPTIONS}
        for name, group in groups.items():
            if issubclass(group, InputFlags):
                given["problem_options"] = {key: value for key, value in options.items() if value is not None}
            given[name] = group(**{each.name: given.pop(each.name) for each in dataclasses.fields(group)})
        command(**given)

    vars(wrapper)["__signature__"] = inspect.Signature(flags)
    wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return wrapper


def _flags_of(group: type) -> Iterator[inspect.Parameter]:
    """A group's flags, each in the panel of the class that declares it."""
    for part in reversed(group.__mro__[:-1]):
        panel = str(part.__doc__).rstrip(".")
        for name, annotation in inspect.get_annotations(part).items():
            if name == "problem_options":
                for option in OPTIONS:
                    yield _flag(option.short_name, option.limits.type | None, Option(help=option.help), panel, None)
            else:
                kind, info = get_args(annotation)
                yield _flag(name, kind, info, panel, getattr(part, name, inspect.Parameter.empty))


def _flag(name: str, kind: object, info: ParameterInfo, panel: str, default: object) -> inspect.Parameter:
    info = copy.copy(info)  # an alias such as OverwriteFlag appears in several panels
    info.rich_help_panel = None if isinstance(info, ArgumentInfo) else panel
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])
