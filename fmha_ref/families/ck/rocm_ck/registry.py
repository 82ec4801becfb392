"""rocm_ck's precompiled variants as of rocm-libraries #7804, and which of them its host launches, on what grid."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.backward_dispatch import customise, missing_from_backward, row_instance
from fmha_ref.families.ck.conditions import no_kernel
from fmha_ref.families.ck.instances import ROWS_1D, BackwardInstance, BiasKind, bias_kind
from fmha_ref.families.ck.releases import release_of
from fmha_ref.families.ck.rocm_ck.checkout import Registry
from fmha_ref.families.ck.tile_tables import backward_rows
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

ARCHS = ("gfx90a", "gfx942")
HOST_BLOCK_N0 = {32: 128, 64: 128, 96: 128, 128: 128, 256: 64}  # the host's copy of the kernel's key tile, by head dim
PAD = 8  # the dpad and dvpad of every variant

DQDKDV_PREFIX = "fmha_bwd_dqdkdv_"
_DQDKDV = """
    fp16_d32_batch bf16_d32_batch fp16_d96_batch bf16_d96_batch
    fp16_d128_batch bf16_d128_batch fp16_d256_batch bf16_d256_batch
    fp16_d128_batch_cmask fp16_d128_batch_cmask_br fp16_d128_batch_swa fp16_d128_batch_det
    fp16_d128_group bf16_d128_group fp16_d128_group_cmask fp16_d128_group_det fp16_d128_group_dropout
    fp16_d128_group_ebias fp16_d128_group_alibi fp16_d128_group_ebias_dbias
    fp16_d128_batch_ebias bf16_d128_batch_ebias fp16_d128_batch_alibi bf16_d128_batch_alibi
    fp16_d128_batch_ebias_dbias bf16_d128_batch_ebias_dbias fp16_d128_batch_dropout fp16_d128_batch_cmask_det
    fp16_d64_batch bf16_d64_batch
"""
_DOT_DO_O = """
    fp16_d32_batch fp16_d128_batch bf16_d128_batch fp16_d64_batch fp16_d96_batch fp16_d256_batch
    fp16_d128_group bf16_d128_group fp16_d128_batch_npad
