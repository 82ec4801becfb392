"""A review's result, as text, JSON, JUnit XML and Markdown."""

import re
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal

from fmha_ref.problem.printing import first_of, printable
from fmha_ref.verify.verdict import FAILED, PASSED, UNSETTLED
from fmha_ref.workflows.junit import JunitTest, junit_xml
from fmha_ref.workflows.review.trial import Outcome

_MOST_NAMES = 6  # in a line of text. The JSON has all
_MOST_REASONS = 3


@dataclass(frozen=True)
class Regression:
    """One way in which HEAD is worse."""

    kind: str
    kernel: str  # with its GPU; empty if it is no single kernel's
    reasons: tuple[str, ...]
    problem: str = ""  # the flags of the smallest problem that shows it
    command: str = ""  # that shows it again

    @property
    def title(self) -> str:
        """Its kind and its kernel."""
        return f"{self.kind}: {self.kernel}" if self.kernel else self.kind

    @property
    def details(self) -> str:
        """What happens, and how to see it again."""
        more = len(self.reasons) - _MOST_REASONS
        lines = [*self.reasons[:_MOST_REASONS], *([f"and {more} more"] if more > 0 else [])]
        if self.kind == "other bits":
            lines.append("It is within rounding of float64. If the new bits are meant, give --accept near.")
        return "\n".join(lines + ([f"To see it again: {self.command}"] if self.command else []))


@dataclass
class KernelReport:
    """What was run of one touched kernel."""

    title: str
    through: str  # the changed files or rows that reach it
    planned: int  # problems
    ran: list[str] = field(default_factory=list)  # the edges, by name
    unfit: int = 0  # edges for which the kernel takes no problem
    both_wrong: list[str] = field(default_factory=list)  # edges on which BASE is wrong too
    mends: list[str] = field(default_factory=list)  # BASE's faults that HEAD lacks
    not_run: dict[str, str] = field(default_factory=dict)  # by edge, the reason
    is_worse: bool = False
    seconds: float = 0

    def add(self, edge: str, outcome: Outcome | None, seconds: float) -> None:
        """Note the outcome of one problem, or that there was none."""
        self.seconds += seconds
        if outcome is None:
            self.unfit += 1
        elif outcome.status in ("not run", "unchecked"):
            self.not_run[edge] = outcome.reasons[0]
        else:
            self.ran.append(edge)
            if outcome.status == "both wrong":
                self.both_wrong.append(f"{edge} (only HEAD has {outcome.reasons[0]})" if outcome.reasons else edge)
            elif outcome.status == "mended":
                self.mends += [each for each in outcome.reasons if each not in self.mends]

    @property
    def cannot_run(self) -> str:
        """The reason, if several problems were tried and none ran."""
        return next(iter(self.not_run.values())) if len(self.not_run) > 1 and not self.ran else ""

    @property
    def is_whole(self) -> bool:
        """Whether the time allowed all its problems."""
        return self.is_worse or len(self.ran) + self.unfit + len(self.not_run) >= self.planned

    @property
    def line(self) -> str:
        """For the progress."""
        return f"{self.title}: {len(self.ran)} problems"


