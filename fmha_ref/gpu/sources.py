"""Where real kernels come from."""

from dataclasses import dataclass
from pathlib import Path

from fmha_ref.gpu.wheel import wheel_aiter, wheel_ck
from fmha_ref.problem.errors import BadInput, Unavailable

__all__ = ["Sources"]

CK_EXAMPLE = "example/ck_tile/01_fmha"
_CK_HOMES = (".", "projects/composablekernel", "3rdparty/composable_kernel", "csrc/composable_kernel")


@dataclass(frozen=True)
class Sources:
    """What is left out comes from the pinned wheel, which holds the kernels of `version=2025`."""

    aiter_root: Path | None = None
    ck_root: Path | None = None
    code_objects: tuple[str, ...] = ()  # each FILE or STAGE=FILE; a bare file replaces the pass's main kernel

    def hsa(self, version: int) -> Path:
        """AITER's folder of code objects."""
        if self.aiter_root is not None:
            return _find(Path(self.aiter_root), (".", "aiter_meta"), "hsa", "--aiter-root") / "hsa"
        if version != 2025:
            raise Unavailable(_NO_PACKAGE.format(what="AITER objects", version=version, option="--aiter-root"))
        return wheel_aiter() / "hsa"

    def ck(self, version: int) -> Path:
        """The folder that holds CK's `include/` and `example/`."""
        if self.ck_root is not None:
            return _find(Path(self.ck_root), _CK_HOMES, f"{CK_EXAMPLE}/generate.py", "--ck-root")
        if version != 2025:
            raise Unavailable(_NO_PACKAGE.format(what="CK sources", version=version, option="--ck-root"))
        return wheel_ck()

    def own_objects(self, main_stage: str) -> dict[str, Path]:
        """The user's code objects, by the stage that each replaces."""
        found: dict[str, Path] = {}
        for text in map(str, self.code_objects):
            stage, equals, file = text.partition("=")
            if not equals or Path(text).exists():
                stage, file = main_stage, text
            if stage in found:
                raise BadInput(f"two code objects are given for the {stage} stage: {found[stage]} and {file}")
            found[stage] = Path(file)
        return found


_NO_PACKAGE = (
    "no package holds the {what} of version={version}. Give a checkout with {option}, "
    "or add version=2025 to the kernel spec to use the amd-aiter wheel"
)


def _find(root: Path, homes: tuple[str, ...], marker: str, option: str) -> Path:
    for home in homes:
        if (root / home / marker).exists():
            return (root / home).resolve()
    raise BadInput(f"{option} is {root}, which holds no {marker}")