"""
_BIAS_KINDS: dict[str, BiasKind] = {"ELEMENTWISE": "bias", "ALIBI": "alibi"}
_CONVERT_DQ_HDIMS = (64, 128, 256)  # each has a variant for both types and both modes


class UnknownVariant(BadInput, NoKernel):
    """A name that is mistyped, or that only a checkout has."""


@dataclass(frozen=True, kw_only=True)
class DqDkDvVariant:
    """A precompiled variant of the main backward kernel. A call asks with such a record, without a name."""

    name: str = ""
    dtype: str
    hdim_q: int
    hdim_v: int
    group: bool = False
    mask: bool = False  # its type and window are run-time scalars
    dropout: bool = False
    deterministic: bool = False
    bias: BiasKind = "none"
    dbias: bool = False

    def differences(self, other: "DqDkDvVariant") -> list[str]:
        """The features that are unequal. `findVariant` compares them all."""
        return [name for name, value in vars(self).items() if name != "name" and value != getattr(other, name)]


def _parse(name: str) -> DqDkDvVariant:
    dtype, hdim, *words = name.split("_")
    bias: BiasKind = "alibi" if "alibi" in words else "none"
    return DqDkDvVariant(
        name=DQDKDV_PREFIX + name,
        dtype=dtype,
        hdim_q=int(hdim[1:]),
        hdim_v=int(hdim[1:]),
        group="group" in words,
        mask="cmask" in words or "swa" in words,
        dropout="dropout" in words,
        deterministic="det" in words,
        bias="bias" if "ebias" in words else bias,
        dbias="dbias" in words,
    )


DQDKDV_VARIANTS = {name: _parse(name) for name in _DQDKDV.split()}


def _variants_of(checkout: Registry) -> dict[str, DqDkDvVariant]:
    """By the fields of each configuration, and not by its name."""
    variants = {}
    for name, fields in checkout.variants.items():
        try:
            variants[name.removeprefix(DQDKDV_PREFIX)] = DqDkDvVariant(
                name=name,
                dtype=fields["dtype"].lower(),
                hdim_q=int(fields["hdim_q"]),
                hdim_v=int(fields["hdim_v"]),
                group=fields.get("mode") == "GROUP",
                mask=fields.get("has_mask") == "true" or fields.get("mask_type", "NO_MASK") not in ("NO_MASK", "NONE"),
                dropout=fields.get("has_dropout") == "true",
                deterministic=fields.get("is_deterministic") == "true",
                bias=_BIAS_KINDS.get(fields.get("bias_type", ""), "none"),
                dbias=fields.get("has_bias_grad") == "true",
            )
        except (KeyError, ValueError):
            raise BadInput(f"cannot read the table {checkout.files[0]}: {name} lacks a type or a head dim") from None
    return variants


@dataclass(frozen=True)
class RocmCkInstance:
    """The variant of dq_dk_dv that runs, and the tile by which the host sizes the grid."""

    name: str
    ck: BackwardInstance  # the CK Tile kernel that the variant is a build of
    host_block_n0: int  # the keys for which the host launches one workgroup; the kernel works on ck.bn0
    fallbacks: tuple[str, ...]  # the other stages that rocm_ck has no variant of, so that CK Tile's stand in

    @property
    def persistent(self) -> bool:
        """Whether the kernel has a fixed number of workers, which number their own jobs."""
        return self.ck.persistent

    def grid(self, problem: Problem, compute_units: int) -> tuple[int, int, int]:
        """The workgroups that the host launches for dq_dk_dv."""
        if self.persistent:
            return compute_units, 1, 1
        return ceil_div(problem.host_seqlen_k, self.host_block_n0), problem.heads, problem.batch


def choose(spec: Spec, problem: Problem, checkout: Registry | None = None) -> Choice[RocmCkInstance]:
    """The variant that the spec names, or else the one that `findVariant` gives. A checkout has its own."""
    variants = _variants_of(checkout) if checkout else DQDKDV_VARIANTS
    query = DqDkDvVariant(
        dtype=problem.dtype,
        hdim_q=problem.hdim_q,
        hdim_v=problem.hdim_v,
        group=problem.varlen,
        mask=problem.mask != "none",
        dropout=problem.dropout_p > 0,
        deterministic=problem.deterministic,
        bias=bias_kind(problem),
        dbias=problem.bias is not None,
    )
    try:
        _check_build(spec, problem)
    except NoKernel as error:
        return Choice(None, cause=no_kernel(spec, "backward", str(error)))
    choice = _by_name(spec, query, variants) if "variant" in spec.options else _by_features(query, variants)
    if choice.instance is None:
        return Choice(None, choice.refused, choice.path, no_kernel(spec, "backward", choice.cause))
    variant = choice.instance
    rows = [row for row in backward_rows(release_of(spec), "gfx9") if row.tile.hdim >= variant.hdim_q]
    if not rows:
        return Choice(None, cause=no_kernel(spec, "backward", f"CK Tile has no tile for {variant.name}"))
    host_block_n0 = HOST_BLOCK_N0.get(variant.hdim_q, rows[0].tile.bn0)
    tiled = spec
    if checkout and (tile := checkout.tiles.get(variant.hdim_q)):
        host_block_n0 = tile[1]
        tiled = spec if "tile" in spec.options else spec.with_options(tile="{}x{}".format(*tile))
    if checkout and checkout.block_n0:
        host_block_n0 = checkout.block_n0
    ck = customise(tiled, problem, replace(row_instance(rows[0], problem, PAD, PAD), dbias=variant.dbias), alone=True)
    others = _other_stages(variant, problem)
    fallbacks = tuple(stage for stage, name in others.items() if name is None)
    instance = RocmCkInstance(variant.name, ck, spec.integer("host_block_n0", host_block_n0), fallbacks)

    path = list(choice.path)
    for stage, stand_in in (("dot_do_o", ck.dot_do_o_name), ("convert_dq", ck.convert_dq_name)):
        name = others[stage] or f"rocm_ck has no variant, so {stand_in} of CK Tile stands in"
        path.append(f"{stage}: {name}")
    path.append(f"grid {instance.grid(problem, targets.compute_units(spec))} for tiles of {ck.bn0} keys")
    return Choice(instance, choice.refused, tuple(path))


def _check_build(spec: Spec, problem: Problem) -> None:
    targets.dispatch_table(spec, "backward")
    if spec.arch not in ARCHS:
        raise NoKernel(f"rocm_ck's tile table covers only {' and '.join(ARCHS)}")
    cause = missing_from_backward(problem, release_of(spec))
    if cause:
        raise NoKernel(cause)


def _by_features(query: DqDkDvVariant, variants: Mapping[str, DqDkDvVariant]) -> Choice[DqDkDvVariant]:
    """`findVariant` gives the first with equal features. Unlike CK's dispatcher, it never rounds a head dim up."""
    refused: list[Refusal] = []
    for variant in variants.values():
        if not variant.differences(query):
            return Choice(variant, tuple(refused), (f"findVariant gives {variant.name}",))
        refused.append(Refusal(variant.name, _mismatch(variant, query)))
    nearest = min(variants.values(), key=lambda variant: len(variant.differences(query)))
    cause = f"findVariant returns null. The nearest variant, {nearest.name}, {_mismatch(nearest, query)}"
    return Choice(None, tuple(refused), ("findVariant returns null",), cause)


