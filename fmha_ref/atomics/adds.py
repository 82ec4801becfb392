"""Atomic adds. Each rounds once, to nearest even; they differ in width and in what they do with subnormals."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.formats import BF16, FP16, FP32, Format
from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import SMALLEST_NORMAL, flush_below


@inline
def add_float32(old: np.float32, value: np.float32, input_ftz: np.float32, result_ftz: np.float32) -> np.float32:
    """One add, for jitted code. The limits are `AtomicAdd.limits`."""
    return flush_below(flush_below(old, input_ftz) + flush_below(value, input_ftz), result_ftz)


@jit
def _add_rows(
    words: np.ndarray, starts: np.ndarray, values: np.ndarray, input_ftz: np.float32, result_ftz: np.float32
) -> None:
    for r in range(len(starts)):
        target, source = words[starts[r] : starts[r] + values.shape[1]], values[r]
        for c in range(len(target)):
            target[c] = add_float32(target[c], source[c], input_ftz, result_ftz)


@dataclass(frozen=True)
class AtomicAdd:
    """One kind of atomic add: the format in memory, and which float32 subnormals it flushes to zero."""

    name: str
    format: Format = FP32
    flush_inputs: bool = False
    flush_result: bool = False

    @property
    def limits(self) -> tuple[np.float32, np.float32]:
        """The sizes below which an input and a result are flushed. Each is 0 where nothing is."""
        return SMALLEST_NORMAL * self.flush_inputs, SMALLEST_NORMAL * self.flush_result

    def add_rows(self, elements: np.ndarray, starts: np.ndarray, values: np.ndarray) -> None:
        """Add row r of `values` to `elements` from index `starts[r]` on, one row after another."""
        if self.format is FP32:
            _add_rows(elements, starts, np.ascontiguousarray(values), *self.limits)
        else:  # numpy adds 16-bit floats in float32 and rounds: the double rounding is harmless, as 24 >= 2 * 11 + 2
            with np.errstate(all="ignore"):
                np.add.at(elements, starts[:, None] + np.arange(values.shape[1]), values)

    def add(self, old: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The same for two arrays of one shape."""
        total = old.copy()
        self.add_rows(total.reshape(-1), np.zeros(1, np.int64), values.reshape(1, -1))
        return total


FLUSHING_INPUTS = AtomicAdd("native float32 add, subnormal inputs flushed", flush_inputs=True)  # gfx9, gfx11: manuals
KEEPING_SUBNORMALS = AtomicAdd("native float32 add, subnormals kept")  # gfx1201, gfx1250: manuals
FLUSHING = AtomicAdd("native float32 add, subnormals flushed", flush_inputs=True, flush_result=True)  # sm90: measured
# HIP's atomicAdd without -munsafe-fp-atomics: a loop around v_add_f32, in the kernel's flush mode.
COMPARE_AND_SWAP = AtomicAdd("compare-and-swap loop, subnormals flushed", flush_inputs=True, flush_result=True)
PACKED_BF16 = AtomicAdd("packed bf16 add", BF16)
PACKED_FP16 = AtomicAdd("packed fp16 add", FP16)

NATIVE_ADDS = {"flushes_inputs": FLUSHING_INPUTS, "keeps_subnormals": KEEPING_SUBNORMALS, "flushes_all": FLUSHING}
"""What a GPU's float32 atomic instruction can do, by the name in `Gpu.atomic_add`."""
