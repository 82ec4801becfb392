"""Tells a problem that has lost its kernel, which fails a gate, from one that never had one."""

from fmha_ref.backends.interface import CaseLike, spec_of, with_checkout
from fmha_ref.families import registry
from fmha_ref.families.kernel import Direction, directions
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NoKernel, NotModelled


def lost_kernel(case: CaseLike, sources: Sources | None, refusal: NoKernel | NotModelled) -> str:
    """For a case that was refused: a sentence that names the kernel it has lost, or an empty string.

    The stock build is the same release, called in the same way, with no checkout and no option that drops instances.
    """
    spec, _ = with_checkout(Spec.parse(spec_of(case)), case.problem, sources)
    stock = spec.with_options(**dict.fromkeys(registry.family_of(spec).instance_options))
    if stock == spec and not (sources and sources.has_checkout):
        return ""
    had = _instances(stock, case, None)
    has = _instances(spec, case, sources)
    lost = {direction: name for direction, name in had.items() if name and has.get(direction) == ""}
    all_dispatched = all(had.get(direction) and has.get(direction) for direction in directions(case.pass_))
    if all_dispatched and isinstance(refusal, NoKernel) and _resolves(stock, case):  # it was refused by its build
        lost = had
    if not lost:
        return ""
    kernels = " and ".join(f"the {direction} kernel {name}" for direction, name in lost.items())
    return f"lost kernel: the stock build, {stock}, has {kernels}"


def _instances(spec: Spec, case: CaseLike, sources: Sources | None) -> dict[Direction, str]:
    """Each pass's kernel by name, or an empty string where there is none. No pass is listed if that is not known."""
    try:
        choices = registry.dispatch(spec, case.problem, case.pass_, case.placement, sources)
    except NoKernel:
        return dict.fromkeys(directions(case.pass_), "")
    except NotModelled:
        return {}
    return {direction: choice.name or "" for direction, choice in choices.items()}


def _resolves(spec: Spec, case: CaseLike) -> bool:
    try:
        registry.resolve(spec, case.problem, case.pass_, case.placement)
    except NoKernel:
        return False
    except NotModelled:  # the kernel exists all the same
        pass
    return True
