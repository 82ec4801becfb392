"""Traces of one tile.

A trace and the outputs both come from the model, so this shows only that the two agree.
"""

import ml_dtypes
import numpy as np
import pytest

import fmha_ref
from tests.support import GOLDEN, assert_same_bits
from tests.verify.dumps import CK, posed

CASE = posed(heads=2, kv_heads=1, mask="bottom_right")
Q, K, V, DO = (CASE.tensors[name] for name in ("q", "k", "v", "do"))


def wide(x, rows, head=0):
    return x[0, rows.start : rows.stop, head].astype(np.float64)


def bf16(x):
    return x.astype(ml_dtypes.bfloat16)


def test_the_forwards_last_tile_leads_to_the_output():
    out = fmha_ref.forward(Q, K, V, kernel=CK, causal=True)
    tile = fmha_ref.trace(out, head=1, row=140, key=279)
    assert (tile.rows, tile.keys, tile.s.shape) == (range(128, 256), range(256, 320), (128, 64))
    visible = np.arange(256, 280) <= np.arange(128, 150)[:, None] + 130
    scores = np.where(visible, wide(Q, tile.rows, 1) @ wide(K, tile.keys).T, -np.inf)
    np.testing.assert_allclose(tile.s[:22, :24], scores, atol=1e-5)
    np.testing.assert_allclose(tile.p[:22], np.exp((tile.s[:22] - tile.m[:22, None]) / 8), rtol=1e-5)
    assert_same_bits(tile.p_cast, bf16(tile.p).astype(np.float32))
    assert_same_bits(bf16(tile.o_acc[:22] * (1 / tile.l[:22])), out.o[0, 128:, 1])


def test_the_backwards_partial_dq_add_up_to_dq_acc():
    out = fmha_ref.forward(Q, K, V, kernel=CK, causal=True)
    grads = fmha_ref.backward(DO, Q, K, V, out.o, out.lse, kernel=CK, causal=True)
    tiles = [fmha_ref.trace(grads, head=1, row=130, key=key) for key in (0, 128, 256)]
    assert_same_bits(sum(tile.dq_partial for tile in tiles)[:22], grads.dq_acc[0, 128:, 1])
    tile = tiles[1]
    assert (tile.rows, tile.keys, tile.dk_acc.shape) == (range(128, 160), range(128, 256), (128, 64))
    assert_same_bits(tile.ds, tile.p * (tile.dp - tile.d[:, None]))
    assert_same_bits(tile.lse[:22], out.lse[0, 1, 128:])


def test_a_file_with_waves_and_one_with_block_scales():
    tile = fmha_ref.trace(GOLDEN / "aiter-gfx1250/fwd_b1_q200_k600_h1_1.safetensors", row=199, key=599)
    assert tile.p.shape == (len(tile.rows), len(tile.keys))
    assert_same_bits(tile.p_cast, bf16(tile.p).astype(np.float32))
    tile = fmha_ref.trace(GOLDEN / "mx/ck_qr_async_d80_top_left.safetensors")
    np.testing.assert_allclose(tile.p_cast * 2.0 ** (tile.p_scale.repeat(32, 1) - 127.0), tile.p, rtol=2**-4, atol=1e-5)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"row": 0, "key": 270}, "no tile holds"),
        ({"row": 999}, "no tile holds"),
        ({"row": -1}, "no tile holds"),
        ({"head": 2}, "heads are 2"),
        ({"row": 0.5}, "whole numbers"),
        ({"direction": "backward"}, "the pass is forward"),
    ],
)
def test_refusals(where, message):
    with pytest.raises(fmha_ref.BadInput, match=message):
        fmha_ref.trace(fmha_ref.forward(Q, K[:, :280], V, kernel=CK, mask="top_left"), **where)
