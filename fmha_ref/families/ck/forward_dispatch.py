"""CK's generated `fmha_fwd`.

It tests the device, the data type and the head dims, and then tries that bucket's tiles and pad variants in order.
It never goes on to a larger bucket, so a bucket without a fitting instance means that there is no kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import options, receipts, targets
from fmha_ref.families.ck.conditions import (
    Facts,
    FailedTest,
    Misfit,
    facts_of,
    first_failure,
    first_match,
    no_kernel,
    row_misfit,
)
from fmha_ref.families.ck.instances import PAGED_FUNCTIONS, ForwardInstance, ForwardTile, VLayout, bias_kind
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, EVERYTHING, RELEASES, CkRelease, release_of
from fmha_ref.families.ck.table_changes import TableChange
from fmha_ref.families.ck.tile_tables import ForwardRow, forward_rows, has_paged_tiles
from fmha_ref.families.spec import Spec
from fmha_ref.families.tables import record_from
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.problem import DType, Problem

_ROUNDED_HDIMS = {80: 96, 96: 128, 160: 256}
_V_LAYOUTS = {"row": "row-major (head dim contiguous)", "column": "column-major (keys contiguous)"}

TileT = TypeVar("TileT", bound=ForwardTile)


# The pipelines whose pad variants test a call. The others take any length.
_WHOLE_ROWS = ("qr", "qr_hpad")  # Without spad, seqlen_q must be a multiple of the tile.
_WHOLE_KEYS = ("qr", "qr_hpad", "qr_async", "qr_tdm")  # Without skpad, seqlen_k must be.


def choose_forward(
    spec: Spec,
    problem: Problem,
    *,
    v_layout: VLayout | None = None,
    lse: bool = True,
    heads_first: bool = False,
    paged: str = "",
) -> Choice[ForwardInstance]:
    """The instance that `fmha_fwd` launches, or the nearest one with the spec's own `tile` and `pad`.

    A `v_layout` of None takes whichever the instances have. `heads_first` says that Q lies as [batch, heads, rows].
    `paged` names a kernel for paged KV, whose dispatcher searches in the same way.
    """
    tile = options.tile_option(spec, "tile")
    pad = options.forward_pad_option(spec)
    pipeline = options.pipeline_option(spec)
    facts = facts_of(problem, targets.compute_units(spec))
    asked = pipeline == "qr" or receipts.flags_of(spec, "forward").receipt == 1
    facts |= {"lse": lse, "heads_first": heads_first, "asked": asked, "gfx942": spec.arch == "gfx942"}
    if paged == "batch_prefill":  # Its only caller is in group mode, and later releases have no other.
        facts["group"] = True
    call = _ForwardCall(problem, facts, v_layout, paged)
    path: list[str] = []
    try:
        rows = _bucket(spec, call, pipeline, path)
    except NoKernel as error:
        return Choice(None, path=tuple(path), cause=no_kernel(spec, "forward", str(error)))
    choice = call.search(rows)
    own = _own_kernel(call, rows, choice.instance, tile, pad) if tile or pad else None
    if own and own != choice.instance:
        path.append(f"the spec's own kernel: tile {own.bm0}x{own.bn0}, pad {own.pad}")
        return Choice(replace(own, custom=True), path=tuple(path))
    cause = choice.cause and no_kernel(spec, "forward", f"in the {path[-1]}, {choice.cause}")
    return replace(choice, path=tuple(path), cause=cause)


@dataclass(frozen=True)
class _ForwardCall:
    """One call of `fmha_fwd`, against which rows of the tables are tested."""

    problem: Problem
    facts: Facts
    v_layout: VLayout | None
    paged: str

    def generated(self, rows: Sequence[ForwardRow]) -> list[ForwardRow]:
        """The rows that have instances with this call's features."""
        return [row for row in rows if not first_failure(row.needs, self.facts)]

    def search(self, rows: Sequence[ForwardRow], test_pads: bool = True) -> Choice[ForwardInstance]:
        """The first instance of these rows that takes the call."""
        return first_match(self._candidates(rows, test_pads), lambda each: f"{each.pipeline} {each.pad}")

    def instance(self, row: ForwardRow, pad: str) -> ForwardInstance:
        """A row's instance with these pad flags and this call's features."""
        facts = self.facts
        problem = self.problem
        bias = bias_kind(problem)
        causal_only = row.tile.pipeline == "qr_async_trload_v3" and bool(facts["mask"])
        if row.tile.pipeline == "qr_tdm" and problem.causal:
            causal_only = bias == "none" and not (facts["lse"] or facts["sink"]) and problem.dtype != "fp8"
        return ForwardInstance(
            **vars(row.tile),
            spad=pad[0] == "t",
            skpad=pad[1] == "t",
            dpad=pad[2] == "t",
            dvpad=pad[3] == "t",
            group=bool(facts["group"]),
            mask=bool(facts["mask"]),
            causal_only=causal_only,
            bias=bias,
            lse=bool(facts["lse"]),
            dropout=bool(facts["dropout"]),
            softcap=bool(facts["softcap"]),
            skip=bool(facts["skip"]),
            sink=bool(facts["sink"]),
        )

    def _candidates(
        self, rows: Sequence[ForwardRow], test_pads: bool
    ) -> Iterator[tuple[ForwardInstance, Misfit | None]]:
        for row in rows:
            misfit = self._layout_misfit(row.tile) or row_misfit(row.needs, row.tuned_for + row.requires, self.facts)
            for pad in row.pads:
                instance = self.instance(row, pad)
                yield instance, misfit or (_pad_misfit(instance, self.problem) if test_pads else None)

    def _layout_misfit(self, tile: ForwardTile) -> Misfit | None:
        if self.v_layout is None or self.v_layout == tile.v_layout:
            return None
        return Misfit(FailedTest.FEATURES, f"V must be {_V_LAYOUTS[tile.v_layout]}, and is {_V_LAYOUTS[self.v_layout]}")


