"""CK on gfx11, where its tail atomics strayed. No package has such a tree, so see trees.py for how one is given."""

from dataclasses import replace

import pytest

from fmha_ref.backends.interface import run
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.repro.gallery import GALLERY
from tests.gpu.emulator_matrix import DROPOUT, GROUP, MASK, TAILS
from tests.gpu.emulator_support import needs_decoder
from tests.gpu.test_emulator_kernels import differences, summary
from tests.recordings.digests import findings_of, read_digests
from tests.recordings.trees import PATCHED, given_tree

CK, CK_GFX1151 = (f"ck_tile:{arch},version=2026" for arch in ("gfx1100", "gfx1151"))
TAIL_SHAPES = [
    {"heads": 2, "seqlen_q": 40, "seqlen_k": 64},
    {"batch": 2, "heads": 2, "kv_heads": 1, "seqlen_q": 50, "seqlen_k": 150},
    {"batch": 3, "heads": 2, "seqlen_q": 1, "seqlen_k": 70},  # the tail crosses every later head
    {"heads": 1, "seqlen_q": 127, "seqlen_k": 300},
]
PADDED = GROUP | MASK | DROPOUT | {"dtype": "fp16", "alibi": True, "hdim": 72, "heads": 2, "kv_heads": 1}
OTHERS = {
    "masks": Recipe(make_problem(heads=2, kv_heads=1, **TAILS, **MASK), "both", f"{CK},rescale=always"),
    "fp16, bias": Recipe(make_problem(dtype="fp16", hdim=32, bias=True, **TAILS, **MASK), "backward", CK),
    "most features, raw": Recipe(make_problem(**PADDED), "backward", f"{CK_GFX1151},atomics=raw,dq_acc_layout=B"),
}


@pytest.fixture
def tree():
    needs_decoder("gfx1100")
    found = given_tree(PATCHED)
    if "gfx11" not in found.origin:
        pytest.skip("FMHA_REF_CK_PATCHED does not mention gfx11")
    return found


def assert_equals_the_model(emulated):
    case = replace(emulated.case, kernel=str(emulated.kernel))
    modelled = run(case)
    assert not differences(case, emulated.outputs, modelled.outputs)
    assert summary(emulated) == summary(modelled)
    assert findings_of(emulated.memory) == findings_of(modelled.memory)


@pytest.mark.wide
@pytest.mark.kernels
@pytest.mark.parametrize("layout", "AC")
@pytest.mark.parametrize("shape", TAIL_SHAPES, ids=lambda shape: str(shape["seqlen_q"]))
def test_the_raw_build_strays_as_the_model_says_and_the_buffer_build_does_not(tree, shape, layout):
    specs = (f"{CK},dq_acc_layout={layout},atomics={way}" for way in ("raw", "buffer"))
    raw, buffer = (tree.record(Recipe(make_problem(**shape), "backward", spec), with_findings=True) for spec in specs)
    assert_equals_the_model(raw)
    assert_equals_the_model(buffer)
    assert all("global_atomic_cmpswap_b32" in fault.instruction for fault in raw.memory.faults)
    assert buffer.memory.faults == ()
    assert sum(fault.count for fault in raw.memory.faults) == buffer.memory.count("dropped", "dq_acc") > 0
    assert not differences(raw.case, raw.outputs, buffer.outputs)


@pytest.mark.wide
@pytest.mark.kernels
@pytest.mark.parametrize("name", OTHERS)
def test_other_instances(tree, name):
    assert_equals_the_model(tree.record(OTHERS[name], with_findings=True))


@pytest.mark.wide
@pytest.mark.kernels
@pytest.mark.parametrize("name", ["tail-atomics", "tail-atomics-nan", "tail-atomics-integer"])
def test_the_gallery_s_entries_run_on_machine_code(tree, name):
    for fixed in (False, True):
        saved = GALLERY[name].run().to_case(fixed)
        emulated = tree.run(saved)
        assert_equals_the_model(emulated)
        assert bool(emulated.memory.faults) != fixed


def test_the_recorded_machine_code_strays_only_with_raw_atomics():
    """test_replay.py holds the model to these findings."""
    strays = {"raw": [], "buffer": []}
    for digest in read_digests():
        if digest.recipe.kernel.startswith("ck_tile:gfx11") and digest.findings is not None:
            way = "raw" if "atomics=raw" in digest.recipe.kernel else "buffer"
            strays[way].append("out_of_bounds_write dq_acc dq_dk_dv" in digest.findings)
    assert {way: set(found) for way, found in strays.items()} == {"raw": {True}, "buffer": {False}}
