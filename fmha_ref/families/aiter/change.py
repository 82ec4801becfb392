"""What a change to a checkout of AITER reaches: its code objects, its tables, and the GPUs that it builds CK for."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fmha_ref.families.aiter.checkout import file_digest, folder_of, launching, release_for, source_folder
from fmha_ref.families.aiter.host_tables import (
    TABLES,
    Row,
    UnreadableTable,
    rows_of,
    rows_unlike_their_twins,
    table_path,
)
from fmha_ref.families.aiter.releases import AITER_2026, AiterRelease
from fmha_ref.families.aiter.v3.objects import ARCHS, DEVICES, V3Object
from fmha_ref.families.builds import BF16_CASTS
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.change import ck_in
from fmha_ref.families.kernel import Direction, directions
from fmha_ref.families.plans.change import Breakage, Change, Reach, differing_files, lost_targets
from fmha_ref.families.plans.source_text import bare_code
from fmha_ref.families.plans.sources import MAIN_STAGES, Sources
from fmha_ref.families.spec import Spec

_ARCHS = (*ARCHS, "gfx1250")
_HOST_CODE = (
    *("csrc/**/*mha*", "csrc/**/mha*/**/*", "hsa/codegen.py", "hsa/*/fmha_v3_*/codegen.py"),
    *("csrc/py_itfs_cu/asm_pa*", "csrc/py_itfs_cu/asm_mla*", "csrc/kernels/mla/**/*"),
)
_PYTHON_CODE = ("aiter/ops/mha.py", "aiter/ops/attention.py", "aiter/mla.py", "aiter/ops/triton/**/*mha*.py")
_ALL_KERNELS = (
    "hsa/**/*fmha*/**/*.co",
    "hsa/*/fmha_v4*/*",
    "hsa/*/pa/*",
    "hsa/*/pa_*/*",
    "hsa/*/pa_*.co",
    "hsa/*/mla*/*",
)
_MOST_MISSING = 3  # objects that are named
_BUILD_FILES = ("aiter/jit/optCompilerConfig.json", "aiter/jit/core.py", "aiter/jit/utils/mha_recipes.py")


@dataclass(frozen=True, kw_only=True)
class AiterChange(Change[V3Object]):
    """A kernel is reached if the object or the row of one of its stages differs."""

    def reach(self, base: V3Object | None, head: V3Object) -> Reach | None:
        """One kernel is enough to test a stage that many share."""
        changed = {}
        for stage, file in head.files.items():
            path = f"hsa/{head.arch}/{file}"
            row = head.listed.get(stage)
            if base is None or base.files.get(stage) != file or base.listed.get(stage) != row:
                changed[stage] = f"{row.place} ({file})" if row else path
            elif path in self.files:
                changed[stage] = path
        if not changed:
            return None
        main = [changed[stage] for stage in MAIN_STAGES if stage in changed]
        through = ", ".join(changed.values())
        return Reach(through, 0 if main else 1, through, tuple(f"hsa/{head.arch}/{x}" for x in head.files.values()))


def change(base: Path, head: Path, archs: Sequence[str]) -> AiterChange | None:
    """None unless both folders are checkouts of AITER."""
    old = folder_of(base)
    new = folder_of(head)
    if old is None or new is None:
        return None
    archs_here = [arch for arch in _ARCHS if arch in archs]
    others = [arch for arch in _ARCHS if arch not in archs]
    changed = {(arch, each): _changed_files(old, new, arch, each) for arch in archs_here for each in directions("both")}
    files = [file for each in changed.values() for file in each]
    release = release_for((old, new), files) if files else AITER_2026  # A checkout may hold paged objects alone.
    specs = [(spec, each) for (arch, each), own in changed.items() if own for spec in _specs(arch, each, release)]
    broken = [each for arch in archs_here for each in _broken_tables(old / "hsa", new / "hsa", arch)]
    not_run = [file for file in differing_files(old, new, _ALL_KERNELS, file_digest) if file not in files]
    not_run += differing_files(old, new, [f"hsa/{arch}/fmha*/*.csv" for arch in others], file_digest)
    not_run += differing_files(old, new, _HOST_CODE, bare_code)
    not_run += differing_files(_package_root(old), _package_root(new), _PYTHON_CODE + _BUILD_FILES, bare_code)
    return AiterChange(
        base=_sources(base, release),
        head=_sources(head, release),
        files=tuple(files),
        not_run=tuple(not_run),
        broken=(*broken, *_lost_builds(base, head, archs)),
        notes=(f"Both sides are launched as the host of {release} does it.",) if specs else (),
        specs=tuple(specs),
        hdims=tuple(
            (row.hdim_q, row.hdim_v) for arch in archs_here for row in _new_rows(old / "hsa", new / "hsa", arch)
        ),
        features=("sink_logits",) if any(spec.arch == "gfx1250" for spec, _ in specs) else (),
    )


def _package_root(folder: Path) -> Path:
    """The folder that holds aiter/, which in an installed package lies beside aiter_meta/."""
    return folder.parent if folder.name == "aiter_meta" and not (folder / "aiter").is_dir() else folder


def _sources(root: Path, release: AiterRelease) -> Sources:
    """Early releases take two stages of the backward from CK, which the wheel has for some of them only."""
    needs_ck = release.own_stages != "all" and not release.ck.in_wheel
    return Sources(root, root if needs_ck and ck_in(root) else None)


def _changed_files(base: Path, head: Path, arch: str, direction: Direction) -> list[str]:
    tables = [name for name, path in TABLES.items() if ("bwd" in path) == (direction == "backward")]
    patterns = {f"hsa/{arch}/{TABLES[name].partition('/')[0]}/**/*.co" for name in tables}
    changed = differing_files(base, head, patterns, file_digest)
    for name in tables:
        path = table_path(head / "hsa", arch, name)
        if path and rows_of(head / "hsa", arch, name) != _old_rows(base / "hsa", arch, name):
            changed.append(path.relative_to(head).as_posix())
    return changed


def _old_rows(hsa: Path, arch: str, table: str) -> tuple[Row, ...] | None:
    """BASE's. A change may well be the repair of its table."""
    try:
        return rows_of(hsa, arch, table)
    except UnreadableTable:
        return ()


