"""CK's generated `fmha_fwd`: device, data type, head dims, then tiles and pad variants. It never backtracks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.conditions import Facts, facts_of, first_failure
from fmha_ref.families.ck.instances import ForwardInstance, VLayout, bias_kind
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, RELEASES, CkRelease, release_of
from fmha_ref.families.ck.search import Failure, Stage, first_match, no_kernel, row_failure, rows_with_tile, tile_option
from fmha_ref.families.ck.tile_tables import Row, forward_pipelines, forward_rows
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.problem import Problem

FORWARD_OPTIONS = ("version", "pipeline", "targets", "compute_units", "instances", "filtered", "tile", "pad", "splits")
MAX_SPLITS = 128

# Pad variants that a revision had in place of today's. rocm-libraries #6526 was reverted for the hole this leaves.
_INSTANCE_LISTS: dict[str, dict[tuple[str, str], str]] = {"shipped": {}, "pr6526": {("qr_async", "tftt"): "ffff"}}

_ROUNDED_HDIMS = {80: 96, 96: 128, 160: 256}
_LAYOUTS = {"row": "row-major (head dim contiguous)", "column": "column-major (keys contiguous)"}


class PadTests(NamedTuple):
    """What the dispatcher asks of a call before it takes a pad variant."""

    rows: bool = False  # without spad, whole query tiles
    keys: bool = False  # without skpad, whole key tiles
    only_key_tails: bool = False  # with skpad, anything but whole key tiles
    vector: int = 1  # with dpad or dvpad, a multiple of this
    rounds_hdim: bool = True  # without them, a multiple of the rounded bk0max


_PAD_TESTS = {
    "qr": PadTests(rows=True, keys=True),
    "qr_hpad": PadTests(rows=True, keys=True, vector=8),
    "qr_async": PadTests(keys=True, only_key_tails=True),
    "qr_tdm": PadTests(keys=True, vector=8, rounds_hdim=False),
}


def choose_forward(
    spec: Spec, problem: Problem, *, v_layout: VLayout | None = None, lse: bool = True, heads_first: bool = False
) -> Choice[ForwardInstance]:
    """`v_layout` None takes whichever the instances have. `heads_first` says that Q lies as [batch, heads, rows]."""
    tile, pad = tile_option(spec, "tile"), _pad_option(spec)
    pipeline = spec.choice("pipeline", forward_pipelines()) if "pipeline" in spec.options else None
    facts = facts_of(problem, targets.compute_units(spec)) | {"lse": lse, "heads_first": heads_first}
    call = _Call(problem, facts | {"asked": pipeline == "qr"}, v_layout)
    path: list[str] = []
    try:
        rows = _bucket(spec, call, pipeline, path)
    except NoKernel as error:
        return Choice(None, path=tuple(path), cause=no_kernel(spec, "forward", str(error)))
    choice = call.search(rows)
    if (tile or pad) and (own := _own_kernel(call, rows, choice.instance, tile, pad)) != choice.instance:
        assert own is not None
        path.append(f"the spec's own kernel: tile {own.bm0}x{own.bn0}, pad {own.pad}")
        return Choice(replace(own, custom=True), path=tuple(path))
    cause = choice.cause and no_kernel(spec, "forward", f"in the {path[-1]}, {choice.cause}")
    return replace(choice, path=tuple(path), cause=cause)


def check_forward_options(spec: Spec) -> None:
    """For a backward, which reads none of these. `pad` is left out, since it may be the backward's."""
    tile_option(spec, "tile")
    spec.choice("pipeline", forward_pipelines())
    spec.choice("instances", _INSTANCE_LISTS)
    spec.integer("splits", 0, 0, MAX_SPLITS)


def forward_instances(release: CkRelease, table: str, problem: Problem, lse: bool) -> list[ForwardInstance]:
    """Every generated instance with the problem's type and features, whatever its shape; receipt 1's too."""
    call = _Call(problem, facts_of(problem, compute_units=1) | {"lse": lse, "asked": True}, None)
    built = [row for row in forward_rows(release, table, problem.dtype) if not first_failure(row.needs, call.facts)]
    return [call.instance(row, pad) for row in built for pad in row.pads if pad.startswith("tt") or not problem.varlen]


