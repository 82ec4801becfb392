"""The instance that a checkout's own dispatcher launches."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from fmha_ref.families.choice import Choice, total_lengths
from fmha_ref.families.ck import options, receipts, targets
from fmha_ref.families.ck.backward_dispatch import missing_from_backward
from fmha_ref.families.ck.conditions import no_kernel
from fmha_ref.families.ck.generated.cpp import Arguments, Block, Call, CppString, Unreadable
from fmha_ref.families.ck.generated.output import Generated, generated
from fmha_ref.families.ck.instances import BackwardInstance, CkInstance, GeneratedKernel, Launched, bias_kind
from fmha_ref.families.ck.plans.names import essence
from fmha_ref.families.ck.plans.stages import checkout_at
from fmha_ref.families.ck.plans.tree import CkTree
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, release_of
from fmha_ref.families.interface import Request
from fmha_ref.problem.errors import DoesNotBuild, FmhaError, NoKernel, NotModelled
from fmha_ref.problem.tensors import ceil_div

Choose = Callable[[Request], Choice[CkInstance]]

# With these the spec itself says which kernel is meant.
_OWN_KERNEL = {"forward": ("tile", "pad", "instances"), "backward": ("tile_backward", "pad_backward")}
_MASKS = {"none": "no_mask", "top_left": "mask_top_left", "bottom_right": "mask_bottom_right"}
_BIASES = {"none": "no_bias", "bias": "elementwise_bias", "alibi": "alibi"}
_SCALES = {"fp8": "pertensor", "mxfp8": "mx", "mxfp4": "mx"}


def choose_in_checkout(request: Request, by_release: Choose) -> Choice[CkInstance]:
    """`by_release` is the dispatcher that restates a release's. Its instance is kept if the checkout's is the same."""
    assert request.sources and request.sources.ck_root
    if _names_its_kernel(request) or _asks_for_more_than_traits(request):
        return by_release(request)
    tree = checkout_at(request.sources.ck_root)
    try:
        kernels = _launched(request, tree)
    except NoKernel as error:
        return Choice(None, cause=no_kernel(request.spec, request.direction, str(error)))
    except Unreadable as error:
        doubt = f"the checkout's dispatcher could not be followed, since {error}. The release's tables decide"
        return replace(by_release(request), doubts=(doubt,))
    path = (f"the generator in {tree.example} decides",)
    usual = _instance_of(by_release, request)
    if usual and _same_kernels(usual, kernels):
        return Choice(replace(usual, launched=Launched(kernels, is_usual=True)), path=path)
    return Choice(_stand_in(request, by_release, usual, kernels), path=path)


def _names_its_kernel(request: Request) -> bool:
    spec = request.spec
    names = _OWN_KERNEL[request.direction] + (("tile", "pad") if request.alone else ())
    is_split = request.direction == "forward" and options.splits_option(spec) > 0
    return is_split or request.problem.paging is not None or any(name in spec.options for name in names)


def _asks_for_more_than_traits(request: Request) -> bool:
    """A dispatcher has no test for a feature that its API lacks, and would launch a kernel that ignores it."""
    problem = request.problem
    release = release_of(request.spec)
    if request.direction == "backward":
        return missing_from_backward(problem, release) is not None
    return (problem.sink_tokens > 0 and not release.has_sinks) or (problem.sink_logits and not release.has_sink_logits)


def _instance_of(by_release: Choose, request: Request) -> CkInstance | None:
    try:
        return by_release(request).instance
    except NotModelled:
        return None


def _launched(request: Request, tree: CkTree) -> dict[str, GeneratedKernel]:
    """By stage. Raises NoKernel if the dispatcher launches nothing."""
    spec = request.spec
    is_forward = request.direction == "forward"
    flags = receipts.flags_of(spec, request.direction)
    pipeline = options.pipeline_option(spec) if is_forward else None
    built_for = tree.default_targets if spec.options.get("targets") == "default" else targets.targets_of(spec)
    api = "fwd" if is_forward else "bwd"
    try:
        return _follow(request, generated(tree, api, built_for, flags), api, pipeline)
    except NoKernel:
        if pipeline != "qr" or flags.receipt:
            raise
        return _follow(request, generated(tree, api, built_for, flags._replace(receipt=1)), api, pipeline)


def _follow(request: Request, output: Generated, api: str, pipeline: str | None) -> dict[str, GeneratedKernel]:
    if output.refusal:
        raise NoKernel(output.refusal)
    functions = output.dispatcher.functions
    if not output.has_dispatcher or (output.kernels and not functions):
        raise Unreadable("no chain of tests was found in it")
    entry = functions.get(f"fmha_{api}") or next(reversed(functions.values()), Block())
    stores_lse = request.spec.flag("lse", True)
    path: list[Block] = []
    # Most fp8 instances store no LSE.
    for lse in (True, False) if stores_lse and request.problem.dtype == "fp8" else (stores_lse,):
        call = Call(output.dispatcher, _names(request, lse))
        path = []
        if leaf := call.follow(entry, _existing(request, call, output, pipeline), path):
            return _kernels_of(leaf, output)
    entered = [" && ".join(block.tests) for block in path if block.tests]
    where = f"under `{entered[-1]}`" if entered else f"for {request.spec.arch}"
    raise NoKernel(f"the generated fmha_{api} has no branch {where} that takes the call, and returns -1")


def _existing(request: Request, call: Call, output: Generated, pipeline: str | None) -> Callable[[Block], bool]:
    """Which branches the build has. AITER generates only a call's own features, so a head dim can lose its branch."""
    is_filtered = request.direction == "forward" and request.spec.flag("filtered", False)

    def has_features(leaf: Block) -> bool:
        return call.holds([test for test in leaf.tests if re.search(r"\bt\.", test)])

    def exists(block: Block) -> bool:
        if block.traits and pipeline and (kernel := output.kernels.get(block.traits[0])):
            return bool(re.search(rf"_{pipeline}_v[rc]_", kernel.name))
        is_bucket = bool(block.blocks and block.blocks[0].traits)
        return not (is_filtered and is_bucket) or any(map(has_features, block.blocks))

    return exists


