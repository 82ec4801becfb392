"""Triton kernels on every target that the emulator knows, against torch."""

import pytest

import fmha_ref
from tests.gpu.emulator_support import ARCHS, needs_decoder

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", reason="needs the triton extra")
import triton.language as tl  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from tests.emulation.attention import Attention, inputs  # noqa: E402

pytestmark = pytest.mark.kernels
IS_TRITON_3_7 = triton.__version__.startswith("3.7.")


@pytest.fixture(params=ARCHS)
def run(request):
    needs_decoder(request.param)
    with fmha_ref.emulate(request.param) as emulation:
        torch.manual_seed(0)
        yield emulation
    assert emulation.launches
    assert not emulation.memory.faults, str(emulation)


def test_attention_with_autograd(run):
    q, k, v, do = inputs(2, 100, 32)
    o = Attention.apply(q, k, v, 32)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    torch.testing.assert_close(o.double(), expected, atol=2e-3, rtol=2e-3)
    gradients = torch.autograd.grad(o, (q, k, v), do), torch.autograd.grad(expected, (q, k, v), do.double())
    torch.testing.assert_close(*gradients, atol=4e-3, rtol=4e-3)
    assert [each.kernel for each in run.launches] == ["forward", "backward"]


@triton.jit
def elementwise(xs, ns, out, N: tl.constexpr):
    at = tl.arange(0, N)
    x, n = tl.load(xs + at), tl.load(ns + at)
    half = x.to(tl.float16)
    results = (
        tl.sqrt(tl.abs(x)),
        tl.rsqrt(tl.abs(x)),
        tl.sin(x) + tl.cos(x),
        tl.erf(x),
        libdevice.tanh(x),
        tl.sin(x.to(tl.float64) * 1e10),
        tl.maximum(x.to(tl.float64), 0.25),
        tl.fma(half, half, half),
        n.to(tl.int16).to(tl.float16),
        n.to(tl.int64) * 123456789012,
        n // 7 + n % 5,
        x.to(tl.float8e5).to(tl.float32),
        tl.cumsum(n, 0),
        tl.sort(x),
        tl.histogram(n & (N - 1), N),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + at, results[row].to(tl.float32))


def test_functions_casts_and_scans(run):
    x = torch.randn(256, device="cuda") * 3
    n = torch.randint(0, 2000, (256,), device="cuda", dtype=torch.int32)
    half = x.half().double()
    expected = [
        x.abs().sqrt(),
        x.abs().rsqrt(),
        x.sin() + x.cos(),
        x.erf(),
        x.tanh(),
        (x.double() * 1e10).sin(),
        x.clamp(min=0.25),
        (half * half + half).half(),
        n,
        n.long() * 123456789012,
        n // 7 + n % 5,
        x.to(torch.float8_e5m2),
        n.cumsum(0),
        x.sort().values,
        torch.bincount(n & 255, minlength=256),
    ]
    out = torch.empty(len(expected), 256, device="cuda")
    elementwise[(1,)](x, n, out, 256, enable_fp_fusion=False)  # Fusing spoils the reduction of a large angle.
    torch.testing.assert_close(out, torch.stack([each.float() for each in expected]), atol=3e-7, rtol=3e-7)
    assert "v_sqrt_f32" in run.assumed


@triton.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    left, right = tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + k[:, None] * N + n[None, :])
    out = tl.dot(left, right, input_precision=PRECISION, out_dtype=c.dtype.element_ty)
    tl.store(c + m[:, None] * N + n[None, :], out)


@pytest.mark.parametrize(
    ("source", "result", "m", "n"),
    [
        ("bfloat16", "float32", 32, 32),
        ("float16", "float16", 16, 16),
        ("float16", "float32", 4, 64),
        ("float32", "float32", 32, 32),
        ("float32", "float32", 16, 16),
        ("float64", "float64", 16, 16),
        ("int8", "int32", 32, 32),
    ],
)
def test_products_of_small_integers(run, source, result, m, n):
    a, b = (torch.randint(-4, 5, shape, device="cuda") for shape in ((m, 64), (64, n)))
    c = torch.empty(m, n, device="cuda", dtype=getattr(torch, result))
    precision = "tf32" if (run.arch, m) == ("gfx942", 32) else "ieee"
    product[(1,)](a.to(getattr(torch, source)), b.to(getattr(torch, source)), c, m, n, 64, precision)
    torch.testing.assert_close(c.double(), (a @ b).double(), atol=1e-4 * (run.arch == "gfx1100"), rtol=0)


