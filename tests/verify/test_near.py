"""The verdict `near`.

The dumps here come from the model, so this compares the model with itself and says nothing about real kernels.
"""

from dataclasses import replace

import pytest

from benchmarks.near import EXACT, FUNCTIONS
from fmha_ref.families.spec import Spec
from fmha_ref.files.case_file import read_case
from fmha_ref.verify.compare import compare
from fmha_ref.verify.near import check
from tests.support import GOLDEN, words
from tests.verify.dumps import CK, changed, dump_of, examined, posed, verdicts


def under_exact_arithmetic(kernel=CK, **problem):
    case = posed(kernel, **problem)
    return dump_of(
        case,
        f"{kernel},{FUNCTIONS if case.problem.dtype == 'mxfp8' else EXACT}"
        + ",atomic_order=5" * (case.pass_ != "forward"),
    )


def test_exact_sums_and_functions_are_near_and_pass_only_if_accepted():
    dump = under_exact_arithmetic()
    found = examined(dump, identify=True)
    assert (found.verdict, found.passed, found.identified) == ("near", False, None)
    assert {verdicts(found)[name] for name in ("o", "lse")} == {"near"}
    assert examined(dump, accept="near").passed


@pytest.mark.wide
@pytest.mark.parametrize("path", sorted(GOLDEN.glob("ck-*/*.safetensors")), ids=lambda path: path.stem)
def test_each_recorded_case_under_exact_arithmetic(path):
    case = read_case(path)
    dump = dump_of(case, f"{case.kernel},{EXACT}")
    assert examined(dump).verdict == "near"
    assert examined(replace(dump, kernel=Spec.parse(case.kernel).arch), identify=True).verdict == "near"


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        ("ck_tile:gfx942", {"heads": 2, "kv_heads": 1, "mask": "bottom_right", "deterministic": True}),
        (CK, {"dtype": "fp16", "dropout_p": 0.2, "alibi": True}),
        (CK, {"bias": True}),
        ("ck_tile:gfx942,splits=3", {"pass_": "forward"}),
        ("ck_tile:gfx942", {"sink_logits": True, "seqlen_q": [90, 0, 40], "seqlen_k": [200, 5, 0]}),
        ("ck_tile:gfx950", {"seqlen_q": 11, "hdim": 128}),
        ("ck_tile:gfx950", {"pass_": "forward", "dtype": "mxfp8", "hdim": 128}),
        ("ck_tile:gfx1250", {"pass_": "forward", "dtype": "fp8", "hdim": 128}),  # V's descale comes before O / l
        ("aiter_v3:gfx942,atomic_bits=16", {"seqlen_q": 448, "hdim": 128, "seqlen_k": 448, "pass_": "backward"}),
        ("aiter:gfx942", {"hdim": 59}),
        ("flash_attn_2:sm90", {"mask": "bottom_right"}),
    ],
)
def test_every_kind_of_kernel(kernel, problem):
    beyond = check.judge(compare(under_exact_arithmetic(kernel, **problem)), thorough=True).beyond
    assert beyond
    assert [name for name, mask in beyond.items() if mask is not None] == []


@pytest.mark.parametrize("name", ["o", "dv", "dk", "dq"])
def test_one_ulp_is_not_near_where_no_rounding_is_in_doubt(name):
    dump = dump_of(posed())
    row = dump.tensors[name][0, 100, 0].copy()
    words(row)[:] += 1
    beyond = check.judge(compare(changed(dump, name, (0, 100, 0), row))).beyond[name]
    assert beyond.sum() > 0.7 * len(row)


def test_blocks_beyond_the_budget_are_owned_up_to(monkeypatch):
    monkeypatch.setattr(check, "LEAST_BUDGET", 1)
    dump = under_exact_arithmetic(pass_="backward")
    assert "dq_acc is called near from the 1 worst of its 3 blocks" in str(examined(dump))
    assert "worst of its" not in str(examined(dump, accept="near"))


def test_a_scale_that_is_off_in_the_fifth_digit_is_not_near():
    case = posed(pass_="forward")
    dump = dump_of(case, softmax_scale=case.problem.softmax_scale * 1.0001)
    assert (
        examined(dump).verdict
        == examined(replace(dump, tensors=case.inputs | {"o": dump.tensors["o"]})).verdict
        == "different"
    )
