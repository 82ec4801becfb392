"""The drop-in for torch's scaled_dot_product_attention, against torch's own in float64."""

import inspect
import math

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402

import fmha_ref  # noqa: E402
from fmha_ref.compat.torch import modelling, scaled_dot_product_attention  # noqa: E402
from fmha_ref.families.spec import Spec  # noqa: E402

ROWS = 20
KEYS = 36


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.delenv("FMHA_REF_KERNEL", raising=False)
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def qkv(q=(2, 3), k=(2, 3), v=(2, 3), rows=ROWS, keys=KEYS, hdim=32):
    return [leaf(*q, rows, hdim), leaf(*k, keys, hdim), leaf(*v, keys, hdim)]


def widened(x):
    return x.double() if type(x) is torch.Tensor and x.is_floating_point() else x


def assert_like_torch(inputs, **keywords):
    """`inputs` are the positional arguments. The result and each gradient must be close to torch's."""
    out = scaled_dot_product_attention(*inputs, **keywords)
    expected = torch.nn.functional.scaled_dot_product_attention(*map(widened, inputs), **keywords)
    assert (out.shape, out.dtype) == (expected.shape, inputs[0].dtype)
    leaves = [x for x in inputs if type(x) is torch.Tensor and x.requires_grad]
    do = torch.randn_like(out)
    got = (out, *torch.autograd.grad(out, leaves, do))
    wanted = (expected, *torch.autograd.grad(expected, leaves, do.double()))
    for x, y in zip(got, wanted, strict=True):
        assert (x - y).abs().max() < 0.03 * y.abs().max()


def test_the_names_and_defaults_are_those_of_torchs_operator():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    parameters = inspect.signature(scaled_dot_product_attention).parameters.values()
    ours = [(each.name, None if each.default is each.empty else each.default) for each in parameters]
    assert ours == [(each.name, each.default_value) for each in schema.arguments]


@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 2, 3), (2, 2, 3), (2, 2, 3), False),
        ((2, 3), (1, 1), (1, 1), False),
        ((1,), (2, 3), (2, 1), False),
        ((2, 1, 3), (2, 3), (), False),
        ((2, 4), (2, 2), (2, 2), True),
        ((4,), (2,), (2,), True),
        ((2, 12), (1, 2), (2, 3), True),
    ],
)
def test_leading_axes_broadcast_as_in_torch(q, k, v, enable_gqa):
    assert_like_torch(qkv(q, k, v), enable_gqa=enable_gqa)


@pytest.mark.parametrize(("rows", "keys"), [(ROWS, KEYS), (KEYS, ROWS)])
def test_is_causal_is_top_left(rows, keys):
    assert_like_torch(qkv(rows=rows, keys=keys), is_causal=True, scale=0.3)