@triton.jit
def to_fp8(x, out):
    at = tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def test_a_cast_to_fp8_saturates(run):
    dtype = torch.float8_e4m3fnuz if run.arch in ("gfx90a", "gfx942") else torch.float8_e4m3fn
    x = torch.randn(256, device="cuda") * 300
    if run.arch == "gfx90a" and IS_TRITON_3_7:  # It rounds to fp16 first.
        x = x.half().float()
    narrow, wide = torch.empty(256, device="cuda", dtype=dtype), torch.empty_like(x)
    to_fp8[(1,)](x, narrow)
    to_fp8[(1,)](narrow, wide)
    largest = torch.finfo(dtype).max
    assert torch.equal(wide, x.clamp(-largest, largest).to(dtype).float())


@triton.jit
def chain(flags, sums, count, total):
    """Each program waits for the next one."""
    own = tl.program_id(0)
    at = tl.arange(0, 64)
    if own < count - 1:
        while tl.atomic_cas(flags + own + 1, 1, 1) != 1:
            pass
    tl.store(sums + own * 64 + at, tl.load(sums + (own + 1) * 64 + at, own < count - 1, 0) + at)
    tl.debug_barrier()
    tl.atomic_xchg(flags + own, 1)
    tl.atomic_add(total, own.to(tl.int64) << 40)


def test_programs_that_wait_for_later_ones(run):
    sums = torch.empty(6, 64, device="cuda", dtype=torch.int32)
    total = torch.zeros(1, device="cuda", dtype=torch.int64)
    chain[(6,)](torch.zeros(6, device="cuda", dtype=torch.int32), sums, 6, total)
    assert (sums[0].tolist(), total.item()) == (list(range(0, 384, 6)), 15 << 40)


@triton.jit
def doubled_in_place(x):
    at = tl.arange(0, 16)
    tl.store(x + at, 2 * tl.load(x + at))


def test_waves_that_load_what_one_of_them_overwrites_do_not_race(run):
    x = torch.arange(16, device="cuda")
    doubled_in_place[(1,)](x, num_warps=8)
    assert x.tolist() == list(range(0, 32, 2))


@triton.jit
def printing(x):
    tl.device_print("x", tl.load(x + tl.program_id(0)))


def test_device_print(run, capsys):
    printing[(2,)](torch.tensor([1.5, -2.0], device="cuda"), num_warps=1)
    assert set(capsys.readouterr().out.splitlines()) == {
        "pid (0, 0, 0) idx () x: 1.500000",
        "pid (1, 0, 0) idx () x: -2.000000",
    }


@triton.jit
def through_a_table(table, out):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(row + tl.arange(0, 8))))


def test_pointers_stored_in_a_tensor(run):
    rows = [torch.full((8,), float(n), device="cuda") for n in range(3)]
    out = torch.empty(3, device="cuda")
    through_a_table[(3,)](torch.tensor([row.data_ptr() for row in rows], device="cuda"), out)
    assert out.tolist() == [0, 8, 16]


@triton.jit
def by_descriptor(x, out):
    source = tl.make_tensor_descriptor(x, [3, 6, 16], [96, 16, 1], [2, 8, 16])
    target = tl.make_tensor_descriptor(out, [2, 8, 16], [128, 16, 1], [2, 8, 16])
    target.store([0, 0, 0], source.load([1, 0, 0]))


@triton.jit
def by_host_descriptor(source, out):
    tl.store(out, tl.sum(source.load([4, 0])))


# Triton 3.7's compiler crashes on these for gfx1250.
@pytest.mark.parametrize("run", [a for a in ARCHS if a != "gfx1250" or not IS_TRITON_3_7], indirect=True)
def test_tensor_descriptors(run):
    x, out = torch.randn(3, 6, 16, device="cuda"), torch.empty(2, 8, 16, device="cuda")
    by_descriptor[(1,)](x, out)
    assert torch.equal(out, torch.nn.functional.pad(x[1:], (0, 0, 0, 2)))
    descriptor = TensorDescriptor.from_tensor(torch.ones(6, 16, device="cuda"), [8, 16])
    if run.arch == "gfx1250":
        with pytest.raises(fmha_ref.NotModelled, match="source is a tensor descriptor from the host"):
            by_host_descriptor[(1,)](descriptor, out)
    else:
        by_host_descriptor[(1,)](descriptor, out)
        assert out[0, 0, 0] == 32


@gluon.jit
def reversed_rows(x, out, LANES: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [LANES], [4], [0])
    other: gl.constexpr = gl.BlockedLayout([2], [LANES], [4], [0])
    values = gl.convert_layout(gl.load(x + gl.arange(0, 512, layout)), other)
    gl.store(out + 511 - gl.arange(0, 512, other), values)


def test_gluon(run):
    x = torch.randn(512, device="cuda")
    out = torch.empty_like(x)
    reversed_rows[(1,)](x, out, triton.runtime.driver.active.get_current_target().warp_size)
    assert torch.equal(out, x.flip(0))
