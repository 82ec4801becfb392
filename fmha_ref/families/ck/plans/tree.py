"""A CK source tree, and the instances that its generator writes."""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fmha_ref.families.plans.wheel import SHA256
from fmha_ref.gpu.store import digest, stored
from fmha_ref.problem.errors import BadInput, NoKernel

CK_EXAMPLE = "example/ck_tile/01_fmha"
# Where the name of a backward stage goes in the generator's --filter.
_FILTERS = {"forward": "{}", "dot_do_o": "{}@*@*", "convert_dq": "*@{}@*", "dq_dk_dv": "*@*@{}"}
_SPLIT_KV_FILTERS = {"forward": "*@{}", "combine": "{}@none"}
# Receipt 0 is the generator's default set. Receipt 1 adds the bias-free `qr` forward on gfx9.
_RECEIPTS = (0, 1)


@dataclass(frozen=True)
class CkTree:
    """A folder that holds CK's `include/` and `example/`: the pinned wheel's, or a user's checkout."""

    root: Path
    pinned: bool  # the wheel's tree, which nobody edits

    @property
    def example(self) -> Path:
        """The folder of the FMHA example, which holds the generator and the host code."""
        return self.root / CK_EXAMPLE

    @property
    def includes(self) -> list[str]:
        """The compiler's flags for the tree's headers."""
        return [f"-I{self.root / 'include'}", f"-I{self.example}"]

    @cached_property
    def identity(self) -> str:
        """A cache key that changes with any header or generator file, so that an edited checkout is built again."""
        if self.pinned:
            return SHA256
        found = [*(self.root / "include" / "ck_tile").rglob("*"), *self.example.rglob("*")]
        files = sorted(file for file in found if file.suffix in (".hpp", ".h", ".inc", ".py"))
        return digest(*(part for file in files for part in (str(file.relative_to(self.root)), file.read_bytes())))

    def instance_source(self, name: str, api: str, stage: str, arch: str) -> Path:
        """The file that CK's generator writes for the instance of this name."""

        def generate(folder: Path) -> None:
            for receipt in _RECEIPTS:
                text = self._generate(name, api, stage, arch, receipt)
                if text:
                    (folder / "instance.cpp").write_text(text, "utf-8")
                    return
            raise NoKernel(
                f"the generator in {self.example} has no instance {name} for {arch}. "
                "Check the kernel spec's version, tile and pad, or build the kernel yourself and give --code-object"
            )

        return stored("ck-source", digest(self.identity, name, arch), generate) / "instance.cpp"

    def argument_fields(self, api: str) -> list[str]:
        """The names of the members of `fmha_{api}_args`, where `api` is fwd, fwd_splitkv or bwd."""
        header = self.example / f"fmha_{api[:3]}.hpp"
        # Drop comments and preprocessor lines. A member's name is then the last word before its initialiser.
        text = re.sub(r"//.*|/\*[\s\S]*?\*/|^\s*#.*", "", header.read_text("utf-8-sig"), flags=re.MULTILINE)
        struct = re.search(rf"struct fmha_{api}_args\s*\{{(.*?)^\}};", text, re.DOTALL | re.MULTILINE)
        if not struct:
            raise BadInput(f"{header} does not define fmha_{api}_args")
        members = (re.search(r"(\w+)\s*(?:=.*|\{.*\})?$", part.strip(), re.DOTALL) for part in struct[1].split(";"))
        return [member[1] for member in members if member]

    def _generate(self, name: str, api: str, stage: str, arch: str, receipt: int) -> str | None:
        hdim = re.search(r"_d(\d+)", name)
        with tempfile.TemporaryDirectory() as out:
            options = {
                "--targets": arch,
                "--api": api,
                "--receipt": str(receipt),
                "--optdim": hdim[1] if hdim else "-1",
                "--filter": (_SPLIT_KV_FILTERS if api == "fwd_splitkv" else _FILTERS)[stage].format(name),
                "--output_dir": out,
            }
            command = [sys.executable, "-B", "generate.py", *(f"{option}={value}" for option, value in options.items())]
            done = subprocess.run(command, cwd=self.example, capture_output=True, text=True)
            if done.returncode:
                reason = (done.stderr.strip().splitlines() or ["no message"])[-1]
                raise NoKernel(f"CK's generator in {self.example} failed for {arch}: {reason}")
            files = [file for file in Path(out).rglob("*.cpp") if re.fullmatch(rf"{name}(_gfx\w+)?", file.stem)]
            return files[0].read_text("utf-8-sig") if files else None
