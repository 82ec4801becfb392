"""The steps between the products equal the CPU's, and a GPU on which they do not is refused."""

import numpy as np
import pytest

from fmha_ref.arith import special
from fmha_ref.arith.casts import Cast, NanRule, Overflow, Rounding, widen
from fmha_ref.arith.device.errors import NeedsCpu
from fmha_ref.arith.formats import BF16, E2M1, E4M3, E4M3_FNUZ, FP16
from fmha_ref.atomics import adds
from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.space import Allocation
from fmha_ref.mx.p_cast import BlockCast, UnscaledCast
from fmha_ref.problem.errors import Unavailable
from fmha_ref.tiles.elementwise import Rescale
from fmha_ref.tiles.ops import Ops, RunningMax
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS, KEEP_SUBNORMALS
from fmha_ref.verify.legal.addends import Addends
from fmha_ref.verify.legal.statistics import AddendSample
from tests.arith.matrix_inputs import spread
from tests.support import assert_same_bits

pytest.importorskip("torch")
pytest.importorskip("triton", reason="needs the device extra")
import torch

from fmha_ref.arith.device import casts, launch
from fmha_ref.arith.device.launch import download, upload
from fmha_ref.tiles import device_ops, lane_steps
from fmha_ref.tiles.device_ops import DeviceOps
from fmha_ref.verify.legal.on_device import DeviceAddends

CASTS = [
    Cast(BF16, Rounding.TRUNCATE),
    Cast(BF16, nan=NanRule.STICKY),
    Cast(BF16, Rounding.NEAREST_AWAY),
    Cast(FP16),
    Cast(FP16, Rounding.TRUNCATE),
    Cast(E4M3, overflow=Overflow.SATURATE_FINITE),
    Cast(E4M3_FNUZ),
    Cast(E2M1),
]


def both(functions=special.AMD, ftz=FLUSH_SUBNORMALS):
    return DeviceOps(functions, ftz), Ops(functions, ftz)


def values(low, high, shape=(3, 37, 50), seed=0, fraction_bits=23):
    return spread(low, high, fraction_bits, 0.9)(np.random.default_rng(seed), shape, None).astype(np.float32)


def every_upper_half():
    """Each sign, exponent and upper fraction, over a tie and its neighbours."""
    low = np.array([0, 0x7FFF, 0x8000, 0x9001], np.uint32)[:, None]
    return (np.arange(2**16, dtype=np.uint32) << 16 | low).view(np.float32)[None]


@pytest.mark.parametrize("functions", [special.AMD, special.SM90], ids=lambda each: each.name)
def test_exp2(gpu, functions):
    device, host = both(functions)
    x = np.concatenate([every_upper_half()[:, :1], values(-26, 7, (1, 1, 2**16))])
    assert_same_bits(download(device.exp2(upload(x))), host.exp2(x))


@pytest.mark.gpu
@pytest.mark.wide
@pytest.mark.parametrize("gpu", ["real"], indirect=True)
@pytest.mark.parametrize("functions", [special.AMD, special.SM90], ids=lambda each: each.name)
def test_exp2_of_every_float(gpu, functions):
    device, host = both(functions)
    low = np.arange(2**24, dtype=np.uint32)
    for high in range(2**8):
        x = (low | np.uint32(high << 24)).view(np.float32)[None, None]
        got = download(device.exp2(upload(x)))
        assert np.array_equal(got.view(np.uint32), host.exp2(x).view(np.uint32)), high


@pytest.mark.parametrize("cast", CASTS, ids=lambda each: f"{each.format.name}-{each.rounding}")
def test_casts(gpu, cast):
    x = every_upper_half()
    codes = cast.encode(x)
    on_device = upload(x)
    assert_same_bits(download(casts.encode(cast, on_device)).view(codes.dtype), codes)
    assert_same_bits(download(casts.round_to(cast, on_device, on_device)), cast.round(x))
    # Not by `upload`: the emulator would take one of these NaNs for an element that was never written.
    copied = torch.from_numpy(codes.view("i2" if codes.itemsize == 2 else "u1")).to("cuda")
    assert_same_bits(download(casts.widen(cast.format, copied)), widen(codes))


@pytest.mark.parametrize("rule", [BlockCast(E4M3), BlockCast(E2M1, 1), UnscaledCast(Cast(E4M3_FNUZ), np.float32(200))])
def test_narrow_casts_of_p(gpu, rule):
    device, host = both()
    p = abs(np.concatenate([values(-12, 0, (1, 64, 50)), values(-140, -116, (1, 64, 50))]))
    real_rows = np.array([41, 50])
    got = device.cast_narrow(rule, upload(p), real_rows)
    for own, expected in zip(got, host.cast_narrow(rule, p, real_rows), strict=True):
        if expected is not None:
            assert_same_bits(download(own), expected)


