"""How AITER's host launches each kind of object: argument layout, threads, tile and grid."""

from dataclasses import dataclass, replace

from fmha_ref.gpu.aiter import abi
from fmha_ref.gpu.aiter.abi import Abi
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

__all__ = ["Host", "backward_hosts", "forward_host"]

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


def forward_host(arch: str, version: int, problem: Problem) -> Host:
    masked = problem.mask != "none"
    _refuse_others(arch, problem)
    if arch == "gfx1250" and problem.dtype == "mxfp8":
        return Host(abi.FORWARD_GFX1250_MXFP8, 128, 256, paired=masked)
    if arch == "gfx1250":
        return Host(abi.FORWARD_GFX1250, 128, 128, paired=True, axes=("head", "tile", "batch"), option=7)
    host = Host(abi.FORWARD_2025 if version == 2025 else abi.FORWARD_2026, 512, 256, paired=masked, option=3)
    if masked and (problem.heads % 8 or problem.max_seqlen_q > _LONG_SEQUENCE):
        return host
    return replace(host, option=5, remapped=True)  # a head's tiles go to one die


def backward_hosts(arch: str, version: int, problem: Problem, name: str) -> dict[str, Host]:
    """By stage. In 2025 the main kernel alone is AITER's: CK's dot_do_o and convert_dq run around it."""
    masked = problem.mask != "none"
    _refuse_others(arch, problem)
    if "_a32" not in name:
        raise NotModelled(f"there is no launch plan for {name}, which has 16-bit atomics")
    if arch == "gfx1250":
        return {
            "dot_do_o": Host(abi.ODO_GFX1250, 128, 128),
            "dq_dk_dv": Host(abi.MAIN_2026, 128, 128, paired=masked),
            "convert_dq": Host(abi.CONVERT_GFX1250, 128, 64),
        }
    main = Host(abi.MAIN_2026, 256, 192, paired=masked)
    if version == 2025:
        return {"dq_dk_dv": replace(main, abi=abi.MAIN_2025_PADDED if "_pssk" in name else abi.MAIN_2025_UNPADDED)}
    return {"dot_do_o": Host(abi.ODO, 256, 128), "dq_dk_dv": main, "convert_dq": Host(abi.CONVERT, 256, 64)}


def _refuse_others(arch: str, problem: Problem) -> None:
    missing = {
        f"on {arch}": arch not in ("gfx942", "gfx1250"),
        "in group mode": problem.varlen,
        "with a window": problem.windowed,
        "with head dims above 128": problem.hdim_q > 128,
    }
    if reasons := [reason for reason, applies in missing.items() if applies]:
        raise NotModelled(f"there is no launch plan for AITER's kernels {reasons[0]}")
