"""What rocm_ck's host launches for a problem: three variants, and a grid from its own copy of the tile size."""

import difflib
from dataclasses import dataclass, replace

from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.backward_dispatch import customise, missing_from_backward, row_instance
from fmha_ref.families.ck.instances import ROWS_1D, BackwardInstance, bias_kind
from fmha_ref.families.ck.releases import release_of
from fmha_ref.families.ck.rocm_ck.variants import (
    DQDKDV_PREFIX,
    DQDKDV_VARIANTS,
    HOST_BLOCK_N0,
    PAD,
    DqDkDvSpec,
    DqDkDvVariant,
    find_convert_dq,
    find_dot_do_o,
    find_dqdkdv,
)
from fmha_ref.families.ck.search import no_kernel
from fmha_ref.families.ck.tile_tables import backward_rows
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

ARCHS = ("gfx90a", "gfx942")


@dataclass(frozen=True)
class RocmCkInstance:
    """The variants of the three stages that run, and the tile by which the host sizes the grid."""

    variant: DqDkDvVariant
    ck: BackwardInstance  # the CK Tile kernel that the variant is a build of
    host_block_n0: int  # the keys for which the host launches one workgroup; the kernel works on ck.bn0
    dot_do_o: str | None  # rocm_ck's variant; with None, CK Tile's own stands in
    convert_dq: str | None

    @property
    def name(self) -> str:
        """The name of the dq_dk_dv variant."""
        return self.variant.name

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The stages that rocm_ck lacks."""
        return tuple(stage for stage in ("dot_do_o", "convert_dq") if getattr(self, stage) is None)

    @property
    def persistent(self) -> bool:
        """Whether the kernel has a fixed number of workers, which number their own jobs."""
        return self.ck.deterministic and self.ck.release.persistent_deterministic

    def grid(self, problem: Problem, compute_units: int) -> tuple[int, int, int]:
        """The workgroups that the host launches for dq_dk_dv."""
        if self.persistent:
            return compute_units, 1, 1
        return ceil_div(problem.host_seqlen_k, self.host_block_n0), problem.heads, problem.batch


def choose(spec: Spec, problem: Problem) -> Choice[RocmCkInstance]:
    """The variant that the spec names, or else the one that `findVariant` gives."""
    query = DqDkDvSpec(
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
    choice = _by_name(spec, query) if "variant" in spec.options else _by_features(query)
    if choice.instance is None:
        return Choice(None, choice.refused, choice.path, no_kernel(spec, "backward", choice.cause))
    instance = _instance(spec, problem, choice.instance)
    path = [*choice.path, *(_stage_step(instance, stage) for stage in ("dot_do_o", "convert_dq"))]
    path.append(f"grid {instance.grid(problem, targets.compute_units(spec))} for tiles of {instance.ck.bn0} keys")
    return Choice(instance, choice.refused, tuple(path))


def _check_build(spec: Spec, problem: Problem) -> None:
    targets.dispatch_table(spec, "backward")
    if spec.arch not in ARCHS:
        raise NoKernel(f"rocm_ck's tile table covers only {' and '.join(ARCHS)}")
    cause = missing_from_backward(problem, release_of(spec))
    if cause:
        raise NoKernel(cause)


def _by_features(query: DqDkDvSpec) -> Choice[DqDkDvVariant]:
    found = find_dqdkdv(query)
    tried = DQDKDV_VARIANTS[: DQDKDV_VARIANTS.index(found)] if found else DQDKDV_VARIANTS
    refused = tuple(Refusal(variant.name, _mismatch(variant, query)) for variant in tried)
    if found:
        return Choice(found, refused, (f"findVariant gives {found.name}",))
    nearest = min(DQDKDV_VARIANTS, key=lambda variant: len(variant.spec.differences(query)))
    cause = f"findVariant returns null. The nearest variant, {nearest.name}, {_mismatch(nearest, query)}"
    return Choice(None, refused, ("findVariant returns null",), cause)


def check_options(spec: Spec) -> None:
    """Refuse a bad value of rocm_ck's own options in a forward, which does not read them."""
    spec.integer("host_block_n0", 1)
    if "variant" in spec.options:
        _named(spec)


def _named(spec: Spec) -> DqDkDvVariant:
    variants = {variant.name.removeprefix(DQDKDV_PREFIX): variant for variant in DQDKDV_VARIANTS}
    name = spec.options["variant"].removeprefix(DQDKDV_PREFIX)
    if name not in variants:
        near = difflib.get_close_matches(name, variants, 1, 0)[0]
        raise BadInput(f"rocm_ck has no variant {spec.options['variant']!r}. Did you mean {near}?")
    return variants[name]


def _by_name(spec: Spec, query: DqDkDvSpec) -> Choice[DqDkDvVariant]:
    variant = _named(spec)
    # Only the look-up asks for equal head dims: the kernel pads any multiple of 8. And dbias may go unasked.
    own = variant.spec
    padded = range(PAD, own.hdim_q, PAD)
    hdim_q = own.hdim_q if query.hdim_q in padded else query.hdim_q
    hdim_v = own.hdim_q if query.hdim_v in padded else query.hdim_v
    query = replace(query, dbias=own.dbias, hdim_q=hdim_q, hdim_v=hdim_v)
    if own.differences(query):
        reason = _mismatch(variant, query)
        return Choice(None, (Refusal(variant.name, reason),), cause=f"{variant.name} {reason}")
    return Choice(variant, path=(f"the spec names {variant.name}",))


def _mismatch(variant: DqDkDvVariant, query: DqDkDvSpec) -> str:
    def differences(spec: DqDkDvSpec) -> str:
        return ", ".join(f"{name}={str(getattr(spec, name)).lower()}" for name in variant.spec.differences(query))

    return f"has {differences(variant.spec)}, and the problem has {differences(query)}"


def _instance(spec: Spec, problem: Problem, variant: DqDkDvVariant) -> RocmCkInstance:
    own = variant.spec
    needs_padding = own.group or problem.max_seqlen_q % ROWS_1D != 0 or problem.hdim_v != own.hdim_v
    dot_do_o = find_dot_do_o(own.dtype, own.hdim_v, own.group, needs_padding)
    convert_dq = find_convert_dq(own.dtype, own.hdim_q, own.group)
    rows = [row for row in backward_rows(release_of(spec), "gfx9") if row.tile.hdim == own.hdim_q]
    instance = replace(row_instance(rows[0], problem, PAD, PAD), dbias=own.dbias)
    return RocmCkInstance(
        variant,
        customise(spec, problem, instance, alone=True),
        spec.integer("host_block_n0", HOST_BLOCK_N0[own.hdim_q]),
        dot_do_o.name if dot_do_o else None,
        convert_dq.name if convert_dq else None,
    )


def _stage_step(instance: RocmCkInstance, stage: str) -> str:
    stand_in = getattr(instance.ck, f"{stage}_name")
    return f"{stage}: {getattr(instance, stage) or f'rocm_ck has no variant, so {stand_in} of CK Tile stands in'}"
