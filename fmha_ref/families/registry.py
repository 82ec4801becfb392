"""From a spec and a problem to a kernel. Each family is a module, imported on first use."""

import importlib
from typing import Any, NamedTuple, Protocol, cast

from fmha_ref.families.aiter.host_arguments import with_call as with_call
from fmha_ref.families.alterations import ALTERATIONS, altered
from fmha_ref.families.builds import Builds
from fmha_ref.families.choice import Choice
from fmha_ref.families.kernel import Direction, Kernel, PassKernel, directions
from fmha_ref.families.spec import Spec
from fmha_ref.families.unused_options import unused_option_notes
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.tiles.launch import Order

FAMILIES = {
    "ck_tile": "fmha_ref.families.ck.family",
    "rocm_ck": "fmha_ref.families.ck.rocm_ck.family",
    "aiter_v3": "fmha_ref.families.aiter.v3.family",
    "aiter": "fmha_ref.families.aiter.family",
    "flash_attn_2": "fmha_ref.families.flash_attn_2.family",
}
COMMON_OPTIONS = ("atomic_order", "compute_units", "matrix", "functions", *ALTERATIONS)


class Request(NamedTuple):
    spec: Spec
    problem: Problem
    direction: Direction
    placement: Placement  # some dispatchers test strides
    alone: bool  # the other direction does not run


class Family(Protocol):
    OPTIONS: tuple[str, ...]

    def builds(self, arch: str) -> Builds:
        """The builds that exist for this architecture."""

    def choose(self, request: Request) -> Choice[Any]:
        """What upstream's dispatcher picks, whether or not it is modelled."""

    def model(self, request: Request, instance: Any) -> PassKernel:
        """That instance as a pipeline record. Raises NotModelled, naming what is missing."""


def family_of(spec: Spec) -> Family:
    if spec.family not in FAMILIES:
        raise BadInput(f"there is no kernel family {spec.family!r}; use one of {', '.join(FAMILIES)}")
    family = cast(Family, importlib.import_module(FAMILIES[spec.family]))
    spec.allow((*COMMON_OPTIONS, *family.OPTIONS))
    spec.integer("compute_units", 1)  # checked here, since not every kernel reads it
    return family


def _requests(spec: Spec | str, problem: Problem, pass_: Pass, placement: Placement | None) -> list[Request]:
    spec = Spec.parse(spec) if isinstance(spec, str) else spec
    return [Request(spec, problem, way, placement or Placement(), pass_ != "both") for way in directions(pass_)]


def dispatch(
    spec: Spec | str, problem: Problem, pass_: Pass, placement: Placement | None = None
) -> dict[Direction, Choice[Any]]:
    """Each direction's choice, with the reasons."""
    return {r.direction: family_of(r.spec).choose(r) for r in _requests(spec, problem, pass_, placement)}


def resolve(
    spec: Spec | str, problem: Problem, pass_: Pass, placement: Placement | None = None, only: Direction | None = None
) -> Kernel:
    """Raises NoKernel if upstream has none for the problem, and NotModelled if it has one that we do not model."""
    requests = [r for r in _requests(spec, problem, pass_, placement) if only in (None, r.direction)]
    spec, family = requests[0].spec, family_of(requests[0].spec)
    passes = {request.direction: _pass_kernel(family, request) for request in requests}
    order = _atomic_order(spec)
    taken = {name: value for pass_kernel in passes.values() for name, value in pass_kernel.options.items()}
    taken |= {"atomic_order": order} if "backward" in passes else {}
    resolved = Spec(spec.family, spec.arch).with_options(**taken)
    resolved = resolved.with_options(**{name: value for name, value in spec.options.items() if name not in taken})

    def idle_pass(direction: Direction) -> PassKernel | None:
        try:
            return _pass_kernel(family, requests[0]._replace(direction=direction, alone=False))
        except FmhaError:
            return None

    # One pass on its own is only ever tried on a sample, where nobody reads notes.
    notes = () if only else tuple(unused_option_notes(spec, passes, idle_pass))
    return Kernel(resolved, order, passes, notes)


def _pass_kernel(family: Family, request: Request) -> PassKernel:
    pass_kernel = family.model(request, family.choose(request).require())
    return altered(request.spec, request.direction, pass_kernel, request.problem, request.placement)


def _atomic_order(spec: Spec) -> Order:
    text = spec.options.get("atomic_order", "ascending")
    if text in ("ascending", "descending"):
        return cast(Order, text)
    if not text.isdecimal():
        raise BadInput(f"atomic_order={text} is not valid; use ascending, descending, or a whole number as a seed")
    return spec.integer("atomic_order", 0, 0, 2**64 - 1)
