"""`faulty`, and lists of known findings, on every surface."""

import json
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref.atomics.report import Finding
from fmha_ref.backends import interface
from fmha_ref.families.plans.wheel import wheel_aiter
from fmha_ref.files.case_file import write_case
from fmha_ref.problem.placement import Placement
from fmha_ref.testing.oracle import Oracle
from tests.gpu.emulator_support import needs_decoder
from tests.verify.dumps import changed, dump_of, examined, posed

RAW = "ck_tile:gfx1100,atomics=raw"
RAW_FLAGS = f"--kernel {RAW} --heads 2 --seqlen-q 40 --seqlen-k 64"
WHEEL = "aiter_v3:gfx942,version=2025"
WHEEL_FORWARD = f"--kernel {WHEEL} --pass forward --hdim 128 --seqlen-q 40 --seqlen-k 100"


def batch_sliced():
    """Q and dO are every second batch entry of larger tensors, which AITER's unpadded backward cannot address."""
    inputs = posed(WHEEL, batch=4, heads=2, seqlen_q=192, seqlen_k=192, hdim=128).inputs
    return {name: x[::2] if name in ("q", "do") else x[:2] for name, x in inputs.items()}


def test_stray_writes_are_faulty_on_every_surface(fmha, tmp_path):
    q, k, v, do = batch_sliced().values()
    out = fmha_ref.forward(q, k, v, kernel=WHEEL)
    grads = fmha_ref.backward(do, q, k, v, out.o, out.lse, kernel=WHEEL)
    found = fmha_ref.check(grads)
    assert (found.verdict, bool(found), found.tensors["dq"].verdict) == ("faulty", False, "identical")
    assert fmha_ref.check(grads, accept="faulty")
    assert not fmha_ref.check(grads, accept="faulty", dv=np.zeros_like(grads.dv))
    with pytest.raises(AssertionError, match="the kernel is at fault"):
        fmha_ref.assert_matches(grads)

    grads.save(tmp_path / "case.safetensors")
    done = fmha("verify", tmp_path / "case.safetensors", "--json")
    assert (done.status, done.json["verdict"], done.json["passed"]) == (1, "faulty", False)
    assert any(fault["kind"].endswith("_write") for fault in done.json["faults"])
    pinned = fmha("golden check", tmp_path / "case.safetensors")
    assert (pinned.status, "the kernel is faulty" in pinned.out) == (0, True)
    assert fmha("verify", tmp_path / "case.safetensors", "--accept", "near").status == 1
    assert fmha("verify", tmp_path / "case.safetensors", "--accept", "faulty").status == 0

    oracle = Oracle(WHEEL, tmp_path / "golden", tmp_path / "failure")
    outputs = {"o": out.o, "lse": out.lse, "do": do, "dk": grads.dk, "dv": grads.dv}
    with pytest.raises(AssertionError, match="verdict: faulty"):
        oracle.assert_matches(q, k, v, **outputs)
    assert oracle.assert_matches(q, k, v, accept="faulty", **outputs).verdict == "faulty"


def test_the_report_says_faulty_and_whose_memory_it_shows(fmha, tmp_path):
    write_case(tmp_path / "raw.safetensors", dump_of(posed(RAW, heads=2, seqlen_q=40, seqlen_k=64)))
    write_case(tmp_path / "corrupt.safetensors", changed(dump_of(posed(pass_="forward")), "o", ..., np.nan))
    for name in ("raw", "corrupt"):
        assert fmha("verify", tmp_path / f"{name}.safetensors", "--report", tmp_path / f"{name}.html").status == 1
    assert '"badge faulty"' in (tmp_path / "raw.html").read_text()
    corrupt = (tmp_path / "corrupt.html").read_text()
    assert ("The model's memory accesses: no findings" in corrupt, "Memory: no" in corrupt) == (True, False)


