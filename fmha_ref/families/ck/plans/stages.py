"""CK Tile's real kernels as launches: the forward, with a combine kernel for split-KV, and the backward's three."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fmha_ref.families.ck.build import FEATURES
from fmha_ref.families.ck.instances import BackwardInstance, CkInstance, ForwardInstance
from fmha_ref.families.ck.plans import arguments
from fmha_ref.families.ck.plans.build import CompileUnit, build_unit, built_objects, split_kv_arguments
from fmha_ref.families.ck.plans.marks import BACKWARD_KERNEL, behaviours_of
from fmha_ref.families.ck.plans.packer import Packer
from fmha_ref.families.ck.plans.release_in_tree import departures, read_release
from fmha_ref.families.ck.plans.tree import CK_EXAMPLE, CkTree
from fmha_ref.families.ck.releases import RELEASES, CkRelease
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.sources import Sources, find_in_checkout
from fmha_ref.families.plans.stages import FromCheckout, LaunchPlans, PlanRequest, RealPass, RealStage, find_binary
from fmha_ref.families.plans.wheel import CK_IN_WHEEL, not_in_wheel, wheel_aiter
from fmha_ref.families.spec import Spec
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.memory import AttentionMemory

# Where a checkout of CK, rocm-libraries, AITER or flash-attention keeps CK.
_CK_FOLDERS = (
    ".",
    "projects/composablekernel",
    "3rdparty/composable_kernel",
    "csrc/composable_kernel",
    f"aiter_meta/{CK_IN_WHEEL}",
)
# What each rounding to bf16 compiles to, once for every element or pair. Truncation needs no arithmetic.
_CAST_INSTRUCTIONS = {"nearest_even": r"v_cvt_pk_bf16_f32|v_bfe_u32 .*, 16, 1$", "nearest_away": r"v_add3_u32 .*, 1$"}
_FEWEST_CASTS = 8
_DIES = 8  # CK takes workgroup x to run on die x % 8, on any GPU.


def checkout_at(root: Path) -> CkTree:
    """The CK that `--ck-root` names."""
    holders = "CK, or of rocm-libraries, AITER or flash-attention with its CK checked out"
    return CkTree(find_in_checkout(root, _CK_FOLDERS, f"{CK_EXAMPLE}/generate.py", "--ck-root", holders), pinned=False)


def ck_tree(sources: Sources, release: CkRelease) -> CkTree:
    """CK's sources: in the user's checkout, or else in the pinned wheel."""
    if sources.ck_root is not None:
        return checkout_at(sources.ck_root)
    if not release.in_wheel:
        raise not_in_wheel("CK sources", release.name, "--ck-root")
    return CkTree(wheel_aiter() / CK_IN_WHEEL, pinned=True)


def ck_stage(tree: CkTree, unit: CompileUnit, sources: Sources, units: int, grid: Dim3 | None = None) -> RealStage:
    """One kernel, for a GPU of `units` compute units. A host that does not ask CK for the grid gives its own."""
    packer = Packer(tree, unit, units)
    binary = find_binary(unit.stage, unit.arch, sources, lambda: build_unit(tree, unit))
    fields_of = arguments.backward_fields if unit.api == "bwd" else arguments.forward_fields

    def launch(memory: AttentionMemory) -> AttentionLaunch:
        problem = memory.problem
        bases = {name: tensor.allocation.base for name, tensor in memory.tensors.items()}
        fields = fields_of(memory, bases, packer.fields)
        axes = ("head", "batch", "tile") if unit.api == "batch_prefill" else ("tile", "head", "batch")
        if unit.api == "fwd":
            tiles_last = problem.varlen if unit.v3 else fields["seqlen_k_ptr"]
            axes = ("head", "batch", "tile") if tiles_last else ("head", "tile", "batch")
        launched = grid or packer.pack(fields)[1]
        unknown = ", ".join(arguments.unknown_fields(fields, packer.fields))
        return AttentionLaunch(
            stage=unit.stage,
            code=binary.code,
            kernel=binary.symbol,
            grid=launched,
            block=(binary.code.kernel(binary.symbol).max_workgroup_size, 1, 1),  # CK's launch bound is its block size
            pack=lambda bases: packer.pack(fields_of(memory, bases, packer.fields))[0],
            axes=axes,
            # The grid of a persistent kernel has no axes for heads and sequences.
            remapped=launched[axes.index("head")] != problem.heads or launched[axes.index("batch")] != problem.batch,
            merged_heads=problem.heads // launched[1] if unit.split_kv else 1,
            notes=(f"This CK has arguments that are left at their defaults: {unknown}.",) if unknown else (),
        )

    return RealStage(unit.stage, binary, launch)


def ck_stages(request: PlanRequest, instance: CkInstance, main_grid: Callable[[int], Dim3] | None = None) -> RealPass:
    """Build an instance's kernels. A host that does not ask CK gives `main_grid`, a function of the compute units."""
    compute_units = int(str(request.options["compute_units"]))
    tree = ck_tree(request.sources, instance.release)
    _check_interface(tree, instance)
    units = {unit.stage: unit for unit in _units(request, instance)}
    grids = {"dq_dk_dv": main_grid(compute_units)} if main_grid else {}
    stages = tuple(ck_stage(tree, units[name], request.sources, compute_units, grids.get(name)) for name in units)
    if isinstance(instance, BackwardInstance) and instance.persistent:
        stages = tuple(_persistent(stage, tree, instance) if stage.name == "dq_dk_dv" else stage for stage in stages)
    real = RealPass(stages, arguments.tables(request.problem, as_group=instance.group))
    if "convert_dq" not in units:
        return real
    packer = Packer(tree, units["dq_dk_dv"], compute_units)
    return _with_workspace(real, packer, str(request.options["dq_acc_layout"]), request.problem)


