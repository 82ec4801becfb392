"""Locating the first difference in a dump.

The dumps here come from the model, so this compares the model with itself and says nothing about real kernels.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fmha_ref.backends.interface import kernel_of
from fmha_ref.verify.compare import compare
from fmha_ref.verify.diagnose.location import locate, value_pattern
from fmha_ref.verify.near.check import judge
from tests.faults import blind_faults, known_faults
from tests.faults.campaign import located, rig_for, terms_named
from tests.verify.dumps import CK, changed, dump_of, examined, posed, verdicts

FAULTS = {fault.inject.__name__: fault for fault in known_faults.FAULTS + blind_faults.FAULTS}
SAYS = {
    "dq_in_bf16": "been through bf16",
    "lse_in_bf16": "been through bf16",
    "unmasked_padding": "20 extra keys that score 0: keys 300-319",
    "last_key_dropped": "key 299 (the last) is missing",
    "last_gradient_row_unwritten": "never written",
    "one_future_key": "the key 1 past the diagonal is counted, though the mask hides it",
    "dq_tile_lost": "key tile 2 (keys 256-299) is missing",
    "no_last_rescale": "O's rescale",
    "scale_applied_twice": "(keys 0-127)",
    "key_tile_twice": "key tile 1 (keys 128-255) is counted twice",
    "last_query_tile_skipped": "query tile 9 (query rows 288-299) of query head 0 is missing",
    "unscaled_dk": "1 / the softmax scale",
    "grid_rounded_down": "the tail tile",
    "diagonal_hidden_backward": "the key on the diagonal is missing",
    "columns_of_v_swapped": "columns 32-47",
}


@cache
def rig_and_clean(mask):
    rig = rig_for({"heads": 2, "kv_heads": 1, "seqlen_q": 300}, mask, 0)
    return rig, rig.dump()


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_different_and_is_located(name):
    rig, clean = rig_and_clean(FAULTS[name].masks[0])
    faulty, site = FAULTS[name].inject(rig)
    found = compare(dump := faulty.dump())
    wrong = {tensor: mask for tensor, mask in judge(found, thorough=True).beyond.items() if mask is not None}
    location = locate(found, wrong, explain=True)
    assert located(location, site, dump, clean)
    assert terms_named(location, site) or site.terms is None
    assert SAYS.get(name, "") in " ".join([location.where, *location.findings])


def test_the_benchmark_refuses_a_wrong_stage_or_region():
    rig, clean = rig_and_clean("none")
    faulty, site = FAULTS["dq_tile_lost"].inject(rig)
    location = examined(dump := faulty.dump()).diagnosis.location
    others = [replace(location.region, rows=rows) for rows in (tuple(range(300)), location.region.rows[1:])]
    assert located(location, site, dump, clean)
    assert not any(located(replace(location, region=region), site, dump, clean) for region in others)
    assert not located(replace(location, stage="dq"), site, dump, clean)


@pytest.mark.parametrize(("name", "stage"), [("lse_in_bf16", "lse"), ("short_dot", "d"), ("dq_in_bf16", "dq_acc")])
def test_each_stage_starts_from_the_dumps_own_tensors(name, stage):
    rig, _ = rig_and_clean("none")
    found = compare(FAULTS[name].inject(rig)[0].dump())
    assert [tensor for tensor, check in found.tensors.items() if check.verdict == "different"] == [stage]


def test_a_dq_that_does_not_follow_from_a_wrong_dq_acc_is_reported_too():
    dump = changed(dump_of(posed(pass_="backward")), "dq_acc", (0, 7), 1.0)
    assert verdicts(examined(dump)) == {"dq_acc": "different", "dq": "different"}


@pytest.mark.parametrize("build", ["functions=exact,matrix=exact", "bf16_cast=truncate"])
def test_a_fault_is_told_from_the_noise_of_another_build(build):
    rig, _ = rig_and_clean("none")
    rig = replace(rig, kernel=kernel_of(replace(rig.case, kernel=f"{CK},{build}")))
    faulty, site = FAULTS["dq_tile_lost"].inject(rig)
    found = examined(faulty.dump())
    location = found.diagnosis.location
    assert (found.verdict, found.identified, location.stage) == ("different", None, "dq_acc")
    assert (location.region.heads, location.region.rows) == (tuple(site.heads), tuple(site.rows))


def test_a_dump_without_lse_still_names_the_key():
    rig, _ = rig_and_clean("none")
    dump = FAULTS["last_key_dropped"].inject(rig)[0].dump()
    dump = replace(dump, pass_="forward", tensors={name: dump.tensors[name] for name in "qkvo"})
    assert examined(dump).diagnosis.location.terms == range(299, 300)


def test_scattered_rows_are_one_run_that_holds_the_faintest_change_too():
    dump = dump_of(posed(pass_="forward", seqlen_q=300))
    wrong = changed(dump, "lse", (0, 0, [*range(40, 120, 5), *range(140, 250, 5)]), 1.0)
    faint = changed(wrong, "lse", (0, 0, 30), np.nextafter(dump.tensors["lse"][0, 0, 30], np.float32(0)))
    assert examined(faint).diagnosis.location.region.rows == tuple(range(30, 246))


def test_a_dump_that_may_be_misread_says_so_and_blames_no_neighbouring_problem():
    dump = dump_of(posed(pass_="forward", seqlen_q=40, seqlen_k=40))
    as_fp16 = {name: x.view(np.float16) if x.itemsize == 2 else x for name, x in dump.tensors.items()}
    found = examined(replace(dump, problem=replace(dump.problem, dtype="fp16"), tensors=as_fp16))
    assert ("--dtype" in str(found), found.diagnosis.identification.mistakes) == (True, ())
    assert "--dtype" not in str(examined(dump_of(dump, f"{CK},bf16_cast=truncate")))


def test_one_wrong_element_is_its_own_region():
    dump = changed(dump_of(posed(pass_="forward", batch=2, heads=2)), "o", (1, 140, 0, 5), 3.0)
    region = examined(dump).to_dict()["diagnosis"]["location"]["region"]
    assert region == {"batches": "1", "heads": "0", "rows": "140", "columns": "5"}


@pytest.mark.parametrize(
    ("name", "at", "value", "origin"),
    [
        ("v", (0, 200, 0, 3), np.inf, ("o", "input", None, None)),
        ("k", (0, 200, 0), 3e38, ("o", "s", 0, 200)),
        ("do", (0, 9, 0), 3e38, ("dk", "dp", 9, 0)),
    ],
)
def test_a_nan_in_the_model_is_traced_though_the_dump_passes(name, at, value, origin):
    found = examined(dump_of(changed(posed(), name, at, value), without=("d",)))
    first = found.diagnosis.origin
    assert found.passed
    assert (first.output, first.operation, first.row, first.key) == origin


def test_equal_nans_are_not_taken_for_a_fill_alone():
    said = value_pattern(np.full(4, np.nan, np.float32), np.arange(4, dtype=np.float32))
    assert "never written, or the kernel made a NaN" in said
