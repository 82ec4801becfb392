"""Where CK's forward pipelines differ from `qr`."""

from typing import Literal, NamedTuple

from fmha_ref.families.ck.instances import ForwardInstance

FIXED_P_SCALE = 256


class Form(NamedTuple):
    # What stops a load beyond a head's rows or columns, besides the buffer's bound: the pad flags' tests; no test of K
    # and V; or the tensor DMA, which knows the lengths.
    loads: Literal["flags", "untested", "dma"] = "flags"
    prefetch: tuple[int, int] = (0, 0)  # tiles of K and of V that are loaded beyond the last that is used
    masks_key_tail: bool = False  # whatever skpad says
    holds_rows: bool = True  # with `conditional_rescale`, it skips a rescale by a factor near 1
    transposes_v: bool = False  # the transposing LDS load gives PV another order of k, and the row sum shorter runs
    # A hand-written softmax has its own fmas: "tree" adds the row sum as a tree; "difference" starts from the lowest
    # finite maximum, rescales by c * (m_old - m), and adds to the rescaled row sum without an fma.
    softmax: Literal["compiled", "tree", "difference"] = "compiled"
    float32_log2e: bool = False  # in LSE and the sink logit, where the others have a float64 constant
    guards_bias_rows: bool = False  # a row that a bias of -inf hides gives 0, not NaN
    # How P fills fp8's range: times the largest value, undone last; by MX scales; or times 256, undone before 1 / l.
    p_scale: Literal["largest", "blocks", "fixed"] = "largest"
    cancels_descales: bool = False  # in fp8, the sink logit is divided by the scale that has the descales in it
    late_sink: bool = False  # the sink logit joins after the last tile, not before the first
    sink_tokens: bool = True  # otherwise they are ignored
    scales_sink_with: tuple[str, ...] = ("bias", "alibi", "softcap")  # with another of these, the sink logit is wrong


FORMS = {
    "qr": Form(),
    "qr_hpad": Form(),
    "qr_async": Form(loads="untested", float32_log2e=True, scales_sink_with=("bias", "alibi")),
    "qr_async_trload": Form(
        prefetch=(2, 1), masks_key_tail=True, holds_rows=False, transposes_v=True, sink_tokens=False
    ),
    "qr_tdm": Form(
        loads="dma",
        masks_key_tail=True,
        holds_rows=False,
        guards_bias_rows=True,
        p_scale="blocks",
        cancels_descales=True,
        scales_sink_with=(),
    ),
    "qr_tdm_sched": Form(loads="dma", masks_key_tail=True, holds_rows=False, softmax="tree"),
    "qr_tdm_fp8_sched": Form(
        loads="dma",
        masks_key_tail=True,
        holds_rows=False,
        softmax="tree",
        guards_bias_rows=True,
        p_scale="fixed",
        cancels_descales=True,
        late_sink=True,
    ),
    "qr_async_trload_v3": Form(
        loads="untested", prefetch=(2, 1), holds_rows=False, transposes_v=True, softmax="difference"
    ),
}
_SPLIT_KV = Form(masks_key_tail=True, holds_rows=False, guards_bias_rows=True, scales_sink_with=("bias", "alibi"))


def form_of(instance: ForwardInstance) -> Form:
    form = _SPLIT_KV if instance.splits else FORMS[instance.pipeline]
    single_buffer = instance.pipeline == "qr_async_trload" and instance.bm0 <= 32
    return form._replace(prefetch=(1, 0)) if single_buffer else form


def transform_of(instance: ForwardInstance) -> str | None:
    """What scales the scores before the softmax, if anything does."""
    return "softcap" if instance.softcap else None if instance.bias == "none" else instance.bias
