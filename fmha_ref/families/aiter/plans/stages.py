"""Finds AITER's objects, and launches them as AITER's host does."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.aiter.checkout import from_checkout, other_objects, source_folder
from fmha_ref.families.aiter.plans import abi
from fmha_ref.families.aiter.plans.abi import Abi, byte_stride
from fmha_ref.families.aiter.plans.deals import HeadsToDies, TilesToDies
from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.aiter.v3.arithmetic import ck_rounding
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject, Gfx1250Object, V3Object
from fmha_ref.families.choice import total_lengths
from fmha_ref.families.ck.backward_dispatch import row_instance
from fmha_ref.families.ck.plans.build import CompileUnit
from fmha_ref.families.ck.plans.stages import ck_stage, ck_tree
from fmha_ref.families.ck.tile_tables import backward_rows
from fmha_ref.families.kernel import Direction
from fmha_ref.families.plans.owners import AttentionLaunch, Deal
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import Binary, LaunchPlans, PlanRequest, RealPass, RealStage, find_binary
from fmha_ref.families.plans.wheel import not_in_wheel, wheel_aiter
from fmha_ref.gpu.plan import Bases
from fmha_ref.problem.errors import BadInput, DoesNotBuild, NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, ceil_div, length_tensors, round_up
from fmha_ref.tiles.memory import AttentionMemory

_LONG_SEQUENCE = 16384


@dataclass(frozen=True)
class HostLaunch:
    """How one stage is launched."""

    abi: Abi
    threads: int
    paired: bool = False  # workgroup x does tile x, then the x-th from the end
    axes: tuple[str, str, str] = ("tile", "head", "batch")  # what the grid's x, y and z count
    option: int = 0  # the forward's `s_opt`
    deal: Callable[[int], Deal] | None = None  # from the grid's count of tiles


def _host_launches(kernel: V3Object, direction: Direction, problem: Problem) -> dict[str, HostLaunch]:
    """By stage, the launches of AITER's own objects in one pass."""
    if isinstance(kernel, ForwardObject):
        return {"forward": _forward(kernel, problem)}
    if isinstance(kernel, BackwardObject):
        return _backward(kernel)
    if direction == "backward":
        return {
            "dot_do_o": HostLaunch(abi.ODO_GFX1250, 128),
            "dq_dk_dv": HostLaunch(abi.MAIN, 128, paired=problem.causal),
            "convert_dq": HostLaunch(abi.CONVERT, 128),
        }
    if problem.dtype == "mxfp8":
        return {"forward": HostLaunch(abi.FORWARD_GFX1250_MXFP8, 128, paired=problem.causal)}
    arguments = abi.FORWARD_GFX1250_GROUP if problem.varlen else abi.FORWARD_GFX1250
    return {"forward": HostLaunch(arguments, 128, paired=True, axes=("head", "tile", "batch"), option=7)}


def _forward(kernel: ForwardObject, problem: Problem) -> HostLaunch:
    arguments = abi.FORWARD_WITH_DESCALES if kernel.release.forward_takes_descales else abi.FORWARD
    threads = 256 if kernel.hdim_q == 192 else 512
    host = HostLaunch(arguments, threads, paired=kernel.paired, option=3)
    if (kernel.arch, kernel.hdim_q) == ("gfx942", 192):
        host = replace(host, axes=("head", "tile", "batch"), option=0)
    elif kernel.mask == "none" or (problem.heads % 8 == 0 and problem.max_seqlen_q <= _LONG_SEQUENCE):
        host = replace(host, option=5)
    if kernel.paired and not (kernel.group or kernel.native_fp8 or kernel.device == "mi308"):  # these ignore `option`
        host = replace(host, deal=HeadsToDies if host.option == 5 else TilesToDies)
    return replace(host, axes=("head", "batch", "tile")) if kernel.group else host


def _backward(kernel: BackwardObject) -> dict[str, HostLaunch]:
    hosts = {}
    if kernel.dot_do_o:
        arguments = abi.ODO if kernel.release.odo_reads_do_strides else abi.ODO_SHARED_STRIDES
        hosts["dot_do_o"] = HostLaunch(arguments, 256)
    hosts["dq_dk_dv"] = HostLaunch(_main_abi(kernel), 256, paired=kernel.paired)
    if kernel.convert_dq:
        arguments = abi.CONVERT if kernel.dot_do_o else abi.SHUFFLE  # dq_shuffle got these arguments when odo came
        hosts["convert_dq"] = HostLaunch(arguments, 256)
    return hosts


def _main_abi(kernel: BackwardObject) -> Abi:
    if kernel.release.one_backward_struct or kernel.native:
        return abi.MAIN
    if kernel.group:
        return abi.MAIN_GROUP
    if kernel.mask == "window":
        return abi.MAIN_WINDOW
    if kernel.pads_lengths:
        return abi.MAIN_PADDED
    return abi.MAIN_PADDED_HDIM if kernel.pads_hdim else abi.MAIN_UNPADDED


def hsa_folder(sources: Sources, release: AiterRelease) -> Path:
    """AITER's folder of code objects: in the user's checkout, or else in the pinned wheel."""
    if sources.aiter_root is not None:
        return source_folder(sources.aiter_root) / "hsa"
    if not release.in_wheel:
        raise not_in_wheel("AITER objects", release.name, "--aiter-root")
    return wheel_aiter() / "hsa"


