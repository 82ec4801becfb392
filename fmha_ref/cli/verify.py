"""`fmha-ref verify` and `fmha-ref diff`."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from fmha_ref.cli.flags import Backend, Common, Effort, Gpu, Input, Json, Objects, Shape, grouped
from fmha_ref.problem.errors import BadInput

if TYPE_CHECKING:
    from fmha_ref.problem.case import Case
    from fmha_ref.verify.verdicts import Verification


@grouped
def verify(
    *,
    dumps: Annotated[list[str], typer.Argument(metavar="DUMP...", help="Case files or dumps, or one dump's files.")],
    as_json: Json = False,
    common: Common,
    effort: Effort,
) -> None:
    """Check that every bit of a dump is what its kernel should give."""
    from fmha_ref.cli.working import working
    from fmha_ref.verify.compare import compare

    found = {}
    for label, case in _cases(dumps, common).items():
        with working(case, effort) as settings:
            found[label] = compare(case, settings)
    _conclude(found, as_json)


@grouped
def diff(
    *,
    words: Input = None,
    backend: Backend,
    as_json: Json = False,
    common: Common,
    shape: Shape,
    effort: Effort,
    objects: Objects,
    gpu: Gpu,
) -> None:
    """Run a backend and the model on one input, and compare them as verify does."""
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, pose
    from fmha_ref.cli.working import working
    from fmha_ref.verify.compare import compare

    posed = pose(words, common, shape)
    with working(posed, effort, objects) as settings:
        result = interface.run(case_of(posed), backend, replace(settings, **vars(gpu)))
        case = result.to_case()
        verification = compare(replace(case, notes=(*case.notes, *result.notes)), settings)
    _conclude({backend: verification.seen_by(result)}, as_json)


def _cases(paths: list[str], common: Common) -> "dict[str, Case]":
    """Paths that are each a whole dump are checked apart; otherwise they are the files of one."""
    from fmha_ref.cli.inputs import load

    try:
        return {path: load([path], common) for path in paths}
    except BadInput as alone:
        if len(paths) == 1:
            raise
        try:
            return {paths[0]: load(paths, common)}
        except BadInput as together:
            raise (alone if "each a whole case" in str(together) else together) from None


def _conclude(found: "dict[str, Verification]", as_json: bool) -> None:
    several = len(found) > 1
    if as_json:
        records = [verification.to_dict() for verification in found.values()]
        print(
            json.dumps(
                [{"file": label, **record} for label, record in zip(found, records, strict=True)]
                if several
                else records[0],
                indent=2,
            )
        )
    else:
        print("\n\n".join(f"== {label}\n" * several + str(verification) for label, verification in found.items()))
    raise typer.Exit(0 if all(verification.passed for verification in found.values()) else 1)
