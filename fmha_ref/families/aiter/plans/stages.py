"""AITER's v3 objects as launches."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.aiter.plans.abi import Abi
from fmha_ref.families.aiter.plans.hosts import Host, backward_hosts, forward_host, gfx1250_hosts
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.families.ck.instances import ROWS_1D
from fmha_ref.families.ck.plans.build import Instance
from fmha_ref.families.ck.plans.stages import CkStage, ck_tree
from fmha_ref.families.kernel import Direction
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.sources import STAGES, Sources
from fmha_ref.families.plans.stages import Binary, Stage, Stages, find_binary
from fmha_ref.gpu.plan import Bases
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, ceil_div, length_tensors, round_up
from fmha_ref.tiles.tensors import AttentionMemory

_GFX1250_ROW_STAGES = {"dot_do_o": "odo", "convert_dq": "dq_convert"}


def aiter_stages(instance: Any, direction: Direction, arch: str, problem: Problem, sources: Sources) -> Stages:
    own = own_stages(instance, direction, arch, problem, sources)
    if not isinstance(instance, BackwardObject) or instance.release.own_dot_do_o_and_convert_dq:
        return own
    first = _ck_stage("dot_do_o", instance, problem, sources)
    last = (_ck_stage("convert_dq", instance, problem, sources),) if instance.atomic_bits == 32 else ()
    return replace(own, stages=(first, *own.stages, *last))


def own_stages(instance: Any, direction: Direction, arch: str, problem: Problem, sources: Sources) -> Stages:
    """The stages that run AITER's objects."""
    files: dict[str, str | None]
    if isinstance(instance, ForwardObject):
        hosts, files = {"forward": forward_host(instance, problem)}, {"forward": instance.name}
    elif isinstance(instance, BackwardObject):
        hosts = backward_hosts(instance)
        files = {"dot_do_o": instance.dot_do_o, "dq_dk_dv": instance.name, "convert_dq": instance.convert_dq}
    else:
        others = {stage: f"fmha_v3_bwd/bwd_hd128_{kind}_bf16.co" for stage, kind in _GFX1250_ROW_STAGES.items()}
        hosts, files = gfx1250_hosts(problem), {stage: others.get(stage, instance.name) for stage in STAGES[direction]}

    def stage(kind: str, file: str) -> Stage:
        release = instance.release
        binary = find_binary(
            kind, arch, sources, lambda: _shipped(sources.hsa(release.name, release.in_wheel) / arch / file)
        )
        return Stage(kind, binary, partial(_launch, kind, hosts[kind], binary))

    return Stages(tuple(stage(kind, file) for kind, file in files.items() if file), _tables(problem))


def _tables(problem: Problem) -> Tensors:
    if not problem.varlen:
        return {}
    lengths = {"cu_lengths_q": problem.seqlens_q, "cu_lengths_k": problem.seqlens_k}
    return length_tensors(problem) | {name: np.cumsum([0, *x], dtype=np.int32) for name, x in lengths.items()}


def _shipped(path: Path) -> Path:
    if not path.is_file():
        raise BadInput(f"AITER would load {path}, which is not there. Is this checkout of the kernel spec's version?")
    return path


def _ck_stage(stage: str, kernel: BackwardObject, problem: Problem, sources: Sources) -> Stage:
    """The instance that the 2025 dispatcher names. At head dims 64 and 128 it pads only where the problem needs it."""
    hdim, columns = (problem.hdim_v, "dv") if stage == "dot_do_o" else (problem.hdim_q, "d")
    size = next(size for size in (64, 128, 256) if hdim <= size)
    pad = "s" * bool(kernel.group or size == 256 or problem.max_seqlen_q % ROWS_1D) + columns * (hdim != size)
    tile, kind = (ROWS_1D, "") if stage == "dot_do_o" else (f"{ROWS_1D}x0", "_ndeterministic")
    mode = "group" if kernel.group else "batch"
    name = f"fmha_bwd_{stage}_d{size}_{problem.dtype}_b{tile}_{mode}_o2_{f'p{pad}' if pad else 'npad'}{kind}"
    instance = Instance(name=name, stage=stage, arch=kernel.arch)
    return CkStage(ck_tree(sources, kernel.release.ck), instance, sources, GPUS[kernel.arch].compute_units).stage


def _launch(stage: str, host: Host, binary: Binary, memory: AttentionMemory) -> AttentionLaunch:
    p = memory.problem
    # In group mode the forward has a workgroup for every tile of the total, and those past a sequence return at once.
    tiles = ceil_div({"forward": _lengths(p)[0], "dq_dk_dv": p.host_seqlen_k}.get(stage, p.host_seqlen_q), host.tile)
    extents = {"tile": ceil_div(tiles, 2) if host.paired else tiles, "head": p.heads, "batch": p.batch}
    x, y, z = (extents[axis] for axis in host.axes)
    return AttentionLaunch(
        stage=stage,
        code=binary.code,
        kernel=binary.kernel,
        grid=(x, y, z),
        block=(host.threads, 1, 1),
        pack=partial(_pack, host.abi, memory, _scalars(host, memory)),
        axes=host.axes,
        remapped=host.remapped,
        paired_tiles=tiles if host.paired else 0,
        passes_on="k" if stage == "dq_dk_dv" and host.paired and tiles > 2 else None,
        size_slack=host.abi.slack,
    )


def _lengths(p: Problem) -> tuple[int, int]:
    """The host's seqlen_q and seqlen_k: in group mode, the totals."""
    return (p.starts_q[-1], p.starts_k[-1]) if p.starts_q and p.starts_k else (p.max_seqlen_q, p.max_seqlen_k)


def _pack(abi: Abi, memory: AttentionMemory, scalars: dict[str, int | float], bases: Bases) -> bytes:
    """Without a workspace the atomics go to dq."""
    return abi.pack(memory, scalars, {"dq_acc": bases.get("dq", 0), **bases})


def _scalars(host: Host, memory: AttentionMemory) -> dict[str, int | float]:
    def stride(name: str, axis: str) -> int:
        return memory[name].layout.stride(axis) * memory[name].itemsize if name in memory else 0

    p = memory.problem
    seqlen_q, seqlen_k = _lengths(p)
    halves = "dq_acc" not in memory or memory["dq_acc"].itemsize == 2
    shift = seqlen_k - seqlen_q if p.mask == "bottom_right" else 0
    unbounded = (seqlen_k - 1, seqlen_q - 1) if p.mask == "bottom_right" else (seqlen_q - 1, seqlen_k - 1)
    left, right = (side if side >= 0 else most for side, most in zip(p.window, unbounded, strict=True))
    return {
        "scale": p.softmax_scale,
        "log2e": math.log2(math.e),
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_k,
        "max_seqlen_dq": round_up(p.host_seqlen_q, 16 if halves else 1),
        "hdim_q": p.hdim_q,
        "hdim_v": p.hdim_v,
        "heads": p.heads,
        "group": p.group,
        "option": host.option,
        "store_lse": 1,
        "q_tile_stride": host.tile * stride("q", "row"),
        "k_tile_stride": host.tile * stride("k", "row"),
        "dq_acc_batch_stride": stride("dq_acc", "batch") if p.batch > 1 else 0,
        "dq_tile_stride": host.tile * stride("dq", "row"),
        "mask_x": (1 + right + shift) * p.windowed,
        "mask_y": (1 + left - shift) * p.windowed,
    }
