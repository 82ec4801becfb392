"""The choices of kernels that are confirmed by recordings. What a preset leaves out varies between its builds."""

from collections.abc import Callable

from fmha_ref.arith.gpus import Gpu, gpu_named
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

Preset = dict[str, str]


def choices_in(text: str) -> Preset:
    """From words such as `block_n=64`."""
    return dict(option.split("=") for option in text.split())


def _cudnn(gpu: Gpu, problem: Problem) -> Preset:
    """cuDNN 9.19, which PyTorch 2.11's scaled_dot_product_attention runs on an H100."""
    if gpu.name != "sm90":
        raise NotModelled(f"preset=cudnn is known on sm90 only, not on {gpu.name}")
    choices = choices_in(
        """
        block_m=64 block_n=128 walk=ascending splits=1 qk_order=natural pv_order=natural scale_at=scores
        log2e_at=scale scale_log2=float32 bias_fma=score exponent_fma=none rescale=scaled rescale_threshold=none
        row_sum=4x2.chain.near row_sum_carry=lane row_sum_fma=true divide=approximate lse_form=fma_max log=instruction
        lse_base=e p_cast=nearest_even out_cast=nearest_even subnormals=flush
        bwd_block_m=64 bwd_block_n=128 d_sum=32x8.pairs.far bwd_qk_order=natural dkv_order=natural dq_order=natural
        bwd_scale_at=scores bwd_log2e_at=exponent bwd_bias_fma=score bwd_exponent_fma=score ds_from=p ds_scale=ds
        dkv_walk=ascending group_sum=rounded dq=atomic
        """
    )
    if problem.bias:
        choices |= choices_in("log2e_at=scores")
    return choices


def _pytorch_efficient(gpu: Gpu, problem: Problem) -> Preset:
    """PyTorch 2.11's EFFICIENT_ATTENTION. Above a head dim of 128 it sums O otherwise."""
    if gpu.name != "sm90" or problem.dtype == "fp8" or max(problem.hdim_q, problem.hdim_v) > 128:
        raise NotModelled("preset=pytorch_efficient is known only on sm90, for 16-bit types and head dims up to 128")
    block_n = 64 if problem.hdim_v <= 64 else 128
    return choices_in(
        f"""
        matrix=sm90_k8 block_m=64 block_n={block_n} walk=ascending splits=1 scale_at=scores log2e_at=scores
        exponent_fma=none rescale=scaled rescale_threshold=none row_sum=4x2.chain.near/{block_n // 32}x32.chain
        row_sum_carry=first_wave row_sum_fma=true divide=reciprocal lse_form=divide log=library lse_base=e
        p_cast=nearest_even out_cast=nearest_even subnormals=keep
        bwd_block_m={block_n} bwd_block_n={block_n} d_sum={block_n // 32}x8.chain.near bwd_scale_at=scores
        bwd_log2e_at=exponent bwd_exponent_fma=none bwd_exp=library ds_from=cast_p ds_scale=ds
        """
    )


def _triton_tutorial(gpu: Gpu, problem: Problem) -> Preset:
    """06-fused-attention.py. Its autotuner picks the forward's tile, and Triton's version decides the sums' orders."""
    return choices_in(
        """
        walk=ascending masked_tiles=diagonal splits=1 scale_at=scores log2e_at=scale scale_log2=float32 rescale=scaled
        rescale_threshold=none row_sum_carry=tile lse_form=sum log=library lse_base=2 p_cast=nearest_even
        out_cast=nearest_even subnormals=flush_p exponent_fma=unmasked
        bwd_block_m=32 bwd_block_n=128 bwd_scale_at=k_everywhere bwd_log2e_at=scale bwd_scale_log2=constant
        bwd_exponent_fma=none ds_from=p ds_scale=sums dkv_walk=ascending dq=chain dq_walk=masked_first dq_block_m=128
        """
    )


def _aiter_triton(gpu: Gpu, problem: Problem) -> Preset:
    """aiter.ops.triton's flash_attn_func, with the configurations that it ships, and its default backward."""
    if gpu.name not in ("gfx942", "gfx950"):
        raise NotModelled(f"preset=aiter_triton is known on gfx942 and gfx950 only, not on {gpu.name}")
    choices = choices_in(
        """
        block_m=128 block_n=64 walk=ascending masked_tiles=counted splits=1 qk_order=natural pv_order=natural
        scale_at=scores log2e_at=scale scale_log2=float32 sink=first exponent_fma=unmasked rescale=scaled
        rescale_threshold=none row_sum_carry=tile divide=reciprocal lse_form=sum log=library empty_lse=0 lse_base=e
        p_cast=nearest_even out_cast=nearest_even subnormals=flush_p
        bwd_block_m=32 bwd_block_n=128 bwd_qk_order=natural dkv_order=natural dq_order=natural masked_order=same
        bwd_scale_at=scores bwd_log2e_at=scores bwd_exponent_fma=score bwd_unfused_keys=64-127 ds_from=p ds_scale=sums
        dkv_walk=first_visible group_sum=chain dq=chain dq_walk=last_rows_first dq_block_m=128
        """
    )
    if gpu.name == "gfx950":
        choices |= choices_in("pv_order=2x2x4 dkv_order=2x4x4 dq_order=2x4x4 masked_order=natural")
    if problem.windowed:
        choices |= choices_in("exponent_fma=none")
    return choices


PRESETS: dict[str, Callable[[Gpu, Problem], Preset]] = {
    "cudnn": _cudnn,
    "pytorch_efficient": _pytorch_efficient,
    "triton_tutorial": _triton_tutorial,
    "aiter_triton": _aiter_triton,
}


def preset_of(spec: Spec, problem: Problem) -> Preset:
    """The choices of the spec's preset, if it names one."""
    if "preset" not in spec.options:
        return {}
    return PRESETS[spec.choice("preset", PRESETS)](gpu_named(spec.arch), problem)
