"""All output passes through here, so that no escape code in a file's name, or in any other text, reaches a terminal."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from fmha_ref.problem.printing import printable


class _Escaping(io.TextIOBase):
    """A stream that writes control characters as text. It has no `buffer`, so a library cannot bypass it."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream or io.StringIO()  # None if the shell closed it

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding or "utf-8"

    def write(self, text: str) -> int:
        self.stream.write(printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        if not self.stream.closed:
            self.stream.flush()

    def isatty(self) -> bool:
        return self.stream.isatty()

    def fileno(self) -> int:
        return self.stream.fileno()


@contextmanager
def escaping_output() -> Iterator[None]:
    """Within the block, stdout and stderr show control characters as text."""
    with redirect_stdout(cast(TextIO, _Escaping(sys.stdout))), redirect_stderr(cast(TextIO, _Escaping(sys.stderr))):
        yield


def say(text: str) -> None:
    """Print to stderr, so that stdout holds only the command's result."""
    print(text, file=sys.stderr)


@contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Callable[[float], None] | None]:
    """Gives a function that takes the share of the work that is done, or None if stderr is no terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    # The bar is drawn with escape codes, and shows no text of the user's.
    unescaped = sys.stderr.stream if isinstance(sys.stderr, _Escaping) else sys.stderr
    bar = Progress(console=Console(file=unescaped), transient=True, redirect_stdout=False)
    with bar, escaping_output():  # the bar puts a stream of its own in place of stderr
        task = bar.add_task("", total=1)
        yield lambda share: bar.update(task, completed=share)
