"""What a family provides so that its real kernels can run: `LaunchPlans`, and the stages that it finds."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from fmha_ref.families.kernel import Direction
from fmha_ref.families.plans.owners import AttentionLaunch, AttentionPlan
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.memory import AttentionMemory

InstanceT = TypeVar("InstanceT")

# Kernels that an object may hold beside its main one. They clear and prepare workspaces, which a plan does itself.
_HOUSEKEEPING = re.compile("Prezero|PrepareWorkspace")


class Binary(NamedTuple):
    """One kernel in a loaded code object."""

    path: Path
    code: CodeObject
    symbol: str


def _left_to_the_pass(memory: AttentionMemory) -> AttentionLaunch:
    raise NotImplementedError("a stage without a launch needs `RealPass.make_plan`")


class RealStage(NamedTuple):
    """A real kernel that has been found or built. `launch` points it at the tensors of a run."""

    name: str
    binary: Binary
    launch: Callable[[AttentionMemory], AttentionLaunch] = _left_to_the_pass


@dataclass(frozen=True)
class RealPass:
    """The real kernels of one pass, in the order in which they run."""

    stages: tuple[RealStage, ...]
    tables: Tensors = field(default_factory=dict)  # arrays that the host prepares, such as cu_seqlens_q
    workspace_bytes: int = 0  # if not 0, dq_acc has this size, and lies right behind the table `workspace`
    # For a forward whose host converts the inputs or merges the results: it makes the whole plan itself.
    make_plan: Callable[[Forward, Case], AttentionPlan] | None = None


class PlanRequest(NamedTuple):
    """One pass whose real kernels a family is asked for."""

    arch: str
    direction: Direction
    problem: Problem  # as the kernel sees it, after any change that its host makes
    options: Mapping[str, object]  # the spec options that this pass reads, resolved
    sources: Sources


class FromCheckout(NamedTuple):
    """What a user's checkout says about a spec."""

    options: Mapping[str, object]  # those that the spec leaves out, and the checkout settles
    notes: tuple[str, ...] = ()  # what was found, and where it contradicts what the spec states


@dataclass(frozen=True, kw_only=True)
class LaunchPlans(Generic[InstanceT]):
    """How the emulator and the hip backend reach a family's code objects."""

    # Fetches or builds the kernels of an instance that the family's dispatcher picked.
    stages: Callable[[PlanRequest, InstanceT], RealPass]
    # The features of a problem that reach the kernels' arguments. Any other is refused, so none is dropped in silence.
    features: Collection[str]
    # The spec options that go with these sources, for a run that states no spec.
    default_options: Callable[[Sources], Mapping[str, object]] = lambda sources: {}
    # Reads from the user's checkout which release it is.
    from_checkout: Callable[[Spec, Problem, Sources], FromCheckout] = lambda spec, problem, sources: FromCheckout({})
    # A sentence for each of an instance's objects in the checkout that is not the one that the model was held to.
    other_objects: Callable[[InstanceT, Sources], Iterable[str]] = lambda instance, sources: ()
    # Reads spec options off the disassembly of a main kernel. It is given that pass's present options too.
    read_listing: Callable[[str, Mapping[str, object]], Mapping[str, object]] = lambda listing, options: {}
    # The objects that have been built on this machine.
    built: Callable[[], list[Path]] = list

    def find(self, request: PlanRequest, instance: InstanceT) -> RealPass:
        """The instance's real kernels. Raises NotModelled for a feature that they would not be told of."""
        if lost := sorted(request.problem.features - set(self.features)):
            raise NotModelled(f"this family's launch plans do not pass {' or '.join(lost)} on to the real kernel")
        return self.stages(request, instance)


def find_binary(
    stage: str, arch: str, sources: Sources, usual: Callable[[], Path], symbol: str | None = None
) -> Binary:
    """The user's code object for the stage, or else the one that `usual` fetches or builds, which holds `symbol`."""
    given = sources.given_object(stage)
    path = given.path if given else usual()
    code = CodeObject.load(path)
    if code.arch != arch:
        raise BadInput(f"{path} is built for {code.arch}, but the kernel spec names {arch}")
    symbol = given.symbol if given else symbol
    candidates = [name for name in code.kernels if not _HOUSEKEEPING.search(name)]
    if not symbol:
        symbol = candidates[0] if len(candidates) == 1 else None
    return Binary(path, code, code.kernel(symbol).name)