def _bucket(spec: Spec, call: _ForwardCall, pipeline: str | None, path: list[str]) -> list[ForwardRow]:
    """The rows for the first pair of head dims that holds the problem's. The steps are added to `path`."""
    problem = call.problem
    release = release_of(spec)
    replaced_pads = _replaced_pads(spec, release)
    table = targets.dispatch_table(spec, "forward")
    flags = receipts.flags_of(spec, "forward")
    path.append(f"{release}, table {table}" + ("" if flags == EVERYTHING else f", {flags}"))

    splits = options.splits_option(spec)
    if TableChange.TDM_PINGPONG in release.table_changes and table == "gfx125":
        _refuse_new_tdm_pipelines(release, call, splits)
    is_prefill = bool(call.paged) and not splits
    # The batch prefill of gfx1250 is another kernel, with the tensor DMA.
    if is_prefill and (not has_paged_tiles(release) or (call.paged, table) == ("batch_prefill", "gfx125")):
        raise NotModelled(f"{PAGED_FUNCTIONS[call.paged]} of {release} is not modelled on {spec.arch}")
    rows: Sequence[ForwardRow] = forward_rows(release, table, problem.dtype, splits, call.paged)
    if is_prefill and not rows:
        raise NoKernel(f"{release} has no {problem.dtype} tiles of {PAGED_FUNCTIONS[call.paged]} for it")
    if splits and not rows:
        raise NoKernel("its split-KV forward is built for fp16, for bf16, and for fp8 with an O of fp8, not of bf16")
    if not rows:
        homes = ", ".join(_archs_with(problem.dtype))
        raise NoKernel(f"{release} has no {problem.dtype} tiles for it; {DEFAULT_RELEASE} has them for {homes}")
    if splits:
        path.append(f"fmha_fwd_splitkv with {splits} split{'s' * (splits > 1)}, then its combine kernel")
    elif call.paged:
        path.append(PAGED_FUNCTIONS[call.paged])
    if call.facts["sink"] and not release.has_sinks:
        raise NoKernel(f"{release} has no sinks; use version={DEFAULT_RELEASE.name}")
    if problem.sink_logits and not release.has_sink_logits:
        raise NoKernel(f"{release} has sink tokens, but no sink logits; use version={DEFAULT_RELEASE.name}")
    api = "split" if splits else call.paged or "forward"
    kept = receipts.kept_by(flags.receipt, release, api, problem.dtype, call.facts)
    rows = receipts.generated_rows(rows, flags, kept)
    if spec.flag("filtered", False):  # Head dims that have no instance with these features then have no bucket.
        rows = call.generated(rows) or rows

    buckets = [(row.tile.hdim_q, row.tile.hdim_v) for row in rows]
    bucket = next(((q, v) for q, v in buckets if problem.hdim_q <= q and problem.hdim_v <= v), None)
    if bucket is None:
        raise NoKernel(f"head dims {problem.hdim_q}/{problem.hdim_v} are above the largest, {max(buckets)[0]}")
    rows = [row for row in rows if (row.tile.hdim_q, row.tile.hdim_v) == bucket]
    path.append(f"{problem.dtype} instances for head dims up to {bucket[0]}/{bucket[1]}")

    present = dict.fromkeys(row.tile.pipeline for row in rows)
    if pipeline and pipeline not in present:
        raise NoKernel(f"the {path[-1]} have no pipeline {pipeline}, only {', '.join(present)}")
    return [
        row._replace(pads=tuple(replaced_pads.get((row.tile.pipeline, pad), pad) for pad in row.pads))
        for row in rows
        if pipeline in (None, row.tile.pipeline)
    ]


