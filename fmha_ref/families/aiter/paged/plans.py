"""Launches a paged kernel as AITER's host does, and does the host's merge of its parts."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.layout import Role
from fmha_ref.families.aiter.paged import buffers, splits
from fmha_ref.families.aiter.paged.jobs import (
    Job,
    PagedLaunch,
    PagedOwners,
    heads_in_workspace,
    is_selected,
    jobs_of_lists,
    jobs_on_grid,
)
from fmha_ref.families.aiter.paged.objects import PagedObject
from fmha_ref.families.aiter.paged.splits import WorkItem
from fmha_ref.families.aiter.plans.abi import Abi, Arguments, byte_stride
from fmha_ref.families.aiter.plans.stages import hsa_folder
from fmha_ref.families.plans.owners import AttentionPlan
from fmha_ref.families.plans.stages import Binary, PlanRequest, RealPass, RealStage, find_binary
from fmha_ref.gpu.plan import Bases
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, DoesNotBuild, NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors, logical_shapes
from fmha_ref.tiles import host
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.memory import AttentionMemory

_MERGE_NOTE = "The splits are merged in plain float32, and not by AITER's own kernel."
_THREADS = 256
_SLOT = 16  # bytes that each argument takes

# The objects of pa/ name their arguments, of which `mtp` came with ROCm/aiter#3211.
_PA_NAMES = {
    **{"O": "*o", "Q": "*q", "K": "*k", "V": "*v", "BT": "*block_table", "CL": "*seqlens_k", "QTP": "*qo_indptr"},
    **{"KQ": "*k_cache_scale", "VQ": "*v_cache_scale", "sclg": "scale_log2", "mblk": "table_stride"},
    **{"batch": "kv_heads", "Qs": "q.row", "Bs": "k.page", "KVs": "k.head", "mtp": "later_tokens", "GQA": "group"},
}
_PA = Abi(
    """*o *q *k *v *block_table *seqlens_k *k_cache_scale *v_cache_scale scale_log2 table_stride kv_heads q.row k.page
    k.head later_tokens group *qo_indptr""",
    _PA_NAMES,
)
# The others read more than they declare, and under wrong names. Their structs have only grown at the end.
_PERSISTENT_PA = """*o *q *k *v *kv_page_indices *seqlens_k *k_cache_scale *v_cache_scale scale_log2 kv_heads q.row
    k.page k.head later_tokens group *qo_indptr *kv_indptr *work_indptr *work_info_set *o_acc *lse_acc
    k_cache_scale.head k_cache_scale.page"""
_MLA_START = "*o_acc *lse_acc *q *k *kv_indptr *kv_page_indices *kv_last_page_lens scale mqa splits"
_MLA = f"""{_MLA_START} q_stride k.page log2_page_size *qo_indptr *split_table *final_o *q_descale *k_descale
    out_16_nosplit *lse *kv_indptr one zero"""
_MLA_V4 = f"""{_MLA_START} zero zero log2_page_size *qo_indptr *split_table out_16_nosplit *q_rope *k_rope *sink
    *valid_splits counts_splits"""


def real_pass(request: PlanRequest, kernel: PagedObject) -> RealPass:
    """Find the object."""
    binary = find_binary("forward", request.arch, request.sources, partial(_path, request, kernel), kernel.row.symbol)
    compute_units = int(str(request.options.get("compute_units", 0)))
    return RealPass((RealStage("forward", binary),), make_plan=partial(_plan, kernel, binary, compute_units))


def _path(request: PlanRequest, kernel: PagedObject) -> Path:
    path = hsa_folder(request.sources, kernel.release).parent / kernel.path
    if path.is_file():
        return path
    if kernel.row.place:
        raise DoesNotBuild(f"{kernel.row.place} names {path}, which is not there")
    raise BadInput(f"AITER would load {path}, which is not there")


@dataclass(frozen=True, kw_only=True)
class PagedPlan(AttentionPlan):
    """The plan of one object, whose results the host may still have to merge."""

    owners: PagedOwners
    kernel: PagedObject = field(repr=False)

    def for_heads(self, heads: Selection) -> "PagedPlan":
        """The same plan, for a run in which only these heads' outputs must be written."""
        return replace(self, owners=replace(self.owners, heads=heads))

    def results(self) -> Tensors:
        """O, and LSE where AITER gives it. With an fp8 problem, a kernel's fp16 is widened."""
        memory = self.memory
        outputs = {name: memory[name].array.copy() for name in ("o", "lse") if name in memory}
        with ieee_mode(), np.errstate(all="ignore"):
            if self.kernel.is_persistent:
                self._merge_listed(outputs)
            elif self.owners.merged_splits is not None:
                self._merge_splits(outputs)
        if memory.problem.dtype == "fp8" and outputs["o"].dtype == np.float16:
            outputs["o"] = outputs["o"].astype(np.float32)
        return outputs

    def _merge_splits(self, outputs: Tensors) -> None:
        memory = self.memory
        problem = memory.problem
        counts = self.owners.splits_read()
        if self.kernel.row.folder == "mla":
            outputs["lse"] = np.zeros(logical_shapes(problem)["lse"], np.float32)
        for sequence in self.owners.heads.chosen_sequences(problem):
            job = Job(sequence.batch, range(problem.heads), range(sequence.seqlen_q))
            at = (slice(counts[job.batch]), *_index(problem, job))
            self._store(outputs, job, memory["o_acc"].array[at], memory["lse_acc"].array.mT[at])

    def _merge_listed(self, outputs: Tensors) -> None:
        parts: dict[Job, list[range]] = {}
        for jobs in self.owners.launch.jobs.values():
            for job in jobs:
                if job.parts and is_selected(job, self.owners.heads):
                    parts.setdefault(job._replace(parts=range(0)), []).append(job.parts)
        for job, rows in parts.items():
            at = np.array(rows)[..., None], heads_in_workspace(self.memory["o_acc"].layout, job)
            self._store(outputs, job, self.memory["o_acc"].array[at], self.memory["lse_acc"].array[at])

    def _store(self, outputs: Tensors, job: Job, o_parts: np.ndarray, lse_parts: np.ndarray) -> None:
        at = _index(self.memory.problem, job)
        outputs["o"][at], lse = splits.merged(o_parts, lse_parts)
        if "lse" in outputs:
            outputs["lse"].mT[at] = lse


