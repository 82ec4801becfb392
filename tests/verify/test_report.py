"""Reports as text, JSON and HTML, and the exit status.

Dumps that are not read from golden/ come from the model, and so compare the model with itself.
"""

import json
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import fmha_ref
from fmha_ref.files.case_file import write_case
from tests.support import GOLDEN, ROOT
from tests.verify.dumps import CK, changed, dump_of, examined, posed

FUSED = GOLDEN / "ck-gfx942/ck_fwd_qr_async_d64.safetensors"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_exit_status_follows_what_is_accepted(fmha):
    fused = f"{CK},unfused_keys=none"
    plain = fmha("verify", FUSED, "--kernel", fused, "--json")
    assert (plain.status, plain.json["verdict"]) == (1, "near")
    assert "unfused_keys=23+31" in plain.json["identified"]
    assert fmha("verify", FUSED, "--kernel", fused, "--accept", "near").status == 0
    assert fmha("verify", FUSED, "--kernel", "gfx942,bf16_cast=truncate", "--accept", "near").status == 1
    assert fmha("verify", FUSED, "--accept", "anything").status == 2
    found = fmha("verify", FUSED, "--kernel", fused, "--identify", "--json")
    assert (found.status, found.json["verdict"], found.json["kernel"]) == (0, "identical", found.json["identified"])
    assert fmha("verify", FUSED, "--kernel", found.json["identified"]).status == 0


def test_json_is_strict_whatever_the_values(fmha, tmp_path):
    write_case(tmp_path / "nan.safetensors", changed(dump_of(posed()), "o", (0, slice(3)), np.nan))
    done = fmha("verify", tmp_path / "nan.safetensors", "--json")
    record = json.loads(done.out, parse_constant=pytest.fail)
    assert (done.status, record["diagnosis"]["location"]["stage"], record["accuracy"]["verdict"]) == (1, "o", "far")


def test_assert_matches_raises_with_the_diagnosis():
    out = fmha_ref.forward(*(posed().tensors[name] for name in "qkv"), kernel=f"{CK},bf16_cast=nearest_even")
    other = fmha_ref.forward(*(posed().tensors[name] for name in "qkv"), kernel=f"{CK},bf16_cast=truncate")
    with pytest.raises(AssertionError, match=r"reproduces the whole dump \(identical\): bf16_cast=truncate"):
        fmha_ref.assert_matches(out, o=other.o)
    assert fmha_ref.assert_matches(out, o=other.o, identify=True).identified == other.kernel


def test_a_pass_does_not_import_the_diagnosis():
    code = f"import sys, fmha_ref; fmha_ref.assert_matches({str(FUSED)!r})\n"
    code += "sys.exit('fmha_ref.verify.diagnose.diagnosis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("jinja2")
    from fmha_ref.verify.report.page import write_report

    name = '"><script>alert(1)</script>$\\x$'
    dump = changed(dump_of(posed(f"{CK},atomics=raw", heads=2)), "dv", (0, 279), 0)
    write_report(tmp_path / "out.html", {name: examined(replace(dump, labels={"dv": name}, notes=(name,)))})
    page = Page(tmp_path / "out.html")
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert [link[:22] for link in links] == ["data:image/png;base64,"]
    assert "script" not in dict(page.tags) and page.text.count(name) == 5
    assert (
        page.text.index("dv is the first to differ")
        < page.text.index("Distance")
        < page.text.index("out_of_bounds_write")
    )
    assert any(tag == "i" and attributes["class"] == "stray" for tag, attributes in page.tags)


def test_a_report_is_written_for_a_pass_too_and_never_over_a_dump(fmha, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("jinja2")
    assert fmha("verify", FUSED, "--report", tmp_path / "new/out.html").status == 0
    assert "identical" in Page(tmp_path / "new/out.html").text
    (dump := tmp_path / "dump.safetensors").write_bytes(FUSED.read_bytes())
    assert fmha("verify", dump, "--report", dump).status == 2
    assert dump.read_bytes() == FUSED.read_bytes()
