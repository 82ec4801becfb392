"""All that `verify` does with a case: the comparison, both verdicts, and a diagnosis if one is needed."""

import re
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends.interface import Settings, spec_of
from fmha_ref.kernels.families import resolve
from fmha_ref.kernels.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError, NoKernel
from fmha_ref.problem.tensors import KEY_SIDE
from fmha_ref.verify.accuracy import measure
from fmha_ref.verify.compare import compare
from fmha_ref.verify.identify.options import FAMILIES
from fmha_ref.verify.verdicts import Verification

_NONE_FITS = "no family is named, and none gives these bits: the comparison is with the kernel above"


@dataclass(frozen=True)
class Leniency:
    """What counts as a pass, besides `identical` and `legal` under the spec given."""

    near: bool = False
    other_builds: bool = False

    @classmethod
    def of(cls, accept: str | None, identify: bool) -> "Leniency":
        if accept not in (None, "near", "legal"):
            raise BadInput(f"accept is {accept!r}; use near, or legal, which is the default")
        return cls(accept == "near", identify)


def examine(case: Case, settings: Settings | None = None, leniency: Leniency | None = None) -> Verification:
    """The case's kernel may be an architecture alone: then any family's default build for it passes."""
    with ieee_mode(), np.errstate(all="ignore"):
        return _examine(case, settings or Settings(), leniency or Leniency())


def _examine(case: Case, settings: Settings, leniency: Leniency) -> Verification:
    specs = specs_for(case)
    found = _first_that_fits(case, settings, specs)
    if not found.passed or found.not_finite:
        from fmha_ref.verify.diagnosis import diagnose  # a pass does not pay for its imports

        compared, found = found, diagnose(found, settings, adopt=leniency.other_builds, thorough=leniency.near)
        if not found.passed and found.identified:
            family = Spec.parse(found.identified).family
            if family != compared.resolved.spec.family and (
                own := [s for s in specs if Spec.parse(s).family == family]
            ):
                named = replace(case, kernel=own[0], notes=(*case.notes, _found(family)))
                return replace(examine(named, settings, leniency), searched=True)
    if specs != [case.kernel]:
        note = _found(found.resolved.spec.family)
        found = replace(
            found,
            notes=(*found.notes, note if found.passed or found.identified else _NONE_FITS),
        )
    accuracy, searched = measure(case, found.got, _first_wrong(found)), leniency.other_builds or specs != [case.kernel]
    return replace(found, accuracy=accuracy, accepts_near=leniency.near, searched=searched)


def _found(family: str) -> str:
    return f"no family is named; a build of {family} fits"


def specs_for(case: Case) -> list[str]:
    """The case's spec; or for an architecture alone, that of each family which has a modelled kernel for the case."""
    text = spec_of(case)
    if not re.match(r"\s*(gfx|sm)\w+\s*(,|$)", text, re.IGNORECASE):
        return [text]
    specs, reasons = [], []
    for family in FAMILIES:
        try:
            resolve(spec := f"{family}:{text.strip()}", case.problem, case.pass_, case.placement)
            specs.append(spec)
        except FmhaError as error:
            reasons.append(f"\n  {family}: {error}")
    if not specs:
        raise NoKernel(f"no family has a modelled kernel for this problem on {text}:{''.join(reasons)}")
    return specs


def _first_that_fits(case: Case, settings: Settings, specs: list[str]) -> Verification:
    """A kernel does not fit if it lacks one of the dump's outputs, or stores it in another type."""
    for spec in specs[:-1]:
        try:
            return compare(replace(case, kernel=spec), settings)
        except BadInput:
            continue
    return compare(replace(case, kernel=specs[-1]), settings)


def _first_wrong(found: Verification) -> tuple[int, int, int] | None:
    """A batch, a query head and a row that a sample should hold."""
    location, origin = (found.diagnosis.location, found.diagnosis.origin) if found.diagnosis else (None, None)
    if location and (region := location.region):
        step = found.case.problem.group if location.stage in KEY_SIDE else 1
        return region.batches[0], region.heads[0] * step, region.rows[0]
    return (origin.batch, origin.head, origin.row or 0) if origin else None
