"""`fmha-ref switches` and `fmha-ref diff-objects`: questions about a code object that the emulator answers."""

import json
from dataclasses import replace
from typing import Annotated

import typer

from fmha_ref.cli.flags import JsonFlag, RunFlags, grouped
from fmha_ref.cli.terminal import say

_AgainstFlag = Annotated[list[str], typer.Option(metavar="[STAGE=]FILE", help="The code object to compare with.")]


@grouped
def switches(*, flags: RunFlags) -> None:
    """Print the kernel spec that a CK code object follows.

    It runs the object on the emulator, to find what its compiler and macros decided: unfused_keys, rescale_fma and
    bf16_cast.
    """
    from fmha_ref.backends.emulator_switches import read_switches
    from fmha_ref.cli.inputs import case_of, read_input
    from fmha_ref.cli.working import working

    subject = read_input(flags)
    with working(subject, flags, modelled=False) as settings:
        found = read_switches(case_of(subject), settings)
    print(found.spec)
    for switch in found.undecided:
        say(f"note: this input cannot tell {switch}. Try one with more keys and rows, no mask, and normal values")


@grouped
def diff_objects(*, against: _AgainstFlag, as_json: JsonFlag = False, flags: RunFlags) -> None:
    """Compare the bits and memory faults of two code objects.

    Both run on the emulator. The first is --code-object, or else the one that the kernel spec names. The second is
    --against. A difference says "got" of the second and "expected" of the first.
    """
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, read_input
    from fmha_ref.cli.working import working
    from fmha_ref.verify.compare import check_tensor

    subject = read_input(flags)
    with working(subject, flags, modelled=False) as settings:
        case = case_of(subject)
        other = replace(settings, sources=replace(settings.sources, code_objects=tuple(against)))
        runs = {side: interface.run(case, "emulator", each) for side, each in (("first", settings), ("second", other))}
    got = runs["second"].outputs
    expected = runs["first"].outputs
    checks = {name: check_tensor(case, name, got[name], x, None) for name, x in expected.items()}
    faults = {side: run.memory.faults if run.memory else () for side, run in runs.items()}
    first = {(fault.key, fault.count, fault.ranges) for fault in faults["first"]}
    second = {(fault.key, fault.count, fault.ranges) for fault in faults["second"]}
    verdict = "different" if first != second or any(check.differing for check in checks.values()) else "identical"
    if as_json:
        tensors = {name: check.to_dict() for name, check in checks.items()}
        found = {side: [fault.to_dict() for fault in each] for side, each in faults.items()}
        print(json.dumps({"verdict": verdict, "tensors": tensors, "faults": found}, indent=2))
    else:
        lines = [f"{name:<7} {check.verdict:<9}  {check.summary}" for name, check in checks.items()]
        counts = f"faults: {len(first)} in the first object, {len(second)} in the second"
        lines.append(f"memory  {'identical' if first == second else 'different'}  {counts}")
        lines += [f"{side} object: {note}" for side, run in runs.items() for note in run.notes]
        lines += [f"{side} object: {fault}" for side, each in faults.items() for fault in each]
        print(*lines, "", f"verdict: {verdict}", sep="\n")
    raise typer.Exit(0 if verdict == "identical" else 1)
