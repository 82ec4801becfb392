"""`fmha-ref compare` and `fmha-ref diff-objects`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer import Option

from fmha_ref.cli.flags import (
    DeviceFlag,
    JsonFlag,
    OverwriteFlag,
    QuantiseFlag,
    RunFlags,
    ShapeFlags,
    given_flags,
    grouped,
)
from fmha_ref.problem.errors import BadInput

if TYPE_CHECKING:
    from fmha_ref.api.comparing import Contender
    from fmha_ref.verify.difference import Difference


@dataclass(frozen=True)
class AgainstFlags:
    """B, for one INPUT (what is left out is as for A)."""

    against: Annotated[str | None, Option(metavar="SPEC", help="Its kernel.")] = None
    against_backend: Annotated[str | None, Option(help="What runs it.")] = None
    against_aiter_root: Annotated[Path | None, Option(help="Its AITER checkout.")] = None
    against_ck_root: Annotated[Path | None, Option(help="Its Composable Kernel checkout.")] = None
    against_code_object: Annotated[list[str] | None, Option(metavar="[STAGE=]FILE", help="Its code object.")] = None
    against_quantise: Annotated[str | None, Option(help="As --quantise, which is for A alone.")] = None


@grouped
def compare(
    *,
    backend: Annotated[
        str | None, Option(help="What runs A. By default model, or emulator if sources are given.")
    ] = None,
    device: DeviceFlag = "cpu",
    quantise: QuantiseFlag = None,
    as_json: JsonFlag = False,
    report: Annotated[Path | None, Option(metavar="OUT.html", help="Write a page with pictures of the error.")] = None,
    overwrite: OverwriteFlag = False,
    other: AgainstFlags,
    flags: RunFlags,
) -> None:
    """Compare two dumps, or one input under two kernels.

    It gives the bits that differ, the relative L2 distance of A from B and of each from float64 attention, and the
    heads and rows where they differ. It exits with 1 if bits or memory faults differ.

    With the --against flags, both sides run from start to end on INPUT. If no flag describes A, it is INPUT's own
    outputs. On a large problem float64 attention is sampled, unless --yes is given.
    """
    from fmha_ref.api.comparing import Contender
    from fmha_ref.cli.working import sources_of
    from fmha_ref.families.plans.sources import Sources
    from fmha_ref.verify.quantisation import Quantised
    from fmha_ref.verify.report.page import check_report, write_report

    if report:
        check_report(report, overwrite, [*flags.files_read, *(other.against_code_object or ())])
    a = Contender(flags.kernel, backend, sources_of(flags), cast(Quantised | None, quantise))
    sources = Sources(other.against_aiter_root, other.against_ck_root, tuple(other.against_code_object or ()))
    b = Contender(other.against, other.against_backend, sources, cast(Quantised | None, other.against_quantise))
    difference = _of_two_runs(flags, a, b, device) if b or quantise else _of_two_dumps(flags, a, device)
    if report:
        write_report(report, {"A against B": difference})
    _conclude(difference, as_json)


@grouped
def diff_objects(
    *,
    against: Annotated[list[str], Option(metavar="[STAGE=]FILE", help="The code object to compare with.")],
    as_json: JsonFlag = False,
    flags: RunFlags,
) -> None:
    """Compare the bits and memory faults of two code objects.

    This is compare on the emulator. A is --code-object, or else the one that the kernel spec names. B is --against.
    """
    from fmha_ref.api.comparing import Contender
    from fmha_ref.cli.working import sources_of
    from fmha_ref.families.plans.sources import Sources

    a = Contender(backend="emulator", sources=sources_of(flags))
    _conclude(_of_two_runs(flags, a, Contender(sources=Sources(code_objects=tuple(against)))), as_json)


def _of_two_runs(flags: RunFlags, a: "Contender", b: "Contender", device: str = "cpu") -> "Difference":
    from fmha_ref.api.comparing import compare_runs, settled
    from fmha_ref.cli.inputs import case_of, read_input
    from fmha_ref.cli.working import only_what_is_read, refuse_backward, working

    if a.quantise or b.quantise:
        refuse_backward(flags.pass_)
    subject = read_input(flags)
    a = replace(a, kernel=a.kernel and subject.kernel)  # a pasted command line adds to the spec
    backends = [side.backend for side in settled(a, b)]
    if not (a.quantise or b.quantise):
        subject = only_what_is_read(subject, str(backends[0]), flags)
    model_runs = backends.count("model") if backends[0] == "model" and not a.quantise else 0
    with working(subject, flags, model_runs, "emulator" in backends, backends.count("float64"), device) as settings:
        return compare_runs(case_of(subject, flags.threads), a, b, settings, flags.yes)


def _of_two_dumps(flags: RunFlags, a: "Contender", device: str) -> "Difference":
    from fmha_ref.api.comparing import dump_side
    from fmha_ref.cli.inputs import read_dumps
    from fmha_ref.tiles.threads import thread_count
    from fmha_ref.verify.difference import compare_sides

    paths = flags.words or []
    if len(paths) != 2:
        raise BadInput("give two dumps, each a file or a folder; or one INPUT, and B with --against SPEC")
    if a or device != "cpu" or given_flags(flags, ShapeFlags):
        raise BadInput("two dumps are compared as they are. To run one INPUT under two kernels, give --against SPEC")
    sides = [dump_side(case, path) for path in paths for case in read_dumps([path], flags, flags.threads).values()]
    return compare_sides(sides[0], sides[1], flags.yes, thread_count(flags.threads))


def _conclude(difference: "Difference", as_json: bool) -> None:
    print(json.dumps(difference.to_dict(), indent=2) if as_json else difference)
    raise typer.Exit(difference.exit_status)
