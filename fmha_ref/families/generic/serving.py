"""The choices of AITER's Triton kernels for a paged cache, as Triton 3.9 compiles them. A search tries these first.

Each has several forms, between which its caller's arguments decide. A dump does not hold those, so all are listed.
"""

from collections.abc import Iterator

from fmha_ref.arith.gpus import Gpu
from fmha_ref.families.generic.presets import Preset, choices_in
from fmha_ref.problem.paging import Paging
from fmha_ref.problem.problem import Problem

_MLA_SPLITS = (8, 16, 4, 2, 1, 32, 64, 3, 5, 6, 7, *range(9, 16))
_SEGMENTS = (16, 32, 64, 128, 8)
_MOST_UNROLLED = 8  # splits, in the loop of MLA's merge
_MOST_KEYS_UNSPLIT = 512  # in unified_attention


def serving_kernels(gpu: Gpu, problem: Problem) -> Iterator[Preset]:
    """Those that take the problem, with the likeliest first."""
    paging = problem.paging
    if paging is None or gpu.instruction_set not in ("CDNA3", "CDNA4"):
        return
    for choices in _on_cdna3(problem, paging):
        yield choices if gpu.instruction_set == "CDNA3" else _on_cdna4(choices)


def _on_cdna4(choices: Preset) -> Preset:
    """Its matrix instructions are twice as deep, and P stays in the lanes that hold the scores."""
    pv_order = "2x2x4" if choices["row_sum"].startswith("2x4") else "2x4x4"
    return choices | {"qk_order": "natural", "pv_order": "natural" if choices["block_n"] == "16" else pv_order}


def _on_cdna3(problem: Problem, paging: Paging) -> Iterator[Preset]:
    is_decode = problem.max_seqlen_q == 1
    if problem.hdim_q > problem.hdim_v and is_decode:
        yield from (_mla_decode(problem, splits) for splits in _MLA_SPLITS)
    elif problem.dtype != "fp8":
        if problem.hdim_q == problem.hdim_v:
            yield from _on_pages(problem, paging.page_size, is_decode)
        if not is_decode:
            yield _extend(problem)


def _on_pages(problem: Problem, page_size: int, is_decode: bool) -> Iterator[Preset]:
    """vLLM's kernels, most of which take one page as a tile."""
    page_is_tile = page_size in (16, 32, 64, 128, 256)
    if is_decode and page_is_tile:
        yield from _pa_decode(page_size)
    tiles = [page_size, 64] if is_decode and page_is_tile else [64]
    whole = [_unified(problem, tile, rows=128 if problem.max_seqlen_q >= 256 else 16) for tile in tiles]
    segmented = [_unified_in_segments(problem, page_size, count) for count in _SEGMENTS if page_is_tile]
    yield from segmented + whole if problem.max_seqlen_k > _MOST_KEYS_UNSPLIT else whole + segmented


def _row_sum(rows: int, keys: int) -> str:
    """Triton takes the 32 by 32 matrix instruction where it fits."""
    return "2x4.packed.far" if min(rows, keys) >= 32 else "4x4.packed.far"


def _unified(problem: Problem, block_n: int, rows: int = 16) -> Preset:
    """`unified_attention`. The heads of a group are rows of one tile."""
    row_sum = _row_sum(32 if problem.group > 16 else rows, block_n)
    choices = choices_in(f"block_n={block_n} exponent_fma=none row_sum={row_sum} divide=reciprocal")
    return choices | choices_in("log2e_at=scores tanh=ratio_base_2") if problem.softcap else choices


def _unified_in_segments(problem: Problem, page_size: int, segments: int) -> Preset:
    """Its merge has one wave for the fewest segments, and otherwise two. A lane holds four columns of O."""
    lanes = 4 if problem.hdim_v <= 64 else 2 if problem.hdim_v <= 128 else 1
    waves = "" if segments <= (16 if page_size == 16 else 8) else f"/2x{lanes}.far"
    choices = f"splits={segments} merge=undivided merge_fma=sum merge_o_sum={lanes}x1.near.far{waves} divide=exact"
    if segments >= 64:  # One lane's l is given to all.
        sum_of_l = "merge_l_sum=16x1.chain.far/8x16.near merge_l_fma=part"
    elif 2 * segments > problem.hdim_v:
        sum_of_l = "merge_l_sum=128x1.chain.far merge_l_fma=sum"
    else:
        sum_of_l = f"merge_l_sum=128x1.chain.far merge_l_fma={2 * segments}"
    return _unified(problem, page_size) | choices_in(f"{choices} {sum_of_l}")


def _pa_decode(page_size: int) -> Iterator[Preset]:
    """`paged_attention_decode` with GQA: its first version, and the second, with partitions."""
    choices = choices_in(f"block_n={page_size} scale_at=q log2e_at=exponent row_sum_type=narrow row_sum=4x4.packed.far")
    yield choices
    choices = choices | choices_in("split_keys=1024 split_o=cast merge=shares merge_fma=sum merge_o_sum=1x1.near.far")
    for join in ("packed", "near"):  # The compiler takes packed adds for some shapes.
        yield choices | choices_in(f"merge_l_fma=sum merge_l_sum=1x1.{join}.far")


def _extend(problem: Problem) -> Preset:
    """`extend_attention_fwd`, which is SGLang's prefill after a cached prefix."""
    return choices_in(
        f"""
        block_n={32 if problem.hdim_q > 192 else 64} walk=prefix_first qk_order=4x2x4 log2e_at=exponent
        exponent_fma=none row_sum=4x4.packed.far
        """
    )


def _mla_decode(problem: Problem, splits: int) -> Preset:
    """`decode_attention_fwd_grouped_rope`, which is SGLang's decode in two stages."""
    qk_order = "4x2x8" if problem.dtype == "fp8" else "4x2x4"
    return choices_in(
        f"""
        block_n=32 qk_first=rope qk_order={qk_order} log2e_at=exponent exponent_fma=none row_sum=4x4.packed.far
        splits={splits} split_keys=even merge=running merge_fma={"even_columns" if splits <= _MOST_UNROLLED else "sum"}
        """
    )
