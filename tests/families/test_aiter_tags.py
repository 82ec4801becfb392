"""AITER's tags as releases: what each host picks, what is refused, and how a checkout is recognised.

tests/recordings replays what the tags' machine code gave.
"""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.families.aiter import checkout
from fmha_ref.families.aiter.releases import ROWS, TAGS
from fmha_ref.families.ck.releases import RELEASES as CK_RELEASES
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import dispatch, resolve
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.verify.resolve.candidates import Candidates, Open
from fmha_ref.verify.steps import verify_run
from fmha_ref.workflows.recipe import Recipe
from tests.families import aiter_objects
from tests.support import assert_same_bits
from tests.verify.dumps import dump_of, examined, posed

CAUSAL = {"mask": "bottom_right"}
HDIM_192 = {"hdim": 192, "hdim_v": 128}


def problem_of(**options):
    return make_problem(**{"hdim": 128, "heads": 1, "seqlen_q": 130, "seqlen_k": 70} | options)


def case_of(spec, pass_="forward", **options):
    problem = problem_of(**options)
    return Recipe(problem, pass_, spec).case()


def chosen(spec, direction, options):
    """The object's name, "ck", or None."""
    instance = dispatch(spec, problem_of(**options), direction)[direction].instance
    if instance is None:
        return None
    return instance.name.split("/", 1)[1].removesuffix(".co") if "/" in instance.name else "ck"


@pytest.mark.parametrize(
    ("spec", "direction", "options", "tag", "before", "after"),
    [
        ("aiter:gfx950", "backward", {"hdim": 64}, "0.1.7.post1", "bwd_hd64_bf16_a32_rtne_pssk", "ck"),
        ("aiter:gfx942", "forward", HDIM_192, "0.1.8", "ck", "MI300/fwd_hd192x128_bf16_rtna"),
        (
            "aiter:gfx942,atomic_bits=16",
            "backward",
            {"seqlen_q": 64, "seqlen_k": 64, **CAUSAL},
            "0.1.11",
            None,
            "bwd_hd128_bf16_causal_a16_rtna",
        ),
        (
            "aiter_v3:gfx950",
            "backward",
            HDIM_192 | CAUSAL,
            "0.1.10.post2",
            None,
            "bwd_hd192_128_bf16_causal_br_a32_pssk",
        ),
        ("aiter:gfx950", "backward", HDIM_192 | CAUSAL, "0.1.11", "ck", "bwd_hd192_128_bf16_causal_br_a32_pssk"),
        ("aiter:gfx942", "forward", {"dtype": "fp8"}, "0.1.11", "ck", "MI300/fwd_hd128_fp8"),
        ("aiter:gfx950", "forward", {"dtype": "fp8"}, "0.1.14", "ck", "fwd_hd128_fp8"),
        ("aiter:gfx942", "forward", {"dtype": "fp8", "heads": 3, "kv_heads": 1}, "0.1.14", "MI300/fwd_hd128_fp8", "ck"),
        (
            "aiter:gfx942,pci_id=0x74a2",
            "forward",
            {},
            "0.1.12",
            "MI300/fwd_hd128_bf16_rtna",
            "MI308/fwd_hd128_bf16_rtna",
        ),
        (
            "aiter:gfx942,pci_id=0x74a1,compute_units=80",
            "forward",
            {},
            "0.1.12",
            "MI308/fwd_hd128_bf16_rtna",
            "MI300/fwd_hd128_bf16_rtna",
        ),
        ("aiter_v3:gfx1250", "forward", {}, "0.1.17", None, "fmha_bf16_pertokenBf16_hd128_128x256"),
    ],
)
def test_the_tag_at_which_a_choice_changes(spec, direction, options, tag, before, after):
    tags = list(TAGS)
    assert chosen(f"{spec},version={tags[tags.index(tag) - 1]}", direction, options) == before
    assert chosen(f"{spec},version={tag}", direction, options) == after


def test_without_a_pci_id_the_compute_units_tell_an_mi308():
    assert chosen("aiter:gfx942,compute_units=80", "forward", {}).startswith("MI308/")
    with pytest.raises(BadInput, match="in hexadecimal"):
        chosen("aiter:gfx942,pci_id=29858", "forward", {})


def test_each_tag_has_the_ck_that_it_pins():
    for tag, row in TAGS.items():
        assert row.in_wheel or row.ck is CK_RELEASES[f"aiter-{tag}"], tag