def _index(problem: Problem, job: Job) -> tuple[int | slice, ...]:
    """A job's rows and heads in O."""
    first = problem.starts_q[job.batch] if problem.starts_q else 0
    at = slice(first + job.rows.start, first + job.rows.stop), slice(job.heads.start, job.heads.stop)
    return at if problem.varlen else (job.batch, *at)


def _plan(kernel: PagedObject, binary: Binary, compute_units: int, pipeline: Forward, case: Case) -> PagedPlan:
    problem = case.problem
    work = splits.persistent_work(problem, kernel, compute_units) if kernel.is_persistent else []
    grid, jobs = jobs_of_lists(problem, kernel, work) if work else jobs_on_grid(problem, kernel)
    partial_rows = max(job.parts.stop for each in jobs.values() for job in each)
    lists = _host_lists(problem, kernel, work)
    layouts = (*pipeline.layouts, *buffers.result_layouts(problem, kernel, partial_rows))
    for name, x in lists.items():
        layouts += (
            buffers.plain(name, x.dtype, Role.IN_PLACE if name == "valid_splits" else Role.INPUT, entry=x.size),
        )
    placement = buffers.kernel_placement(problem, layouts, case.placement)
    memory = host.lay_out(replace(pipeline, layouts=layouts), problem, placement, {})
    buffers.upload(memory, case, kernel)
    if "work_meta_data" in lists:
        lists["work_meta_data"][:2] = [memory[name].allocation.base for name in ("work_indptr", "work_info_set")]
    for name, x in lists.items():
        memory[name].array[...] = x.ravel()

    arguments = _arguments(kernel, binary)
    launch = PagedLaunch(
        stage="forward",
        code=binary.code,
        kernel=binary.symbol,
        grid=grid,
        block=(_THREADS, 1, 1),
        pack=partial(_pack, kernel, arguments, memory, _scalars(kernel, memory, case)),
        jobs=jobs,
        size_slack=arguments.slack,
        notes=(*kernel.notes, *arguments.notes, *[_MERGE_NOTE] * ("o_acc" in memory)),
    )
    merge = kernel.merge
    counts = None
    if merge and not merge.is_skipped:
        counts = tuple(splits.merged_splits(problem, merge, sequence) for sequence in problem.sequences)
    owners = PagedOwners(
        memory, pipeline.schedule, {"forward": launch}, Selection(), launch=launch, merged_splits=counts
    )
    return PagedPlan(memory, (launch,), owners=owners, pipeline=pipeline, tables=(), kernel=kernel)


