"""The parts that a described kernel is made of, for replacing one that no option of `generic` can describe.

`register` names a function that takes a `Forward` or a `Backward`, and returns it with another part. Every part is a
frozen dataclass or a named tuple. Tiles are float32 arrays, and scores are held as [batch, keys, rows].
"""

from fmha_ref.arith.arrays import fma_array
from fmha_ref.arith.casts import Cast, Rounding
from fmha_ref.arith.formats import BF16, FP16, FP32
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.generic.replaced import register
from fmha_ref.tiles.backward import Backward, DotDoO, GemmDkv
from fmha_ref.tiles.dq import AtomicDq, WalkedDq
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import CastP, Epilogue, OnlineSoftmax, RecomputedSoftmax, Scalars
from fmha_ref.tiles.sums import Carry, RowDot, RowSum

__all__ = [
    "BF16",
    "FP16",
    "FP32",
    "AtomicDq",
    "Backward",
    "Carry",
    "Cast",
    "CastP",
    "DotDoO",
    "Epilogue",
    "Forward",
    "Gemm",
    "GemmDkv",
    "OnlineSoftmax",
    "RecomputedSoftmax",
    "Rounding",
    "RowDot",
    "RowSum",
    "Scalars",
    "Score",
    "SpecialFunctions",
    "WalkedDq",
    "fma_array",
    "register",
]
