"""Why a dump failed: the other build, or the similar problem, that gives it."""

from dataclasses import dataclass, field, replace

from fmha_ref.backends.interface import Settings
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import score_total
from fmha_ref.verify.compare import Comparison, compare
from fmha_ref.verify.diagnose.mistakes import suspects
from fmha_ref.verify.resolve.candidates import Candidate, Candidates, Open
from fmha_ref.verify.resolve.confirm import SMALL_DUMP, Resolution, Resolver
from fmha_ref.verify.resolve.sample import DumpSample, failed_blocks, first_blocks
from fmha_ref.verify.resolve.search import Scoreboard, Search
from fmha_ref.verify.verdict import Judgement

_MOST_RIVALS = 3


@dataclass(frozen=True)
class Identification:
    """The builds and the mistakes that were tried on a dump, and the one that came closest."""

    given: str  # the spec that the verdict is about
    builds_tried: int
    mistakes_tried: int = 0
    closest: Comparison | None = field(default=None, repr=False)  # the comparison under another build or a mistake
    pin: str | None = None  # the flags that state the closest build
    mistakes: tuple[str, ...] = ()  # the first is the one under which `closest` ran; the others fit the sample as well
    rivals: tuple[str, ...] = ()  # specs that also give the whole dump
    unconfirmed: tuple[str, ...] = ()  # specs that give the sample, and were not run on the whole dump
    looser: str | None = None  # a build that allows the dump only by its wider bound on the order of atomics

    @property
    def explains(self) -> bool:
        """Whether the closest build or mistake gives the whole dump."""
        return self.closest is not None and self.closest.matches

    @property
    def spec(self) -> str | None:
        """A build that gives the whole dump without any mistake."""
        return self.closest.kernel if self.closest and self.explains and not self.mistakes else None

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        closest = self.closest and {"kernel": self.closest.kernel, "verdict": self.closest.verdict}
        return {**vars(self), "closest": closest, "explains": self.explains, "spec": self.spec}

    def lines(self) -> list[str]:
        """The `cause` lines of a diagnosis."""
        if self.looser and not self.explains:
            return [
                "a build with 16-bit atomics allows these values, but only by its far wider bound, which proves little",
                f"if that is your build, state it: --kernel {self.looser}",
            ]
        if self.closest is None:
            problems = f", and none of {self.mistakes_tried} similar problems," if self.mistakes_tried else ""
            return [f"none of {self.builds_tried} builds{problems} gives these bits"]
        spec = self.closest.kernel
        build = _changes(self.given, spec)
        if self.explains:
            outcome = f"reproduces the whole dump ({self.closest.verdict})"
        elif self.closest.verdict == "near":
            outcome = "reproduces the dump except for its last bits (near)"
        else:
            outcome = f"comes closest, though {self.closest.unexplained} elements still differ"
        if self.mistakes:
            also = f"; and the build has {build}" if build else ""
            others = [f"this fits the sample as well: {text}" for text in self.mistakes[1:]]
            return [f"another problem {outcome}: {self.mistakes[0]}{also}", *others]
        if self.pin and "deterministic" in self.pin:
            build = ", ".join(filter(None, [build, self.pin.split()[-1]]))
        lines = [f"another build {outcome}: {build}", f"its spec: {spec}"] if build else []
        for specs, fit in ((self.rivals, "the whole dump"), (self.unconfirmed, "the sample (not run whole)")):
            if specs:
                changes = "; or with ".join(_changes(spec, other) for other in specs)
                lines.append(f"several builds fit: {fit} is also reproduced with {changes}")
        return lines


def _changes(given: str, spec: str) -> str:
    old = Spec.parse(given)
    new = Spec.parse(spec)
    if new.family != old.family:
        return f"the family {new.family}"
    return ", ".join(f"{name}={value}" for name, value in new.options.items() if old.options.get(name) != value)


def identify(case: Case, failed: Resolution, judgement: Judgement, settings: Settings) -> Identification:
    """Try the common mistakes, and then the builds that the verdict was not allowed to take."""
    comparison = judgement.comparison
    result = Identification(comparison.kernel, failed.builds_tried, looser=failed.looser_allows)
    blocks = failed_blocks(comparison)
    if comparison.verdict == "different" and blocks:
        mistakes, tried = suspects(comparison, blocks)
        result = replace(result, mistakes_tried=tried)
        if mistakes:
            mistaken = replace(mistakes[0].alter_case(comparison.case), kernel=comparison.kernel, call={})
            candidates = Candidates(mistaken, Open.EVERYTHING, mistakes[0].kernel)
            if resolution := Resolver(candidates, settings, blocks).find():
                texts = tuple(dict.fromkeys(each.text for each in mistakes))
                return replace(result, closest=resolution.comparison, mistakes=texts)
    if judgement.policy.open_ is Open.EVERYTHING:
        return result  # every build has been tried already
    wider = Resolver(failed.candidates.widened(), settings).improve_on(failed)
    result = replace(result, builds_tried=wider.builds_tried, looser=wider.looser_allows)
    if wider.comparison is failed.comparison:
        return result
    result = replace(result, closest=wider.comparison, pin=wider.pin(case))
    return with_rivals(result, case, wider, settings) if wider.comparison.matches else result


def with_rivals(result: Identification, case: Case, found: Resolution, settings: Settings) -> Identification:
    """Add the other builds that give the same dump as `found`. A large dump is only sampled for them."""
    candidates = found.candidates.widened()
    blocks = found.blocks or first_blocks(case, found.comparison.resolved)
    scores = Scoreboard(DumpSample(found.comparison.case, blocks), candidates)
    scores.in_all(found.build)  # once a build has given a block, any that misses much of it is dropped at once
    # Patterns of fusing that a dump cannot tell apart do not count as rivals.
    seen = {candidates.identity(found.build, with_fusing=False)}
    version = found.comparison.resolved.spec.options.get("version")
    rivals: list[Candidate] = []
    for candidate in Search(scores).fitting():
        identity = candidates.identity(candidate, with_fusing=False)
        if candidate.deterministic == found.build.deterministic and identity not in seen:
            seen.add(identity)
            rivals.append(candidates.in_each_release(candidate).get(version, candidate))
        if len(rivals) == _MOST_RIVALS:
            break
    # One other release of the same kernel is named too. It needs no run.
    others = [each for name, each in candidates.in_each_release(found.build).items() if name != version]
    confirmed = [str(candidates.kernel(each)) for each in others[:1]]
    if score_total(case) > SMALL_DUMP:
        unconfirmed = tuple(str(candidates.kernel(rival)) for rival in rivals)
        return replace(result, rivals=tuple(confirmed), unconfirmed=unconfirmed)
    for rival in rivals:
        try:
            comparison = compare(rival.applied_to(case), settings, candidates.kernel(rival))
        except FmhaError:  # it lacks one of the dump's outputs
            continue
        if comparison.matches:
            confirmed.append(comparison.kernel)
    return replace(result, rivals=tuple(confirmed))
