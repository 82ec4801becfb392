"""The table of families, and the way from a spec and a problem to a kernel.

To add a family, give it a folder whose family.py defines `FAMILY` (see interface.py), and a row in `FAMILIES`.
"""

import functools
import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from fmha_ref.families.alterations import ALTERATIONS, altered
from fmha_ref.families.choice import Choice, KernelInstance
from fmha_ref.families.interface import Family, Request, fingerprint_of
from fmha_ref.families.kernel import Direction, Kernel, PassKernel, directions
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, FmhaError, NoKernel, NotModelled
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, Problem
from fmha_ref.tiles.launch import Order

# The module of each family, which is imported on first use.
FAMILIES = {
    "ck_tile": "fmha_ref.families.ck.family",
    "rocm_ck": "fmha_ref.families.ck.rocm_ck.family",
    "aiter_v3": "fmha_ref.families.aiter.v3.family",
    "aiter": "fmha_ref.families.aiter.family",
    "flash_attn_2": "fmha_ref.families.flash_attn_2.family",
    "generic": "fmha_ref.families.generic.family",
}
DESCRIBED_FAMILY = "generic"  # It knows no addresses, so it is tried only if no other family gives a dump.
# What `verify` tries when it is given only an architecture. rocm_ck has the arithmetic of ck_tile.
SEARCHED_FAMILIES = tuple(name for name in FAMILIES if name not in ("rocm_ck", DESCRIBED_FAMILY))
DEFAULT_FAMILY = "ck_tile"  # what the hip backend runs when no kernel is named

# The libraries that the torch backend can call, the preferred first. The last is PyTorch itself, which is always there.
TORCH_LIBRARIES = {
    "aiter": "fmha_ref.families.aiter.torch_call:AiterLibrary",
    "flash_attn": "fmha_ref.families.flash_attn_2.torch_call:FlashAttnLibrary",
    "pytorch": "fmha_ref.families.flash_attn_2.torch_call:PyTorchLibrary",
}

# Every family takes these, which describe the GPU and not the kernel, and the alterations.
DEVICE_OPTIONS = ("atomic_order", "compute_units", "matrix", "functions")

# A family's known*.json list the harmless memory findings of its pinned kernels. They are read without importing it.
KNOWN_LISTS = sorted(Path(__file__).parent.glob("*/known*.json"))

AnyFamily = Family[Any]  # Only a family's own `model` reads the instances of its `choose`.


@functools.cache
def family_named(name: str) -> AnyFamily:
    """Import the family of this name."""
    if name not in FAMILIES:
        raise BadInput(f"there is no kernel family {name!r}; use one of {', '.join(FAMILIES)}")
    family: AnyFamily = importlib.import_module(FAMILIES[name]).FAMILY
    return family


def family_of(spec: Spec) -> AnyFamily:
    """The spec's family. Raises BadInput if the spec has an option that the family does not take."""
    family = family_named(spec.family)
    spec.allow((*DEVICE_OPTIONS, *ALTERATIONS, *family.options))
    spec.integer("compute_units", 1)  # checked here, since not every kernel reads it
    return family


def whole_spec(text: str, family: str = "ck_tile") -> Spec:
    """Parse a spec that may leave out its family. An AMD GPU then gets `family`, and an NVIDIA one flash_attn_2."""
    text = text.strip()
    if ":" in text:
        return Spec.parse(text)
    return Spec.parse(f"flash_attn_2:{text}" if text.lower().startswith("sm") else f"{family}:{text}")


def with_call(spec: Spec, call: Mapping[str, int]) -> Spec:
    """The spec, with the options that a dump's stored call arguments stand for in its family."""
    return family_named(spec.family).with_call(spec, call) if call else spec


def dispatch(
    spec: Spec | str, problem: Problem, pass_: Pass, placement: Placement | None = None, sources: Sources | None = None
) -> dict[Direction, Choice[KernelInstance]]:
    """What upstream's dispatcher picks for each pass, with its reasons. The instances need not be modelled.

    A checkout among the `sources` decides by its own tables or its generator.
    """
    spec = Spec.parse(spec) if isinstance(spec, str) else spec
    family = family_of(spec)
    requests = _requests(spec, problem, pass_, placement, sources)
    return {request.direction: family.choose(request) for request in requests}


