"""The `float64` backend: attention as it is defined, in blocks, on threads. Accuracy is measured against it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.blas_threads import one_blas_thread
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends.exact_heads import KEYS_AT_ONCE, ROWS_AT_ONCE, ExactHeads, Stored, exactly, keys_seen
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.backends.page_checks import without_addresses
from fmha_ref.families.common import PAGED_FEATURES, USUAL_FEATURES
from fmha_ref.families.registry import family_of
from fmha_ref.families.spec import Spec
from fmha_ref.problem.blocks import spans
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.head_batch import Head, HeadBatch
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.sparse import sparse_zeros
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, Tensors, logical_shapes, output_names
from fmha_ref.problem.untouched import untouched_zeros
from fmha_ref.tiles.threads import in_order, thread_count

_BLOCK_SCORES = 2**19  # 4 MiB; about five such arrays live at once on each thread
_BATCH_ELEMENTS = 2**17  # of the scores and the inputs of small heads that are computed together
_LEAST_ROWS = 8  # at once. With fewer, reading K and V takes most of the time


class Part(NamedTuple):
    """Some rows and keys of some groups of heads. Each of `members` has one query head of every group."""

    members: list[HeadBatch]
    rows: list[slice]
    keys: list[slice]  # whose dK and dV are wanted. `rows` must hold every row that sees them


class ExactBlock(NamedTuple):
    """Some rows of some outputs, as [heads, rows, ...]. The rows of dK and dV are keys."""

    heads: HeadBatch
    rows: slice
    outputs: Tensors


def run(case: Case, settings: Settings) -> Run:
    """Run float64 attention on a case. It needs no kernel."""
    if case.kernel:  # The spec is not used, but a file that is written keeps it, so it must be valid.
        family_of(Spec.parse(case.kernel))
    tensors = attention(case, settings.progress, thread_count(settings.threads))
    outputs = {name: tensors[name] for name in output_names(case.problem, case.pass_) if name in tensors}
    report = without_addresses(case.problem, case.selection)
    notes = tuple(f"o is NaN where a key lies outside the pool: {fault.fix}" for fault in report.faults)
    audit = (lambda: report) if report.faults else None
    return Run(case=case, backend="float64", outputs=outputs, kernel=None, audit=audit, notes=notes)


def attention(case: Case, progress: Callable[[float], None] | None = None, threads: int = 1) -> Tensors:
    """Every output of the case's pass but `dq_acc`, and always `o` and `lse`, from the inputs alone.

    Only what `case.selection.covered` names is meaningful. `progress` is called with the share that is done.
    """
    problem = case.problem
    if missing := problem.features.difference(USUAL_FEATURES, PAGED_FEATURES):
        raise NotModelled(f"float64 attention is not defined with {' or '.join(sorted(missing))}")
    shapes = logical_shapes(problem)
    names = output_names(problem, "forward" if case.pass_ == "forward" else "both")
    zeros = sparse_zeros if case.drawn_rows else lambda _, shape, dtype: untouched_zeros(shape, dtype)
    outputs = {name: zeros(name, shapes[name], np.float64) for name in names if name != "dq_acc"}
    parts = [_chosen_part(case, members) for members in batched_groups(problem, case.selection.slices(problem))]
    total = sum(len(part.members) * len(part.rows) + len(part.keys) for part in parts)
    with ieee_mode(), one_blas_thread(), np.errstate(all="ignore"):
        for done, block in enumerate(exact_blocks(case, parts, exactly, threads), 1):
            _store(problem, block, outputs)
            if progress:
                progress(done / total)
    return outputs


def _store(problem: Problem, block: ExactBlock, outputs: Tensors) -> None:
    heads = block.heads
    skipped = problem.min_seqlen_q and heads.sequence.seqlen_q <= problem.min_seqlen_q
    for name, values in block.outputs.items():
        output = outputs[name]
        if name == "dsink":
            np.add.at(output, heads.heads, values)
        elif name == "dbias":  # several heads may share a bias
            seen = output[..., keys_seen(problem, heads.sequence, block.rows)]
            index = heads.index(name, output.shape, block.rows)
            if len(heads) > 1:
                np.add.at(seen, index, values)
            else:
                seen[index] += values
        elif not (skipped and name in FORWARD_OUTPUTS):
            output[heads.index(name, output.shape, block.rows)] = values


def _chosen_part(case: Case, members: list[HeadBatch]) -> Part:
    """The blocks that hold a chosen row or key. A chosen key's gradient needs every row that sees it."""
    sequence = members[0].sequence
    rows = row_spans(sequence, 0, sequence.seqlen_q)
    keys = [] if case.pass_ == "forward" else key_spans(sequence)
    if case.selection.rows is None:
        return Part(members, rows, keys)
    chosen = np.sort(case.selection.rows)

    def holds(span: slice) -> bool:
        return bool(np.searchsorted(chosen, span.start) < np.searchsorted(chosen, span.stop))

    rows = [span for span in rows if holds(span) or (keys and holds(keys_seen(case.problem, sequence, span)))]
    return Part(members, rows, [span for span in keys if holds(span)])


