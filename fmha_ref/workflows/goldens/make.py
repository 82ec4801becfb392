"""From a grid to a golden set. Nothing takes the set's name until all of it is written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import fmha_ref
from fmha_ref.backends.interface import RUN_OBJECTS, Settings, kernel_of, run
from fmha_ref.files.atomic_write import atomic_folder, check_output, entries_of, write_text
from fmha_ref.files.case_file import write_case
from fmha_ref.files.raw_export import export_raw
from fmha_ref.gpu.emulator.errors import UnknownInstruction
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FaultyKernel, NoKernel, NotModelled
from fmha_ref.verify.known import Known
from fmha_ref.workflows.goldens import manifest
from fmha_ref.workflows.goldens.faulty import faults_of_run
from fmha_ref.workflows.goldens.findings import pinned_findings
from fmha_ref.workflows.goldens.manifest import MANIFEST, Form, Golden, Manifest
from fmha_ref.workflows.goldens.objects import object_digests
from fmha_ref.workflows.grids.grid import Grid
from fmha_ref.workflows.grids.point import Point, name_of, recipe_of
from fmha_ref.workflows.lost_kernels import lost_kernel


def make_goldens(
    grid: Grid,
    output: Path,
    form: Form = "full",
    *,
    backend: str = "model",
    settings: Settings | None = None,
    overwrite: bool = False,
    accept_faulty: bool = False,
    known: Known = (),
) -> Manifest:
    """Run every point of the grid. `output` is a folder, or for the compact form also a `.json` file.

    Raises FaultyKernel, and writes nothing, if a result is faulty and that is not accepted.
    """
    maker = _Maker(form, backend, settings or Settings(), accept_faulty, known)
    if output.suffix == ".json" and form != "compact":
        raise BadInput(f"the {form} form is a folder; only --compact fits in one file such as {output}")
    if form == "compact" and backend == "float64":
        raise BadInput("float64's last bits differ between platforms, which a digest cannot allow: leave out --compact")
    if form == "compact" and backend not in ("model", "emulator"):
        raise BadInput("a GPU orders its atomics anew in each run, which a digest cannot allow: leave out --compact")
    if form == "compact" and any(point.get("pass") == "backward" for point in grid):
        raise BadInput(
            'pass = "backward" takes o and lse from float64 attention, whose last bits differ between platforms. '
            'Use pass = "both", or leave out --compact'
        )
    if output.suffix == ".json":
        check_output(output, overwrite)
        made = maker.run_all(grid, output.parent)
        write_text(output, made.to_json(), overwrite)
        return made
    with atomic_folder(output, _old_set(output, overwrite)) as draft:
        made = maker.run_all(grid, draft)
        write_text(draft / MANIFEST, made.to_json())
    return made


def _old_set(folder: Path, overwrite: bool) -> set[str]:
    """The entries of `folder` that the new set replaces. `overwrite` deletes a golden set, and never anything else."""
    if not folder.exists() or (folder.is_dir() and not entries_of(folder)):
        return set()
    if not manifest.is_manifest(folder / MANIFEST):
        raise BadInput(f"{folder} exists and is no golden set, so it was left as it is. Name a new or empty folder")
    if not overwrite:
        raise BadInput(f"{folder} exists already, and was left as it is. Give --overwrite to replace it")
    own = {MANIFEST, *manifest.read_manifest(folder / MANIFEST).files}
    own |= {file.partition("/")[0] for file in own}  # a raw case's folder
    entries = entries_of(folder)
    inner = [file for entry in entries if entry.is_dir() for file in entries_of(entry)]
    others = {path.relative_to(folder).as_posix() for path in entries + inner} - own
    if others:
        raise BadInput(f"{folder} also holds {min(others)}, which is no part of the set. Move it away first")
    return {entry.name for entry in entries}


def replaced_cases(old: Manifest, new: Manifest) -> Iterator[str]:
    """A line for each case of the old set that the new one lacks, or has with another result."""
    now = {case.name: case for case in new.cases}
    for case in old.cases:
        if case.name not in now:
            yield f"dropped {case.name}"
            continue
        changed = [name for name, digest in case.outputs.items() if now[case.name].outputs.get(name) != digest]
        if case.findings is not None and case.findings != now[case.name].findings:
            changed.append("the findings")
        if changed:
            yield f"replaced {case.name}: {', '.join(changed)} changed"


@dataclass(frozen=True)
class _Maker:
    form: Form
    backend: str
    settings: Settings
    accept_faulty: bool
    known: Known

    def run_all(self, grid: Grid, folder: Path) -> Manifest:
        cases = []
        skipped: list[dict[str, object]] = []
        produced_by = ""
        points = {name_of(point): point for point in grid}
        for done, (name, point) in enumerate(points.items(), 1):
            try:
                golden, case = self._run_one(name, point)
            except UnknownInstruction:  # the kernel exists, so its case is not one to skip
                raise
            except (NoKernel, NotModelled) as error:
                sources = self.settings.sources if self.backend in RUN_OBJECTS else None
                if lost := lost_kernel(recipe_of(point), sources, error):
                    self._refuse(name, [lost, str(error)])
                skipped.append({"name": name, "point": point, "reason": str(error).partition("\n")[0]})
            else:
                cases.append(replace(golden, files=_store(folder, self.form, name, case)))
                produced_by = "float64" if self.backend == "float64" else str(case.evidence)
            if self.settings.progress:
                self.settings.progress(done / len(points))
        if not cases:
            reason = f"The first: {skipped[0]['reason']}"
            raise NoKernel(f"no case of the grid can run. {reason}\n--backend float64 needs no kernel and no model")
        version = fmha_ref.__version__
        return Manifest(form=self.form, made_with=version, produced_by=produced_by, cases=cases, skipped=skipped)

    def _run_one(self, name: str, point: Point) -> tuple[Golden, Case]:
        recipe = recipe_of(point)
        settings = replace(self.settings, progress=None)
        if self.backend != "float64":  # a case without a kernel is skipped before its inputs are made
            kernel_of(recipe, settings.sources if self.backend in RUN_OBJECTS else None)
        result = run(recipe.case(), self.backend, settings)
        case = result.recording(name)
        faults = faults_of_run(result, self.known, settings)
        if faults:
            self._refuse(name, faults)
        golden = Golden(
            name=name,
            point={**point, "pass": recipe.pass_},
            kernel=str(case.kernel),  # A device or a library completes the spec.
            instances=result.kernel.instances if result.kernel else {},
            evidence=result.evidence.to_dict() if result.evidence else {},
            inputs=manifest.inputs_digest(case),
            outputs={name: manifest.tensor_digest(x) for name, x in case.outputs.items()},
            findings=pinned_findings(result, self.known),
            faults=faults,
            objects=object_digests(result, settings.sources),
        )
        return golden, case

    def _refuse(self, name: str, faults: list[str]) -> None:
        if not self.accept_faulty:
            advice = "Nothing was written. To pin it as it is, give --accept faulty"
            raise FaultyKernel("\n  ".join([f"the kernel is faulty on {name}:", *faults]) + f"\n{advice}")


def _store(folder: Path, form: Form, name: str, case: Case) -> dict[str, str]:
    """Write the files of one case, of which the compact form has none, and return their digests."""
    files: list[Path] = []
    if form == "full":
        files = [folder / f"{name}.safetensors"]
        write_case(files[0], case)
    elif form == "raw":
        export_raw(folder / name, case)
        files = sorted((folder / name).iterdir())
    return {file.relative_to(folder).as_posix(): manifest.file_digest(file) for file in files}
