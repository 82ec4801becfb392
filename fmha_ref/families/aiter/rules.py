"""When AITER's Python layer takes the assembly kernels. Each rule gives what the call lacks for that, or nothing.

Source: aiter/ops/mha.py in amd-aiter 0.1.7.post2.dev18 (2025) and at ROCm/aiter e4048607a5 (2026).
"""

from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.aiter.v3.objects import ARCHS
from fmha_ref.families.aiter.v3.strides import shares_strides, stride
from fmha_ref.families.interface import Request
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

Needs = dict[str, bool]


def forward_lacks(request: Request, release: AiterRelease) -> list[str]:
    problem, arch = request.problem, request.spec.arch
    hdims, fp8 = (problem.hdim_q, problem.hdim_v), problem.dtype == "fp8" and release.fp8_forward
    allowed = [(128, 128)] + [(192, 128)] * (
        not fp8 and (arch in release.hdim192_forward_archs or (arch not in ARCHS and release.gfx1250))
    )
    allowed += [(256, 256)] * (fp8 and arch == "gfx950")
    needs = {
        " or ".join(ARCHS): arch in ARCHS,
        "bf16": problem.dtype == "bf16" or fp8,
        f"head dims {' or '.join(f'{q}/{v}' for q, v in allowed)}": hdims in allowed,
        **_without(problem, "bias", "alibi", "dropout"),
        "no window": not _slides(problem),
        "a GQA ratio that is a power of 2": not fp8 or problem.group.bit_count() == 1,
        "seqlen_q above 128": problem.varlen or problem.max_seqlen_q > 128,
        **_without(problem, *release.forward_features_for_ck),
    }
    if release.checks_kv_extent and hdims == (192, 128):
        extent = 2 * problem.host_seqlen_k * max(stride(request, name, "row") for name in "kv")
        needs["a head of k and of v that spans less than 4 GiB"] = extent < 2**32
    return _unmet(needs)


def backward_lacks(request: Request, asked: Problem, release: AiterRelease, atomic_bits: int) -> list[str]:
    """`asked` is the call before its window was restated: gfx950's rule looks at that."""
    problem, arch, hdim = request.problem, request.spec.arch, request.problem.hdim_q
    needs = {" or ".join(ARCHS): arch in ARCHS, **_without(problem, "alibi", "dropout")}
    needs["deterministic=False"] = not problem.deterministic or one_block(request, asked, release)
    if problem.varlen:
        least, most = (64, 192) if arch == "gfx942" else (72, 128)
        needs[f"equal head dims from {least} to {most}"] = least <= hdim == problem.hdim_v <= most
        needs["no window"] = not _slides(problem)
        needs["32-bit atomics"] = arch != "gfx942" or atomic_bits == 32
        return _unmet(needs)
    needs |= {**_without(problem, "bias"), "seqlen_q above 16": problem.max_seqlen_q > 16}
    if arch == "gfx942":
        return _unmet(needs | _gfx942_needs(request, atomic_bits))
    uneven = (hdim, problem.hdim_v) == (192, 128) and (release.masked_hdim192_backward or asked.window == (-1, -1))
    needs[f"hdim_q from 72 to 128, or head dims 192/128{' without a mask' * (not release.masked_hdim192_backward)}"] = (
        64 < hdim <= 128 or uneven
    )
    needs["no window"] = release.gfx950_window_backward or not _slides(asked)
    return _unmet(needs)


def _gfx942_needs(request: Request, atomic_bits: int) -> Needs:
    problem, hdim, slides = request.problem, request.problem.hdim_q, _slides(request.problem)
    whole = problem.seqlens_q == problem.seqlens_k and problem.max_seqlen_k % 64 == 0
    unpadded = whole and problem.group == 1 and shares_strides(request) and not slides
    needs = {"equal head dims from 64 to 192": 64 <= hdim == problem.hdim_v <= 192}
    if atomic_bits == 16:
        words = "for 16-bit atomics: seqlen_q = seqlen_k, a multiple of 64, shared strides, no GQA and no window"
        return needs | {"head dims up to 128": hdim <= 128, words: unpadded}
    if slides:
        return needs | {"head dims from 72 to 128 under a window": 64 < hdim <= 128}
    return needs | {"a window with a side above 0": not problem.windowed or hdim == 64 or (hdim == 128 and unpadded)}


def one_block(request: Request, asked: Problem, release: AiterRelease) -> bool:
    """gfx950 has all keys in one tile, so no atomic meets another. It then takes 16-bit atomics, whatever was asked."""
    problem = request.problem
    fits = request.spec.arch == "gfx950" and not problem.varlen and problem.max_seqlen_k <= 256
    return fits and 64 < problem.hdim_q <= 128 and not (release.gfx950_window_backward and _slides(asked))


def has_native_splits(request: Request, release: AiterRelease) -> bool:
    """Whether the call suits the HIP split-KV kernel of the 2026 forward."""
    p = request.problem
    kind = (release.hip_split_kv, request.spec.arch, p.dtype, p.hdim_q, p.hdim_v)
    if kind != (True, "gfx942", "bf16", 64, 64) or p.features or not p.max_seqlen_q:
        return False
    return not p.causal or p.max_seqlen_k >= p.max_seqlen_q


def native_splits(request: Request, release: AiterRelease, compute_units: int) -> int:
    """Into how many parts that kernel splits the keys. Below 2, it does not run."""
    p = request.problem
    if not has_native_splits(request, release):
        return 0
    if asked := request.spec.integer("num_splits", 0, least=0):
        return asked
    tiles, workgroups = ceil_div(p.max_seqlen_k, 64), p.batch * p.heads * ceil_div(p.max_seqlen_q, 128)
    most, load = _power_of_2(tiles / (10 if workgroups < 24 else 28)), workgroups / compute_units
    if load < 1:
        return min(_power_of_2(3.5 * compute_units / workgroups), most)
    if p.batch > 1 or (tiles < 10 * load and load < 30):
        return 0
    return min(max(4 if p.heads <= 8 else 2, _power_of_2(tiles / 160) if load >= 30 else 0), most)


def _power_of_2(x: float) -> int:
    return max((n for n in (2, 4, 8, 16) if n <= x), default=0)


def _slides(problem: Problem) -> bool:
    return max(problem.window) > 0


def _without(problem: Problem, *features: str) -> Needs:
    return {f"no {feature}": feature not in problem.features for feature in features}


def _unmet(needs: Needs) -> list[str]:
    return [need for need, met in needs.items() if not met]
