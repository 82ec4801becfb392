"""One message, with the file's name, for whatever goes wrong while a file is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fmha_ref.problem.errors import BadInput, FmhaError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        if not path.is_file():  # a pipe or a device would block, or never end
            raise BadInput("it is not a file" if path.exists() else "there is no such file")
        if not path.stat().st_size:
            raise BadInput("the file is empty")
        yield
    except FmhaError as error:
        raise type(error)(f"{path}: {error}") from error
    except OSError as error:
        raise BadInput(f"{path}: cannot read it: {error.strerror or error}") from error
    except MemoryError as error:
        raise BadInput(f"{path}: it does not fit in this machine's memory") from error
