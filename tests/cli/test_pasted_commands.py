"""A runner's command line, wherever INPUT is."""

import pytest

from fmha_ref.files.case_file import read_case

FORWARD = "./bin/tile_example_fmha_fwd -prec=bf16 -b=1 -h=2 -s=33 -s_k=70 -d=64 -mask=1 -v=1 -kname=1"
BACKWARD = "tile_example_fmha_bwd -prec=bf16 -b=1 -h=1 -s=50 -d=64"


def test_run_keeps_the_runners_defaults_and_inputs(fmha, tmp_path):
    ran = fmha("run", FORWARD, "-o", path := tmp_path / "out.safetensors")
    assert (ran.status, "the inputs are tile_example_fmha_fwd's own" in ran.out) == (0, True)
    case = read_case(path)
    assert (case.pass_, case.problem.mask, case.problem.seqlens_k) == ("forward", "top_left", (70,))
    assert case.placement["q"].strides == (2 * 33 * 64, 64, 33 * 64, 1)
    assert fmha("verify", path).status == 0


def test_flags_override_the_line(fmha, tmp_path):
    path = tmp_path / "out.safetensors"
    assert fmha("run", BACKWARD, "--kernel", "gfx942,version=2025", "--mask", "top_left", "-o", path).status == 0
    case = read_case(path)
    assert (case.pass_, case.problem.mask, "dq" in case.tensors) == ("backward", "top_left", True)
    assert {"version=2025", "bf16_cast=nearest_even"} <= set(case.kernel.split(","))


@pytest.mark.parametrize("precision", ["bf16", "fp8bf16 -qscale=pt"])
@pytest.mark.parametrize(("dtype", "without_lse"), [("fp16", True), ("fp8", False)])
def test_dispatch_drops_the_lse_only_of_a_16_bit_forward(fmha, precision, dtype, without_lse):
    kernel = fmha("dispatch", f"tile_example_fmha_fwd -prec={precision} -d=128", "--dtype", dtype, "--json").json[
        "kernel"
    ]
    assert ("lse=false" in kernel) == without_lse


def test_sanitize_and_diff(fmha):
    assert fmha("sanitize", BACKWARD).status == 0
    found = fmha("sanitize", BACKWARD, "--kernel", "gfx942,version=2025,atomics=raw", "--json").json
    assert "dq_acc" in {fault["tensor"] for fault in found["faults"]}
    assert fmha("diff", FORWARD, "--backend", "float64", "--json").json["tensors"]["o"]["differing"] > 0


@pytest.mark.parametrize(
    ("line", "kernel"),
    [
        ("tile_example_fmha_fwd", "fmha_fwd_d128_fp16"),
        ("fwd.exe -prec=bf16 -fwd_v3=1", "fwd_hd128_bf16"),
        ("benchmark_mha_bwd -prec=bf16 -bwd_v3=1", "bwd_hd128_bf16"),
        ("python op_tests/test_mha.py -d bf16 -d_qk_v 128,128", "aiter:gfx942"),
    ],
)
def test_dispatch_names_each_programs_kernel(fmha, line, kernel):
    ran = fmha("dispatch", line)
    assert (ran.status, kernel in ran.out) == (0, True), ran


def test_a_line_without_quotes_goes_after_two_dashes(fmha):
    assert fmha("dispatch --", *FORWARD.split()).out == fmha("dispatch", FORWARD).out != ""


@pytest.mark.parametrize(
    ("words", "message"),
    [((f"{FORWARD} -page_block_size=16",), "page_block_size"), ((FORWARD, "--hdim", 32), "--hdim")],
)
def test_refusals(fmha, words, message):
    ran = fmha("dispatch", *words)
    assert (ran.status, message in ran.err) == (2, True)


def test_dispatch_names_the_instance_without_lse_as_the_runner_does(fmha, tmp_path):
    line = "tile_example_fmha_fwd -b=1 -h=1 -s=70 -d=64"
    bare, twin = (fmha("dispatch --json", text).json for text in (line, f"{line} -lse=1"))
    assert bare["forward"]["instance"] == twin["forward"]["instance"].replace("_lse_", "_nlse_")
    assert "_nlse_" in bare["forward"]["instance"]

    for name, flags in {"bare": ["--kernel", bare["kernel"]], "twin": []}.items():
        assert fmha("run", line, *flags, "-o", tmp_path / name).status == 0
    without, both = (read_case(tmp_path / name).outputs for name in ("bare", "twin"))
    assert (set(without), set(both)) == ({"o"}, {"o", "lse"})
    assert without["o"].tobytes() == both["o"].tobytes()
    assert fmha("sanitize --kernel ck_tile:gfx942,lse=false --pass forward").status == 0
    assert "forward alone" in fmha("sanitize --kernel ck_tile:gfx942,lse=false").err
