"""JUnit XML, for CI servers: of any list of tests, and of a sweep's results."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import junitparser

from fmha_ref.files.atomic_write import atomic_write, check_output
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.errors import BadInput
from fmha_ref.workflows.sweeps.job import Record, Status

_DECLARATION = b'<?xml version="1.0" encoding="utf-8"?>\n'
_RESULTS = {"fail": junitparser.Failure, "error": junitparser.Error, "skip": junitparser.Skipped}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # junitparser does not escape these


@dataclass(frozen=True)
class JunitTest:
    """One test of a report. The headline and the text are left out if it passed."""

    name: str
    class_name: str
    seconds: float
    status: Status
    headline: str = ""
    text: str = ""


def junit_xml(suite_name: str, tests: Iterable[JunitTest], header: bytes = _DECLARATION) -> bytes:
    """A whole report. A character that XML cannot hold becomes a question mark."""
    suite = junitparser.TestSuite(_xml_text(suite_name))
    suite.add_testcases([_test_case(test) for test in tests])
    report = junitparser.JUnitXml()
    report.add_testsuite(suite)
    return header + report.tostring() + b"\n"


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
    return record.get("verdict") or record["message"].partition("\n")[0]


def _header(sweep: str) -> bytes:
    return _DECLARATION + f"<!-- fmha-ref sweep {sweep} -->\n".encode()


def _test_of(record: Record) -> JunitTest:
    texts = () if record["status"] == "pass" else (headline(record), _details(record))
    return JunitTest(record["name"], record["point"]["kernel"], record["seconds"], record["status"], *texts)


def _details(record: Record) -> str:
    return f"{json.dumps(record['point'])}\n{record['message']}"


def _test_case(test: JunitTest) -> junitparser.TestCase:
    case = junitparser.TestCase(_xml_text(test.name), _xml_text(test.class_name), round(test.seconds, 3))
    if test.status != "pass":
        result = _RESULTS[test.status](_xml_text(test.headline))
        result.text = _xml_text(test.text)
        case.result = [result]
    return case


def _xml_text(text: str) -> str:
    return _NOT_XML.sub("?", text)
