"""Replaying goldens on a backend, and saying what changed: the bits, the memory findings and the code objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fmha_ref.backends import interface
from fmha_ref.backends.interface import RUN_OBJECTS, Run, Settings, kernel_of
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import family_of
from fmha_ref.families.spec import Spec
from fmha_ref.files.load import load_case
from fmha_ref.files.plain_files import errors_about
from fmha_ref.problem.case import Case, unsettled_message
from fmha_ref.problem.errors import BadInput, DoesNotBuild, FmhaError, NoKernel, NotModelled
from fmha_ref.problem.printing import shell_line
from fmha_ref.verify.compare import require_outputs
from fmha_ref.verify.known import Key, Known
from fmha_ref.verify.steps import verify_case
from fmha_ref.verify.verdict import UNSETTLED, Policy, memory_verdict
from fmha_ref.workflows.goldens import causes
from fmha_ref.workflows.goldens.faulty import faults_of_run, wrong_outputs
from fmha_ref.workflows.goldens.findings import changed_findings, modelled_findings, new_findings
from fmha_ref.workflows.goldens.manifest import MANIFEST, Golden, Manifest, file_digest, inputs_digest, joint_digest
from fmha_ref.workflows.goldens.objects import changed_objects
from fmha_ref.workflows.goldens.outputs import OutputChanges, digest_changes, only_order_may_differ, tensor_changes
from fmha_ref.workflows.goldens.search import GoldenFiles
from fmha_ref.workflows.grids.point import recipe_of
from fmha_ref.workflows.lost_kernels import lost_kernel
from fmha_ref.workflows.recipe_flags import flags_of, flags_of_sources

# A golden pins bits. Those of a faulty kernel are a golden too, for as long as they stay the same.
_GATE = Policy.of(accept="faulty", strict=True)
_PINS_A_FAULT = "the kernel is faulty on this problem, and this pins its result"


@dataclass(frozen=True)
class Replay:
    """What goldens are run on."""

    kernel: str | None = None  # in place of each case's spec
    backend: str | None = None  # By default the model, or float64 for a set that it made.
    settings: Settings = field(default_factory=Settings)
    known: Known = ()

    def backend_for(self, manifest: Manifest | None) -> str:
        """The backend for a set, or for a case file that no set lists."""
        of_float64 = manifest is not None and manifest.produced_by == "float64"
        if self.backend == "float64" and not of_float64:
            raise BadInput("float64 is no kernel, so it checks only a set that `golden make --backend float64` wrote")
        return self.backend or ("float64" if of_float64 and not self.kernel else "model")

    @property
    def sources(self) -> Sources | None:
        """None unless real code objects run."""
        return self.settings.sources if self.backend in RUN_OBJECTS else None


@dataclass(frozen=True)
class GoldenResult:
    """The verdict on one golden, with what changed and why."""

    label: str
    # As verify's. Also `close`, to a golden of float64; `damaged`, for a file that is not the manifest's; and
    # `refused`, if the case no longer runs.
    verdict: str
    what: tuple[str, ...] = ()
    why: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()  # the outputs that differ
    backend: str = "model"  # what ran now
    produced_by: str | None = None  # what made the golden
    objects: tuple[str, ...] = ()  # a line for each code object that is not the one that made the golden

    @property
    def passed(self) -> bool:
        """Whether the backend still gives the stored result."""
        return self.verdict in ("identical", "legal", "close")

    def __str__(self) -> str:
        details = [*(f"what: {text}" for text in self.what), *(f"why:  {text}" for text in self.why)]
        return "\n    ".join([f"{self.verdict:<10} {self.label}", *details])


def replay_goldens(found: GoldenFiles, replay: Replay) -> Iterator[GoldenResult]:
    """Replay each case that was found."""
    for path, manifest in found.sets.items():
        backend = replay.backend_for(manifest)
        for golden in manifest.cases:
            result = _replay_golden(path, manifest, golden, replay)
            yield replace(result, backend=backend, produced_by=manifest.produced_by)
    for path in found.cases:
        backend = replay.backend_for(None)
        stored = load_case(path)
        yield replace(_replay_file(path, stored, replay), backend=backend, produced_by=stored.evidence)


def _replay_golden(path: Path, manifest: Manifest, golden: Golden, replay: Replay) -> GoldenResult:
    file = path.parent / (f"{golden.name}.safetensors" if manifest.form == "full" else golden.name)
    label = str(file)
    if manifest.form == "compact":
        label = f"{path.parent.name if path.name == MANIFEST else path.stem}/{golden.name}"
    damage = tuple(_damage(path.parent, golden))
    if damage:
        why = "the file changed, not the model. Restore it, or make the set again"
        return GoldenResult(label, "damaged", damage, (why,))

    backend = replay.backend_for(manifest)
    # A resolved spec states a release and a pipeline. A checkout is asked for its own, as `golden make` would.
    spec = replay.kernel or (golden.point["kernel"] if replay.settings.sources.has_checkout else golden.kernel)
    try:
        recipe = replace(recipe_of(golden.point), kernel=spec)
        family_of(Spec.parse(spec))
        if backend == "model":
            kernel_of(recipe)
    except FmhaError as error:
        needs_backend = isinstance(error, NotModelled) and manifest.produced_by != "model"
        advice = ["only the real kernel can replay it: give --backend"] if needs_backend else []
        return GoldenResult(label, "refused", (), (str(error), *advice))

    case = recipe.case() if manifest.form == "compact" else replace(load_case(file), kernel=spec)
    if manifest.form == "compact" and inputs_digest(case) != golden.inputs:
        why = "the point and its seed give other values here: the point was edited, or the generator has a fault"
        return GoldenResult(label, "different", ("the inputs",), (why,))
    try:
        if manifest.produced_by == "float64":
            return _against_float64(label, case, backend, replay)
        if manifest.form == "compact":
            run, bits = _against_digests(case, golden, backend, replay.settings)
        else:
            run, bits = _against_file(file, case, backend, replay)
    except (NoKernel, NotModelled) as error:
        return _refused(label, case, replay, error)
    except DoesNotBuild as error:
        return GoldenResult(label, "refused", (), (str(error),))

    assert run.kernel
    findings = _finding_changes(run, manifest, golden, replay)
    objects = changed_objects(run, replay.settings.sources, golden.objects)
    result = replace(_result(label, bits, findings), objects=objects)
    if result.passed:
        faults = tuple(f"{_PINS_A_FAULT}: {fault}" for fault in golden.faults[:1])
        return replace(result, what=faults or result.what)
    if backend == "model":
        reasons = [*causes.model_causes(manifest, golden, run.kernel, bits.changed), *bits.why]
    else:
        reasons = [*causes.real_causes(manifest, golden, run.kernel, objects), *bits.why]
        reasons.append(_diff_hint(flags_of(recipe), replay))
    return replace(result, why=tuple(dict.fromkeys(reasons)))


def _replay_file(path: Path, stored: Case, replay: Replay) -> GoldenResult:
    """A case file pins no findings, so it is held to those of the model of its own spec."""
    backend = replay.backend_for(None)
    case = replace(stored, kernel=replay.kernel or stored.kernel)
    try:
        run, bits = _against_file(path, case, backend, replay)
    except NoKernel as error:
        return _refused(str(path), case, replay, error)
    assert run.kernel
    is_own_model = backend == "model" and not replay.kernel
    findings = [] if is_own_model else new_findings(run, modelled_findings(stored), replay.known)
    result = _result(str(path), bits, findings)
    if result.passed:
        return result

    why = causes.spec_changes(stored.kernel, str(run.kernel)) if replay.kernel and stored.kernel else []
    if backend != "model":
        hint = _diff_hint([path, *(["--kernel", replay.kernel] if replay.kernel else [])], replay)
        return replace(result, why=(*why, *bits.why, hint))
    # A case file does not say which version wrote it. A set's manifest does.
    corrections = causes.corrections_behind(bits.changed, case.outputs, run.kernel)
    if corrections and stored.evidence == "model" and not why:
        why += [*map(str, corrections), "if an earlier version wrote this file, write it again with `fmha-ref run`"]
    return replace(result, why=(*why, *bits.why))


def _result(label: str, bits: OutputChanges, findings: list[str]) -> GoldenResult:
    if not findings:
        return GoldenResult(label, bits.verdict, bits.what, bits.why, bits.changed)
    changes = bits.what if bits.verdict == "different" else ("the bits match, but the memory findings do not",)
    return GoldenResult(label, "different", (*changes, *findings), bits.why, bits.changed)


def _refused(label: str, case: Case, replay: Replay, error: NoKernel | NotModelled) -> GoldenResult:
    lost = lost_kernel(case, replay.sources, error) if case.kernel and ":" in case.kernel else ""
    return GoldenResult(label, "refused", (lost,) if lost else (), (str(error),))


def _damage(folder: Path, golden: Golden) -> Iterator[str]:
    for name, digest in golden.files.items():
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif file_digest(folder / name) != digest:
            yield f"{name} does not have the manifest's SHA-256"


def _against_file(path: Path, case: Case, backend: str, replay: Replay) -> tuple[Run, OutputChanges]:
    if backend == "model":
        return _verify_file(path, case, replay)
    with errors_about(path):
        require_outputs(case)
        if any(each.kind != "extra" for each in case.unused):
            raise BadInput(unsettled_message(case.unused))
    run = interface.run(_inputs_of(case), backend, replay.settings)
    return run, _device_failure(run) or tensor_changes(case, run.to_case(), replay.settings)


def _verify_file(path: Path, case: Case, replay: Replay) -> tuple[Run, OutputChanges]:
    with errors_about(path):
        found = verify_case(case, replay.settings, _GATE)
    if found.exit_status == UNSETTLED:
        raise BadInput(f"{path}: {found.unsettled_message}")
    run = replace(found.comparison.model, kernel=found.comparison.resolved)
    flags = ["--strict", "--kernel", replay.kernel] if replay.kernel else ["--strict"]
    hint = f"for the diagnosis, run: {shell_line('fmha-ref', 'verify', path, *flags)}"
    if found:
        return run, OutputChanges(found.comparison.verdict, what=(f"{_PINS_A_FAULT}; {hint}",) if found.faults else ())
    changed = tuple(name for name, check in found.tensors.items() if check.unexplained)
    what = [f"{found.tensors[name].name}: {found.tensors[name].summary}" for name in changed]
    what += [f"{name}: {count} elements in the gaps" for name, count in found.overwritten_gaps.items()]
    why = [f"this spec would match: {found.identified}"] if found.identified else []
    return run, OutputChanges("different", changed, tuple(what), (*why, hint))


def _against_digests(case: Case, golden: Golden, backend: str, settings: Settings) -> tuple[Run, OutputChanges]:
    run = interface.run(case, backend, settings)
    bits = _device_failure(run) or digest_changes(golden.outputs, run.to_case().outputs, backend == "model")
    if backend == "model" or not bits.changed or not only_order_may_differ(bits.changed) or run.unstable:
        return run, bits
    try:  # A digest allows no other order of atomic adds. The model may give back the tensors behind it.
        pinned = interface.run(replace(case, kernel=golden.kernel), "model", settings).to_case()
    except (NoKernel, NotModelled):
        return run, bits
    if digest_changes(golden.outputs, pinned.outputs).changed:
        return run, bits
    return run, tensor_changes(pinned, run.to_case(), settings)


def _against_float64(label: str, stored: Case, backend: str, replay: Replay) -> GoldenResult:
    """No kernel gives float64's bits, and their last ones differ between platforms. So close is enough."""
    run = interface.run(_inputs_of(stored), backend, replay.settings)
    failure = _device_failure(run)
    if failure:
        return GoldenResult(label, "different", failure.what)
    if backend != "float64":
        faults = faults_of_run(run, replay.known, replay.settings)
        return GoldenResult(label, "faulty" if faults else "close", tuple(faults))
    if joint_digest(run.to_case().outputs) == joint_digest(stored.outputs):
        return GoldenResult(label, "identical")
    wrong = wrong_outputs(stored)
    return GoldenResult(label, "different" if wrong else "close", tuple(wrong))


