"""Finds AITER's objects, and launches them as AITER's host does."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.aiter.plans.abi import byte_stride
from fmha_ref.families.aiter.plans.hosts import HostLaunch, host_launches
from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.aiter.v3.layouts import total_lengths
from fmha_ref.families.aiter.v3.objects import BackwardObject, V3Object
from fmha_ref.families.ck.instances import ROWS_1D
from fmha_ref.families.ck.plans.build import CompileUnit
from fmha_ref.families.ck.plans.stages import CkStage, ck_tree
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.sources import Sources, find_in_checkout
from fmha_ref.families.plans.stages import Binary, LaunchPlans, PlanRequest, RealPass, RealStage, find_binary
from fmha_ref.families.plans.wheel import not_in_wheel, wheel_aiter
from fmha_ref.gpu.plan import Bases
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, ceil_div, length_tensors, round_up
from fmha_ref.tiles.tensors import AttentionMemory


def hsa_folder(sources: Sources, release: AiterRelease) -> Path:
    """AITER's folder of code objects: in the user's checkout, or else in the pinned wheel."""
    if sources.aiter_root is not None:
        return find_in_checkout(sources.aiter_root, (".", "aiter_meta"), "hsa", "--aiter-root") / "hsa"
    if not release.in_wheel:
        raise not_in_wheel("AITER objects", release.name, "--aiter-root")
    return wheel_aiter() / "hsa"


def _all_stages(request: PlanRequest, kernel: V3Object) -> RealPass:
    if request.options["addressing"] == "repaired" and not request.sources.code_objects:
        raise BadInput("addressing=repaired mends the model only. To run an object that is mended, give --code-object")
    own = own_stages(request, kernel)
    if not isinstance(kernel, BackwardObject) or kernel.release.own_dot_do_o_and_convert_dq:
        return own
    stages = [_ck_stage("dot_do_o", request, kernel), *own.stages]
    if kernel.atomic_bits == 32:
        stages.append(_ck_stage("convert_dq", request, kernel))
    return replace(own, stages=tuple(stages))


PLANS = LaunchPlans(stages=_all_stages, features=("varlen", "padded_varlen", "window", "unequal_hdims"))


def own_stages(request: PlanRequest, kernel: V3Object) -> RealPass:
    """The stages that run AITER's own objects, without any that a release takes from CK."""
    stages = []
    for stage, host in host_launches(kernel, request.direction, request.problem).items():
        shipped = partial(_shipped_path, request, kernel.release, host.file)
        binary = find_binary(stage, request.arch, request.sources, shipped)
        stages.append(RealStage(stage, binary, partial(_launch, stage, host, binary)))
    return RealPass(tuple(stages), _tables(request.problem))


def _shipped_path(request: PlanRequest, release: AiterRelease, file: str) -> Path:
    path = hsa_folder(request.sources, release) / request.arch / file
    if not path.is_file():
        raise BadInput(f"AITER would load {path}, which is not there. Is this checkout of the kernel spec's version?")
    return path


def _tables(problem: Problem) -> Tensors:
    """In group mode, the first row of each sequence, and the running sums of their lengths."""
    if not problem.varlen:
        return {}
    lengths = {"cu_lengths_q": problem.seqlens_q, "cu_lengths_k": problem.seqlens_k}
    return length_tensors(problem) | {name: np.cumsum([0, *x], dtype=np.int32) for name, x in lengths.items()}


