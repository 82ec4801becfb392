"""Accounts for all that the user gave and that the case does not use, so that nothing vanishes in silence."""

from collections.abc import Mapping

import numpy as np

from fmha_ref.files import names, unused
from fmha_ref.files.contents import Dump
from fmha_ref.files.hints import Hints
from fmha_ref.files.ignoring import take_ignored
from fmha_ref.files.log import Log
from fmha_ref.files.scopes import Scope
from fmha_ref.files.stored import is_tensor
from fmha_ref.problem.case import Case, Unused
from fmha_ref.problem.errors import BadInput


def unchecked(name: str, cause: str) -> Unused:
    shown = names.printable(name)
    return Unused(shown, "output", f"{shown} is not checked: {cause}")


def for_missing(dump: Dump, sources: Mapping[str, str], hints: Hints, log: Log) -> None:
    """Files that a manifest lists, and that are gone."""
    missing = [name for name in (dump.header.missing if dump.header else ()) if name not in sources]
    left_out = take_ignored(hints.ignore, missing, log)
    for name in missing:
        if hints.pass_ == "forward" and name in names.OF_THE_BACKWARD:
            log.ignored.append(name)
        elif name in names.OUTPUTS and name not in left_out:
            log.unused.append(unchecked(name, f"the manifest lists {name}.bin, which is missing"))
        elif name not in left_out:
            raise BadInput(f"the manifest lists {name}.bin, which is missing")


def for_entries(
    case: Case,
    dump: Dump,
    scopes: Mapping[str, Scope],
    sources: Mapping[str, str],
    hints: Hints,
    maps: unused.MapFlags,
    log: Log,
) -> None:
    """The entries that were not read. `scopes` has all but those that the user left out."""
    used = {ours: dump.entries[name] for ours, name in sources.items()}
    mapped = {names.our_name(name) for name in hints.names}
    provenance = dump.header.provenance if dump.header else {}
    placed = dump.header.placement.tensors.keys() - names.TENSORS if dump.header else set()
    for name, scope in scopes.items():
        value = dump.entries[name]
        if value is None and _is_lost_output(name, case, sources):
            log.unused.append(unchecked(name, "it is None"))
        if value is None or name in sources.values() or name in placed:
            continue
        of_the_backward = names.tensor_in(name) in names.OF_THE_BACKWARD and names.can_be("dq", value)
        if names.our_name(name) in mapped or (hints.pass_ == "forward" and of_the_backward):
            log.ignored.append(names.printable(name))
            continue
        found = unused.classify(name, value, scope, case.problem, used, maps)
        if found.kind != "extra" or name not in provenance:
            log.unused.append(found)


def _is_lost_output(name: str, case: Case, sources: Mapping[str, str]) -> bool:
    """Whether a None stands for an output that every such call has. Calls do return None for LSE and the others."""
    ours = names.our_name(name)
    gradients = {"dq", "dk", "dv"} if sources.keys() & names.OF_THE_BACKWARD - {"do"} else set()
    expected = gradients | ({"o"} if case.pass_ != "backward" else set())
    return ours in expected and ours not in case.tensors


def for_tensors(case: Case, log: Log) -> None:
    """Tensors that were read, and that the pass neither takes nor gives."""
    causes = {
        "dbias": "the problem has no bias",
        "dsink": "the problem has no sink logits",
        **dict.fromkeys(("dq_acc", "dq_acc_alt"), "a deterministic backward has no such accumulator"),
    }
    for name in case.tensors:
        label = case.labels.get(name, name)
        if name in case.inputs or name in case.outputs:
            continue
        if name not in names.OF_THE_BACKWARD:
            if not (case.tensors[name].astype(np.float32) == 1).all():
                message = f"{label} has no part in {case.problem.dtype} attention"
                log.unused.append(Unused(label, "option", message))
            else:
                log.unused.append(Unused(label, "extra"))
        elif case.pass_ == "forward":
            message = f"{label} is not checked: the file's pass is forward. Give --pass both, or --pass forward"
            log.unused.append(Unused(label, "output", message))
        else:
            log.unused.append(unchecked(label, causes[name]))


def for_gradients(case: Case, dump: Dump, log: Log) -> None:
    """A dump with `do` is that of a backward, and must not pass on its forward alone."""
    if case.pass_ != "both" or not case.outputs.keys() <= {"o", "lse"} or not case.outputs:
        return
    if dump.header and dump.header.only_poses:
        return
    for name in log.ignored:  # the user may have left the gradients out
        meant = names.tensor_in(name)
        if meant in names.OF_THE_BACKWARD:
            return
        if meant is None and unused.output_like(name, dump.entries.get(name), case.problem):
            return
    label = case.labels.get("do", "do")
    message = (
        f"the dump has {label} but no gradient, so the backward is not checked. "
        "Name the gradients as in --map dq=NAME, or check the forward alone with --pass forward"
    )
    log.unused.append(Unused(label, "output", message, can_ignore=False))


def for_files(dump: Dump, sources: Mapping[str, str], maps: unused.MapFlags, log: Log) -> None:
    """A file that the user named, and from which nothing was read."""
    accounted = {*map(names.printable, sources.values()), *log.ignored}
    accounted |= {each.name for each in log.unused if each.kind != "extra"}
    for file, held in dump.named_files.items():
        if any(names.printable(name) in accounted or names.our_name(name) in sources for name in held):
            continue
        shown = names.printable(file)
        message = f"{shown} gives nothing to check: it has {names.listing({name: dump.entries[name] for name in held})}"
        if len(held) == 1 and is_tensor(dump.entries[held[0]]):
            message += maps.suggest("Check", ["o"], held[0])
        log.unused = [each for each in log.unused if each.name not in map(names.printable, held)]
        log.unused.append(Unused(shown, "output", message))