def test_a_near_run_of_a_faulty_kernel_needs_both_accepted():
    dump = dump_of(posed(RAW, heads=2, seqlen_q=40, seqlen_k=64), f"{RAW},functions=exact")
    assert [examined(dump, accept=each).verdict for each in (None, "near")] == ["near", "faulty"]
    assert [examined(dump, accept=each).passed for each in ("near", "faulty", "near,faulty")] == [False, False, True]


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        ("aiter_v3:gfx942", {"dtype": "fp8", "mask": "bottom_right", "seqlen_q": 600, "seqlen_k": 600}),
        ("ck_tile:gfx1250", {"alibi": True, "sink_logits": True}),
    ],
)
def test_a_known_defect_is_faulty_and_named_with_the_way_round_it(kernel, problem):
    found = examined(dump_of(posed(kernel, "forward", hdim=128, **problem)))
    (defect,) = found.faults.defects
    assert (found.verdict, found.exit_status, found.accuracy.verdict) == ("faulty", 1, "far")
    assert f"known defect: {defect.what} {defect.avoid}" in str(found)


def test_a_stray_read_is_a_warning_until_it_changes_an_output(fmha):
    """gfx1250's MXFP8 forward prefetches scales past their end; CK at head dim 160 reads K's next row."""
    found = examined(dump_of(posed("aiter_v3:gfx1250", "forward", dtype="mxfp8", hdim=128, seqlen_k=256)))
    assert (found.verdict, [each.tensor for each in found.faults.warnings]) == ("identical", ["k_scale"])
    assert fmha("sanitize --kernel aiter_v3:gfx1250 --dtype mxfp8 --hdim 128 --seqlen-k 256").status == 1

    case = posed("ck_tile:gfx942", "forward", heads=2, hdim=160)
    found = examined(dump_of(case))
    assert (found.verdict, str(found).count("known (no fault)")) == ("identical", 1)
    assert examined(dump_of(changed(case, "k", (0, 5, 1, 0), np.nan))).verdict == "faulty"  # 0 x NaN, in head 0


def test_the_vendors_findings_take_one_line_and_do_not_fail(fmha, tmp_path):
    done = fmha("sanitize --kernel ck_tile:gfx942 --hdim 160 --pass forward")
    assert (done.status, done.out.count("misplaced_read of k in forward")) == (0, 1)
    assert not fmha_ref.sanitize("ck_tile:gfx942", pass_="forward", hdim=160).faults
    (tmp_path / "grid.toml").write_text('kernel = "ck_tile:gfx942"\nhdim = 160\nseqlen_q = [64, 70]\npass = "forward"')
    done = fmha("sweep", tmp_path / "grid.toml")
    assert (done.status, done.out.count("known (no fault)")) == (0, 1)


def test_a_list_of_known_findings_holds_on_other_shapes_and_surfaces(fmha, tmp_path):
    known = tmp_path / "known.json"
    assert fmha(f"sanitize {RAW_FLAGS} --write-known", known).status == 1
    assert {entry["tensor"] for entry in json.loads(known.read_text())["findings"]} == {"dq_acc"}
    assert fmha(f"sanitize {RAW_FLAGS} --write-known", known).status == 2
    assert fmha(f"sanitize {RAW_FLAGS} --seqlen-q 75 --addresses-only --known", known).status == 0
    assert not fmha_ref.sanitize(RAW, heads=2, seqlen_q=75, known=known).faults

    write_case(dump := tmp_path / "dump.safetensors", dump_of(posed(RAW, heads=2, seqlen_q=50)))
    assert (fmha("verify", dump).status, fmha("verify", dump, "--known", known).status) == (1, 0)
    assert fmha_ref.check(dump, known=known).verdict == "identical"

    (grid := tmp_path / "grid.toml").write_text(f'kernel = "{RAW}"\nheads = 2\nseqlen_q = [40, 64]')
    assert fmha("sweep", grid, "--write-known", tmp_path / "swept.json").status == 1
    assert (tmp_path / "swept.json").read_text() == known.read_text()
    assert fmha("sweep", grid, "--known", known).status == 0
    assert fmha("sweep", grid, "--accept", "faulty").status == 0


