"""Arrays to and from blocks of 32 narrow elements that share one power-of-two scale (e8m0)."""

import math
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from fmha_ref.arith.casts import Cast, Overflow, widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import BF16, E2M1, E2M3, E4M3, E5M2, E8M0, FP16, Format
from fmha_ref.problem.arrays import to_numpy
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import MX_BLOCK, ceil_div

ScaleRule = Literal["round_up", "ocp", "even", "ceil"]

SCALE_BIAS = 127
SCALE_NAN = 255
ELEMENT_FORMATS = {form.name: form for form in (E4M3, E5M2, E2M3, E2M1)}

_SATURATING = {form: Cast(form, overflow=Overflow.SATURATE) for form in ELEMENT_FORMATS.values()}
_SCALE_VALUES = np.append(np.ldexp(1.0, np.arange(SCALE_NAN) - SCALE_BIAS), np.nan)


def element_format(element: str | Format) -> Format:
    """The format of an MX element, given by name or as itself."""
    name = element.name if isinstance(element, Format) else element
    if name not in ELEMENT_FORMATS:
        raise BadInput(f"the element type is {name!r}; use one of {', '.join(ELEMENT_FORMATS)}")
    return ELEMENT_FORMATS[name]


def scale_bytes(scales: np.ndarray) -> np.ndarray:
    """e8m0 scales as uint8, without a copy."""
    scales = to_numpy("scales", scales)
    if scales.dtype not in (E8M0.dtype, np.uint8):
        raise BadInput(f"scales are {scales.dtype}; they must be {E8M0.dtype}, or its bytes as uint8")
    return scales.view(np.uint8)


def scale_values(scales: np.ndarray) -> np.ndarray:
    """What e8m0 scales stand for, as float64: byte e is 2^(e - 127), and 255 is NaN."""
    return _SCALE_VALUES[scale_bytes(scales)]


def block_scales(amax: np.ndarray, element: str | Format = "e4m3", rule: ScaleRule = "round_up") -> np.ndarray:
    """The e8m0 scale of blocks whose largest magnitude is `amax`.

    `round_up` is CK's rule: the smallest scale at which nothing clips. `ocp` is the MX specification's: amax lands in
    the element's top binade, and clips if it is above the largest element. `even` and `ceil` are torchao's: as
    `ocp`, after amax is rounded to the element's precision (ties away from zero), or up to a power of two.
    Zero gives byte 0; NaN and infinity 255.
    """
    if rule not in get_args(ScaleRule):
        raise BadInput(f"the scale rule is {rule!r}; use one of {', '.join(get_args(ScaleRule))}")
    form = element_format(element)
    top_fraction, top_exponent = math.frexp(form.largest)
    with ieee_mode(), np.errstate(invalid="ignore"):
        amax = np.abs(_as_float32(amax))
        fraction, exponent = np.frexp(amax)
        one_step_larger = {  # than ocp's scale. The fraction lies in [0.5, 1)
            "round_up": fraction > top_fraction,
            "ocp": False,
            "even": fraction >= 1 - 2.0 ** -(form.fraction_bits + 2),
            "ceil": fraction > 0.5,
        }
        byte = exponent - top_exponent + SCALE_BIAS + one_step_larger[rule]
        byte = np.where(amax == 0, 0, np.maximum(byte, 0))
        return np.where(np.isfinite(amax), byte, SCALE_NAN).astype(np.uint8).view(E8M0.dtype)


def quantise(
    x: np.ndarray, element: str | Format = "e4m3", axis: int = -1, rule: ScaleRule = "round_up"
) -> tuple[np.ndarray, np.ndarray]:
    """Elements of x's shape, one a byte, and a scale for each 32 of them along `axis`. The last block may be short.

    Elements round to nearest even, and saturate. A block that holds a NaN or an infinity gets the NaN scale and zero
    elements. float64 is rounded to float32 first.
    """
    form = element_format(element)
    with ieee_mode(), np.errstate(all="ignore"):
        values = _as_float32(x)
        axis = _check_axis(axis, values)
        length = values.shape[axis]
        amax = np.maximum.reduceat(np.abs(values), np.arange(0, length, MX_BLOCK), axis)
        scales = block_scales(amax, form, rule)
        values *= _spread((1 / scale_values(scales)).astype(np.float32), axis, length)
        if not np.isfinite(amax).all():
            values[np.isnan(values)] = 0
        return _SATURATING[form].encode(values), scales


