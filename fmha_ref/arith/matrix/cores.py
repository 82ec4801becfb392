"""The matrix cores that are modelled, and how each is known.

MMA-Sim is Xie et al., arXiv 2511.10909, as in `mmasim` 2.1.1. rocjitsu, in ROCm/rocm-systems (MIT), also has the AMD
captures: cdna3_mfma.h (e552e4b), gfx950_exact.cpp (e65b085), mixed_exact.h (1a9363f), gfx11_dot2.h (48e35bb) and
gfx12_dot.h (1d7397b). The A100 and H100 captures are those of Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor
Cores", in north-numerical-computing/MATLAB-tensor-core (b12b5a7, BSD-2-Clause).
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class MatrixCore:
    """How one kind of matrix instruction sums products. `definitions.py` has the algorithm under the same name."""

    name: str
    step: int  # products summed between two roundings to float32
    formats: tuple[str, ...]  # of the operands
    measured_on: tuple[str, ...]  # architectures whose captured results a test reproduces
    source: str
    scaled: bool = False  # takes one e8m0 scale for each 32 elements
    can_saturate: bool = False  # obeys MODE.FP16_OVFL
    sub_byte_step: int | None = None  # `step` when both operands are narrower than 8 bits


_WIDE, _OCP, _FNUZ, _SUB_BYTE = ("bf16", "fp16"), ("e4m3", "e5m2"), ("e4m3fnuz", "e5m2fnuz"), ("e3m2", "e2m3", "e2m1")
_MMASIM = "MMA-Sim (arXiv 2511.10909)"
_ROCJITSU = "rocjitsu (ROCm/rocm-systems)"

CORES = {
    core.name: core
    for core in (
        MatrixCore("cdna2", 4, _WIDE, (), _MMASIM),
        MatrixCore("cdna2_fp32", 1, _FNUZ, (), _MMASIM),
        MatrixCore("cdna3", 8, _WIDE, ("gfx942", "gfx950"), f"{_MMASIM}; {_ROCJITSU}, cdna3_mfma.h", can_saturate=True),
        MatrixCore("cdna3_fp8", 16, _FNUZ, ("gfx942",), f"{_MMASIM}; {_ROCJITSU}, cdna3_mfma.h", can_saturate=True),
        MatrixCore(
            "cdna4_narrow",
            16,
            _OCP + _SUB_BYTE,
            ("gfx950",),
            f"{_ROCJITSU}, mixed_exact.h",
            scaled=True,
            can_saturate=True,
            sub_byte_step=32,
        ),
        MatrixCore("rdna3", 2, _WIDE, ("gfx1100",), f"{_ROCJITSU}, gfx11_dot2.h"),
        MatrixCore("rdna4", 4, _WIDE, ("gfx1201",), f"{_ROCJITSU}, gfx12_dot.h"),
        MatrixCore("rdna4_fp8", 8, _OCP, ("gfx1201",), f"{_ROCJITSU}, gfx12_dot.h"),
        MatrixCore("sm80", 8, _WIDE, ("sm80",), _MMASIM),
        MatrixCore("sm90", 16, _WIDE, ("sm90",), _MMASIM),
        MatrixCore("sm90_k8", 8, _WIDE, (), "sm90's adder in mma.m16n8k8, as older CUTLASS kernels use it"),
        MatrixCore("sm90_fp8", 32, _OCP, ("sm90",), _MMASIM),
        MatrixCore("exact", 16, _WIDE + _OCP + _FNUZ + _SUB_BYTE, (), "a control: the exact sum, rounded to nearest"),
    )
}
