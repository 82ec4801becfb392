"""The diagnosis of a paged dump. Each dump is a right kernel's, on the table or the pool that a fault would give it."""

import ml_dtypes
import numpy as np
import pytest

import fmha_ref
from fmha_ref.problem.untouched import untouched_zeros
from fmha_ref.verify.diagnose.pages import page_cause

KERNEL = "generic:gfx942,block_n=64"
LENGTHS = np.array([300, 1000, 77], np.int32)


def values(rng, *shape):
    return rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)


@pytest.fixture
def call():
    rng = np.random.default_rng(1)
    table = rng.permutation(200)[:189].reshape(3, 63).astype(np.int32)
    pools = {name: values(rng, 200, 16, 2, 64) for name in "kv"}
    return {"q": values(rng, 3, 1, 4, 64), **pools, "block_table": table, "seqlens_k": LENGTHS}


def diagnosis(call, **as_the_kernel_saw_it):
    """What the fit says of the worst row. It spares these tests the search for a build."""
    o = fmha_ref.forward(**call | as_the_kernel_saw_it, kernel=KERNEL).o
    right = fmha_ref.forward(**call, kernel=KERNEL)
    batch = int(abs(o - right.o).astype(float).sum(axis=(1, 2, 3)).argmax())
    case = right._run.case
    cause = page_cause(case, o, case.problem.sequences[batch], 0, 0)
    return cause and cause.text


def test_a_right_dump_passes_under_an_open_spec(call):
    o = fmha_ref.forward(**call, kernel="generic:gfx942,block_n=32").o
    assert fmha_ref.check(fmha_ref.forward(**call, kernel="generic:gfx942"), o=o).verdict == "identical"


def test_another_sequences_page_is_named(call):
    table = call["block_table"]
    seen = table.copy()
    seen[1, 40] = table[0, 3]
    o = fmha_ref.forward(**call | {"block_table": seen}, kernel=KERNEL).o
    assert (
        f"page {table[0, 3]} (block_table[0, 3], of sequence 0) is read in place of "
        f"page {table[1, 40]} (block_table[1, 40], keys 640-655)"
    ) in str(fmha_ref.check(fmha_ref.forward(**call, kernel=KERNEL), o=o))


def test_a_wrong_page_of_v_alone_is_named(call):
    table = call["block_table"]
    v = call["v"].copy()
    v[table[1, 7]] = v[table[2, 60]]
    assert f"V of page {table[2, 60]} (which no sequence uses) is read in place of page {table[1, 7]} " in diagnosis(
        call, v=v
    )


@pytest.mark.parametrize(("entry", "keys"), [(20, 16), (62, 8)])
def test_a_missing_page_is_named(call, entry, keys):
    table = call["block_table"]
    seen = table.copy()
    seen[1, entry:-1] = table[1, entry + 1 :]
    text = diagnosis(call, block_table=seen, seqlens_k=LENGTHS - [0, keys, 0])
    assert (
        f"page {table[1, entry]} (block_table[1, {entry}], keys {16 * entry}-{16 * entry + keys - 1}) is missing"
        in text
    )


def test_mistakes_with_the_whole_table_are_named(call):
    table = call["block_table"]
    assert "the table's row of sequence 0 is used" in diagnosis(call, block_table=table[[0, 0, 0]])
    within = np.arange(63) % 4
    contiguous = (table[:, np.arange(63) - within] + within).clip(max=199)
    assert "only the first page of each 64 keys is looked up" in diagnosis(call, block_table=contiguous)
    assert "the 3 unused slots of the last page" in diagnosis(call, seqlens_k=np.array([300, 1000, 80]))


def test_a_wrap_is_named_in_a_pool_that_is_not_copied(call):
    far = 2**32 // call["k"][0].nbytes
    for name in "kv":
        pool = untouched_zeros((far + 200, 16, 2, 64), ml_dtypes.bfloat16)
        pool[:200] = call[name]
        pool[far:] = call[name][::-1]
        call[name] = pool
    wrapped = call["block_table"].copy()
    call["block_table"][1, 30:] += far
    text = diagnosis(call, block_table=wrapped)
    assert f"wraps at 4 GiB: page {wrapped[1, 30]} is read in place of page {wrapped[1, 30] + far} " in text


def test_a_nan_from_a_stale_slot_is_named(call):
    page = call["block_table"][2, 4]
    call["v"][page, 13:] = np.nan
    right = fmha_ref.forward(**call, kernel=KERNEL)
    o = right.o.copy()
    assert np.isfinite(o).all()
    o[2] = np.nan  # as a kernel that multiplies the whole page by P
    text = str(fmha_ref.check(right, o=o))
    assert f"v[page {page}, slot 13, head 0, column 0], an unused slot of the last page of sequence 2" in text


def test_a_fault_that_is_no_page_names_none(call):
    assert diagnosis(call, softmax_scale=0.2) is None


def test_a_page_outside_the_pool_fails_even_if_the_bits_agree(call):
    call["block_table"][0, 2] = 200
    result = fmha_ref.check(fmha_ref.forward(**call, kernel=KERNEL))
    assert result.verdict == "faulty"
    assert "block_table[0, 2] is page 200, outside the pool of 200 pages" in str(result)
    assert "apart from 260 elements where that is NaN" in str(result)


