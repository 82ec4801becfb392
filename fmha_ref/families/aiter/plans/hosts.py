"""How AITER's host launches each kind of object: its arguments, threads, tile and grid."""

from dataclasses import dataclass, replace

from fmha_ref.families.aiter.plans import abi
from fmha_ref.families.aiter.plans.abi import Abi
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject, V3Object
from fmha_ref.families.kernel import Direction
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

_LONG_SEQUENCE = 16384


@dataclass(frozen=True)
class HostLaunch:
    """How one stage is launched."""

    file: str  # the object's path under hsa/ARCH
    abi: Abi
    threads: int
    tile: int  # query rows; for dq_dk_dv, keys
    paired: bool = False  # workgroup x does tile x, then the x-th from the end
    axes: tuple[str, str, str] = ("tile", "head", "batch")  # what the grid's x, y and z count
    option: int = 0  # the forward's `s_opt`
    remapped: bool = False  # the kernel deals tiles out again, so that those of a head run on one die


def host_launches(kernel: V3Object, direction: Direction, problem: Problem) -> dict[str, HostLaunch]:
    """By stage, the launches of AITER's own objects in one pass."""
    if isinstance(kernel, ForwardObject):
        return {"forward": _forward(kernel, problem)}
    if isinstance(kernel, BackwardObject):
        return _backward(kernel)
    if problem.varlen:
        raise NotModelled("there is no launch plan for AITER's gfx1250 kernels in group mode")
    if direction == "backward":
        return {
            "dot_do_o": HostLaunch("fmha_v3_bwd/bwd_hd128_odo_bf16.co", abi.ODO_GFX1250, 128, 128),
            "dq_dk_dv": HostLaunch(kernel.name, abi.MAIN, 128, 128, paired=kernel.causal),
            "convert_dq": HostLaunch("fmha_v3_bwd/bwd_hd128_dq_convert_bf16.co", abi.CONVERT_GFX1250, 128, 64),
        }
    if problem.dtype == "mxfp8":
        return {"forward": HostLaunch(kernel.name, abi.FORWARD_GFX1250_MXFP8, 128, 256, paired=kernel.causal)}
    axes = ("head", "tile", "batch")
    return {"forward": HostLaunch(kernel.name, abi.FORWARD_GFX1250, 128, 128, paired=True, axes=axes, option=7)}


def _forward(kernel: ForwardObject, problem: Problem) -> HostLaunch:
    arguments = abi.FORWARD_WITH_DESCALES if kernel.release.forward_takes_descales else abi.FORWARD
    threads = 256 if kernel.hdim_q == 192 else 512
    host = HostLaunch(kernel.name, arguments, threads, kernel.rows, paired=kernel.paired, option=3)
    if (kernel.arch, kernel.hdim_q) == ("gfx942", 192):
        host = replace(host, axes=("head", "tile", "batch"), option=0)
    elif kernel.mask == "none" or (problem.heads % 8 == 0 and problem.max_seqlen_q <= _LONG_SEQUENCE):
        host = replace(host, option=5, remapped=not kernel.group)
    return replace(host, axes=("head", "batch", "tile")) if kernel.group else host


def _backward(kernel: BackwardObject) -> dict[str, HostLaunch]:
    hosts = {}
    if kernel.dot_do_o:
        hosts["dot_do_o"] = HostLaunch(kernel.dot_do_o, abi.ODO, 256, 128)
    hosts["dq_dk_dv"] = HostLaunch(kernel.name, _main_abi(kernel), 256, kernel.keys, paired=kernel.paired)
    if kernel.convert_dq:
        arguments = abi.CONVERT if kernel.release.one_backward_struct else abi.SHUFFLE
        hosts["convert_dq"] = HostLaunch(kernel.convert_dq, arguments, 256, 64)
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
