"""Completes a kernel spec from the GPU that is to run it."""

from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import Unavailable


def spec_for_device(spec: Spec, name: str, arch: str, compute_units: int) -> Spec:
    """A spec that gives its own compute units keeps them."""
    if spec.arch != arch:
        raise Unavailable(f"the kernel spec names {spec.arch}, but this GPU is a {arch} ({name})")
    return spec if "compute_units" in spec.options else spec.with_options(compute_units=compute_units)
