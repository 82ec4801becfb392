"""CK Tile's forward and its three backward stages as launches."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from fmha_ref.families.ck.instances import CkInstance, ForwardInstance
from fmha_ref.families.ck.plans import arguments
from fmha_ref.families.ck.plans.build import Instance, build_instance, built_objects
from fmha_ref.families.ck.plans.packer import Fields, Packer
from fmha_ref.families.ck.plans.split_kv import template_arguments
from fmha_ref.families.ck.plans.tree import CK_EXAMPLE, Tree
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, RELEASES, CkRelease
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.sources import Sources, find_in_checkout
from fmha_ref.families.plans.stages import LaunchPlans, PlanRequest, RealPass, RealStage, find_binary
from fmha_ref.families.plans.wheel import CK_IN_WHEEL, not_in_wheel, wheel_aiter
from fmha_ref.gpu.plan import Bases, Dim3
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.tensors import AttentionMemory

# Where a checkout of CK, rocm-libraries, AITER or flash-attention keeps CK.
_CK_FOLDERS = (".", "projects/composablekernel", "3rdparty/composable_kernel", "csrc/composable_kernel")
# What each rounding to bf16 compiles to, once for every element or pair. Truncation needs no arithmetic.
_CAST_INSTRUCTIONS = {"nearest_even": r"v_cvt_pk_bf16_f32|v_bfe_u32 .*, 16, 1$", "nearest_away": r"v_add3_u32 .*, 1$"}
_FEWEST_CASTS = 8


def ck_tree(sources: Sources, release: CkRelease) -> Tree:
    """CK's sources: in the user's checkout, or else in the pinned wheel."""
    if sources.ck_root is not None:
        root = find_in_checkout(sources.ck_root, _CK_FOLDERS, f"{CK_EXAMPLE}/generate.py", "--ck-root")
        return Tree(root, pinned=False)
    if not release.in_wheel:
        raise not_in_wheel("CK sources", release.name, "--ck-root")
    return Tree(wheel_aiter() / CK_IN_WHEEL, pinned=True)


class CkStage:
    """One instance: its machine code, and its host code."""

    def __init__(self, tree: Tree, instance: Instance, sources: Sources, compute_units: int) -> None:
        self.name, self.packer = instance.stage, Packer(tree, instance, compute_units)
        self.binary = find_binary(self.name, instance.arch, sources, lambda: build_instance(tree, instance))
        self._v3 = instance.v3
        self.grid: Dim3 | None = None  # for a host that does not ask CK

    @property
    def stage(self) -> RealStage:
        return RealStage(self.name, self.binary, self._launch)

    def _fields(self, memory: AttentionMemory, bases: Bases) -> Fields:
        of_pass = arguments.forward_fields if self.name in ("forward", "combine") else arguments.backward_fields
        return of_pass(memory, bases, self.packer.fields)

    def _launch(self, memory: AttentionMemory) -> AttentionLaunch:
        p, (_, code, kernel) = memory.problem, self.binary
        fields = self._fields(memory, {name: tensor.allocation.base for name, tensor in memory.tensors.items()})
        axes = ("tile", "head", "batch")
        if self.name == "forward" and "o_acc" not in memory:
            turned = p.varlen if self._v3 else fields["seqlen_k_ptr"]
            axes = ("head", "batch", "tile") if turned else ("head", "tile", "batch")
        grid = self.grid or self.packer.pack(fields)[1]
        unknown = ", ".join(arguments.unknown_fields(fields, self.packer.fields))
        return AttentionLaunch(
            stage=self.name,
            code=code,
            kernel=kernel,
            grid=grid,
            block=(code.kernel(kernel).max_workgroup_size, 1, 1),  # CK's launch bound is its block size
            pack=lambda bases: self.packer.pack(self._fields(memory, bases))[0],
            axes=axes,
            remapped=(grid[axes.index("head")], grid[axes.index("batch")]) != (p.heads, p.batch),  # persistent
            notes=(f"This CK has arguments that are left at their defaults: {unknown}.",) if unknown else (),
        )


def ck_stages(request: PlanRequest, instance: CkInstance, main_grid: Callable[[int], Dim3] | None = None) -> RealPass:
    """Build an instance's kernels. A host that does not ask CK gives `main_grid`, a function of the compute units."""
    arch, _, problem, options, sources = request
    units = int(str(options["compute_units"]))
    tree = ck_tree(sources, instance.release)
    _check_release(tree, instance.release)
    split_kv: dict[str, str] = {}
    if isinstance(instance, ForwardInstance):
        names, fused = {"forward": instance.name}, not options["unfused_keys"] and bool(options["rescale_fma"])
        if instance.combine_name:
            names["combine"], split_kv = instance.combine_name, template_arguments(instance, problem)
    else:
        names = {"dot_do_o": instance.dot_do_o_name, "dq_dk_dv": instance.name}
        names |= {"convert_dq": instance.convert_dq_name} if instance.convert_dq_name else {}
        fused = not options["unfused_keys_backward"]
    cast = str(options.get("bf16_cast", "nearest_even"))
    raw = options.get("atomics") == "raw"
    builds = [
        Instance(
            name=name,
            stage=stage,
            arch=arch,
            fused=fused,
            bf16_cast=cast,
            raw_atomics=raw,
            split_kv=split_kv.get(stage, ""),
        )
        for stage, name in names.items()
    ]
    built = {build.stage: CkStage(tree, build, sources, units) for build in builds}
    if main_grid:
        built["dq_dk_dv"].grid = main_grid(units)
    stages = RealPass(tuple(each.stage for each in built.values()), arguments.tables(problem))
    if "convert_dq" not in built:
        return stages
    return _with_workspace(stages, built["dq_dk_dv"].packer, str(options["dq_acc_layout"]), problem)


