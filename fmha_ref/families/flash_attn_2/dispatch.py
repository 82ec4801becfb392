"""Which of FlashAttention-2's kernels runs: its tile by head dim, and its number of key splits."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.choice import Choice
from fmha_ref.families.interface import Request
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

_MOST_SPLITS = 128

# The query rows and the keys of each kernel's tile, by head dim.
_FORWARD_TILES = {32: (128, 128), 64: (128, 128), 96: (128, 64), 128: (128, 64), 192: (128, 64), 256: (64, 64)}
_SPLIT_KV_TILES = {32: (64, 256), 64: (64, 256), 96: (64, 128), 128: (64, 128), 192: (64, 64), 256: (64, 64)}
_BACKWARD_TILES = {32: (128, 128), 64: (128, 128), 96: (64, 128), 128: (64, 128), 192: (64, 64), 256: (64, 64)}


@dataclass(frozen=True)
class FlashKernel:
    """One of FlashAttention-2's kernels, and what its launch takes from the GPU."""

    kernel: str
    hdim: int
    rows: int
    keys: int
    multiprocessors: int
    splits: int = 1

    @property
    def name(self) -> str:
        """The kernel's name in the source, with its tile. Its evidence is looked up by this name."""
        splits = f", splits={self.splits}" if self.splits > 1 else ""
        return f"{self.kernel}(d={self.hdim}, M={self.rows}, N={self.keys}{splits})"


def choose(request: Request) -> Choice[FlashKernel]:
    """The kernel of the smallest head dim that fits. A forward may also split its keys."""
    spec = request.spec
    problem = request.problem
    if spec.arch != "sm90":
        raise NotModelled(f"flash_attn_2 is modelled on sm90 only, not on {spec.arch}")
    if cause := _refusal(problem):
        return Choice(None, cause=f"FlashAttention-2 {cause}")
    hdim = min(size for size in _FORWARD_TILES if size >= problem.hdim_q)
    units = spec.integer("compute_units", GPUS[spec.arch].compute_units)
    padding = f"head dim {problem.hdim_q} takes the kernel for head dims up to {hdim}"
    if request.direction == "backward":
        instance = FlashKernel("flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel", hdim, *_BACKWARD_TILES[hdim], units)
        return Choice(instance, path=(padding,))
    if _folds_heads(problem) and 0 in problem.seqlens_q:  # Dao-AILab/flash-attention#1537
        cause = (
            "FlashAttention-2's host raises an error: with max_seqlen_q = 1 and grouped heads it reshapes q as one row "
            "for each sequence, and a sequence here has none. Leave out the empty ones, or give max_seqlen_q = 2"
        )
        return Choice(None, cause=cause)
    splits = _split_count(problem, *_SPLIT_KV_TILES[hdim], units)
    path = (padding, f"{splits} key split{'s' * (splits > 1)} on {units} multiprocessors")
    if splits > 1:
        return Choice(FlashKernel("flash_fwd_splitkv_kernel", hdim, *_SPLIT_KV_TILES[hdim], units, splits), path=path)
    return Choice(FlashKernel("flash_fwd_kernel", hdim, *_FORWARD_TILES[hdim], units), path=path)


def _refusal(problem: Problem) -> str | None:
    if problem.dtype not in ("fp16", "bf16"):
        return f"takes fp16 and bf16, not {problem.dtype}"
    if problem.hdim_q > max(_FORWARD_TILES):
        return f"takes head dims up to {max(_FORWARD_TILES)}, not {problem.hdim_q}"
    if problem.hdim_q != problem.hdim_v:
        return f"needs equal head dims, not {problem.hdim_q} and {problem.hdim_v}"
    if problem.mask == "top_left" and problem.seqlens_q != problem.seqlens_k:
        return "has no top_left mask: its causal mask is bottom_right"
    return "takes no bias tensor" if problem.bias else None


def _folds_heads(problem: Problem) -> bool:
    """Whether the forward's host turns the heads of each group into query rows."""
    return problem.host_seqlen_q == 1 and problem.group > 1 and not problem.features & {"alibi", "dropout", "window"}


def _split_count(problem: Problem, rows: int, keys: int, multiprocessors: int) -> int:
    """Into how many parts the forward splits the keys. So a head's bits depend on the batch size and on the GPU.

    A launch that would fill less than 80% of the GPU is split, into the fewest parts that use it 85% as well as the
    best count does. Group mode splits only when max_seqlen_q is 1 and heads are grouped.
    """
    heads = problem.heads
    seqlen_q = problem.host_seqlen_q
    if _folds_heads(problem):
        heads = problem.kv_heads
        seqlen_q = problem.group
    elif problem.varlen:
        return 1
    workgroups = problem.batch * heads * ceil_div(seqlen_q, rows)
    slots = 2 * multiprocessors
    key_tiles = ceil_div(problem.host_seqlen_k, keys)
    if workgroups >= np.float32(0.8) * slots or not workgroups or not key_tiles:
        return 1
    efficiency = {}
    for splits in range(1, min(_MOST_SPLITS, slots, key_tiles) + 1):
        if splits == 1 or ceil_div(key_tiles, splits) != ceil_div(key_tiles, splits - 1):
            waves = np.float32(workgroups * splits) / np.float32(slots)
            efficiency[splits] = float(waves / np.ceil(waves))
    return next(splits for splits, share in efficiency.items() if share >= 0.85 * max(efficiency.values()))
