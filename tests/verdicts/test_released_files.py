"""Files that the released version wrote still open whole, and replay."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from fmha_ref.families.profile import PROFILE_VARIABLE, Profile
from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.files.load import load_case
from fmha_ref.workflows.goldens.manifest import joint_digest, read_manifest, tensor_digest
from fmha_ref.workflows.grids.grid import load_grid
from fmha_ref.workflows.grids.point import name_of
from tests.support import ROOT

RELEASED = ROOT / "tests" / "released"
CASES = sorted((RELEASED / "cases").iterdir())


@pytest.mark.parametrize("name", ["full", "raw", "pins.json"])
def test_a_golden_set_replays(fmha, name):
    done = fmha("golden check", RELEASED / name)
    assert (done.status, done.out.splitlines()[-1]) == (0, "2 of 2 cases match")


@pytest.mark.parametrize(("name", "suffix"), [("full", ".safetensors"), ("raw", "")])
def test_a_stored_golden_gives_every_tensor(name, suffix):
    for golden in read_manifest(RELEASED / name / "manifest.json").cases:
        case = load_case(RELEASED / name / (golden.name + suffix))
        assert joint_digest(case.inputs) == golden.inputs
        assert {name: tensor_digest(x) for name, x in case.outputs.items()} == golden.outputs


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_file_verifies(fmha, path):
    earlier_model = ["--kernel", f"{read_case(path).kernel},mxfp4_p=fp4"] if path.stem == "mxfp4" else []
    done = fmha("verify", path, "--json", *earlier_model)
    assert (done.status, done.json["verdict"]) == (0, "identical")


@pytest.mark.parametrize("command", ["verify", "golden check"])
def test_a_case_file_of_a_corrected_model_is_told_so(fmha, command):
    done = fmha(command, RELEASED / "cases" / "mxfp4.safetensors")
    assert (done.status, "corrected in fmha-ref 0.3.0: mxfp4 casts P to fp6" in done.out) == (1, True)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_file_is_read_without_loss(tmp_path, path):
    write_case(tmp_path / "copy", read_case(path))
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()


def test_a_grid_names_the_same_cases():
    names = [golden.name for golden in read_manifest(RELEASED / "pins.json").cases]
    assert [name_of(point) for point in load_grid(RELEASED / "grid.toml")] == names


def test_a_profile_is_read_whole_and_is_evidence(fmha, monkeypatch):
    path = RELEASED / "profile.json"
    assert json.loads(Profile.load(path).to_json()) == json.loads(path.read_bytes())
    monkeypatch.setenv(PROFILE_VARIABLE, "")  # so that what --profile sets is undone
    done = fmha("dispatch --kernel flash_attn_2:sm90 --json --profile", path)
    assert (done.status, done.json["evidence"]["arithmetic"]) == (0, "measured")


@pytest.fixture
def results(tmp_path):
    return shutil.copyfile(RELEASED / "sweep.jsonl", tmp_path / "sweep.jsonl")


def test_a_sweep_resumes_with_its_old_lines_kept_and_judged_again(fmha, results):
    old = results.read_text().replace('"status": "fail"', '"status": "pass"')  # as a wrong verdict of that version
    results.write_text(old)
    junit = results.with_suffix(".xml")
    command = ("sweep", RELEASED / "sweep.toml", "-o", results, "--resume", "--junit", junit)

    done = fmha(*command)
    assert (done.status, "3 cases: 1 passed, 1 failed, 0 errors, 1 skipped" in done.out) == (1, True)
    assert "another version of fmha-ref judged 3 cases" in done.err
    assert results.read_text().startswith(old)

    def outcomes(path):
        return [(case.get("name"), [child.tag for child in case]) for case in ElementTree.parse(path).iter("testcase")]

    assert outcomes(junit) == outcomes(RELEASED / "sweep.xml")
    assert "3 cases (3 from before)" in fmha(*command).out
    assert len(results.read_text().splitlines()) == 6


def test_old_results_of_another_grid_are_refused_and_kept(fmha, results):
    done = fmha("sweep", RELEASED / "grid.toml", "-o", results, "--resume")
    assert (done.status, "another grid" in done.err) == (2, True)
    assert results.read_bytes() == (RELEASED / "sweep.jsonl").read_bytes()
