"""Arguments of AITER's functions that choose a code object, as the spec options that they stand for."""

from collections.abc import Mapping

from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput

V3_CASTS = {0: "nearest_even", 1: "nearest_away", 2: "truncate"}  # by how_v3_bf16_cvt
_ATOMIC_BITS = {0: "16", 1: "32"}  # by is_v3_atomic_fp32
_VALUES = {"how_v3_bf16_cvt": V3_CASTS, "is_v3_atomic_fp32": _ATOMIC_BITS}

# By family and architecture, the option that each argument sets. On gfx950 AITER's Python layer replaces
# how_v3_bf16_cvt, and gfx1250's objects have one rounding.
_OPTIONS = {
    ("aiter", "gfx942"): {"how_v3_bf16_cvt": "v3_bf16_cast", "is_v3_atomic_fp32": "atomic_bits"},
    ("aiter", "gfx950"): {"is_v3_atomic_fp32": "atomic_bits"},
    ("aiter_v3", "gfx942"): {"how_v3_bf16_cvt": "bf16_cast", "is_v3_atomic_fp32": "atomic_bits"},
    ("aiter_v3", "gfx950"): {"how_v3_bf16_cvt": "bf16_cast", "is_v3_atomic_fp32": "atomic_bits"},
    ("aiter_v3", "gfx1250"): {"is_v3_atomic_fp32": "atomic_bits"},
}


def value_of(argument: str, given: int) -> str:
    """The option's value that a value of the argument stands for."""
    values = _VALUES[argument]
    if given not in values:
        choices = ", ".join(f"{number} ({value})" for number, value in values.items())
        raise BadInput(f"{argument} is {given}; use one of {choices}")
    return values[given]


def with_call(spec: Spec, call: Mapping[str, int]) -> Spec:
    """The spec, with the options that a dump's stored arguments stand for. Raises BadInput if the two disagree."""
    for argument, option in _OPTIONS.get((spec.family, spec.arch), {}).items():
        if argument not in call:
            continue
        value = value_of(argument, call[argument])
        # In the family aiter, bf16_cast sets v3_bf16_cast too.
        stated = "bf16_cast" if option == "v3_bf16_cast" and option not in spec.options else option
        if spec.options.get(stated, value) != value:
            raise BadInput(
                f"the kernel spec has {stated}={spec.options[stated]}, but the stored {argument} is "
                f"{call[argument]}, which means {value}. Leave {stated} out of the spec, or give --ignore {argument}"
            )
        spec = spec.with_options(**{option: value})
    return spec
