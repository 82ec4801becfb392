"""A sweep's results as JUnit XML, for CI servers."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from fmha_ref.files.atomic_write import write_text
from fmha_ref.workflows.sweeps.job import Record

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped"}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_junit(path: Path, name: str, records: Iterable[Record], sweep: str, overwrite: bool = False) -> None:
    """A sweep may replace its own earlier report, and another file only with `overwrite`."""
    root = Element("testsuites")
    suite, counts, cases, seconds = SubElement(root, "testsuite", name=name), Counter[str](), {}, 0.0
    for record in records:
        counts[record["status"]] += 1
        seconds += record["seconds"]
        cases[record["index"]] = _test_case(record)
    suite.extend(case for _, case in sorted(cases.items()))
    totals = {"tests": counts.total(), "failures": counts["fail"], "errors": counts["error"], "skipped": counts["skip"]}
    suite.attrib |= {key: str(count) for key, count in totals.items()} | {"time": f"{seconds:.3f}"}
    text = _header(sweep) + _NOT_XML.sub("?", tostring(root, "unicode")) + "\n"
    write_text(path, text, overwrite or is_report_of(path, sweep))


def is_report_of(path: Path, sweep: str) -> bool:
    if not path.is_file():
        return False
    header = _header(sweep).encode()
    with path.open("rb") as stream:
        return stream.read(len(header)) == header


def _header(sweep: str) -> str:
    return f'<?xml version="1.0" encoding="utf-8"?>\n<!-- fmha-ref sweep {sweep} -->\n'


def _test_case(record: Record) -> Element:
    case = Element(
        "testcase", classname=record["point"]["kernel"], name=record["name"], time=f"{record['seconds']:.3f}"
    )
    if tag := _TAGS.get(record["status"]):
        SubElement(case, tag, message=headline(record)).text = f"{json.dumps(record['point'])}\n{record['message']}"
    return case


def headline(record: Record) -> str:
    return str(record.get("verdict") or record["message"].partition("\n")[0])
