"""From a resolved kernel and a case to launch plans."""

import importlib.util
from dataclasses import replace

from fmha_ref.atomics.space import SPACING
from fmha_ref.families.builds import Fusing
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.plans.owners import AttentionPlan, HeadOwners
from fmha_ref.families.plans.sources import STAGES, Sources
from fmha_ref.families.plans.stages import PlanRequest, RealPass
from fmha_ref.families.registry import family_named
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NotModelled, missing_extra
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles import host
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward

_TABLE_BASE = 0x100_0000_0000  # far below the tensors, so that they lie where the model has them


def find_stages(kernel: Kernel, direction: Direction, problem: Problem, sources: Sources) -> RealPass:
    """The real kernels of one pass. On first use they are fetched or built."""
    spec = kernel.spec
    plans = family_named(spec.family).plans
    if plans is None:
        raise NotModelled(f"{spec.family}:{spec.arch} has no code objects here; the torch backend runs it on a GPU")
    if not all(map(importlib.util.find_spec, ("elftools", "msgpack"))):  # before 40 MB are fetched for nothing
        raise missing_extra("kernels", "Running real machine code")
    sources.check_objects([stage for each in kernel.passes for stage in STAGES[each]])

    pass_kernel = kernel.passes[direction]
    if pass_kernel.pipeline.host_change:
        problem = pass_kernel.pipeline.host_change.seen
    found = plans.find(PlanRequest(spec.arch, direction, problem, pass_kernel.options, sources), pass_kernel.instance)
    for absent in set(STAGES[direction]) - {stage.name for stage in found.stages}:
        if sources.given_object(absent):
            raise BadInput(f"a code object is given for it, but {pass_kernel.instance.name} has no {absent} stage")
    return found


def compiled_passes(kernel: Kernel) -> dict[Direction, Fusing]:
    """The passes whose fusing a compiler chose, each with the options that describe it. Assembly has none."""
    fusings = family_named(kernel.spec.family).builds(kernel.spec.arch).fusing
    return {
        direction: fusings[direction]
        for direction, pass_kernel in kernel.passes.items()
        if direction in fusings and fusings[direction].positions in pass_kernel.options
    }


def fusing_is_unsure(kernel: Kernel, sources: Sources) -> bool:
    """Whether the objects may be fused otherwise than the spec says. No compiler flag asks for a given pattern."""
    fusings = compiled_passes(kernel).items()
    unfused = any(fusing.any_unfused(kernel.passes[direction].options) for direction, fusing in fusings)
    return unfused or bool(sources.code_objects)


def make_plan(
    kernel: Kernel, direction: Direction, case: Case, sources: Sources | None = None, earlier: Tensors | None = None
) -> AttentionPlan:
    """The plan of one pass. `earlier` holds the results of its forward, if the backward is to read those."""
    real = find_stages(kernel, direction, case.problem, sources or Sources())
    return bind(kernel.passes[direction].pipeline, real, case, earlier or {})


def bind(pipeline: Forward | Backward, real: RealPass, case: Case, earlier: Tensors) -> AttentionPlan:
    """Lay the case out as the pipeline does, and point the real kernels at it."""
    if real.make_plan and isinstance(pipeline, Forward):
        return real.make_plan(pipeline, case)
    tensors = {**case.tensors, **earlier, **real.tables}
    memory = host.lay_out(pipeline, case.problem, _with_tables(case.placement, real), tensors)
    host.upload(memory, tensors, case.drawn_rows, pages=case.pages_to_copy)
    launches = tuple(stage.launch(memory) for stage in real.stages)
    owners = HeadOwners(memory, pipeline.schedule, {launch.stage: launch for launch in launches}, Selection())
    tables = real.tables.keys() - case.placement.tensors.keys()
    plan = AttentionPlan(memory, launches, owners, pipeline, tables, case.heads_to_copy)
    for launch in launches:
        launch.arguments(plan.bases)  # a wrong object is refused before anything runs
    return plan


def _with_tables(placement: Placement, real: RealPass) -> Placement:
    """Add a place for each of the host's tables. A workspace takes the place of dq_acc, which then follows it."""
    places = {name: Place(base=_TABLE_BASE + n * SPACING) for n, name in enumerate(real.tables)}
    places |= placement.tensors
    if "workspace" in real.tables:
        dq_acc = placement["dq_acc"]
        if dq_acc.strides is not None:
            raise BadInput("this kernel lays dq_acc out itself, so it takes no strides")
        if dq_acc.after or dq_acc.base is not None:
            base = None if dq_acc.base is None else dq_acc.base - real.tables["workspace"].size
            places["workspace"] = Place(base=base, after=dq_acc.after)
        size = real.workspace_bytes if dq_acc.size is None else dq_acc.size
        places["dq_acc"] = Place(after="workspace", size=size)
    return replace(placement, tensors=places)
