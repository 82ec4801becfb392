"""The flags that say what passes, which `verify`, `diff`, `sanitize` and `sweep` share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fmha_ref.cli.flags import OverwriteFlag
from fmha_ref.cli.terminal import say

if TYPE_CHECKING:
    from fmha_ref.atomics.report import Finding
    from fmha_ref.verify.known import Key, Known
    from fmha_ref.verify.verdict import Policy

AcceptFlag = Annotated[
    list[str] | None, Option(metavar="near|faulty", help="Let this verdict pass too. Give the flag twice for both.")
]
KnownFlag = Annotated[
    Path | None, Option(metavar="FILE", help="Accept the findings that FILE lists, unless they change a result.")
]


@dataclass(frozen=True)
class KnownFlags:
    """Known memory findings."""

    known: KnownFlag = None
    write_known: Annotated[Path | None, Option(metavar="FILE", help="Save this run's findings, for --known.")] = None

    def read(self, overwrite: bool, keep: Iterable[str | Path | None]) -> "Known":
        """The findings that --known lists. A --write-known that would fail after the work is refused now."""
        from fmha_ref.files.atomic_write import check_output
        from fmha_ref.verify.known import read_known

        if self.write_known:
            check_output(self.write_known, overwrite, keep)
        return read_known(self.known)

    def write(
        self, listable: "set[Key]", harmful: "set[Key]", kept: "Known", findings: "Iterable[Finding]" = ()
    ) -> None:
        """With --write-known, list these findings beside those that --known gave."""
        from fmha_ref.atomics.report import in_words
        from fmha_ref.verify.known import write_known

        if not self.write_known:
            return
        count = write_known(self.write_known, listable, kept, findings)
        say(f"Wrote {self.write_known}, which lists {count} {'finding' if count == 1 else 'findings'}.")
        for key in sorted(harmful):
            say(f"Not listed, since it changes a result: {in_words(key)}.")


@dataclass(frozen=True)
class VerdictFlags(KnownFlags):
    """The verdict and its report."""

    identify: Annotated[
        bool, Option("--identify", help="Pass if any build gives these bits, even one that --kernel rules out.")
    ] = False
    accept: AcceptFlag = None
    report: Annotated[Path | None, Option(metavar="OUT.html", help="Write a page with heat maps.")] = None
    overwrite: OverwriteFlag = False

    def policy(self, strict: bool, inputs: list[str | Path | None]) -> "Policy":
        """What these flags let pass. A --report that would fail after the work is refused now."""
        from fmha_ref.verify.verdict import Policy

        if self.report:
            from fmha_ref.verify.report.page import check_report

            check_report(self.report, self.overwrite, [*inputs, self.known, self.write_known])
        return Policy.of(self.accept, self.identify, strict, self.read(self.overwrite, inputs))
