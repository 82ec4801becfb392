"""Which of CK's three kernels for paged KV a call gets.

CK leaves that to its callers, and they agree wherever more than one of them takes a call:

- AITER's mha_varlen_fwd, and flash-attention's mha_varlen_fwd and mha_fwd_kvcache, call fmha_fwd_splitkv. Unless they
  are given a number of splits, their heuristic gives 1. They take only pages of a multiple of 128 keys.
- CK's example runner takes the same pages. With one split it first tries fmha_fwd_pagedkv, which stores no LSE.
- AITER's mha_batch_prefill calls fmha_batch_prefill, which alone takes smaller pages.
"""

from dataclasses import replace

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import options, receipts
from fmha_ref.families.ck.conditions import no_kernel
from fmha_ref.families.ck.forward_dispatch import choose_forward
from fmha_ref.families.ck.instances import PAGED_FUNCTIONS, ForwardInstance, PrefillCache
from fmha_ref.families.ck.releases import FLASH_ATTN_FLAGS, CkRelease
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.paging import HOST_PAGE_STEP, Paging
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem

_EXAMPLE_RECEIPTS = (0, 1)
_INT32_MAX = 2**31 - 1


def choose_paged(spec: Spec, problem: Problem, placement: Placement) -> Choice[ForwardInstance]:
    """The instance of the kernel that the spec's `paged` names, or else of the one that upstream's hosts call."""
    assert problem.paging
    if "padded_varlen" in problem.features:
        return _none(spec, "its paged kernels take no gaps between the sequences of Q")
    if problem.paging.is_dense:
        _check_dense_cache(spec, problem.paging)
    if "paged" in spec.options:
        return _choose(spec, problem, placement, spec.choice("paged", PAGED_FUNCTIONS))
    if spec.options.keys() & {"kv_layout", "kv_table"}:  # Only a call of batch prefill states those.
        return _choose(spec, problem, placement, "batch_prefill")

    page_size = problem.paging.page_size
    receipt = receipts.flags_of(spec, "forward").receipt
    splits = options.splits_option(spec)
    is_flash_attention = receipt == FLASH_ATTN_FLAGS.receipt  # It builds no other paged kernel.
    kernels = []
    if page_size % HOST_PAGE_STEP == 0:
        runner_tries_pagedkv = receipt in _EXAMPLE_RECEIPTS and splits <= 1 and not spec.flag("lse", True)
        kernels += ["pagedkv", "splitkv"] if runner_tries_pagedkv else ["splitkv"]
    if splits <= 1 and not is_flash_attention:
        kernels.append("batch_prefill")
    steps = [] if "splitkv" in kernels else [f"fmha_fwd_splitkv's callers take only pages of n x {HOST_PAGE_STEP} keys"]
    for kernel in kernels:
        choice = _choose(spec, problem, placement, kernel)
        if choice.instance:
            return replace(choice, path=(*steps, *choice.path))
        steps.append(f"not {PAGED_FUNCTIONS[kernel]}: {choice.cause.removeprefix(no_kernel(spec, 'forward', ''))}")
    return replace(_none(spec, "; ".join(steps)), path=tuple(steps))


def _check_dense_cache(spec: Spec, paging: Paging) -> None:
    """A dense cache gets split-KV without pages. The paged instance stands in where it has the same key tiles."""
    if options.splits_option(spec) > 1:
        cause = "with several splits, which CK cuts elsewhere than in a paged cache"
    elif paging.page_size % HOST_PAGE_STEP:
        cause = f"if its rows are no multiple of {HOST_PAGE_STEP} keys"
    else:
        return
    raise NotModelled(
        f"a dense cache (cache_seqlens without block_table) is not modelled on CK {cause}. Give each sequence as a "
        "call without a cache, with k and v cut to its length, or use the drop-in flash_attn_with_kvcache"
    )


def _choose(spec: Spec, problem: Problem, placement: Placement, kernel: str) -> Choice[ForwardInstance]:
    splits = options.splits_option(spec)
    if kernel != "splitkv" and splits > 1:
        raise BadInput(f"paged={kernel} does not split the keys; leave out splits={splits}, or use paged=splitkv")
    spec = spec.with_options(splits=max(splits, 1) if kernel == "splitkv" else None)
    # These instances are generated without LSE only.
    lse = spec.flag("lse", kernel != "pagedkv") and problem.dtype != "fp8"
    choice = choose_forward(spec, problem, lse=lse, paged=kernel)
    if choice.instance is None:
        return choice
    assert problem.paging
    if kernel == "batch_prefill":
        return _with_cache(spec, choice, problem, placement)
    if problem.paging.page_size % choice.instance.bn0:
        cause = f"a page of {problem.paging.page_size} keys does not hold whole key tiles of {choice.instance.bn0}"
        return replace(_none(spec, cause), path=choice.path)
    return choice


def _with_cache(
    spec: Spec, choice: Choice[ForwardInstance], problem: Problem, placement: Placement
) -> Choice[ForwardInstance]:
    """Batch prefill is compiled for one page size, layout, kind of table and way of loading."""
    instance = choice.require()
    release = instance.release
    assert problem.paging
    page_size = problem.paging.page_size
    is_large = _pool_bytes(problem, problem.paging, placement) > _INT32_MAX
    global_loads = release.page_offsets == "int64" and page_size < instance.bn0 and is_large
    layout = spec.choice("kv_layout", options.KV_LAYOUTS)
    cache = PrefillCache(page_size, layout, spec.choice("kv_table", options.KV_TABLES), global_loads)
    path = choice.path
    if cause := _cache_misfit(release, cache):
        return replace(_none(spec, cause), path=path)
    if global_loads:
        if spec.arch == "gfx90a":
            raise NotModelled("for small pages in a pool above 2 GiB, CK launches a kernel that gfx90a does not have")
        path += ("the pool is above 2 GiB and a tile spans pages, so it loads through 64-bit addresses",)
    if not problem.varlen:
        path += ("it is called in group mode only, so the batch is passed as sequences of one length",)
    return replace(choice, instance=replace(instance, cache=cache), path=path)


def _cache_misfit(release: CkRelease, cache: PrefillCache) -> str | None:
    if cache.page_size not in release.prefill_page_sizes:
        sizes = ", ".join(map(str, release.prefill_page_sizes))
        return f"{release} builds it for pages of {sizes} only, and not of {cache.page_size}"
    if cache.table == "vllm" and not release.prefill_names_its_cache:
        return f"{release} builds it for kv_table=sglang only"
    if cache.layout == "vectorized" and cache.page_size == 1:
        return "for pages of 1 it is built with kv_layout=linear only"
    return None


def _pool_bytes(problem: Problem, paging: Paging, placement: Placement) -> int:
    """What the dispatcher takes for the size of K."""
    strides = placement["k"].strides
    page_stride = strides[0] if strides else paging.page_size * problem.kv_heads * problem.hdim_q
    return paging.pages * page_stride * (1 if problem.dtype == "fp8" else 2)


def _none(spec: Spec, cause: str) -> Choice[ForwardInstance]:
    return Choice(None, cause=no_kernel(spec, "forward", cause))
