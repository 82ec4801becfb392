"""What recorded cases cannot show: every head dim and shape against float64, and independence of how a run is made."""

import gc
import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.backends.model import KeptForward, execute
from fmha_ref.problem.selection import Selection
from fmha_ref.tiles.access import WalkedTiles
from fmha_ref.tiles.sums import Carry, RowSum, butterfly
from fmha_ref.verify.compare import compare
from fmha_ref.workflows.repro.entry import filled, seeded
from tests.support import assert_same_bits, words

KERNELS = ["ck_tile:gfx942,version=2025", "ck_tile:gfx942", "flash_attn_2:sm90"]


def assert_near_float64(case):
    got, exact = run(case).outputs, run(case, "float64").outputs
    unit = 2.0 ** (-8 if case.problem.dtype == "bf16" else -11)
    for name in exact.keys() - {"lse", "d"}:
        assert np.abs(got[name] - exact[name]).max(initial=0) <= 8 * unit * np.abs(exact[name]).max(initial=1), name
    seen = np.isfinite(exact["lse"])
    np.testing.assert_allclose(got["lse"][seen], exact["lse"][seen], atol=2e-5)
    assert np.isinf(got["lse"][~seen]).all()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("hdim", [8, 32, 40, 64, 80, 96, 128, 160, 192, 224, 256])
def test_every_head_dim(kernel, hdim):
    dtype = "fp16" if hdim % 64 else "bf16"
    assert_near_float64(seeded(kernel, "both", dtype=dtype, heads=2, kv_heads=1, seqlen_q=70, seqlen_k=270, hdim=hdim))


@pytest.mark.parametrize("kernel", ["ck_tile:gfx942,pipeline=qr", "aiter:gfx942", "flash_attn_2:sm90"])
def test_a_head_dim_that_is_no_multiple_of_8(kernel):
    assert_near_float64(seeded(kernel, "both", heads=2, seqlen_q=70, hdim=59))


@pytest.mark.parametrize(
    ("hdims", "strays"),
    [
        ({"hdim": 56}, set()),
        ({"hdim": 60, "hdim_v": 60}, {("neighbour_read", "q", 4 * 69 * 2)}),
        ({"hdim": 64, "hdim_v": 62}, {("neighbour_write", "o", 2 * 69 * 2)}),
    ],
)
def test_qr_async_moves_whole_vectors(hdims, strays):
    """Q goes by 8 elements and O by 4. The buffer bound stops only the last row of each head."""
    faults = run(seeded("ck_tile:gfx942", "forward", heads=2, seqlen_q=70, **hdims)).memory.faults
    assert {(each.kind, each.tensor, each.count) for each in faults if each.tensor in ("q", "o")} == strays


@given(
    st.sampled_from([KERNELS[0], f"{KERNELS[1]},bf16_cast=nearest_even", KERNELS[2]]),
    st.lists(
        st.tuples(st.sampled_from([0, 1, 33, 128, 200]), st.sampled_from([0, 1, 65, 300])), min_size=1, max_size=3
    ),
    st.sampled_from(["none", "bottom_right"]),
    st.booleans(),
)
def test_group_mode_with_empty_sequences(kernel, lengths, mask, deterministic):
    rows, keys = map(list, zip(*lengths, strict=True))
    shape = {"heads": 4, "kv_heads": 2, "seqlen_q": rows, "seqlen_k": keys, "hdim": 32}
    assert_near_float64(seeded(kernel, "both", mask=mask, deterministic=deterministic, **shape))


@pytest.mark.parametrize("units", [1, 3, 7, 304])
@pytest.mark.parametrize(
    "lengths", [{"batch": 2, "seqlen_q": 40, "seqlen_k": 600}, {"seqlen_q": [40, 90], "seqlen_k": [600, 300]}]
)
def test_the_persistent_backward_uses_each_key_tile_once(units, lengths):
    kernel = f"ck_tile:gfx942,compute_units={units}"
    assert_near_float64(seeded(kernel, "both", heads=2, mask="bottom_right", deterministic=True, **lengths))


