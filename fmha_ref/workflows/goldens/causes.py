"""Why a golden no longer matches: what has changed in the spec, the kernel, the objects or the model."""

from collections.abc import Collection, Iterable, Mapping

import fmha_ref
from fmha_ref.families.corrections import Correction
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.spec import Spec
from fmha_ref.workflows.goldens.manifest import Golden, Manifest


def model_causes(manifest: Manifest, golden: Golden, now: Kernel, changed: Collection[str]) -> list[str]:
    """For a replay on the model."""
    causes = spec_changes(golden.kernel, str(now))
    reaching = corrections_behind(changed, golden.outputs, now)
    corrections = [correction for correction in reaching if correction.is_after(manifest.made_with)]
    if corrections and not causes and manifest.produced_by == "model":
        causes += map(str, corrections)
        causes.append(f"this pin is from {manifest.made_with}; make the set again with `fmha-ref golden make`")
    causes += _instance_changes(golden, now)
    if not causes and manifest.produced_by != "model":
        causes.append(f"the spec and the kernel are the same: the model disagrees with this {manifest.produced_by} run")
    elif not causes:
        versions = f"made with {manifest.made_with}, checked with {fmha_ref.__version__}"
        causes.append(f"the inputs, the spec and the kernel are the same, so the model itself changed ({versions})")
    return causes + _changes("the model's evidence: ", golden.evidence, now.evidence.to_dict(), ("order", "arithmetic"))


def real_causes(manifest: Manifest, golden: Golden, now: Kernel, objects: Iterable[str]) -> list[str]:
    """For a run of the real kernel. `objects` are the lines on those that changed."""
    causes = [*spec_changes(golden.kernel, str(now)), *_instance_changes(golden, now), *objects]
    if manifest.produced_by == "model":
        causes.append("this golden is the model's own, and the real kernel disagrees with it")
    elif golden.objects and not causes:
        causes.append("the spec and the objects are the same, so their launch changed, or what runs them")
    return causes


def corrections_behind(changed: Collection[str], pinned: Collection[str], kernel: Kernel) -> tuple[Correction, ...]:
    """The corrections that reach the problem. Those of the forward explain nothing if its outputs are the same."""
    forward_is_same = all(name in pinned and name not in changed for name in ("o", "lse"))
    if forward_is_same and "backward" in kernel.passes:
        return kernel.passes["backward"].corrections
    return kernel.corrections


def spec_changes(was: str, now: str) -> list[str]:
    """A line for each part of the spec that differs."""
    old, new = ({"family": s.family, "arch": s.arch, **s.options} for s in (Spec.parse(was), Spec.parse(now)))
    return _changes("the spec's ", old, new, old | new)


def _instance_changes(golden: Golden, now: Kernel) -> list[str]:
    return [
        f"the {direction} kernel was {golden.instances.get(direction)}, and is now {name}"
        for direction, name in now.instances.items()
        if golden.instances.get(direction) != name
    ]


def _changes(subject: str, old: Mapping[str, object], new: Mapping[str, object], keys: Iterable[str]) -> list[str]:
    pairs = {key: (old.get(key, "not set"), new.get(key, "not set")) for key in keys}
    return [f"{subject}{key} was {was}, and is now {now}" for key, (was, now) in pairs.items() if was != now]