def _refuse_new_tdm_pipelines(release: CkRelease, call: _ForwardCall, splits: int) -> None:
    """Refuse the calls that gfx1250 gives to a pipeline which has not been read. The tables hold for the others."""
    problem = call.problem
    facts = call.facts
    hdim = max(problem.hdim_q, problem.hdim_v)
    short_queries = facts["max_seqlen_q"] < 640 and facts["batch_times_heads"] >= facts["twice_compute_units"]
    if splits:
        taken_by = "a split-KV pipeline with the tensor DMA"
    elif call.paged:
        return
    elif problem.dtype not in ("fp16", "bf16"):
        if (problem.hdim_q, problem.hdim_v) not in ((64, 64), (192, 128), (256, 256)):
            return
        taken_by = f"qr_tdm_fp8_sched at head dim {problem.hdim_q}"
    elif facts["softcap"] or facts["dropout"] or facts["skip"] or problem.hdim_q % 8 or problem.hdim_v % 8:
        taken_by = "an extended qr_tdm"
    elif short_queries and 64 < hdim <= 128:
        taken_by = "qr_tdm_pingpong"
    else:
        return
    raise NotModelled(f"on gfx1250, {release} runs {taken_by} for this call, which is not modelled")


def _replaced_pads(spec: Spec, release: CkRelease) -> dict[tuple[str, str], str]:
    revision = spec.choice("instances", options.INSTANCE_LISTS)
    if revision not in release.instance_lists:
        owners = [name for name, other in RELEASES.items() if revision in other.instance_lists]
        raise BadInput(f"instances={revision} is a revision of version={' or '.join(owners)}")
    return options.INSTANCE_LISTS[revision]


def _archs_with(dtype: DType) -> list[str]:
    return [arch for arch in targets.ARCHS if forward_rows(DEFAULT_RELEASE, targets.table_of(arch) or "", dtype)]


def _pad_misfit(instance: ForwardInstance, problem: Problem) -> Misfit | None:
    if instance.group and not (instance.spad and instance.skpad):
        return Misfit(FailedTest.TILE, "group mode needs an instance that pads both lengths")
    reason = _length_failure(instance, problem) or _hdim_failure(instance, problem)
    return Misfit(FailedTest.SHAPE, reason) if reason else None


