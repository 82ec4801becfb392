"""What is stated binds, what is left out is found from the dump, and a gate leaves only the fusing open."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref.backends import model
from fmha_ref.backends.interface import run
from fmha_ref.families.spec import Spec
from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.problem.errors import NotModelled
from fmha_ref.testing.oracle import Oracle
from fmha_ref.verify.steps import verify_case
from tests.support import GOLDEN
from tests.verify.dumps import CK, changed, dump_of, examined, posed

RECORDINGS = [path for path in sorted(GOLDEN.glob("*/*.safetensors")) if read_case(path).evidence != "model"]
FUSING = "unfused_keys=23+31,unfused_keys_backward=64-127"


def savez(path, case, **options):
    np.savez(path, **case.tensors, **options)
    return path


def flipped(case, name, at):
    tensor = case.tensors[name].copy()
    tensor.view(f"u{tensor.itemsize}")[at] ^= 1
    return replace(case, tensors=case.tensors | {name: tensor})


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_recording_passes_from_its_family_alone_and_fails_with_one_bit_off(path):
    case = read_case(path)
    recorded = Spec.parse(case.kernel)
    stripped = replace(case, kernel=f"{recorded.family}:{recorded.arch}")
    found = examined(stripped, accept="faulty")
    assert found.passed, str(found)
    # On lengths that AITER declines, gfx1250's backward really writes out of bounds.
    assert (found.verdict == "faulty") == (recorded.options.get("dispatch") == "forced")
    assert examined(replace(case, kernel=found.kernel), accept="faulty", strict=True).passed

    random = np.random.default_rng(list(path.name.encode()))
    name = random.choice([name for name in case.outputs if not name.startswith("dq")])
    at = np.unravel_index(random.choice(np.flatnonzero(np.isfinite(case.tensors[name]))), case.tensors[name].shape)
    assert examined(flipped(stripped, name, at), accept="faulty").exit_status == 1


@pytest.mark.parametrize(
    "name", ["ck-gfx942/ck_both_d64", "ck-gfx950/fwd_trload_d128_causal_gqa", "aiter-gfx942/both_2025_away"]
)
def test_an_architecture_is_enough_and_the_printed_pin_works(fmha, name):
    path = GOLDEN / f"{name}.safetensors"
    recorded = Spec.parse(read_case(path).kernel)
    done = fmha("verify", path, "--kernel", recorded.arch, "--json")
    assert (done.status, Spec.parse(done.json["kernel"]).family) == (0, recorded.family)
    assert fmha("verify", path, "--strict", *shlex.split(done.json["pin"])).status == 0


def test_what_is_stated_binds_unless_identify_opens_it():
    dump = dump_of(posed("ck_tile:gfx942", "forward"), CK)
    assert examined(dump).passed
    stated = replace(dump, kernel="ck_tile:gfx942,bf16_cast=truncate")
    found = examined(stated)
    assert (found.exit_status, "bf16_cast=nearest_even" in found.identified) == (1, True)
    assert examined(stated, identify=True).passed


@pytest.mark.parametrize(
    ("stated", "other"),
    [
        ("aiter:gfx942,bf16_cast=truncate", "aiter:gfx942,v3_bf16_cast=nearest_even"),
        ("aiter_v3:gfx942,compute_units=304", "aiter_v3:gfx942,device=mi308"),
        ("ck_tile:gfx942,pipeline=qr", "ck_tile:gfx942,splits=2"),
    ],
)
def test_an_option_binds_the_others_that_it_decides(stated, other):
    dump = dump_of(posed(stated, "forward", hdim=128, seqlen_q=200, seqlen_k=300), other)
    assert not examined(dump).passed
    assert examined(replace(dump, kernel=stated.partition(",")[0])).passed


def test_a_resolved_spec_means_one_build():
    case = posed(CK, "forward")
    resolved = str(run(case).kernel).replace("pipeline=qr_async", "pipeline=qr")
    split = dump_of(case, f"{CK},splits=2")
    assert (examined(split).passed, examined(replace(split, kernel=resolved)).passed) == (True, False)


def test_a_tile_that_no_vendor_ships_explains_a_failure_and_does_not_pass():
    found = examined(dump_of(posed(CK, "forward"), f"{CK},tile=128x32"))
    assert (found.exit_status, "tile=128x32" in found.identified) == (1, True)


def test_a_gate_passes_other_fusing_and_fails_another_cast(fmha, tmp_path):
    case = posed(CK, heads=2, seqlen_q=200, seqlen_k=384)
    oracle = Oracle(CK, tmp_path / "golden", tmp_path / "failure")
    fused = dump_of(case, f"{CK},{FUSING},rescale_fma=false")
    cast = dump_of(case, f"{CK},bf16_cast=truncate")
    assert not examined(replace(fused, kernel=str(run(case).kernel))).passed

    assert fmha("verify", savez(tmp_path / "fused.npz", fused), "--kernel", CK, "--strict").status == 0
    assert oracle.assert_matches(**fused.tensors).passed
    done = fmha("verify", savez(tmp_path / "cast.npz", cast), "--kernel", CK, "--strict")
    assert (done.status, "bf16_cast=truncate" in done.out) == (1, True)
    assert fmha("verify", tmp_path / "cast.npz", "--kernel", CK).status == 0
    with pytest.raises(AssertionError, match="bf16_cast=truncate") as failure:
        oracle.assert_matches(**cast.tensors)
    assert fmha(str(failure.value).rpartition("fmha-ref ")[2]).status == 1
    assert oracle.assert_matches(**cast.tensors, identify=True).passed


def test_golden_check_is_a_gate(fmha):
    path = GOLDEN / "ck-gfx942/ck_both_d64.safetensors"
    assert fmha("golden check", path, "--kernel", CK).status == 0
    done = fmha("golden check", path, "--kernel", "ck_tile:gfx942")
    assert (done.status, "this spec would match: ck_tile:gfx942,version=2025" in done.out) == (1, True)


def test_a_result_remembers_what_was_stated():
    q, k, v = posed(pass_="forward").inputs.values()
    mine = fmha_ref.forward(q, k, v, kernel=CK).o
    assert fmha_ref.check(fmha_ref.forward(q, k, v, kernel="ck_tile:gfx942"), o=mine)
    assert not fmha_ref.check(fmha_ref.forward(q, k, v, kernel="ck_tile:gfx942"), o=mine, strict=True)
    assert not fmha_ref.check(fmha_ref.forward(q, k, v, kernel="ck_tile:gfx942,bf16_cast=truncate"), o=mine)


@pytest.mark.parametrize("kernel", ["aiter:gfx942", "gfx942"])
def test_a_dump_that_does_not_say_whether_it_is_deterministic(fmha, tmp_path, kernel):
    case = posed("aiter:gfx942", seqlen_q=333, seqlen_k=333, hdim=128, mask="bottom_right")
    dump = dump_of(case, without=("lse", "d"), deterministic=True)
    done = fmha("verify", savez(tmp_path / "open.npz", dump, causal=True), "--kernel", kernel, "--json")
    assert (done.status, done.json["verdict"]) == (0, "identical")
    assert done.json["pin"].endswith(" --deterministic")
    stated = savez(tmp_path / "stated.npz", dump, causal=True, deterministic=False, is_v3_atomic_fp32=True)
    assert fmha("verify", stated, "--kernel", kernel).status == 1


@pytest.mark.parametrize("flags", [{}, pytest.param({"identify": True}, marks=pytest.mark.wide)])
def test_a_looser_build_is_never_adopted_on_its_bound(flags):
    case = posed("aiter_v3:gfx942", "backward", seqlen_q=1536, seqlen_k=1536, hdim=64)
    narrow = dump_of(case, "aiter_v3:gfx942,atomic_bits=16,atomic_order=5", without=("dq_acc",))
    found = examined(narrow, **flags)
    assert (found.verdict, found.identified) == ("different", None)
    assert "atomic_bits=16" in found.diagnosis.identification.looser
    assert examined(replace(narrow, kernel="aiter_v3:gfx942,atomic_bits=16")).verdict == "legal"


def test_one_flipped_last_bit_is_not_taken_for_another_fusing():
    """Unfusing one key position does change just one LSE of so small a dump, now and then."""
    case = posed(CK, "forward", seqlen_q=128, seqlen_k=64)
    right = dump_of(case)
    others = (dump_of(case, f"{CK},unfused_keys={key}").tensors for key in range(32, 59))
    lone = [x["lse"] for x in others if (x["lse"] != right.tensors["lse"]).sum() == 1]
    assert lone
    assert not examined(changed(right, "lse", ..., lone[0])).passed


def test_a_whole_run_under_the_wrong_fusing_stops_early(monkeypatch):
    dump = dump_of(posed(CK, "forward", heads=24, seqlen_q=512, seqlen_k=512), f"{CK},{FUSING}", without=("lse",))
    finished, execute = [], model.execute
    monkeypatch.setattr(model, "execute", lambda *args: finished.append(execute(*args)) or finished[-1])
    found = examined(dump)
    assert (found.passed, "unfused_keys=23+31" in found.kernel, len(finished)) == (True, True, 1)


def test_a_dump_of_a_kernel_that_has_no_model_is_refused_and_not_failed():
    case = posed("aiter:gfx942", "forward", seqlen_q=64, seqlen_k=2048)
    with pytest.raises(NotModelled, match="native_splitkv"):
        examined(dump_of(case, "ck_tile:gfx942,tile=64x32,functions=exact,bf16_cast=nearest_away"))
    assert examined(dump_of(case, "aiter:gfx942,num_splits=1")).passed


@pytest.mark.parametrize(
    ("asked", "computed", "says"),
    [
        ({"mask": "bottom_right"}, {"mask": "top_left"}, "the mask is aligned top-left"),
        ({"mask": "bottom_right", "window": (40, 0)}, {"window": (-1, 0)}, "the window is ignored"),
        ({"mask": "bottom_right", "window": (40, 0)}, {"window": (41, 0)}, "the window is off by one"),
        ({}, {"softmax_scale": 0.15}, "the softmax scale is another (--scale 0.15)"),
    ],
)
@pytest.mark.parametrize("without", [(), ("lse", "d", "dq_acc")])
def test_a_mistake_in_the_backward_alone_is_named(asked, computed, says, without):
    case = posed(CK, **asked)
    forward = dump_of(replace(case, pass_="forward")).outputs
    backward = dump_of(replace(case, pass_="backward", tensors=case.tensors | forward), **computed).tensors
    found = examined(replace(case, tensors={name: x for name, x in backward.items() if name not in without}))
    cause = found.diagnosis.identification
    assert (found.exit_status, cause.explains) == (1, True)
    assert cause.mistakes[0].startswith(f"in the backward alone, {says}")


def test_no_cause_is_named_that_the_dump_cannot_tell():
    case = posed("ck_tile:gfx942", "forward", seqlen_q=1, seqlen_k=1, softmax_scale=0.25)
    large = np.zeros_like(case.tensors["q"])
    large[..., 0] = 133120
    found = examined(replace(case, tensors=case.tensors | {"q": large, "k": large, "o": case.tensors["v"]}))
    assert (found.exit_status, found.diagnosis.identification.mistakes) == (1, ())
    assert (found.accuracy.verdict, "the dump's o is finite" in str(found)) == ("close", True)


def test_each_query_heads_dk_is_checked_and_summed_as_the_host_does(fmha, tmp_path):
    case = posed("flash_attn_2:sm90", dtype="fp16", heads=8, kv_heads=1, seqlen_q=64, seqlen_k=512, hdim=128)
    like = np.zeros((1, 512, 8, 128), np.float16)
    result = run(replace(case, per_head={"dk": like, "dv": like}))
    np.savez(tmp_path / "right.npz", **case.inputs | result.outputs | result.per_head)
    assert fmha("verify", tmp_path / "right.npz", "--kernel", "sm90").status == 0
    smallest = np.unravel_index(abs(result.per_head["dk"]).argmin(), like.shape)  # lost in the sum's rounding
    result.per_head["dk"].view("u2")[smallest] ^= 1
    np.savez(tmp_path / "off.npz", **case.inputs | result.outputs | result.per_head)
    for flags in ([], ["--only-rows", smallest[1]]):
        assert fmha("verify", tmp_path / "off.npz", "--kernel", "flash_attn_2:sm90", *flags).status == 1


def test_a_partial_spec_in_a_case_file_is_open_too(fmha, tmp_path):
    write_case(tmp_path / "harness.safetensors", dump_of(posed("ck_tile:gfx942", "forward"), CK))
    assert fmha("verify", tmp_path / "harness.safetensors").status == 0


@pytest.mark.parametrize(
    ("build", "stated", "problem", "without"),
    [
        ("aiter:gfx942,ck_bf16_cast=nearest_away", "gfx942", {"seqlen_k": 300}, ("d", "dq_acc")),
        ("ck_tile:gfx950,pipeline=qr", "ck_tile:gfx950", {"seqlen_k": 200, "hdim": 128}, ("lse", "d", "dq_acc")),
        ("ck_tile:gfx942,splits=2", "ck_tile:gfx942", {"seqlen_q": 33, "hdim": 128}, ("o", "lse", "d", "dq_acc")),
    ],
)
def test_builds_that_only_the_gradients_tell_apart(build, stated, problem, without):
    mask = {} if build.startswith("aiter") else {"mask": "bottom_right"}
    found = examined(dump_of(posed(stated, **problem, **mask), build, without))
    assert found.passed, str(found)


def test_a_diagnosis_that_breaks_does_not_change_the_verdict(monkeypatch):
    monkeypatch.setattr("fmha_ref.verify.diagnose.diagnosis.identify", lambda *_: 1 / 0)
    found = verify_case(changed(dump_of(posed(pass_="forward")), "o", (0, 3), 1.0))
    assert (found.exit_status, "ZeroDivisionError" in str(found)) == (1, True)


def test_a_view_in_the_dump_of_a_call_that_got_a_copy_is_named():
    case = posed(CK, heads=2, seqlen_q=100, seqlen_k=100)
    broadcast = np.broadcast_to(case.tensors["do"][:, :1], case.tensors["do"].shape)
    dump = dump_of(replace(case, tensors=case.tensors | {"do": broadcast.copy()}))
    found = examined(replace(dump, placement=dump.placement.with_strides_of({"do": broadcast})))
    assert (found.exit_status, "contiguous copy of do" in found.diagnosis.identification.mistakes[0]) == (1, True)


@pytest.mark.parametrize("identify", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_a_gain_in_dq_is_not_taken_for_a_build_with_16_bit_atomics(identify):
    case = posed("aiter_v3:gfx942", "backward", seqlen_q=512, seqlen_k=1536, hdim=64)
    dump = dump_of(case, without=("dq_acc",))
    found = examined(changed(dump, "dq", ..., dump.tensors["dq"] * 1.01), identify=identify)
    assert (found.verdict, found.identified, "atomic_bits=32" in found.kernel) == ("different", None, True)
