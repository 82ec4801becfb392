import os
import subprocess
import sys
from dataclasses import replace

import pytest

from fmha_ref.files.case_file import read_case, write_case
from tests.support import GOLDEN, ROOT, assert_same_bits, words

H100 = GOLDEN / "sm90/bwd_fp16_d64_q130_k300.safetensors"
TAIL = "--heads 2 --seqlen-q 40 --seqlen-k 64 --pass backward"


def test_verify_prints_each_tensor_and_the_evidence(fmha):
    done = fmha("verify", H100, "--json")
    assert (done.status, done.json["verdict"], done.json["evidence"]["order"]) == (0, "legal", "hardware")
    assert done.json["tensors"]["dq_acc"]["method"] == "set"
    assert "exact set membership" in fmha("verify", H100).out


def test_verify_fails_on_a_flipped_bit_and_on_another_kernel(fmha, tmp_path):
    case = read_case(H100)
    dv = case.tensors["dv"].copy()
    words(dv)[17, 0, 3] ^= 1
    write_case(tmp_path / "bad.safetensors", replace(case, tensors=case.tensors | {"dv": dv}))
    done = fmha("verify", H100, tmp_path / "bad.safetensors")
    assert (done.status, done.out.count("verdict:")) == (1, 2)
    assert "[row 17, head 0, column 3]" in done.out
    assert fmha("verify", H100, "--kernel", "ck_tile:gfx942").status == 1


def test_run_writes_a_case_that_verifies_and_repeats(fmha, tmp_path):
    first, second = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    assert fmha("run --kernel ck_tile:gfx942 --seqlen-q 50,0,7 --mask bottom_right --seed 3 -o", first).status == 0
    assert fmha("verify", first, "--json").json["verdict"] == "identical"
    assert fmha("run", first, "-o", second).status == 0
    for name, tensor in read_case(first).tensors.items():
        assert_same_bits(read_case(second).tensors[name], tensor, name)


@pytest.mark.parametrize("old", [H100.read_bytes(), b"PK a torch dump"], ids=["recording", "other"])
@pytest.mark.parametrize("line", ["run --kernel ck_tile:gfx942 --seqlen-q 4 -o", "repro padded-keys --save"])
def test_no_file_is_replaced_unasked(fmha, tmp_path, line, old):
    (path := tmp_path / "dump").write_bytes(old)
    done = fmha(line, path)
    assert (done.status, "--overwrite" in done.err, path.read_bytes() == old) == (2, True, True)
    assert (fmha(line, path, "--overwrite").status, read_case(path).evidence) == (0, "model")
    assert fmha(line, path).status == 2


def test_causal_is_the_bottom_right_mask(fmha, tmp_path):
    assert fmha("run --kernel ck_tile:gfx942 --seqlen-q 4 --causal -o", tmp_path / "a").status == 0
    assert read_case(tmp_path / "a").problem.mask == "bottom_right"


def test_help_has_whole_summaries_and_flags_under_headings(fmha):
    commands = fmha("-h").out.partition("Commands:")[2]
    assert "sanitize" in commands and "..." not in commands and "\N{HORIZONTAL ELLIPSIS}" not in commands
    page = fmha("run --help").out
    assert page.split()[:3] == ["Usage:", "fmha-ref", "run"]
    assert "--layout" in page.partition(" Reading a dump ")[2].splitlines()[1]


def test_help_has_no_escaped_colour_codes_on_a_terminal():
    command = [sys.executable, "-m", "fmha_ref", "run", "--help"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"FORCE_COLOR": "1"}, capture_output=True, check=True)
    assert b"--kernel" in done.stdout and b"x1b" not in done.stdout


def test_a_command_line_in_the_wrong_place_is_recognised(fmha):
    assert "in quotes" in fmha("dispatch ./bin/tile_example_fmha_fwd -prec=bf16 -h=4").err
    assert "no outputs to verify" in fmha("verify", "./bin/tile_example_fmha_fwd -prec=bf16").err


def test_run_with_a_fault_warns_and_still_writes(fmha, tmp_path):
    done = fmha(f"run --kernel ck_tile:gfx1100,atomics=raw {TAIL} -o", tmp_path / "a.safetensors")
    assert (done.status, "warning: out_of_bounds_write" in done.err) == (0, True)
    checked = fmha("verify", tmp_path / "a.safetensors")
    assert (checked.status, "out_of_bounds_write" in checked.out) == (1, True)


