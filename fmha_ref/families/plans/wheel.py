"""AMD's amd-aiter wheel, which holds AITER's code objects and CK's sources for the releases that are `in_wheel`.

It is unpacked into the cache and never installed, which would shadow the user's own AITER.
"""

import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from fmha_ref.gpu.store import digest, stored
from fmha_ref.problem.errors import Unavailable

REQUIREMENT = "amd-aiter==0.1.7.post2.dev18"
SHA256 = "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"

CK_IN_WHEEL = "3rdparty/composable_kernel"
_KEPT = re.compile(
    r"aiter_meta/(hsa/\w+/(fmha_v3_|pa/|mla/)|csrc/cpp_itfs/mha_"
    rf"|{CK_IN_WHEEL}/(include/ck_tile|example/ck_tile/01_))"
)


def wheel_aiter() -> Path:
    """The folder that holds `hsa/`, as the root of an AITER checkout does. It is fetched on first use."""
    key = digest(SHA256, _KEPT.pattern)  # An entry that was unpacked with fewer folders is not taken for this one.
    return stored("wheel", key, _unpack, f"fetching {REQUIREMENT} (40 MB) with pip, once") / "aiter_meta"


def not_in_wheel(what: str, version: str, flag: str) -> Unavailable:
    """The error for a release that needs a checkout, when none is given."""
    return Unavailable(
        f"fmha-ref cannot fetch the {what} of version={version}. Give a checkout with {flag}, "
        "or add version=2025 to the kernel spec to use the amd-aiter wheel"
    )


def _unpack(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        wheel = _download(Path(downloads))
        if (found := hashlib.sha256(wheel.read_bytes()).hexdigest()) != SHA256:
            raise Unavailable(f"pip fetched a {wheel.name} with SHA-256 {found}, not the pinned {SHA256}")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if _KEPT.match(name)])


def _download(folder: Path) -> Path:
    """Through the user's pip, so that their index, proxy and certificates apply."""
    arguments = ["download", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "-q", REQUIREMENT]
    done = subprocess.run([*_pip(), *arguments, "--dest", str(folder)], capture_output=True, text=True)
    wheels = list(folder.glob("*.whl"))
    if done.returncode or len(wheels) != 1:
        errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")] or [done.stderr.strip()]
        raise Unavailable(
            f"pip could not download {REQUIREMENT}: {errors[-1]}\n"
            "Without a network, copy that wheel to this machine and set PIP_FIND_LINKS to its folder."
        )
    return wheels[0]


def _pip() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip") or shutil.which("pip3"):
        return [program]
    raise Unavailable(f"fetching {REQUIREMENT} needs pip. Run: {sys.executable} -m ensurepip")
