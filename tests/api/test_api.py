import ml_dtypes
import numpy as np
import pytest

import fmha_ref
from fmha_ref.files.load import load_case
from tests.support import GOLDEN, assert_same_bits

CK = "ck_tile:gfx942"


@pytest.fixture(scope="module")
def recorded():
    return load_case(GOLDEN / "sm90/bwd_bf16_d96_q130_k97_causal.safetensors").tensors


def arrays(heads=2, rows=40, dtype=ml_dtypes.bfloat16, hdim=64):
    return list(np.random.default_rng(0).standard_normal((3, 1, rows, heads, hdim)).astype(dtype))


def test_forward_and_backward_give_an_h100s_bits(recorded):
    q, k, v, do = (recorded[name] for name in ("q", "k", "v", "do"))
    out = fmha_ref.forward(q, k, v, kernel="flash_attn_2:sm90", causal=True)
    grads = fmha_ref.backward(do, q, k, v, out.o, out.lse, kernel="flash_attn_2:sm90", causal=True)
    for name, tensor in (out.tensors | grads.tensors).items():
        assert_same_bits(tensor, recorded[name], name)
    assert (out.evidence.order, out.evidence.arithmetic, grads.memory.faults) == ("hardware", "measured", ())
    assert fmha_ref.assert_matches(grads, dq=recorded["dq"]).verdict == "identical"
    grads.dk[0, 5, 0, 7] *= 2
    with pytest.raises(AssertionError, match="row 5, head 0, column 7"):
        fmha_ref.assert_matches(grads)


def test_torch_tensors_with_any_strides_come_back_as_torch(recorded):
    torch = pytest.importorskip("torch")
    q, k, v = (torch.from_numpy(recorded[name].astype(np.float32)).bfloat16() for name in "qkv")
    q = q.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    k = torch.stack([k, v], 2)[:, :, 0]
    v = v.transpose(1, 3).contiguous().transpose(1, 3)
    out = fmha_ref.forward(q, k, v, kernel="flash_attn_2:sm90", causal=True)
    assert (out.o.dtype, out.lse.dtype) == (torch.bfloat16, torch.float32)
    assert_same_bits(out.o.float().numpy(), recorded["o"].astype(np.float32))
    assert out.memory.sizes["k"] > recorded["k"].nbytes


def test_a_thread_that_flushes_to_zero_gets_the_same_bits():
    torch = pytest.importorskip("torch")
    q, k, v = arrays()
    v = (v.astype(np.float32) * 2.0**-128).astype(v.dtype)
    expected = fmha_ref.forward(q, k, v, kernel="flash_attn_2:sm90").o
    assert expected.astype(np.float64).any()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero mode")
    try:
        results = [fmha_ref.forward(q, k, v, kernel="flash_attn_2:sm90", threads=n) for n in (1, 2)]
        verdict = fmha_ref.check(results[0], o=np.zeros_like(expected)).verdict
    finally:
        torch.set_flush_denormal(False)
    assert verdict == "different"
    for result in results:
        assert_same_bits(result.o, expected)


def test_reversed_and_read_only_arrays():
    q, k, v = arrays()
    mirrored = np.ascontiguousarray(k[:, ::-1])[:, ::-1]
    mirrored.flags.writeable = False
    assert_same_bits(fmha_ref.forward(q, mirrored, v, kernel=CK).o, fmha_ref.forward(q, k, v, kernel=CK).o)


def test_float64_needs_no_kernel():
    q, k, v = arrays()
    out = fmha_ref.forward(q, k, v, backend="float64", causal=True)
    grads = fmha_ref.backward(q, q, k, v, out.o, out.lse, backend="float64", causal=True)
    assert (out.o.dtype, grads.dq.dtype, out.kernel, out.memory) == (np.float64, np.float64, None, None)
    assert_same_bits(out.o[:, 0], v[:, 0].astype(np.float64))


def test_one_call_from_bf16_to_mxfp8_splits_the_error():
    out = fmha_ref.forward(*arrays(rows=200, hdim=128), kernel="ck_tile:gfx950", quantise="mxfp8")
    assert 0.01 < out.error.kernel < out.error.inputs < out.error.total < 0.1
    assert out.p_cast.nan == 0