def resolve(
    spec: Spec | str,
    problem: Problem,
    pass_: Pass,
    placement: Placement | None = None,
    only: Direction | None = None,
    sources: Sources | None = None,
) -> Kernel:
    """The modelled kernel for a problem. `only` resolves one pass of the two, as it would be with the other.

    Raises NoKernel if upstream has no kernel for the problem, and NotModelled if it has one that we do not model.
    With `sources` it is the real kernel that they launch, which need not have a model: see `Kernel.unmodelled`.
    """
    spec = Spec.parse(spec) if isinstance(spec, str) else spec
    family = family_of(spec)
    requests = _requests(spec, problem, pass_, placement, sources)
    requests = [each for each in requests if only in (None, each.direction)]
    passes = {request.direction: _pass_kernel(family, request) for request in requests}
    order = _atomic_order(spec)

    options: dict[str, object] = {}
    for pass_kernel in passes.values():
        options |= pass_kernel.options
    if "backward" in passes:
        options["atomic_order"] = order
    for name, value in spec.options.items():
        options.setdefault(name, value)
    resolved = Spec(spec.family, spec.arch).with_options(**options)

    # `only` is for trying a build on a sample, where nobody reads notes.
    notes = () if only else tuple(_unused_option_notes(family, requests[0], passes))
    return Kernel(resolved, order, passes, notes)


def _requests(
    spec: Spec, problem: Problem, pass_: Pass, placement: Placement | None, sources: Sources | None
) -> list[Request]:
    placement = placement or Placement()
    alone = pass_ != "both"
    return [Request(spec, problem, direction, placement, alone, sources) for direction in directions(pass_)]


def _pass_kernel(family: AnyFamily, request: Request) -> PassKernel:
    choice = family.choose(request)
    instance = choice.require()
    try:
        pass_kernel = family.model(request, instance)
    except NotModelled as error:
        if request.sources is None or family.buffers_only is None:
            raise
        return _without_model(family.buffers_only(request, instance), error)
    if request.sources and request.sources.has_checkout:
        try:  # A run is verified against the model of its spec, which knows no checkout.
            _pass_kernel(family, request._replace(sources=None))
        except (NoKernel, NotModelled) as error:
            return _without_model(pass_kernel, error)
    pass_kernel = pass_kernel._replace(notes=(*choice.doubts, *pass_kernel.notes))
    if pass_kernel.fingerprint is None:  # A family that launches another's kernel has passed that one's on.
        pass_kernel = pass_kernel._replace(fingerprint=fingerprint_of(request, pass_kernel))
    return altered(request.spec, request.direction, pass_kernel, request.problem, request.placement)


def _without_model(stand_in: PassKernel, reason: FmhaError) -> PassKernel:
    note = f"{stand_in.instance.name} runs without a model: {reason}"
    return stand_in._replace(unmodelled=str(reason), notes=(note,), defects=(), corrections=(), fingerprint=None)


def _atomic_order(spec: Spec) -> Order:
    text = spec.options.get("atomic_order", "ascending")
    if text in ("ascending", "descending"):
        return cast(Order, text)
    if not text.isdecimal():
        raise BadInput(f"atomic_order={text} is not valid; use ascending, descending, or a whole number as a seed")
    return spec.integer("atomic_order", 0, 0, 2**64 - 1)


def _unused_option_notes(family: AnyFamily, request: Request, passes: Mapping[Direction, PassKernel]) -> Iterator[str]:
    """A note for each option that the spec states and that the chosen kernels do not have.

    One spec serves both passes. So an option gets no note if a pass that does not run here would use it.
    """

    def would_use(direction: Direction, option: str) -> bool:
        try:
            return option not in _pass_kernel(family, request._replace(direction=direction, alone=False)).lacks
        except FmhaError:
            return False

    for name, value in request.spec.options.items():
        readers = directions(family.options.get(name, "both"))
        running = [passes[direction] for direction in readers if direction in passes]
        if not running or any(name not in pass_kernel.lacks for pass_kernel in running):
            continue
        if not any(would_use(direction, name) for direction in readers if direction not in passes):
            reasons = dict.fromkeys(pass_kernel.lacks[name] for pass_kernel in running)
            yield f"{name}={value} is not an option of this kernel: {'; '.join(reasons)}."
