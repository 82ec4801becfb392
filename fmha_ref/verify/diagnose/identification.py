"""Why a dump failed: the other build, or the neighbouring problem, that gives it. This never changes a verdict."""

from dataclasses import dataclass, field, replace
from typing import Any

from fmha_ref.backends.interface import Settings
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import score_total
from fmha_ref.verify.compare import Comparison, compare
from fmha_ref.verify.diagnose.mistakes import suspects
from fmha_ref.verify.resolve.candidates import Build, Kernels, Open, identity_of
from fmha_ref.verify.resolve.confirm import CHEAP, Resolution, Rounds
from fmha_ref.verify.resolve.misses import Replays
from fmha_ref.verify.resolve.sample import Sample, first_blocks, telling_blocks
from fmha_ref.verify.resolve.search import Search
from fmha_ref.verify.verdict import Judgement

MOST_RIVALS = 3


@dataclass(frozen=True)
class Identification:
    """What was tried, and the closest. Only if that `explains` does it give the whole dump."""

    given: str
    builds_tried: int
    mistakes_tried: int = 0
    closest: Comparison | None = field(default=None, repr=False)  # the comparison under another build or a mistake
    pin: str | None = None  # the flags that state the closest build
    mistakes: tuple[str, ...] = ()  # the first is the one under which `closest` ran; the others fit the sample as well
    rivals: tuple[str, ...] = ()  # specs that also give the whole dump
    unconfirmed: tuple[str, ...] = ()  # specs that give the sample, and were not run whole
    looser: str | None = None  # a build that allows the dump only by its wider bound on the order of atomics

    @property
    def explains(self) -> bool:
        return self.closest is not None and self.closest.matches

    @property
    def spec(self) -> str | None:
        """A build that gives the whole dump, for the problem as it is posed."""
        return self.closest.kernel if self.closest and self.explains and not self.mistakes else None

    def to_dict(self) -> dict[str, Any]:
        closest = self.closest and {"kernel": self.closest.kernel, "verdict": self.closest.verdict}
        return {**vars(self), "closest": closest, "explains": self.explains, "spec": self.spec}

    def lines(self) -> list[str]:
        if self.looser and not self.explains:
            return [
                "a build with 16-bit atomics allows these values, but only by its far wider bound, which proves little",
                f"if that is your build, state it: --kernel {self.looser}",
            ]
        if self.closest is None:
            problems = f", and none of {self.mistakes_tried} neighbouring problems," * bool(self.mistakes_tried)
            return [f"none of {self.builds_tried} builds{problems} gives these bits"]
        spec, verdict = self.closest.kernel, self.closest.verdict
        build = _changes(self.given, spec)
        if self.explains:
            outcome = f"gives the whole dump ({verdict})"
        elif verdict == "near":
            outcome = "gives the dump but for last bits (near)"
        else:
            outcome = f"fits a sample best, but {self.closest.unexplained} elements of the dump differ from it"
        if self.mistakes:
            lines = [f"another problem {outcome}: {self.mistakes[0]}" + f"; and the build has {build}" * bool(build)]
            return lines + [f"this fits the sample as well: {text}" for text in self.mistakes[1:]]
        if self.pin and "deterministic" in self.pin:
            build = ", ".join(filter(None, [build, self.pin.split()[-1]]))
        lines = [f"another build {outcome}: {build}", f"its spec: {spec}"] if build else []
        for others, fit in ((self.rivals, "the whole dump"), (self.unconfirmed, "the sample (not run whole)")):
            if others:
                changes = "; or with ".join(_changes(spec, other) for other in others)
                lines.append(f"several builds fit: it also gives {fit} with {changes}")
        return lines


def _changes(given: str, spec: str) -> str:
    old, new = Spec.parse(given), Spec.parse(spec)
    if new.family != old.family:
        return f"the family {new.family}"
    return ", ".join(f"{name}={value}" for name, value in new.options.items() if old.options.get(name) != value)


def identify(case: Case, failed: Resolution, judgement: Judgement, settings: Settings) -> Identification:
    """Try the neighbouring problems, and then the builds that the verdict was not allowed to take."""
    found = judgement.comparison
    result = Identification(found.kernel, failed.builds_tried, looser=failed.looser_allows)
    blocks = tuple(telling_blocks(found))
    if found.verdict == "different" and blocks:
        mistakes, tried = suspects(found, blocks)
        result = replace(result, mistakes_tried=tried)
        if mistakes:
            mistaken = replace(mistakes[0].read(found.case), kernel=found.kernel, call={})
            rounds = Rounds(mistaken, settings, Open.EVERYTHING, mistakes[0].kernel).sample_also(blocks)
            if resolution := rounds.run():
                texts = tuple(dict.fromkeys(each.text for each in mistakes))
                return replace(result, closest=resolution.comparison, mistakes=texts)
    if judgement.policy.open_ is Open.EVERYTHING:
        return result
    wider = Rounds(case, settings, Open.EVERYTHING).run(after=failed)
    assert wider
    result = replace(result, builds_tried=wider.builds_tried, looser=wider.looser_allows)
    if wider.comparison is failed.comparison:
        return result
    result = replace(result, closest=wider.comparison, pin=wider.build.flags(wider.comparison.resolved, case))
    return with_rivals(result, case, wider, settings) if wider.comparison.matches else result


def with_rivals(result: Identification, case: Case, found: Resolution, settings: Settings) -> Identification:
    """With the other builds that give a dump which `found` gives. A large one is not run whole for them."""
    kernel = found.comparison.resolved
    sample = Sample.of(found.comparison.case, found.blocks or first_blocks(case, kernel))
    rivals: dict[Build, Kernel] = {}
    kernels = Kernels(case)
    replays = Replays(sample, kernels)
    replays.in_all(found.build)  # once a build has given a block, one that misses much of it is given up at once
    for candidates, build, _ in Search(replays).fitting(kernels.starts(Open.EVERYTHING)):
        other = kernels.of(build)
        # Fusing patterns that a dump cannot tell apart are no rivals.
        fusing = candidates.builds.fusing_options
        seen = [identity_of(each, its_build, fusing) for its_build, each in ({found.build: kernel} | rivals).items()]
        if build.deterministic == found.build.deterministic and identity_of(other, build, fusing) not in seen:
            rivals[build] = other
        if len(rivals) == MOST_RIVALS:
            break
    if score_total(case) > CHEAP:
        return replace(result, unconfirmed=tuple(map(str, rivals.values())))
    confirmed = []
    for build, other in rivals.items():
        try:
            comparison = compare(build.pose(case), settings, other)
        except FmhaError:  # it lacks one of the dump's outputs
            continue
        if comparison.matches:
            confirmed.append(str(other))
    return replace(result, rivals=tuple(confirmed))
