"""AITER's v3 objects as launches."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fmha_ref.atomics.memory import Memory
from fmha_ref.gpu.aiter.hosts import Host, backward_hosts, forward_host
from fmha_ref.gpu.ck.build import Instance
from fmha_ref.gpu.ck.stages import CkStage, ck_tree
from fmha_ref.gpu.plan import Launch
from fmha_ref.gpu.sources import Sources
from fmha_ref.gpu.stages import Binary, Stage, Stages, find_binary
from fmha_ref.kernels.ck.instances import ROWS_1D
from fmha_ref.kernels.ck.targets import default_compute_units
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

__all__ = ["aiter_stages"]

_CAST_SUFFIXES = {"nearest_even": "_rtne", "nearest_away": "_rtna", "truncate": "_rtz"}


def aiter_stages(
    name: str, direction: str, arch: str, options: Mapping[str, Any], problem: Problem, sources: Sources
) -> Stages:
    """`name` is the main object's path under hsa/ARCH, and `options` are the resolved spec's."""
    version = options["version"]

    def stage(kind: str, host: Host, file: str) -> Stage:
        binary = find_binary(kind, arch, sources, lambda: _shipped(sources.hsa(version) / arch / file))
        return Stage(kind, binary, partial(_launch, kind, host, binary))

    if direction == "forward":
        return Stages((stage("forward", forward_host(arch, version, problem), name),))
    hosts, size = backward_hosts(arch, version, problem, name), 64 if problem.hdim_q <= 64 else 128
    main = stage("dq_dk_dv", hosts["dq_dk_dv"], name)
    if version == 2025:
        first, last = _ck_stages(arch, size, problem, sources)
    else:
        start = f"fmha_v3_bwd/bwd_hd{size}"
        cast = _CAST_SUFFIXES[options["bf16_cast"]] if arch == "gfx942" and problem.dtype == "bf16" else ""
        first = stage("dot_do_o", hosts["dot_do_o"], f"{start}_odo_{problem.dtype}.co")
        last = stage("convert_dq", hosts["convert_dq"], f"{start}_dq_convert_{problem.dtype}{cast}.co")
    return Stages((first, main, last))


def _shipped(path: Path) -> Path:
    if not path.is_file():
        raise BadInput(f"AITER would load {path}, which is not there. Is this checkout of the kernel spec's version?")
    return path


def _ck_stages(arch: str, size: int, problem: Problem, sources: Sources) -> tuple[Stage, Stage]:
    """The instances that the 2025 dispatcher names: padded only where the problem needs it."""
    tree, rows = ck_tree(sources, 2025), "s" if problem.max_seqlen_q % ROWS_1D else ""
    pads = [rows + columns * (problem.hdim_q != size) for columns in ("dv", "d")]
    dot_pad, convert_pad = (f"p{pad}" if pad else "npad" for pad in pads)
    kind = f"d{size}_{problem.dtype}_b{ROWS_1D}"
    names = {
        "dot_do_o": f"fmha_bwd_dot_do_o_{kind}_batch_o2_{dot_pad}",
        "convert_dq": f"fmha_bwd_convert_dq_{kind}x0_batch_o2_{convert_pad}_ndeterministic",
    }
    first, last = (
        CkStage(tree, Instance(name=name, stage=stage, arch=arch), sources, default_compute_units(arch)).stage
        for stage, name in names.items()
    )
    return first, last


def _launch(stage: str, host: Host, binary: Binary, memory: Memory) -> Launch:
    p = memory.problem
    tiles = ceil_div(p.max_seqlen_k if stage == "dq_dk_dv" else p.max_seqlen_q, host.tile)
    extents = {"tile": ceil_div(tiles, 2) if host.paired else tiles, "head": p.heads, "batch": p.batch}
    x, y, z = (extents[axis] for axis in host.axes)
    return Launch(
        stage=stage,
        code=binary.code,
        kernel=binary.kernel,
        grid=(x, y, z),
        block=(host.threads, 1, 1),
        pack=partial(host.abi.pack, memory, _scalars(host, memory)),
        axes=host.axes,
        remapped=host.remapped,
        paired_tiles=tiles if host.paired else 0,
        size_slack=host.abi.slack,
    )


def _scalars(host: Host, memory: Memory) -> dict[str, int | float]:
    def stride(name: str, axis: str) -> int:
        return memory[name].layout.stride(axis) * memory[name].itemsize if name in memory else 0

    p = memory.problem
    return {
        "scale": p.softmax_scale,
        "log2e": math.log2(math.e),
        "seqlen_q": p.max_seqlen_q,
        "seqlen_k": p.max_seqlen_k,
        "max_seqlen_dq": p.max_seqlen_q,
        "hdim_q": p.hdim_q,
        "hdim_v": p.hdim_v,
        "heads": p.heads,
        "group": p.group,
        "option": host.option,
        "store_lse": 1,
        "q_tile_stride": host.tile * stride("q", "row"),
        "k_tile_stride": host.tile * stride("k", "row"),
        "dq_acc_batch_stride": stride("dq_acc", "batch") if p.batch > 1 else 0,
        "mask_x": 0,
        "mask_y": 0,
    }
