"""JUnit XML, for CI servers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import junitparser

Status = Literal["pass", "fail", "skip", "error"]
DECLARATION = b'<?xml version="1.0" encoding="utf-8"?>\n'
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


def junit_xml(suite_name: str, tests: Iterable[JunitTest], header: bytes = DECLARATION) -> bytes:
    """A whole report. A character that XML cannot hold becomes a question mark."""
    suite = junitparser.TestSuite(_xml_text(suite_name))
    suite.add_testcases([_test_case(test) for test in tests])
    report = junitparser.JUnitXml()
    report.add_testsuite(suite)
    return header + report.tostring() + b"\n"


def _test_case(test: JunitTest) -> junitparser.TestCase:
    case = junitparser.TestCase(_xml_text(test.name), _xml_text(test.class_name), round(test.seconds, 3))
    if test.status != "pass":
        result = _RESULTS[test.status](_xml_text(test.headline))
        result.text = _xml_text(test.text)
        case.result = [result]
    return case


def _xml_text(text: str) -> str:
    return _NOT_XML.sub("?", text)