def test_an_mx_v_must_be_column_major_for_ck():
    (q, q_scale), (k, k_scale), (v, v_scale) = (
        fmha_ref.mx.quantise(x, "e4m3", axis) for x, axis in zip(arrays(), (-1, -1, 1), strict=True)
    )
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale, "kernel": "ck_tile:gfx950"}
    with pytest.raises(fmha_ref.NoKernel, match="column-major"):
        fmha_ref.forward(q, k, np.ascontiguousarray(v), **scales)
    keys_last = np.ascontiguousarray(v.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    in_one_call = fmha_ref.forward(*arrays(), kernel="ck_tile:gfx950", quantise="mxfp8")
    assert_same_bits(fmha_ref.forward(q, k, keys_last, **scales).o, in_one_call.o)


def test_a_saved_result_pins_its_spec_and_is_not_overwritten(tmp_path):
    out, path = fmha_ref.forward(*arrays(), kernel=CK, window=(5, 2)), tmp_path / "out.safetensors"
    out.save(path)
    assert "version=2026,bf16_cast=truncate" in load_case(path).kernel
    assert fmha_ref.check(path).verdict == "identical"
    with pytest.raises(fmha_ref.BadInput, match="exists"):
        out.save(path)


Q, K, V = arrays()
STARTS = {"cu_seqlens_q": [0, 30, 20, 40], "cu_seqlens_k": [0, 10, 20, 40]}


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ((Q, K[:, :30], V), {}, r"v has shape \[1, 40, 2, 64\]"),
        ((arrays(3)[0], K, V), {}, "3 query heads are not a multiple of 2"),
        ((Q[0], K[0], V[0]), STARTS, "cu_seqlens_q decreases from 30 to 20"),
        ((Q[0], K[0], V[0]), {}, r"must be \[batch, seqlen, heads, dim\]"),
        (arrays(dtype=np.float32), {}, "float32: such inputs are not modelled"),
        ((Q, K.astype(np.float16), V), {}, "k is float16"),
        ((Q, K, V), {"kernel": f"{CK},bf16cast=truncate"}, "Did you mean bf16_cast"),
        ((Q, K, V), {"kernel": f"{CK},atomics=cas"}, "atomics=cas is not valid"),
        ((Q, K, V), {"kernel": "triton:gfx942"}, "no kernel family 'triton'"),
        ((Q, K, V), {"kernel": None}, "no kernel is named"),
        ((Q, K, V), {"kernel": "flash_attn_2:sm90", "dropout_p": 0.1}, "not modelled with dropout"),
        ((Q, K, V), {"backend": "cuda"}, "no backend 'cuda'"),
        ((Q, K, V), {"scale": 0.1}, "Did you mean softmax_scale"),
        ((Q, K, V), {"quantize": "mxfp8"}, "Did you mean quantise"),
        ((Q, K, V), {"casual": True}, "Did you mean causal"),
        ((Q, K, V), {"block_table": Q}, "block_table needs seqlens_k"),
        ((Q, K, V), {"rotary_cos": Q}, "rotary"),
        ((Q, K, V), {"softmax_scale": "big"}, "softmax_scale is 'big'"),
        ((Q, K, V), {"softmax_scale": np.nan}, "finite"),
        ((Q, K, V), {"heads": [2]}, "chosen heads are 2"),
        ((Q, K, V), {"q_descale": np.float32(2)}, "q_descale is the scale of a whole fp8 tensor"),
        ((Q, K, V), {"window": (4.5, 0)}, r"window is \(4.5, 0\)"),
        ((Q, K, V), {"bystanders": {"k": V}}, "cannot be called k"),
        ((Q, K, V), {"bystanders": 3}, "bystanders is 3"),
        ((Q, K, V), {"threads": 0}, "number of threads"),
    ],
)
def test_bad_input_names_its_cause(tensors, options, message):
    with pytest.raises(fmha_ref.FmhaError, match=message):
        fmha_ref.forward(*tensors, **{"kernel": CK} | options)


def test_a_mask_with_an_unbounded_window_hides_nothing():
    unbounded = fmha_ref.forward(*arrays(), kernel=CK, mask="top_left", window=(-1, -1))
    assert_same_bits(unbounded.o, fmha_ref.forward(*arrays(), kernel=CK).o)
    causal = fmha_ref.forward(*arrays(), kernel=CK, causal=True, window=(-1, -1))
    assert_same_bits(causal.o, fmha_ref.forward(*arrays(), kernel=CK, mask="bottom_right").o)


def test_quantised_tensors_are_placed_as_asked():
    placed = {"memory": {"k": {"size": 2**16}, "mine": {"after": "o"}}, "bystanders": {"mine": np.ones(9, np.float32)}}
    out = fmha_ref.forward(*arrays(), kernel="ck_tile:gfx950", quantise="mxfp8", **placed)
    assert (out.memory.sizes["k"], out.memory.sizes["mine"]) == (2**16, 36)


def test_sanitize_takes_masks_as_forward_does():
    def report(**mask):
        return fmha_ref.sanitize(f"{CK},version=2025,atomics=raw", seqlen_q=50, seqlen_k=600, **mask)

    assert report(causal=True) == report(mask="bottom_right")
    assert report(window=(9, 0)) == report(mask="bottom_right", window=(9, 0)) != report()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fmha_ref.sanitize(CK, pass_="fwd"), "pass_ is 'fwd'"),
        (lambda: fmha_ref.sanitize(CK, heads=2.5), "heads is 2.5"),
        (lambda: fmha_ref.sanitize(CK, window=3), "window is 3"),
        (lambda: fmha_ref.check(Q), "give a Result or a path"),
    ],
)
def test_a_check_names_the_cause_of_bad_input(call, message):
    with pytest.raises(fmha_ref.BadInput, match=message):
        call()