def test_no_list_hides_a_finding_that_changes_a_result(fmha, tmp_path):
    q, k, v, do = batch_sliced().values()
    out = fmha_ref.forward(q, k, v, kernel=WHEEL)
    grads = fmha_ref.backward(do, q, k, v, out.o, out.lse, kernel=WHEEL)
    grads.save(dump := tmp_path / "case.safetensors")
    every = [dict(zip(("kind", "tensor", "stage"), each.key, strict=True)) for each in grads.memory.faults]
    (known := tmp_path / "all.json").write_text(json.dumps({"format": "fmha-ref-known/1", "findings": every}))
    for command in ("verify", "sanitize", "sanitize --addresses-only"):
        assert fmha(command, dump, "--known", known).status == 1
    assert "Not listed, since it changes a result" in fmha("verify", dump, "--write-known", tmp_path / "new.json").err


def test_a_listed_write_that_changes_a_bystander_is_not_hidden(fmha, tmp_path):
    fmha(f"sanitize {RAW_FLAGS} --write-known", tmp_path / "known.json")
    case = posed(RAW, seqlen_q=40, seqlen_k=64)
    beside = {"tensors": case.tensors | {"lengths": np.array([40, 4096], np.int32)}}
    case = replace(case, **beside, placement=Placement.parse({"lengths": {"after": "dq_acc"}}))
    write_case(tmp_path / "case.safetensors", interface.run(case).to_case())
    assert fmha("verify", tmp_path / "case.safetensors", "--known", tmp_path / "known.json").status == 1


@pytest.mark.parametrize("text", ["", "[]", '{"format": "fmha-ref-known/1", "findings": [{"kind": "race"}]}'])
def test_a_bad_list_is_refused(fmha, tmp_path, text):
    (tmp_path / "known.json").write_text(text)
    done = fmha(f"sanitize {RAW_FLAGS} --known", tmp_path / "known.json")
    assert (done.status, "known.json" in done.err) == (2, True)


@pytest.mark.kernels
def test_a_real_kernel_that_strays_with_the_right_bits_is_faulty(fmha, tmp_path, monkeypatch):
    needs_decoder("gfx942")
    run = interface.run

    def strays(*arguments):
        result = run(*arguments)
        stray = Finding("out_of_bounds_write", "o", "forward", 1024)
        return replace(result, audit=lambda: replace(result.memory, faults=(stray,)))

    monkeypatch.setattr(interface, "run", strays)
    done = fmha(f"diff {WHEEL_FORWARD} --backend emulator --json")
    assert (done.status, done.json["verdict"], done.json["observed_faults"][0]["count"]) == (1, "faulty", 1024)
    (grid := tmp_path / "grid.toml").write_text(f'kernel = "{WHEEL}"\nhdim = 128\nseqlen_q = 40\npass = "forward"')
    done = fmha("sweep --backend emulator", grid)
    assert (done.status, ": faulty" in done.out) == (1, True)
    assert fmha("sweep --backend emulator --accept faulty", grid).status == 0


@pytest.mark.kernels
def test_a_vendors_race_is_known_for_its_own_object_only(fmha, tmp_path):
    needs_decoder("gfx950")
    flags = "--kernel aiter_v3:gfx950,version=2025 --pass forward --hdim 128 --seqlen-q 600 --causal --backend emulator"
    done = fmha(f"diff {flags} --json")
    assert (done.status, [each["kind"] for each in done.json["known"]]) == (0, ["missing_wait", "race"])
    rebuilt = tmp_path / "rebuilt.co"
    rebuilt.write_bytes((wheel_aiter() / "hsa/gfx950/fmha_v3_fwd/fwd_hd128_bf16_causal.co").read_bytes() + b"\0")
    assert fmha(f"diff {flags} --code-object", rebuilt, "--write-known", tmp_path / "known.json").status == 1
    assert fmha(f"diff {flags} --code-object", rebuilt, "--known", tmp_path / "known.json").status == 0


