"""Which of FlashAttention-2's kernels runs: its tile by head dim, and its number of key splits."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.families.choice import Choice
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

H100_MULTIPROCESSORS = 132
MOST_SPLITS = 128

# For each kernel head dim, rows x keys of the forward, the split-KV forward and the backward.
_TILES = {
    32: ((128, 128), (64, 256), (128, 128)),
    64: ((128, 128), (64, 256), (128, 128)),
    96: ((128, 64), (64, 128), (64, 128)),
    128: ((128, 64), (64, 128), (64, 128)),
    192: ((128, 64), (64, 64), (64, 64)),
    256: ((64, 64), (64, 64), (64, 64)),
}


@dataclass(frozen=True)
class Instance:
    kernel: str
    hdim: int
    rows: int
    keys: int
    multiprocessors: int
    splits: int = 1

    @property
    def name(self) -> str:
        splits = f", splits={self.splits}" if self.splits > 1 else ""
        return f"{self.kernel}(d={self.hdim}, M={self.rows}, N={self.keys}{splits})"


def choose(spec: Spec, problem: Problem, direction: str) -> Choice[Instance]:
    if spec.arch != "sm90":
        raise NotModelled(f"flash_attn_2 is modelled on sm90 only, not on {spec.arch}")
    if cause := _refusal(problem):
        return Choice(None, cause=f"FlashAttention-2 {cause}")
    hdim = min(size for size in _TILES if size >= problem.hdim_q)
    forward, split, backward = _TILES[hdim]
    units, path = (
        spec.integer("compute_units", H100_MULTIPROCESSORS),
        (f"head dim {problem.hdim_q} is padded to {hdim}",),
    )
    if direction == "backward":
        return Choice(Instance("flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel", hdim, *backward, units), path=path)
    splits = split_count(problem, *split, units)
    path += (f"{splits} key split{'s' * (splits > 1)} on {units} multiprocessors",)  # type: ignore[assignment]
    kernel, tile = ("flash_fwd_splitkv_kernel", split) if splits > 1 else ("flash_fwd_kernel", forward)
    return Choice(Instance(kernel, hdim, *tile, units, splits), path=path)


def _refusal(problem: Problem) -> str | None:
    causes = {
        f"takes fp16 and bf16, not {problem.dtype}": problem.dtype not in ("fp16", "bf16"),
        f"takes head dims up to {max(_TILES)}, not {problem.hdim_q}": problem.hdim_q > max(_TILES),
        f"needs equal head dims, not {problem.hdim_q} and {problem.hdim_v}": problem.hdim_q != problem.hdim_v,
        "has no top_left mask: its causal mask is bottom_right": problem.mask == "top_left"
        and problem.seqlens_q != problem.seqlens_k,
        "takes no bias tensor": problem.bias,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def split_count(problem: Problem, rows: int, keys: int, multiprocessors: int) -> int:
    """The fewest splits that fill the GPU nearly as well as any number does. So the bits depend on the batch size."""
    heads, seqlen_q = problem.heads, problem.host_seqlen_q
    if seqlen_q == 1 and problem.group > 1:  # a group's heads become query rows
        heads, seqlen_q = problem.kv_heads, problem.group
    elif problem.varlen:
        return 1
    work, slots = problem.batch * heads * ceil_div(seqlen_q, rows), 2 * multiprocessors
    tiles = ceil_div(problem.host_seqlen_k, keys)
    if work >= np.float32(0.8) * slots or not work or not tiles:
        return 1
    efficiency = {}
    for n in range(1, min(MOST_SPLITS, slots, tiles) + 1):
        if n == 1 or ceil_div(tiles, n) != ceil_div(tiles, n - 1):
            waves = np.float32(work * n) / np.float32(slots)
            efficiency[n] = float(waves / np.ceil(waves))
    return next(n for n, share in efficiency.items() if share >= 0.85 * max(efficiency.values()))