def test_compare_takes_the_same_keys_in_other_pages(call):
    slots = (call["block_table"][:, :, None] * 16 + np.arange(16)).reshape(3, -1)
    single = call | {name: call[name].reshape(-1, 1, 2, 64) for name in "kv"} | {"block_table": slots}
    a = fmha_ref.forward(**call, kernel=KERNEL)
    assert fmha_ref.compare(a, fmha_ref.forward(**single, kernel=KERNEL))
    with pytest.raises(fmha_ref.BadInput, match="different inputs"):
        fmha_ref.compare(a, fmha_ref.forward(**call | {"block_table": call["block_table"][::-1]}, kernel=KERNEL))


def test_mla_is_quantised_with_one_scale_for_its_pool():
    rng = np.random.default_rng(2)
    k = untouched_zeros((2**20, 16, 1, 576), ml_dtypes.bfloat16)
    k[-2:] = values(rng, 2, 16, 1, 576)
    call = {"block_table": [[2**20 - 1, 2**20 - 2]], "seqlens_k": [20], "kernel": KERNEL}
    q = values(rng, 1, 1, 16, 576)
    fine, coarse = (fmha_ref.forward(q, k, k[..., :512], quantise=to, **call).o.astype(float) for to in (None, "fp8"))
    assert 0 < np.linalg.norm(coarse - fine) < 0.1 * np.linalg.norm(fine)


@pytest.mark.parametrize(
    ("options", "entry"),
    [
        ({"kernel": "ck_tile:gfx942"}, 0),
        ({"kernel": KERNEL, "sink_tokens": 4}, 1),
        ({"backend": "float64", "sink_tokens": 4}, 1),
    ],
)
def test_a_freed_page_that_the_mask_hides_is_no_fault(call, options, entry):
    call |= {"seqlens_k": [48, 48, 48], "window": (8, 0), **options}
    right = fmha_ref.forward(**call)
    call["block_table"][0, entry] = -1
    freed = fmha_ref.forward(**call)
    assert freed.o.tobytes() == right.o.tobytes()
    assert freed.memory is None or fmha_ref.check(freed).verdict == "identical"


def test_a_place_for_the_other_form_of_the_table_is_refused(call):
    with pytest.raises(fmha_ref.BadInput, match="this kernel reads its table as kv_page_indices"):
        fmha_ref.forward(**call, kernel="ck_tile:gfx942", memory={"block_table": {"size": 4096}})


def test_a_fill_finds_a_stale_slot_without_values():
    shape = {"batch": 64, "heads": 32, "kv_heads": 8, "hdim": 128, "seqlen_q": 1, "page_size": 16}
    poison = {"fill": 255}
    assert fmha_ref.sanitize("ck_tile:gfx942", seqlen_k=4100, memory=poison, **shape).find("stale_slot", "v")
    assert not fmha_ref.sanitize("ck_tile:gfx942", seqlen_k=4100, **shape).faults
    assert not fmha_ref.sanitize("ck_tile:gfx942", seqlen_k=4100, memory=poison, **shape | {"page_size": 128}).faults


def test_generic_takes_a_packed_table_with_spare_entries(call):
    o = fmha_ref.forward(**call | {"seqlens_k": [16, 16, 16]}, kernel=KERNEL).o
    packed = {"kv_indptr": [0, 1, 2, 3], "kv_page_indices": [*call["block_table"][:, 0], 0, 0]}
    result = fmha_ref.forward(*(call[name] for name in "qkv"), **packed, kv_last_page_lens=[16] * 3, kernel=KERNEL)
    assert result.o.tobytes() == o.tobytes()


def test_a_pool_that_may_have_its_heads_first_is_noted():
    q, k = np.zeros((1, 1, 32, 64), np.float16), np.zeros((4, 8, 16, 64), np.float16)
    call = {"block_table": [[0, 1]], "seqlens_k": [16], "backend": "float64"}
    assert "HND" in fmha_ref.forward(q, k, k, **call).notes[0]
    assert not fmha_ref.forward(q, k, k, kv_layout="HND", **call).notes


@pytest.mark.parametrize("backend", ["model", "float64"])
def test_a_result_keeps_its_own_pages_of_a_large_pool(call, backend, tmp_path):
    for name in "kv":
        pool = untouched_zeros((2**16, 16, 2, 64), ml_dtypes.bfloat16)
        pool[:200] = call[name]
        call[name] = pool
    call["v"][call["block_table"][2, 4], 13:] = np.nan
    before = call["k"][:200].copy()
    result = fmha_ref.forward(**call, kernel="ck_tile:gfx942", backend=backend)
    assert call["k"][:200].tobytes() == before.tobytes()
    call["k"][:200] = call["v"][:200] = 0
    result.save(tmp_path / "case.safetensors")
    page = call["block_table"][1, 5]
    assert fmha_ref.load(tmp_path / "case.safetensors").k[page].tobytes() == before[page].tobytes()
    assert backend == "float64" or result.memory.find("stale_slot", "v")
