"""All output passes through here, so that no escape code in a file's name, or in any other text, reaches a terminal."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from fmha_ref.problem.printing import printable


class _Escaping(io.TextIOBase):
    """It offers no `buffer`, so a library cannot write round it."""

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


def plain_stderr() -> TextIO:
    """For the progress bar, which is drawn with escape codes and shows no text of the user's."""
    return sys.stderr.stream if isinstance(sys.stderr, _Escaping) else sys.stderr
