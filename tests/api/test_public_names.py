"""A public name is promised for ever, so adding or losing one has to be meant."""

import pytest

PUBLIC = {
    "fmha_ref": """forward backward check assert_matches sanitize trace Result Verification Trace MemoryReport Finding
        Difference Loaded compare dispatch load launch Launched Out emulate Emulation
        Evidence FaultyKernel FmhaError BadInput NoKernel NotModelled Unavailable""",
    "fmha_ref.mx": """quantise dequantise block_scales scale_values pack_e2m1 unpack_e2m1 cast_blocks CastCounts
        to_device from_device scale_offset""",
    "fmha_ref.compat.flash_attn": """modelling flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func
        flash_attn_varlen_func flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func
        flash_attn_with_kvcache""",
    "fmha_ref.compat.aiter": """modelling flash_attn_func flash_attn_varlen_func flash_attn_fp8_pertensor_func
        flash_attn_varlen_fp8_pertensor_func mha_batch_prefill_func""",
    "fmha_ref.compat.torch": "modelling scaled_dot_product_attention",
    "fmha_ref.parts": """register Forward Backward Score Scalars OnlineSoftmax RecomputedSoftmax CastP Epilogue RowSum
        Carry DotDoO RowDot GemmDkv AtomicDq WalkedDq Gemm SpecialFunctions Cast Rounding BF16 FP16 FP32 fma_array""",
    "fmha_ref.testing.strategies": "lengths problems examples Example",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_module_exports_these_names_and_no_others(name):
    if ".compat." in name:
        pytest.importorskip("torch", reason="needs the torch extra")
    exported = {}
    exec(f"from {name} import *", {}, exported)
    assert exported.keys() == set(PUBLIC[name].split())
