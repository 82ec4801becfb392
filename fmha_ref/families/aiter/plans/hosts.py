"""How AITER's host launches each kind of object: argument layout, threads, tile and grid."""

from dataclasses import dataclass, replace

from fmha_ref.families.aiter.plans import abi
from fmha_ref.families.aiter.plans.abi import Abi
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

_LONG_SEQUENCE = 16384


@dataclass(frozen=True)
class Host:
    abi: Abi
    threads: int
    tile: int  # query rows; for dq_dk_dv, keys
    paired: bool = False  # workgroup x does tile x, then the x-th from the end
    axes: tuple[str, str, str] = ("tile", "head", "batch")
    option: int = 0  # the forward's `s_opt`
    remapped: bool = False


def forward_host(kernel: ForwardObject, problem: Problem) -> Host:
    wide = kernel.hdim_q == 192
    host = Host(
        abi.FORWARD_2026 if kernel.release.forward_takes_descales else abi.FORWARD_2025,
        256 if wide else 512,
        kernel.rows,
    )
    host = replace(host, paired=kernel.paired, option=3)
    if wide and kernel.arch == "gfx942":
        host = replace(host, axes=("head", "tile", "batch"), option=0)
    elif kernel.mask == "none" or not (problem.heads % 8 or problem.max_seqlen_q > _LONG_SEQUENCE):
        host = replace(host, option=5, remapped=not kernel.group)  # a head's tiles go to one die
    return replace(host, axes=("head", "batch", "tile")) if kernel.group else host


def backward_hosts(kernel: BackwardObject) -> dict[str, Host]:
    """By stage. In 2025 CK's dot_do_o and convert_dq run around the main kernel."""
    return {
        "dot_do_o": Host(abi.ODO, 256, 128),
        "dq_dk_dv": Host(_main_abi(kernel), 256, kernel.keys, paired=kernel.paired),
        "convert_dq": Host(abi.CONVERT if kernel.release.one_backward_struct else abi.SHUFFLE_2025, 256, 64),
    }


def _main_abi(kernel: BackwardObject) -> Abi:
    if kernel.release.one_backward_struct or kernel.native:
        return abi.MAIN_2026
    if kernel.group or kernel.mask == "window":
        return abi.MAIN_2025_GROUP if kernel.group else abi.MAIN_2025_WINDOW
    return {"": abi.MAIN_2025_UNPADDED, "pddv": abi.MAIN_2025_PADDED_HDIM}.get(kernel.padding, abi.MAIN_2025_PADDED)


def gfx1250_hosts(problem: Problem) -> dict[str, Host]:
    """By stage, for both directions."""
    if problem.varlen:
        raise NotModelled("there is no launch plan for AITER's gfx1250 kernels in group mode")
    masked = problem.mask != "none"
    forward = Host(abi.FORWARD_GFX1250, 128, 128, paired=True, axes=("head", "tile", "batch"), option=7)
    return {
        "forward": Host(abi.FORWARD_GFX1250_MXFP8, 128, 256, paired=masked) if problem.dtype == "mxfp8" else forward,
        "dot_do_o": Host(abi.ODO_GFX1250, 128, 128),
        "dq_dk_dv": Host(abi.MAIN_2026, 128, 128, paired=masked),
        "convert_dq": Host(abi.CONVERT_GFX1250, 128, 64),
    }
