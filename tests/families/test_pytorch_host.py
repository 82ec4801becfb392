"""PyTorch's CK backend: CK's forward, and AITER's assembly for a backward in batch mode where an object fits."""

import pytest

from fmha_ref.families.registry import resolve
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import make_problem


@pytest.mark.parametrize(
    ("arch", "fields", "backward"),
    [
        ("gfx942", {}, "bwd_hd128_bf16_a32_rtna_psskddv"),
        ("gfx942", {"seqlen_q": 8}, "bwd_hd128_bf16_a32_rtna_psskddv"),  # AITER's Python layer would take CK
        ("gfx950", {}, "bwd_hd128_bf16_a32_psskddv"),  # and here 16-bit atomics
        ("gfx942", {"hdim": 64, "seqlen_k": 4096}, "bwd_hd64_bf16_a32_rtna_pssk"),  # and here its split-KV forward
        ("gfx942", {"hdim": 256}, "fmha_bwd_d256"),
        ("gfx942", {"deterministic": True}, "fmha_bwd_d128"),
        ("gfx942", {"seqlen_q": [200, 9], "seqlen_k": [200, 9]}, "fmha_bwd_d128"),
        ("gfx90a", {}, "fmha_bwd_d128"),
    ],
)
def test_which_kernels_run(arch, fields, backward):
    problem = make_problem(**{"dtype": "bf16", "hdim": 128, "seqlen_q": 200, "seqlen_k": 250} | fields)
    kernel = resolve(f"aiter:{arch},host=pytorch", problem, "both")
    assert kernel.passes["forward"].instance.name.startswith("fmha_fwd_d")
    assert backward in kernel.passes["backward"].instance.name
    assert str(resolve(kernel.spec, problem, "both")) == str(kernel)


def test_a_stated_cast_binds():
    kernel = resolve("aiter:gfx942,host=pytorch,bf16_cast=truncate", make_problem(hdim=128, seqlen_q=200), "backward")
    assert "_rtz_" in kernel.instances["backward"]


@pytest.mark.parametrize("option", ["pci_id=MI308", "scalar_descales=1"])
def test_a_bad_value_is_refused_where_ck_runs(option):
    with pytest.raises(BadInput, match=f"{option} is not valid"):
        resolve(f"aiter:gfx942,host=pytorch,{option}", make_problem(), "forward")
