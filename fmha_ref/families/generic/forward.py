"""The forward of a described kernel: from its choices to the parts of `tiles/forward.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np

from fmha_ref.arith.casts import Cast, Overflow
from fmha_ref.families.common import forward_layouts
from fmha_ref.families.generic.epilogue import empty_lse_of, epilogue_of
from fmha_ref.families.generic.orders import JOINS, SumOrder, roundings
from fmha_ref.families.generic.soft_cap import soft_cap_of
from fmha_ref.families.generic.splits import with_splits
from fmha_ref.families.generic.steps import GUARDS, Function, Steps
from fmha_ref.mx.p_cast import UnscaledCast
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import DESCALES, round_up
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.elementwise import LOG2E, LOG2E_64, ONE, Rescale
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.ops import Tile
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import CastNarrowP, CastP, OnlineSoftmax, Scalars
from fmha_ref.tiles.sums import Carry, RowSum, Tree
from fmha_ref.tiles.work import Schedule, TileShape, Work, WorkRow, query_blocks

_RESCALES = {"scaled": Rescale.SCALED, "difference": Rescale.DIFFERENCE, "fused": Rescale.FUSED}
_V_DESCALES = {"first": "early_o_scale", "reciprocal": "reciprocal_scale", "last": "late_o_scale"}
_MOST_NARROW_ADDS = 20  # A long chain in 16 bits would lose whole keys.


def forward_of(steps: Steps) -> Forward:
    """The record of the forward."""
    problem = steps.problem
    choices = steps.choices
    elements = steps.arithmetic.elements
    tile = steps.tile()
    starts_at_rope = problem.hdim_q > problem.hdim_v and choices["qk_first"] == "rope"
    gemm_qk = steps.gemm("qk_order", first=problem.hdim_v if starts_at_rope else 0)
    first_factor = ONE
    if choices["scale_at"] == "scores":
        first_factor = steps.with_log2e(problem.softcap or steps.scale)
    elif elements.bits == 8 or problem.softcap:
        raise NotModelled(f"scale_at={choices['scale_at']} is not modelled with fp8 or with a soft cap")
    else:
        gemm_qk = steps.scaling(gemm_qk, "right" if choices["scale_at"] == "q" else "left")
    score = soft_cap_of(steps) if problem.softcap else steps.score(tile.block_m, first_factor)
    softmax = _softmax(steps, tile.block_n)
    kernel = Forward(
        tile=tile,
        schedule=_schedule(steps, tile),
        layouts=forward_layouts(problem, elements),
        guards={"forward": GUARDS},
        knows_addresses=False,
        lse_in_base_2=steps.lse_in_base_2,
        functions=steps.functions,
        ftz=steps.ftz,
        float_cast=steps.float_cast,
        scalars=Scalars(first_factor, np.float32(steps.scale), empty_lse_of(steps) if steps.splits == 1 else -np.inf),
        read_scalars=_scalar_reader(steps, softmax),
        gemm_qk=gemm_qk,
        score=_PrefixScore(**vars(score)) if choices["walk"] == "prefix_first" else score,
        softmax=softmax,
        cast_p=_cast_p(steps),
        gemm_pv=steps.gemm("pv_order"),
        epilogue=epilogue_of(steps, softmax),
        o_cast=steps.cast("out_cast", steps.o_format),
    )
    return with_splits(steps, kernel) if steps.splits > 1 else kernel


def _schedule(steps: Steps, tile: TileShape) -> Schedule:
    choices = steps.choices
    walk = choices["walk"]
    masked_first = walk == "masked_first" and steps.problem.mask != "none"
    fuses_unmasked = choices["exponent_fma"] == "unmasked"
    is_counted = fuses_unmasked and choices["masked_tiles"] == "counted"
    if walk == "prefix_first" and (fuses_unmasked or steps.splits > 1):
        raise NotModelled("walk=prefix_first is not modelled with key splits or with exponent_fma=unmasked")

    def schedule(sequence: Sequence, head: int) -> Work:
        window = steps.window(sequence)
        # With sink tokens the walk starts at key 0, and the tiles between them and the window are masked whole.
        walked = window._replace(sinks=0, y=sequence.seqlen_q) if window.sinks else window
        work = query_blocks(walked, sequence, head, tile).with_columns(descending=walk == "descending")
        if masked_first:
            work = work.with_columns(first_key=first_masked_block(work, window, tile.block_m))
        if walk == "prefix_first":
            work = _after_prefix(work, window, tile.block_n)
        if fuses_unmasked:
            first = _counted(work, window, tile, steps.problem.causal) if is_counted else first_hidden_key(work, window)
            work = work.with_columns(unfused_from=first // tile.block_n * tile.block_n)
        return work

    return schedule


def _after_prefix(work: Work, window: Window, block_n: int) -> Work:
    """Two walks: over the keys that were cached before, and then in fresh tiles over those of the query rows."""
    prefix = max(window.keys - window.rows, 0)
    own_keys = np.clip(work.q_end - 1 + window.x, prefix, window.keys) - prefix
    return work.with_columns(
        sink_end=round_up(prefix, block_n), k_start=prefix, k_end=prefix + round_up(own_keys, block_n)
    )


class _PrefixScore(Score):
    """The prefix's last tile also hides the keys that belong to the second walk."""

    def mask(self, tiles: Tiles, s: Tile, at: Batch) -> Tile:
        s = super().mask(tiles, s, at)
        own_keys = at.first.work.k_start - at.first.k_start
        if 0 < own_keys < at.first.width:
            s[:, own_keys:] = -np.inf
        return s