def test_run_on_float64_and_quantised(fmha, tmp_path):
    path = tmp_path / "a.safetensors"
    assert fmha("run --backend float64 --hdim 128 -o", path).status == 0
    done = fmha("run", path, "--quantise", "mxfp8", "--kernel", "ck_tile:gfx950", "-o", path, "--overwrite")
    assert "input quantisation" in done.out and "flushed to zero" in done.out
    assert read_case(path).problem.dtype == "mxfp8"


def test_a_selection_is_stored_and_checked_as_one(fmha, tmp_path):
    path = tmp_path / "a.safetensors"
    fmha("run --kernel ck_tile:gfx942 --heads 2 --seqlen-q 400 --only-heads 1 --only-rows 390-399 -o", path)
    assert fmha("verify", path, "--json").json["tensors"]["dq"]["elements"] == 10 * 64


@pytest.mark.parametrize("mode", ["", "--addresses-only"])
def test_sanitize(fmha, mode):
    raw, bounded = (
        fmha(f"sanitize --kernel ck_tile:gfx1100,atomics={way} {TAIL} --json {mode}") for way in ("raw", "buffer")
    )
    found = [(fault["kind"], fault["tensor"], fault["count"]) for fault in raw.json["faults"]]
    assert (raw.status, found) == (1, [("neighbour_write", "dq_acc", 1536), ("out_of_bounds_write", "dq_acc", 1536)])
    assert (bounded.status, bounded.json["faults"]) == (0, [])
    assert [entry["count"] for entry in bounded.json["dropped"] if entry["tensor"] == "dq_acc"] == [3072]
    assert "No stray access" in fmha(f"sanitize --kernel ck_tile:gfx1100 {TAIL} {mode}").out


def test_dispatch(fmha):
    done = fmha("dispatch --kernel ck_tile:gfx942,version=2025 --seqlen-q 200 --pass forward")
    assert (done.status, "qr_async_vr_psskddv" in done.out.splitlines()[0]) == (0, True)
    folded = fmha("dispatch --kernel ck_tile:gfx950 --hdim 128 --seqlen-q 259 --pass forward").out
    assert (folded.count("must be at most 16"), "and 2 more" in folded) == (1, True)
    none = fmha("dispatch --kernel ck_tile:gfx1250,targets=default")
    assert (none.status, "invalid argument" in none.err) == (2, True)
    unmodelled = fmha("dispatch --kernel flash_attn_2:sm90 --dropout-p 0.1")
    assert (unmodelled.status, "not modelled" in unmodelled.out) == (0, True)
    grid = "--pass forward --holes hdim=128+160 --holes seqlen-k=200+256 --json"
    holes = fmha(f"dispatch --kernel ck_tile:gfx942,instances=pr6526 {grid}").json["holes"]
    assert [(hole["hdim"], hole["seqlen_k"]) for hole in holes] == [(160, 256)]


def test_dispatch_takes_the_release_from_a_checkout(fmha, tmp_path):
    stranger = tmp_path / "hsa/gfx950/fmha_v3_fwd/fwd_hd128_bf16.co"
    stranger.parent.mkdir(parents=True)
    stranger.touch()
    line = "dispatch --hdim 128 --seqlen-q 200 --pass forward --kernel"
    done = fmha(f"{line} aiter:gfx950 --aiter-root", tmp_path)
    assert (done.status, "--aiter-root is taken as" in done.out, "order: source" in done.out) == (0, True, True)
    assert "version=2026" not in done.out
    assert "is not a folder" in fmha(f"{line} ck_tile:gfx950 --ck-root", tmp_path / "typo").err
    assert "does not take its release" in fmha(f"{line} ck_tile:gfx950 --aiter-root", tmp_path).err


def test_repro_lists_runs_and_saves(fmha, tmp_path):
    assert "tail-atomics" in fmha("repro").out
    assert "never written" in fmha("repro short-grid --save", tmp_path / "a.safetensors").out
    assert fmha("sanitize", tmp_path / "a.safetensors").status == 1