def _persistent(stage: RealStage, tree: CkTree, instance: BackwardInstance) -> RealStage:
    """Tell the launch which worker each workgroup is. In group mode a later host gives each die a run of workers."""
    by_die = instance.group and "NUM_XCDS" in tree.code(BACKWARD_KERNEL)

    def launch(memory: AttentionMemory) -> AttentionLaunch:
        plain = stage.launch(memory)
        workers = range(plain.grid[0])
        workgroups = sorted(workers, key=lambda x: x % _DIES) if by_die else workers
        return replace(plain, worker=workgroups.index)

    return stage._replace(launch=launch)


def _units(request: PlanRequest, instance: CkInstance) -> list[CompileUnit]:
    """What to compile for an instance, in the order of the launches."""
    options = request.options
    if isinstance(instance, ForwardInstance):
        fused = not options["unfused_keys"] and bool(options["rescale_fma"])
        split_kv = split_kv_arguments(instance, request.problem) if instance.splits else {}
        own_cast = None
    else:
        fused = not options["unfused_keys_backward"]
        split_kv = {}
        own_cast = instance.release.backward_bf16_cast
    return [
        CompileUnit(
            name=name,
            stage=stage,
            arch=request.arch,
            fused=fused,
            bf16_cast=own_cast or str(options.get("bf16_cast", "nearest_even")),
            raw_atomics=options.get("atomics") == "raw",
            split_kv=split_kv.get(stage, ""),
            block_n0=instance.bn0 if stage == "convert_dq" else 0,
        )
        for stage, name in instance.stage_names.items()
    ]


def _check_interface(tree: CkTree, instance: CkInstance) -> None:
    """Refuse a spec under which the kernel would get the wrong arguments or buffers. Other differences get a note."""
    release = instance.release
    differing = departures(release, behaviours_of(tree))
    if isinstance(instance, ForwardInstance):
        if instance.dtype == "fp8" and "descales" in differing:
            raise BadInput(
                f"the CK in {tree.root} takes fp8's scales otherwise than the kernel spec says. "
                f"Give descales={differing['descales']}"
            )
    else:
        words = {name: word for name, word in differing.items() if name.startswith("persistent")}
        if replace(instance, release=release.as_stated(Spec("", "", words))).persistent != instance.persistent:
            options = (f"{name}={word}" for name, word in words.items())
            raise BadInput(
                f"the deterministic backward in {tree.root} is {'not ' if instance.persistent else ''}persistent, "
                f"unlike the kernel spec's, so dq_acc would have the wrong size. Give {','.join(options)}"
            )


def _with_workspace(stages: RealPass, packer: Packer, layout: str, problem: Problem) -> RealPass:
    """Add the workspace of a CK that manages its own, and refuse a layout of dq_acc that this CK cannot have.

    Such a CK has layout C, which is B in batch mode. One that takes dq_acc's strides cannot have C in group mode.
    """
    if "workspace_ptr" not in packer.fields:
        if layout == "C" and problem.varlen:
            raise BadInput("this CK takes the strides of dq_acc, which cannot describe dq_acc_layout=C; use A or B")
        return stages
    if layout == "A" or (layout == "B" and problem.varlen):
        raise BadInput(f"this CK lays dq_acc out itself, so use dq_acc_layout=C, not {layout}")
    metadata, size = packer.workspace(problem)
    return replace(stages, tables={**stages.tables, "workspace": metadata}, workspace_bytes=size)


def _default_options(sources: Sources) -> dict[str, object]:
    """Without a checkout, only the wheel's release can be built."""
    return {} if sources.ck_root else {"version": next(each for each in RELEASES.values() if each.in_wheel).name}


def _from_checkout(spec: Spec, problem: Problem, sources: Sources) -> FromCheckout:
    if sources.ck_root is None:
        return FromCheckout({})
    return read_release(spec, problem, checkout_at(sources.ck_root))


def _read_bf16_cast(listing: str, options: Mapping[str, object]) -> dict[str, object]:
    """The rounding to bf16 that a disassembly shows, if the pass has that option."""
    if "bf16_cast" not in options:
        return {}
    counts = {name: len(re.findall(pattern, listing, re.M)) for name, pattern in _CAST_INSTRUCTIONS.items()}
    commonest = max(counts, key=counts.__getitem__)
    return {"bf16_cast": commonest if counts[commonest] >= _FEWEST_CASTS else "truncate"}


PLANS: LaunchPlans[CkInstance] = LaunchPlans(
    stages=ck_stages,
    features=FEATURES,
    default_options=_default_options,
    from_checkout=_from_checkout,
    read_listing=_read_bf16_cast,
    built=built_objects,
)
