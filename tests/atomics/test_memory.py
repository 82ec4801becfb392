from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fmha_ref
from fmha_ref.atomics import adds
from fmha_ref.atomics.guards import DWORD_RULE, GFX1250_RULE
from fmha_ref.atomics.space import AddressSpace, Allocation, place
from fmha_ref.backends.interface import run
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.untouched import SPARSE
from fmha_ref.workflows.repro.entry import seeded
from tests.support import words


def floats(*bits):
    return np.array(bits, np.uint32).view(np.float32)


@pytest.mark.parametrize(
    ("add", "expected"),
    [
        (adds.COMPARE_AND_SWAP, [0x3F800000, 0x7F800000, 0, 0, 0, 0xFFC00001]),
        (adds.KEEPING_SUBNORMALS, [0x3F800000, 0x7F800000, 0, 1, 8388607, 0xFFC00001]),
    ],
)
def test_what_adding_zero_does_to_a_word(add, expected):
    old = floats(0x3F800000, 0x7F800000, 0x80000000, 1, 8388607, 0xFF800001)
    assert words(add.add(old, np.zeros(6, np.float32))).tolist() == expected


@pytest.mark.parametrize(("add", "expected"), [(adds.FLUSHING_INPUTS, 1), (adds.FLUSHING, 0)])
def test_a_subnormal_sum(add, expected):
    assert words(add.add(floats(0x00800001), floats(0x80800000))).tolist() == [expected]


@pytest.mark.parametrize(
    ("add", "dtype", "big"), [(adds.PACKED_BF16, ml_dtypes.bfloat16, 256), (adds.PACKED_FP16, "f2", 2048)]
)
def test_packed_adds_round_each_time_to_nearest_even(add, dtype, big):
    elements = np.array([big, big + 2], dtype)
    add.add_rows(elements, np.zeros(3, np.int64), np.ones((3, 2), dtype))
    assert elements.tolist() == [big, big + 4]


@pytest.mark.parametrize(
    ("rule", "bound", "kept"),
    [
        (DWORD_RULE, 16, 8),
        (DWORD_RULE, 14, 6),
        (DWORD_RULE, 8, 4),
        (GFX1250_RULE, 16, 8),
        (GFX1250_RULE, 8, 2),
        (GFX1250_RULE, 4, 0),
    ],
)
def test_a_16_byte_load_that_crosses_the_bound(rule, bound, kept):
    offsets = np.arange(0, 16, 2)
    assert rule.keeps(offsets, 2, offsets, 16, bound).tolist() == [n < kept for n in range(8)]


def test_placement_by_base_neighbour_and_tightness():
    sizes = {"a": 10, "b": 8, "c": 4, "d": 4}
    bases = place(sizes, Placement.parse({"a": {"base": 4096}, "c": {"after": "a"}, "tight": True}))
    assert (bases["a"], bases["c"], bases["d"] - bases["b"]) == (4096, 4108, 8)
    assert min(np.diff(sorted(place(sizes, Placement()).values()))) > 2**32


def test_stray_stores_stay_in_simulated_memory():
    space = AddressSpace([Allocation("a", 4096, 8, 0)], 0xFF)
    addresses = np.array([4096, 4104, -4, 2**56])
    assert space.gather(addresses, np.dtype("u4")).tolist() == [0, *[0xFFFFFFFF] * 3]
    space.scatter(addresses, np.arange(1, 5, dtype="u4"))
    assert space.gather(addresses, np.dtype("u4")).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        ({"q": {"base": 4096}, "k": {"base": 4100}}, "overlaps"),
        ({"q": {"base": 4097}}, "multiple of 4"),
        ({"q": {"after": "k"}, "k": {"after": "q"}}, "has no place"),
        ({"q": {"size": 16}}, "spans"),
        ({"q": {"strides": [1, 1]}}, "2 strides"),
        ({"q": {"strides": [8192, 1, 1, 128]}}, "contiguous"),
        ({"q": {"strides": [1, -1, 1, 1]}}, "whole numbers"),
        ({"q": {"stride": 1}}, "not a placement"),
        ({"qq": {"base": 0}}, "no such tensor"),
        ({"bias": {"base": 0}}, "no such tensor"),
        ({"fill": 256}, "one byte"),
        ({"tight": "false"}, "true or false"),
    ],
)
def test_bad_placements_name_their_cause(memory, message):
    with pytest.raises(BadInput, match=message):
        run(seeded("ck_tile:gfx942", "forward", memory))


@pytest.mark.parametrize("place", [{"strides": [0, 0, 0, 1]}, {"strides": [0, 8, 0, 1], "size": 2**20}])
def test_an_input_may_overlap_itself_only_where_its_values_agree(place):
    plain = seeded("ck_tile:gfx942", "forward")
    shared = seeded("ck_tile:gfx942", "forward", {"q": place})
    assert (words(shared.tensors["q"][0, 0]) == words(plain.tensors["q"][0, 0])).all()
    assert not run(shared).memory.faults
    with pytest.raises(BadInput, match="one address"):
        run(replace(plain, placement=shared.placement))


@pytest.mark.parametrize("name", ["o", "dq_acc"])
@pytest.mark.parametrize(("head_rows", "overlaps"), [(127, True), (128, False)])
def test_an_output_whose_heads_overlap_is_a_fault(name, head_rows, overlaps):
    report = fmha_ref.sanitize("ck_tile:gfx942", memory={name: {"strides": [0, 64, head_rows * 64, 1]}}, heads=2)
    assert [(fault.kind, fault.tensor) for fault in report.faults] == [("overlap", name)] * overlaps


def test_a_permuted_workspace_takes_no_other_row_stride():
    with pytest.raises(BadInput, match="row stride must be 128"):
        fmha_ref.sanitize("aiter_v3:gfx1250", memory={"dq_acc": {"strides": [0, 256, 128, 1]}}, heads=2, hdim=128)


def test_a_neighbour_in_the_other_pass_leaves_the_rest_of_a_place():
    memory = {"q": {"after": "dq_acc", "strides": [0, 128, 0, 1]}}
    report = fmha_ref.sanitize("ck_tile:gfx942", pass_="forward", memory=memory, seqlen_q=4)
    assert report.sizes["q"] == (3 * 128 + 64) * 2


def test_what_is_given_overrides_a_files_placement():
    stored = Placement.parse({"q": {"base": 64}, "fill": 255, "tight": True})
    assert Placement.parse({"fill": 0}, over=stored) == Placement.parse({"q": {"base": 64}, "tight": True})


@pytest.mark.parametrize("fill", [0, 0xFF])
def test_a_huge_allocation_holds_its_fill_and_shares_no_write(fill):
    first, second = (Allocation("q", 0, 2**35 + 4, fill).data for _ in range(2))
    first[[5, -1]] = 7
    assert first[[4, 5, SPARSE + 5, -2, -1]].tolist() == [fill, 7, fill, fill, 7]
    assert second[[5, -1]].tolist() == [fill, fill]
