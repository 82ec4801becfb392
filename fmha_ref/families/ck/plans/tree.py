"""A CK source tree, and the instances that its generator writes."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fmha_ref.families.ck.plans.headers import Headers
from fmha_ref.families.ck.plans.names import describe_nearest, essence
from fmha_ref.families.plans.source_text import bare_code, until_edited
from fmha_ref.families.plans.wheel import SHA256
from fmha_ref.gpu.compiler import CompileError
from fmha_ref.gpu.store import digest, stored
from fmha_ref.problem.errors import BadInput, DoesNotBuild, NoKernel

CK_EXAMPLE = "example/ck_tile/01_fmha"
# Where the name of a backward stage goes in the generator's --filter.
_FILTERS = {"forward": "{}", "dot_do_o": "{}@*@*", "convert_dq": "*@{}@*", "dq_dk_dv": "*@*@{}"}
_SPLIT_KV_FILTERS = {"forward": "*@{}", "combine": "{}@none"}
_GENERATOR_APIS = {"fwd_pagedkv": "pagedkv_prefill"}  # where --api has another name than the function
# Receipt 0 is the generator's default set. Receipt 1 adds the bias-free `qr` forward on gfx9.
_RECEIPTS = (0, 1)
_CPP_COMMENTS = r"//.*|/\*[\s\S]*?\*/"


class UnknownTarget(NoKernel):
    """A generator does not know the GPU that it is to build for."""


class Wanted(NamedTuple):
    """One kernel that a generator is asked for."""

    name: str  # as the spec's release spells it
    api: str  # as `CompileUnit.api`
    stage: str
    arch: str
    block_n0: int  # in a backward, the key tile, which some trees put in the name of convert_dq


@dataclass(frozen=True)
class CkTree:
    """A folder that holds CK's `include/` and `example/`: the pinned wheel's, or a user's checkout."""

    root: Path
    pinned: bool  # the wheel's tree, which nobody edits

    @property
    def example(self) -> Path:
        """The folder of the FMHA example, which holds the generator and the host code."""
        return self.root / CK_EXAMPLE

    @contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        """Within the block, a compiler's error names this tree and this kernel."""
        try:
            yield
        except CompileError as error:
            raise DoesNotBuild(f"the CK in {self.root} does not compile {name}. {error}") from error

    @property
    def includes(self) -> list[str]:
        """The compiler's flags for the tree's headers."""
        return [f"-I{self.root / 'include'}", f"-I{self.example}"]

    @property
    def generator_files(self) -> list[Path]:
        """The Python files of the generator."""
        return [self.example / "generate.py", *sorted((self.example / "codegen").rglob("*.py"))]

    @property
    def generator_digest(self) -> str:
        """A key that changes with the generator's code, and is the same for a copy."""
        return digest(*(part for file in self.generator_files for part in (file.name, _code_digest(file))))

    @property
    def takes_targets(self) -> bool:
        """An older generator writes the same for every GPU."""
        return "--targets" in self.code(f"{CK_EXAMPLE}/generate.py")

    @property
    def default_targets(self) -> tuple[str, ...]:
        """What the generator builds for if it is given no --targets. It is empty if that cannot be read."""
        found = re.search(r"""--targets["'],[^()]*?default ?= ?["'](.*?)["']""", self.code(f"{CK_EXAMPLE}/generate.py"))
        return tuple(found[1].split(",")) if found else ()

    def headers(self, source: str) -> Headers:
        """The tree's headers that a source is made from."""
        return Headers(source, (self.root / "include", self.example))

    def build_key(self, source: str) -> str:
        """A key for a source and the headers that it is made from. Reading them all takes a second."""
        if not self.pinned:
            return self.headers(source).digest

        def write(folder: Path) -> None:
            (folder / "key").write_text(self.headers(source).digest)

        return (stored("ck-key", digest(SHA256, source), write) / "key").read_text()

    def code(self, file: str) -> str:
        """The text of a C++ or Python file, without comments and on one line. Empty if the tree lacks the file."""
        path = self.root / file
        return _one_line(path) if path.is_file() else ""

    def instance_source(self, wanted: Wanted) -> Path:
        """The file that CK's generator writes for an instance. Its stem is the tree's own name for that instance."""

        def generate(folder: Path) -> None:
            if not self._generate(wanted, wanted.name, folder):
                self._generate(wanted, self._own_name(wanted), folder)

        key = digest(SHA256 if self.pinned else self.generator_digest, wanted.name, wanted.arch, str(wanted.block_n0))
        return next(stored("ck-source", key, generate).glob("*.cpp"))

    def argument_fields(self, api: str) -> list[str]:
        """The names of the members of `fmha_{api}_args`."""
        header = self.example / ("fmha_bwd.hpp" if api == "bwd" else "fmha_fwd.hpp")
        if not header.is_file():
            raise BadInput(f"{self.root} is no whole tree of CK: it lacks {header.relative_to(self.root)}")
        # Drop comments, dead code and directives. A member's name is then the last word before its initialiser.
        dropped = rf"{_CPP_COMMENTS}|^\s*#if 0\b[^#]*#endif|^\s*#.*"
        text = re.sub(dropped, "", header.read_text("utf-8-sig"), flags=re.MULTILINE)
        struct = re.search(rf"struct fmha_{api}_args\s*\{{(.*?)^\}};", text, re.DOTALL | re.MULTILINE)
        if not struct:
            raise BadInput(f"{header} does not define fmha_{api}_args")
        members = (re.search(r"(\w+)\s*(?:=.*|\{.*\})?$", part.strip(), re.DOTALL) for part in struct[1].split(";"))
        return [member[1] for member in members if member]

    def _generate(self, wanted: Wanted, name: str, folder: Path) -> bool:
        """Write the instance of exactly this name into the folder, if the generator has it."""
        for receipt in _RECEIPTS:
            with tempfile.TemporaryDirectory() as out:
                self._run_generator(wanted, name, receipt, f"--output_dir={out}")
                for file in Path(out).rglob("*.cpp"):
                    if instance_name(file) == name:
                        (folder / f"{name}.cpp").write_text(file.read_text("utf-8-sig"), "utf-8")
                        return True
        return False

    def _own_name(self, wanted: Wanted) -> str:
        """How this tree spells the instance. Raises NoKernel, with the nearest that it has, if there is none."""
        words = essence(wanted.name, wanted.block_n0)
        names = self._names_like(wanted)
        for name in names:
            if essence(name, wanted.block_n0) == words:
                return name
        nearest = describe_nearest(wanted.name, names, wanted.block_n0)
        raise NoKernel(
            f"the generator in {self.example} has no instance {wanted.name} for {wanted.arch}. "
            + (f"Its nearest are:\n{nearest}\n" if names else "It has none for that head dim and type. ")
            + "Check the kernel spec's version, tile and pad, or build the kernel yourself and give --code-object"
        )

    def _names_like(self, wanted: Wanted) -> list[str]:
        """The generator's instances for the same stage, head dim and type."""
        start = re.split(r"(?<=_)(?:batch(?!_prefill)|group|b64)", wanted.name)[0]
        names = []
        for receipt in _RECEIPTS:
            with tempfile.TemporaryDirectory() as out:
                listing = Path(out, "instances.txt")
                self._run_generator(wanted, f"{start}*", receipt, f"--list_blobs={listing}")
                names += [instance_name(Path(line)) for line in listing.read_text("utf-8").splitlines()]
        return [name for name in dict.fromkeys(names) if name.startswith(start)]

    def _run_generator(self, wanted: Wanted, pattern: str, receipt: int, output: str) -> None:
        hdim = re.search(r"_d(\d+)", wanted.name)
        filters = _SPLIT_KV_FILTERS if wanted.api == "fwd_splitkv" else _FILTERS
        options = {
            "--api": _GENERATOR_APIS.get(wanted.api, wanted.api),
            "--receipt": str(receipt),
            "--optdim": hdim[1] if hdim else "-1",
            "--filter": filters[wanted.stage].format(pattern),
        }
        self.run_generator((wanted.arch,), [*(f"{option}={value}" for option, value in options.items()), output])

    def run_generator(self, targets: Sequence[str], options: Sequence[str]) -> None:
        """Raises UnknownTarget if it does not know a GPU, and DoesNotBuild if it fails otherwise."""
        flag = [f"--targets={','.join(targets)}"] if targets and self.takes_targets else []
        command = [sys.executable, "-B", "generate.py", *flag, *options]
        done = subprocess.run(command, cwd=self.example, capture_output=True, text=True, errors="replace")
        if done.returncode:
            reason = (done.stderr.strip().splitlines() or ["no message"])[-1]
            if "Unsupported device target" in reason:
                raise UnknownTarget(f"the checkout's generator fails for it: {reason}")
            place = "".join(re.findall(r'File "(.*?", line \d+)', done.stderr)[-1:]).replace('"', "")
            raise DoesNotBuild(f"CK's generator in {self.example} fails: {reason}" + f" ({place})" * bool(place))


@until_edited
def _code_digest(path: Path) -> str:
    return digest(bare_code(path))


@until_edited
def _one_line(path: Path) -> str:
    comments = r"#.*" if path.suffix == ".py" else _CPP_COMMENTS
    return " ".join(re.sub(comments, " ", path.read_text("utf-8-sig", "replace")).split())


def instance_name(file: Path) -> str:
    """The name of the kernel in a generated file."""
    return re.sub(r"_gfx\w+$", "", file.stem)
