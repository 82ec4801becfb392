"""CK's generated `fmha_bwd`.

It tests the device, the data type and the head dim, and then tries that bucket's tiles and pad variants in order.
Every bucket ends with a tile that takes any shape, unless the receipt has left out the pad variant for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import options, receipts, targets
from fmha_ref.families.ck.conditions import Facts, FailedTest, Misfit, facts_of, first_match, no_kernel, row_misfit
from fmha_ref.families.ck.instances import ROWS_1D, BackwardInstance, BackwardTile, bias_kind
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, EVERYTHING, CkRelease, release_of
from fmha_ref.families.ck.tile_tables import BackwardRow, backward_rows
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.problem import Problem

_PADS = ((0, 0), (0, 8), (0, 1), (8, 8), (1, 0), (1, 8), (1, 1))  # dpad and dvpad, in the order in which they are tried
_TRLOAD_PADS = ((0, 0), (8, 8))
_ON_OR_OFF_PADS = ((1, 1), (1, 0), (0, 1), (0, 0))  # of a release with `backward_pads_lengths`
_FORWARD_FEATURES = {"softcap": "soft cap", "sink_tokens": "sink tokens", "min_seqlen_q": "min_seqlen_q"}


def choose_backward(spec: Spec, problem: Problem, *, alone: bool = False) -> Choice[BackwardInstance]:
    """The instance that `fmha_bwd` launches, or the nearest one with the spec's own tile and pad flags.

    `alone` says that no forward runs, so that the options `tile` and `pad` mean the backward's.
    """
    facts = facts_of(problem, targets.compute_units(spec))
    path: list[str] = []
    try:
        rows, equal_pads = _bucket(spec, problem, facts, path)
    except NoKernel as error:
        return Choice(None, path=tuple(path), cause=no_kernel(spec, "backward", str(error)))
    choice = _search(rows, problem, facts, equal_pads)
    if choice.instance is None:
        cause = f"in the {path[-1]}, its receipt pads both head dims or neither; receipt=0 is a build of everything"
        return replace(choice, path=tuple(path), cause=no_kernel(spec, "backward", cause))
    own = customise(spec, problem, choice.instance, alone)
    if not own.custom:
        return replace(choice, path=tuple(path))
    path.append(f"the spec's own kernel: tile {own.bm0}x{own.bn0}, dpad {own.dpad}, dvpad {own.dvpad}")
    return Choice(own, path=tuple(path))


def customise(spec: Spec, problem: Problem, usual: BackwardInstance, alone: bool) -> BackwardInstance:
    """The dispatcher's `usual` instance, changed to the spec's tile and pad flags if it gives any."""
    own = usual
    size = options.tile_option(spec, "tile" if alone and "tile_backward" not in spec.options else "tile_backward")
    if size and size != (usual.bm0, usual.bn0):
        rows = [row for row in backward_rows(usual.release, usual.table) if row.tile.hdim == usual.hdim]
        facts = facts_of(problem, targets.compute_units(spec))
        own = replace(_with_tile(rows, problem, facts, size), dbias=usual.dbias)
    pad_option = "pad" if alone and "pad_backward" not in spec.options else "pad_backward"
    pads = options.backward_pad_option(spec, pad_option, problem)
    if pads:
        own = replace(
            own,
            pipeline=_pipeline_for(own.pipeline, pads.dpad, pads.dvpad),
            dpad=pads.dpad,
            dvpad=pads.dvpad,
            spad=own.spad if pads.spad is None else pads.spad,
        )
    return replace(own, custom=own != usual)


def missing_from_backward(problem: Problem, release: CkRelease) -> str | None:
    """Why no backward instance of any shape takes the problem, if that is so."""
    if problem.dtype not in ("fp16", "bf16"):
        return f"CK's backward takes fp16 and bf16, not {problem.dtype}"
    if problem.sink_logits and not release.has_sink_gradient:
        return f"{release} has no sinks in its backward; use version={DEFAULT_RELEASE.name}"
    absent = [words for name, words in _FORWARD_FEATURES.items() if getattr(problem, name)]
    return f"CK's backward has no {absent[0]}" if absent else None


def row_instance(row: BackwardRow, problem: Problem, dpad: int, dvpad: int) -> BackwardInstance:
    """A row's instance with these pad flags and the problem's features."""
    only_short = any(test.fact == "max_seqlen_q" and int(test.operand) < ROWS_1D for test in row.tuned_for)
    fields = vars(row.tile).copy()
    fields["pipeline"] = _pipeline_for(row.tile.pipeline, dpad, dvpad)
    pads_lengths = row.tile.release.backward_pads_lengths
    return BackwardInstance(
        **fields,
        dpad=dpad,
        dvpad=dvpad,
        spad=problem.varlen or only_short or problem.max_seqlen_q % ROWS_1D != 0,
        main_spad=pads_lengths and (problem.varlen or problem.max_seqlen_q % row.tile.bm0 != 0),
        main_skpad=pads_lengths and (problem.varlen or problem.max_seqlen_k % row.tile.bn0 != 0),
        dtype=problem.dtype,
        group=problem.varlen,
        mask=problem.mask != "none",
        bias=bias_kind(problem),
        dbias=problem.bias is not None,
        dropout=problem.dropout_p > 0,
        deterministic=problem.deterministic,
    )


def _pipeline_for(pipeline: str, dpad: int, dvpad: int) -> str:
    """`kr_ktr_vr_iglp` needs vectors of 8 elements. Without them CK's selector takes the unscheduled `kr_ktr_vr`."""
    if not pipeline.startswith("kr_ktr_vr"):
        return pipeline
    return "kr_ktr_vr" if 1 in (dpad, dvpad) else "kr_ktr_vr_iglp"