def _bucket(spec: Spec, call: "_Call", pipeline: str | None, path: list[str]) -> list[Row]:
    """The rows for the first pair of head dims that holds the problem's."""
    problem, release = call.problem, release_of(spec)
    revision = spec.choice("instances", _INSTANCE_LISTS)
    if revision not in release.instance_lists:
        owners = [name for name, other in RELEASES.items() if revision in other.instance_lists]
        raise BadInput(f"instances={revision} is a revision of version={' or '.join(owners)}")
    table = targets.dispatch_table(spec, "forward")
    path.append(f"{release}, table {table}")
    if splits := spec.integer("splits", 0, 0, MAX_SPLITS):
        rows = _split_rows(release, table, call, splits)
        path.append(f"fmha_fwd_splitkv with {splits} splits, then its combine kernel")
    elif not (rows := list(forward_rows(release, table, problem.dtype))):
        homes = [
            arch for arch in targets.ARCHS if forward_rows(DEFAULT_RELEASE, str(targets.table_of(arch)), problem.dtype)
        ]
        raise NoKernel(
            f"{release} has no {problem.dtype} tiles for it; {DEFAULT_RELEASE} has them for {', '.join(homes)}"
        )
    if call.facts["sink"] and not release.has_sinks:
        raise NoKernel(f"{release} has no sinks; use version={DEFAULT_RELEASE.name}")
    if spec.flag("filtered", False):  # generated for this call's features alone, so a pair without them is not there
        rows = [row for row in rows if not first_failure(row.needs, call.facts)] or rows
    pairs = [(row.fields["hdim_q"], row.fields["hdim_v"]) for row in rows]
    pair = next(((q, v) for q, v in pairs if problem.hdim_q <= q and problem.hdim_v <= v), None)
    if pair is None:
        raise NoKernel(f"head dims {problem.hdim_q}/{problem.hdim_v} are above the largest, {max(pairs)[0]}")
    rows = [row for row, its in zip(rows, pairs, strict=True) if its == pair]
    path.append(f"{problem.dtype} instances for head dims up to {pair[0]}/{pair[1]}")
    present = dict.fromkeys(row.fields["pipeline"] for row in rows)
    if pipeline and pipeline not in present:
        raise NoKernel(f"the {path[-1]} have no pipeline {pipeline}, only {', '.join(present)}")
    swaps = _INSTANCE_LISTS[revision]
    return [
        row._replace(pads=tuple(swaps.get((row.fields["pipeline"], pad), pad) for pad in row.pads))
        for row in rows
        if pipeline in (None, row.fields["pipeline"])
    ]


def _split_rows(release: CkRelease, table: str, call: "_Call", splits: int) -> list[Row]:
    rows = forward_rows(release, table, call.problem.dtype, split=True)
    if not rows:
        raise NoKernel("its split-KV forward is built for fp16, for bf16, and for fp8 with an O of fp8, not of bf16")
    return [row._replace(fields=row.fields | {"splits": splits}) for row in rows]


@dataclass(frozen=True)
class _Call:
    problem: Problem
    facts: Facts
    v_layout: VLayout | None

    def search(self, rows: Sequence[Row], test_pads: bool = True) -> Choice[ForwardInstance]:
        return first_match(self._candidates(rows, test_pads), lambda i: f"{i.pipeline} {i.pad}")

    def _candidates(self, rows: Sequence[Row], test_pads: bool) -> Iterator[tuple[ForwardInstance, Failure | None]]:
        for row in rows:
            failure = self._layout_failure(row) or row_failure(row, self.facts)
            for pad in row.pads:
                instance = self.instance(row, pad)
                if failure or not test_pads:
                    yield instance, failure
                elif instance.group and not pad.startswith("tt"):
                    yield instance, (Stage.TILE, "group mode needs spad and skpad")
                else:
                    reason = _pad_failure(instance, self.problem)
                    yield instance, (Stage.SHAPE, reason) if reason else None

    def _layout_failure(self, row: Row) -> Failure | None:
        if self.v_layout is None or self.v_layout == row.fields["v_layout"]:
            return None
        return Stage.FEATURES, f"V must be {_LAYOUTS[row.fields['v_layout']]}, and is {_LAYOUTS[self.v_layout]}"

    def instance(self, row: Row, pad: str) -> ForwardInstance:
        traits: dict[str, Any] = {
            name: bool(self.facts[name]) for name in ("group", "mask", "lse", "dropout", "softcap", "skip", "sink")
        }
        bias, pipeline = bias_kind(self.problem), row.fields["pipeline"]
        plain = bias == "none" and not (traits["lse"] or traits["sink"]) and self.problem.dtype != "fp8"
        causal_only = (pipeline == "qr_tdm" and plain and self.problem.causal) or (
            pipeline == "qr_async_trload_v3" and traits["mask"]
        )
        return ForwardInstance(**row.fields, **traits, **_pad_flags(pad), bias=bias, causal_only=causal_only)