@pytest.mark.parametrize("ftz", [FLUSH_SUBNORMALS, KEEP_SUBNORMALS])
@pytest.mark.parametrize("form", Rescale)
def test_online_softmax(gpu, form, ftz):
    def step(ops):
        s = values(-140, 5)
        s[1, :, :9] = -np.inf
        m = values(-130, 6, (3, 50), 1)
        m[1, :5] = -np.inf
        arrays = [ops.array(x) for x in (m, np.ones_like(m), np.zeros(m.shape, bool))]
        state = RunningMax(*arrays, (int(form), np.float32(2 if form % 2 else np.nan), True))
        scales = np.float32([0.3, 0.11, 2.0**-10])
        s = ops.online_exponents(ops.array(s), scales, np.arange(37) % 3 == 0, state)
        return [ops.numpy(x) for x in (s, *arrays)]

    for got, expected in zip(*map(step, both(ftz=ftz)), strict=True):
        assert_same_bits(got.view(expected.dtype), expected)


@pytest.mark.parametrize("functions", [special.AMD, pytest.param(special.SM90, marks=pytest.mark.wide)])
def test_soft_cap(gpu, functions):
    device, host = both(functions)
    s = values(-20, 12)
    scales = np.float32([0.3, 1, 0.01])
    got = device.numpy(device.soft_cap(upload(s), scales, np.float32(7)))
    assert_same_bits(got, host.soft_cap(s, scales, np.float32(7)))


@pytest.mark.parametrize(
    "add", [adds.FLUSHING_INPUTS, adds.FLUSHING, adds.PACKED_BF16, adds.PACKED_FP16], ids=lambda add: add.name
)
def test_atomic_adds_reach_only_their_part_of_memory(gpu, add):
    dtype = add.format.dtype
    low = add.format.min_exponent

    def added(ops):
        allocation = Allocation("sums", 0, 4096 * dtype.itemsize, 0)
        places = np.array([[start * dtype.itemsize, 30, 41] for start in (3, 2000)])
        rectangles = Rectangles(allocation, dtype, (37, 50), 60 * dtype.itemsize, places)
        with ops.running():
            for seed in range(3):
                tile = ops.array(values(low - 4, low + 12, (2, 37, 50), seed))
                ops.write(rectangles, ops.narrow(Cast(add.format), tile), add)
        return allocation.data

    device, host = both()
    assert_same_bits(added(device), added(host))
    assert not device.ran.on_cpu


@pytest.mark.parametrize("add", [adds.FLUSHING_INPUTS, adds.PACKED_BF16], ids=lambda add: add.name)
def test_the_addends_of_atomics_are_kept_as_on_the_cpu(gpu, add):
    def record():
        return Addends((40, 30), add), AddendSample(np.arange(40), 30, 9, add.format)

    device, _ = both()
    expected = [record(), record()]
    kept = DeviceAddends(2, casts.TORCH_TYPES[add.format], *record())
    for seed in range(9):
        tile = values(-8, 4, (2, 37, 50), seed)
        kept.record(3 * seed, device.narrow(Cast(add.format), upload(tile)))
        for (addends, sample), own in zip(expected, Cast(add.format).encode(tile), strict=True):
            sample.record(3 * seed, own, addends.counts)
            addends.record(3 * seed, own)
    everywhere = tuple(np.indices((40, 30)).reshape(2, -1))
    for head, (addends, sample) in enumerate(expected):
        own, own_sample = record()
        kept.copy_head(head, own, own_sample)
        read = widen(addends.total).reshape(-1) * np.float32(1.01)
        assert_same_bits(own.total, addends.total)
        assert_same_bits(own.radius(everywhere), addends.radius(everywhere))
        assert_same_bits(own.nearest(everywhere, read), addends.nearest(everywhere, read))
        assert_same_bits(own_sample.addends, sample.addends)


def test_no_nan_leaves_the_gpu(gpu):
    device, _ = both()
    product = device.scale(upload(np.full((1, 2, 3), np.inf, np.float32)), np.float32(0))
    with pytest.raises(NeedsCpu, match="NaN"):
        device.encode(Cast(E2M1), product)


def test_a_compiler_that_fuses_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(lane_steps, "unfused_exponent", lane_steps.fused_exponent)
    monkeypatch.setattr(launch, "_KERNELS", {})
    monkeypatch.setattr(device_ops, "_CHECKED", set())
    for _ in range(2):  # a check that has failed does not count as done
        with (
            pytest.raises(Unavailable, match="does not give the CPU's bits for the online softmax"),
            both()[0].running(),
        ):
            pass
