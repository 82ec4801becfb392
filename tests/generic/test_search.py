"""`verify` finds the options that a `generic` spec leaves out, and passes no wrong dump."""

import json
from dataclasses import replace

import pytest

import fmha_ref
from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.spec import Spec
from fmha_ref.files.case_file import write_case
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.compare import compare
from fmha_ref.verify.resolve import confirm, undecided
from fmha_ref.verify.resolve.candidates import Candidates, Open
from fmha_ref.verify.resolve.descent import Descent
from fmha_ref.verify.resolve.sample import DumpSample
from fmha_ref.workflows.recipe import Recipe
from tests.faults import blind_faults, known_faults
from tests.faults.campaign import KERNEL, SHAPES, located, rig_for
from tests.faults.injection import Rig
from tests.recordings.digests import hide_rows
from tests.support import external
from tests.verify.dumps import changed, dump_of, examined, posed

SMALL = {"seqlen_q": 100, "seqlen_k": 200, "hdim": 32, "dtype": "fp16"}
DESCRIBED = "generic:gfx942,dq=atomic"


def open_dump(spec, pass_="both", without=(), **problem):
    """The model's outputs under a spec, as a dump that names only the family and the GPU."""
    return dump_of(posed(spec.partition(",")[0], pass_, **SMALL | problem), spec, without)


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ("generic:sm90,block_n=32,walk=descending,lse_base=2,ds_scale=ds", {"mask": "top_left"}),
        ("generic:sm90,rescale=difference,lse_form=fma_score,row_sum=4x2.chain.far/4x8.far", {}),
        ("generic:gfx942,scale_at=q,qk_order=2x2x4,row_sum=4x4.packed.far", {"heads": 2, "kv_heads": 1}),
        ("generic:gfx950,log2e_at=exponent,dq=atomic,bwd_block_n=64", {}),
        ("generic:sm90,dq_exponent_fma=masked,dq_block_m=64", {"mask": "top_left", "seqlen_q": 200}),
        ("generic:gfx1201,splits=3,block_n=32", {}),
    ],
)
def test_the_open_options_are_found_and_the_pin_holds(spec, problem):
    dump = open_dump(spec, **problem)
    found = examined(dump)
    assert found.passed, str(found)
    assert compare(replace(dump, kernel=found.pin.removeprefix("--kernel "))).matches
    assert found.accuracy.verdict == "close"


def test_what_is_stated_binds_and_the_diagnosis_gives_the_spec():
    dump = replace(open_dump("generic:sm90,block_n=32", "forward"), kernel="generic:sm90,block_n=64")
    found = examined(dump)
    assert not found.passed and "block_n=32" in found.identified
    assert examined(dump, identify=True).passed


def test_a_gate_finds_only_the_fusing():
    assert examined(open_dump("generic:sm90,exponent_fma=none", "forward"), strict=True).passed
    assert not examined(open_dump("generic:sm90,block_n=32", "forward"), strict=True).passed


def test_rows_of_dq_that_get_only_zeros_do_not_mislead_the_search():
    case = hide_rows(posed("generic:gfx942,dq=atomic,bwd_block_n=64", "both", bias=True, **SMALL))
    sample = DumpSample(dump_of(case), [Block("queries", case.problem.sequences[0], 0, 0, 64)])
    assert not any(output.missed.any() for outputs in sample.replay(kernel_of(case), "backward") for output in outputs)


def test_the_stated_spec_is_run_whole_before_a_dump_fails(monkeypatch):
    monkeypatch.setattr(Candidates, "known_kernels", lambda self, start: [start.with_options({"out_cast": "truncate"})])
    monkeypatch.setattr(Descent, "cost", lambda *args, **keywords: 0)  # a sample that tells no kernels apart
    assert examined(open_dump("generic:sm90", "forward"), strict=True).passed


