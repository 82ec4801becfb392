"""The emulator from the command line, on the wheel's AITER forward, which needs no build."""

import json
from dataclasses import replace

import pytest

from fmha_ref.atomics.report import Finding
from fmha_ref.backends import interface
from fmha_ref.families.plans.wheel import wheel_aiter
from tests.gpu.emulator_support import assemble, needs_decoder

pytestmark = pytest.mark.kernels
FORWARD = "--kernel aiter_v3:gfx942,version=2025 --pass forward --hdim 128 --seqlen-q 40 --seqlen-k 100"


@pytest.fixture
def objects():
    needs_decoder("gfx942")
    return wheel_aiter() / "hsa/gfx942/fmha_v3_fwd"


def test_diff_against_the_model(fmha, objects):
    done = fmha(f"diff {FORWARD} --backend emulator --json")
    assert (done.status, done.json["verdict"]) == (0, "identical")
    assert fmha(f"diff {FORWARD} --backend emulator --code-object", objects / "MI300/fwd_hd128_bf16_rtz.co").status == 1


def test_two_objects_on_one_input(fmha, objects):
    same = fmha(f"diff-objects {FORWARD} --against", objects / "MI300/fwd_hd128_bf16_rtna.co")
    other = fmha(f"diff-objects {FORWARD} --json --against", objects / "MI300/fwd_hd128_bf16_rtz.co")
    assert (same.status, other.status) == (0, 1)
    assert [check["verdict"] for check in other.json["tensors"].values()] == ["different", "identical"]  # o, lse


def test_two_objects_with_the_same_bits_differ_by_a_fault(fmha, objects, monkeypatch):
    run, runs = interface.run, []

    def second_strays(*arguments):
        runs.append(result := run(*arguments))
        stray = (Finding("out_of_bounds_read", "k", "forward", 1),) * (len(runs) - 1)
        return replace(result, audit=lambda: replace(result.memory, faults=stray))

    monkeypatch.setattr(interface, "run", second_strays)
    done = fmha(f"diff-objects {FORWARD} --against", objects / "MI300/fwd_hd128_bf16_rtna.co")
    assert (done.status, "o    0 of 5120" in done.out, "only in B: out_of_bounds_read" in done.out) == (1, True, True)


def test_sanitize_names_the_instruction_of_a_shipped_fault(fmha, objects):
    """The wheel sums batch offsets in 32 bits, so batch 2 lands on batch 0."""
    memory = json.dumps({"o": {"strides": [2**30, 128, 128, 1]}})
    done = fmha(f"sanitize {FORWARD} --batch 3 --backend emulator --json --memory", memory)
    stray, unwritten = done.json["faults"]
    assert (done.status, stray["kind"], unwritten["kind"]) == (1, "neighbour_write", "unwritten")
    assert stray["count"] == unwritten["count"] == 40 * 128
    assert (stray["workgroup"], stray["lands_in"][:9]) == ([0, 0, 2], "o[batch 0")
    assert "buffer_store" in stray["instruction"]


def test_one_workgroup_and_the_other_wave_order(fmha, objects):
    done = fmha(f"sanitize {FORWARD} --batch 3 --backend emulator --workgroup 0,0,1 --waves to_barrier --json")
    assert (done.status, done.json["highest_byte"]["lse"]) == (0, 2 * 40 * 4 - 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--waves lockstep", "--waves is for --backend emulator"),
        ("--backend emulator --waves sideways", "lockstep, to_barrier"),
        ("--backend emulator --workgroup 1", "tile, head and batch"),
        ("--backend emulator --workgroup 9,0,0", "no workgroup"),
        ("--backend emulator --max-instructions 500", "loop endlessly"),
        ("--backend emulator --code-object absent.co", "absent.co: No such file"),
        ("--backend emulator --kernel aiter_v3:gfx942,version=2025,addressing=repaired", "mends the model only"),
    ],
)
def test_bad_flags_get_one_message(fmha, objects, flags, words):
    done = fmha(f"sanitize {FORWARD} {flags}")
    assert (done.status, words in done.err) == (2, True), done.err


def test_a_wrong_object_gets_one_message(fmha, objects, tmp_path):
    images = {
        "corrupt": (objects / "MI300/fwd_hd128_bf16_rtna.co").read_bytes()[:9000],
        "built for gfx950": assemble("gfx950", "s_nop 0").image,
        "takes 16 bytes of arguments": assemble("gfx942", "s_nop 0").image,
    }
    for words, image in images.items():
        (tmp_path / "my.co").write_bytes(image)
        done = fmha(f"sanitize {FORWARD} --backend emulator --code-object", tmp_path / "my.co")
        assert (done.status, words in done.err) == (2, True), done.err


@pytest.mark.parametrize(("heads", "seqlen_q"), [(16, 1300), (3, 8500)])
def test_a_selection_finds_its_workgroup_where_the_kernel_deals_work_out_again(fmha, objects, heads, seqlen_q):
    shape = f"--heads {heads} --seqlen-q {seqlen_q} --seqlen-k {seqlen_q} --causal"
    chosen = f"--only-heads {heads - 2} --only-rows {seqlen_q // 4}"
    done = fmha(f"diff {FORWARD} {shape} {chosen} --backend emulator --json")
    assert (done.status, done.json["verdict"]) == (0, "identical")


def test_a_kernel_that_leaves_an_output_unwritten_is_faulty_and_not_different(fmha, objects):
    memory = json.dumps({"o": {"strides": [2**30, 128, 128, 1]}})
    assert fmha(f"diff {FORWARD} --batch 3 --backend emulator --json --memory", memory).json["verdict"] == "faulty"


def test_an_unwritten_output_is_found_in_a_selection_of_rows(fmha, objects):
    memory = json.dumps({"o": {"strides": [2**30, 128, 128, 1]}})
    done = fmha(f"sanitize {FORWARD} --batch 3 --only-rows 5,7 --backend emulator --json --memory", memory)
    (unwritten,) = (fault for fault in done.json["faults"] if fault["kind"] == "unwritten")
    assert (unwritten["count"], unwritten["row"]) == (2 * 128, 5)


@pytest.mark.wide
def test_ck_s_wider_tile_around_aiter_s_backward_is_no_stray_read(fmha, objects):
    call = "--kernel aiter_v3:gfx942,version=2025 --pass backward --hdim 192 --heads 2 --seqlen-q 2, --seqlen-k 1,"
    assert fmha(f"diff {call} --backend emulator").status == 0