@pytest.mark.parametrize(
    ("causal_bias", "mask"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_a_causal_bias_is_the_kernels_mask_and_no_bias(causal_bias, mask):
    with modelling() as calls:
        assert_like_torch([*qkv(), causal_bias(ROWS, KEYS)])
    problem = calls[0]._run.case.problem
    assert (problem.mask, problem.bias) == (mask, None)


@pytest.mark.parametrize("shape", [(ROWS, KEYS), (3, 1, KEYS), (2, 1, 1, 1, KEYS), (2, 3, ROWS, KEYS)])
def test_a_float_mask_broadcasts_and_gets_a_gradient(shape):
    assert_like_torch([*qkv(*[(2, 2, 3)] * 3), leaf(*shape)])


def test_a_boolean_mask_may_hide_every_key_of_a_row():
    sees = torch.rand(2, 1, ROWS, KEYS) < 0.5
    sees[0, 0, 3] = False
    assert_like_torch([*qkv(), sees])
    inputs = qkv()
    in_float32 = torch.where(sees, 0, -math.inf)
    assert torch.equal(scaled_dot_product_attention(*inputs, sees), scaled_dot_product_attention(*inputs, in_float32))


def test_odd_and_unequal_head_dims_and_a_strided_last_axis():
    assert_like_torch([leaf(2, 3, 27, ROWS).mT, leaf(2, 3, KEYS, 27), leaf(2, 3, KEYS, 20)])


@pytest.mark.parametrize("kernel", ["ck_tile:gfx950", "flash_attn_2:sm90", "aiter:gfx942,host=pytorch"])
def test_the_bits_are_those_of_the_target(kernel):
    inputs = qkv((1, 2), (1, 2), (1, 2), rows=70, keys=70, hdim=64)
    with modelling(kernel):
        out = scaled_dot_product_attention(*inputs, is_causal=True)
    do = torch.randn_like(out)
    grads = torch.autograd.grad(out, inputs, do)

    q, k, v, do = (x.transpose(1, 2) for x in (*inputs, do))
    forward = fmha_ref.forward(q, k, v, kernel=kernel, causal=True)
    backward = fmha_ref.backward(do, q, k, v, forward.o, forward.lse, kernel=kernel, causal=True)
    for got, expected in zip((out, *grads), (forward.o, backward.dq, backward.dk, backward.dv), strict=True):
        assert torch.equal(got.transpose(1, 2), expected)


def test_on_sm90_it_is_cudnn():
    with modelling("sm90") as calls:
        assert_like_torch(qkv(), is_causal=True)
    assert [Spec.parse(call.kernel).options["preset"] for call in calls] == ["cudnn", "cudnn"]


def test_dropout_uses_the_targets_state():
    inputs = qkv()
    with modelling("ck_tile:gfx942", rng_state=(7, 12)):
        out = scaled_dot_product_attention(*inputs, dropout_p=0.5)
    state = {"dropout_p": 0.5, "dropout_seed": 7, "dropout_offset": 12}
    expected = fmha_ref.forward(*(x.transpose(1, 2) for x in inputs), kernel="ck_tile:gfx942", **state)
    assert torch.equal(out.transpose(1, 2), expected.o)


def test_autocast_narrows_the_inputs_and_the_mask():
    inputs = [torch.randn_like(x, dtype=torch.float32) for x in (*qkv(), leaf(ROWS, KEYS))]
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_dot_product_attention(*inputs)
    assert torch.equal(out, scaled_dot_product_attention(*(x.bfloat16() for x in inputs)))


@pytest.mark.parametrize("warn_only", [False, True])
def test_deterministic_algorithms_take_the_deterministic_backward(warn_only, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch, "is_deterministic_algorithms_warn_only_enabled", lambda: warn_only)
    with modelling() as calls:
        scaled_dot_product_attention(*qkv()).sum().backward()
    assert calls[1]._run.case.problem.deterministic == (not warn_only)


@pytest.mark.parametrize("inputs", [{"keys": 0}, {"rows": 0}, {"q": (0, 3), "k": (0, 3), "v": (0, 3)}])
def test_empty_inputs_give_zeros(inputs):
    inputs = qkv(**inputs)
    out = scaled_dot_product_attention(*inputs)
    assert torch.equal(out, torch.nn.functional.scaled_dot_product_attention(*inputs))
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize(
    ("inputs", "keywords", "message"),
    [
        (lambda: qkv(q=(2, 6)), {}, "enable_gqa=True"),
        (lambda: qkv(q=(2, 4)), {"enable_gqa": True}, "4 query heads are not a multiple of 3 key heads"),
        (lambda: [*qkv(), leaf(ROWS, KEYS)], {"is_causal": True}, "attn_mask cannot be given with is_causal"),
        (lambda: [*qkv(), leaf(4, ROWS, KEYS)], {}, "does not broadcast"),
        (lambda: [*qkv(), torch.randn(ROWS, KEYS)], {}, "would round this float32 attn_mask"),
        (lambda: [*qkv(), torch.ones(ROWS, KEYS, dtype=torch.int32)], {}, "attn_mask is torch.int32"),
        (lambda: [*qkv(), causal_lower_right(3, 5)], {}, r"causal_lower_right\(3, 5\)"),
        (lambda: [*qkv()[:2], leaf(2, 3, 9, 32)], {}, "key has 36 rows and value 9"),
        (lambda: [*qkv()[:2], qkv()[2].half()], {}, "one type"),
        (lambda: [x.double() for x in qkv()], {}, "float64"),
        (lambda: [torch.nested.nested_tensor([torch.ones(3, 8)], layout=torch.jagged)] * 3, {}, "nested"),
        (qkv, {"dropout_p": 1.5}, "dropout_p"),
    ],
)
def test_bad_input_is_refused_by_name(inputs, keywords, message):
    with pytest.raises(fmha_ref.FmhaError, match=message):
        scaled_dot_product_attention(*inputs(), **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"is_causal": True}, "top_left"), ({"attn_mask": torch.ones(ROWS, KEYS, dtype=torch.bool)}, "bias")],
)
def test_what_the_target_lacks_is_refused_by_name(keywords, message):
    with modelling("flash_attn_2:sm90"), pytest.raises(fmha_ref.FmhaError, match=message):
        scaled_dot_product_attention(*qkv(), **keywords)