def _host_lists(problem: Problem, kernel: PagedObject, work: list[list[WorkItem]]) -> Tensors:
    assert problem.paging
    lists: dict[str, object] = {"qo_indptr": np.cumsum([0, *problem.seqlens_q])}
    pages = np.array(splits.page_counts(problem))
    is_mla = kernel.row.folder != "pa"
    if is_mla or work:
        lists["kv_indptr"] = np.cumsum([0, *pages])
    if not is_mla:
        lists["seqlens_k"] = problem.seqlens_k
    else:
        lists["kv_last_page_lens"] = problem.seqlens_k - (pages - 1) * problem.paging.page_size
    if kernel.merge:
        lists["num_kv_splits_indptr"] = np.arange(problem.batch + 1) * kernel.merge.splits
    if kernel.merge and kernel.row.folder == "mla_v4":
        lists["valid_splits"] = [kernel.merge.splits] * problem.batch
    if work:
        lists["work_indptr"] = np.cumsum([0, *map(len, work)])
        lists["work_info_set"] = [item for items in work for item in items]
    arrays = {name: np.array(values, np.int32) for name, values in lists.items()}
    return arrays | ({"work_meta_data": np.zeros(10, np.uint64)} if is_mla and work else {})


def _arguments(kernel: PagedObject, binary: Binary) -> Arguments:
    if kernel.row.folder == "pa" and not kernel.is_persistent:
        return _PA.for_kernel(binary.code, binary.symbol)
    fields = {"pa": _PERSISTENT_PA, "mla": _MLA, "mla_v4": _MLA_V4}[kernel.row.folder].split()
    declared = binary.code.kernel(binary.symbol).explicit_bytes
    size = max(_SLOT * len(fields), declared)
    return Arguments({_SLOT * number: name for number, name in enumerate(fields)}, size, size - declared)


def _scalars(kernel: PagedObject, memory: AttentionMemory, case: Case) -> dict[str, int | float]:
    problem = case.problem
    assert problem.paging
    if kernel.launch is None:
        return {
            "scale_log2": float(np.float32(math.log2(math.e))) / float(np.sqrt(np.float32(problem.hdim_q))),
            "table_stride": byte_stride(memory, "block_table", "batch") // 4,
            "kv_heads": problem.kv_heads,
            "later_tokens": problem.host_seqlen_q - 1,
            "group": problem.group,
        }
    scale = problem.softmax_scale
    if problem.dtype == "fp8" and memory["q"].itemsize > 1:  # A wide Q has no descale.
        scale *= float(case.tensors["q_descale"][0])
    count = kernel.merge.splits if kernel.merge else 1
    tokens = 1 if kernel.row.says("prefill") else problem.host_seqlen_q
    return {
        "scale": float(scale),
        "mqa": kernel.launch.mqa,
        "splits": count,
        "q_stride": tokens * kernel.heads * problem.hdim_q * memory["q"].itemsize,
        "log2_page_size": problem.paging.page_size.bit_length() - 1,
        "out_16_nosplit": kernel.launch.out_16_nosplit,
        "counts_splits": int(count > 1),
        "zero": 0,
        "one": 1,
    }


def _pack(
    kernel: PagedObject, arguments: Arguments, memory: AttentionMemory, scalars: dict[str, int | float], bases: Bases
) -> bytes:
    if "work_meta_data" in memory and bases["work_indptr"] != memory["work_indptr"].allocation.base:
        raise NotModelled(f"{kernel.name} follows addresses that are stored in memory, so it runs on the emulator only")
    others = {
        "o_acc": bases["o"],  # if the merge is skipped
        "final_o": bases["o"] if kernel.launch and kernel.launch.passes_o else 0,
        "split_table": bases.get("work_meta_data") or bases.get("num_kv_splits_indptr", 0),
    }
    return arguments.pack(memory, scalars, {**others, **bases})