def _inputs_of(case: Case) -> Case:
    """The case without its outputs, so that none of them can pass for a result of the run."""
    tensors = {name: x for name, x in case.tensors.items() if name not in case.outputs}
    return replace(case, tensors=tensors, per_head={})


def _device_failure(run: Run) -> OutputChanges | None:
    """What fails a run on a GPU whatever its bits are: a fault, a hang, or an output that varies."""
    if run.produced_by != "hardware":
        return None
    faults = run.memory.faults if run.memory else ()
    if memory_verdict(faults) == "different":
        return OutputChanges("different", what=tuple(fault.title for fault in faults))
    if run.unstable:
        return OutputChanges(
            "different", run.unstable, tuple(f"{name} varies from run to run" for name in run.unstable)
        )
    return None


def _finding_changes(run: Run, manifest: Manifest, golden: Golden, replay: Replay) -> list[str]:
    """Backends see different things. So on another than the set's, only a finding that nothing predicts is a change."""
    earlier: set[Key] = {pin.key for pin in golden.findings or ()}
    if golden.findings is not None and run.produced_by == manifest.produced_by and run.memory:
        return [*new_findings(run, earlier, replay.known), *changed_findings(run, golden.findings, replay.known)]
    if run.produced_by == "model" and not replay.kernel:
        return []
    earlier |= modelled_findings(replace(run.case, kernel=golden.kernel))
    return new_findings(run, earlier, replay.known)


def _diff_hint(subject: Sequence[str | Path], replay: Replay) -> str:
    words = [*subject, "--backend", str(replay.backend), *flags_of_sources(replay.settings.sources)]
    library = ["--library", replay.settings.library] if replay.settings.library else []
    return f"for the diagnosis, run: {shell_line('fmha-ref', 'diff', *words, *library)}"