def _ck_stage(stage: str, request: PlanRequest, kernel: BackwardObject) -> RealStage:
    """The instance of CK that AITER's dispatcher names. At head dims 64 and 128 it pads only where it must."""
    problem = request.problem
    is_first = stage == "dot_do_o"
    hdim = problem.hdim_v if is_first else problem.hdim_q
    size = next(size for size in (64, 128, 256) if hdim <= size)
    padded = "s" if kernel.group or size == 256 or problem.max_seqlen_q % ROWS_1D else ""
    if hdim != size:
        padded += "dv" if is_first else "d"
    words = [
        f"fmha_bwd_{stage}_d{size}_{problem.dtype}",
        f"b{ROWS_1D}" if is_first else f"b{ROWS_1D}x0",
        "group_o2" if kernel.group else "batch_o2",
        f"p{padded}" if padded else "npad",
    ]
    if not is_first:
        words.append("ndeterministic")
    instance = CompileUnit(name="_".join(words), stage=stage, arch=kernel.arch)
    tree = ck_tree(request.sources, kernel.release.ck)
    return CkStage(tree, instance, request.sources, GPUS[kernel.arch].compute_units).stage


def _launch(stage: str, host: HostLaunch, binary: Binary, memory: AttentionMemory) -> AttentionLaunch:
    problem = memory.problem
    # In group mode the forward has a workgroup for every tile of the total, and those past a sequence return at once.
    lengths = {"forward": total_lengths(problem)[0], "dq_dk_dv": problem.host_seqlen_k}
    tiles = ceil_div(lengths.get(stage, problem.host_seqlen_q), host.tile)
    extents = {"tile": ceil_div(tiles, 2) if host.paired else tiles, "head": problem.heads, "batch": problem.batch}
    x, y, z = (extents[axis] for axis in host.axes)
    scalars = _scalars(host, memory)

    def pack(bases: Bases) -> bytes:
        # Without a workspace, the atomics go to dq.
        return host.abi.pack(memory, scalars, {"dq_acc": bases.get("dq", 0), **bases})

    return AttentionLaunch(
        stage=stage,
        code=binary.code,
        kernel=binary.symbol,
        grid=(x, y, z),
        block=(host.threads, 1, 1),
        pack=pack,
        axes=host.axes,
        remapped=host.remapped,
        paired_tiles=tiles if host.paired else 0,
        passes_on="k" if stage == "dq_dk_dv" and host.paired and tiles > 2 else None,
        size_slack=host.abi.slack,
    )


def _scalars(host: HostLaunch, memory: AttentionMemory) -> dict[str, int | float]:
    """The value of every scalar that a struct in abi.py names."""
    problem = memory.problem
    seqlen_q, seqlen_k = total_lengths(problem)
    has_16_bit_atomics = "dq_acc" not in memory or memory["dq_acc"].itemsize == 2
    mask_x, mask_y = _window_corner(problem) if problem.windowed else (0, 0)
    return {
        "scale": problem.softmax_scale,
        "log2e": math.log2(math.e),
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_k,
        "max_seqlen_dq": round_up(problem.host_seqlen_q, 16 if has_16_bit_atomics else 1),
        "hdim_q": problem.hdim_q,
        "hdim_v": problem.hdim_v,
        "heads": problem.heads,
        "group": problem.group,
        "option": host.option,
        "store_lse": 1,
        "q_tile_stride": host.tile * byte_stride(memory, "q", "row"),
        "k_tile_stride": host.tile * byte_stride(memory, "k", "row"),
        "dq_acc_batch_stride": byte_stride(memory, "dq_acc", "batch") if problem.batch > 1 else 0,
        "dq_tile_stride": host.tile * byte_stride(memory, "dq", "row"),
        "mask_x": mask_x,
        "mask_y": mask_y,
    }


def _window_corner(problem: Problem) -> tuple[int, int]:
    """CK's x and y of a window: how many keys the first row sees, and how many rows see the first key."""
    seqlen_q, seqlen_k = total_lengths(problem)
    bottom_right = problem.mask == "bottom_right"
    left, right = problem.window
    if left < 0:
        left = (seqlen_k if bottom_right else seqlen_q) - 1
    if right < 0:
        right = (seqlen_q if bottom_right else seqlen_k) - 1
    shift = seqlen_k - seqlen_q if bottom_right else 0
    return 1 + right + shift, 1 + left - shift
