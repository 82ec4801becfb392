"""Paged KV in the model and in float64: the dense bits from any table, and each fault of addressing by its name."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends import model
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.backends.rows_read import pages_read
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.pools import unused_slots
from fmha_ref.problem.tensors import INDEX_TENSORS
from fmha_ref.tiles.pages import KeyAddresses, exact_addresses
from fmha_ref.tiles.pool import PACKED_TABLE, TABLE, table_layout, vectorised_pool

GENERIC = "generic:gfx942,block_n=32"


def seeded(kernel=GENERIC, **shape):
    problem = make_problem(**{"heads": 4, "kv_heads": 2, "hdim": 32, **shape})
    tensors = {name: x for name, x in generate(problem, "forward", 3, fp8="fnuz").items() if name not in INDEX_TENSORS}
    return Case(problem, "forward", tensors, kernel)


def bits(outputs):
    return {name: outputs[name].tobytes() for name in ("o", "lse")}


def run_with(case, walk, table=TABLE, layouts=()):
    """The generic kernel, as one that knows its addresses and walks its pages in this way."""
    kernel = kernel_of(case)
    pipeline = kernel.forward
    own = {each.name: each for each in (*pipeline.layouts, *layouts) if each.name != TABLE}
    pipeline = replace(pipeline, knows_addresses=True, layouts=(*own.values(), table_layout(case.problem, table)))
    for name in "kv":
        pipeline = pipeline.with_guard("forward", name, replace(pipeline.guards["forward"][name], pages=walk))
    kernel = replace(kernel, passes={"forward": kernel.passes["forward"]._replace(pipeline=pipeline)})
    return model.execute(kernel, case, Settings())


def faults(result):
    return {(each.kind, each.tensor) for each in result.memory.faults}


def untested(head, keys):
    """Every key of a tile is looked up and loaded."""
    entries, slots = np.divmod(keys, head.pool.paging.page_size)
    return KeyAddresses(entries, head.pool.offsets(head.pages(entries), slots, head.kv_head), np.ones(len(keys), bool))


@pytest.mark.parametrize("backend", ["model", "float64"])
@pytest.mark.parametrize("page_size", [1, 7, 16, 256])
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"window": (20, 3), "sink_logits": True}, {"dtype": "fp8", "kernel": f"{GENERIC},splits=3"}],
)
def test_pages_give_the_dense_bits(backend, page_size, options):
    shape = {"seqlen_q": [1, 40, 3, 2], "seqlen_k": [70, 45, 0, 1], **options}
    assert bits(run(seeded(page_size=page_size, **shape), backend).outputs) == bits(
        run(seeded(**shape), backend).outputs
    )


@pytest.mark.parametrize("backend", ["model", "float64"])
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_mla_is_attention_whose_v_is_the_start_of_k(backend, dtype):
    shape = {"heads": 16, "kv_heads": 1, "hdim": 576, "hdim_v": 512, "seqlen_q": 1, "seqlen_k": 130, "batch": 2}
    shape |= {"dtype": dtype, "kernel": f"{GENERIC},splits=2"}
    dense = seeded(**shape)
    dense.tensors["v"][...] = dense.tensors["k"][..., :512]
    if dtype == "fp8":
        dense.tensors["v_descale"] = dense.tensors["k_descale"]
    for page_size in (1, 64):
        paged = seeded(page_size=page_size, v_in_k=True, **shape)
        assert np.shares_memory(paged.tensors["k"], paged.tensors["v"])
        assert bits(run(paged, backend).outputs) == bits(run(dense, backend).outputs)


@pytest.mark.parametrize("backend", ["model", "float64"])
def test_moving_pages_and_poisoning_unused_slots_changes_no_bit(backend):
    table = np.array([[4, 2, 0, -1], [4, 2, 5, 1]])  # with a shared prefix
    case = seeded(seqlen_q=2, seqlen_k=[40, 50], page_size=16, pages=7, block_table=table, causal=True)
    moved = np.random.default_rng(0).permutation(7)
    problem = replace(case.problem, paging=replace(case.problem.paging, table=moved[table]))
    pools = {name: case.tensors[name][np.argsort(moved)] for name in "kv"}
    for pool in pools.values():
        pool[unused_slots(problem, None)] = np.nan
    other = run(replace(case, problem=problem, tensors=case.tensors | pools), backend)
    assert bits(other.outputs) == bits(run(case, backend).outputs)
    assert not (other.memory and other.memory.faults)


def test_a_vectorised_cache_has_the_same_bits_and_no_finding():
    case = seeded(seqlen_q=1, seqlen_k=[40, 21], page_size=16)
    dtype = case.tensors["k"].dtype
    k = vectorised_pool(case.problem, "k", dtype, "column", 8, ("page", "head", "column_group", "slot", "column"))
    v = vectorised_pool(case.problem, "v", dtype, "slot", 8, ("page", "head", "slot_group", "column", "slot"))
    result = run_with(case, exact_addresses, layouts=(k, v))
    assert bits(result.outputs) == bits(run(case).outputs)
    assert not result.memory.findings


@pytest.mark.parametrize("table", [TABLE, PACKED_TABLE])
def test_a_read_past_the_table_reaches_the_next_sequence_and_then_nothing(table):
    case = seeded(seqlen_q=1, seqlen_k=[40, 40], page_size=8)
    result = run_with(case, untested, table)
    assert bits(result.outputs) == bits(run(case).outputs)
    (beyond,) = result.memory.find("out_of_bounds_read", table)
    assert (beyond.bytes, beyond.row) == ((40, 52), 40)
    assert "Sequence 1 has 40 keys in 5 pages, and the kernel reads past the end of its table" in beyond.fix
    assert result.memory.find("neighbour_read", table)[0].lands_in.endswith("entry 0 of sequence 1")
    assert result.memory.find("neighbour_read", "v")[0].lands_in.endswith("which holds key 0 of sequence 1")
    assert result.memory.find("gap_read", "v")[0].lands_in.endswith("in a page that no sequence uses")


@pytest.mark.parametrize("page", [9, -1])
def test_a_page_outside_the_pool_is_a_finding_with_or_without_addresses(page):
    case = seeded(seqlen_q=1, seqlen_k=[20, 20], page_size=16, pages=4, block_table=[[0, 1], [2, page]])
    exact = run(case, "float64")
    assert np.isnan(exact.outputs["o"]).all(axis=(1, 2, 3)).tolist() == [False, True]
    for result in (exact, run(case), run_with(case, exact_addresses)):
        (finding,) = result.memory.find("out_of_bounds_read", "k")
        assert finding.row == 16
        assert f"block_table[1, 1] is page {page}, outside the pool of 4 pages" in str(result.memory)


def test_a_freed_page_behind_the_window_is_not_read():
    case = seeded(seqlen_q=1, seqlen_k=70, page_size=32, pages=3, block_table=[[-1, 1, 2]], window=(20, 0))
    assert run(case, "float64").memory is None
    assert not faults(run(case)) | faults(run_with(case, exact_addresses))


@pytest.mark.parametrize(("wrap", "kind"), [(2**32, "gap_read"), (2**31, "out_of_bounds_read")])
def test_an_offset_that_wraps_is_named_and_the_pool_costs_nothing(wrap, kind):
    def in_32_bits(head, keys):
        right = exact_addresses(head, keys)
        return right._replace(offsets=right.offsets.astype(np.uint32 if wrap == 2**32 else np.int32).astype(np.int64))

    page = wrap // (16 * 2 * 32 * 2)
    case = seeded(seqlen_q=1, seqlen_k=16, page_size=16, block_table=[[page]])
    case.tensors["v"][page] = 1
    assert pages_read(None, case).tolist() == [page]
    assert (run_with(case, exact_addresses).outputs["o"].astype(float) > 0.99).all()
    result = run_with(case, in_32_bits)
    assert not result.outputs["o"].any()
    assert faults(result) == {(each, name) for each in (kind, "offset_wrap") for name in "kv"}
    assert "The offset wraps" in result.memory.find("offset_wrap", "v")[0].fix


def test_a_stale_slot_is_a_fault_only_if_it_reaches_the_output():
    case = seeded(seqlen_q=1, seqlen_k=[64, 45], page_size=32)
    page = case.problem.paging.table[1, 1]
    case.tensors["k"][page, 13:] = np.nan  # Its scores are masked.
    harmless = run_with(case, untested)
    assert not faults(harmless)
    assert harmless.memory.count("padding", "v") == 19 * 32 * 4

    case.tensors["v"][page, 20, 1, 5] = np.nan
    assert not faults(run_with(case, exact_addresses))
    result = run_with(case, untested)
    assert faults(result) == {("stale_slot", "v")}
    text = str(result.memory)
    assert f"v[page {page}, slot 20, head 1, column 5], an unused slot of the last page of sequence 1" in text
    assert "reaches o of sequence 1, head 2" in text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([0, 1], r"block_table is int64 \[2\]; it must be integers of \[batch, pages\]"),
        ([[0.5, 1.0]], "block_table holds 0.5, which is no page number"),
        ([[0], [1, 2]], "sequence 0 has 20 keys, which take 2 pages of 16, but block_table has 1 for it"),
        ([[0, 1], [2, 3]], "block_table has 2 rows, but there are 1 sequences"),
        ([[0]], "sequence 0 has 20 keys, which take 2 pages of 16, but block_table has 1"),
        ([[0, 2**40]], "does not fit a kernel's int32"),
    ],
)
def test_a_wrong_table_gets_one_message(table, message):
    with pytest.raises(BadInput, match=message):
        make_problem(seqlen_k=20, page_size=16, block_table=table)


def test_pages_have_no_backward():
    with pytest.raises(NotModelled, match="paged KV has no backward"):
        replace(seeded(page_size=16), pass_="both")
