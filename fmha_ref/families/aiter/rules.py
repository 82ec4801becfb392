"""When AITER's Python layer takes the assembly kernels, and not CK Tile.

It takes them for a call with no bias, ALiBi or dropout that meets the needs below. Each rule returns, in words, the
needs that the call does not meet. `flash_attn_func` defaults to `deterministic=True`, so its backward is mostly CK's.

Source: aiter/ops/mha.py in each release of releases.py.
"""

from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.aiter.v3.layouts import shares_strides, stride
from fmha_ref.families.aiter.v3.objects import ARCHS
from fmha_ref.families.ck.targets import compute_units
from fmha_ref.families.interface import Request
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

Needs = dict[str, bool]  # each need in words, and whether the call meets it
_A_GPU_WITH_ASSEMBLY = " or ".join(ARCHS)


def forward_needs(request: Request, release: AiterRelease) -> list[str]:
    """What a call lacks for the assembly forward."""
    problem = request.problem
    arch = request.spec.arch
    hdims = (problem.hdim_q, problem.hdim_v)
    fp8 = problem.dtype == "fp8" and (release.gfx950_fp8_forward if arch == "gfx950" else release.gfx942_fp8_forward)
    allowed = [(128, 128)]
    if not fp8 and (arch == "gfx950" or release.gfx942_hdim192_forward):
        allowed.append((192, 128))
    if fp8 and arch == "gfx950" and release.hdim256_forward:
        allowed.append((256, 256))
    needs = {
        _A_GPU_WITH_ASSEMBLY: arch in ARCHS,
        "bf16": problem.dtype == "bf16" or fp8,
        f"head dims {' or '.join(f'{q}/{v}' for q, v in allowed)}": hdims in allowed,
        **_without(problem, "bias", "alibi", "dropout"),
        "no window": not _slides(problem),
        "a GQA ratio that is a power of 2": not (fp8 and release.checks_fp8_group) or problem.group.bit_count() == 1,
        "descales of shape [1]": not fp8 or not request.spec.flag("scalar_descales", False),
        "seqlen_q above 128": problem.varlen or problem.max_seqlen_q > 128,
        **_without(problem, *release.forward_features_for_ck),
    }
    if release.checks_kv_extent and hdims == (192, 128):
        extent = 2 * problem.host_seqlen_k * max(stride(request, name, "row") for name in "kv")
        needs["a head of k and of v that spans less than 4 GiB"] = extent < 2**32
    return _unmet(needs)


def raises_on_this_gpu(needs: list[str], release: AiterRelease) -> bool:
    """Whether the layer asks for the assembly forward, which has these unmet needs, on a GPU that has none."""
    return needs == [_A_GPU_WITH_ASSEMBLY] and not release.forward_tests_arch


def backward_needs(request: Request, asked: Problem, release: AiterRelease, atomic_bits: int) -> list[str]:
    """What a call lacks for the assembly backward. gfx950's rule looks at `asked`, the user's own call."""
    needs = _backward_needs_on(request.spec.arch, request, asked, release, atomic_bits)
    if needs and request.spec.arch == "gfx950" and release.gfx950_takes_gfx942_rule:
        return _backward_needs_on("gfx942", request, asked, release, atomic_bits)
    return needs


def _backward_needs_on(
    arch: str, request: Request, asked: Problem, release: AiterRelease, atomic_bits: int
) -> list[str]:
    problem = request.problem
    needs = {_A_GPU_WITH_ASSEMBLY: arch in ARCHS, **_without(problem, "alibi", "dropout")}
    needs["deterministic=False"] = not problem.deterministic or has_one_key_tile(request, asked, release)
    if problem.varlen:
        least, most = (64, 192) if arch == "gfx942" else (72, 128)
        needs[f"equal head dims from {least} to {most}"] = least <= problem.hdim_q == problem.hdim_v <= most
        needs["no window"] = not _slides(problem)
        needs["32-bit atomics"] = arch != "gfx942" or atomic_bits == 32
        return _unmet(needs)
    needs |= _without(problem, "bias")
    needs["seqlen_q above 16"] = problem.max_seqlen_q > 16
    needs |= _gfx942_needs(request, atomic_bits) if arch == "gfx942" else _gfx950_needs(problem, asked, release)
    return _unmet(needs)


