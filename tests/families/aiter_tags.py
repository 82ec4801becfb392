"""AITER's tags, which are in no package. FMHA_REF_AITER_TAGS names a folder with a checkout of each, such as v0.1.13/.

The commit that `version=2026` names is in its folder 2026/.
"""

import json
import os
from pathlib import Path

import pytest

from fmha_ref.families.aiter.checkout import HISTORY, file_digest, first_with_these_objects
from fmha_ref.families.aiter.releases import ROWS, TAGS
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe
from tests.families.aiter_objects import objects_of

TAG_ROWS = [row for row in ROWS if row.name in TAGS]
# The objects, and the files of the host that tell apart the tags which have the same objects.
_RECORDED = (
    "hsa/gfx*/fmha_v3_*/**/*.co",
    "hsa/gfx1250/fmha_fwd_*/*.co",
    "aiter/ops/mha.py",
    "csrc/cpp_itfs/mha_fwd.c*",
)


def checkout_of(name):
    if not (folder := os.environ.get("FMHA_REF_AITER_TAGS")):
        pytest.skip("AITER's tags are in no package; set FMHA_REF_AITER_TAGS to a folder with a checkout of each")
    return Path(folder, f"v{name}" if name in TAGS else name)


def files_text():
    """The text of fmha_ref/families/aiter/files.json."""
    entries = {}
    before = {}
    for name in HISTORY:
        root = checkout_of(name)
        paths = [path for pattern in _RECORDED for path in root.glob(pattern)]
        assert paths, f"{root} is no checkout of AITER"
        files = {path.relative_to(root).as_posix(): file_digest(path) for path in paths}
        for path in files.keys() | before.keys():
            if files.get(path) != before.get(path):
                entries.setdefault(path, {})[name] = files.get(path)
        before = files
    return _one_entry_a_line(entries)


def _one_entry_a_line(entries):
    lines = (f"{json.dumps(path)}: {json.dumps(entries[path])}" for path in sorted(entries))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def own_objects(row):
    """The modelled objects of gfx942 and gfx950 whose files no earlier row of `ROWS` has. CK's stages need its tree."""
    found = (each for each in objects_of(row.name) if first_with_these_objects(each) is row)
    with_own_stages = (each for each in found if getattr(each, "dot_do_o", True))
    return [each for each in with_own_stages if each.hdim_q != 256 and not _is_refused(each)]


def _is_refused(kernel):
    return kernel.release.packs_a16_groups and kernel.group and getattr(kernel, "atomic_bits", 32) == 16


def one_of_each_design():
    """In bf16 or fp8, with the default rounding. An unpadded backward also truncates, which later ones ignore."""

    def is_chosen(kernel):
        usual = "nearest_away" if kernel.arch == "gfx942" else "nearest_even"
        unpadded = getattr(kernel, "padding", None) == "" and kernel.atomic_bits == 32
        is_plain = kernel.dtype != "fp16" and getattr(kernel, "device", "") != "mi308"
        return is_plain and (kernel.rounding in (None, usual) or (unpadded and kernel.rounding == "truncate"))

    return [kernel for row in TAG_ROWS for kernel in own_objects(row) if is_chosen(kernel)]


def gfx1250_recipes():
    """Each forward that a tag has and a later row lacks, and the backward on the first tag that has it."""
    causal = {"mask": "bottom_right", "seqlen_q": 260, "seqlen_k": 300}
    tail = {"seqlen_q": 140, "seqlen_k": 300}
    shapes = [
        *((tag, "forward", causal) for tag in ("0.1.16", "0.1.17", "0.1.18", "0.1.20")),
        *((tag, "forward", tail) for tag in ("0.1.17", "0.1.18", "0.1.20")),
        ("0.1.17", "forward", {"dtype": "mxfp8", "seqlen_q": 130, "seqlen_k": 256}),
        ("0.1.16", "backward", {"mask": "bottom_right", "seqlen_q": 256}),
    ]
    return [
        Recipe(make_problem(hdim=128, heads=1, **shape), pass_, f"aiter_v3:gfx1250,version={tag}")
        for tag, pass_, shape in shapes
    ]