@pytest.mark.parametrize("kernel", KERNELS)
def test_threads_change_no_bit(kernel):
    case = seeded(kernel, "both", heads=2, seqlen_q=300, seqlen_k=700, mask="bottom_right")
    one, many = (run(case, settings=Settings(threads=n)) for n in (1, 5))
    assert one.memory == many.memory
    for name, tensor in one.outputs.items():
        assert_same_bits(many.outputs[name], tensor, name)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_threads_work_after_a_fork():
    case = seeded(KERNELS[0], "forward", seqlen_q=300)
    before = run(case, settings=Settings(threads=2)).outputs["o"]
    if (child := os.fork()) == 0:
        os._exit(int(run(case, settings=Settings(threads=2)).outputs["o"].tobytes() != before.tobytes()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("kernel", [*KERNELS, "aiter_v3:gfx1250"])
def test_a_selection_gives_the_bits_of_the_whole(kernel):
    case = seeded(kernel, "both", batch=2, heads=4, kv_heads=2, seqlen_q=512, hdim=128, mask="bottom_right")
    whole, selection = run(case).outputs, Selection((1,), (1, 2, 3), (5, 300, 301))
    shares = []
    part = run(replace(case, selection=selection), settings=Settings(progress=shares.append, threads=1)).outputs
    assert shares[-1] == 1
    for name, tensor in whole.items():
        covered = np.broadcast_to(selection.covered(case.problem, name, tensor.shape), tensor.shape)
        assert covered.any()
        assert_same_bits(part[name][covered], tensor[covered], name)
    assert not part["dq"][0].any()
    assert compare(replace(case, tensors=case.inputs | whole, selection=selection)).verdict == "identical"


def test_2026_holds_the_maximum_unless_it_grows_by_more_than_8():
    """Key 64 opens the second tile. If the row is held, its P exceeds 1, and the LSE rounds another way."""

    def lse(version, score):
        case = filled(
            seeded(f"ck_tile:gfx942,version={version},rescale_fma=false", "forward", seqlen_q=64, seqlen_k=65), k=0
        )
        case.tensors["q"][..., 0], case.tensors["k"][0, 64, 0, 0] = np.linspace(1, 1.25, 64)[:, None], score
        return run(case).outputs["lse"]

    assert (lse(2025, 32) != lse(2026, 32)).any()  # 32 x 1.25 x log2(e) / 8 = 7.2
    assert_same_bits(lse(2025, 48), lse(2026, 48))  # 48 x log2(e) / 8 = 8.7


@pytest.mark.parametrize(
    ("cast", "expected"),
    [("nearest_even", [0x3F80, 0x3F81]), ("nearest_away", [0x3F81, 0x3F81]), ("truncate", [0x3F80, 0x3F80])],
)
def test_the_bf16_cast_of_o(cast, expected):
    case = filled(seeded(f"ck_tile:gfx942,bf16_cast={cast}", "forward", seqlen_q=1, seqlen_k=4), q=0, v=1)
    case.tensors["v"][0, 2:, 0, 0] = case.tensors["v"][0, 1:, 0, 1] = 1 + 2**-7
    assert words(run(case).outputs["o"])[0, 0, 0, :2].tolist() == expected


def test_a_row_sum_follows_its_tree():
    p, alpha = np.random.default_rng(0).random((8, 512), np.float32), np.full(512, 0.3, np.float32)
    sums = np.full((2, 512), 1.7, np.float32)
    row_sum = RowSum(((Carry(0, fused=False), 1, (2, 3)), Carry(butterfly([4, 5, 6, 7]))))
    row_sum.update(sums[None], p[None], alpha[None], np.float32(0))
    assert_same_bits(sums[0], ((alpha * np.float32(1.7) + p[0]) + p[1]) + (p[2] + p[3]))
    fused = alpha.astype(np.float64) * np.float32(1.7) + ((p[4] + p[6]) + (p[5] + p[7]))
    assert_same_bits(sums[1], fused.astype(np.float32))


def test_a_finished_head_frees_its_packed_tiles_at_once():
    """In a cycle of references they would stay until the collector runs, and memory would grow with the heads."""
    case = seeded(KERNELS[0], "both", heads=2, seqlen_q=200)
    gc.collect()
    gc.disable()
    try:
        run(case, settings=Settings(threads=1))
        assert not any(type(each) is WalkedTiles for each in gc.get_objects())
    finally:
        gc.enable()


def test_the_forward_is_kept_though_a_watcher_ends_the_backward():
    def stop(write):
        if write.name == "dk":
            raise InterruptedError

    case = seeded(KERNELS[0], "both")
    kept = KeptForward()
    with pytest.raises(InterruptedError):
        execute(kernel_of(case), case, Settings(), watchers=[stop], kept=kept)
    assert_same_bits(kept.run.outputs["o"], run(case).outputs["o"])