def _all_stages(request: PlanRequest, kernel: V3Object) -> RealPass:
    if request.options["addressing"] == "repaired" and not request.sources.code_objects:
        raise BadInput("addressing=repaired mends the model only. To run an object that is mended, give --code-object")
    if request.problem.sink_logits and not isinstance(kernel, Gfx1250Object):
        raise NotModelled(f"{kernel.name} is not given the sink")
    own = own_stages(request, kernel)
    if not isinstance(kernel, BackwardObject) or kernel.dot_do_o:
        return own
    stages = [_ck_stage("dot_do_o", request, kernel), *own.stages]
    if kernel.atomic_bits == 32:
        stages.append(_ck_stage("convert_dq", request, kernel))
    return replace(own, stages=tuple(stages))


PLANS = LaunchPlans(
    stages=_all_stages,
    features=("varlen", "padded_varlen", "window", "unequal_hdims", "sink_logits"),
    from_checkout=from_checkout,
    other_objects=other_objects,
)


def own_stages(request: PlanRequest, kernel: V3Object) -> RealPass:
    """The stages that run AITER's own objects, without any that a release takes from CK."""
    stages = []
    for stage, host in _host_launches(kernel, request.direction, request.problem).items():
        shipped = partial(_shipped_path, request, kernel, stage)
        symbol = kernel.listed[stage].symbol if stage in kernel.listed else None
        binary = find_binary(stage, request.arch, request.sources, shipped, symbol)
        stages.append(RealStage(stage, binary, partial(_launch, stage, host, kernel.tile_of(stage), binary)))
    return RealPass(tuple(stages), _tables(request.problem))


def _shipped_path(request: PlanRequest, kernel: V3Object, stage: str) -> Path:
    path = hsa_folder(request.sources, kernel.release) / request.arch / kernel.files[stage]
    if path.is_file():
        return path
    if stage in kernel.listed:
        raise DoesNotBuild(f"{kernel.listed[stage].place} names {path}, which is not there")
    raise BadInput(f"AITER would load {path}, which is not there. Is this checkout of the kernel spec's version?")


def _tables(problem: Problem) -> Tensors:
    """In group mode, the first row of each sequence, and the running sums of their lengths."""
    if not problem.varlen:
        return {}
    lengths = {"cu_lengths_q": problem.seqlens_q, "cu_lengths_k": problem.seqlens_k}
    return length_tensors(problem) | {name: np.cumsum([0, *x], dtype=np.int32) for name, x in lengths.items()}


def _ck_stage(stage: str, request: PlanRequest, kernel: BackwardObject) -> RealStage:
    """The instance of CK that AITER's dispatcher names. At head dims 64 and 128 it pads only where it must."""
    problem = request.problem
    hdim = problem.hdim_v if stage == "dot_do_o" else problem.hdim_q
    size = next(size for size in (64, 128, 256) if hdim <= size)
    row = next(row for row in backward_rows(kernel.release.ck, "gfx9") if row.tile.hdim == size)
    pad = 0 if hdim == size else 8
    instance = row_instance(row, problem, pad, pad)
    if size == 256:
        instance = replace(instance, spad=True)
    unit = CompileUnit(
        name=getattr(instance, f"{stage}_name"), stage=stage, arch=kernel.arch, bf16_cast=ck_rounding(kernel).value
    )
    real = ck_stage(ck_tree(request.sources, kernel.release.ck), unit, request.sources, GPUS[kernel.arch].compute_units)
    return real._replace(launch=lambda memory: replace(real.launch(memory), tile_columns=size))


def _launch(stage: str, host: HostLaunch, tile: int, binary: Binary, memory: AttentionMemory) -> AttentionLaunch:
    problem = memory.problem
    # In group mode most forwards have a workgroup for every tile of the total. Those past a sequence return at once.
    rows = problem.host_seqlen_q if host.abi is abi.FORWARD_GFX1250_GROUP else total_lengths(problem)[0]
    lengths = {"forward": rows, "dq_dk_dv": problem.host_seqlen_k}
    tiles = ceil_div(lengths.get(stage, problem.host_seqlen_q), tile)
    extents = {"tile": ceil_div(tiles, 2) if host.paired else tiles, "head": problem.heads, "batch": problem.batch}
    x, y, z = (extents[axis] for axis in host.axes)
    scalars = _scalars(host, tile, memory)
    arguments = host.abi.for_kernel(binary.code, binary.symbol)

    def pack(bases: Bases) -> bytes:
        # Without a workspace, the atomics go to dq.
        return arguments.pack(memory, scalars, {"dq_acc": bases.get("dq", 0), **bases})

    return AttentionLaunch(
        stage=stage,
        code=binary.code,
        kernel=binary.symbol,
        grid=(x, y, z),
        block=(host.threads, 1, 1),
        pack=pack,
        axes=host.axes,
        deal=host.deal(extents["tile"]) if host.deal else None,
        paired_tiles=tiles if host.paired else 0,
        passes_on="k" if stage == "dq_dk_dv" and host.paired and tiles > 2 else None,
        size_slack=arguments.slack,
        notes=arguments.notes,
    )


def _scalars(host: HostLaunch, tile: int, memory: AttentionMemory) -> dict[str, int | float]:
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
        "max_seqlen_q": problem.host_seqlen_q,
        "hdim_q": problem.hdim_q,
        "hdim_v": problem.hdim_v,
        "heads": problem.heads,
        "group": problem.group,
        "option": host.option,
        "store_lse": 1,
        "q_tile_stride": tile * byte_stride(memory, "q", "row"),
        "k_tile_stride": tile * byte_stride(memory, "k", "row"),
        "dq_acc_batch_stride": byte_stride(memory, "dq_acc", "batch") if problem.batch > 1 else 0,
        "dq_tile_stride": tile * byte_stride(memory, "dq", "row"),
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