def _bucket(spec: Spec, problem: Problem, facts: Facts, path: list[str]) -> tuple[list[BackwardRow], bool]:
    """The rows for the first head dim that holds the problem's two, and whether they pad both alike.

    The steps are added to `path`.
    """
    release = release_of(spec)
    table = targets.dispatch_table(spec, "backward")
    flags = receipts.flags_of(spec, "backward")
    path.append(f"{release}, table {table}" + ("" if flags == EVERYTHING else f", {flags}"))
    cause = missing_from_backward(problem, release)
    if cause:
        raise NoKernel(cause)
    kept = receipts.kept_by(flags.receipt, release, "backward", problem.dtype, facts)
    rows = receipts.generated_rows(backward_rows(release, table), flags, kept)
    hdim = max(problem.hdim_q, problem.hdim_v)
    bucket = next((row.tile.hdim for row in rows if hdim <= row.tile.hdim), None)
    if bucket is None:
        raise NoKernel(f"head dim {hdim} is above the largest, {max(row.tile.hdim for row in rows)}")
    path.append(f"{problem.dtype} instances for head dims up to {bucket}")
    return [row for row in rows if row.tile.hdim == bucket], kept.equal_pads


def _search(
    rows: Sequence[BackwardRow], problem: Problem, facts: Facts, equal_pads: bool = False
) -> Choice[BackwardInstance]:
    return first_match(_candidates(rows, problem, facts, equal_pads), lambda instance: instance.pipeline)


def _candidates(
    rows: Sequence[BackwardRow], problem: Problem, facts: Facts, equal_pads: bool
) -> Iterator[tuple[BackwardInstance, Misfit | None]]:
    for row in rows:
        misfit = row_misfit(row.needs, row.tuned_for, facts)
        for dpad, dvpad in _pad_variants(row.tile):
            if dpad == dvpad or not equal_pads:
                instance = row_instance(row, problem, dpad, dvpad)
                yield instance, misfit or _pad_misfit(instance, problem)


def _pad_variants(tile: BackwardTile) -> Sequence[tuple[int, int]]:
    if tile.release.backward_pads_lengths:
        return _ON_OR_OFF_PADS
    return _TRLOAD_PADS if "trload" in tile.pipeline else _PADS


def _pad_misfit(instance: BackwardInstance, problem: Problem) -> Misfit | None:
    for name, hdim, pad in (("hdim_q", problem.hdim_q, instance.dpad), ("hdim_v", problem.hdim_v, instance.dvpad)):
        step = pad or instance.hdim
        if hdim % step:
            return Misfit(FailedTest.SHAPE, f"{name} {hdim} is not a multiple of {step}")
        if pad and hdim == instance.hdim and instance.release.backward_pads_lengths:
            return Misfit(FailedTest.SHAPE, f"{name} is {hdim}, and this variant takes only smaller ones")
    return None


def _with_tile(rows: Sequence[BackwardRow], problem: Problem, facts: Facts, size: tuple[int, int]) -> BackwardInstance:
    """The table's own tile of that size if it fits, whatever it is tuned for. Otherwise the usual tile, resized."""
    bm0, bn0 = size
    general = [row for row in rows if not row.tile.short_q]
    usable = rows if problem.host_seqlen_q <= bm0 else general
    listed = [row._replace(tuned_for=()) for row in usable if (row.tile.bm0, row.tile.bn0) == size]
    found = _search(listed, problem, facts).instance if listed else None
    if found:
        return found
    like = _search(general, problem, facts).require()
    if bm0 % like.warp_k_13 or bn0 % like.warp_k_02:
        raise BadInput(f"tile {bm0}x{bn0} is not a multiple of this kernel's steps, {like.warp_k_13}x{like.warp_k_02}")
    return replace(like, bm0=bm0, bn0=bn0, bk4=min(like.bk4, bn0))