@dataclass
class Review:
    """What a review found, what it covered, and what not."""

    backend: str
    budget: float
    files: list[str] = field(default_factory=list)  # the changed ones that kernels or dispatch are made from
    not_run: list[str] = field(default_factory=list)  # the other changed files that may matter
    calls: int = 0  # whose dispatch was compared
    kernels: list[KernelReport] = field(default_factory=list)
    regressions: list[Regression] = field(default_factory=list)
    # The first fault that needs addresses 2 GiB apart, in a kernel that mends one on an ordinary problem.
    trades: list[Regression] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # why a part of HEAD that should have been checked was not
    notes: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def verdict(self) -> Literal["worse", "not checked", "no worse"]:
        """`not checked` if something kept HEAD from being judged, or it has touched kernels and none ran."""
        if self.regressions:
            return "worse"
        nothing_ran = self.kernels and not any(each.ran for each in self.kernels)
        return "not checked" if self.unchecked or nothing_ran else "no worse"

    @property
    def exit_status(self) -> int:
        """What `review` exits with."""
        return {"worse": FAILED, "not checked": UNSETTLED, "no worse": PASSED}[self.verdict]

    @property
    def headline(self) -> str:
        """The verdict in words."""
        if self.verdict == "worse":
            counts = Counter(each.kind for each in self.regressions)
            return f"HEAD is worse ({', '.join(f'{kind}: {count}' for kind, count in counts.items())})"
        if self.verdict == "not checked":
            return "not checked: " + ("some of the change could not be judged" if self.unchecked else "no kernel ran")
        if self.trades:
            return "no worse on ordinary problems, where it mends a fault; but it has a new one past 2 GiB"
        if not self.kernels:
            return "no worse: the change reaches no kernel that can be run here"
        return "no worse, in what was covered"

    def coverage(self) -> str:
        """What was covered, and what not."""
        started = [each for each in self.kernels if each.ran]
        problems = sum(len(each.ran) for each in started)
        ran = f"{problems} problems on {len(started)} of {len(self.kernels)} touched kernels"
        lines = [("changed", first_of(self.files, _MOST_NAMES) or "no file that kernels or dispatch are made from")]
        if self.calls:
            lines.append(
                ("covered", f"the dispatch of {self.calls:,} calls; {ran}, on {self.backend}, in {self.seconds:.0f} s")
            )
        if mends := list(dict.fromkeys(fault for each in self.kernels for fault in each.mends)):
            lines.append(("mended", first_of(mends, _MOST_NAMES)))
        if edges := list(dict.fromkeys(edge for each in self.kernels for edge in each.both_wrong)):
            lines.append(("wrong in BASE too", first_of(edges, _MOST_NAMES)))
        lines += [("not checked", text) for text in list(dict.fromkeys(self.unchecked))[:_MOST_REASONS]]
        lines += [("left out", text) for text in self._left_out()]
        if self.not_run:
            lines.append(("changed, not run", first_of(self.not_run, _MOST_NAMES)))
        lines += [("note", note) for note in list(dict.fromkeys(self.notes))[:_MOST_NAMES]]
        return "\n".join(f"{heading}: {text}" for heading, text in lines)

    def _left_out(self) -> list[str]:
        cause = (
            "after the first regressions (--keep-going)" if self.regressions else f"in {self.budget:.0f} s (--budget)"
        )
        groups = {
            f"not started {cause}": [x.title for x in self.kernels if not (x.ran or x.not_run or x.is_whole)],
            f"not finished {cause}": [x.title for x in self.kernels if x.ran and not x.is_whole],
        }
        for each in self.kernels:
            for reason in dict.fromkeys(each.not_run.values()):
                groups.setdefault(reason if each.cannot_run else f"some problems, since {reason}", []).append(
                    each.title
                )
        texts = [f"{first_of(titles, 2)}: {reason}" for reason, titles in groups.items() if titles]
        return texts[:_MOST_NAMES] + [f"and for {len(texts) - _MOST_NAMES} more reasons"] * (len(texts) > _MOST_NAMES)

    def __str__(self) -> str:
        parts = [f"{each.title}\n{textwrap.indent(each.details, '  ')}" for each in self.regressions + self.trades]
        return "\n\n".join([*parts, self.coverage(), f"verdict: {self.headline}"])

    def to_dict(self) -> dict[str, object]:
        """What `review --json` prints."""
        kernels = [asdict(each) | {"is_whole": each.is_whole} for each in self.kernels]
        return {"verdict": self.verdict, "passed": self.exit_status == PASSED, **asdict(self), "kernels": kernels}

    def junit(self) -> bytes:
        """A test for each regression and for each other kernel, and one that says what was covered."""
        tests = [
            JunitTest(x.title, "regression", 0, "fail", x.reasons[0].partition("\n")[0], x.details)
            for x in self.regressions
        ]
        for each in self.kernels:
            if each.ran and not each.is_worse:
                tests.append(JunitTest(each.title, "kernel", each.seconds, "pass"))
            elif not each.is_worse:
                tests.append(JunitTest(each.title, "kernel", 0, "skip", each.cannot_run or "left out"))
        status: Literal["error", "pass"] = "error" if self.verdict == "not checked" else "pass"
        return junit_xml("review", [*tests, JunitTest("coverage", "review", 0, status, self.headline, str(self))])

    def markdown(self) -> str:
        """For a pull request. All that comes from the checkouts is in code blocks."""
        parts = [f"## fmha-ref review: {self.headline}"]
        for each in self.regressions + self.trades:
            parts += [
                f"### {each.kind.capitalize()}",
                _code_block("\n".join(filter(None, (each.kernel, each.details)))),
            ]
        return "\n\n".join([*parts, "### Coverage", _code_block(self.coverage())]) + "\n"


def _code_block(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{printable(text)}\n{fence}"
