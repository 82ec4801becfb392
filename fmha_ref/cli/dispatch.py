"""`fmha-ref dispatch`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fmha_ref.cli.flags import JsonFlag, ProblemFlags, grouped
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.lists import parse_list
from fmha_ref.problem.problem import Pass, Problem

if TYPE_CHECKING:
    from fmha_ref.families.choice import Choice, KernelInstance
    from fmha_ref.families.plans.sources import Sources
    from fmha_ref.families.spec import Spec

MOST_SHAPES = 200_000


@grouped
def dispatch(
    *,
    holes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS=LIST",
            help="List the shapes that have no kernel, over hdim, seqlen_q or seqlen_k: hdim=8-256.",
        ),
    ] = None,
    aiter_root: Annotated[Path | None, typer.Option(help="Ask the tables of your AITER checkout.")] = None,
    ck_root: Annotated[Path | None, typer.Option(help="Ask the generator of your Composable Kernel checkout.")] = None,
    as_json: JsonFlag = False,
    flags: ProblemFlags,
) -> None:
    """Say which kernel the library picks, and why."""
    from fmha_ref.backends.interface import kernel_of, spec_of, with_checkout
    from fmha_ref.cli.inputs import read_input
    from fmha_ref.families import registry as families
    from fmha_ref.families.plans.sources import Sources
    from fmha_ref.families.spec import Spec

    subject = read_input(flags, as_run=True)
    sources = Sources(aiter_root, ck_root)
    spec, checkout = with_checkout(Spec.parse(spec_of(subject)), subject.problem, sources)
    if holes:
        _list_holes(spec, sources, subject.problem, subject.pass_, holes, as_json)
        return
    choices = families.dispatch(spec, subject.problem, subject.pass_, subject.placement, sources)
    found: dict[str, object] = {direction: _to_dict(choice) for direction, choice in choices.items()}
    lines = [f"note: {note}" for note in (*subject.notes, *checkout.notes)]
    for direction, choice in choices.items():
        lines.append(f"{direction}: {choice}")
    failure = None
    try:
        for choice in choices.values():
            choice.require()
        kernel = kernel_of(subject, sources)
        if kernel.unmodelled:
            raise NotModelled(kernel.unmodelled)
        found |= {"modelled": True, "kernel": str(kernel), "evidence": kernel.evidence.to_dict()}
        lines += [f"kernel: {kernel}", f"evidence: {kernel.evidence}"]
    except (NoKernel, NotModelled) as error:
        found |= {"modelled": False, "cause": str(error)}
        if isinstance(error, NoKernel):
            failure = error
        else:
            lines.append(f"not modelled: {error}")
    print(json.dumps(found, indent=2) if as_json else "\n".join(lines))
    if failure:
        raise failure


def _to_dict(choice: "Choice[KernelInstance]") -> dict[str, object]:
    return {
        "instance": choice.name,
        "path": list(choice.path),
        "refused": [refusal._asdict() for refusal in choice.refused],
    }


def _list_holes(
    spec: "Spec", sources: "Sources", problem: Problem, pass_: Pass, axes: list[str], as_json: bool
) -> None:
    from fmha_ref.families import registry as families
    from fmha_ref.families.choice import find_holes

    grid: dict[str, tuple[int, ...]] = {
        "hdim": (problem.hdim_q,),
        "seqlen_q": (problem.max_seqlen_q,),
        "seqlen_k": (problem.max_seqlen_k,),
    }
    for word in axes:
        name, _, text = word.partition("=")
        axis = name.replace("-", "_")
        if axis not in grid:
            raise BadInput(f"--holes takes {', '.join(grid)}, as in --holes hdim=8-256 --holes seqlen_k=200+256")
        grid[axis] = parse_list(text, axis)
    count = len(grid["hdim"]) * len(grid["seqlen_q"]) * len(grid["seqlen_k"])
    if count > MOST_SHAPES:
        raise BadInput(f"the grid has {count} shapes; the limit is {MOST_SHAPES}")

    def first_refusal(shaped: Problem) -> "Choice[KernelInstance]":
        choices = list(families.dispatch(spec, shaped, pass_, sources=sources).values())
        return next((choice for choice in choices if choice.instance is None), choices[0])

    found = find_holes(first_refusal, problem, *grid.values())
    lines = [f"hdim {hole.hdim}, seqlen_q {hole.seqlen_q}, seqlen_k {hole.seqlen_k}: {hole.cause}" for hole in found]
    if as_json:
        print(json.dumps({"shapes": count, "holes": [hole._asdict() for hole in found]}, indent=2))
    else:
        print(*lines, f"{len(found)} of {count} shapes have no kernel", sep="\n")