def test_each_row_lists_the_objects_that_its_tags_have():
    for row in ROWS:
        files = checkout._files_of(row)
        listed = {f"hsa/{x.arch}/{file}" for x in aiter_objects.objects_of(row.name) for file in x.files.values()}
        assert listed <= files.keys(), row
        unlisted = {path for path in files.keys() - listed if path.startswith("hsa/gfx9")}
        # What no dispatcher loads: forwards without a rounding, and stages without a main kernel that uses them.
        assert all("shuffle" in path or "odo" in path or "convert" in path or "/MI30" in path for path in unlisted), row


@pytest.mark.parametrize(
    ("spec", "pass_", "options", "error", "words"),
    [
        ("gfx942,version=0.1.5", "forward", {}, BadInput, "version=0.1.5 is not valid"),
        ("gfx1250,version=0.1.15", "forward", CAUSAL, NoKernel, "no gfx1250 objects"),
        ("gfx950,version=0.1.14", "forward", {"seqlen_q": 257, **CAUSAL}, NotModelled, "two workgroups store each row"),
        (
            "gfx950,version=0.1.13,atomic_bits=16",
            "backward",
            {"seqlen_q": [5], "seqlen_k": [9]},
            NotModelled,
            "misplace",
        ),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(spec, pass_, options, error, words):
    with pytest.raises(error, match=words):
        resolve(f"aiter_v3:{spec}", problem_of(**options), pass_)


@pytest.mark.parametrize(
    ("spec", "pass_", "options", "fixed_in", "defect"),
    [
        ("gfx1250,version=0.1.20", "forward", {}, "2026", "padded-keys"),
        ("gfx942,version=0.1.11", "backward", {"heads": 2}, "0.1.12", "odo-strides"),
        ("gfx950,version=0.1.13", "backward", {"seqlen_q": [9], "seqlen_k": [260], **CAUSAL}, "0.1.14", "key-overrun"),
    ],
)
def test_the_defects_that_only_tags_have(spec, pass_, options, fixed_in, defect):
    heads_first = Placement({"do": Place((33280, 128, 16640, 1))} if defect == "odo-strides" else {})

    def defects(spec):
        return [each.name for each in resolve(f"aiter_v3:{spec}", problem_of(**options), pass_, heads_first).defects]

    assert defect in defects(spec)
    assert defect not in defects(f"{spec.split(',')[0]},version={fixed_in}")


@pytest.mark.parametrize(
    ("arch", "pass_", "options", "last_wrong", "first_right"),
    [
        ("gfx950", "forward", HDIM_192, "0.1.17", "0.1.18"),
        ("gfx942", "backward", {}, "0.1.10.post3", "0.1.11"),
        ("gfx950", "backward", {}, "0.1.11.post1", "0.1.12"),
        ("gfx942", "backward", {"hdim": 64, **CAUSAL}, "0.1.12.post2", "0.1.13"),
        ("gfx950", "backward", {"hdim": 64}, "0.1.13.post1", "0.1.14"),
    ],
)
def test_the_tag_from_which_an_offset_keeps_its_carry(arch, pass_, options, last_wrong, first_right):
    def wraps(tag):
        case = case_of(f"aiter_v3:{arch},version={tag}", pass_, batch=2, heads=2, seqlen_q=3, seqlen_k=5, **options)
        placement = Placement({"k": Place((2**31 - 2**19, 256, 2**20, 1))})
        return bool(run(replace(case, placement=placement)).memory.find("offset_wrap", "k"))

    assert wraps(last_wrong)
    assert not wraps(first_right)


def test_no_keys_give_nan_on_gfx1250_in_the_tags_too():
    assert np.isnan(run(case_of("aiter_v3:gfx1250,version=0.1.20", seqlen_k=0)).outputs["lse"]).all()


def test_a_behaviour_is_an_option_too():
    case = case_of("aiter_v3:gfx942,version=0.1.12,bf16_cast=truncate", "both", seqlen_q=192, seqlen_k=192)
    own, later = (run(replace(case, kernel=case.kernel.replace("0.1.12", tag))) for tag in ("0.1.12", "0.1.13"))
    stated = run(replace(case, kernel=f"{case.kernel},ignores_cast=true"))
    assert_same_bits(stated.outputs["dv"], later.outputs["dv"])
    assert (stated.outputs["dv"] != own.outputs["dv"]).any()
    assert stated.evidence.order == "source"


def test_releases_with_the_same_objects_share_their_evidence_and_are_tried_once():
    assert resolve("aiter:gfx942,version=0.1.13", problem_of(), "forward").evidence.order == "machine_code"
    candidates = Candidates(case_of("aiter_v3:gfx942,bf16_cast=truncate"), Open.UNSTATED)
    versions = [candidates.kernel(each).spec.options["version"] for each in candidates.starts()]
    assert versions == ["2026", "2025", "0.1.10.post2"]


def test_the_assembly_forward_drops_a_sink():
    case = case_of("aiter:gfx950", "both", sink_logits=True)
    got = run(case)
    assert [defect.name for defect in got.defects] == ["dropped-sink"]
    plain = replace(case, problem=problem_of(), tensors={n: x for n, x in case.tensors.items() if n != "sink"})
    for name, x in run(plain).outputs.items():
        assert_same_bits(got.outputs[name], x, name)


def test_one_query_row_gives_each_head_the_sink_with_its_kv_head_s_number():
    case = case_of("aiter:gfx942", seqlen_q=1, heads=4, kv_heads=2, sink_logits=True)
    got = run(case)
    assert [defect.name for defect in got.defects] == ["folded-sink"]
    assert got.kernel.corrections
    seen = replace(case, tensors=case.tensors | {"sink": case.tensors["sink"][[0, 0, 1, 1]]})
    assert np.allclose(got.outputs["lse"], run(seen, "float64").outputs["lse"], rtol=1e-5)
    assert not np.allclose(got.outputs["lse"], run(case, "float64").outputs["lse"], rtol=1e-5)


@pytest.mark.parametrize(("left", "defects"), [(69, []), (70, ["alibi-window"])])
def test_alibi_under_a_window_that_becomes_causal_moves_lse(left, defects):
    case = case_of("aiter:gfx942", seqlen_q=60, alibi=True, window=(left, 0), **CAUSAL)
    got = run(case)
    assert [defect.name for defect in got.defects] == defects
    assert np.allclose(got.outputs["lse"], run(case, "float64").outputs["lse"], atol=1e-3) == (not defects)


@pytest.mark.kernels
def test_a_checkout_gives_the_release_and_another_object_loses_the_evidence(tmp_path):
    forwards = tmp_path / "hsa/gfx950/fmha_v3_fwd"
    shutil.copytree(aiter_objects.hsa_of(2025) / "gfx950/fmha_v3_fwd", forwards)
    sources = Sources(aiter_root=tmp_path)
    case = case_of("aiter:gfx950")
    kernel = kernel_of(case, sources)
    assert (kernel.spec.options["version"], kernel.evidence.order) == ("2025", "machine_code")

    stated = kernel_of(replace(case, kernel="aiter:gfx950,version=0.1.13"), sources)
    assert (stated.spec.options["version"], stated.evidence.order) == ("0.1.13", "source")
    assert any("held to. It is that of AITER 2025" in note for note in stated.notes)

    with (forwards / "fwd_hd128_bf16.co").open("ab") as file:
        file.write(b"rebuilt")
    checked = verify_run(run(case, "emulator", Settings(sources=sources)))
    assert checked.passed
    assert "version=2025" in checked.kernel
    assert checked.evidence.order == "source"
    assert any("fwd_hd128_bf16.co is not the object" in note for note in checked.notes)


@pytest.mark.parametrize(
    ("spec", "meant"),
    [
        ("aiter:gfx942,version=v0.1.13", "0.1.13"),
        ("aiter:gfx942,version=v0.1.13.post1", "0.1.13.post1"),
        ("ck_tile:gfx942,version=0.1.13", "aiter-0.1.13"),
        ("ck_tile:gfx942,version=2.8.3.post2", "flash-attn-2.8.3"),
    ],
)
def test_another_spelling_of_a_release_is_told_the_right_one(spec, meant):
    with pytest.raises(BadInput, match=rf"did you mean {meant}\? .*0.1.9.post1, (aiter-)?0.1.10,"):
        kernel_of(case_of(spec))


@pytest.mark.parametrize(
    ("problem", "verdict"),
    [({"seqlen_k": 0}, "identical"), ({"seqlen_q": 1, "heads": 4, "kv_heads": 2, "sink_logits": True}, "faulty")],
    ids=["no keys", "a folded sink"],
)
def test_verify_tells_what_the_host_changes_from_the_bare_kernel(problem, verdict):
    dump = dump_of(posed("aiter:gfx942", "forward", hdim=64, **problem))
    assert examined(replace(dump, kernel="gfx942,version=2026")).verdict == verdict