def _kernels_of(leaf: Block, output: Generated) -> dict[str, GeneratedKernel]:
    kernels = {}
    for traits in leaf.traits:
        template = traits.partition("<")[0]
        if traits not in output.kernels:
            if not any(each.startswith(template) for each in output.kernels):
                raise Unreadable(f"no generated kernel names its {template}")
            raise DoesNotBuild(f"the generated dispatcher launches {traits}, and no generated kernel is that")
        stage = re.sub("^fmha_bwd_|_traits_$", "", template) if "bwd" in template else "forward"
        kernels[stage] = output.kernels[traits]
    return kernels


def _names(request: Request, lse: bool) -> dict[str, object]:
    """What the dispatcher's tests see."""
    problem = request.problem
    seqlen_q, seqlen_k = total_lengths(problem)
    units = targets.compute_units(request.spec)
    v_strides = request.placement["v"].strides or ()
    q_strides = request.placement["q"].strides or (problem.heads * problem.hdim_q, problem.hdim_q, 1)
    is_mx = problem.dtype.startswith("mx")
    has_gaps = "padded_varlen" in problem.features
    given = Arguments(
        data_type=CppString("fp8bf16" if problem.dtype == "fp8" else problem.dtype),
        hdim_q=problem.hdim_q,
        hdim_v=problem.hdim_v,
        is_group_mode=problem.varlen,
        is_v_rowmajor=not is_mx or (len(v_strides) >= 3 and v_strides[-3] != 1),
        has_logits_soft_cap=problem.softcap > 0,
        mask_type=_MASKS[problem.mask],
        bias_type=_BIASES[bias_kind(problem)],
        has_dbias=problem.bias is not None,
        has_lse=lse,
        has_dropout=problem.dropout_p > 0,
        is_store_randval=False,
        is_deterministic=problem.deterministic,
        do_fp8_static_quant=problem.dtype == "fp8",
        qscale_type=_SCALES.get(problem.dtype, "no_scale"),
        skip_min_seqlen_q=problem.min_seqlen_q > 0,
        has_sink=problem.sink_logits or problem.sink_tokens > 0,
        batch=problem.batch,
        nhead_q=problem.heads,
        nhead_k=problem.kv_heads,
        seqlen_q=seqlen_q,
        seqlen_k=seqlen_k,
        max_seqlen_q=problem.host_seqlen_q,
        max_seqlen_k=problem.host_seqlen_k,
        window_size_left=problem.window[0],
        window_size_right=problem.window[1],
        stride_q=q_strides[-3],
        nhead_stride_q=q_strides[-2],
        sink_size=problem.sink_tokens,
        sink_ptr=problem.sink_logits or None,
        seqstart_q_ptr=problem.varlen or None,
        seqstart_k_ptr=problem.varlen or None,
        seqlen_q_ptr=has_gaps or None,
        seqlen_k_ptr=has_gaps or None,
    )
    return {
        **dict.fromkeys(("t", "a", "traits", "args"), given),
        "device_name": CppString(request.spec.arch),
        "num_cus": units,
        "get_num_blocks": lambda rows: problem.batch * problem.heads * ceil_div(problem.host_seqlen_q, rows),
    }


def _same_kernels(usual: CkInstance, kernels: Mapping[str, GeneratedKernel]) -> bool:
    names = usual.stage_names
    return names.keys() == kernels.keys() and all(
        essence(names[stage], usual.bn0) == essence(kernel.name, usual.bn0) for stage, kernel in kernels.items()
    )


def _stand_in(
    request: Request, by_release: Choose, usual: CkInstance | None, kernels: dict[str, GeneratedKernel]
) -> CkInstance:
    """A record with the kernels' own names and tile, and otherwise that of an instance which takes the same buffers."""
    main = kernels.get("forward") or kernels["dq_dk_dv"]
    like = usual or _any_instance(request, by_release)
    tile = re.search(r"_b(\d+)x(\d+)x", main.name)
    if like is None or tile is None:
        raise NotModelled(f"the checkout runs {main.name}, and no kernel that is known here takes its buffers")
    like = replace(like, bm0=int(tile[1]), bn0=int(tile[2]), launched=Launched(kernels, is_usual=False))
    if not isinstance(like, BackwardInstance):
        return replace(like, bk1=min(like.bk1, like.bn0))
    if like.short_q != ("convert_dq" not in kernels):
        like = replace(like, pipeline="trload_kr_ktr_vr" if like.short_q else "trload_qr_qtr_dor")
    return replace(like, bk4=min(like.bk4, like.bn0))


def _any_instance(request: Request, by_release: Choose) -> CkInstance | None:
    """That of a build of everything, with the last resort for any head dim."""
    lifted = dict.fromkeys(("targets", "pipeline", "filtered", "receipt_backward", "optdim_backward"))
    spec = request.spec.with_options(**lifted, receipt=1, optdim="all")
    for each in (spec, spec.with_options(version=DEFAULT_RELEASE.name)):
        try:
            return by_release(request._replace(spec=each)).require()
        except FmhaError:
            continue
    return None