@pytest.mark.parametrize("library", ["flash_attn", "aiter"])
def test_a_drop_in_raises_on_a_broadcast_gradient(library):
    torch = pytest.importorskip("torch")
    module = pytest.importorskip(f"fmha_ref.compat.{library}")

    def largest_dv(fix=lambda out: out):
        q, k, v = torch.randn(3, 1, 100, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
        v.requires_grad_()
        with module.modelling("gfx942,version=2026"):  # The CK of flash-attn 2.8.3 tests the rows.
            out = module.flash_attn_func(q, k, v)
        fix(out).sum(1).square().sum().backward()
        return v.grad.abs().max().item()

    def contiguous_gradient(out):
        out.register_hook(torch.Tensor.contiguous)
        return out

    with pytest.raises(fmha_ref.FaultyKernel, match=r"(?s)known defect: .*contiguous.*accept=") as raised:
        largest_dv()
    assert "Allocate more" not in str(raised.value)
    with module.modelling(accept="faulty"):
        wrong = largest_dv()
    right = largest_dv(contiguous_gradient)
    assert abs(wrong - right) > right / 2


def test_aiters_drop_in_raises_on_transposed_inputs():
    torch = pytest.importorskip("torch")
    from fmha_ref.compat.aiter import flash_attn_func

    packed = torch.randn(2, 192, 3, 2, 128).bfloat16().requires_grad_()
    out = flash_attn_func(*packed.unbind(2), deterministic=False)
    with pytest.raises(fmha_ref.FaultyKernel, match="contiguous"):
        out.backward(torch.randn_like(out))


def test_a_sweep_of_the_model_fails_on_a_known_defect(fmha, tmp_path):
    lines = ['kernel = "aiter_v3:gfx942"', 'dtype = "fp8"', 'mask = "bottom_right"', "hdim = 128", "seqlen_q = 600"]
    (grid := tmp_path / "grid.toml").write_text("\n".join(lines))
    done = fmha("sweep", grid)
    assert (done.status, "known defect" in done.out) == (1, True)
    assert fmha("sweep", grid, "--accept", "faulty").status == 0


@pytest.mark.parametrize("how", ["", "--addresses-only"])
def test_a_known_read_that_meets_an_infinity_is_a_fault_with_or_without_values(fmha, tmp_path, how):
    case = changed(posed("ck_tile:gfx942", "forward", heads=2, hdim=72), "k", (0, 5, 1), np.inf)
    write_case(tmp_path / "case.safetensors", case)
    assert fmha(f"sanitize {how}", tmp_path / "case.safetensors").status == 1


def test_a_harmless_known_read_stays_known_beside_a_harmful_one(fmha):
    flags = "--kernel ck_tile:gfx942,borrowed_strides=dot_do_o.do:q --hdim 72 --heads 2 --seqlen-k 200 --json"
    done = fmha(f"sanitize {flags} --memory", '{"q": {"strides": [36864, 288, 144, 1]}}')
    tensors = {group: {finding["tensor"] for finding in done.json[group]} for group in ("faults", "known")}
    assert (done.status, tensors) == (1, {"faults": {"do"}, "known": {"k", "v"}})


def test_a_list_that_is_written_again_keeps_its_reasons(fmha, tmp_path):
    mine = {"kind": "neighbour_write", "tensor": "dq_acc", "stage": "dq_dk_dv", "why": "adds zeros"}
    (known := tmp_path / "known.json").write_text(json.dumps({"format": "fmha-ref-known/1", "findings": [mine]}))
    fmha(f"sanitize {RAW_FLAGS} --overwrite --known", known, "--write-known", known)
    listed = json.loads(known.read_text())["findings"]
    assert (len(listed), mine in listed) == (2, True)
