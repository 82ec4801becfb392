"""Paged KV and MLA on the way in and out: Python's keywords, dumps and case files."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest

import fmha_ref
from fmha_ref import BadInput, NotModelled
from fmha_ref.files.safetensors_file import read_safetensors
from fmha_ref.problem.untouched import untouched_zeros
from tests.files import paged_calls as calls
from tests.files.paged_calls import BF16, CALLS, FLASH, KERNEL, LENGTHS, MLA_CALLS, PACKED, TABLE, K, Q, V
from tests.support import assert_same_bits
from tests.verdicts.dumps import DUMP_SAVERS, save_npz, save_pt

EVERY_CALL = CALLS | MLA_CALLS


def o_of(name):
    """The right o, shaped as the call's q is."""
    q = next(iter(EVERY_CALL[name].values()))
    return calls.expected(name in MLA_CALLS).reshape(*q.shape[:-1], -1)


@pytest.mark.parametrize("name", EVERY_CALL)
def test_python_gives_the_bits_of_the_same_keys_without_pages(name, tmp_path):
    arrays, keywords = calls.arguments(EVERY_CALL[name])
    result = fmha_ref.forward(*arrays, kernel=KERNEL, **keywords)
    assert_same_bits(result.o, o_of(name))
    assert not result.memory.faults
    assert fmha_ref.check(result, o=o_of(name)).verdict == "identical"

    result.save(tmp_path / "case.safetensors")
    stored = fmha_ref.load(tmp_path / "case.safetensors")
    assert ("mla" in stored.problem.features) == (name in MLA_CALLS)
    again = fmha_ref.forward(stored.q, stored.k, stored.v, kernel=stored.kernel, **stored.options)
    assert_same_bits(again.o.reshape(result.o.shape), result.o)


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_dump_verifies(name, tmp_path, fmha):
    save = DUMP_SAVERS[list(EVERY_CALL).index(name) % len(DUMP_SAVERS)] if name != "lists" else DUMP_SAVERS[-1]
    path = save(tmp_path / "dump", EVERY_CALL[name] | {"out": o_of(name)})
    done = fmha("verify", path, "--kernel", KERNEL, "--strict")
    assert (done.status, "identical" in done.out) == (0, True), done
    assert ("mla" in fmha_ref.load(path).problem.features) == (name in MLA_CALLS)


def test_torch_tensors_and_the_fixture_s_oracle(tmp_path):
    from fmha_ref.testing.oracle import Oracle

    torch = pytest.importorskip("torch")
    q, k = (torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) for x in (calls.MLA_Q[:, 0], calls.MLA_K))
    keywords = {"block_table": torch.from_numpy(TABLE), "seqlens_k": torch.from_numpy(LENGTHS), "hdim_v": 512}
    oracle = Oracle(KERNEL, tmp_path / "golden", tmp_path / "failure", record=True)
    o = oracle.forward(q, k, **keywords).o
    assert_same_bits(o.view(torch.int16).numpy().view(BF16), calls.expected(mla=True))
    oracle.assert_matches(q, k, o=o, **keywords)
    oracle.assert_golden(q, k, o=o, **keywords)

    oracle = Oracle(KERNEL, tmp_path / "golden", tmp_path / "failure")
    with pytest.raises(AssertionError, match="differs from the golden"):
        oracle.assert_golden(q, k, o=-o, **keywords)


