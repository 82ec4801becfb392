"""Makes the package's index of recorded kernels from the recordings under golden/."""

import json
from collections import defaultdict
from functools import cache

from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.evidence import LEVELS
from fmha_ref.families.registry import resolve
from fmha_ref.files.case_file import read_case
from tests.families import aiter_objects
from tests.recordings import paged_ck
from tests.recordings.digests import read_digests
from tests.recordings.trees import PATCHED
from tests.support import GOLDEN

LEVEL_OF = {"emulated": "machine_code", "hardware": "hardware"}  # what a model gave is evidence for nothing


def recorded_kernels(golden=GOLDEN):
    """Each recording's kernel, its level and whether its tree was patched. The tests replay them all on the model."""
    for path in sorted(golden.glob("*/*.safetensors")):
        case = read_case(path)
        if case.evidence in LEVEL_OF:
            yield kernel_of(case), LEVEL_OF[case.evidence], "not an upstream build" in case.provenance.get("source", "")
    for digest in read_digests(golden / "digests"):
        kernel = _kernel_of(digest.recipe.kernel, digest.recipe.problem, digest.recipe.pass_)
        yield kernel, LEVEL_OF[digest.evidence], (digest.tree or "").startswith(PATCHED)
    for recipe in paged_ck.recorded_recipes(golden / "digests" / paged_ck.DIGESTS.name):
        yield kernel_of(recipe), "machine_code", False
    for code_object, seed, _ in aiter_objects.digests_of_2026(golden):
        problem = aiter_objects.problem_for(code_object, seed)
        yield (
            _kernel_of(aiter_objects.spec_of(code_object), problem, aiter_objects.pass_of(code_object)),
            "machine_code",
            False,
        )


_kernel_of = cache(resolve)


def _strength(recording):
    level, patched = recording
    return LEVELS.index(level), not patched


def index_text(golden=GOLDEN):
    """The text of fmha_ref/families/recorded.json, with a line for each instance."""
    best = {}
    for kernel, level, patched in recorded_kernels(golden):
        for direction, pass_kernel in kernel.passes.items():
            key = (pass_kernel.fingerprint.family, direction, pass_kernel.fingerprint)
            best[key] = max((level, patched), best.get(key, (level, patched)), key=_strength)
    groups = defaultdict(lambda: defaultdict(list))
    for (family, direction, fingerprint), (level, patched) in sorted(best.items()):
        head = json.dumps(
            {"family": family, "arch": fingerprint.arch, "direction": direction, "level": level}
            | ({"patched_tree": True} if patched else {})
            | {"build": fingerprint.build}
        )
        groups[head][fingerprint.instance].append(fingerprint.features)
    blocks = []
    for head, instances in groups.items():
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(features)}" for name, features in instances.items())
        blocks.append(f'{head[:-1]}, "instances": {{\n{lines}\n}}}}')
    return "[\n" + ",\n".join(blocks) + "\n]\n"
