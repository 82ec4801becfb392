"""Evidence levels come from the recordings, and from nothing else."""

import json
import re
import shutil

import pytest

from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.families import evidence
from fmha_ref.families.registry import FAMILIES, resolve
from fmha_ref.files.case_file import read_case
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe
from tests.families import aiter_objects
from tests.recordings.digests import read_digests, record
from tests.recordings.index import index_text
from tests.recordings.support_table import recorded_table
from tests.support import GOLDEN, ROOT

CK, FA2, V3 = "ck_tile:gfx942,version=2025", "flash_attn_2:sm90", "aiter_v3:gfx942,version=2025"
SHAPE = {"seqlen_q": 100, "seqlen_k": 150}


def level(spec, pass_="forward", **options):
    return resolve(spec, make_problem(**SHAPE | options), pass_).evidence.order


def test_the_index_is_what_the_recordings_give():
    assert evidence.INDEX.read_text() == index_text(), "run: python -m tests.regenerate evidence"


def test_each_object_of_aiter_2026_has_its_digests():
    recorded = [code_object for code_object, seed, _ in aiter_objects.digests_of_2026() if seed == 0]
    assert sorted(map(aiter_objects.label, recorded)) == sorted(map(aiter_objects.label, aiter_objects.modelled(2026)))


def test_no_family_writes_a_level():
    sources = set((ROOT / "fmha_ref" / "families").rglob("*.py")) - {evidence.INDEX.with_name("evidence.py")}
    assert [path for path in sources if re.search(r'"(machine_code|hardware)"|Evidence\("', path.read_text())] == []


@pytest.mark.parametrize(
    ("spec", "pass_", "options", "recorded", "others"),
    [
        (FA2, "backward", {"dtype": "fp16"}, "hardware", "matrix=exact functions=exact compute_units=114"),
        (FA2, "backward", {"dtype": "fp16"}, "hardware", "key_tail=unmasked borrowed_strides=dot_do_o.do:o"),
        (CK, "forward", {}, "machine_code", "matrix=exact unfused_keys=5 rescale_fma=false tile=128x32 splits=5"),
        (CK, "backward", {}, "machine_code", "bf16_cast=nearest_away dq_acc_layout=B unfused_keys_backward=3"),
        (V3, "both", {"hdim": 128}, "machine_code", "functions=exact addressing=repaired"),
    ],
)
def test_another_build_than_the_recorded_one_rests_on_the_source(spec, pass_, options, recorded, others):
    assert level(spec, pass_, **options) == recorded
    for option in others.split():
        assert level(f"{spec},{option}", pass_, **options) == "source", option


def test_evidence_from_a_patched_tree_says_so():
    patched = kernel_of(read_case(GOLDEN / "mx/ck_qr_d128_causal_gqa.safetensors")).evidence
    assert str(patched).startswith("operation order: machine_code (of a patched tree);")
    assert patched.to_dict()["patched_tree"]
    assert not resolve(CK, make_problem(**SHAPE), "forward").evidence.patched_tree


def test_shapes_and_the_order_of_atomics_may_differ_from_the_recording_s():
    assert level(f"{CK},atomic_order=descending", "both", batch=5, seqlen_q=999, seqlen_k=77) == "machine_code"


def test_features_that_were_recorded_apart_are_not_claimed_together():
    assert level(CK, mask="bottom_right", alibi=True) == level(CK, dtype="fp16", mask="bottom_right", dropout_p=0.1)
    assert level(CK, mask="bottom_right", alibi=True) == "machine_code"
    assert level(CK, mask="bottom_right", alibi=True, dropout_p=0.1) == "source"


def test_a_family_that_launches_another_s_kernel_has_that_kernel_s_level():
    assert level("aiter:gfx942,version=2025", hdim=128, seqlen_q=300) == "machine_code"
    assert level("aiter:gfx942,version=2025,matrix=exact", hdim=128, seqlen_q=300) == "source"
    assert level("rocm_ck:gfx942,version=2025") == "machine_code"  # its forward is CK Tile's
    assert level("rocm_ck:gfx942,version=2025", "backward", dtype="fp16", hdim=128) == "source"  # its host is its own


def test_a_copy_of_a_family_inherits_no_evidence(monkeypatch):
    monkeypatch.setitem(FAMILIES, "copy", FAMILIES["flash_attn_2"])
    problem = make_problem(seqlen_q=256)
    assert resolve("flash_attn_2:sm90", problem, "backward").evidence.order == "hardware"
    assert resolve("copy:sm90", problem, "backward").evidence.order == "source"


def test_deleting_a_recording_lowers_a_claim(tmp_path, monkeypatch):
    mx = {"dtype": "mxfp8", "hdim": 128, "seqlen_k": 256}
    row = "| `aiter_v3:gfx1250` | `machine_code` |"

    def claims():
        (line,) = (line for line in recorded_table().splitlines() if line.startswith(row))
        return level("aiter_v3:gfx1250", **mx), "mxfp8" in line

    assert claims() == ("machine_code", True)
    golden = shutil.copytree(GOLDEN, tmp_path / "golden", ignore=shutil.ignore_patterns("aiter_b*", "aiter_v3.jsonl"))
    (tmp_path / "index.json").write_text(index_text(golden))
    monkeypatch.setattr(evidence, "INDEX", tmp_path / "index.json")
    evidence.shipped_index.cache_clear()
    try:
        assert claims() == ("source", False)
    finally:
        evidence.shipped_index.cache_clear()


def test_only_a_real_kernel_is_recorded_and_a_digest_never_changes(tmp_path):
    """The model stands in for a real kernel here, in a folder that is thrown away."""
    recipe = Recipe(make_problem(seqlen_q=[5, 9]), "forward", CK)
    case = recipe.case()
    result = run(case)
    with pytest.raises(AssertionError, match="only a real kernel"):
        record(recipe, case, result.outputs, result.produced_by, folder=tmp_path)
    record(recipe, case, result.outputs, "emulated", folder=tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True) + "\n")  # the same, in another order
    record(recipe, case, result.outputs, "emulated", folder=tmp_path)
    (digest,) = read_digests(tmp_path)
    changed = result.outputs | {"o": -result.outputs["o"]}
    assert digest.recipe.problem == recipe.problem
    assert digest.differing(case, changed) == ["o"]
    with pytest.raises(AssertionError, match="no longer gives"):
        record(recipe, case, changed, "emulated", folder=tmp_path)
