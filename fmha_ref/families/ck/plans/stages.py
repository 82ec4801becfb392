"""CK Tile's forward and its three backward stages as launches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fmha_ref.families.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.families.ck.plans import arguments
from fmha_ref.families.ck.plans.build import Instance, build_instance
from fmha_ref.families.ck.plans.packer import Fields, Packer
from fmha_ref.families.ck.plans.split_kv import template_arguments
from fmha_ref.families.ck.plans.tree import Tree
from fmha_ref.families.ck.releases import RELEASES, CkRelease
from fmha_ref.families.ck.rocm_ck.registry import RocmCkInstance
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import Stage, Stages, find_binary
from fmha_ref.gpu.plan import Bases, Dim3
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.tensors import AttentionMemory


def ck_tree(sources: Sources, release: CkRelease) -> Tree:
    return Tree(sources.ck(release.name, release.in_wheel), pinned=sources.ck_root is None)


class CkStage:
    """One instance: its machine code, and its host code."""

    def __init__(self, tree: Tree, instance: Instance, sources: Sources, compute_units: int) -> None:
        self.name, self.packer = instance.stage, Packer(tree, instance, compute_units)
        self.binary = find_binary(self.name, instance.arch, sources, lambda: build_instance(tree, instance))
        self._v3 = instance.v3
        self.grid: Dim3 | None = None  # for a host that does not ask CK

    @property
    def stage(self) -> Stage:
        return Stage(self.name, self.binary, self._launch)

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


def ck_stages(
    chosen: ForwardInstance | BackwardInstance | RocmCkInstance,
    arch: str,
    options: Mapping[str, Any],
    problem: Problem,
    sources: Sources,
) -> Stages:
    """`options` are the resolved spec's. A rocm_ck variant is built as the CK Tile instance that it wraps."""
    instance = chosen.ck if isinstance(chosen, RocmCkInstance) else chosen
    tree, units = ck_tree(sources, instance.release), options["compute_units"]
    _check_release(tree, instance.release)
    split_kv: dict[str, str] = {}
    if isinstance(instance, ForwardInstance):
        names, fused = {"forward": instance.name}, not options["unfused_keys"] and options["rescale_fma"]
        if instance.combine_name:
            names["combine"], split_kv = instance.combine_name, template_arguments(instance, problem)
    else:
        names = {"dot_do_o": instance.dot_do_o_name, "dq_dk_dv": instance.name}
        names |= {"convert_dq": instance.convert_dq_name} if instance.convert_dq_name else {}
        fused = not options["unfused_keys_backward"]
    cast = options.get("ck_bf16_cast", options.get("bf16_cast", "nearest_even"))  # the first is the family aiter's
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
    if isinstance(chosen, RocmCkInstance):
        built["dq_dk_dv"].grid = chosen.grid(problem, units)
    stages = Stages(tuple(each.stage for each in built.values()), arguments.tables(problem))
    if "convert_dq" not in built:
        return stages
    return _with_workspace(stages, built["dq_dk_dv"].packer, options["dq_acc_layout"], problem)


def _check_release(tree: Tree, release: CkRelease) -> None:
    """Releases name their instances differently, so the wrong one would only say that an instance is missing."""
    reads_descales = "scale_p" not in tree.argument_fields("fwd")
    if reads_descales != release.reads_descales:
        found = " or ".join(name for name, other in RELEASES.items() if other.reads_descales == reads_descales)
        raise BadInput(
            f"{tree.root} has the interface of version={found}, but the kernel spec has version={release.name}"
        )


def _with_workspace(stages: Stages, packer: Packer, layout: str, problem: Problem) -> Stages:
    """A CK that manages its own workspace has layout C. One that takes dq_acc's strides cannot have it in groups."""
    if "workspace_ptr" not in packer.fields:
        if layout == "C" and problem.varlen:
            raise BadInput("this CK takes the strides of dq_acc, which cannot describe dq_acc_layout=C; use A or B")
        return stages
    if layout == "A" or (layout == "B" and problem.varlen):
        raise BadInput(f"this CK lays dq_acc out itself, so use dq_acc_layout=C, not {layout}")
    metadata, size = packer.workspace(problem)
    return replace(stages, tables={**stages.tables, "workspace": metadata}, workspace_bytes=size)
