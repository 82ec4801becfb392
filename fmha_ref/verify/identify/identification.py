"""From a failed comparison to the build or the mistake that gives the whole dump."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from fmha_ref.backends.interface import Settings
from fmha_ref.kernels.spec import Spec
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import score_total
from fmha_ref.verify.compare import compare
from fmha_ref.verify.identify.builds import Candidate, Search, differences
from fmha_ref.verify.identify.mistakes import Mistake, suspects
from fmha_ref.verify.identify.options import KNOWN_FUSING
from fmha_ref.verify.identify.sample import Sample, choose_blocks
from fmha_ref.verify.replay import Replayer
from fmha_ref.verify.verdicts import TensorCheck, Verification

CHEAP = 2**22  # scores, up to which whole runs are not rationed
MOST_ROUNDS = 6
MOST_RIVALS = 3
_LAST_BITS = 0.02  # the share of a 16-bit output that other last bits of LSE change, at most


@dataclass(frozen=True)
class Identification:
    """What was tried, and the closest. Only if that `explains` does it give the whole dump."""

    given: str
    builds_tried: int
    mistakes_tried: int
    closest: Verification | None = field(default=None, repr=False)  # the comparison under another build or a mistake
    mistakes: tuple[str, ...] = ()  # the first is the one under which `closest` ran; the others fit the sample as well
    rivals: tuple[str, ...] = ()  # specs that also give the whole dump
    unconfirmed: tuple[str, ...] = ()  # specs that give the sample, and were not run whole

    @property
    def explains(self) -> bool:
        return self.closest is not None and self.closest.verdict in ("identical", "legal")

    @property
    def spec(self) -> str | None:
        """Another build that gives the whole dump, for the problem as it is posed."""
        return self.closest.kernel if self.closest and self.explains and not self.mistakes else None

    def to_dict(self) -> dict[str, Any]:
        closest = self.closest and {"kernel": self.closest.kernel, "verdict": self.closest.verdict}
        return {**vars(self), "closest": closest, "explains": self.explains, "spec": self.spec}

    def lines(self) -> list[str]:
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
            outcome = f"fits a sample best, but {_unexplained(self.closest)} elements of the dump differ from it"
        if self.mistakes:
            lines = [f"another problem {outcome}: {self.mistakes[0]}" + f"; and the build has {build}" * bool(build)]
            return lines + [f"this fits the sample as well: {text}" for text in self.mistakes[1:]]
        lines = [f"another build {outcome}: {build}", f"its spec: {spec}"]
        if self.unconfirmed and not self.explains:
            change = _changes(spec, self.unconfirmed[0])
            return [*lines, f"with {change} it gives a sample of the rest too: --identify runs that whole"]
        for others, fit in (
            (self.rivals, "gives the whole dump"),
            (self.unconfirmed, "gives the sample (not run whole)"),
        ):
            if others:
                lines.append(
                    f"several builds fit: it also {fit} with " + "; or with ".join(_changes(spec, x) for x in others)
                )
        return lines


def _changes(given: str, spec: str) -> str:
    changed = differences(Spec.parse(given), Spec.parse(spec))
    return f"the family {changed['family']}" if "family" in changed else ", ".join(map("=".join, changed.items()))


def identify(found: Verification, settings: Settings, insist: bool = False) -> Identification:
    """Search on a sample, and confirm on the whole. What a confirmation finds wrong joins the sample.

    Unless asked to `insist`, a large problem is run whole only once more.
    """
    blocks, given = choose_blocks(found), Spec.parse(found.kernel)
    cheap, case = score_total(found.case) <= CHEAP, found.case
    sample = Sample(found, tuple(blocks), Replayer.of(found))
    mistakes, mistakes_tried = suspects(sample) if found.verdict == "different" and blocks else ([], 0)
    mistake = mistakes[0] if mistakes else Mistake()
    result = Identification(found.kernel, 0, mistakes_tried)
    # Without `o`, no sample shows the forward's build, though the backward depends on it. Only whole runs can tell.
    blind = "o" not in case.tensors and "backward" in sample.directions
    # Likewise `o` in 16 bits may hide the forward's fusing, which reaches the gradients through LSE.
    unseen = "lse" not in case.tensors and "backward" in sample.directions
    current, run_whole = found, set() if mistakes else {given}

    def whole(spec: Spec) -> Verification | None:
        run_whole.add(spec)
        try:
            return compare(replace(mistake.read(case), kernel=str(spec)), settings, mistake.kernel(case, spec))
        except FmhaError:  # such as a kernel that lacks one of the dump's outputs
            return None

    for round_ in range(MOST_ROUNDS) if blocks else ():
        if mistakes or current is not found:
            sample = Sample(current, tuple(blocks), Replayer.of(current, mistake.read(case)))
        search, start = Search(sample, mistake), Spec.parse(current.kernel)
        if round_ and not (cheap or insist):
            fitting = [each.spec for each in search.best(start, blind, from_given=True) if not each.missed]
            return replace(result, unconfirmed=tuple(str(spec) for spec in fitting[:1] if spec != start))
        # A mistake that fits as it is needs no other build.
        own = search.best(start, coarse=True, from_given=True) if mistakes and current is found else []
        best = own if own and not own[0].missed else search.best(given, coarse=blind)
        candidates = [each for each in best if each.spec not in run_whole]
        result = replace(result, builds_tried=max(result.builds_tried, len(search.tried)))
        forced = blind or (mistakes and current is found)
        worth = candidates and (forced or _progress(search, start, candidates[0], insist))
        latest = whole(candidates[0].spec) if worth else None
        if unseen and (cheap or insist) and not (latest and latest.passed):
            latest = _best_forward(latest or current, whole, run_whole)
        if latest is None or latest is current:
            break
        if (mistakes and result.closest is None) or _unexplained(latest) < _unexplained(result.closest or found):
            result = replace(result, closest=latest, mistakes=tuple(dict.fromkeys(each.text for each in mistakes)))
        if latest.passed:
            others = [each.spec for each in candidates[1:] if not (each.missed or mistakes)][:MOST_RIVALS]
            if not cheap:
                return replace(result, unconfirmed=tuple(map(str, others)))
            return replace(result, rivals=tuple(str(spec) for spec in others if (run := whole(spec)) and run.passed))
        if not (cheap or insist) and (mistakes or result.closest is not latest):
            break
        current, blocks = latest, list(dict.fromkeys([*choose_blocks(latest), *blocks]))
    return result


def _best_forward(start: Verification, whole: Callable[[Spec], Verification | None], done: set[Spec]) -> Verification:
    """The known fusing of the forward that leaves least unexplained, where all that is left may be last bits."""
    best, spec = start, Spec.parse(start.kernel)
    if "rescale_fma" not in spec.options or any(x.unexplained > x.elements * _LAST_BITS for x in _cast(start)):
        return start
    for other in (spec.with_options(**change) for change in KNOWN_FUSING):
        if not best.passed and other not in done and (found := whole(other)):
            best = min(best, found, key=_unexplained)
    return best


def _cast(found: Verification) -> list[TensorCheck]:
    return [check for name, check in found.tensors.items() if found.got[name].itemsize < 4]


def _unexplained(found: Verification) -> int:
    return sum(check.unexplained for check in found.tensors.values())


def _progress(search: Search, start: Spec, best: Candidate, insist: bool) -> bool:
    """Whether a candidate is worth a whole run: it fits, or it mends a block that was very wrong and spoils none."""
    if not best.missed:
        return True
    sample = search.sample
    before = {
        way: [
            float(x.mean()) for x in sample.misses(search.mistake.kernel(sample.found.case, start).halves[way].pipeline)
        ]
        for way in best.shares
    }
    pairs = [pair for way in before for pair in zip(before[way], best.shares[way], strict=False)]
    # Without the dump's own o and lse, the backward of the sample starts from those of the last whole run.
    borrowed = not {"o", "lse"} <= sample.found.case.tensors.keys() and "forward" in before
    mended = borrowed and any(before["forward"]) and not any(best.shares["forward"])
    # A sample does not follow stray stores, so another family is worth a run if it is closer at all.
    closer = best.spec.family != start.family and sum(new - old for old, new in pairs) < 0
    # Under other last bits the right build mends no block, and only misses less.
    closer |= insist and sum(new for _, new in pairs) < 0.9 * sum(old for old, _ in pairs)
    spoils = any(new > 0.1 and old < new / 5 for old, new in pairs)
    return mended or (not spoils and (closer or any(old > 0.1 and new < old / 5 for old, new in pairs)))
