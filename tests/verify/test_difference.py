import json
from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.selection import Selection
from fmha_ref.verify.difference import compare_sides, side_of
from fmha_ref.workflows.recipe import Recipe
from tests.verify.dumps import changed, posed


def side(case, label="A"):
    return side_of(run(case), label)


def edited(original, name, index, value):
    return replace(original, case=changed(original.case, name, index, value))


def distance(a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def test_the_figures_are_those_of_numpy():
    case = posed("ck_tile:gfx942,bf16_cast=truncate", heads=4, kv_heads=2, mask="bottom_right")
    a, b = side(case), side(replace(case, kernel="ck_tile:gfx942,bf16_cast=nearest_even"), "B")
    found, exact = compare_sides(a, b), attention(case)
    assert (found.exit_status, found.float64_share, found.notes) == (1, 1, ())
    for name in ("o", "dq", "dk", "dv"):
        each, of_a, of_b = found.tensors[name], a.case.tensors[name], b.case.tensors[name]
        assert (each.differing, each.count) == ((of_a.view("u2") != of_b.view("u2")).sum(), of_a.size)
        assert each.relative_l2 == pytest.approx(distance(of_a, of_b))
        assert each.a.relative_l2 == pytest.approx(distance(of_a, exact[name]))
        assert each.b.relative_l2 == pytest.approx(distance(of_b, exact[name]))
        assert each.errors.by_head[0, 1] == pytest.approx(distance(of_a[0, :, 1], of_b[0, :, 1]))
        assert each.a.errors.by_row[9] == pytest.approx(distance(of_a[0, 9], exact[name][0, 9]))
    assert (found.tensors["lse"].differing, found.tensors["dq_acc"].a) == (0, None)


def test_a_nan_is_infinitely_far_unless_both_have_it():
    good = side(posed(heads=2))
    bad = edited(good, "dk", (0, 70, 1, 3), np.nan)
    found = compare_sides(bad, good)
    dk = found.tensors["dk"]
    assert (dk.differing, dk.relative_l2, dk.worst_ulps, dk.a.relative_l2) == (1, np.inf, np.inf, np.inf)
    assert (dk.a.far, dk.b.far) == (True, False)
    assert ("only keys", "70") in dk.places("dk")
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["tensors"]["dk"]["relative_l2"] is None
    assert compare_sides(bad, bad).identical


def test_gaps_are_left_out_and_the_keys_of_an_empty_sequence_are_not():
    shape = {"seqlen_q": [0, 40, 9], "seqlen_k": [20, 33, 0], "starts_q": [0, 0, 50, 60], "heads": 1, "hdim": 64}
    good = side(Recipe(make_problem(**shape), "both", "ck_tile:gfx942").case())
    assert compare_sides(edited(good, "o", 45, 7.0), good).identical
    dv = compare_sides(edited(good, "dv", 3, 7.0), good).tensors["dv"]
    assert dv.a.largest_error == 7 > dv.a.limit > dv.b.largest_error


def test_only_what_both_hold_is_compared():
    case = posed(heads=2)
    part = side(replace(case, pass_="forward", selection=Selection(heads=(1,), rows=(3, 4, 90))))
    found = compare_sides(side(case), part)
    assert (found.identical, found.tensors["o"].count) == (True, 3 * 64)
    assert np.flatnonzero(found.tensors["o"].a.errors.by_row > 0).tolist() == [3, 4, 90]
    assert "only one side has them: d, dv, dk, dq_acc, dq" in found.headline


def test_a_workspace_of_another_shape_is_named():
    done = run(posed())
    odd = side_of(replace(done, outputs=done.outputs | {"dq_acc": np.zeros((2, 3), np.float32)}), "A")
    found = compare_sides(odd, side_of(done, "B"))
    assert (found.identical, found.not_compared) == (True, ("dq_acc",))
    assert "its shape is [2, 3]" in str(found)


def test_faults_are_matched_by_kind_tensor_and_stage():
    clean = side(posed(pass_="forward"))
    few, many = (Finding("gap_write", "o", "forward", count) for count in (1, 2))
    with_few, with_many = (replace(clean, memory=MemoryReport.of([fault], {}, {})) for fault in (few, many))
    found = compare_sides(clean, with_few)
    assert (found.only_in_a, found.only_in_b, found.exit_status) == ((), (few,), 1)
    found = compare_sides(with_many, with_few)
    assert (found.only_in_a, found.only_in_b, found.changed, found.exit_status) == ((), (), ((many, few),), 1)
    found = compare_sides(replace(clean, memory=None), with_few)
    assert found.identical
    assert "fault in B: gap_write" in str(found)


def test_another_problem_or_other_inputs_are_refused():
    case = posed(pass_="forward")
    others = {
        "heads is 1 in A and 2 in B": posed(pass_="forward", heads=2),
        "softmax_scale is 0.125 in A and 0.25": replace(case, problem=replace(case.problem, softmax_scale=0.25)),
        r"different inputs \(v\)": changed(case, "v", (0, 5), 3.0),
        r"different inputs \(q, k, v\)": Recipe(replace(case.problem, dtype="fp16"), "forward", case.kernel, 9).case(),
    }
    for message, other in others.items():
        with pytest.raises(BadInput, match=message):
            compare_sides(side(case), side(other, "B"))


def test_a_sample_is_marked_and_starts_where_the_two_differ_most(monkeypatch):
    monkeypatch.setattr("fmha_ref.verify.accuracy._AFFORDABLE", 0)
    monkeypatch.setattr("fmha_ref.verify.accuracy.LEAST_BUDGET", 4000)
    good = side(posed(pass_="forward", heads=4))
    bad = edited(good, "o", (0, 77, 2), 5.0)
    found = compare_sides(bad, good)
    assert found.tensors["o"].a.largest_error > 4
    assert "A to float64 (sample)" in str(found)
    assert "sample" not in str(compare_sides(bad, good, whole=True))


def test_a_head_of_a_huge_problem_is_cheap():
    problem = make_problem(batch=64, heads=64, seqlen_q=128, seqlen_k=1024, hdim=128)
    recipe = Recipe(problem, "forward", "ck_tile:gfx942", selection=Selection((63,), (63,)))
    case = recipe.sparse(kernel_of(recipe)).case()
    found = compare_sides(side(case), side(replace(case, kernel="ck_tile:gfx942,bf16_cast=nearest_even")))
    assert list(found.tensors["o"].errors.by_head) == [(63, 63)]
    assert found.tensors["o"].b.relative_l2 < 0.01
