import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

from fmha_ref.arith.casts import Cast, NanRule, Overflow, Rounding, encode_scalar, widen
from fmha_ref.arith.formats import BF16, E2M1, E2M3, E3M2, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, FORMATS, FP16, FP32
from fmha_ref.arith.from_float64 import round_once
from tests.support import assert_same_bits, words

GFLOAT = {
    BF16: gfloat.formats.format_info_bfloat16,
    FP16: gfloat.formats.format_info_binary16,
    E4M3: gfloat.formats.format_info_ocp_e4m3,
    E5M2: gfloat.formats.format_info_ocp_e5m2,
    E3M2: gfloat.formats.format_info_ocp_e3m2,
    E2M3: gfloat.formats.format_info_ocp_e2m3,
    E2M1: gfloat.formats.format_info_ocp_e2m1,
}
MODES = {
    Rounding.NEAREST_EVEN: gfloat.RoundMode.TiesToEven,
    Rounding.NEAREST_AWAY: gfloat.RoundMode.TiesToAway,
    Rounding.TRUNCATE: gfloat.RoundMode.TowardZero,
}
NARROW = [*GFLOAT, E4M3_FNUZ, E5M2_FNUZ]
NANS = np.uint32([0x7F800001, 0xFF800001, 0x7FA20000, 0xFFFFFFFF]).view(np.float32)

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in cast")


def name_of(value):
    return getattr(value, "name", None)


def every_code(form):
    return np.arange(2**form.bits).astype(f"u{form.dtype.itemsize}").view(form.dtype)


def boundaries(form):
    """Each value, each tie (that of overflow too), the float32 on either side of all these, and the far ends."""
    values = np.unique(np.abs(every_code(form).astype(np.float64)))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[:-1] + values[1:]) / 2, [2.0**-126, 1e30, np.inf]]).astype(np.float32)
    near = np.concatenate([words(points) - 1, words(points), words(points) + 1]).view(np.float32)
    near = near[~np.isnan(near)]
    return np.concatenate([near, -near])


@pytest.mark.parametrize("form", NARROW, ids=name_of)
def test_nearest_even_equals_ml_dtypes(form):
    x = boundaries(form)
    assert_same_bits(Cast(form).encode(x), x.astype(form.dtype))
    np.testing.assert_array_equal(Cast(form).round(x), x.astype(form.dtype).astype(np.float32))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize(
    ("form", "rounding"),
    [(form, rounding) for form in GFLOAT for rounding in MODES if form is BF16 or rounding != "nearest_away"],
    ids=name_of,
)
def test_every_rounding_equals_gfloat(form, rounding, saturate):
    x = boundaries(form)
    cast = Cast(form, rounding, overflow=Overflow.SATURATE if saturate else Overflow.HARDWARE)
    with np.errstate(all="ignore"):
        expected = gfloat.round_ndarray(GFLOAT[form], x.astype(np.float64), MODES[rounding], saturate or form.bits < 8)
    got, number = cast.round(x), ~np.isnan(expected)
    np.testing.assert_array_equal(got, expected)
    assert np.array_equal(np.signbit(got[number]), np.signbit(expected[number]))
    assert np.array_equal(words(cast.encode(x))[number], gfloat.encode_ndarray(GFLOAT[form], expected[number]))


