"""The disk cache, on a miniature package of the same name."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT

CALLER = """
from fmha_ref.arith import jit as compiler
from fmha_ref.arith.middle import value

@compiler.jit
def call():
    return value()

compiled = []
compiler.on_compile.append(compiled.append)
print(call(), len(compiled))
"""
MIDDLE = """
from fmha_ref.arith.jit import inline
from fmha_ref.arith.leaf import (
    VALUE,
)

@inline
def value():
    return VALUE
"""
LEAF = "import pathlib\nVALUE = {} + int((pathlib.Path(__file__).parent / 'tables/t.csv').read_text())"


def test_no_edit_meets_stale_code_and_no_bad_cache_is_an_error(tmp_path):
    package, cache = tmp_path / "fmha_ref", tmp_path / "cache"
    (package / "arith/tables").mkdir(parents=True)
    (package / "problem").mkdir()
    for name in ("arith/jit.py", "arith/turns.py", "problem/cache.py"):
        shutil.copy(ROOT / "fmha_ref" / name, package / name)
    files = {"__init__.py": "", "arith/caller.py": CALLER, "arith/middle.py": MIDDLE, "arith/leaf.py": LEAF.format(1)}
    for name, text in (files | {"arith/tables/t.csv": "10"}).items():
        (package / name).write_text(text)

    def call(cache=cache):
        environment = os.environ | {"FMHA_REF_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": ""}
        command = [sys.executable, "-m", "fmha_ref.arith.caller"]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        ).stdout.split()

    assert (call(), call()) == (["11", "1"], ["11", "0"])
    (package / "arith/leaf.py").write_text(LEAF.format(2))
    assert call() == ["12", "1"]
    (package / "arith/tables/t.csv").write_text("20")
    assert call() == ["22", "1"]
    for file in cache.rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:20])
    assert (call(), call()) == (["22", "1"], ["22", "0"])
    assert call(package / "__init__.py") == ["22", "1"]  # a cache folder that cannot be made
