"""A sweep's results as JSON Lines. Each line stands alone, so a kill loses at most the one being written."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, get_args

import fmha_ref
from fmha_ref.files.atomic_write import lock_file
from fmha_ref.problem.errors import BadInput
from fmha_ref.verify.known import Key
from fmha_ref.workflows.grids.grid import Grid
from fmha_ref.workflows.grids.point import name_of
from fmha_ref.workflows.junit import Status
from fmha_ref.workflows.sweeps.job import Record

FORMAT = "fmha-ref-sweep/1"
_START_AGAIN = "Name another file, or start again with --overwrite"
_LINE_START = json.dumps({"format": FORMAT})[:-1].encode()


class Results:
    """The results of one sweep. Lines from another version of fmha-ref stay in the file, but do not count."""

    def __init__(self, stream: BinaryIO, sweep: str, path: Path) -> None:
        self._stream = stream
        self._sweep = sweep
        self.path = path
        self.statuses: dict[int, Status] = {record["index"]: record["status"] for record in self}

    def add(self, records: list[Record]) -> None:
        """Append these records to the file."""
        self._stream.seek(0, os.SEEK_END)
        head = {"format": FORMAT, "sweep": self._sweep, "version": fmha_ref.__version__}
        for record in records:
            self._stream.write(json.dumps(head | record).encode() + b"\n")
            self.statuses[record["index"]] = record["status"]
        self._stream.flush()

    def __iter__(self) -> Iterator[Record]:
        """Each case once, even where the files of overlapping shards were joined."""
        seen: set[int] = set()
        for record in self._lines():
            if _is_current(record) and record["index"] not in seen:
                seen.add(record["index"])
                yield record

    def outdated_cases(self, grid: Grid) -> set[int]:
        """The cases that only another version of fmha-ref has judged. Its rules differ, so they must run again."""
        outdated = [(record["index"], record["name"]) for record in self._lines() if not _is_current(record)]
        if any(index not in range(len(grid)) or name_of(grid[index]) != name for index, name in outdated):
            raise BadInput(f"{self.path} is from a sweep with another grid. {_START_AGAIN}")
        return {index for index, _ in outdated} - self.statuses.keys()

    def finding_keys(self, group: str) -> set[Key]:
        """The kind, tensor and stage of each finding in one of the records' lists."""
        return {(kind, tensor, stage) for record in self for kind, tensor, stage in record.get(group, ())}

    def _lines(self) -> Iterator[Record]:
        """Every record in the file. A last line that a kill left incomplete is cut off."""
        self._stream.seek(0)
        for number, line in enumerate(self._stream, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                self._stream.truncate(self._stream.tell() - len(line))
            elif line.strip():
                yield self._parse(line, number)

    def _parse(self, line: bytes, number: int) -> Record:
        try:
            record = json.loads(line)
            whole = record["format"] == FORMAT and type(record["index"]) is int and record["status"] in get_args(Status)
            whole &= {"sweep", "name", "point", "seconds"} <= record.keys() and "kernel" in record["point"]
            whole &= record["status"] == "pass" or isinstance(record["message"], str)
        except UnicodeDecodeError as error:  # as after joining shards with PowerShell's `>`
            raise BadInput(f"{self.path}: line {number} is not UTF-8, so the file was left as it is") from error
        except (ValueError, KeyError, TypeError, RecursionError):
            whole = False
        if not whole:
            raise BadInput(f"{self.path}: line {number} is no result in {FORMAT}, so the file was left as it is")
        if _is_current(record) and record["sweep"] != self._sweep:
            raise BadInput(
                f"{self.path}: line {number} is from a sweep with another grid, backend, check, "
                f"profile or list of known findings. {_START_AGAIN}"
            )
        return record


def _is_current(record: Record) -> bool:
    return record.get("version") == fmha_ref.__version__  # 0.1.0 wrote no version


@contextmanager
def open_results(path: Path, sweep: str, resume: bool = False, overwrite: bool = False) -> Iterator[Results]:
    """Open and lock the results of the sweep with this id. Old ones count only with `resume`: kernels change."""
    if resume and overwrite:
        raise BadInput("--resume keeps the old results and --overwrite drops them; give one of the two")
    if path.exists() and not path.is_file():
        raise BadInput(f"cannot keep results in {path}: it is not a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as stream:
        if lock_file(stream) == "busy":
            raise BadInput(f"another sweep is writing to {path}; give each shard a file of its own")
        if path.stat().st_size and not resume:
            if not overwrite:
                raise BadInput(
                    f"{path} exists already, and was left as it is. "
                    "Go on with --resume, or start again with --overwrite"
                )
            stream.truncate(0)
        yield Results(stream, sweep, path)
