"""The order in which `verify` finds the options that a spec leaves out. Options that act on one step form a group."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from fmha_ref.arith.gpus import Gpu, gpu_named
from fmha_ref.families.builds import Builds, Change, Changes, Description, Fusing, OptionGroup, each
from fmha_ref.families.generic.options import loaded_sums, options_of
from fmha_ref.families.generic.orders import SumOrder
from fmha_ref.families.generic.presets import PRESETS, Preset, preset_of
from fmha_ref.families.generic.serving import serving_kernels
from fmha_ref.families.kernel import Direction
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

_COMPILED = (
    *("exponent_fma", "unfused_keys", "bias_fma", "row_sum_fma", "merge_fma", "merge_l_fma"),
    *("bwd_exponent_fma", "bwd_unfused_keys", "bwd_bias_fma", "dq_exponent_fma"),
)
_FUSING: dict[Direction, Fusing] = {
    "forward": Fusing(each(exponent_fma=("all", "unmasked")), "unfused_keys"),
    "backward": Fusing(each(bwd_exponent_fma=("score",)), "bwd_unfused_keys"),
}
_TILES = (
    *("block_m", "block_n", "walk", "scale_at", "rescale_threshold", "p_scale"),
    *("splits", "split_keys", "split_o", "merge", "row_sum_type"),
)
# Usual softmaxes: that of Triton's tutorial, FlashAttention's, one in base e, and one with log2(e) as a second factor.
_STYLES: tuple[Preset, ...] = (
    {},
    {"rescale": "difference", "lse_form": "fma_score"},
    {"log2e_at": "exponent"},
    {"log2e_at": "scores", "exponent_fma": "unmasked", "lse_base": "2"},
)
_ATOMIC_DQ = {"dq": "atomic"}
_LSE = ("lse_base", "lse_form", "log")


def builds(arch: str) -> Builds:
    """There is no list of builds, since any combination of the options could be somebody's kernel."""
    return Builds(
        describe=_describe,
        fusing=_FUSING,
        compiled=_COMPILED,
        looser=_ATOMIC_DQ,
        implied_by={"dq_acc": _ATOMIC_DQ},
        decided_by={"dq": ("preset",)},
    )


def _describe(spec: Spec, problem: Problem) -> Description:
    """The groups, less what the spec's preset decides, which is all but the fusing. Rare values form groups apart."""
    gpu = gpu_named(spec.arch)
    decided = _without(preset_of(spec, problem), dict.fromkeys(_COMPILED))
    rare = {(name, value) for name, option in options_of(gpu).items() for value in option.rare}
    if problem.bias:
        rare -= {("row_sum", text) for text in loaded_sums(gpu)}
    if problem.paging:
        rare -= {option for kernel in serving_kernels(gpu, problem) for option in kernel.items()}
    groups = []
    for group in [*_forward_groups(gpu, problem), *_backward_groups(gpu, problem)]:
        changes = [_without(change, decided) for change in group.changes]
        usual = tuple(each for each in changes if rare.isdisjoint(each.items()))
        others = tuple(each for each in changes if each not in usual)
        groups += [group._replace(changes=usual), group._replace(changes=others, rare=True)]
    return Description(() if decided else tuple(_presets(gpu, problem)), tuple(groups))


def _presets(gpu: Gpu, problem: Problem) -> Iterator[Preset]:
    yield from serving_kernels(gpu, problem)
    for preset in PRESETS.values():
        with suppress(NotModelled):
            yield preset(gpu, problem)


def _without(change: Change, decided: Change) -> Change:
    return {name: value for name, value in change.items() if name not in decided}


def _every(gpu: Gpu, *names: str, **fixed: tuple[str, ...]) -> Changes:
    """Every combination of the values of the named options, and of the given ones."""
    options = options_of(gpu)
    return each(**{name: options[name].values for name in names}, **fixed)


def _starts(gpu: Gpu, problem: Problem, direction: Direction, *also: str) -> Changes:
    """Every option of one pass, as each style and each preset of this GPU has it."""
    options = options_of(gpu)
    names = [name for name, option in options.items() if option.pass_ == direction] + [*also, "subnormals", "matrix"]
    return tuple({name: choices.get(name) for name in names} for choices in (*_STYLES, *_presets(gpu, problem)))


