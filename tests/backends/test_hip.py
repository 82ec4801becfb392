"""The hip backend from the command line: real code objects through the ctypes calls, on the stand-in runtime."""

import pytest

from fmha_ref.families.profile import PROFILE_VARIABLE
from fmha_ref.files.case_file import read_case
from fmha_ref.gpu.compiler import compile_kernel
from fmha_ref.gpu.device import pci
from tests.gpu.fake_runtime.library import use_fake_gpu
from tests.gpu.real import real_device
from tests.support import GOLDEN, assert_same_bits

pytestmark = pytest.mark.kernels

AITER_FORWARD = "--kernel=aiter_v3:gfx942,version=2025 --pass=forward --hdim=128 --seqlen-q=40 --seqlen-k=70"
# Takes the 512 bytes of AITER's forward, of which the first eight point to o.
STAND_IN = 'struct Args {{ short* o; char rest[504]; }}; extern "C" __global__ void forward(Args a) {{ {} }}'


@pytest.mark.parametrize(
    "name",
    [
        "ck-gfx942-features/varlen_causal_gqa",  # whose objects the emulator's tests build too
        "aiter-gfx942/both_2025_away",
        pytest.param("ck-gfx942/ck_both_d64", marks=pytest.mark.wide),
    ],
)
def test_recorded_cases_come_back_in_every_bit(monkeypatch, fmha, tmp_path, name):
    use_fake_gpu(monkeypatch, "gfx942")
    recorded = GOLDEN / f"{name}.safetensors"
    status, _, err = fmha("run --backend=hip", recorded, "-o", tmp_path / "out.safetensors")
    assert (status, "warning" in err) == (0, False)
    got = read_case(tmp_path / "out.safetensors")
    for tensor, expected in read_case(recorded).outputs.items():
        assert_same_bits(got.tensors[tensor], expected, tensor)


def test_diff_takes_the_compute_units_and_the_pci_id_from_the_device_and_repeats(monkeypatch, fmha, tmp_path):
    (tmp_path / "fa4e:c1:00.0").mkdir()
    (tmp_path / "fa4e:c1:00.0" / "device").write_text("0x74a0\n")
    monkeypatch.setattr(pci, "DEVICES", tmp_path)
    use_fake_gpu(monkeypatch, "gfx942", compute_units=228)
    done = fmha(f"diff --backend=hip --json --repeat=3 --mask=bottom_right {AITER_FORWARD}")
    found = done.json
    assert (done.status, found["verdict"], found["observed_faults"]) == (0, "identical", [])
    assert {"compute_units=228", "pci_id=0x74a0"} <= set(found["kernel"].split(","))
    assert "Over 3 runs, steady: o, lse." in found["notes"]


def test_a_profile_explains_a_device_that_the_default_model_does_not(monkeypatch, fmha, tmp_path):
    use_fake_gpu(monkeypatch, "gfx942", settings={"core": "rdna4"})
    monkeypatch.setenv(PROFILE_VARIABLE, "")  # so that what --profile sets is undone
    assert fmha(f"diff --backend=hip {AITER_FORWARD}")[0] == 1
    status, out, _ = fmha("calibrate --executions=8 -o", tmp_path / "profile.json")
    assert (status, "on bf16 and fp16: fits rdna4" in out) == (0, True)
    done = fmha(f"diff --backend=hip --json {AITER_FORWARD} --profile", tmp_path / "profile.json")
    found = done.json
    assert (done.status, found["verdict"], found["evidence"]["arithmetic"]) == (0, "identical", "measured")


@pytest.mark.parametrize(
    ("body", "kind"), [("a.o[1L << 33] = 1;", "gpu_fault"), ("while (*(volatile short*)a.o) {}", "gpu_hang")]
)
def test_a_fault_or_a_hang_is_a_verdict(monkeypatch, fmha, body, kind):
    use_fake_gpu(monkeypatch, "gfx942", settings={"max_instructions": 100_000})
    if kind == "gpu_hang":
        monkeypatch.setenv("FMHA_REF_GPU_TIMEOUT", "1.5")
    own = compile_kernel(STAND_IN.format(body), "gfx942")
    done = fmha(f"diff --backend=hip --json --repeat=2 {AITER_FORWARD} --code-object", own)
    found = done.json
    assert (done.status, found["verdict"]) == (1, "different")
    assert [(fault["kind"], fault["stage"]) for fault in found["observed_faults"]] == [(kind, "forward")]


@pytest.mark.wide
def test_the_guards_catch_cks_raw_pointer_tail_atomics(monkeypatch, fmha):
    use_fake_gpu(monkeypatch, "gfx942")
    problem = "--kernel=ck_tile:gfx942,version=2025,atomics=raw --pass=backward --seqlen-q=50 --seqlen-k=150"
    done = fmha(f"sanitize --backend=hip --json {problem}")
    found = done.json
    (fault,) = found["faults"]
    assert (done.status, fault["kind"], fault["tensor"], fault["bytes"]) == (
        1,
        "out_of_bounds_write",
        "dq_acc",
        [12800, 16384],
    )


@pytest.mark.parametrize(
    ("arch", "message"), [(None, "finds no usable GPU"), ("gfx950", "names gfx942, but this GPU is a gfx950")]
)
def test_no_device_or_another_is_one_message(monkeypatch, fmha, arch, message):
    use_fake_gpu(monkeypatch, arch)
    status, out, err = fmha(f"diff --backend=hip {AITER_FORWARD}")
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True)


def test_repeat_needs_a_gpu_backend(fmha):
    status, _, err = fmha(f"diff --backend=float64 --repeat=2 {AITER_FORWARD}")
    assert (status, "--repeat is for hip and torch" in err) == (2, True)


def test_kernels_says_where_they_are(fmha):
    done = fmha(f"kernels --json {AITER_FORWARD}")
    found = done.json
    (stage,) = found["stages"]
    assert (done.status, stage["stage"]) == (0, "forward")
    assert stage["path"].startswith(fmha("kernels --json").json["wheel"])
    assert stage["path"].endswith("hsa/gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_rtna.co")


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["none", "bottom_right"])
def test_this_amd_gpu_agrees_with_the_model(fmha, mask):
    real_device("hip").close()
    status, out, err = fmha(f"diff --backend=hip --repeat=3 --heads=2 --seqlen-q=200 --seqlen-k=700 --mask={mask}")
    assert status == 0, out + err
    assert "The real kernel did this" not in out