def _check_release(tree: Tree, release: CkRelease) -> None:
    """Releases name their instances differently, so the wrong one would only say that an instance is missing."""
    reads_descales = "scale_p" not in tree.argument_fields("fwd")
    if reads_descales != release.reads_descales:
        found = " or ".join(name for name, other in RELEASES.items() if other.reads_descales == reads_descales)
        raise BadInput(
            f"{tree.root} has the interface of version={found}, but the kernel spec has version={release.name}"
        )


def _with_workspace(stages: RealPass, packer: Packer, layout: str, problem: Problem) -> RealPass:
    """A CK that manages its own workspace has layout C. One that takes dq_acc's strides cannot have it in groups."""
    if "workspace_ptr" not in packer.fields:
        if layout == "C" and problem.varlen:
            raise BadInput("this CK takes the strides of dq_acc, which cannot describe dq_acc_layout=C; use A or B")
        return stages
    if layout == "A" or (layout == "B" and problem.varlen):
        raise BadInput(f"this CK lays dq_acc out itself, so use dq_acc_layout=C, not {layout}")
    metadata, size = packer.workspace(problem)
    return replace(stages, tables={**stages.tables, "workspace": metadata}, workspace_bytes=size)


def _default_options(sources: Sources) -> dict[str, object]:
    """A checkout is taken to be of the default release. Without one, only the wheel's release can be built."""
    release = DEFAULT_RELEASE if sources.ck_root else next(each for each in RELEASES.values() if each.in_wheel)
    return {"version": release.name}


def _read_bf16_cast(listing: str, options: Mapping[str, object]) -> dict[str, object]:
    """The rounding to bf16 that a disassembly shows, if the pass has that option."""
    if "bf16_cast" not in options:
        return {}
    counts = {name: len(re.findall(pattern, listing, re.M)) for name, pattern in _CAST_INSTRUCTIONS.items()}
    commonest = max(counts, key=counts.__getitem__)
    return {"bf16_cast": commonest if counts[commonest] >= _FEWEST_CASTS else "truncate"}


PLANS: LaunchPlans[CkInstance] = LaunchPlans(
    stages=ck_stages,
    features={
        *("varlen", "padded_varlen", "window", "unequal_hdims", "min_seqlen_q"),
        *("bias", "alibi", "softcap", "dropout", "sink_tokens", "sink_logits"),
    },
    default_options=_default_options,
    read_listing=_read_bf16_cast,
    built=built_objects,
)