def check_options(spec: Spec, checkout: Registry | None) -> None:
    """Refuse a bad value of rocm_ck's own options in a forward, which does not read them."""
    spec.integer("host_block_n0", 1)
    if "variant" in spec.options:
        _named(spec, _variants_of(checkout) if checkout else DQDKDV_VARIANTS)


def _named(spec: Spec, variants: Mapping[str, DqDkDvVariant]) -> DqDkDvVariant:
    name = spec.options["variant"].removeprefix(DQDKDV_PREFIX)
    if name not in variants:
        near = difflib.get_close_matches(name, variants, 1, 0)[0]
        raise UnknownVariant(f"rocm_ck has no variant {spec.options['variant']!r}. Did you mean {near}?")
    return variants[name]


def _by_name(spec: Spec, query: DqDkDvVariant, variants: Mapping[str, DqDkDvVariant]) -> Choice[DqDkDvVariant]:
    variant = _named(spec, variants)
    # Only the look-up asks for equal head dims: the kernel pads any multiple of 8. And dbias may go unasked.
    padded = range(PAD, variant.hdim_q, PAD)
    hdim_q = variant.hdim_q if query.hdim_q in padded else query.hdim_q
    hdim_v = variant.hdim_q if query.hdim_v in padded else query.hdim_v
    query = replace(query, dbias=variant.dbias, hdim_q=hdim_q, hdim_v=hdim_v)
    if variant.differences(query):
        reason = _mismatch(variant, query)
        return Choice(None, (Refusal(variant.name, reason),), cause=f"{variant.name} {reason}")
    return Choice(variant, path=(f"the spec names {variant.name}",))


def _mismatch(variant: DqDkDvVariant, query: DqDkDvVariant) -> str:
    def differences(side: DqDkDvVariant) -> str:
        return ", ".join(f"{name}={str(getattr(side, name)).lower()}" for name in variant.differences(query))

    return f"has {differences(variant)}, and the problem has {differences(query)}"


def _other_stages(variant: DqDkDvVariant, problem: Problem) -> dict[str, str | None]:
    """rocm_ck's variants of dot_do_o and of convert_dq for this call, or None where it has none."""
    kind = f"{variant.dtype}_d{variant.hdim_q}_{'group' if variant.group else 'batch'}"
    needs_padding = problem.max_seqlen_q % ROWS_1D != 0 or problem.hdim_v != variant.hdim_v
    wanted = [kind] if needs_padding else [f"{kind}_npad", kind]
    return {
        "dot_do_o": next((f"fmha_bwd_ograd_dot_o_{name}" for name in wanted if name in _DOT_DO_O.split()), None),
        "convert_dq": f"fmha_bwd_convert_dq_{kind}_det" if variant.hdim_q in _CONVERT_DQ_HDIMS else None,
    }
