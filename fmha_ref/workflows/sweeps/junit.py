"""A sweep's results as JUnit XML, for CI servers."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import junitparser

from fmha_ref.files.atomic_write import atomic_write, check_output
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.errors import BadInput
from fmha_ref.workflows.sweeps.job import Record

_RESULTS = {"fail": junitparser.Failure, "error": junitparser.Error, "skip": junitparser.Skipped}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # junitparser does not escape these


def write_junit(path: Path, name: str, records: Iterable[Record], sweep: str, overwrite: bool = False) -> None:
    """Write one test case for each record. Only this sweep's earlier report is replaced without `overwrite`."""
    by_index = {record["index"]: _test_case(record) for record in records}
    suite = junitparser.TestSuite(_NOT_XML.sub("?", name))
    suite.add_testcases([by_index[index] for index in sorted(by_index)])
    report = junitparser.JUnitXml()
    report.add_testsuite(suite)
    with atomic_write(path, overwrite or _is_report_of(path, sweep)) as stream:
        stream.write(_header(sweep) + report.tostring() + b"\n")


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
    return record.get("verdict") or record["message"].partition("\n")[0]


def _header(sweep: str) -> bytes:
    return f'<?xml version="1.0" encoding="utf-8"?>\n<!-- fmha-ref sweep {sweep} -->\n'.encode()


def _test_case(record: Record) -> junitparser.TestCase:
    case = junitparser.TestCase(record["name"], record["point"]["kernel"], round(record["seconds"], 3))
    if record["status"] != "pass":
        result = _RESULTS[record["status"]](_NOT_XML.sub("?", headline(record)))
        result.text = _NOT_XML.sub("?", f"{json.dumps(record['point'])}\n{record['message']}")
        case.result = [result]
    return case
