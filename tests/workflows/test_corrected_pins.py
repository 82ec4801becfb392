"""A pin from before a correction of the model opens, and `golden check` says why it differs."""

import json
from dataclasses import replace

import pytest

from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.workflows.goldens.manifest import file_digest

EARLIER = ",row_sum_fma=true"  # which gives the bits that 0.2.0 gave without it
CORRECTED = "the model was corrected in fmha-ref 0.3.0: under the conditional rescale"


def without_the_option(path):
    case = read_case(path)
    write_case(path, replace(case, kernel=case.kernel.replace(EARLIER, "")))


def earlier_set(fmha, folder, form, made_with):
    grid = folder / "grid.toml"
    grid.write_text(
        f'kernel = "ck_tile:gfx950{EARLIER}"\ndtype = "mxfp8"\npass = "forward"\nseqlen_q = 40\nseqlen_k = 300'
    )
    assert fmha("golden make", grid, "-o", folder / "set", *form).status == 0
    path = folder / "set" / "manifest.json"
    manifest = json.loads(path.read_text().replace(EARLIER, ""))
    for name in manifest["cases"][0]["files"]:
        without_the_option(path.parent / name)
        manifest["cases"][0]["files"][name] = file_digest(path.parent / name)
    path.write_text(json.dumps(manifest | {"made_with": made_with}))
    return path.parent


@pytest.mark.parametrize("form", [(), ("--compact",)], ids=["full", "compact"])
def test_a_set_is_told_the_correction_and_what_to_do(fmha, tmp_path, form):
    done = fmha("golden check", earlier_set(fmha, tmp_path, form, "0.1.0"))
    assert done.status == 1
    assert done.out.count(CORRECTED) == 1
    assert "this pin is from 0.1.0; make the set again" in done.out


def test_a_later_set_that_differs_is_not_blamed_on_the_correction(fmha, tmp_path):
    done = fmha("golden check", earlier_set(fmha, tmp_path, (), "0.10.0"))
    assert done.status == 1
    assert "corrected" not in done.out


@pytest.mark.parametrize(("evidence", "told"), [("model", True), ("hardware", False)])
def test_a_case_file_is_told_if_the_model_wrote_it(fmha, tmp_path, evidence, told):
    path = next(earlier_set(fmha, tmp_path, (), "0.2.0").glob("*.safetensors"))
    write_case(tmp_path / "case.safetensors", replace(read_case(path), evidence=evidence))
    done = fmha("golden check", tmp_path / "case.safetensors")
    assert (done.status, CORRECTED in done.out) == (1, told)
    assert "row_sum_fma=true" in done.out


def test_a_change_of_the_backward_alone_is_not_blamed_on_the_forward(fmha, tmp_path):
    grid = tmp_path / "grid.toml"
    grid.write_text('kernel = "ck_tile:gfx942"\nsink_logits = true\nseqlen_q = 40\nseqlen_k = 100')
    pins = tmp_path / "pins.json"
    assert fmha("golden make", grid, "-o", pins, "--compact").status == 0
    manifest = json.loads(pins.read_text()) | {"made_with": "0.2.0"}
    for output, forward_is_named in (("dsink", False), ("lse", True)):
        manifest["cases"][0]["outputs"][output] = "0" * 64
        pins.write_text(json.dumps(manifest))
        done = fmha("golden check", pins)
        assert (done.status, "dsink takes" in done.out, CORRECTED in done.out) == (1, True, forward_is_named)
