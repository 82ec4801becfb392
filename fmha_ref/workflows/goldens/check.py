"""Replaying goldens on the model, and saying what changed and why."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import fmha_ref
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.families.corrections import Correction
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.spec import Spec
from fmha_ref.files.load import load_case
from fmha_ref.files.plain_files import errors_about
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.printing import shell_line
from fmha_ref.problem.tensors import Tensors
from fmha_ref.verify.steps import verify_case
from fmha_ref.verify.verdict import UNSETTLED, Policy
from fmha_ref.workflows.goldens.manifest import MANIFEST, Golden, Manifest, file_digest, joint_digest, tensor_digest
from fmha_ref.workflows.goldens.search import GoldenFiles
from fmha_ref.workflows.grids.point import recipe_of

# A golden pins bits. Those of a faulty kernel are a golden too, for as long as they stay the same.
_GATE = Policy.of(accept="faulty", strict=True)


@dataclass(frozen=True)
class GoldenResult:
    """The verdict on one golden, with what changed and why."""

    label: str
    verdict: str  # as verify's; or damaged, for a file that is not the manifest's; or refused, if it no longer runs
    what: tuple[str, ...] = ()
    why: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()  # the outputs that differ

    @property
    def passed(self) -> bool:
        """Whether the model still gives the stored outputs."""
        return self.verdict in ("identical", "legal")

    def __str__(self) -> str:
        details = [*(f"what: {text}" for text in self.what), *(f"why:  {text}" for text in self.why)]
        return "\n    ".join([f"{self.verdict:<10} {self.label}", *details])


def replay_goldens(found: GoldenFiles, kernel: str | None, settings: Settings) -> Iterator[GoldenResult]:
    """Replay each case that was found. `kernel` overrides their specs."""
    for path, manifest in found.sets.items():
        for golden in manifest.cases:
            yield _replay_golden(path, manifest, golden, kernel, settings)
    for path in found.cases:
        yield _replay_file(path, kernel, settings)


def _replay_golden(
    path: Path, manifest: Manifest, golden: Golden, kernel: str | None, settings: Settings
) -> GoldenResult:
    stored = path.parent / (f"{golden.name}.safetensors" if manifest.form == "full" else golden.name)
    label = str(stored)
    if manifest.form == "compact":
        label = f"{path.parent.name if path.name == MANIFEST else path.stem}/{golden.name}"
    damage = tuple(_damage(path.parent, golden))
    if damage:
        why = "the file changed, not the model. Restore it, or make the set again"
        return GoldenResult(label, "damaged", damage, (why,))
    try:
        recipe = replace(recipe_of(golden.point), kernel=kernel or golden.kernel)
        now = kernel_of(recipe)
    except FmhaError as error:
        return GoldenResult(label, "refused", (), (str(error),))

    if manifest.form == "compact":
        case = recipe.case()
        if joint_digest(case.inputs) != golden.inputs:
            why = "the point and its seed give other values here: the point was edited, or the generator has a fault"
            return GoldenResult(label, "different", ("the inputs",), (why,))
        result = _compare_digests(label, golden, run(case, "model", settings).to_case().outputs)
    else:
        result = _replay_file(stored, kernel, settings, in_set=True)
    if result.passed:
        return result
    return replace(result, why=tuple(dict.fromkeys((*_causes(manifest, golden, now, result.changed), *result.why))))


def _replay_file(path: Path, kernel: str | None, settings: Settings, in_set: bool = False) -> GoldenResult:
    case = load_case(path)
    stored_spec = case.kernel
    case = replace(case, kernel=kernel or case.kernel)
    with errors_about(path):
        found = verify_case(case, settings, _GATE)
    if found.exit_status == UNSETTLED:
        raise BadInput(f"{path}: {found.unsettled_message}")
    flags = ["--strict", "--kernel", kernel] if kernel else ["--strict"]
    hint = f"for the diagnosis, run: {shell_line('fmha-ref', 'verify', path, *flags)}"
    if found:
        faulty = f"the kernel is faulty on this problem, and this pins its result; {hint}"
        return GoldenResult(str(path), found.comparison.verdict, (faulty,) if found.faults else ())
    changed = tuple(name for name, check in found.tensors.items() if check.unexplained)
    what = [f"{found.tensors[name].name}: {found.tensors[name].summary}" for name in changed]
    what += [f"{name}: {count} elements in the gaps" for name, count in found.overwritten_gaps.items()]
    why = _spec_changes(stored_spec, found.kernel) if kernel and stored_spec else []
    # A case file does not say which version wrote it. A set's manifest does.
    from_model = case.evidence == "model" and not in_set and not why
    if from_model and (corrections := _corrections_behind(changed, case.outputs, kernel_of(case))):
        why += [*map(str, corrections), "if an earlier version wrote this file, write it again with `fmha-ref run`"]
    why += [f"this spec would match: {found.identified}"] if found.identified else []
    return GoldenResult(str(path), "different", tuple(what), (*why, hint), changed)


def _damage(folder: Path, golden: Golden) -> Iterator[str]:
    for name, digest in golden.files.items():
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif file_digest(folder / name) != digest:
            yield f"{name} does not have the manifest's SHA-256"


def _compare_digests(label: str, golden: Golden, tensors: Tensors) -> GoldenResult:
    outputs = {name: tensor_digest(x) for name, x in tensors.items()}
    order = [*outputs, *golden.outputs]  # as they are computed, so the first is nearest to the cause
    changed = [name for name in dict.fromkeys(order) if golden.outputs.get(name) not in (None, outputs.get(name))]
    if not changed:
        return GoldenResult(label, "identical")
    same = [name for name in golden.outputs if name not in changed]
    what = f"{', '.join(changed)} changed" + (f"; {', '.join(same)} did not" if same else "")
    return GoldenResult(label, "different", (what,), changed=tuple(changed))


def _corrections_behind(changed: Collection[str], pinned: Collection[str], kernel: Kernel) -> tuple[Correction, ...]:
    """The corrections that reach the problem. Those of the forward explain nothing if its outputs are the same."""
    forward_is_same = all(name in pinned and name not in changed for name in ("o", "lse"))
    if forward_is_same and "backward" in kernel.passes:
        return kernel.passes["backward"].corrections
    return kernel.corrections


def _causes(manifest: Manifest, golden: Golden, now: Kernel, changed: Collection[str]) -> list[str]:
    causes = _spec_changes(golden.kernel, str(now))
    reaching = _corrections_behind(changed, golden.outputs, now)
    corrections = [correction for correction in reaching if correction.is_after(manifest.made_with)]
    if corrections and not causes and manifest.produced_by == "model":
        causes += map(str, corrections)
        causes.append(f"this pin is from {manifest.made_with}; make the set again with `fmha-ref golden make`")
    for direction, name in now.instances.items():
        was = golden.instances.get(direction)
        if was != name:
            causes.append(f"the {direction} kernel was {was}, and is now {name}")
    if not causes and manifest.produced_by != "model":
        causes.append(f"the spec and the kernel are the same: the model disagrees with this {manifest.produced_by} run")
    elif not causes:
        versions = f"made with {manifest.made_with}, checked with {fmha_ref.__version__}"
        causes.append(f"the inputs, the spec and the kernel are the same, so the model itself changed ({versions})")
    return causes + _changes("the model's evidence: ", golden.evidence, now.evidence.to_dict(), ("order", "arithmetic"))


def _spec_changes(was: str, now: str) -> list[str]:
    old, new = ({"family": s.family, "arch": s.arch, **s.options} for s in (Spec.parse(was), Spec.parse(now)))
    return _changes("the spec's ", old, new, old | new)


def _changes(subject: str, old: Mapping[str, object], new: Mapping[str, object], keys: Iterable[str]) -> list[str]:
    pairs = {key: (old.get(key, "not set"), new.get(key, "not set")) for key in keys}
    return [f"{subject}{key} was {was}, and is now {now}" for key, (was, now) in pairs.items() if was != now]