def test_demo(fmha):
    done = fmha("demo")
    verdicts = [line for line in done.out.splitlines() if line.startswith("verdict:")]
    assert (done.status, verdicts) == (0, ["verdict: legal", "verdict: different"])
    assert "first at [row 217, head 0, column 3]" in done.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --kernel ck_tile:gfx942 --heads 3 --kv-heads 2", "not a multiple"),
        ("run --kernel ck_tile:gfx942,colour=red", "no option 'colour'"),
        ("run --kernel ck_tile:gfx942 --seqlen-q many", "--seqlen-q is 'many'"),
        ("run --kernel ck_tile:gfx942 --seqlen-q 9,9 --starts-q=-3,20,60", "begins at -3"),
        ("run --kernel ck_tile:gfx942 --mask causal", "top_left"),
        ("run --kernel ck_tile:gfx942 --memory {", "not a placement"),
        ("run --kernel ck_tile:gfx942 --batch 8 --heads 40 --seqlen-q 75600 --hdim 128", "--only-heads"),
        ("run --kernel ck_tile:gfx942 --causal --mask top_left", "--causal means --mask bottom_right"),
        ("run --kernel gfx942", "ck_tile:gfx942 or aiter:gfx942"),
        ("run", "no kernel is named"),
        ("run missing.pt --kernel ck_tile:gfx942", "missing.pt"),
        (f"run {H100} --hdim 64", "cannot be used with INPUT"),
    ],
)
def test_bad_input_is_one_message_and_leaves_the_old_file(fmha, tmp_path, line, message):
    (path := tmp_path / "out.safetensors").write_bytes(b"old")
    done = fmha(line, "-o", path, "--overwrite")
    assert (done.status, done.err.count("\n"), message in done.err) == (2, 1, True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_help_loads_no_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "fmha_ref", "--help"]
    imported = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imported and not {"numba", "numpy"} & set(imported)


def test_run_keeps_provenance_but_not_another_runs(fmha, tmp_path):
    first, second = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    assert fmha("run --kernel ck_tile:gfx942 --seqlen-q 4 --seed 3 -o", first).status == 0
    assert fmha("run --backend float64", first, "-o", second).status == 0
    assert read_case(second).provenance == {"inputs": "normal, seed 3", "backend": "float64"}


def test_a_quantised_run_is_placed_as_asked(fmha, tmp_path):
    path = tmp_path / "a.safetensors"
    assert fmha("run --kernel ck_tile:gfx950 --seqlen-q 4 --quantise mxfp8 --tight --poison -o", path).status == 0
    assert (read_case(path).placement.fill, read_case(path).placement.tight) == (255, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run -o a.safetensors --quantise mxfp8 --pass both", "forward only"),
        ("run -o a.safetensors --code-object mine.co", "--code-object is for"),
        ("diff --backend model", "always equals itself"),
        ("sanitize --backend torch", "cannot see addresses"),
        ("sanitize --ck-root .", "--ck-root is for"),
        ("sanitize --seqlen-q 2000000000", "seqlen_q is 2000000000"),
        ("sanitize --seqlen-k 2000000000 --pass backward --addresses-only", "seqlen_k is 2000000000"),
        ("sanitize --batch 1024 --heads 4096 --seqlen-k 131072 --page-size 1024 --addresses-only", "--only-heads"),
    ],
)
def test_what_would_be_ignored_or_never_end_is_refused(fmha, monkeypatch, tmp_path, line, cause):
    monkeypatch.chdir(tmp_path)
    done = fmha(f"{line} --kernel ck_tile:gfx950")
    assert (done.status, cause in done.err, list(tmp_path.iterdir())) == (2, True, [])


def test_heads_that_are_alike_are_not_announced_as_a_long_walk(fmha):
    done = fmha("sanitize --addresses-only --batch 256 --heads 64 --seqlen-q 4 --kernel ck_tile:gfx942")
    assert (done.status, done.err) == (0, "")


def test_a_long_walk_stops_at_a_head_with_faults_unless_told_otherwise(fmha, monkeypatch):
    monkeypatch.setattr("fmha_ref.cli.working.WORTH_SAYING", 0)
    line = "sanitize --addresses-only --json --batch 2 --heads 3 --seqlen-q 40 --kernel ck_tile:gfx1100"
    short, whole, clean = (fmha(line + end).json for end in (",atomics=raw", ",atomics=raw --yes", ""))
    assert "only head 2 of batch 1 was walked" in short["notes"][-1]
    assert not any("was walked" in note for note in whole["notes"] + clean["notes"])
    assert 6 * sum(f["count"] for f in short["faults"]) == sum(f["count"] for f in whole["faults"]) > 0
