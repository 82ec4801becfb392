"""CK's instances as subjects of the awkward cases: those that the recordings build, which have every pipeline."""

import re
from dataclasses import replace
from functools import cache
from itertools import product

from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.kernel import directions
from fmha_ref.problem.errors import NoKernel
from tests.gpu.emulator_matrix import MASK, Variant, instances
from tests.recordings.awkward import Awkward, Subject, recipe_of
from tests.recordings.problems import CK_VARIANTS

_ARCHS = ("gfx942", "gfx950", "gfx1201")
_FP8 = {"dtype": "fp8", "hdim": 128, "mask": "top_left"}
_RARER = [
    *(Variant("fp8", arch, "forward", _FP8) for arch in _ARCHS),
    *(Variant("split-KV", arch, "forward", MASK, ",splits=3") for arch in _ARCHS),
]
# The shortest lengths are the cheapest, but some instances take only longer ones.
_LENGTHS = sorted(product((9, 20, 40, 100), (12, 150, 300)), key=lambda pair: pair[0] * pair[1])


def _subject(variant: Variant, direction) -> Subject:
    example = replace(variant, pass_=direction).recipe()
    options = {name: value for name, value in variant.example.items() if not name.startswith("seqlen")}
    label = re.sub(r"\W+", "_", f"{variant.arch} {direction} {variant.name}{variant.options}")
    for rows, keys in _LENGTHS:
        subject = Subject(label, example.kernel, direction, options, example.problem.varlen, rows, keys)
        try:
            if instances(recipe_of(subject, Awkward())) == instances(example):
                return subject
        except NoKernel:
            continue
    raise AssertionError(f"no short problem runs {variant}")


@cache
def subjects() -> list[Subject]:
    """One for each instance and build."""
    found = {}
    for variant in (*CK_VARIANTS, *_RARER):
        for direction in directions(variant.pass_):
            subject = _subject(variant, direction)
            kernel = kernel_of(recipe_of(subject, Awkward()))
            found.setdefault((kernel.spec, kernel.instances[direction]), subject)
    return list(found.values())