@pytest.mark.parametrize("name", ["pa_fwd_asm", "2, pages", "tokens", "mla view", "two pools"])
def test_of_a_pool_on_a_gpu_only_some_pages_are_fetched(name, monkeypatch):
    """The CPU's tensors stand in for a GPU's."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("fmha_ref.api.device_pools.is_on_a_gpu", torch.is_tensor)
    monkeypatch.setattr("fmha_ref.api.device_pools.SMALL_POOL", 0)
    monkeypatch.setattr("fmha_ref.problem.pools.SMALL_POOL", 0)
    call = dict(EVERY_CALL[name])
    for key, x in call.items():
        if getattr(x, "dtype", None) == BF16:
            call[key] = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    if name == "mla view":
        call["v"] = call["k"][..., :512]
    arrays, keywords = calls.arguments(call)
    result = fmha_ref.forward(*arrays, kernel=KERNEL, **keywords)
    assert_same_bits(result.o.view(torch.int16).numpy().view(BF16), o_of(name))
    case = result._run.case
    assert case.tensors["k"].any(axis=(1, 2, 3)).tolist() == [page in TABLE for page in range(7)]
    assert ("mla" in case.problem.features) == (name in MLA_CALLS)


def test_an_ambiguous_layout_names_its_flag_and_outputs_do_not_choose(tmp_path, fmha):
    q = np.tile(Q, (1, 1, 4, 1))  # 16 heads, so that the page size could be the KV heads
    table = np.pad(TABLE, ((0, 0), (0, 20)))
    o = fmha_ref.forward(q, K, V, block_table=table, seqlens_k=LENGTHS, kernel=KERNEL).o
    pools = {"k": calls.heads_first(K), "v": calls.heads_first(V)}
    path = save_npz(tmp_path / "dump", {"q": q, **pools, "block_table": table, "seq_lens": LENGTHS, "o": o})
    guessed = fmha("verify", path, "--kernel", KERNEL, "--strict")
    assert (guessed.status, "give --layout kv=phsd" in guessed.err) == (2, True), guessed
    for flag in ("kv=phsd", "k=phsd", "HND"):
        assert fmha("verify", path, "--kernel", KERNEL, "--strict", "--layout", flag).status == 0


def test_shapes_settle_a_layout_where_they_can(tmp_path):
    pools = {"key_cache": calls.heads_first(K), "value_cache": calls.heads_first(V)}
    loaded = fmha_ref.load(save_npz(tmp_path / "dump", {"q": Q, **pools, **calls.VLLM}))
    assert_same_bits(loaded.k, K)
    assert "the cache is taken as [pages, heads, page_size, dim]" in loaded.notes


def test_a_server_s_own_metadata_is_harmless(tmp_path, fmha):
    metadata = calls.VLLM | {"slot_mapping": np.array([5, 9, 2]), "max_seq_len": 37, "max_query_len": 1}
    entries = {"query": Q[:, 0], "kv_cache": np.stack([K, V]), "attn_metadata": metadata, "k_scale": 1.0}
    path = save_pt(tmp_path / "dump", entries | {"output": calls.expected().reshape(3, -1)})
    assert fmha("verify", path, "--kernel", KERNEL, "--strict").status == 0


def test_raw_files_and_a_table_with_spare_zeros(tmp_path, fmha):
    table = np.array([[3, 0], [5, 0]], np.int32)  # these bytes are two int64 numbers too
    tensors = {"q": Q[:2], "k_cache": K, "v_cache": V, "block_table": table, "cache_seqlens": LENGTHS[1:]}
    tensors["o"] = fmha_ref.forward(Q[:2], K, V, block_table=table, seqlens_k=LENGTHS[1:], kernel=KERNEL).o
    for name, x in tensors.items():
        x.tofile(tmp_path / f"{name}.bin")
    shapes = "q=2x1x4x32,k_cache=7x16x2x32,v_cache=7x16x2x32,block_table=2x2"
    assert fmha("verify", tmp_path, "--kernel", KERNEL, "--strict", "--dtype", "bf16", "--shape", shapes).status == 0


def test_the_scales_of_an_fp8_cache(tmp_path):
    q, k = (x.astype(ml_dtypes.float8_e4m3fnuz) for x in (calls.MLA_Q, calls.MLA_K))
    descales = {"q_descale": np.float32(0.5), "k_descale": np.float32(0.25), "v_descale": np.float32(0.25)}
    o = fmha_ref.forward(q, k, backend="float64", **FLASH, **descales).o
    assert_same_bits(fmha_ref.forward(q, k, backend="float64", **FLASH, q_scale=0.5, kv_scale=0.25).o, o)
    entries = {"q": q, "kv_cache": k, **FLASH, "q_scale": 0.5, "k_scale": 0.25, "v_scale": 0.25}
    loaded = fmha_ref.load(save_npz(tmp_path / "dump", entries), dtype="e4m3fnuz")
    assert_same_bits(fmha_ref.forward(loaded.q, loaded.k, backend="float64", **loaded.options).o, o)


BAD = [
    ({"block_table": TABLE[:2]}, BadInput, "block_table has 2 rows, but there are 3 sequences"),
    ({"block_table": TABLE[0]}, BadInput, r"block_table is int32 \[3\]; it must be integers of \[batch, pages\]"),
    ({"block_table": TABLE.astype(np.float32)}, BadInput, "block_table is float32"),
    ({"block_table": TABLE[:, :2]}, BadInput, "sequence 0 has 37 keys, which take 3 pages of 16"),
    ({"block_table": [[6, 1, 4.5], [3], [6]]}, BadInput, "block_table holds 4.5, which is no page number"),
    ({"block_table": [[6, 1], [3], [6, 0, 0]]}, BadInput, "sequence 0 has 37 keys, .* but block_table has 2 for it"),
    ({"v": None, "hdim_v": True}, BadInput, "hdim_v is True; it must be a whole number"),
    ({"seqlens_k": None}, BadInput, "block_table needs seqlens_k"),
    ({"seqlens_k": LENGTHS[:2]}, BadInput, "seqlens_k is int32 .* must be 3 integers"),
    ({"cache_seqlens": LENGTHS + 1}, BadInput, "disagree"),
    ({"page_size": 32}, BadInput, "page_size is 32, but the shape of the cache gives 16"),
    ({"kv_layout": "sideways"}, BadInput, "use NHD, HND"),
    ({"v": None}, BadInput, "give their number as hdim_v"),
    ({"v": V[:6]}, BadInput, "may differ only in dim"),
    (PACKED | {"kv_page_indices": np.zeros(5, np.int32)}, BadInput, "list different pages"),
    (PACKED | {"block_table": None, "kv_indptr": calls.CU_K}, BadInput, "kv_page_indices has 5 entries"),
    (PACKED | {"block_table": None, "seqlens_k": None, "kv_last_page_lens": None}, BadInput, "needs kv_last_page"),
    ({"held_pages": np.arange(7) + 2, "pool_pages": 9}, BadInput, "page 1, which is not among held_pages"),
    ({"k": K.astype(ml_dtypes.float8_e4m3fn)}, NotModelled, "8-bit cache with a wider q"),
    ({"k_scale": np.ones((7, 2, 16), np.float32)}, NotModelled, "a scale for each head or token"),
    ({"k_new": K}, NotModelled, "append-KV"),
    ({"rotary_cos": np.ones((4, 4))}, NotModelled, "rotary embedding"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=range(len(BAD)))
def test_bad_input_gets_one_message_in_python_and_in_a_dump(change, error, message, tmp_path):
    entries = CALLS["ours"] | change
    with pytest.raises(error, match=message):
        fmha_ref.forward(**entries, backend="float64")
    with pytest.raises(error, match=message):
        fmha_ref.load(save_pt(tmp_path / "dump", entries))


def test_a_list_of_tables_is_not_passed_over(tmp_path):
    path = save_pt(tmp_path / "dump", {"q": Q, "k": K, "v": V, "block_tables": [TABLE, TABLE], "seq_lens": LENGTHS})
    with pytest.raises(BadInput, match="--map block_table=NAME"):
        fmha_ref.load(path)
    assert fmha_ref.load(path, map={"block_table": "block_tables.1"}).problem.seqlens_k == (37, 16, 5)


def test_appending_and_the_backward_are_refused_by_name(tmp_path):
    with pytest.raises(NotModelled, match=r"append-KV.*--ignore k,v"):
        fmha_ref.load(save_npz(tmp_path / "dump", CALLS["flash_attn_with_kvcache"] | {"k": Q, "v": Q}))
    with pytest.raises(NotModelled, match="paged KV has no backward"):
        fmha_ref.backward(Q, Q, K, V, Q, np.zeros((3, 4, 1), np.float32), kernel=KERNEL, **FLASH)
    with pytest.raises(NotModelled, match="paged KV has no backward"):
        fmha_ref.sanitize(KERNEL, page_size=16, pass_="both")


def test_a_page_outside_the_pool_is_a_finding(tmp_path, fmha):
    path = save_npz(tmp_path / "dump", CALLS["ours"] | {"block_table": np.where(TABLE == 3, 9, TABLE)})
    done = fmha("run", path, "--kernel", KERNEL, "-o", tmp_path / "case.safetensors")
    assert (done.status, "page 9" in done.err) == (0, True), done
    done = fmha("verify", tmp_path / "case.safetensors")
    assert (done.status, "faulty" in done.out, "page 9" in done.out) == (1, True, True), done


def test_names_of_paged_calls_mean_nothing_in_a_dense_dump(tmp_path):
    entries = {"q": Q, "k": K[:3], "v": V[:3], "seq_lens": np.full(3, 16), "block_size": 1024, "kv_indices": TABLE}
    loaded = fmha_ref.load(save_npz(tmp_path / "dump", entries))
    assert loaded.problem.paging is None
    assert "not used: seq_lens" in loaded.notes


def large_pool(path, small, dtype=BF16):
    """A sparse .npy file of 2^22 pages, whose last ones are `small`. Reading all of it would take minutes."""
    pool = np.lib.format.open_memmap(path, "w+", np.int16 if dtype == BF16 else dtype, (2**22, *small.shape[1:]))
    pool = pool.view(dtype)
    pool[-len(small) :] = small
    return pool


@pytest.mark.parametrize(
    ("k", "v", "dtype"),
    [(K, V, BF16), (calls.vllm_k(K), calls.aiter_v(V), BF16), (K, V, np.float32)],
    ids=["plain", "vectors", "widened"],
)
def test_a_pool_of_8_gib_costs_only_its_pages(k, v, dtype, tmp_path, fmha, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pools = [large_pool("k_cache.npy", k, dtype), large_pool("v_cache.npy", v, dtype)]
    table = TABLE + 2**22 - len(K)
    np.savez("rest.npz", q=Q, block_table=table, cache_seqlens=LENGTHS, out=o_of("ours"))
    assert fmha("verify . --strict --kernel", KERNEL).status == 0
    if dtype == BF16:
        assert_same_bits(
            fmha_ref.forward(Q, *pools, kernel=KERNEL, block_table=table, seqlens_k=LENGTHS).o, o_of("ours")
        )

    assert fmha("run k_cache.npy v_cache.npy rest.npz -o case.safetensors --kernel", KERNEL).status == 0
    tensors, metadata = read_safetensors(tmp_path / "case.safetensors")
    assert (metadata["pool_pages"], metadata["format"]) == (str(2**22), "fmha-ref-case/1")
    assert {*table[0], table[1, 0]} <= set(tensors["held_pages"]) <= {0, *table.ravel()} | set(range(2**22 - 7, 2**22))
    assert len(tensors["k"]) == len(tensors["held_pages"])
    assert fmha("verify case.safetensors").status == 0


def test_large_members_of_archives_are_mapped(tmp_path, monkeypatch):
    from fmha_ref.files.load import load_case
    from fmha_ref.problem.untouched import is_mapped

    monkeypatch.setattr("fmha_ref.files.archive.MAPPED_FROM", K.nbytes)
    case = load_case(save_npz(tmp_path / "dump", CALLS["ours"]))
    assert (is_mapped(case.tensors["k"]), is_mapped(case.tensors["q"])) == (True, False)
    assert_same_bits(case.tensors["k"], K)


@pytest.mark.parametrize("form", ["", "--compact", "--raw"])
def test_a_grid_of_large_pools_makes_goldens_that_check(form, tmp_path, fmha):
    grid = tmp_path / "grid.toml"
    grid.write_text(
        f'kernel = "{KERNEL}"\nheads = 2\nseqlen_q = 1\nseqlen_k = [[20, 3]]\npages = 4_000_000\npoison = true\n'
        "cases = [{mla = true}, {page_size = 16, layout = 'bhsd', block_table = [[3_999_999, 5], [7]]}]"
    )
    assert fmha(f"golden make {grid} -o {tmp_path / 'set'} {form}").status == 0
    assert sum(file.stat().st_size for file in (tmp_path / "set").rglob("*")) < 200_000
    names = [case["name"] for case in json.loads((tmp_path / "set/manifest.json").read_text())["cases"]]
    assert ["d576-mla1-" in names[0], "d64-page16-" in names[1]] == [True, True]
    assert fmha("golden check", tmp_path / "set").status == 0


def random(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32).astype(BF16)


@pytest.mark.parametrize("form", ["viewed", "vectors"])
@pytest.mark.parametrize("likely", [True, False])
def test_a_large_pool_keeps_the_pages_that_its_kernel_strays_into(form, likely, tmp_path, fmha, monkeypatch):
    """This release follows the spare entries of the table into page 0. Without `likely`, only its model says so."""
    kernel = "ck_tile:gfx942,kv_table=vllm,version=aiter-0.1.12"
    monkeypatch.setattr("fmha_ref.problem.pools.SMALL_POOL", 2**13)
    if not likely:
        monkeypatch.setattr("fmha_ref.problem.pools._likely_strays", lambda _: np.zeros(0, np.int64))
    k = random(12, 16, 2, 128)
    v = -k
    v[0] = np.nan
    if form == "vectors":
        k, v = calls.vllm_k(k), calls.aiter_v(v)
    table = np.pad([[1, 2, 3], [4, 5, 0]], ((0, 0), (0, 13)))
    entries = {"q": random(2, 1, 4, 128), "k": k, "v": v, "block_table": table, "seqlens_k": np.array([48, 32])}
    result = fmha_ref.forward(**entries, kernel=kernel)
    assert result.memory.find("stale_slot", "v")
    path = save_npz(tmp_path / "dump", entries | {"o": result.o})
    fmha("run", path, "--kernel", kernel, "-o", tmp_path / "case.safetensors")
    assert fmha_ref.load(tmp_path / "case.safetensors")._case.held_pages.tolist() == [0, 1, 2, 3, 4, 5]
    for subject in (path, fmha_ref.load(path) if likely else path, tmp_path / "case.safetensors"):
        found = fmha_ref.check(subject, kernel=kernel)
        assert (found.verdict, "stale_slot" in str(found)) == ("faulty", True)


def test_a_dense_cache_with_splits_is_refused_on_ck(tmp_path):
    k = random(2, 256, 2, 128)
    call = {"q": random(2, 4, 2, 128), "k": k, "v": -k, "cache_seqlens": [250, 130]}
    result = fmha_ref.forward(**call, kernel="ck_tile:gfx942,version=flash-attn-2.8.3,splits=1")
    alone = fmha_ref.forward(
        call["q"][1:], k[1:, :130], -k[1:, :130], kernel="ck_tile:gfx942,version=flash-attn-2.8.3,splits=1"
    )
    assert_same_bits(result.o[1:], alone.o)
    result.save(tmp_path / "case.safetensors")
    with pytest.raises(NotModelled, match=r"a dense cache .* several splits"):
        fmha_ref.check(tmp_path / "case.safetensors", kernel="ck_tile:gfx942,version=flash-attn-2.8.3,splits=2")


def test_a_dense_cache_costs_only_its_keys():
    k = untouched_zeros((3, 2**20, 2, 32), BF16)
    k[:, :16] = K[:3]
    result = fmha_ref.forward(Q, k, k, cache_seqlens=[16, 3, 9], kernel=KERNEL)
    assert_same_bits(result.o, fmha_ref.forward(Q, K[:3], K[:3], cache_seqlens=[16, 3, 9], kernel=KERNEL).o)
    assert result._run.case.placement["k"].strides[0] == k[0].size
    assert len(pickle.dumps(result)) < 2**21


def test_a_short_row_of_a_described_table_is_refused(fmha):
    done = fmha("sanitize --seqlen-k 40,20 --page-size 16 --block-table [[1,2,3],[4]] --kernel", KERNEL)
    assert (done.status, "sequence 1 has 20 keys, which take 2 pages of 16" in done.err) == (2, True), done


def test_only_a_pool_that_is_read_in_part_is_spared_its_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr("fmha_ref.files.archive.MAPPED_FROM", K.nbytes)
    large = np.concatenate([K] * 4)  # zipfile itself tests a member that fits its buffer

    def damaged(name, entries):
        path = save_npz(tmp_path / name, entries)
        data = bytearray(path.read_bytes())
        data[data.index(b"k.npy") + large.nbytes - 100] ^= 1
        path.write_bytes(data)
        return path

    dense = damaged("dense", {"q": np.repeat(Q[:1], len(large), axis=0), "k": large, "v": large})
    paged = damaged("paged", CALLS["ours"] | {"k": large, "v": large})
    for path in (dense, paged):
        with pytest.raises(BadInput, match=r"damaged \(Bad CRC-32 for file 'k.npy'"):
            fmha_ref.load(path)
    monkeypatch.setattr("fmha_ref.problem.pools.SMALL_POOL", 0)
    assert_same_bits(fmha_ref.load(paged).k[6], K[6])


@pytest.mark.parametrize("extra", [{"kv_buffer": Q[0, 0]}, {"kv_indptr": np.array([0, 9]), "kv_indices": np.arange(9)}])
def test_an_entry_that_makes_a_dense_dump_look_paged_is_named(extra, tmp_path):
    path = save_npz(tmp_path / "dump", {"q": Q, "k": K[:3], "v": V[:3], **extra})
    with pytest.raises(BadInput, match=f"fit a dense call: .* give --ignore {','.join(extra)}$"):
        fmha_ref.load(path)
    assert fmha_ref.load(path, ignore=list(extra)).problem.paging is None


def test_v_in_k_is_no_keyword():
    with pytest.raises(BadInput, match="give its number of columns as hdim_v"):
        fmha_ref.forward(calls.MLA_Q, calls.MLA_K, v_in_k=True, backend="float64", **FLASH)


def test_a_pickled_result_holds_only_its_pages():
    k = untouched_zeros((2**14, *calls.MLA_K.shape[1:]), BF16)
    k[: len(calls.MLA_K)] = calls.MLA_K
    data = pickle.dumps(fmha_ref.forward(calls.MLA_Q, k, kernel=KERNEL, **FLASH))
    assert len(data) < calls.MLA_K.nbytes + 3 * calls.MLA_Q.nbytes
    assert fmha_ref.check(pickle.loads(data), o=calls.expected(mla=True)).verdict == "identical"


def test_starts_that_disagree_with_the_lengths_are_noted():
    for starts, count in ((calls.CU_K, 0), ([0, 1, 2, 3], 1)):
        notes = fmha_ref.forward(**CALLS["ours"], cu_seqlens_k=starts, backend="float64").notes
        assert sum("not used: cu_seqlens_k" in note for note in notes) == count
