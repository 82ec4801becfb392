"""Records digests from a tree of CK that is in no package. FMHA_REF_CK_ROOT names it, as `--ck-root` would.

Each digest says where its tree came from. An unedited tree is known by its contents. For any other, FMHA_REF_CK_PATCHED
must say what it was made from and what was changed, and the digest says that the tree was patched.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from fmha_ref.backends.interface import Settings, run
from fmha_ref.families.ck.plans.stages import ck_tree
from fmha_ref.families.ck.releases import DEFAULT_RELEASE
from fmha_ref.families.plans.sources import Sources
from fmha_ref.gpu.store import digest
from tests.recordings.digests import hide_rows, record

JANUARY_2026 = "ROCm/TheRock d4ea124b7647, projects/composablekernel"
JULY_2025 = "ROCm/composable_kernel e8709c24, as in flash-attn 2.8.3"
PATCHED = "patched: "
_UNEDITED = {"2b38bb49a59bd0b86454cf1f": JANUARY_2026, "fc8e97bcc0e738dcaf996e93": JULY_2025}  # by `_digest_of`


@dataclass(frozen=True)
class GivenTree:
    sources: Sources
    origin: str

    def run(self, case):
        return run(case, "emulator", Settings(sources=self.sources))

    def record(self, recipe, with_findings=False, hidden_rows=False):
        """Run the recipe on the emulator, and store its digest under the resolved spec. Returns the run."""
        case = hide_rows(recipe.case()) if hidden_rows else recipe.case()
        result = self.run(case)
        resolved = replace(recipe, kernel=str(result.kernel))
        report = result.memory if with_findings else None
        record(
            resolved, case, result.outputs, result.produced_by, hidden_rows=hidden_rows, tree=self.origin, report=report
        )
        return result


def given_tree(origin):
    """The tree that the environment names, or a skip unless it has this origin. `PATCHED` takes any patched tree."""
    root = os.environ.get("FMHA_REF_CK_ROOT")
    if not root:
        pytest.skip("this tree of CK is in no package; set FMHA_REF_CK_ROOT to a checkout")
    sources = Sources(ck_root=Path(root))
    found = _origin_of(_digest_of(ck_tree(sources, DEFAULT_RELEASE)))
    if not found.startswith(origin):
        pytest.skip(f"this needs the tree {origin!r}, but FMHA_REF_CK_ROOT is {found!r}")
    return GivenTree(sources, found)


def _origin_of(identity):
    if identity in _UNEDITED:
        return _UNEDITED[identity]
    patches = os.environ.get("FMHA_REF_CK_PATCHED")
    if not patches:
        pytest.skip("FMHA_REF_CK_ROOT is no known tree; give its origin and its changes in FMHA_REF_CK_PATCHED")
    return PATCHED + patches


def _digest_of(tree):
    found = [*(tree.root / "include" / "ck_tile").rglob("*"), *tree.example.rglob("*")]
    files = sorted(file for file in found if file.suffix in (".hpp", ".h", ".inc", ".py"))
    return digest(*(part for file in files for part in (str(file.relative_to(tree.root)), file.read_bytes())))