def _pad_flags(pad: str) -> dict[str, Any]:
    return {name: letter == "t" for name, letter in zip(("spad", "skpad", "dpad", "dvpad"), pad, strict=True)}


def _pad_failure(instance: ForwardInstance, problem: Problem) -> str | None:
    i = instance
    tests = _PAD_TESTS.get(i.pipeline, PadTests())
    if i.pipeline == "qr_async":
        tests = tests._replace(vector=i.release.async_hdim_multiple)
    if not i.group:
        rows, keys = problem.max_seqlen_q, problem.max_seqlen_k
        whole_key_tiles = (keys > 0 or i.splits > 0) and keys % i.bn0 == 0
        if tests.rows and not i.spad and rows % i.bm0:
            return f"seqlen_q {rows} is not a multiple of {i.bm0}"
        if tests.keys and not i.skpad and not whole_key_tiles:
            return f"seqlen_k {keys} is not a positive multiple of {i.bn0}"
        if tests.only_key_tails and i.skpad and whole_key_tiles:
            return f"seqlen_k {keys} is a multiple of {i.bn0}, and this variant takes only lengths with a tail"
    whole = _ROUNDED_HDIMS.get(i.bk0max, i.bk0max) if tests.rounds_hdim else i.bk0max
    for name, hdim, padded in (("hdim_q", problem.hdim_q, i.dpad), ("hdim_v", problem.hdim_v, i.dvpad)):
        if hdim % (step := tests.vector if padded else whole):
            return f"{name} {hdim} is not a multiple of {step}"
    return None


def _pad_option(spec: Spec) -> str | None:
    pad = spec.options.get("pad")
    if pad is not None and not re.fullmatch("[tf]{4}", pad):
        raise BadInput(f"pad={pad} is not valid; give t or f for each of spad, skpad, dpad and dvpad, as in tftt")
    return pad


def _own_kernel(
    call: _Call, rows: Sequence[Row], usual: ForwardInstance | None, tile: tuple[int, int] | None, pad: str | None
) -> ForwardInstance | None:
    """The nearest instance, with the spec's tile and pad flags."""

    def pick(rows: Sequence[Row]) -> ForwardInstance | None:
        if not rows:
            return None
        return call.search(rows).instance or (call.search(rows, test_pads=False).instance if pad else None)

    own = usual or pick(rows)
    if tile and (own is None or (own.bm0, own.bn0) != tile):
        listed = rows_with_tile(rows, tile)
        same = [row for row in listed if own and row.fields["pipeline"] == own.pipeline]
        own = pick(same) or pick(listed) or (own and (pick(_resized(rows, own, tile)) or _resize(own, tile)))
    return replace(own, **_pad_flags(pad)) if own and pad else own


def _resize(instance: ForwardInstance, tile: tuple[int, int]) -> ForwardInstance:
    (bm0, bn0), (rows, keys, _) = tile, instance.warp_qk
    keys = max(keys, instance.warp_pv[2])
    if bm0 % rows or bn0 % keys:
        raise BadInput(f"tile={bm0}x{bn0} is not a multiple of this kernel's warp tile, {rows}x{keys}")
    return replace(instance, bm0=bm0, bn0=bn0, bk1=min(instance.bk1, bn0), warps=min(instance.warps, bm0 // rows))


def _resized(rows: Sequence[Row], like: ForwardInstance, tile: tuple[int, int]) -> list[Row]:
    """The rows of one instance with another tile, so that the pad variant is chosen anew."""
    sizes = {name: getattr(_resize(like, tile), name) for name in ("bm0", "bn0", "bk1", "warps")}
    own = [row for row in rows if all(getattr(like, name) == value for name, value in row.fields.items())]
    return [row._replace(fields=row.fields | sizes, tuned_for=()) for row in own]
