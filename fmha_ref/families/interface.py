"""What a family of kernels gives the rest of the package. Each family's family.py ends with one `Family` record."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from fmha_ref.families.builds import Builds
from fmha_ref.families.choice import Choice, KernelInstance
from fmha_ref.families.evidence import Fingerprint, features_in_use
from fmha_ref.families.kernel import Direction, PassKernel
from fmha_ref.families.pasted.command import Pasted
from fmha_ref.families.plans.change import Change
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import LaunchPlans
from fmha_ref.families.spec import Spec
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem

InstanceT = TypeVar("InstanceT", bound=KernelInstance)


class Request(NamedTuple):
    """One pass of one problem, for which a family is asked for a kernel."""

    spec: Spec
    problem: Problem
    direction: Direction
    placement: Placement  # Some dispatchers test strides.
    alone: bool  # The other pass does not run.
    # Where the real kernel comes from, or None if the model is to run. A checkout among them decides the dispatch.
    sources: Sources | None = None


@dataclass(frozen=True, kw_only=True)
class Family(Generic[InstanceT]):
    """A family of kernels. `InstanceT` is its own record of one compiled kernel."""

    # Its spec options beyond those that every family has, each with the pass that reads it, or "both".
    options: Mapping[str, Pass]
    # Those of them that say which instances a build has. A spec without them is the stock build.
    instance_options: tuple[str, ...] = ()
    # What upstream's dispatcher picks, whether or not it is modelled.
    choose: Callable[[Request], Choice[InstanceT]]
    # The model of the instance that `choose` picked. Raises NotModelled, naming what is missing.
    model: Callable[[Request, InstanceT], PassKernel]
    # For a real kernel that `model` refuses: a stand-in whose pipeline has the right buffers, and no claim to its bits.
    buffers_only: Callable[[Request, InstanceT], PassKernel] | None = None
    # The builds that exist for an architecture.
    builds: Callable[[str], Builds]
    # Adds to a spec the options that a dump's stored call arguments stand for.
    with_call: Callable[[Spec, Mapping[str, int]], Spec] = lambda spec, call: spec
    # Upstream's test programs by file name, each with the reader of its command-line arguments.
    programs: Mapping[str, Callable[[Sequence[str]], Pasted]] = field(default_factory=dict)
    # How the emulator and the hip backend reach its code objects. Without this, they refuse the family.
    plans: LaunchPlans[InstanceT] | None = None
    # For `review`: from BASE, HEAD and some architectures, what differs. None unless both folders hold its library.
    change: Callable[[Path, Path, Sequence[str]], Change[InstanceT] | None] = lambda base, head, archs: None
    # The entry of `registry.TORCH_LIBRARIES` for the torch backend, if only one library has these kernels.
    torch_library: str | None = None


def fingerprint_of(request: Request, pass_kernel: PassKernel) -> Fingerprint:
    """Return the key under which this kernel's evidence is looked up."""
    features = features_in_use(request.problem, backward=request.direction == "backward")
    # Upstream's name for a split-KV kernel leaves out the number of splits, which changes the bits.
    splits = getattr(pass_kernel.instance, "splits", 1)
    if splits > 1:
        features.add(f"splits={splits}")
    options = Spec("", "").with_options(**pass_kernel.options).options
    build = ",".join(f"{name}={value}" for name, value in sorted(options.items()))
    spec = request.spec
    return Fingerprint(spec.family, spec.arch, build, pass_kernel.instance.name, " ".join(sorted(features)))
