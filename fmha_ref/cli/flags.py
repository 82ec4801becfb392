"""Flags that several commands share, as dataclasses that a command takes whole.

The docstring of each is the heading of its flags in the help.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Backend = Annotated[str, Option(help="model, float64, emulator, hip or torch.")]
Profile = Annotated[Path | None, Option(help="Your GPU's measured arithmetic, from calibrate.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output file that exists.")]
GridFile = Annotated[str, typer.Argument(metavar="GRID", help="A TOML grid, or the name of a shipped suite.")]
Input = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="A case file, a dump's files or folder, or a pasted command line in quotes. By default, seeded inputs.",
    ),
]


@dataclass(frozen=True)
class _Attention:
    """The kernel and the problem, over what a file says."""

    kernel: Annotated[
        str | None,
        Option(
            metavar="SPEC",
            help="FAMILY:ARCH[,OPTION=VALUE...], as in ck_tile:gfx942,version=2025. "
            "The families are ck_tile, rocm_ck, aiter, aiter_v3 and flash_attn_2.",
        ),
    ] = None
    profile: Profile = None
    pass_: Annotated[str | None, Option("--pass", help="forward, backward or both.")] = None
    dtype: Annotated[str | None, Option(help="bf16, fp16, fp8 (e4m3fn, e4m3fnuz), mxfp8 or mxfp4.")] = None
    causal: Annotated[
        bool, Option("--causal", help="As flash-attention's causal=True: bottom_right, and no later key.")
    ] = False
    mask: Annotated[
        str | None, Option(help="none, top_left or bottom_right. The last two are causal unless there is a --window.")
    ] = None
    window: Annotated[str | None, Option(metavar="LEFT,RIGHT", help="A sliding window; -1 is unbounded.")] = None
    scale: Annotated[float | None, Option(help="The softmax scale. [default: 1/sqrt(hdim)]")] = None
    deterministic: Annotated[bool | None, Option(help="The backward without unordered atomics.")] = None
    softcap: Annotated[float | None, Option(help="The soft cap of the scores.")] = None
    dropout_p: Annotated[float | None, Option(help="The dropout probability.")] = None
    dropout_seed: Annotated[int | None, Option(help="Philox's seed.")] = None
    dropout_offset: Annotated[int | None, Option(help="Philox's offset.")] = None
    sink_tokens: Annotated[int | None, Option(help="Leading keys that a window does not hide.")] = None
    min_seqlen_q: Annotated[int | None, Option(help="Group mode skips sequences of at most this length.")] = None
    max_seqlen_q: Annotated[int | None, Option(help="Group mode: as passed to the call. [default: the longest]")] = None
    max_seqlen_k: Annotated[int | None, Option(help="The same for the keys.")] = None


@dataclass(frozen=True)
class _Reading:
    """Reading a dump."""

    layout: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]AXES", help="Its axes: bshd, bhsd or sbhd. Or one tensor's. [default: inferred]"),
    ] = None
    shape: Annotated[list[str] | None, Option(metavar="NAME=1x2x3x4", help="The shape of a raw tensor.")] = None
    map_: Annotated[list[str] | None, Option("--map", metavar="q=NAME", help="Its name for a tensor.")] = None
    ignore: Annotated[list[str] | None, Option(metavar="NAME", help="Entries to leave out, as in ref_out,'*_ck'.")] = (
        None
    )


@dataclass(frozen=True)
class _Placing:
    """Where tensors lie in memory."""

    memory: Annotated[
        str | None,
        Option(metavar="JSON", help="""Strides, base, size or neighbour, as in '{"dq_acc": {"size": 40000}}'."""),
    ] = None
    tight: Annotated[bool, Option("--tight", help="Place allocations back to back.")] = False
    poison: Annotated[bool, Option("--poison", help="Fill outputs, and all memory around, with NaN bytes.")] = False


@dataclass(frozen=True)
class _Part:
    """A part of a large problem."""

    only_batches: Annotated[str | None, Option(metavar="LIST", help="Only these batches, as in 0,6-7.")] = None
    only_heads: Annotated[str | None, Option(metavar="LIST", help="Only these query heads.")] = None
    only_rows: Annotated[str | None, Option(metavar="LIST", help="Only these rows of each output.")] = None


@dataclass(frozen=True)
class Common(_Part, _Placing, _Reading, _Attention):
    """For any input. A dataclass lists the fields of its last base first."""


@dataclass(frozen=True)
class Shape:
    """Seeded inputs, in place of INPUT."""

    batch: Annotated[int | None, Option(help="The batch size. [default: 1]")] = None
    heads: Annotated[int | None, Option(help="Query heads. [default: 1]")] = None
    kv_heads: Annotated[int | None, Option(help="KV heads. [default: --heads]")] = None
    seqlen_q: Annotated[
        str | None, Option(help="Query rows; a list such as 100,0,33 is group mode. [default: 128]")
    ] = None
    seqlen_k: Annotated[str | None, Option(help="Keys. [default: --seqlen-q]")] = None
    starts_q: Annotated[str | None, Option(help="Group mode with gaps: each sequence's first row, and the end.")] = None
    starts_k: Annotated[str | None, Option(help="The same for the keys. [default: no gaps]")] = None
    hdim: Annotated[int | None, Option(help="The head dim. [default: 64]")] = None
    hdim_v: Annotated[int | None, Option(help="V's head dim. [default: --hdim]")] = None
    bias: Annotated[bool | None, Option("--bias", help="With a bias tensor.")] = None
    alibi: Annotated[bool | None, Option("--alibi", help="With ALiBi slopes.")] = None
    sink_logits: Annotated[bool | None, Option("--sink-logits", help="With a sink logit for each head.")] = None
    seed: Annotated[int | None, Option(help="The seed of the values. [default: 0]")] = None
    values: Annotated[str | None, Option(help="normal, uniform, integers, peaked or extreme. [default: normal]")] = None


@dataclass(frozen=True)
class Effort:
    """Effort."""

    threads: Annotated[int | None, Option(help="[default: every core, up to 8]")] = None
    yes: Annotated[bool, Option("--yes", help="Do all the work, however long it will take.")] = False


@dataclass(frozen=True)
class Objects:
    """Real kernels."""

    aiter_root: Annotated[Path | None, Option(help="Your AITER checkout, in place of the pinned wheel.")] = None
    ck_root: Annotated[Path | None, Option(help="Your Composable Kernel checkout.")] = None
    code_object: Annotated[list[str] | None, Option(metavar="[STAGE=]FILE", help="Your own code object.")] = None


@dataclass(frozen=True)
class Emulating:
    """With --backend emulator."""

    waves: Annotated[str | None, Option(help="How waves take turns: lockstep or to_barrier. [default: lockstep]")] = (
        None
    )
    workgroup: Annotated[
        str | None, Option(metavar="TILE,HEAD,BATCH", help="Run only this workgroup of the main kernel.")
    ] = None
    max_instructions: Annotated[int | None, Option(help="The limit for one workgroup.")] = None


@dataclass(frozen=True)
class Gpu:
    """On a GPU."""

    repeat: Annotated[int, Option(help="Run this often, and show which outputs vary.")] = 1
    library: Annotated[str | None, Option(help="For the torch backend: aiter, flash_attn or pytorch.")] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as flags, and hand the command the dataclass."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)}
    flags = [p for p in parameters if p.name not in groups]
    flags += [field for group in groups.values() for field in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    wrapper.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flags])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in flags}
    wrapper.headings = {  # type: ignore[attr-defined]
        name: str(part.__doc__).rstrip(".")
        for group in groups.values()
        for part in group.__mro__[:-1]
        for name in inspect.get_annotations(part)
    }
    return wrapper
