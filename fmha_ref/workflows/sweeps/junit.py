"""A sweep's results as JUnit XML."""

import json
from collections.abc import Iterable
from pathlib import Path

from fmha_ref.files.atomic_write import atomic_write, check_output
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.errors import BadInput
from fmha_ref.workflows.junit import DECLARATION, JunitTest, junit_xml
from fmha_ref.workflows.sweeps.job import Record


def write_junit(path: Path, name: str, records: Iterable[Record], sweep: str, overwrite: bool = False) -> None:
    """Write one test case for each record. Only this sweep's earlier report is replaced without `overwrite`."""
    by_index = {record["index"]: _test_of(record) for record in records}
    xml = junit_xml(name, (by_index[index] for index in sorted(by_index)), _header(sweep))
    with atomic_write(path, overwrite or _is_report_of(path, sweep)) as stream:
        stream.write(xml)


def check_junit(path: Path, sweep: str, overwrite: bool, resume: bool, keep: Iterable[FilePath | None]) -> None:
    """Refuse, before the work, a report that would replace a file. A sweep that resumes may replace its own."""
    check_output(path, overwrite or resume, keep)
    if resume and path.is_file() and path.stat().st_size and not _is_report_of(path, sweep):
        raise BadInput(f"{path} is not this sweep's report, and was left as it is. Give --junit another file")


def _is_report_of(path: Path, sweep: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(_header(sweep))) == _header(sweep)


def headline(record: Record) -> str:
    """One line about a case that did not pass."""
    return ": ".join(filter(None, map(record.get, ("verdict", "cause")))) or record["message"].partition("\n")[0]


def _header(sweep: str) -> bytes:
    return DECLARATION + f"<!-- fmha-ref sweep {sweep} -->\n".encode()


def _test_of(record: Record) -> JunitTest:
    texts = () if record["status"] == "pass" else (headline(record), _details(record))
    return JunitTest(record["name"], record["point"]["kernel"], record["seconds"], record["status"], *texts)


def _details(record: Record) -> str:
    again = f"\nTo see it again: {record['command']}" if "command" in record else ""
    return f"{json.dumps(record['point'])}\n{record['message']}{again}"
