"""CK's generated `fmha_bwd`: device, data type, head dim, then tiles and pad variants in order. It never backtracks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.conditions import Facts, facts_of, first_failure
from fmha_ref.families.ck.instances import ROWS_1D, BackwardInstance, bias_kind
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, CkRelease, release_of
from fmha_ref.families.ck.search import Failure, Stage, first_match, no_kernel, row_failure, rows_with_tile, tile_option
from fmha_ref.families.ck.tile_tables import Row, backward_rows
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.problem import Problem

BACKWARD_OPTIONS = ("version", "targets", "compute_units", "tile", "pad", "tile_backward", "pad_backward")

_PADS = ((0, 0), (0, 8), (0, 1), (8, 8), (1, 0), (1, 8), (1, 1))  # dpad, dvpad
_TRLOAD_PADS = ((0, 0), (8, 8))
_FORWARD_ONLY = {"softcap": "soft cap", "sink_tokens": "sink tokens", "min_seqlen_q": "min_seqlen_q"}


def choose_backward(spec: Spec, problem: Problem, *, alone: bool = False) -> Choice[BackwardInstance]:
    """`alone` says that no forward runs, so that `tile` and `pad` mean the backward's."""
    facts = facts_of(problem, targets.compute_units(spec))
    path: list[str] = []
    try:
        rows = _bucket(spec, problem, path)
    except NoKernel as error:
        return Choice(None, path=tuple(path), cause=no_kernel(spec, "backward", str(error)))
    choice = _search(rows, problem, facts)
    own = customise(spec, problem, choice.require(), alone)  # every bucket ends with a tile that takes anything
    if not own.custom:
        return replace(choice, path=tuple(path))
    path.append(f"the spec's own kernel: tile {own.bm0}x{own.bn0}, dpad {own.dpad}, dvpad {own.dvpad}")
    return Choice(own, path=tuple(path))


def check_backward_options(spec: Spec, problem: Problem) -> None:
    """For a forward, which reads neither."""
    tile_option(spec, "tile_backward")
    _pad_option(spec, "pad_backward", problem)


def backward_instances(release: CkRelease, table: str, problem: Problem) -> list[BackwardInstance]:
    """Every generated instance with the problem's type and features, whatever its shape."""
    if missing_from_backward(problem, release):
        return []
    facts = facts_of(problem, compute_units=1)
    built = [row for row in backward_rows(release, table) if not first_failure(row.needs, facts)]
    return [instance for instance, _ in _candidates(built, problem, facts)]


def customise(spec: Spec, problem: Problem, usual: BackwardInstance, alone: bool) -> BackwardInstance:
    """The instance with the spec's tile and pad flags."""
    tile_name, pad_name = (
        name if alone and f"{name}_backward" not in spec.options else f"{name}_backward" for name in ("tile", "pad")
    )
    own, tile = usual, tile_option(spec, tile_name)
    if tile and tile != (own.bm0, own.bn0):
        rows = [row for row in backward_rows(own.release, own.table) if row.fields["hdim"] == own.hdim]
        own = replace(_with_tile(rows, problem, facts_of(problem, targets.compute_units(spec)), tile), dbias=own.dbias)
    own = _with_pads(own, **_pad_option(spec, pad_name, problem))
    return replace(own, custom=own != usual)


def missing_from_backward(problem: Problem, release: CkRelease) -> str | None:
    """What the problem has that no backward instance has."""
    if problem.dtype not in ("fp16", "bf16"):
        return f"CK's backward takes fp16 and bf16, not {problem.dtype}"
    if problem.sink_logits and not release.has_sinks:
        return f"{release} has no sinks; use version={DEFAULT_RELEASE.name}"
    absent = [words for name, words in _FORWARD_ONLY.items() if getattr(problem, name)]
    return f"CK's backward has no {absent[0]}" if absent else None


def row_instance(row: Row, problem: Problem, dpad: int, dvpad: int) -> BackwardInstance:
    """A table row's instance with the problem's features."""
    short = any(test.fact == "max_seqlen_q" and int(test.operand) < ROWS_1D for test in row.tuned_for)
    instance = BackwardInstance(
        **row.fields,
        dpad=dpad,
        dvpad=dvpad,
        spad=problem.varlen or short or problem.max_seqlen_q % ROWS_1D != 0,
        dtype=problem.dtype,
        group=problem.varlen,
        mask=problem.mask != "none",
        bias=bias_kind(problem),
        dbias=problem.bias is not None,
        dropout=problem.dropout_p > 0,
        deterministic=problem.deterministic,
    )
    return _with_pads(instance)


