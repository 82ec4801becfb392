"""Triton's machine code, on the emulator or on an H100, has the bits of some `generic` spec."""

from functools import partial

import pytest

from tests.generic.real_kernels import dump_from
from tests.verify.dumps import examined, posed

pytest.importorskip("triton", reason="needs the triton extra")
from tests.generic.triton_kernels import Style, attention

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
SHAPE = {"seqlen_q": 90, "seqlen_k": 200, "hdim": 64, "dtype": "bf16"}
KERNELS = {
    "plain": (Style(), "both", {"mask": "bottom_right", "heads": 2, "kv_heads": 1}),
    "downwards": (Style(block_n=32, descending=True, scale_q=True, mask_first=False), "forward", {"dtype": "fp16"}),
    "base e": (Style(log2e_at="exponent", scale_ds=True, atomic_dq=True), "both", {"mask": "top_left"}),
    "unfused": (Style(fusing=False, reciprocal=True), "both", {"mask": "bottom_right", "window": (70, 3)}),
    "soft cap": (Style(log2e_at="exponent", tanh="library", mask_first=False), "forward", {"softcap": 2.0}),
    "sink": (Style(lse_in_base_2=False), "forward", {"sink_logits": True}),
    "bias": (Style(scale_q=True), "forward", {"bias": True}),
    "splits": (Style(splits=2, lse_in_base_2=False, mask_first=False), "forward", {}),
    "fp8": (Style(), "forward", {"dtype": "fp8"}),
}
QUICK = {("plain", "gfx942"), ("downwards", "gfx950"), ("soft cap", "gfx1201")}
MISCOMPILED = pytest.mark.xfail(
    reason="Triton 3.9 spills the descriptor of Q, and then writes LSE's over it, so later query tiles read LSE as Q"
)


def each_run():
    for name in KERNELS:
        for arch in ("gfx942", "gfx950", "gfx1201", "sm90"):
            marks = [pytest.mark.gpu] if arch == "sm90" else [pytest.mark.wide] * ((name, arch) not in QUICK)
            marks += [MISCOMPILED] * ((name, arch) == ("base e", "gfx1201"))
            yield pytest.param(name, arch, marks=marks)


@pytest.mark.parametrize(("name", "arch"), list(each_run()))
def test_a_triton_kernel_is_found(name, arch):
    style, pass_, problem = KERNELS[name]
    found = examined(dump_from(partial(attention, style), posed(f"generic:{arch}", pass_, **SHAPE | problem), arch))
    assert found.passed, str(found)
    assert f"block_n={style.block_n}," in found.kernel