def _new_rows(base: Path, head: Path, arch: str) -> Iterator[Row]:
    for name in TABLES:
        old = _old_rows(base, arch, name) or ()
        yield from (row for row in rows_of(head, arch, name) or () if row not in old)


def _missing_objects(base: Path, head: Path, arch: str) -> Iterator[Breakage]:
    """Those of a new row, and those that BASE had. A checkout may be partial."""
    new_rows = set(_new_rows(base, head, arch))
    for name in TABLES:
        for row in rows_of(head, arch, name) or ():
            folder, _, file = row.file.rpartition("/")
            devices = [device.upper() for device in DEVICES] if (arch, name) == ("gfx942", "forward") else [""]
            for path in (Path(arch, folder, device, file) for device in devices):
                if not (head / path).is_file() and (row in new_rows or (base / path).is_file()):
                    yield Breakage(f"{row.place} names hsa/{path}, which is not there", kind="does not build")


def _specs(arch: str, direction: Direction, release: AiterRelease) -> Iterator[Spec]:
    plain = Spec("aiter_v3", arch).with_options(version=launching(arch, release).name)
    if arch not in ARCHS:
        yield plain
        return
    others: list[dict[str, object]] = [{}, {"atomic_bits": 16}]
    if direction == "forward":
        others = [{"device": device} for device in DEVICES] if arch == "gfx942" else [{}]
    usual_cast = "nearest_away" if arch == "gfx942" else "nearest_even"
    for cast in (None, *(each for each in BF16_CASTS if each != usual_cast)):
        yield from (plain.with_options(bf16_cast=cast, **options) for options in others)


def _broken_tables(base: Path, head: Path, arch: str) -> Iterator[Breakage]:
    for name, file in TABLES.items():
        if _old_rows(base, arch, name) and rows_of(head, arch, name) is None:
            yield Breakage(f"hsa/{arch}/{file} is gone, so no call finds its kernels")
    yield from itertools.islice(_missing_objects(base, head, arch), _MOST_MISSING)
    had_twins = _old_rows(base, arch, "forward") and not rows_unlike_their_twins(base, arch)
    for place in rows_unlike_their_twins(head, arch) if had_twins else ():
        yield Breakage(f"{place} gives a call without LSE another object, symbol or tile than the same call with LSE")


def _lost_builds(base: Path, head: Path, archs: Sequence[str]) -> Iterator[Breakage]:
    before = _ck_builds(base, archs)
    now = _ck_builds(head, archs)
    for build in before.keys() - now.keys() if now else ():  # It is gone, or has moved, or has another receipt.
        alike = [name for name in now if name.split()[3:4] == build.split()[3:4]]
        successors = [name for name in alike if name not in before] or alike
        now[build] = [arch for arch in archs if any(arch in now[name] for name in successors)]
    for build, lost in lost_targets(before, now).items():
        pass_ = "backward" if "-d bwd" in build else "forward"
        command = ("dispatch", "--kernel", f"ck_tile:{lost[0]},targets=default", "--pass", pass_)
        is_default = not set(lost) & set(targets.built_for(targets.DEFAULT_TARGETS, archs))
        what = f"{build} no longer generates CK's kernels for {', '.join(lost)}. See its --targets"
        yield Breakage(what, command if is_default else ())


def _ck_builds(root: Path, archs: Sequence[str]) -> dict[str, list[str]]:
    """For each command with which AITER runs CK's generator, the GPUs that get kernels."""
    package = _package_root(source_folder(root))
    texts = {file: bare_code(package / file) for file in (*_BUILD_FILES, _PYTHON_CODE[0]) if (package / file).is_file()}
    can_pass_targets = any("--targets" in text for text in texts.values())
    builds: dict[str, list[str]] = {}
    for file, text in texts.items():
        for command in re.findall(r"01_fmha/generate\.py((?:(?!generate\.py).)*)", text):
            built = list(archs)  # if the flag is computed, then from the GPU that AITER builds for
            if listed := re.search(r"--targets[ =](gfx[\w,]+)", command):
                built = targets.built_for(listed[1].split(","), archs)
            elif not (can_pass_targets and "target" in command.lower()):
                built = targets.built_for(targets.DEFAULT_TARGETS, archs)
            flags = re.findall(r"(?:-d|--receipt) [\w{}]+", command)
            name = f"{file}: generate.py {' '.join(flags)}"
            builds[name] = [arch for arch in builds.get(name, archs) if arch in built]
    return builds
