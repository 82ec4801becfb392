"""Where CK's forward pipelines differ from the plain one, `qr`. All are an online softmax over ascending key tiles.

`qr` and `qr_hpad` run on any GPU, `qr_async` on gfx9, the `trload` pipelines on gfx950 and the `tdm` ones on gfx1250.
"""

from typing import Literal, NamedTuple

from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.problem.problem import Problem

FIXED_P_SCALE = 256


class ForwardForm(NamedTuple):
    """What one pipeline does in its own way. The defaults are those of `qr`."""

    # What stops a load beyond a head's rows or columns, besides the buffer's bound:
    #   flags     the tests that the pad flags switch on
    #   untested  those for Q, and nothing for K and V
    #   dma       the tensor DMA, which knows the lengths
    loads: Literal["flags", "untested", "dma"] = "flags"
    moves_vectors: bool = False  # Even a padded instance moves 16 bytes at a time, and tests only the first column.
    prefetch: tuple[int, int] = (0, 0)  # how many tiles of K and of V are loaded beyond the last that is used
    masks_key_tail: bool = False  # It masks the padded keys even without skpad.
    can_skip_rescale: bool = True  # It has the conditional rescale, in a release that has it at all.
    transposes_v: bool = False  # The transposing LDS load reorders the keys in P V and in the row sum.
    # Who decides the softmax's fmas:
    #   compiled    the compiler; see the options `unfused_keys` and `rescale_fma`
    #   tree        the source, which also adds the row sum as a tree
    #   difference  the source: m starts at the lowest float32, alpha = exp2(scale_log2 * (m_old - m)), and
    #               l = alpha * l + rowsum(P) has two roundings
    softmax: Literal["compiled", "tree", "difference"] = "compiled"
    float32_log2e: bool = False  # LSE and the sink logit use a float32 log2 e, where the others have a float64.
    guards_bias_rows: bool = False  # A row that a bias of -inf hides gives 0, not NaN.
    # How P is spread over fp8's range before its cast, and how that is undone at the end:
    #   largest  times the largest fp8 value M  (O * (1 / l)) * (v_descale / M)
    #   blocks   by an MX scale for 32 keys     O * ((1 / l) * v_descale)
    #   fixed    times 256                      (O * (v_descale / 256)) * (1 / l)
    p_scale: Literal["largest", "blocks", "fixed"] = "largest"
    cancels_descales: bool = False  # In fp8, the sink logit is divided by the scale that includes the descales.
    late_sink: bool = False  # The sink logit joins after the last tile, not before the first.
    sink_tokens: bool = True  # It obeys sink tokens. Otherwise it ignores them.
    jumps_after: Literal["sink_tiles", "first_tile", "never"] = "sink_tiles"  # when it goes on to the window's tiles
    scales_sink_with: tuple[str, ...] = ("bias", "alibi", "softcap")  # With another transform, the sink logit is wrong.


_TDM = ForwardForm(loads="dma", masks_key_tail=True, can_skip_rescale=False)
FORMS = {
    "qr": ForwardForm(),
    "qr_async": ForwardForm(loads="untested", moves_vectors=True, float32_log2e=True),
    "qr_async_trload": ForwardForm(
        moves_vectors=True,
        prefetch=(2, 1),
        masks_key_tail=True,
        can_skip_rescale=False,
        transposes_v=True,
        sink_tokens=False,
    ),
    "qr_tdm": _TDM._replace(guards_bias_rows=True, p_scale="blocks", cancels_descales=True, scales_sink_with=()),
    "qr_tdm_sched": _TDM._replace(softmax="tree"),
    "qr_tdm_fp8_sched": _TDM._replace(
        softmax="tree", guards_bias_rows=True, p_scale="fixed", cancels_descales=True, late_sink=True
    ),
    "qr_async_trload_v3": ForwardForm(
        loads="untested", prefetch=(2, 1), can_skip_rescale=False, transposes_v=True, softmax="difference"
    ),
}
_SPLIT_KV = ForwardForm(masks_key_tail=True, can_skip_rescale=False, guards_bias_rows=True)
_PAGED = {
    "pagedkv": ForwardForm(can_skip_rescale=False),
    "batch_prefill": FORMS["qr_async"]._replace(can_skip_rescale=False),
}


def form_of(instance: ForwardInstance) -> ForwardForm:
    """The form of an instance's pipeline, in its release."""
    if instance.paged in _PAGED:
        return _PAGED[instance.paged]
    release = instance.release
    name = "split" if instance.splits else instance.pipeline.removesuffix("_hpad")
    form = _SPLIT_KV if instance.splits else FORMS[name]
    if name == "qr_async_trload" and instance.bm0 <= 32:  # It has a single buffer.
        form = form._replace(prefetch=(1, 0))
    if name == "qr" and release.guards_bias_rows:
        form = form._replace(guards_bias_rows=True)
    if name in ("qr", "qr_async") and release.misses_sink_jump:
        form = form._replace(jumps_after="first_tile" if name == "qr" else "never")
    if name in ("qr", "qr_async", "split") and name not in release.scales_capped_sink_in:
        form = form._replace(scales_sink_with=("bias", "alibi"))
    return form


def skips_rescales(instance: ForwardInstance) -> bool:
    """Whether the instance has the conditional rescale."""
    return instance.release.conditional_rescale and form_of(instance).can_skip_rescale


def ends_within_a_byte(problem: Problem) -> bool:
    """Whether a row of mxfp4, at two elements a byte, has an odd length. The buffer bound then cuts off the last."""
    return problem.dtype == "mxfp4" and any(length % 2 for length in (problem.hdim_q, *problem.seqlens_k))


def overruns_rows(instance: ForwardInstance, problem: Problem) -> bool:
    """Whether a head dim ends within one of the instance's vectors, which then reaches into the next row."""
    vector = 8 if problem.dtype in ("bf16", "fp16") else 16
    return form_of(instance).moves_vectors and bool(problem.hdim_q % vector or problem.hdim_v % vector)
