"""The known defects of AITER's objects, each where it changes the result. docs/reference/kernels.md lists them.

A head's offset that wraps at 4 GiB is not among them: the memory report names it, with its cause, as `offset_wrap`.
"""

from collections.abc import Iterator

import numpy as np

from fmha_ref.families.aiter.v3.layouts import longest, reaches_far, row_bytes, spans_4_gib
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.families.aiter.v3.q_bound import cuts_off_elements
from fmha_ref.families.defects import (
    broadcast_do,
    descales_matter,
    distinct_sequences,
    has_broadcast_rows,
    hides_scores,
    huge_score,
    misaddressed,
    no_queries,
    scale_not_positive,
    with_keys,
)
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import Defect
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.operand import UNBOUNDED, Displacement, Guard, HeadAddress
from fmha_ref.tiles.pipeline import Pipeline
from fmha_ref.tiles.tensors import Slice, Term

_MATRICES = ("q", "k", "v", "o", "do", "dq", "dk", "dv")


def forward_defects(request: Request, kernel: ForwardObject, pipeline: Forward, shipped: bool) -> Iterator[Defect]:
    """The defects of a gfx942 or gfx950 forward that this problem reaches."""
    problem = request.problem
    yield huge_score(problem)
    if problem.mask == "top_left" and any(each.seqlen_q != each.seqlen_k for each in with_keys(problem)):
        yield Defect(
            "top-left-as-bottom-right",
            "AITER compares only the total lengths, and runs its bottom_right object for this top_left mask.",
            "Use CK's forward for a top_left mask on sequences of unequal lengths.",
        )
    if not shipped:
        return
    yield from _row_defects(request, pipeline)
    if pipeline.displacements:
        yield Defect(
            "o-from-q",
            "AITER's forward finds the rows of o by dividing a 32-bit offset in q by q's row stride. That stride is 0, "
            "or a head of q spans 4 GiB, so o is stored in the wrong rows.",
            "Give q a row stride above 0, and lay it out with heads before rows.",
            findings=("o",),
        )
    sequences = list(distinct_sequences(problem))
    if kernel.release.walks_before_key_0 and any(_sees_before_key_0(pipeline, each) for each in sequences):
        yield Defect(
            "empty-rows",
            f"AITER's {kernel.release.name} forward visits a tile before key 0, "
            "so some rows that see no key get a finite lse.",
            "Leave out the query rows that see no key, or use the objects of 2026.",
            findings=("k", "v"),
        )
    if kernel.release.walks_before_key_0 and kernel.mask == "none" and any(not each.seqlen_k for each in sequences):
        yield Defect(
            "no-keys",
            f"AITER's {kernel.release.name} forward gives NaN in o and lse for a sequence without keys.",
            "Leave such sequences out, or use the objects of 2026.",
        )
    has_second_block = kernel.paired and any(each.seqlen_q > kernel.rows for each in with_keys(problem))
    if (kernel.arch, kernel.dtype) == ("gfx942", "fp8") and has_second_block:
        yield Defect(
            "fp8-descale",
            f"Above {kernel.rows} query rows, AITER's causal FP8 forward applies q_descale and k_descale twice in the "
            "later half of the rows.",
            "Multiply softmax_scale by both, and pass descales of 1 for Q and K.",
            shows_in=descales_matter,
        )


def _row_defects(request: Request, pipeline: Pipeline) -> Iterator[Defect]:
    """The defects by which rows are lost or misplaced even in the first head."""
    guards = [each for stage in pipeline.guards.values() for each in stage.items() if each[0] in _MATRICES]
    names = dict.fromkeys(name for name, guard in guards if _misses_rows(request, name, guard))
    if long := tuple(name for name in names if spans_4_gib(request, name)):
        yield Defect(
            "long-head",
            f"The rows of one head of {', '.join(long)} span 4 GiB, and AITER forms their offsets or bound in 32 bits.",
            "Lay those tensors out with heads before rows.",
            findings=long,
        )
    if wide := tuple(name for name in names if name not in long):
        yield Defect(
            "wide-rows",
            f"AITER cuts a multiple of the row stride of {', '.join(wide)} to 24 bits, and so misses some of its rows.",
            "Lay those tensors out with heads before rows.",
            findings=wide,
        )


def _misses_rows(request: Request, name: str, guard: Guard) -> bool:
    if not reaches_far(request, name):
        return False
    if guard.row_addresses is None:
        return spans_4_gib(request, name) and guard.bound is not None and guard.rule.wraps
    count = longest(request, name)
    stride = row_bytes(request, name)
    in_bytes = Slice(0, count, 1, stride, 0, 0, 0, {"head": Term(0, 0)})
    head = HeadAddress(in_bytes, 1, 0, stride, count * stride if guard.bound else UNBOUNDED, 0)
    rows = np.arange(count)
    offsets, room = guard.row_addresses(head, rows)
    return stride > 0 and bool(((offsets != rows * stride) | (room <= 0)).any())


def _sees_before_key_0(pipeline: Forward, sequence: Sequence) -> bool:
    """Whether a workgroup visits a tile before key 0 that its mask does not hide."""
    work = pipeline.schedule(sequence, 0)
    last_row = np.minimum(work.q_end, sequence.seqlen_q) - 1
    return bool(((work.k_start < 0) & (work.k_start < last_row + pipeline.score.window(sequence).x)).any())


