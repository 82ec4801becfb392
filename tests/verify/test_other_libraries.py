"""A dump from a kernel that is not modelled: the diagnosis names what PyTorch runs by default."""

from dataclasses import replace

import numpy as np
import pytest

from tests.verify.dumps import CK, changed, dump_of, examined, posed

H100 = "flash_attn_2:sm90"


def small(kernel):
    return posed(kernel, "forward", heads=1, seqlen_q=40, seqlen_k=150, hdim=64)


@pytest.mark.parametrize(("kernel", "library"), [(CK, "AOTriton"), (H100, "cuDNN")])
def test_pytorchs_own_attention_gets_the_default_kernel_named(kernel, library):
    torch = pytest.importorskip("torch")
    case = small(kernel)
    q, k, v = (torch.from_numpy(case.tensors[name].astype(np.float32)).bfloat16().transpose(1, 2) for name in "qkv")
    o = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).float().numpy()
    found = examined(replace(case, tensors=case.inputs | {"o": o.astype(case.tensors["q"].dtype)}))
    assert not found.passed
    assert f"it may have run {library}. Give only the architecture" in str(found)


def test_a_local_fault_or_another_build_does_not():
    case = small(H100)
    assert examined(changed(dump_of(case), "o", (0, 3, 0, 5), 9.0)).diagnosis.other_library is None
    truncating = dump_of(small(f"{CK},bf16_cast=nearest_even"), f"{CK},bf16_cast=truncate")
    assert examined(truncating).diagnosis.other_library is None
