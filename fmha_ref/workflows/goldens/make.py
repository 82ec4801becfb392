"""From a grid to a golden set. Nothing takes the set's name until all of it is written."""

from dataclasses import replace
from pathlib import Path

import fmha_ref
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.files.atomic_write import atomic_folder, check_output, entries_of, write_text
from fmha_ref.files.case_file import write_case
from fmha_ref.files.raw_export import export_raw
from fmha_ref.gpu.emulator.errors import UnknownInstruction
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.workflows.goldens import manifest
from fmha_ref.workflows.goldens.manifest import MANIFEST, Form, Golden, Manifest
from fmha_ref.workflows.grids.grid import Grid
from fmha_ref.workflows.grids.point import Point, name_of, recipe_of


def make_goldens(
    grid: Grid,
    output: Path,
    form: Form = "full",
    *,
    backend: str = "model",
    settings: Settings | None = None,
    overwrite: bool = False,
) -> Manifest:
    """Run every point of the grid. `output` is a folder, or for the compact form also a `.json` file."""
    settings = settings or Settings()
    if output.suffix == ".json" and form != "compact":
        raise BadInput(f"the {form} form is a folder; only --compact fits in one file such as {output}")
    if backend == "float64":
        raise BadInput("a golden holds a kernel's bits, and float64 is no kernel")
    if form == "compact" and backend not in ("model", "emulator"):
        raise BadInput("a GPU orders its atomics anew in each run, which a digest cannot allow: leave out --compact")
    if form == "compact" and any(point.get("pass") == "backward" for point in grid):
        raise BadInput(
            'pass = "backward" takes o and lse from float64 attention, whose last bits differ between platforms. '
            'Use pass = "both", or leave out --compact'
        )
    if output.suffix == ".json":
        check_output(output, overwrite)
        made = _run_all(grid, form, backend, settings, output.parent)
        write_text(output, made.to_json(), overwrite)
        return made
    with atomic_folder(output, _old_set(output, overwrite)) as draft:
        made = _run_all(grid, form, backend, settings, draft)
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


def _run_all(grid: Grid, form: Form, backend: str, settings: Settings, folder: Path) -> Manifest:
    cases = []
    skipped: list[dict[str, object]] = []
    produced_by = ""
    points = {name_of(point): point for point in grid}
    for done, (name, point) in enumerate(points.items(), 1):
        try:
            golden, case = _run_one(name, point, backend, replace(settings, progress=None))
        except UnknownInstruction:  # the kernel exists, so its case is not one to skip
            raise
        except (NoKernel, NotModelled) as error:
            skipped.append({"name": name, "point": point, "reason": str(error).partition("\n")[0]})
        else:
            cases.append(replace(golden, files=_store(folder, form, name, case)))
            produced_by = str(case.evidence)
        if settings.progress:
            settings.progress(done / len(points))
    if not cases:
        raise NoKernel(f"no case of the grid can run. The first: {skipped[0]['reason']}")
    return Manifest(form=form, made_with=fmha_ref.__version__, produced_by=produced_by, cases=cases, skipped=skipped)


def _run_one(name: str, point: Point, backend: str, settings: Settings) -> tuple[Golden, Case]:
    recipe = recipe_of(point)
    kernel = kernel_of(recipe, settings.sources)  # a case without a model is skipped before its inputs are made
    result = run(recipe.case(), backend, settings)
    kernel = result.kernel or kernel  # a device or a library completes the spec
    case = result.recording(name)
    golden = Golden(
        name=name,
        point={**point, "pass": recipe.pass_},
        kernel=str(kernel),
        instances=kernel.instances,
        evidence=kernel.evidence.to_dict(),
        inputs=manifest.joint_digest(case.inputs),
        outputs={name: manifest.tensor_digest(x) for name, x in case.outputs.items()},
    )
    return golden, case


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