def dequantise(elements: np.ndarray, scales: np.ndarray, axis: int = -1, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Each element times its block's scale. float64 holds every product exactly; float32 all within its range."""
    elements = to_numpy("elements", elements)
    factors = scale_values(scales)
    if elements.dtype not in [form.dtype for form in ELEMENT_FORMATS.values()]:
        names = ", ".join(str(form.dtype) for form in ELEMENT_FORMATS.values())
        raise BadInput(f"elements are {elements.dtype}; they must be one of {names}. Packed e2m1 needs unpack_e2m1")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise BadInput(f"dtype is {np.dtype(dtype)}; dequantised values are float32 or float64")
    axis = _check_axis(axis, elements)
    wanted = [ceil_div(n, MX_BLOCK) if i == axis else n for i, n in enumerate(elements.shape)]
    if list(factors.shape) != wanted:
        raise BadInput(
            f"scales have shape {list(factors.shape)}, but elements {list(elements.shape)} "
            f"in blocks of {MX_BLOCK} along axis {axis} call for {wanted}"
        )
    with ieee_mode(), np.errstate(all="ignore"):
        return widen(elements) * _spread(factors.astype(dtype), axis, elements.shape[axis])


def pack_e2m1(elements: np.ndarray, axis: int = -1) -> np.ndarray:
    """Two elements in each uint8 along `axis`, the first in the low four bits. An odd length is padded with zero."""
    elements = to_numpy("elements", elements)
    if elements.dtype != E2M1.dtype:
        raise BadInput(f"elements are {elements.dtype}; only {E2M1.dtype} is packed")
    codes = np.moveaxis(elements.view(np.uint8) & 15, _check_axis(axis, elements), 0)
    packed = codes[::2].copy()
    packed[: len(codes) // 2] |= codes[1::2] << 4
    return np.ascontiguousarray(np.moveaxis(packed, 0, axis))


def unpack_e2m1(packed: np.ndarray, axis: int = -1, length: int | None = None) -> np.ndarray:
    """The reverse of `pack_e2m1`. Give `length` if it was odd."""
    packed = to_numpy("packed", packed)
    if packed.dtype != np.uint8:
        raise BadInput(f"packed elements are {packed.dtype}; they must be uint8")
    pairs = np.moveaxis(packed, _check_axis(axis, packed), 0)
    if length is not None and ceil_div(length, 2) != len(pairs):
        raise BadInput(f"{length} elements take {ceil_div(length, 2)} bytes, but axis {axis} has {len(pairs)}")
    codes = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(2 * len(pairs), *pairs.shape[1:])
    return np.ascontiguousarray(np.moveaxis(codes[:length], 0, axis)).view(E2M1.dtype)


def _as_float32(x: np.ndarray) -> np.ndarray:
    """A new array."""
    x = to_numpy("x", x)
    if x.dtype in (BF16.dtype, FP16.dtype):
        return widen(x)
    if not np.can_cast(x.dtype, np.float64):
        raise BadInput(f"the values are {x.dtype}; they must be real numbers")
    return x.astype(np.float32, order="C")


def _check_axis(axis: int, x: np.ndarray) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise BadInput(f"axis is {axis}, but the array has {x.ndim} axes")
    return axis % x.ndim


def _spread(for_blocks: np.ndarray, axis: int, length: int) -> np.ndarray:
    return for_blocks.repeat(MX_BLOCK, axis)[(slice(None),) * axis + (slice(length),)]
