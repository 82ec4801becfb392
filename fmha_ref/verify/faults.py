"""Whether the kernel itself is wrong on this problem, from its memory findings and its known defects.

To learn whether a stray access changes the result, the model runs again with that access repaired.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fmha_ref.atomics.report import Finding, MemoryReport, in_one_line
from fmha_ref.backends import model
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.backends.page_checks import without_addresses
from fmha_ref.families.kernel import Defect, Kernel
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, Tensors, is_pool, output_names
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.operand import Guard, wide
from fmha_ref.tiles.pages import exact_addresses
from fmha_ref.verify.bits import all_finite, differs, rows_of
from fmha_ref.verify.known import Known, is_listed

_MULTIPLIED = ("q", "k", "v", "do")  # the inputs of matrix products


@dataclass(frozen=True)
class Faults:
    """A run's findings and defects, sorted by what they mean. It is true if the kernel is at fault."""

    predicted: tuple[Finding, ...] = ()  # by the model
    observed: tuple[Finding, ...] = ()  # in a run of the real kernel
    defects: tuple[Defect, ...] = ()
    warnings: tuple[Finding, ...] = ()  # stray reads that the model predicts, and that change no output
    known: tuple[Finding, ...] = ()  # accepted by a list

    def __bool__(self) -> bool:
        return bool(self.predicted or self.observed or self.defects)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The findings that no list has accepted."""
        return self.predicted + self.observed + self.warnings

    def lines(self) -> list[str]:
        """The lines of the report."""
        lines = [f"known defect: {defect}" for defect in self.defects]
        if self.predicted:
            lines += ["By its model, the kernel does this on this problem:", *map(str, self.predicted)]
        if self.observed:
            lines += ["The real kernel did this:", *map(str, self.observed)]
        if self.warnings:
            lines.append(f"warning: stray reads that change no output here: {in_one_line(self.warnings)}")
        if self.known:
            lines.append(f"known (no fault): {in_one_line(self.known)}")
        return lines


def assess(
    run: Run,
    known: Known = (),
    real: Run | None = None,
    earlier: Tensors | None = None,
    threads: int | None = None,
) -> Faults:
    """Sort the findings of the model's `run`, and those of the `real` kernel if it ran.

    A stray read is harmless if it changes no output. A stray write must also be on a list of known findings.
    `earlier` has the `o`, `lse` and `d` that the model's backward read in place of its own.
    """
    assert run.kernel and run.memory
    findings = run.memory.faults
    listed = [each for each in findings if is_listed(each, known, run.kernel) and not _leaves_pool(run, each)]
    reads = [each for each in findings if _is_read(each, findings) and not _leaves_pool(run, each)]
    listed_writes = [each for each in listed if each not in reads]
    harmless: list[Finding] = []
    for group in (reads, listed_writes):
        if group and not _changes_result(run, group, earlier or {}, threads):
            harmless += group
    predicted = tuple(each for each in findings if each not in harmless)
    accepted = [each for each in harmless if each in listed]
    warnings = tuple(each for each in harmless if each not in listed)

    observed = []
    if real and real.memory and real.produced_by != "model":
        for finding in real.memory.faults:
            harmful = any(finding.key == each.key for each in predicted)
            if not harmful and is_listed(finding, known, run.kernel, real.objects):
                accepted.append(finding)
            elif not any(finding.key == each.key for each in warnings):
                observed.append(finding)
    return Faults(predicted, tuple(observed), run.defects, warnings, tuple(accepted))


def with_known(
    report: MemoryReport,
    kernel: Kernel,
    known: Known,
    placement: Placement,
    tensors: Tensors | None = None,
    run: Run | None = None,
) -> MemoryReport:
    """A sanitizer's report, with the faults that a list accepts moved to `known`. `run` made it, if a kernel ran."""
    accepted = [each for each in report.faults if is_listed(each, known, kernel, run.objects if run else ())]
    if accepted and run and run.produced_by == "model":
        accepted = [] if _changes_result(run, accepted, {}, None) else accepted
    elif accepted:
        # There is no model run to repeat. A tile's padding is multiplied by zero, so finite values there do no harm.
        finite = all(all_finite(x) for name, x in (tensors or {}).items() if name in _MULTIPLIED)
        reads = [each for each in accepted if each.kind.endswith("_read")]
        accepted = [each for each in accepted if each not in reads or (finite and not _reads_fill(each, placement))]
    return replace(report, faults=tuple(each for each in report.faults if each not in accepted), known=tuple(accepted))