def backward_defects(request: Request, kernel: BackwardObject, pipeline: Backward, shipped: bool) -> Iterator[Defect]:
    """The defects of a gfx942 or gfx950 backward that this problem reaches."""
    problem = request.problem
    if has_broadcast_rows(problem, request.placement, "do") and with_keys(problem):
        yield broadcast_do("AITER's backward bounds it by rows x stride, so it reads zeros")
    if not shipped:
        return
    if "do" in misaddressed(pipeline, "dot_do_o", problem, request.placement):
        yield Defect(
            "odo-strides",
            f"In {kernel.release}, odo addresses do with the strides of o, which differ, so d, dq and dk are wrong.",
            "Call .contiguous() on the gradient of the output.",
            findings=("do",),
        )
    yield from _row_defects(request, pipeline)
    cut = tuple(name for name in ("q", "do") if kernel.native and cuts_off_elements(request, kernel, name))
    if cut and with_keys(problem):
        yield Defect(
            "q-bound",
            f"AITER's backward for gfx950 reads rows of {' and '.join(cut)} as zeros. It shortens their bound for a "
            "head or batch stride that equals the row stride, as with one query, or that is 2 GiB or more.",
            "Pass deterministic=True, or use strides that differ and are below 2 GiB.",
            findings=cut,
        )
    if kernel.returns_without_queries:
        yield from no_queries(problem)
    if kernel.overruns_keys and any(keys > kernel.keys and keys % 128 for keys in problem.seqlens_k):
        other_mode = "version=0.1.14 or later" if kernel.group else "the varlen call, 16-bit atomics"
        yield Defect(
            "key-overrun",
            "AITER's bottom_right backward for gfx950 stores zeros in dK and dV up to the next multiple of 128 keys: "
            "in the next batch entry, or past the tensor.",
            f"Use {other_mode}, or a seqlen_k that is a multiple of 128.",
            findings=("dk", "dv"),
        )
    if not kernel.pads_lengths and with_keys(problem):
        yield from _unpadded_defects(request, pipeline)


def _unpadded_defects(request: Request, pipeline: Backward) -> Iterator[Defect]:
    names = misaddressed(pipeline, "dq_dk_dv", request.problem, request.placement)
    if shared := tuple(name for name in names if name in ("do", "dq", "v", "dk", "dv")):
        yield Defect(
            "shared-strides",
            "AITER's unpadded backward addresses do and dq with the strides of q, and v, dk and dv with those of k, "
            f"but the strides of {', '.join(shared)} differ.",
            "Call .contiguous() on q, k, v and the gradient of the output, or pass deterministic=True.",
            findings=shared,
        )
    if "lse" in names:
        yield Defect(
            "batch-gap",
            "AITER's unpadded backward finds a batch entry's lse, d and dq_acc from the batch stride of q, as if q had "
            "no gaps, so every gradient after batch 0 is wrong.",
            "Call .contiguous() on q, k and v, or pass deterministic=True.",
            findings=("lse", "d", "dq_acc"),
        )


def gfx1250_forward_defects(request: Request, pipeline: Forward) -> Iterator[Defect]:
    """The defects of a gfx1250 forward that this problem reaches."""
    problem = request.problem
    yield huge_score(problem)
    yield from _row_defects(request, pipeline)
    if problem.max_seqlen_q and not problem.max_seqlen_k and np.isnan(pipeline.scalars.empty_lse):
        yield Defect("no-keys", "Without keys and a mask, o and lse are NaN on gfx1250.", "Leave such calls out.")
    # Under a negative scale the maximum starts above every score.
    if any(problem.softmax_scale or hides_scores(problem, each, pipeline.tile.block_n) for each in with_keys(problem)):
        yield from scale_not_positive(problem)


def gfx1250_backward_defects(request: Request, pipeline: Backward, shipped: bool) -> Iterator[Defect]:
    """The defects of the gfx1250 backward that this problem reaches."""
    problem = request.problem
    if any(hides_scores(problem, each, pipeline.tile.block_n) for each in with_keys(problem)):
        yield from scale_not_positive(problem)
    if shipped:
        yield from _gfx1250_tail_defects(problem, pipeline)
        yield from _row_defects(request, pipeline)
    if has_broadcast_rows(problem, request.placement, "do") and with_keys(problem):
        yield broadcast_do("AITER's odo bounds it by rows x stride, so D is 0")


def _gfx1250_tail_defects(problem: Problem, pipeline: Backward) -> Iterator[Defect]:
    """Only dispatch=forced reaches these."""
    avoid = "Pad seqlen_q and seqlen_k to one multiple of 128, as AITER's dispatcher demands."
    displace = pipeline.displacements["dq_dk_dv"]["dq_acc"]
    for sequence in distinct_sequences(problem):
        work = pipeline.schedule(sequence, 0)
        busy = work.q_end > work.q_start
        if sequence.seqlen_q % pipeline.dot_do_o.rows:
            what = "On gfx1250, odo and dq_convert write whole tiles: into the next head, and past the end."
            yield Defect("overrun", what, avoid, findings=("o", "do", "d", "dq_acc", "dq"))
        if sequence.seqlen_q % 16 and busy.any():
            what = "On gfx1250, the bound of dq_acc drops real elements of its last block of 16 rows."
            yield Defect("partial-block", what, avoid, findings=("dq_acc",))
        right = Displacement(bound=sequence.seqlen_q * problem.hdim_q)
        if any(displace(sequence, row) != right for row in work.take(busy).rows()):
            what = "On gfx1250, a causal key tile's dQ lands on wrong elements, is dropped, or passes the end."
            yield Defect("causal-start", what, avoid, findings=("dq_acc",))
        if ((work.q_end - work.q_start) // pipeline.tile.block_m % 4 == 3).any():
            what = "On gfx1250, dK and dV lose the last query tile of a key tile that has 3, 7, 11... of them."
            yield Defect("lost-tile", what, avoid)