def test_a_resolved_spec_is_not_said_to_be_found():
    case = posed("generic:sm90,block_n=32", "forward", **SMALL)
    found = examined(replace(dump_of(case), kernel=str(kernel_of(case).spec)))
    assert found.passed and found.pin is None and found.undecided is None


def test_conventions_that_were_found_get_a_note():
    found = examined(open_dump("generic:sm90,lse_base=2,dq=atomic"))
    assert {"lse_base=2", "dq=atomic"} <= {note.partition(":")[0] for note in found.notes}
    assert found.to_dict()["addresses_checked"] is False


def test_a_truncating_cast_must_be_stated():
    dump = open_dump("generic:gfx942,p_cast=truncate", "forward", dtype="bf16")
    found = examined(dump)
    assert not found.passed and "p_cast=truncate" in found.identified
    assert examined(replace(dump, kernel="generic:gfx942,p_cast=truncate")).passed


def test_each_undecided_value_gives_the_whole_dump_and_a_decided_option_is_not_listed():
    dump = open_dump("generic:sm90,block_n=32", without=("lse", "d"), hdim=64, dtype="bf16")
    found = examined(dump)
    others = found.undecided.others
    assert found.undecided.whole and "ds_scale" in others and "block_n" not in others  # the scale is a power of two
    for name, value in others.items():
        assert compare(replace(dump, kernel=str(Spec.parse(found.kernel).with_options(**{name: value})))).matches, name


def test_a_fixed_order_of_dq_is_not_taken_for_atomics():
    found = examined(open_dump("generic:sm90,ds_scale=ds,bwd_log2e_at=exponent", seqlen_k=500))
    assert found.verdict == "identical" and "dq=chain" in found.kernel


def test_a_large_dump_is_confirmed_in_rounds(monkeypatch):
    monkeypatch.setattr(confirm, "SMALL_DUMP", 0)
    monkeypatch.setattr(undecided, "_WHOLE", 0)
    spec = "generic:gfx942,block_n=128,exponent_fma=none,row_sum=4x4.packed.far,lse_base=2,ds_scale=ds"
    found = examined(open_dump(spec, without=("lse", "d"), heads=4, seqlen_q=256, seqlen_k=256))
    assert found.verdict == "identical" and "the sampled rows" in str(found)


def test_an_architecture_alone_tries_it_last():
    cudnn = replace(open_dump("generic:sm90,preset=cudnn", without=("lse", "d", "dq_acc")), kernel="sm90")
    assert Spec.parse(examined(cudnn).kernel).family == "generic"
    assert not examined(changed(cudnn, "dv", (0, 7, 0, 3), 0.5)).passed
    one_key = dump_of(posed("flash_attn_2:sm90", "forward", seqlen_k=1), without=("lse",))  # any kernel gives this
    assert Spec.parse(examined(replace(one_key, kernel="sm90")).kernel).family == "flash_attn_2"


def each_fault():
    for number, fault in enumerate(known_faults.FAULTS + blind_faults.FAULTS):
        for mask in fault.masks:
            marks = () if number % 10 == 9 and mask == fault.masks[0] else pytest.mark.wide
            yield pytest.param(fault, mask, id=f"{fault.inject.__name__}-{mask}", marks=marks)


@pytest.mark.parametrize("kernel", [DESCRIBED, pytest.param(KERNEL, marks=pytest.mark.wide)], ids=["generic", "ck"])
@pytest.mark.parametrize(("fault", "mask"), list(each_fault()))
def test_an_injected_fault_fails_under_an_open_spec(fault, mask, kernel):
    faulty, _ = fault.inject(rig_for(SHAPES[0], mask, 0, kernel))
    assert not examined(replace(faulty.dump(), kernel="generic:gfx942")).passed


@pytest.mark.parametrize("mask", ["none", pytest.param("bottom_right", marks=pytest.mark.wide)])
def test_the_same_kernel_without_a_fault_passes(mask):
    found = examined(replace(rig_for(SHAPES[0], mask, 0, DESCRIBED).dump(), kernel="generic:gfx942"))
    assert found.passed, str(found)