def first_masked_block(work: Work, window: Window, block: int) -> np.ndarray:
    """For each workgroup, the first key of the square blocks that hide a score. Padded rows are hidden in all."""
    return np.where(work.q_end > window.rows, 0, first_hidden_key(work, window) // block * block)


def first_hidden_key(work: Work, window: Window) -> np.ndarray:
    """For each workgroup, the first key on the right that its first row does not see."""
    return np.clip(work.q_start + window.x, 0, window.keys)


def _counted(work: Work, window: Window, tile: TileShape, causal: bool) -> np.ndarray:
    """The first masked key, counted back from the last tile: the diagonal's tiles, and one more for a tail."""
    has_tail = window.keys % tile.block_n > 0 or (causal and window.rows % tile.block_m > 0)
    return np.maximum(work.k_end - (causal * (tile.block_m // tile.block_n) + has_tail) * tile.block_n, 0)


def _softmax(steps: Steps, block_n: int) -> OnlineSoftmax:
    choices = steps.choices
    threshold = None
    if choices["rescale_threshold"] != "none":
        threshold = choices.number("rescale_threshold") / (LOG2E_64 if steps.in_base_e else 1)
    fuses_carry = choices["row_sum_fma"] == "true"
    narrow_sum = None
    if steps.arithmetic.elements.bits == 16 and choices["row_sum_type"] == "narrow":
        narrow_sum = _narrow_sum(steps, block_n)
        row_sum = RowSum((Carry(0, fuses_carry),))
    else:
        row_sum = _row_sum(choices["row_sum"], choices["row_sum_carry"], fuses_carry, block_n)
    return OnlineSoftmax(
        rescale=_RESCALES[choices["rescale"]],
        row_sum=row_sum,
        narrow_sum=narrow_sum,
        guarded_max=True,
        unfused_keys=tuple(range(block_n)) if choices["exponent_fma"] == "none" else steps.unfused_keys(),
        rescale_threshold=threshold,
        exp=steps.power(base_e=True) if steps.in_base_e else None,
    )


@cache
def _row_sum(text: str, carry: str, fused: bool, block_n: int) -> RowSum:
    """`carry` says to what the rescaled sum of the earlier tiles is added."""
    order = SumOrder.parse("row_sum", text)
    waves = order.lane_sums(block_n)
    if carry == "tile":
        return RowSum((Carry(order.joined(waves), fused),))
    if carry == "first_wave":
        first, *others = (JOINS[order.across_lanes](lanes) for lanes in waves)
        return RowSum((JOINS[order.across_waves]([Carry(first, fused), *others]),))

    def in_first_key(tree: Tree) -> Tree:
        return (in_first_key(tree[0]), *tree[1:]) if isinstance(tree, tuple) else Carry(tree, fused)

    lanes = [Carry(lane, fused) if carry == "lane" else in_first_key(lane) for wave in waves for lane in wave]
    numbers = iter(range(len(lanes)))
    return RowSum(tuple(lanes), order.joined([[next(numbers) for _ in wave] for wave in waves]))


def _narrow_sum(steps: Steps, block_n: int) -> Function:
    """A tile's sum of the P that was cast, with each add rounded to P's type."""
    order = SumOrder.parse("row_sum", steps.choices["row_sum"])
    tree = order.tree(block_n)
    if roundings(tree) > _MOST_NARROW_ADDS:
        raise NotModelled(f"row_sum_type=narrow needs a row_sum that puts no key through over {_MOST_NARROW_ADDS} adds")
    p_cast = steps.cast("p_cast", steps.arithmetic.elements)
    sum_cast = Cast(steps.arithmetic.elements)

    def total(branch: Tree, terms: np.ndarray) -> np.ndarray:
        if isinstance(branch, tuple):
            return reduce(lambda a, b: sum_cast.round(a + b), (total(each, terms) for each in branch))
        return terms[branch]  # type: ignore[index]

    return lambda p: total(tree, p_cast.round(p).swapaxes(0, 1))[:, None]


def _cast_p(steps: Steps) -> CastP | CastNarrowP:
    elements = steps.arithmetic.elements
    if elements.bits == 16:
        return CastP(steps.cast("p_cast", elements))
    factor = np.float32(steps.choices.number("p_scale"))
    threshold = steps.choices["rescale_threshold"]
    if factor * 2 ** (0 if threshold == "none" else int(threshold)) > elements.largest:
        raise NotModelled(f"with p_scale={factor:g} and rescale_threshold={threshold}, P overflows {elements.name}")
    cast = Cast(elements, overflow=Overflow.SATURATE)
    return CastNarrowP(UnscaledCast(cast, factor))


ReadScalars = Callable[[Scalars, AttentionMemory, WorkRow], Scalars]


def _scalar_reader(steps: Steps, softmax: OnlineSoftmax) -> ReadScalars | None:
    """What takes fp8's descales and a head's sink logit into a workgroup's scalars."""
    problem = steps.problem
    readers: list[ReadScalars] = []
    if problem.dtype == "fp8":
        if problem.softcap:
            raise NotModelled("generic is not modelled with fp8 and a soft cap together")
        choices = steps.choices
        readers.append(_Descales(choices["descales"], _V_DESCALES[choices["v_descale"]], choices.number("p_scale")))
    if problem.sink_logits:
        if steps.stores_sums and steps.choices["sink"] != "first":
            raise NotModelled(f"merge={steps.choices['merge']} is modelled with sink=first only")
        readers.append(partial(_with_sink, steps, softmax, steps.choices["sink"]))

    def read(scalars: Scalars, memory: AttentionMemory, work: WorkRow) -> Scalars:
        for reader in readers:
            scalars = reader(scalars, memory, work)
        return scalars

    return read if readers else None


@dataclass(frozen=True)
class _Descales:
    order: str
    o_factor: str  # the field of `Scalars` that takes V's descale
    p_scale: int

    def __call__(self, scalars: Scalars, memory: AttentionMemory, work: WorkRow) -> Scalars:
        q, k, v = (memory[name].array[0] for name in DESCALES)

        def descaled(factor: np.float32) -> np.float32:
            return factor * q * k if self.order == "in_turn" else factor * (q * k)

        scalars = scalars._replace(scale_log2=descaled(scalars.scale_log2), scale=descaled(scalars.scale))
        return scalars._replace(**{self.o_factor: v / np.float32(self.p_scale)})


def _with_sink(
    steps: Steps, softmax: OnlineSoftmax, place: str, scalars: Scalars, memory: AttentionMemory, work: WorkRow
) -> Scalars:
    """The sink is a key without a value. Only the first split has it."""
    logit = memory["sink"].array[work.head]
    if work.split or logit == -np.inf:
        return scalars
    in_base_2 = not steps.in_base_e if steps.stores_sums else steps.lse_in_base_2
    scalars = scalars._replace(empty_lse=float(logit * LOG2E if in_base_2 else logit))
    if place != "first":
        scalars = scalars._replace(sink_logit=logit)
    if place != "last":
        m = logit if steps.in_base_e else logit * LOG2E
        if softmax.rescale is not Rescale.SCALED:
            m /= steps.last_factor(scalars)
        # Every lane that carries a sum starts with its share of 1.
        scalars = scalars._replace(initial_max=float(m), initial_sum=(place == "first") / len(softmax.row_sum.lanes))
    return scalars