def _forward_groups(gpu: Gpu, problem: Problem) -> Iterator[OptionGroup]:
    def group(*lists: Changes, coarse: bool = False, stated: bool = False) -> OptionGroup:
        return OptionGroup("forward", sum(lists, ()), coarse=coarse, must_be_stated=stated)

    blocks = options_of(gpu)["block_n"].usual
    yield group(_starts(gpu, problem, "forward", "lse_base"), coarse=True)._replace(is_start=True)
    yield group(_every(gpu, "lse_base"), coarse=True)
    yield group(_every(gpu, "block_n", walk=("ascending", "descending")), coarse=True)
    yield group(_every(gpu, "log2e_at", "scale_at"), coarse=True)
    if problem.dtype == "fp8":
        yield group(_every(gpu, "p_scale"), coarse=True)
    yield group(_every(gpu, "p_cast", "out_cast"), coarse=True, stated=True)
    yield group(each(walk=("masked_first",), block_m=("128", "64"), block_n=blocks[:3]), coarse=True)
    yield group(each(rescale_threshold=("8",), block_n=blocks[:3]), coarse=True)
    yield group(_every(gpu, "splits", "split_o", block_n=blocks), coarse=True)
    if problem.paging:
        yield group(each(walk=("prefix_first",), block_n=blocks), coarse=True)
        yield group(_every(gpu, "row_sum_type", "row_sum"), coarse=True)
        yield group(_every(gpu, "split_keys", "split_o", block_n=blocks), coarse=True)
        yield group(_every(gpu, "splits", split_keys=("even",), block_n=blocks), coarse=True)
        yield group(each(splits=("64", "128"), split_keys=("tiles", "even"), block_n=blocks), coarse=True)

    last_bits = tuple(_without(each, dict.fromkeys(_TILES)) for each in _starts(gpu, problem, "forward"))
    yield group(last_bits)._replace(is_start=True)
    yield group(_every(gpu, "qk_first", "qk_order") if problem.paging else _every(gpu, "qk_order"))
    fusing = _every(gpu, "row_sum_fma", "exponent_fma", "log2e_at")
    yield group(fusing, _every(gpu, "scale_log2", "exponent_fma"), _every(gpu, "exp", log2e_at=("exponent",)))
    if problem.bias:
        yield group(_every(gpu, "bias_fma", "log2e_at", exponent_fma=("all", "none")))
    if problem.softcap:
        yield group(_every(gpu, "tanh", "softcap_divide"), each(tanh=("ratio_base_2",), log2e_at=("scores",)))
    yield group(_every(gpu, "row_sum"))
    yield group(
        _every(gpu, "rescale", "lse_form", "log"), _every(gpu, "lse_base", "lse_form", log=("library", "instruction"))
    )
    yield group(_every(gpu, "row_sum_carry", "row_sum_fma"))
    yield group(_every(gpu, "divide"), _every(gpu, "pv_order"))
    yield group(_every(gpu, "block_m", "masked_tiles", exponent_fma=("unmasked",)), _every(gpu, "block_m"))
    rest = ("empty_lse", "sink", "descales", "v_descale", "subnormals")
    options = options_of(gpu)
    merges = each(merge=options["merge"].usual, merge_fma=options["merge_fma"].usual)
    yield group(merges, *(_every(gpu, name) for name in rest))
    if problem.paging:
        yield group(_every(gpu, "merge", "merge_fma"))
        yield group(_every(gpu, "merge_o_sum", "merge_fma"))
        yield group(_every(gpu, "merge_l_sum", "merge_l_fma"))


def _backward_groups(gpu: Gpu, problem: Problem) -> Iterator[OptionGroup]:
    def group(*lists: Changes, coarse: bool = False, only: str | None = None, stated: bool = False) -> OptionGroup:
        return OptionGroup("backward", sum(lists, ()), only, coarse, stated)

    presets = _starts(gpu, problem, "backward") + _starts(gpu, problem, "backward", *_LSE)
    yield group(presets, coarse=True)._replace(is_start=True)
    yield group(_every(gpu, "lse_base"), _every(gpu, "ds_scale", "ds_from"), coarse=True)
    yield group(_every(gpu, "bwd_scale_at", "bwd_log2e_at"), coarse=True)
    yield group(_every(gpu, "group_sum"), coarse=True, only="dk")
    yield group(_every(gpu, "p_cast", "out_cast"), coarse=True, stated=True)

    yield group(each(d_sum=_distinct_d_sums(gpu, problem.hdim_v)))
    exponents = _every(gpu, "bwd_log2e_at", "bwd_exponent_fma", "bwd_exp", "lse_base")
    yield group(exponents, _every(gpu, "bwd_scale_log2", "bwd_exponent_fma"), _every(gpu, "bwd_unfused_keys"))
    if problem.bias:
        yield group(_every(gpu, "bwd_bias_fma", "bwd_log2e_at", "bwd_exponent_fma"))
    yield group(_every(gpu, "dq_exponent_fma", "dq_block_m"), only="dq")
    yield group(_every(gpu, "bwd_qk_order"))
    yield group(_every(gpu, "dkv_order"), _every(gpu, "dkv_walk", "bwd_block_m"), only="dk")
    yield group(_every(gpu, "bwd_block_m", "bwd_block_n", dkv_walk=("masked_last", "masked_first")))
    chains = _every(gpu, "dq_walk", "dq_block_m", dq=("chain",))
    atomics = _every(gpu, "dq_order", "bwd_block_n", "dq_scale", dq=("atomic",))
    yield group(_every(gpu, "dq_order"), chains, atomics, only="dq")
    yield group(_every(gpu, "masked_order"), _every(gpu, "subnormals"))


@cache
def _distinct_d_sums(gpu: Gpu, hdim: int) -> tuple[str, ...]:
    """With a short row, many orders of D are the same."""
    by_tree: dict[object, str] = {}
    for text in options_of(gpu)["d_sum"].values:
        by_tree.setdefault(SumOrder.parse("d_sum", text).tree(hdim), text)
    return tuple(by_tree.values())
