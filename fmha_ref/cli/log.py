"""`fmha-ref verify` on a runner's log."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np

from fmha_ref.backends.interface import Settings
from fmha_ref.cli.flags import CpuFlags, InputFlags, flag_name
from fmha_ref.cli.judging import VerdictFlags
from fmha_ref.cli.terminal import say
from fmha_ref.cli.working import compile_notice
from fmha_ref.families.pasted.log import is_log, read_log
from fmha_ref.families.pasted.reader import looks_like_command
from fmha_ref.families.profile import use_profile
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.problem import OPTIONS
from fmha_ref.verify.verdict import FAILED, UNSETTLED, Policy
from fmha_ref.workflows.logs import LogCheck, check_run, printed, runs_to_check


def logs_among(words: list[str]) -> list[str]:
    """Those of `verify`'s arguments that are a runner's log."""
    return [word for word in words if is_log(Path(word))]


def verify_log(
    words: list[str], policy: Policy, as_json: bool, judging: VerdictFlags, flags: InputFlags, cpu: CpuFlags
) -> int:
    """Report on each run that prints elements, and return the exit status. `words` are the log and any command."""
    path, *other_logs = logs_among(words)
    rest = [word for word in words if word != path]
    command = " ".join(rest) or None
    if other_logs or (command and not looks_like_command(command)):
        raise BadInput(f"{path} is a runner's log. Give it alone, or with its command line in quotes")
    _refuse_flags(judging, flags)
    if not flags.kernel:
        raise BadInput("a log does not say which GPU ran it: give --kernel, such as --kernel gfx942")
    if flags.profile:
        use_profile(flags.profile)
    runs = read_log(Path(path))
    records: list[dict[str, object]] = []
    statuses = []
    with compile_notice():
        for run in runs_to_check(runs, command):
            label = f"{path}:{run.line}"
            try:
                check = check_run(run, flags.kernel, policy, Settings(threads=cpu.threads))
            except FmhaError as error:
                say(f"error: {label}: {error}")
                records.append({"line": run.line, "verdict": None, "error": str(error)})
                continue
            statuses.append(check.exit_status(policy))
            records.append(_record(check))
            if not as_json:
                print(f"== {label}", *_report(check), "", sep="\n")
            if statuses[-1] == UNSETTLED:
                say(f"error: {label}: {_why_unsettled(check)}")
    if as_json:
        print(json.dumps(records, indent=2))
    if silent := sum(not run.elements for run in runs):
        say(f"Not checked, since they print no element: {silent} of the log's {len(runs)} runs.")
    return FAILED if FAILED in statuses else UNSETTLED


def _refuse_flags(judging: VerdictFlags, flags: InputFlags) -> None:
    given = [each.name for each in fields(flags) if getattr(flags, each.name)]
    given += [name for name in ("report", "write_known") if getattr(judging, name)]
    given += [option.short_name for option in OPTIONS if option.field in flags.problem_options]
    for name in given:
        if name not in ("kernel", "profile", "problem_options"):
            raise BadInput(f"{flag_name(name.rstrip('_'))} cannot be used with a log")


def _why_unsettled(check: LogCheck) -> str:
    if check.verdict:
        return "a log prints too few elements to pass. To check the whole run, dump its tensors"
    return (
        "the log's reference is not ours, so its inputs are others and there is no verdict. "
        "Check the command's -seed and -init, and leave version= out of --kernel to try every release"
    )


def _bits(value: np.generic) -> str:
    return f"{int(value.view(f'u{value.itemsize}')):#0{2 + 2 * value.itemsize}x}"


def _report(check: LogCheck) -> list[str]:
    count = len(check.elements)
    kernel = check.build.kernel
    lines = [f"kernel    {kernel}", f"evidence  {kernel.evidence}", f"inputs    {check.build.inputs.description}"]
    lines += [f"note      {note}" for note in check.notes]
    table = [[f"batch {check.batch}: [head, row, column]", "log's out", "model", "log's ref", "our ref"]]
    for at, element in enumerate(check.elements):
        model = "-"
        if check.outputs:
            output = check.outputs[at]
            model = f"{'==' if check.equal_outputs[at] else '!='} {printed(output)} ({_bits(output)})"
        reference = f"{'==' if check.equal_references[at] else '!='} {printed(check.references[at])}"
        name = f"{element.printed.tensor}{[element.head, *element.at]}"
        table.append([name, printed(element.printed.output), model, printed(element.printed.reference), reference])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += check.faults.lines()
    lines.append(f"reference: {sum(check.equal_references)} of {count} printed elements equal ours")
    if check.verdict:
        lines.append(f"{check.verdict}: {sum(check.equal_outputs)} of {count} printed outputs equal the model's")
    return lines


def _record(check: LogCheck) -> dict[str, object]:
    """Values are text, as the log has them: JSON has no NaN."""
    elements = [
        {
            "tensor": element.printed.tensor,
            "index": [check.batch, element.head, *element.at],
            "output": printed(element.printed.output),
            "model": printed(check.outputs[at]) if check.outputs else None,
            "model_bits": _bits(check.outputs[at]) if check.outputs else None,
            "reference": printed(element.printed.reference),
            "our_reference": printed(check.references[at]),
        }
        for at, element in enumerate(check.elements)
    ]
    return {
        "line": check.run.line,
        "verdict": check.verdict,
        "kernel": str(check.build.kernel),
        "inputs": check.build.inputs.description,
        "equal_references": sum(check.equal_references),
        "equal_outputs": sum(check.equal_outputs),
        "elements": elements,
        "faults": check.faults.lines(),
        "notes": list(check.notes),
    }
