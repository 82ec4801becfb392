"""Where real kernels come from: the user's checkouts and code objects."""

import re
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fmha_ref.problem.errors import BadInput

STAGES = {"forward": ("forward",), "backward": ("dot_do_o", "dq_dk_dv", "convert_dq")}
MAIN_STAGES = ("forward", "dq_dk_dv")


class GivenObject(NamedTuple):
    """One `--code-object [STAGE=]FILE[@SYMBOL]`. Without a stage, it is for the main kernel of the pass."""

    stage: str | None
    path: Path
    symbol: str | None


@dataclass(frozen=True)
class Sources:
    """The command line's options of the same names. What is left out comes from the pinned wheel; see wheel.py."""

    aiter_root: Path | None = None
    ck_root: Path | None = None
    code_objects: tuple[str, ...] = ()

    @cached_property
    def tables_read(self) -> dict[Hashable, object]:
        """What has been read of the checkouts. A review dispatches thousands of calls with one `Sources`."""
        return {}

    @property
    def has_checkout(self) -> bool:
        """Whether the user gave a checkout of either library."""
        return self.aiter_root is not None or self.ck_root is not None

    def check_objects(self, running: Collection[str]) -> None:
        """Refuse a code object that none of these stages would use, or that two of them would."""
        for stage, path, _ in self._objects():
            if stage is None and all(main in running for main in MAIN_STAGES):
                raise BadInput(
                    f"both passes run, so say whose {path} is: give --pass, or forward=FILE or dq_dk_dv=FILE"
                )
            if stage is not None and stage not in running:
                raise BadInput(f"--code-object names the stage {stage!r}, but this pass has {', '.join(running)}")

    def given_object(self, stage: str) -> GivenObject | None:
        """The user's code object for a stage, if there is one."""
        names = (stage, None) if stage in MAIN_STAGES else (stage,)
        found = [given for given in self._objects() if given.stage in names]
        if len(found) > 1:
            raise BadInput(f"two code objects are given for the {stage} stage: {found[0].path} and {found[1].path}")
        return found[0] if found else None

    def _objects(self) -> Iterator[GivenObject]:
        """A file's own name may hold = or @, so what exists on the disk decides."""
        for text in map(str, self.code_objects):
            named = None if Path(text).exists() else re.fullmatch(r"(\w+)=(.*)", text)
            stage, rest = named.groups() if named else (None, text)
            file, _, symbol = rest.rpartition("@")
            if Path(file).is_file():
                yield GivenObject(stage, Path(file), symbol)
            else:
                yield GivenObject(stage, Path(rest), None)


def find_in_checkout(root: Path, folders: tuple[str, ...], marker: str, flag: str, library: str) -> Path:
    """The first of these folders under `root` that holds `marker`. `flag` is the option that gave the root."""
    for folder in folders:
        if Path(root, folder, marker).exists():
            return Path(root, folder).resolve()
    fault = f"holds no {marker}" if Path(root).is_dir() else "is not a folder"
    raise BadInput(f"{flag} is '{root}', which {fault}. Give the top folder of a checkout of {library}")
