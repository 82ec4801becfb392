"""From a resolved kernel and a case to launch plans."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.space import SPACING
from fmha_ref.families.aiter.plans.stages import aiter_stages
from fmha_ref.families.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.families.ck.plans.stages import ck_stages
from fmha_ref.families.ck.rocm_ck.registry import RocmCkInstance
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.plans.owners import AttentionPlan, HeadOwners
from fmha_ref.families.plans.sources import STAGES, Sources
from fmha_ref.families.plans.stages import Stages
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NotModelled, missing_extra
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles import host
from fmha_ref.tiles.records import Pipeline

_TABLE_BASE = 0x100_0000_0000  # far below the tensors, so that they lie where the model has them


def find_stages(kernel: Kernel, direction: Direction, problem: Problem, sources: Sources) -> Stages:
    """The real kernels of one direction. On first use they are fetched or built."""
    pass_kernel, arch = kernel.passes[direction], kernel.spec.arch
    if not arch.startswith("gfx"):
        raise NotModelled(f"{kernel.spec.family}:{arch} has no code objects here; the torch backend runs it on a GPU")
    if not all(map(importlib.util.find_spec, ("elftools", "msgpack"))):  # before 40 MB are fetched for nothing
        raise missing_extra("kernels", "Running real machine code")
    problem = pass_kernel.pipeline.restated.seen if pass_kernel.pipeline.restated else problem
    if (kernel.spec.family, direction, problem.host_seqlen_k) == ("aiter", "forward", 0):
        raise NotModelled("with no keys AITER launches no forward kernel, so there is none to run")
    if pass_kernel.options.get("addressing") == "repaired" and not sources.code_objects:
        raise BadInput("addressing=repaired mends the model only. To run an object that is mended, give --code-object")
    sources.check_objects([stage for way in kernel.passes for stage in STAGES[way]])
    if isinstance(pass_kernel.instance, ForwardInstance | BackwardInstance | RocmCkInstance):
        found = ck_stages(pass_kernel.instance, arch, pass_kernel.options, problem, sources)
    else:
        found = aiter_stages(pass_kernel.instance, direction, arch, problem, sources)
    for absent in set(STAGES[direction]) - {stage.name for stage in found.stages}:
        if sources.own_object(absent):
            raise BadInput(f"a code object is given for it, but {pass_kernel.instance.name} has no {absent} stage")
    return found


def make_plan(
    kernel: Kernel,
    direction: Direction,
    case: Case,
    sources: Sources | None = None,
    earlier: Mapping[str, np.ndarray] | None = None,
) -> AttentionPlan:
    """One direction of the case. `earlier` holds the results of its forward, if the backward is to read those."""
    stages = find_stages(kernel, direction, case.problem, sources or Sources())
    return bind(kernel.passes[direction].pipeline, stages, case, earlier or {})


def bind(pipeline: Pipeline, stages: Stages, case: Case, earlier: Mapping[str, np.ndarray]) -> AttentionPlan:
    """Lay the case out as the pipeline does, and point the stages at it."""
    tensors = {**case.tensors, **earlier, **stages.tables}
    memory = host.lay_out(pipeline, case.problem, _with_tables(case.placement, stages), tensors)
    host.upload(memory, tensors)
    launches = tuple(stage.launch(memory) for stage in stages.stages)
    unasked = stages.tables.keys() - case.placement.tensors.keys()

    def results() -> Tensors:
        with ieee_mode(), np.errstate(all="ignore"):
            return {name: x for name, x in host.download(pipeline, memory).items() if name not in unasked}

    owners = HeadOwners(memory, {launch.stage: launch for launch in launches}, Selection())
    plan = AttentionPlan(memory, launches, owners, results)
    for launch in launches:
        launch.arguments(plan.bases)  # a wrong object is refused before anything runs
    return plan


def _with_tables(placement: Placement, stages: Stages) -> Placement:
    places = {name: Place(base=_TABLE_BASE + n * SPACING) for n, name in enumerate(stages.tables)}
    places |= placement.tensors
    if "workspace" in stages.tables:
        own, front = placement["dq_acc"], stages.tables["workspace"].size
        if own.strides is not None:
            raise BadInput("this CK lays dq_acc out itself, so it takes no strides")
        if own.after or own.base is not None:
            places["workspace"] = Place(base=None if own.base is None else own.base - front, after=own.after)
        size = stages.workspace_bytes if own.size is None else own.size
        places["dq_acc"] = Place(after="workspace", size=size)
    return replace(placement, tensors=places)
