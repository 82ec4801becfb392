"""The flags that say what passes, which `verify`, `diff`, `sanitize` and `sweep` share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from fmha_ref.verify.known import Key, Known

Accept = Annotated[
    list[str] | None, Option(metavar="near|faulty", help="Let this verdict pass too. It may be given twice.")
]


@dataclass(frozen=True)
class KnownFindings:
    """Known findings."""

    known: Annotated[
        Path | None,
        Option(metavar="FILE", help="Accept the memory findings that it lists, unless they change a result."),
    ] = None
    write_known: Annotated[Path | None, Option(metavar="FILE", help="List this run's findings, for --known.")] = None

    def read(self, overwrite: bool, keep: Iterable[str | Path | None]) -> "Known":
        """Also refuses now a --write-known that would fail after the work."""
        from fmha_ref.files.atomic_write import check_output
        from fmha_ref.verify.known import read_known

        if self.write_known:
            check_output(self.write_known, overwrite, keep)
        return read_known(self.known) if self.known else ()

    def write(self, listable: "set[Key]", harmful: "set[Key]", kept: "Known") -> None:
        """With --write-known, list these findings beside those that --known gave."""
        from fmha_ref.atomics.report import in_words
        from fmha_ref.cli.working import say
        from fmha_ref.verify.known import write_known

        if not self.write_known:
            return
        count = write_known(self.write_known, listable, kept)
        say(f"Wrote {self.write_known}, which lists {count} finding{'s' * (count != 1)}.")
        for key in sorted(harmful):
            say(f"Not listed, since it changes a result: {in_words(key)}.")
