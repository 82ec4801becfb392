"""Where real kernels come from."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from fmha_ref.families.plans.wheel import wheel_aiter, wheel_ck
from fmha_ref.problem.errors import BadInput, Unavailable

STAGES = {"forward": ("forward",), "backward": ("dot_do_o", "dq_dk_dv", "convert_dq")}
CK_EXAMPLE = "example/ck_tile/01_fmha"
_CK_HOMES = (".", "projects/composablekernel", "3rdparty/composable_kernel", "csrc/composable_kernel")


@dataclass(frozen=True)
class Sources:
    """What is left out comes from the pinned wheel, which holds the kernels of `version=2025`."""

    aiter_root: Path | None = None
    ck_root: Path | None = None
    code_objects: tuple[str, ...] = ()  # each [STAGE=]FILE[@SYMBOL]; without a stage, the pass's main kernel

    def hsa(self, version: str, in_wheel: bool) -> Path:
        """AITER's folder of code objects."""
        if self.aiter_root is not None:
            return _find(Path(self.aiter_root), (".", "aiter_meta"), "hsa", "--aiter-root") / "hsa"
        if not in_wheel:
            raise Unavailable(_NO_PACKAGE.format(what="AITER objects", version=version, option="--aiter-root"))
        return wheel_aiter() / "hsa"

    def ck(self, version: str, in_wheel: bool) -> Path:
        """The folder that holds CK's `include/` and `example/`."""
        if self.ck_root is not None:
            return _find(Path(self.ck_root), _CK_HOMES, f"{CK_EXAMPLE}/generate.py", "--ck-root")
        if not in_wheel:
            raise Unavailable(_NO_PACKAGE.format(what="CK sources", version=version, option="--ck-root"))
        return wheel_ck()

    def check_objects(self, running: Collection[str]) -> None:
        """Refuse a code object that none of the stages of a pass would use, or that two of them would."""
        for stage, path, _ in self._objects():
            if stage is None and "forward" in running and "dq_dk_dv" in running:
                raise BadInput(
                    f"both passes run, so say whose {path} is: give --pass, or forward=FILE or dq_dk_dv=FILE"
                )
            if stage is not None and stage not in running:
                raise BadInput(f"--code-object names the stage {stage!r}, but this pass has {', '.join(running)}")

    def own_object(self, stage: str) -> tuple[Path, str | None] | None:
        """The user's code object for a stage, and the kernel's symbol if that is given."""
        names = (stage, None) if stage in ("forward", "dq_dk_dv") else (stage,)
        found = [(path, symbol) for named, path, symbol in self._objects() if named in names]
        if len(found) > 1:
            raise BadInput(f"two code objects are given for the {stage} stage: {found[0][0]} and {found[1][0]}")
        return found[0] if found else None

    def _objects(self) -> Iterator[tuple[str | None, Path, str | None]]:
        for text in map(str, self.code_objects):
            named = None if Path(text).exists() else re.fullmatch(r"(\w+)=(.*)", text)
            stage, rest = named.groups() if named else (None, text)
            file, _, symbol = rest.rpartition("@")
            yield (stage, Path(file), symbol) if Path(file).is_file() else (stage, Path(rest), None)


_NO_PACKAGE = (
    "no package holds the {what} of version={version}. Give a checkout with {option}, "
    "or add version=2025 to the kernel spec to use the amd-aiter wheel"
)


def _find(root: Path, homes: tuple[str, ...], marker: str, option: str) -> Path:
    for home in homes:
        if (root / home / marker).exists():
            return (root / home).resolve()
    raise BadInput(f"{option} is {root}, which holds no {marker}")