def _reads_fill(finding: Finding, placement: Placement) -> bool:
    """Whether a stray read meets a fill other than zero, such as the NaN of --poison."""
    return bool(placement.fill) and finding.kind in ("gap_read", "out_of_bounds_read", "unwritten_read")


def _leaves_pool(run: Run, finding: Finding) -> bool:
    """Whether a key is read from outside its pool, or a visible one lies there. A repaired kernel would do the same."""
    case = run.case
    if not (finding.real and is_pool(case.problem, finding.tensor)):
        return False
    if finding.kind == "lost_read":
        return bool(without_addresses(case.problem, case.selection).faults)
    return finding.kind == "out_of_bounds_read"


def _is_read(finding: Finding, findings: Iterable[Finding]) -> bool:
    """An `offset_wrap` is also counted by where it lands, which tells whether it reads or writes."""
    if finding.kind != "offset_wrap":
        return finding.kind.endswith("_read")
    return not any(each.kind.endswith("_write") and each.key[1:] == finding.key[1:] for each in findings)


def _changes_result(run: Run, findings: list[Finding], earlier: Tensors, threads: int | None) -> bool:
    """Whether some output has other bits once these stray accesses are repaired."""
    assert run.kernel
    case = run.case
    read_by_backward = {name: x for name, x in run.outputs.items() if name in FORWARD_OUTPUTS} | earlier
    given_d = {"d": earlier["d"]} if "d" in earlier and case.selection.whole else {}
    placement = case.placement
    if any(each.kind == "unwritten_read" for each in findings):
        placement = replace(placement, fill=0)
    for direction, pass_kernel in run.kernel.passes.items():
        if not any(each.stage in pass_kernel.pipeline.guards for each in findings):
            continue
        pipeline = _repaired(pass_kernel.pipeline, findings)
        kernel = replace(run.kernel, passes={direction: pass_kernel._replace(pipeline=pipeline)})
        tensors = case.tensors | read_by_backward if direction == "backward" else case.tensors
        alone = replace(case, pass_=direction, tensors=tensors, placement=placement, per_head={})
        again = model.execute(kernel, alone, Settings(threads=threads), lambda computed: computed | given_d)
        for name in again.outputs.keys() & run.outputs.keys():
            output = run.outputs[name]
            is_output = name in output_names(case.problem, direction)  # and not a tensor that only lies next to one
            rows = rows_of(case.covered(name, output), output.shape) if is_output else ...
            if differs(again.outputs[name][rows], output[rows]).any():
                return True
    return False


def _repaired(pipeline: Forward | Backward, findings: list[Finding]) -> Forward | Backward:
    """The pipeline with each finding's tensor addressed correctly in that finding's launch."""
    for finding in findings:
        guard = pipeline.guards.get(finding.stage, {}).get(finding.tensor)
        if guard:
            pipeline = pipeline.with_guard(finding.stage, finding.tensor, _exact(guard))
    return pipeline


def _exact(guard: Guard) -> Guard:
    """A guard that cannot stray: both coordinates are tested, with 64-bit offsets and the tensor's own strides."""
    tested = replace(guard, rows=True, columns=True, bound=None, lookahead=0, least_rows=0)
    return replace(tested, offset=wide, strides_of=None, assumed=(), row_addresses=None, pages=exact_addresses)
