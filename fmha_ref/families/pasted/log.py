"""Reads the elements that CK's runners, and AITER's copies of them, print when an output misses their reference."""

import codecs
import contextlib
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fmha_ref.families.pasted.reader import looks_like_command
from fmha_ref.problem.problem import Problem

# The runner's name for each output that it compares.
_TENSORS = {"OUT": "o", "LSE": "lse", "QGrad": "dq", "KGrad": "dk", "VGrad": "dv", "BiasGrad": "dbias"}
_NUMBER = r"-?(?:nan|inf|\d+(?:\.\d*)?(?:e[-+]\d+)?)"
_ELEMENT = re.compile(
    rf"(?P<label>{'|'.join(_TENSORS)})(?: Error:)? Incorrect results!\s*"
    r"out\[(?P<index>\d{1,18})\] != ref\[(?P=index)\]: "
    rf"(?P<output>{_NUMBER}) != (?P<reference>{_NUMBER})(?![\w.])"
)
_HEADING = re.compile(r"\[(\w+)\|(batch|group)\|[a-z-]+\] b:(\d+), h:(\d+)/(\d+), s:(\d+)/(\d+)\S*, d:(\d+)/(\d+).*")
_BATCH = re.compile(r"mismatch found at batch: (\d{1,9})")
# One of these is in every log. They are long enough not to occur by chance in a raw dump, which may have no byte of 0.
_MARKS = ("] != ref[", "|batch|", "|group|")
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033)\[[0-9;?]*[A-Za-z]")
_TIMESTAMP = re.compile(r"^(?:[^\t]*\t){0,2}\W?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S*\s?")
# A build's lines name the program too. A command has a flag of a runner, or follows a shell's prompt.
_RUNS_PROGRAM = re.compile(r"\s-\w+=|(?:^|\s)(?:\++|\S*[$#])\s+\S+\s*$")


class PrintedElement(NamedTuple):
    """One element that the runner found too far from its reference."""

    tensor: str
    place: int  # in one sequence's [head, row, column], whatever the layout
    output: float
    reference: float


@dataclass
class LoggedRun:
    """What a log has of one run of a program, up to the first sequence that it names as wrong."""

    line: int  # where it starts
    command: str | None = None
    heading: str = ""  # the runner's own summary, which ends with the kernels' names if -kname=1 is given
    elements: list[PrintedElement] = field(default_factory=list)
    batch: int | None = None  # The runner names it after the elements, so a log that is cut short lacks it.
    unread: int = 0  # lines about other tensors, or that are cut short

    def fits(self, problem: Problem) -> bool:
        """Whether the heading, if the run has one, has this problem's type and shape."""
        found = _HEADING.match(self.heading)
        if not found:
            return True
        precision, mode, *numbers = found.groups()
        shape = [problem.batch, problem.heads, problem.kv_heads, problem.seqlens_q[0], problem.seqlens_k[0]]
        same_shape = list(map(int, numbers)) == [*shape, problem.hdim_q, problem.hdim_v]
        return same_shape and precision.startswith(problem.dtype) and (mode == "group") == problem.varlen


def is_log(path: Path) -> bool:
    """Whether this is a text file with a runner's output."""
    with contextlib.suppress(OSError, ValueError):  # The reader of dumps reports a file that is missing or empty.
        if path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                encoding = _encoding(data[:2])
                is_text = encoding != "utf-8" or b"\0" not in data[:64]
                return is_text and any(data.find(mark.encode(encoding)) >= 0 for mark in _MARKS)
    return False


def read_log(path: Path) -> list[LoggedRun]:
    """The runs in a log, which may have timestamps, colours, any line ends and any other text."""
    runs: list[LoggedRun] = []
    for number, line in _lines(path):
        if _RUNS_PROGRAM.search(line) and looks_like_command(line):
            runs.append(LoggedRun(number, command=line))
        if heading := _HEADING.search(line):
            if not runs or runs[-1].heading or runs[-1].elements:
                runs.append(LoggedRun(number))
            runs[-1].heading = heading[0]
        if "!= ref[" in line:
            if not runs:
                runs.append(LoggedRun(number))
            elif runs[-1].batch is not None:  # The later runners go on after a wrong LSE.
                runs.append(LoggedRun(number, runs[-1].command, runs[-1].heading))
            _add_element(runs[-1], line)
        elif runs and runs[-1].batch is None and (batch := _BATCH.search(line)):
            runs[-1].batch = int(batch[1])
    return [run for run in runs if run.heading or run.elements or run.unread]


def _add_element(run: LoggedRun, line: str) -> None:
    if found := _ELEMENT.search(line):
        values = (float(found["output"]), float(found["reference"]))
        run.elements.append(PrintedElement(_TENSORS[found["label"]], int(found["index"]), *values))
    else:
        run.unread += 1


def _encoding(start: bytes) -> str:
    """PowerShell's `>` writes UTF-16."""
    return "utf-16-le" if start == codecs.BOM_UTF16_LE else "utf-8"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that ends in a backslash is joined to the next."""
    with path.open("rb") as file:
        encoding = _encoding(file.read(2))
    with path.open(encoding=encoding, errors="replace") as file:
        start = ""
        for number, text in enumerate(file, start=1):
            line = start + _TIMESTAMP.sub("", _COLOUR.sub("", text)).rstrip()
            start = line[:-1] + " " if line.endswith("\\") and looks_like_command(line) else ""
            if not start:
                yield number, line
