"""gfx950's scaled conversions on the emulator, against ml_dtypes and against captures from an MI350X."""

import csv

import numpy as np
import pytest

from fmha_ref.arith.formats import E2M1, E2M3, E4M3, E5M2
from fmha_ref.gpu.emulator.errors import UnknownInstruction
from tests.gpu.emulator_support import compile_hip, on_registers, run
from tests.support import external

pytestmark = pytest.mark.kernels
FORMATS = {"fp8": E4M3, "bf8": E5M2, "fp4": E2M1}
OLD = 0xA5C35A3C
# The compiler turns the builtin's last argument into op_sel, so it checks our reading of that.
SOURCE = """
using halves = short __attribute__((ext_vector_type(2)));
extern "C" __global__ void convert(const float* in, uint32_t* out) {{
    const int t = blockIdx.x * blockDim.x + threadIdx.x;
    const auto old = __builtin_bit_cast({word}, out[t]);
    const float a = in[3 * t], b = in[3 * t + 1], scale = in[3 * t + 2];
    const auto packed = __builtin_amdgcn_cvt_scalef32_pk_{name}_f32(old, a, b, scale, {place});
    out[t] = __builtin_bit_cast(uint32_t, packed);
}}
"""


def boundaries(form):
    """Every finite value, every tie and the floats on each side of it, up to the tie that overflows. Both signs."""
    values = np.arange(2 ** (form.bits - 1), dtype=np.uint8).view(form.dtype).astype(np.float32)
    values = values[np.isfinite(values)]
    above = np.append(values[1:], 2 * values[-1] - values[-2])
    ties = (values + above) / 2
    sizes = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize(("name", "place"), [("fp8", 0), ("fp8", 1), ("bf8", 1), ("fp4", 1), ("fp4", 2), ("fp4", 3)])
def test_every_tie_is_rounded_after_the_division_and_put_in_its_place(name, place):
    form = FORMATS[name]
    rng = np.random.default_rng(0)
    quotients = np.resize(boundaries(form), 1024)
    quotients = np.stack([quotients, rng.permutation(quotients)], axis=1)
    exponents = rng.integers(-100, 100, (len(quotients), 1))
    ignored = rng.choice(np.float32([1, -1, 1.999]), exponents.shape)  # the sign and the fraction of the scale
    inputs = np.hstack([np.ldexp(quotients, exponents), np.ldexp(ignored, exponents)])
    out = np.full(len(inputs), OLD, np.uint32)
    source = SOURCE.format(name=name, place=place, word="uint32_t" if name == "fp4" else "halves")

    run(compile_hip("gfx950", source), inputs, out, grid=len(out) // 64)

    low, high = quotients.astype(form.dtype).view(np.uint8).astype(np.uint32).T
    shift = 2 * form.bits * place
    kept = OLD & ~(4**form.bits - 1 << shift)
    np.testing.assert_array_equal(out, kept | (high << form.bits | low) << shift)


def test_fp6_interleaves_two_runs_of_registers():
    rng = np.random.default_rng(0)
    quotients = rng.permutation(np.resize(boundaries(E2M3), 32 * 64)).reshape(32, 64)
    scale = np.ldexp(np.float32(1), rng.integers(-100, 100, 64))
    x = quotients * scale
    inputs = np.vstack([x[0::2], x[1::2], scale]).view(np.uint32)

    words = on_registers("gfx950", "v_cvt_scalef32_2xpk16_fp6_f32 v[64:69], v[8:23], v[24:39], v40", inputs, 6)

    bits = np.unpackbits(words.T.copy().view(np.uint8), axis=1, bitorder="little")
    codes = np.packbits(bits.reshape(64, 32, 6), axis=2, bitorder="little")[:, :, 0]
    np.testing.assert_array_equal(codes.T, quotients.astype(E2M3.dtype).view(np.uint8))


def test_fp6_is_refused_where_it_would_overwrite_its_source():
    with pytest.raises(UnknownInstruction, match="overlaps a source"):
        on_registers("gfx950", ".long 0xd2520014, 0x041a150a", [], 0)  # v[20:25] from v[10:25]


@pytest.mark.parametrize(
    ("name", "x", "scale", "code"),
    [
        ("fp8", 448 * 2.0**-127, 0.0, 0x7E),  # a scale of 0 stands for 2^-127
        ("fp8", 465 * 2.0**-127, 0.0, 0x7F),
        ("fp8", 2.0**127, 2.0**127, 0x38),
        ("fp8", 2.0**127, 2.0**-126, 0x7F),  # the quotient overflows float32 too
        ("fp8", np.nan, 1.0, 0xFF),
        ("fp8", 0.0, np.inf, 0xFF),
        ("bf8", np.nan, 1.0, 0xFE),
        ("bf8", -np.inf, 1.0, 0xFC),
        ("fp4", np.inf, 1.0, 0x7),
        ("fp4", -0.0, np.inf, 0xF),
    ],
)
def test_the_ends_of_the_range(name, x, scale, code):
    inputs = np.float32([x, scale]).view(np.uint32)
    body = f"v_mov_b32 v64, 0 | v_cvt_scalef32_pk_{name}_f32 v64, v8, v8, v9"
    assert on_registers("gfx950", body, inputs, 1)[0, 0] == code << FORMATS[name].bits | code


@pytest.mark.parametrize("name", ["fp8", "fp4"])
def test_captures_from_an_mi350x(name):
    with external(f"instructions/gfx950_cvt_scalef32_pk_{name}_f32.csv").open() as file:
        rows = [{key: int(text, 16) for key, text in row.items()} for row in csv.DictReader(file)]
    assert len(rows) >= 5
    for row in rows:
        denormal_mode = 0 if row.get("flush_input_denormals") else 3
        body = (
            f"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), {denormal_mode} | v_mov_b32 v64, v11 | "
            f"v_cvt_scalef32_pk_{name}_f32 v64, v8, v9, v10"
        )
        inputs = [row[key] for key in ("a", "b", "scale", "old_d")]
        assert on_registers("gfx950", body, inputs, 1)[0, 0] == row["d"]
