"""The `hip` backend: the launch plans on an AMD GPU, between guard regions."""

from collections.abc import Iterator
from dataclasses import replace

from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.hardware import Repeats, spec_for_device, with_pci_id
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.plans.owners import AttentionPlan
from fmha_ref.families.plans.planner import fusing_is_unsure, make_plan
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import DEFAULT_FAMILY, family_named
from fmha_ref.families.spec import Spec
from fmha_ref.gpu.device.device import Device
from fmha_ref.gpu.device.guarded import GuardedRun
from fmha_ref.problem.case import Case
from fmha_ref.problem.tensors import Tensors


def run(case: Case, settings: Settings) -> Run:
    """Run the case's real kernels on the first GPU. After a fault or a hang, no further pass runs."""
    repeats = Repeats(settings.repeat)
    reports = []
    notes: list[str] = []
    with Device("hip") as device:
        spec = Spec.parse(case.kernel) if case.kernel else _default_spec(device.arch, settings.sources)
        spec = spec_for_device(spec, device.name, device.arch, device.compute_units)
        case = replace(case, kernel=str(with_pci_id(spec, device.pci_id)))
        kernel = kernel_of(case, settings.sources)
        for direction in kernel.passes:
            plan = make_plan(kernel, direction, case, settings.sources, repeats.outputs)
            report, failed = _run_plan(device, plan, repeats)
            reports.append(report)
            notes += plan.notes
            if failed:
                break
    notes = [*_notes(device, kernel, case, settings.sources), *kernel.notes, *notes]
    return replace(repeats.result(case, "hip", kernel, notes), audit=lambda: MemoryReport.joined(reports))


def _default_spec(arch: str, sources: Sources) -> Spec:
    plans = family_named(DEFAULT_FAMILY).plans
    options = plans.default_options(sources) if plans else {}
    return Spec(DEFAULT_FAMILY, arch).with_options(**options)


def _run_plan(device: Device, plan: AttentionPlan, repeats: Repeats) -> tuple[MemoryReport, bool]:
    """The report of the first run, with whatever else a later one shows; and whether the device failed."""
    guarded = GuardedRun(device, plan)
    first = guarded.run()
    findings = {(finding.kind, finding.tensor, finding.stage): finding for finding in first.findings}

    def once_more() -> Tensors | None:
        for finding in () if guarded.failed else guarded.run().findings:
            findings.setdefault((finding.kind, finding.tensor, finding.stage), finding)
        return None if guarded.failed else plan.results()

    repeats.add(plan.results(), once_more)
    if not guarded.failed:
        guarded.arena.release()
    return MemoryReport.of(findings.values(), {}, first.sizes), guarded.failed


def _notes(device: Device, kernel: Kernel, case: Case, sources: Sources) -> Iterator[str]:
    yield f"Ran on {device.name} ({device.compute_units} compute units). Guards show stray writes, not stray reads."
    if any(place.base is not None for place in case.placement.tensors.values()):
        yield "A GPU chooses its own addresses: a given base keeps only its alignment and its near neighbours."
    if fusing_is_unsure(kernel, sources):
        yield "The compiler chose this object's fusing. The emulator backend tells whether it is the spec's."