def block_height(sequence: Sequence) -> int:
    """How many rows are computed at once."""
    return min(max(_BLOCK_SCORES // max(sequence.seqlen_k, 1), _LEAST_ROWS), ROWS_AT_ONCE)


def row_spans(sequence: Sequence, start: int, stop: int) -> list[slice]:
    """These rows, in blocks that are computed at once."""
    return spans(start, stop, block_height(sequence))


def key_spans(sequence: Sequence) -> list[slice]:
    """All keys, in blocks that are computed at once."""
    return spans(0, sequence.seqlen_k, KEYS_AT_ONCE)


def batched_groups(problem: Problem, heads: Iterable[Head]) -> Iterator[list[HeadBatch]]:
    """The `members` of parts that hold all these heads. Small groups that are alike share a part."""
    groups = defaultdict(list)
    for sequence, head in heads:
        groups[sequence, head // problem.group].append((sequence, head))
    alike = defaultdict(list)
    for (sequence, _), group in groups.items():
        alike[sequence.seqlen_q, sequence.seqlen_k, len(group)].append(group)
    for (seqlen_q, seqlen_k, _), each in alike.items():
        elements = seqlen_q * seqlen_k + (seqlen_q + seqlen_k) * problem.hdim_q
        for some in spans(0, len(each), max(_BATCH_ELEMENTS // max(elements, 1), 1)):
            yield [HeadBatch(problem, list(member)) for member in zip(*each[some], strict=True)]


def exact_blocks(case: Case, parts: list[Part], stored: Stored, threads: int) -> Iterator[ExactBlock]:
    """The rows of every part, and then their keys. No result depends on the threads."""
    groups = [[ExactHeads(case, heads, stored) for heads in part.members] for part in parts]
    row_jobs = (
        partial(_row_block, member, rows)
        for part, group in zip(parts, groups, strict=True)
        for member in group
        for rows in part.rows
    )
    yield from in_order(row_jobs, threads)
    key_jobs = (
        partial(_key_block, group, keys) for part, group in zip(parts, groups, strict=True) for keys in part.keys
    )
    yield from in_order(key_jobs, threads)


def _row_block(exact: ExactHeads, rows: slice) -> ExactBlock:
    return ExactBlock(exact.heads, rows, exact.of_rows(rows, keys_seen(exact.problem, exact.heads.sequence, rows)))


def _key_block(group: list[ExactHeads], keys: slice) -> ExactBlock:
    heads = group[0].heads
    dk = np.zeros((len(heads), keys.stop - keys.start, heads.problem.hdim_q))
    dv = np.zeros((len(heads), keys.stop - keys.start, heads.problem.hdim_v))
    for member in group:
        member.add_keys(keys, dk, dv)
    return ExactBlock(heads, keys, {"dv": dv, "dk": dk})


def forward_rows(case: Case, sequence: Sequence, head: int, rows: slice) -> Tensors:
    """These rows of o and lse in one head."""
    part = Part([HeadBatch(case.problem, [(sequence, head)])], row_spans(sequence, rows.start, rows.stop), [])
    blocks = list(exact_blocks(case, [part], exactly, 1))
    return {name: np.concatenate([block.outputs[name][0] for block in blocks]) for name in FORWARD_OUTPUTS}