def _gfx942_needs(request: Request, atomic_bits: int) -> Needs:
    problem = request.problem
    hdim = problem.hdim_q
    whole_tiles = problem.seqlens_q == problem.seqlens_k and problem.max_seqlen_k % 64 == 0
    unpadded = whole_tiles and problem.group == 1 and shares_strides(request) and not _slides(problem)
    needs = {"equal head dims from 64 to 192": 64 <= hdim == problem.hdim_v <= 192}
    if atomic_bits == 16:
        words = "for 16-bit atomics: seqlen_q = seqlen_k, a multiple of 64, shared strides, no GQA and no window"
        needs["head dims up to 128"] = hdim <= 128
        needs[words] = unpadded
    elif _slides(problem):
        needs["head dims from 72 to 128 under a window"] = 64 < hdim <= 128
    else:
        needs["a window with a side above 0"] = not problem.windowed or hdim == 64 or (hdim == 128 and unpadded)
    return needs


def _gfx950_needs(problem: Problem, asked: Problem, release: AiterRelease) -> Needs:
    hdims = "hdim_q from 72 to 128, or head dims 192/128"
    takes_192 = (problem.hdim_q, problem.hdim_v) == (192, 128)
    if not release.masked_hdim192_backward:
        hdims += " without a mask"
        takes_192 = takes_192 and asked.window == (-1, -1)
    return {
        hdims: 64 < problem.hdim_q <= 128 or takes_192,
        "no window": release.gfx950_window_backward or not _slides(asked),
    }


def has_one_key_tile(request: Request, asked: Problem, release: AiterRelease) -> bool:
    """Whether gfx950's backward has all keys in one tile, so that no atomic meets another.

    The layer then takes the assembly with 16-bit atomics, whatever was asked, and even if it is to be deterministic.
    """
    problem = request.problem
    if request.spec.arch != "gfx950" or problem.varlen or (release.gfx950_window_backward and _slides(asked)):
        return False
    return problem.max_seqlen_k <= 256 and 64 < problem.hdim_q <= 128


def other_kernel(request: Request, release: AiterRelease) -> str | None:
    """The name of a forward that is neither assembly nor CK's, if the layer takes one."""
    if request.direction == "backward":
        return None
    problem = request.problem
    splits = _split_count(request, release, compute_units(request.spec))
    if splits > 1:
        return f"mha_fwd_native_splitkv with {splits} splits"
    kind = (request.spec.arch, problem.dtype, problem.hdim_q, problem.hdim_v, problem.features)
    if release.flydsl_forward and kind == ("gfx1250", "bf16", 192, 128, {"varlen", "unequal_hdims"}):
        return "FlyDSL's flash_attn_varlen_d192_gfx1250"
    return None


def suits_split_kv(request: Request, release: AiterRelease) -> bool:
    """Whether AITER's own split-KV forward, which is written in HIP, can take the call."""
    problem = request.problem
    kind = (request.spec.arch, problem.dtype, problem.hdim_q, problem.hdim_v)
    if not release.hip_split_kv or kind != ("gfx942", "bf16", 64, 64) or problem.features or not problem.max_seqlen_q:
        return False
    return not problem.causal or problem.max_seqlen_k >= problem.max_seqlen_q


def _split_count(request: Request, release: AiterRelease, units: int) -> int:
    """Into how many parts that kernel splits the keys, by AITER's heuristic. Below 2, it does not run."""
    if not suits_split_kv(request, release):
        return 0
    if asked := request.spec.integer("num_splits", 0, least=0):
        return asked
    problem = request.problem
    key_tiles = ceil_div(problem.max_seqlen_k, 64)
    workgroups = problem.batch * problem.heads * ceil_div(problem.max_seqlen_q, 128)
    most = _splits_up_to(key_tiles / (10 if workgroups < 24 else 28))
    load = workgroups / units
    if load < 1:
        return min(_splits_up_to(3.5 * units / workgroups), most)
    if problem.batch > 1 or (key_tiles < 10 * load and load < 30):
        return 0
    splits = 4 if problem.heads <= 8 else 2
    if load >= 30:
        splits = max(splits, _splits_up_to(key_tiles / 160))
    return min(splits, most)


def _splits_up_to(limit: float) -> int:
    return max((n for n in (2, 4, 8, 16) if n <= limit), default=0)


def _slides(problem: Problem) -> bool:
    """What the layer counts as a sliding window: a side above 0."""
    return max(problem.window) > 0


def _without(problem: Problem, *features: str) -> Needs:
    return {f"no {feature}": feature not in problem.features for feature in features}


def _unmet(needs: Needs) -> list[str]:
    return [need for need, met in needs.items() if not met]
