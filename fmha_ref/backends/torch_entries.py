"""The functions of `aiter` and `flash_attn` that the torch backend calls, and the keywords that each is given.

Sources: aiter/ops/mha.py in the amd-aiter wheel (2025) and at e4048607a5 (2026), and flash_attn/flash_attn_interface.py
at 0251105a2f.
"""

from dataclasses import dataclass

from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

# A feature needs one of these keywords. flash_attn's `softcap` is not among them: on ROCm it is never read.
_CARRIERS = {
    "bias": ("bias",),
    "alibi": ("alibi_slopes",),
    "softcap": ("logits_soft_cap",),
    "sink_tokens": ("sink_size",),
    "sink_logits": ("sink_ptr", "sink"),
    "min_seqlen_q": ("min_seqlen_q",),
    "padded_varlen": ("cu_seqlens_q_padded",),
    "8-bit inputs": ("q_descale",),
}


@dataclass(frozen=True)
class Entry:
    function: str
    always: str
    since_2026: str = ""

    def keywords(self, version: int, problem: Problem) -> list[str]:
        names = f"{self.always} {self.since_2026 if version > 2025 else ''}".split()
        used = problem.features | ({"8-bit inputs"} if problem.dtype not in ("bf16", "fp16") else set())
        if lost := [feature for feature, keys in _CARRIERS.items() if feature in used and not set(keys) & set(names)]:
            raise NotModelled(f"the installed {self.function} cannot be given {' or '.join(lost)}")
        return names


_COMMON = "dropout_p softmax_scale window_size_left window_size_right alibi_slopes"
_FORWARD, _BACKWARD = f"q k v {_COMMON}", f"dout q k v out softmax_lse dq dk dv deterministic rng_state {_COMMON}"
_GROUP = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k zero_tensors"
_PADDED = "cu_seqlens_q_padded cu_seqlens_k_padded"
_GROUP_FORWARD = f"{_GROUP} min_seqlen_q logits_soft_cap"
_OP_FORWARD = f"{_FORWARD} is_causal return_softmax_lse return_dropout_randval"
_WRAPPER_FORWARD = f"{_FORWARD} causal bias return_lse return_softmax how_v3_bf16_cvt"
_DESCALES, _V3 = "q_descale k_descale v_descale", "is_v3_atomic_fp32 how_v3_bf16_cvt"
_NEW_FORWARD, _NEW_BACKWARD = f"sink_size sink_ptr {_DESCALES}", "sink d_sink"

# For each route: the forward and the backward in batch mode, then the same in group mode.
_ENTRIES = {
    "aiter": (  # what flash_attn_func calls; it picks between the next two
        Entry("_flash_attn_forward", _WRAPPER_FORWARD, f"{_NEW_FORWARD} num_splits"),
        Entry("_flash_attn_backward", f"{_BACKWARD} causal bias dbias {_V3}", _NEW_BACKWARD),
        Entry("_flash_attn_varlen_forward", f"{_WRAPPER_FORWARD} {_GROUP_FORWARD} {_PADDED}", _NEW_FORWARD),
        Entry("_flash_attn_varlen_backward", f"{_BACKWARD} causal {_V3} {_GROUP} {_PADDED}", _NEW_BACKWARD),
    ),
    "aiter_v3": (
        Entry("fmha_v3_fwd", f"{_OP_FORWARD} how_v3_bf16_cvt", _DESCALES),
        Entry("fmha_v3_bwd", f"{_BACKWARD} is_causal {_V3}"),
        Entry("fmha_v3_varlen_fwd", f"{_OP_FORWARD} how_v3_bf16_cvt {_GROUP_FORWARD}", f"{_DESCALES} {_PADDED}"),
        Entry("fmha_v3_varlen_bwd", f"{_BACKWARD} is_causal {_V3} {_GROUP} {_PADDED}"),
    ),
    "aiter_ck": (
        Entry("mha_fwd", f"{_OP_FORWARD} bias", _NEW_FORWARD),
        Entry("mha_bwd", f"{_BACKWARD} is_causal bias dbias", _NEW_BACKWARD),
        Entry("mha_varlen_fwd", f"{_OP_FORWARD} bias {_GROUP_FORWARD} {_PADDED}", _NEW_FORWARD),
        Entry("mha_varlen_bwd", f"{_BACKWARD} is_causal {_GROUP} {_PADDED}", _NEW_BACKWARD),
    ),
    "flash_attn": (
        Entry("_flash_attn_forward", f"{_FORWARD} causal softcap return_softmax"),
        Entry("_flash_attn_backward", f"{_BACKWARD} causal softcap"),
        Entry("_flash_attn_varlen_forward", f"{_FORWARD} causal softcap return_softmax {_GROUP}"),
        Entry("_flash_attn_varlen_backward", f"{_BACKWARD} causal softcap {_GROUP}"),
    ),
}


def entry_for(route: str, direction: str, varlen: bool) -> Entry:
    return _ENTRIES[route][2 * varlen + (direction == "backward")]
