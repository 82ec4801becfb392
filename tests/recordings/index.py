"""Makes the package's index of recorded kernels from the recordings under golden/."""

import json
from collections import defaultdict
from functools import cache

from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.evidence import LEVELS
from fmha_ref.families.registry import resolve
from fmha_ref.files.case_file import read_case
from tests.families import aiter_objects
from tests.recordings.digests import read_digests
from tests.support import GOLDEN

LEVEL_OF = {"emulated": "machine_code", "hardware": "hardware"}  # what a model gave is evidence for nothing


def recorded_kernels(golden=GOLDEN):
    """Each recording's kernel and level. The tests replay every one of these recordings on the model."""
    for path in sorted(golden.glob("*/*.safetensors")):
        case = read_case(path)
        if case.evidence in LEVEL_OF:
            yield kernel_of(case), LEVEL_OF[case.evidence]
    for digest in read_digests(golden / "digests"):
        yield _kernel_of(digest.recipe.kernel, digest.recipe.problem, digest.recipe.pass_), LEVEL_OF[digest.evidence]
    for code_object, seed, _ in aiter_objects.digests_of_2026(golden):
        problem = aiter_objects.problem_for(code_object, seed)
        yield (
            _kernel_of(aiter_objects.spec_of(code_object), problem, aiter_objects.pass_of(code_object)),
            "machine_code",
        )


_kernel_of = cache(resolve)


def index_text(golden=GOLDEN):
    """The text of fmha_ref/families/recorded.json, with a line for each instance."""
    best = {}
    for kernel, level in recorded_kernels(golden):
        for direction, pass_kernel in kernel.passes.items():
            key = (pass_kernel.fingerprint.family, direction, pass_kernel.fingerprint)
            best[key] = max(level, best.get(key, level), key=LEVELS.index)
    groups = defaultdict(lambda: defaultdict(list))
    for (family, direction, fingerprint), level in sorted(best.items()):
        head = json.dumps(
            {"family": family, "arch": fingerprint.arch, "direction": direction, "level": level}
            | {"build": fingerprint.build}
        )
        groups[head][fingerprint.instance].append(fingerprint.features)
    blocks = []
    for head, instances in groups.items():
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(features)}" for name, features in instances.items())
        blocks.append(f'{head[:-1]}, "instances": {{\n{lines}\n}}}}')
    return "[\n" + ",\n".join(blocks) + "\n]\n"
