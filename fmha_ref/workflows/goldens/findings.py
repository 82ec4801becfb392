"""Pinning a run's memory findings, and telling how a later run's differ."""

from collections.abc import Collection, Iterator

from fmha_ref.atomics.report import Finding, in_words
from fmha_ref.backends import model
from fmha_ref.backends.interface import CaseLike, Run, kernel_of
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.known import Key, Known, is_listed
from fmha_ref.workflows.goldens.manifest import PinnedFinding


def pinned_findings(run: Run, known: Known) -> list[PinnedFinding] | None:
    """The findings to store, or None if the backend sees no addresses."""
    if run.memory is None or not run.memory.checked:
        return None
    return [PinnedFinding(*each.key, each.count, _is_known(each, run, known)) for each in run.memory.faults]


def modelled_findings(case: CaseLike) -> set[Key]:
    """The findings of the case's model, if it has one. They stand in for those that a golden could not record."""
    try:
        report = model.walk(
            kernel_of(case), case.problem, case.placement, case.selection, getattr(case, "tensors", None)
        )
    except FmhaError:
        return set()
    return {finding.key for finding in report.faults}


def new_findings(run: Run, earlier: Collection[Key], known: Known) -> list[str]:
    """A line for each finding that is neither among the earlier ones nor on a list."""
    faults = run.memory.faults if run.memory else ()
    return [f"new finding: {each.title}" for each in faults if not (each.key in earlier or _is_known(each, run, known))]


def changed_findings(run: Run, pinned: list[PinnedFinding], known: Known) -> Iterator[str]:
    """A line for each pinned fault that the same backend no longer finds as it did. A known one may come and go."""
    assert run.memory
    now = {finding.key: finding for finding in run.memory.faults}
    for pin in pinned:
        finding = now.get(pin.key)
        if pin.known or (finding and _is_known(finding, run, known)):
            continue
        if finding is None:
            yield f"{in_words(pin.key)} is gone. If that is a fix, make the set again"
        elif finding.count != pin.accesses and run.produced_by != "hardware" and not finding.pairs:  # by timing
            yield f"{in_words(pin.key)} occurred {pin.accesses} times, and now {finding.count}"


def _is_known(finding: Finding, run: Run, known: Known) -> bool:
    assert run.kernel
    return is_listed(finding, known, run.kernel, run.objects)
