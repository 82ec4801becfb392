"""The corrections of CK's models, and the problems that each one reaches."""

from collections.abc import Iterator

from fmha_ref.families.ck.build import CkBuild
from fmha_ref.families.ck.forward_forms import ends_within_a_byte, overruns_rows, skips_rescales
from fmha_ref.families.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.families.ck.model_backward import ds_adds_zero
from fmha_ref.families.corrections import Correction
from fmha_ref.problem.problem import Problem

_ROW_SUM = Correction(
    "0.3.0", "under the conditional rescale, alpha * l is rounded before the row sum is added", "row_sum_fma=true"
)
_FP6_P = Correction("0.3.0", "mxfp4 casts P to fp6, not to fp4", "mxfp4_p=fp4")
_HALF_BYTE = Correction("0.3.0", "in mxfp4, the buffer bound cuts off a head's last element at an odd seqlen_k or hdim")
_WHOLE_VECTORS = Correction("0.3.0", "the async pipelines overrun a row that is no multiple of 16 bytes")
_HIDDEN_ROW = Correction("0.3.0", "a row whose bias is -inf at every key has an O of 0, not NaN", "hidden_row=nan")
_SPLIT_SINK = Correction(
    "0.3.0", "of the splits without keys, only the first counts the sink logit again", "split_sink=each_empty"
)
_EMPTY_SEQUENCE = Correction("0.3.0", "the backward loads a tile even of an empty sequence, with no bound to stop it")
_DSINK = Correction("0.3.0", "dsink takes its exponential in base 2")
_ALIBI_LSE = Correction("0.3.0", "with ALiBi and no mask, the backward subtracts log2(e) * lse in one fma")
_ZERO_DS = Correction("0.3.0", "in fp16, a dS with a factor of zero is +0, not -0")


def forward_corrections(build: CkBuild, problem: Problem, instance: ForwardInstance) -> Iterator[Correction]:
    """Those that may have changed this forward's result."""
    if skips_rescales(instance) and not build.row_sum_fma and problem.max_seqlen_k > instance.bn0:
        yield _ROW_SUM
    if build.p_format != build.elements:
        yield _FP6_P
    if ends_within_a_byte(problem):
        yield _HALF_BYTE
    if overruns_rows(instance, problem):
        yield _WHOLE_VECTORS
    release = instance.release
    plain = instance.pipeline in ("qr", "qr_hpad") and not instance.splits
    if plain and release.guards_bias_rows and problem.bias and not instance.mask:
        yield _HIDDEN_ROW
    if problem.sink_logits and instance.splits > 1 and release.empty_splits_with_sink == "first":
        yield _SPLIT_SINK


def backward_corrections(build: CkBuild, problem: Problem, instance: BackwardInstance) -> Iterator[Correction]:
    """Those that may have changed this backward's result."""
    if problem.sink_logits:
        yield _DSINK
    if problem.alibi and not instance.mask:
        yield _ALIBI_LSE
    if ds_adds_zero(build, problem):
        yield _ZERO_DS
    walks_rows = instance.walks_without_queries and 0 in problem.seqlens_q
    if walks_rows or (0 in problem.seqlens_k and (instance.walks_without_keys or problem.deterministic)):
        yield _EMPTY_SEQUENCE
