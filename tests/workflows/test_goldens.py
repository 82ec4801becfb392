"""Making and checking golden sets.

The pins are the model's own outputs, so they show that nothing changed, and not that it is right.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fmha_ref.families.registry import FAMILIES
from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.workflows.goldens import make
from fmha_ref.workflows.goldens.manifest import file_digest, joint_digest, read_manifest, tensor_digest
from fmha_ref.workflows.goldens.search import CASES
from fmha_ref.workflows.grids.grid import SUITES, load_grid, suite_names
from fmha_ref.workflows.grids.point import name_of, recipe_of
from tests import regenerate

GRID = 'kernel = "ck_tile:gfx942"\nseqlen_q = 20\nseqlen_k = 150\nmask = ["none", "bottom_right"]\n'
FORMS = {"full": (), "compact": ("--compact",), "raw": ("--raw",)}


@pytest.fixture
def grid(tmp_path):
    (path := tmp_path / "grid.toml").write_text(GRID)
    return path


@pytest.fixture
def made(fmha, grid):
    def call(*flags, name="set"):
        ran = fmha("golden", "make", grid, "-o", grid.parent / name, *flags)
        assert ran.status == 0, ran
        return grid.parent / name

    return call


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest["cases"][0])
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("form", FORMS)
def test_a_set_replays_and_is_made_the_same_again(fmha, made, form):
    folder = made(*FORMS[form])
    ran = fmha("golden", "check", folder)
    assert (ran.status, ran.out.splitlines()[-1]) == (0, "2 of 2 cases match")
    assert contents(made(*FORMS[form], name="again")) == contents(folder)
    golden = read_manifest(folder / "manifest.json").cases[0]
    assert "bf16_cast=truncate" in golden.kernel
    assert golden.evidence.keys() >= {"order", "arithmetic"}
    assert all(file_digest(folder / name) == digest for name, digest in golden.files.items())
    assert len(contents(folder)) == 1 + 2 * len(golden.files)


def test_a_compact_digest_is_that_of_the_raw_file(made):
    compact = read_manifest(made("--compact", name="pins.json")).cases[0]
    data = (made("--raw") / compact.name / "dq.bin").read_bytes()
    assert hashlib.sha256(data).hexdigest() == compact.outputs["dq"]


def test_a_digest_ignores_which_nan_but_not_which_zero():
    def digest(*codes):
        return tensor_digest(np.array(codes, np.uint16).view(ml_dtypes.bfloat16))

    assert digest(0x7FC0, 0) == digest(0xFFC1, 0) != digest(0x7FC0, 0x8000)


@pytest.mark.parametrize("form", FORMS)
def test_check_says_what_another_spec_changes(fmha, made, form):
    ran = fmha("golden", "check", made(*FORMS[form]), "--kernel", "ck_tile:gfx942,bf16_cast=nearest_even")
    assert ran.status == 1
    assert "bf16_cast was truncate, and is now nearest_even" in ran.out
    assert ("; lse did not" if form == "compact" else "what: o: ") in ran.out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda case: case["outputs"].update(dk="0" * 64), ["what: dk changed", "the model itself changed"]),
        (lambda case: case["point"].update(seed=1), ["what: the inputs"]),
        (lambda case: case.update(outputs={"o": ""}, instances={"forward": "old"}), ["forward kernel was old"]),
        (lambda case: case.update(kernel="ck_tile:gfx942,gone=1"), ["refused", "no option 'gone'"]),
    ],
)
def test_check_says_why_a_pin_fails(fmha, made, change, words):
    edit(folder := made("--compact"), change)
    ran = fmha("golden", "check", folder)
    assert (ran.status, ran.out.splitlines()[-1]) == (1, "1 of 2 cases match")
    assert all(word in ran.out for word in words), ran.out


def test_check_tells_a_changed_file_from_a_changed_model(fmha, made):
    first, second = sorted((folder := made()).glob("*.safetensors"))
    case = read_case(first)
    write_case(first, replace(case, tensors=case.tensors | {"dv": -case.tensors["dv"]}))
    second.unlink()
    records = json.loads(fmha("golden", "check", folder, "--json").out)
    assert [record["verdict"] for record in records] == ["damaged", "damaged"]
    assert sorted(record["what"][0].split(" ", 1)[1][:8] for record in records) == ["does not", "is missi"]
    alone = fmha("golden", "check", first)
    assert (alone.status, "what: dv: " in alone.out) == (1, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda case: case.pop("inputs"), "it lacks 'inputs'"),
        (lambda case: case.update(outputs={}), "has no outputs"),
        (lambda case: case.update(name="../other"), "no plain name"),
        (lambda case: case.update(files={"../other.bin": ""}), "are not those of the compact form"),
        (lambda case: case["point"].update(hdim="wide"), "is not a whole number"),
    ],
)
def test_a_broken_manifest_is_refused(refusal, made, change, message):
    edit(folder := made("--compact"), change)
    assert message in refusal("golden", "check", folder)


def test_a_torn_or_newer_manifest_is_refused(refusal, made):
    path = made("--compact") / "manifest.json"
    text = path.read_text()
    path.write_text(text[:10])
    assert "not a whole manifest" in refusal("golden", "check", path.parent)
    path.write_text(text.replace("golden/1", "golden/2"))
    assert "upgrade" in refusal("golden", "check", path.parent)


def test_format_1_still_opens():
    """This file is never made again. Its outputs are a pin of their day, so only its inputs are held."""
    manifest = read_manifest(Path(__file__).with_name("golden_format_1.json"))
    assert len(manifest.cases) == 4
    for golden in manifest.cases:
        assert joint_digest(recipe_of(golden.point).case().inputs) == golden.inputs


def test_nothing_is_overwritten_without_the_flag_or_beyond_the_set(refusal, made, grid):
    before = contents(folder := made())
    assert "--overwrite" in refusal("golden", "make", grid, "-o", folder)
    assert "is no golden set" in refusal("golden", "make", grid, "-o", grid.parent, "--overwrite")
    (folder / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal("golden", "make", grid, "-o", folder, "--overwrite")
    (folder / "notes.txt").unlink()
    assert contents(folder) == before
    assert list(contents(made("--compact", "--overwrite"))) == [Path("manifest.json")]
    assert sorted(path.name for path in grid.parent.iterdir()) == ["grid.toml", "set"]


@pytest.mark.parametrize("step", ["write", "rename"])
def test_an_interrupted_write_leaves_the_old_set_whole(made, grid, monkeypatch, step):
    before, rename = contents(folder := made()), Path.rename

    def interrupt(path, other):
        if step == "write" or path.parent.name == "new":
            raise KeyboardInterrupt
        return rename(path, other)

    monkeypatch.setattr(*((make, "write_text") if step == "write" else (Path, "rename")), interrupt)
    with pytest.raises(KeyboardInterrupt):
        make.make_goldens(load_grid(grid), folder, "raw", overwrite=True)
    assert contents(folder) == before
    assert sorted(path.name for path in grid.parent.iterdir()) == ["grid.toml", "set"]


def test_a_case_without_a_kernel_is_listed_as_skipped(made, grid):
    grid.write_text(GRID + "hdim = [64, 512]")
    manifest = read_manifest(made("--compact", name="pins.json"))
    assert (len(manifest.cases), [case["point"]["hdim"] for case in manifest.skipped]) == (2, [512, 512])


@pytest.mark.parametrize(
    ("more", "flags", "message"),
    [
        ("hdim = 512", (), "no case of the grid can run"),
        ('pass = "backward"', ("--compact",), "differ between platforms"),
        ("batch = 64\nheads = 64\nseed = {from = 1, to = 99999}", (), "days"),
        ("", ("--backend", "float64", "--compact"), "float64's last bits"),
        ("", ("--compact", "--backend", "hip"), "atomics"),
    ],
)
def test_make_refuses_and_writes_nothing(refusal, grid, more, flags, message):
    grid.write_text(GRID + more)
    assert message in refusal("golden", "make", grid, "-o", grid.parent / "set", *flags)
    assert list(grid.parent.iterdir()) == [grid]


def test_check_takes_no_argument_a_folder_or_a_file(fmha, refusal, tmp_path):
    count = len(files := sorted(CASES.glob("*.safetensors")))
    assert fmha("golden", "check").out.endswith(f"{count} of {count} cases match\n")
    assert fmha("golden", "check", CASES, files[0]).out.endswith(f"{count + 1} of {count + 1} cases match\n")
    (tmp_path / "manifest.json").write_text('{"about": "the file of another program, which is passed over"}')
    assert "holds no golden" in refusal("golden", "check", tmp_path)
    assert "ck_smoke_bwd" in refusal("golden", "check", tmp_path / "absent")


def test_every_family_has_a_suite_and_every_suite_is_pinned_whole():
    assert set(FAMILIES) <= set(suite_names())
    for name in suite_names():
        pinned = read_manifest(SUITES / f"{name}.json")
        assert [case.name for case in pinned.cases] == list(map(name_of, load_grid(SUITES / f"{name}.toml"))), name


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.wide] * ("smoke" in n)) for n in suite_names()])
def test_the_pins_hold(fmha, name):
    ran = fmha("golden", "check", SUITES / f"{name}.json")
    assert ran.status == 0, f"{ran.out}{ran.err}If the change is meant, run: python -m tests.regenerate pins {name}"


def test_the_index_of_recorded_cases_is_current():
    assert regenerate.INDEX.read_text() == regenerate.index_text(), "run: python -m tests.regenerate index"