def _with_pads(instance: BackwardInstance, **pads: int) -> BackwardInstance:
    """The scheduled pipeline needs vectors of 8 elements; without them CK's selector takes the plain one."""
    instance = replace(instance, **pads) if pads else instance  # type: ignore[arg-type]
    if not instance.pipeline.startswith("kr_ktr_vr"):
        return instance
    return replace(instance, pipeline="kr_ktr_vr" if 1 in (instance.dpad, instance.dvpad) else "kr_ktr_vr_iglp")


def _bucket(spec: Spec, problem: Problem, path: list[str]) -> list[Row]:
    release, table = release_of(spec), targets.dispatch_table(spec, "backward")
    path.append(f"{release}, table {table}")
    if cause := missing_from_backward(problem, release):
        raise NoKernel(cause)
    rows, hdim = backward_rows(release, table), max(problem.hdim_q, problem.hdim_v)
    bucket = next((row.fields["hdim"] for row in rows if hdim <= row.fields["hdim"]), None)
    if bucket is None:
        raise NoKernel(f"head dim {hdim} is above the largest, {rows[-1].fields['hdim']}")
    path.append(f"{problem.dtype} instances for head dims up to {bucket}")
    return [row for row in rows if row.fields["hdim"] == bucket]


def _search(rows: Sequence[Row], problem: Problem, facts: Facts) -> Choice[BackwardInstance]:
    return first_match(_candidates(rows, problem, facts), lambda instance: instance.pipeline)


def _candidates(
    rows: Sequence[Row], problem: Problem, facts: Facts
) -> Iterator[tuple[BackwardInstance, Failure | None]]:
    for row in rows:
        failure = row_failure(row, facts)
        for pads in _TRLOAD_PADS if "trload" in row.fields["pipeline"] else _PADS:
            instance = row_instance(row, problem, *pads)
            yield instance, failure or _pad_failure(instance, problem)


def _pad_failure(instance: BackwardInstance, problem: Problem) -> Failure | None:
    for name, hdim, pad in (("hdim_q", problem.hdim_q, instance.dpad), ("hdim_v", problem.hdim_v, instance.dvpad)):
        if hdim % (step := pad or instance.hdim):
            return Stage.SHAPE, f"{name} {hdim} is not a multiple of {step}"
    return None


def _with_tile(rows: Sequence[Row], problem: Problem, facts: Facts, tile: tuple[int, int]) -> BackwardInstance:
    """The table's own row of that size if it fits, or else the dispatcher's general tile, resized."""
    general = [row for row in rows if "qr_qtr_dor" not in row.fields["pipeline"]]
    listed = rows_with_tile(rows if problem.host_seqlen_q <= tile[0] else general, tile)
    if listed and (instance := _search(listed, problem, facts).instance):
        return instance
    like = _search(general, problem, facts).require()
    steps = like.warp_k_13, like.warp_k_02
    if tile[0] % steps[0] or tile[1] % steps[1]:
        raise BadInput(f"tile {tile[0]}x{tile[1]} is not a multiple of this kernel's steps, {steps[0]}x{steps[1]}")
    return replace(like, bm0=tile[0], bn0=tile[1], bk4=min(like.bk4, tile[1]))


def _pad_option(spec: Spec, name: str, problem: Problem) -> dict[str, int]:
    """dpad and dvpad, as in 88 or tf; or the forward's four letters, of which skpad has no meaning here."""
    if name not in spec.options:
        return {}
    match = re.fullmatch("(?:([tf])[tf])?([tf018])([tf018])", spec.options[name])
    if not match:
        raise BadInput(
            f"{name}={spec.options[name]} is not valid; give dpad and dvpad (each 0, 8 or 1), as in 88, "
            "or t or f for each of spad, skpad, dpad and dvpad"
        )
    letters = {"f": "0", "t": "1" if problem.hdim_q % 8 or problem.hdim_v % 8 else "8"}
    dpad, dvpad = (int(letters.get(flag, flag)) for flag in match.groups()[1:])
    return {"dpad": dpad, "dvpad": dvpad} | ({"spad": match[1] == "t"} if match[1] else {})