def _length_failure(instance: ForwardInstance, problem: Problem) -> str | None:
    if instance.group:
        return None
    rows = problem.max_seqlen_q
    keys = problem.max_seqlen_k
    takes_no_keys = instance.pipeline == "qr" and (instance.splits > 0 or not instance.release.unpadded_qr_needs_keys)
    whole_key_tiles = (keys > 0 or takes_no_keys) and keys % instance.bn0 == 0
    if instance.pipeline in _WHOLE_ROWS and not instance.spad and rows % instance.bm0:
        return f"seqlen_q {rows} is not a multiple of {instance.bm0}"
    if instance.paged and not instance.skpad:
        return "the lengths of paged keys are read from memory, so only an instance that pads them takes the call"
    if instance.pipeline in _WHOLE_KEYS and not instance.skpad and not whole_key_tiles:
        return f"seqlen_k {keys} is not a positive multiple of {instance.bn0}"
    if instance.pipeline == "qr_async" and instance.skpad and whole_key_tiles:
        return f"seqlen_k {keys} is a multiple of {instance.bn0}, and this variant takes only lengths with a tail"
    return None


def _hdim_failure(instance: ForwardInstance, problem: Problem) -> str | None:
    """A padded head dim must be a multiple of the pipeline's vector, and any other a multiple of the tile's."""
    vectors = {"qr_hpad": 8, "qr_tdm": 8}
    if instance.release.async_needs_whole_vectors or instance.paged:
        vectors["qr_async"] = 16 if instance.dtype == "fp8" else 8
    whole = instance.bk0max if instance.pipeline == "qr_tdm" else _ROUNDED_HDIMS.get(instance.bk0max, instance.bk0max)
    for name, hdim, padded in (("hdim_q", problem.hdim_q, instance.dpad), ("hdim_v", problem.hdim_v, instance.dvpad)):
        step = vectors.get(instance.pipeline, 1) if padded else whole
        if hdim % step:
            return f"{name} {hdim} is not a multiple of {step}"
    return None


def _own_kernel(
    call: _ForwardCall,
    rows: Sequence[ForwardRow],
    usual: ForwardInstance | None,
    size: tuple[int, int] | None,
    pad: str | None,
) -> ForwardInstance | None:
    """The instance that is nearest to the dispatcher's `usual` one and has the spec's tile size and pad flags."""

    def pick(rows: Sequence[ForwardRow]) -> ForwardInstance | None:
        if not rows:
            return None
        found = call.search(rows).instance
        if found is None and pad:  # The spec's flags will replace the row's, so those need not fit.
            return call.search(rows, test_pads=False).instance
        return found

    own = usual or pick(rows)
    if size and (own is None or (own.bm0, own.bn0) != size):
        # Prefer a tile of that size that the table has, whatever it is tuned for. Otherwise resize the usual one.
        listed = [row._replace(tuned_for=()) for row in rows if (row.tile.bm0, row.tile.bn0) == size]
        same_pipeline = [row for row in listed if own and row.tile.pipeline == own.pipeline]
        found = pick(same_pipeline) or pick(listed)
        if own and not found:
            found = pick(_resized_rows(rows, own, size)) or _resized(own, size)
        own = found
    if own and pad:
        return replace(own, spad=pad[0] == "t", skpad=pad[1] == "t", dpad=pad[2] == "t", dvpad=pad[3] == "t")
    return own


def _resized(tile: TileT, size: tuple[int, int]) -> TileT:
    bm0, bn0 = size
    warp_rows = tile.warp_qk[0]
    warp_keys = max(tile.warp_qk[1], tile.warp_pv[2])
    if bm0 % warp_rows or bn0 % warp_keys:
        raise BadInput(f"tile={bm0}x{bn0} is not a multiple of this kernel's warp tile, {warp_rows}x{warp_keys}")
    return replace(tile, bm0=bm0, bn0=bn0, bk1=min(tile.bk1, bn0), warps=min(tile.warps, bm0 // warp_rows))


def _resized_rows(rows: Sequence[ForwardRow], like: ForwardInstance, size: tuple[int, int]) -> list[ForwardRow]:
    """The rows that `like` comes from, with another tile size, so that the pad variant is chosen anew."""
    tile = record_from(ForwardTile, vars(like))
    return [row._replace(tile=_resized(tile, size), tuned_for=()) for row in rows if row.tile == tile]