@pytest.mark.parametrize("identify", [False, True])
def test_a_dump_with_dq_acc_is_held_to_atomics_even_if_a_chain_is_as_close(identify):
    dump = changed(open_dump("generic:sm90,dq=atomic", seqlen_k=60), "o", (0, 7, 0, 3), 0.5)
    found = examined(dump, identify=identify)
    assert not found.passed and "dq=atomic" in found.kernel


def test_a_skipped_tile_is_located():
    case = Recipe(make_problem(**SHAPES[0]), "both", "generic:sm90,ds_scale=ds,dq=atomic").case()
    rig = Rig(kernel_of(case), case)
    faulty, site = blind_faults.last_query_tile_skipped(rig)
    dump = replace(faulty.dump(), kernel="generic:sm90")
    found = examined(dump)
    assert not found.passed and located(found.diagnosis.location, site, dump, rig.dump())


@pytest.mark.parametrize("folder", ["triton", "sdpa"])
def test_recordings_of_real_kernels(folder):
    paths = [path for path in sorted(external(f"incoming/{folder}").iterdir()) if "efficient" not in path.name]
    assert paths
    for path in paths:
        mask = {"mask": "top_left"} if folder == "sdpa" and "causal" in path.name else {}
        found = fmha_ref.check(path, kernel="generic:gfx942" if "gfx942" in path.name else "generic:sm90", **mask)
        assert found.passed != ("BUG" in path.name), f"{path.name}\n{found}"
        assert found.passed or "query tile 3 (query rows 192-199) is missing" in str(found)


def test_the_commands_take_it(fmha, tmp_path):
    spec = "generic:gfx942,lse_base=2"
    dump = tmp_path / "dump.safetensors"
    write_case(dump, dump_of(posed(spec, heads=2, kv_heads=1, mask="top_left", **SMALL)))
    report = json.loads(fmha("verify", dump, "--kernel", "generic:gfx942", "--json").out)
    assert report["passed"] and report["undecided"]["others"] and report["accuracy"]["verdict"] == "close"

    compared = fmha("compare", dump, "--against", f"{spec},block_n=32")
    assert compared.status == 1 and " far" not in compared.out
    assert fmha("sanitize", "--kernel", spec).status == 2

    grid = tmp_path / "grid.toml"
    grid.write_text(f'format = "fmha-ref-grid/1"\nkernel = "{spec}"\nseqlen_q = [33, 70]\npass = "backward"\n')
    swept = fmha("sweep", grid)
    assert swept.status == 0 and "no access was checked" in swept.out
    assert fmha("golden", "make", grid, "-o", tmp_path / "set").status == 0
    assert fmha("golden", "check", tmp_path / "set").status == 0

    forward = fmha_ref.trace(dump, head=1, row=70, key=70, direction="forward")
    backward = fmha_ref.trace(dump, head=1, row=70, key=70, direction="backward")
    assert forward.s.shape == (128, 64) and backward.s.shape == (64, 128)
    assert forward.s[70, 6] == backward.s[6, 70]


def test_a_block_that_fails_again_gives_the_sample_another_part():
    dump = open_dump("generic:sm90", "forward", seqlen_q=128, seqlen_k=2048)
    candidates = Candidates(changed(dump, "o", (0, 7, 0, 3), 0.5), Open.UNSTATED)
    descent = Descent(candidates, next(candidates.starts()))
    block = Block("forward", dump.problem.sequences[0], 0, 0, 128)
    truth = descent.best
    descent.best = truth.with_options({"block_n": "16"})
    descent.add([block])
    descent.best = truth
    assert descent.cost(truth, descent.blocks) == 0
    descent.add([block, block])
    assert descent.cost(truth, descent.blocks) > 0