@pytest.mark.parametrize("form", [form for form in FORMATS.values() if form is not FP32], ids=name_of)
def test_widen_on_every_code(form):
    codes = every_code(form)
    got, number = widen(codes), ~np.isnan(codes.astype(np.float32))
    assert np.array_equal(np.isnan(got), ~number)
    assert_same_bits(got[number], codes[number].astype(np.float32))
    if form in GFLOAT:
        np.testing.assert_array_equal(got, gfloat.decode_ndarray(GFLOAT[form], words(codes).astype(np.int64)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_widen_takes_any_strides_and_gives_a_new_array(dtype):
    x = np.random.default_rng(0).normal(size=(6, 4, 40)).astype(dtype)
    for view in (x, x[:, 1], x.T, x[::-1, :, ::3], np.broadcast_to(x[0, 0], (3, 40)), x[:0]):
        got = widen(view)
        assert got.flags.c_contiguous and not np.shares_memory(got, x)
        assert_same_bits(got, view.astype(np.float32))


@pytest.mark.parametrize(
    ("cast", "codes"),
    [
        (Cast(BF16), [0x7FC0, 0xFFC0, 0x7FE2, 0xFFFF]),  # the compiler's
        (Cast(BF16, nan=NanRule.STICKY), [0x7F81, 0xFF81, 0x7FA2, 0xFFFF]),  # CK's mode 0
        (Cast(BF16, Rounding.TRUNCATE, NanRule.STICKY), [0x7F81, 0xFF81, 0x7FA2, 0xFFFF]),  # 1
        (Cast(BF16, Rounding.TRUNCATE), [0x7F80, 0xFF80, 0x7FA2, 0xFFFF]),  # 2: two become infinite
        (Cast(BF16, nan=NanRule.CANONICAL), [0x7FFF] * 4),  # 3
        (Cast(BF16, Rounding.NEAREST_AWAY), [0x7FFF] * 4),  # 4
        (Cast(FP16), [0x7E00, 0xFE00, 0x7F10, 0xFFFF]),
        (Cast(FP16, Rounding.TRUNCATE), [0x7E00, 0xFE00, 0x7F10, 0xFFFF]),
        (Cast(FP16, nan=NanRule.CANONICAL), [0x7FFF] * 4),
        (Cast(E4M3), [0x7F, 0xFF, 0x7F, 0xFF]),
        (Cast(E4M3, nan=NanRule.NEGATIVE, overflow=Overflow.SATURATE), [0xFF] * 4),
        (Cast(E5M2, nan=NanRule.NEGATIVE), [0xFE] * 4),
        (Cast(E4M3_FNUZ), [0x80] * 4),
        (Cast(E2M1), [0x7, 0xF, 0x7, 0xF]),
        (Cast(FP32), words(NANS).tolist()),
        (Cast(FP32, nan=NanRule.CANONICAL), [0x7FFFFFFF] * 4),
    ],
)
def test_nan_rules(cast, codes):
    assert words(cast.encode(NANS)).tolist() == codes
    assert encode_scalar(NANS[3], cast.rule) == codes[3]  # a signalling NaN would be quieted on its way from Python
    if cast.format.bits >= 16:
        assert_same_bits(cast.round(NANS), widen(cast.encode(NANS)))


@pytest.mark.parametrize(
    ("form", "overflow", "codes"),
    [
        (E4M3, "hardware", [0x7E, 0x7F, 0xFF, 0x7F]),
        (E4M3, "saturate", [0x7E, 0x7E, 0xFE, 0x7E]),
        (E4M3, "saturate_finite", [0x7E, 0x7E, 0xFE, 0x7F]),
        (E4M3_FNUZ, "hardware", [0x80] * 4),
        (E4M3_FNUZ, "saturate", [0x7F, 0x7F, 0xFF, 0x7F]),
        (FP16, "saturate_finite", [0x5F40, 0x5F44, 0xFBFF, 0x7C00]),
    ],
    ids=name_of,
)
def test_overflow(form, overflow, codes):
    assert words(Cast(form, overflow=overflow).encode(np.float32([464, 465, -1e9, np.inf]))).tolist() == codes


@pytest.mark.parametrize("form", [FP32, *NARROW], ids=name_of)
def test_scalar_forms_equal_the_array_forms(form):
    cast, x = Cast(form), boundaries(E4M3)[::13] * np.float32(1.001)
    assert [encode_scalar(each, cast.rule) for each in x] == words(cast.encode(x)).tolist()


def test_float32_is_the_identity():
    x = np.random.default_rng(0).integers(0, 2**32, 10_000, dtype=np.uint32).view(np.float32)
    assert_same_bits(Cast(FP32).round(x), x)


def test_a_cast_is_a_value():
    assert len({Cast(BF16, "truncate"), Cast(BF16, Rounding.TRUNCATE), Cast(BF16)}) == 2
    for arguments in ((FP16, Rounding.NEAREST_AWAY), (E8M0,), (BF16, "up")):
        with pytest.raises(ValueError):
            Cast(*arguments)


@pytest.mark.parametrize("form", [BF16, FP16], ids=lambda form: form.name)
def test_float64_rounds_once(form):
    """Just off a tie, which float32 would take for the tie itself."""
    values = widen(np.arange(0x7C00, dtype=np.uint16).view(form.dtype)).astype(np.float64)
    ties = (values[:-1] + values[1:]) / 2
    x = np.concatenate([ties * factor for factor in (1, 1 - 2**-40, 1 + 2**-40)] + [[0, 1e-300, 1e300, np.inf]])
    x = np.concatenate([x, -x])
    expected = gfloat.round_ndarray(GFLOAT[form], x).astype(np.float32).astype(form.dtype)
    assert_same_bits(round_once(x, form.dtype), expected)
    assert np.isnan(round_once(np.array([np.nan]), form.dtype))
