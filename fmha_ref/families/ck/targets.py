"""Which of CK's tile tables a device gets: the generator's `--targets`, and the dispatcher's test of the device."""

from typing import Literal

from fmha_ref.arith.gpus import GPUS, Gpu
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, RELEASES, CkRelease, release_of
from fmha_ref.families.ck.tile_tables import table_names
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel

Direction = Literal["forward", "backward"]

ARCHS = tuple(name for name, gpu in GPUS.items() if gpu.vendor == "amd")
GENERATOR_DEFAULT = ("gfx9", "gfx950")


def compute_units(spec: Spec) -> int:
    return spec.integer("compute_units", gpu_of(spec.arch).compute_units)


def wave_size(table: str) -> int:
    return 64 if table.startswith("gfx9") else 32


def table_of(target: str, release: CkRelease = DEFAULT_RELEASE, direction: Direction = "forward") -> str | None:
    """The table that one word of `--targets` selects. With None, the generator stops with an error."""
    return next((table for table in table_names(release, direction) if target.startswith(table)), None)


def aiter_targets(build_arch: str | None) -> tuple[str, ...]:
    """The targets of an AITER build, by `_ck_targets_flag`. It asks for the build's architecture, not the device's."""
    return GENERATOR_DEFAULT if build_arch is None or build_arch.startswith("gfx9") else (build_arch,)


def targets_of(spec: Spec) -> tuple[str, ...]:
    """`targets=gfx942+gfx1250`; `default` is the generator's own, and without the option it is the spec's device."""
    text = spec.options.get("targets", spec.arch).lower()
    return GENERATOR_DEFAULT if text == "default" else tuple(word.strip() for word in text.split("+"))


def dispatch_table(spec: Spec, direction: Direction) -> str:
    """The table whose branch the spec's device enters. Raises NoKernel if that branch holds no code for it."""
    arch, release, targets = gpu_of(spec.arch).name, release_of(spec), targets_of(spec)
    own = table_of(arch, release, direction)
    # A prefix can match a device that came later: gfx12 is not for gfx1250, which has its own table in another release.
    longest = max((table_of(arch, other, direction) or "" for other in RELEASES.values()), key=len)
    if own != longest:
        raise NoKernel(f"{release} has no tiles for {arch}; use version={DEFAULT_RELEASE.name}")
    built = {target: table_of(target, release, direction) for target in targets}
    if unknown := [target for target, table in built.items() if table is None]:
        raise NoKernel(f'{release} cannot be generated for {unknown[0]!r} ("Unsupported device target")')
    flag = f"--targets {','.join(targets)}"
    entered = next((t for t in table_names(release, direction) if t in built.values() and arch.startswith(t)), None)
    if entered is None:
        call = "fmha_fwd" if direction == "forward" else "fmha_bwd"
        raise NoKernel(
            f"a build with {flag} has no branch for {arch}. {call} launches nothing and returns -1, which AITER "
            f'reports as "invalid argument for {call}". Build with --targets {arch}'
        )
    if entered != own:
        raise NoKernel(
            f"in a build with {flag}, {arch} enters the {entered} branch, whose kernels are not for {arch}. "
            f"Build with --targets {arch}"
        )
    return longest


def gpu_of(arch: str) -> Gpu:
    """The record of a GPU that CK runs on."""
    if arch not in ARCHS:
        raise BadInput(f"CK Tile has no model for {arch!r}; use one of {', '.join(ARCHS)}")
    return GPUS[arch]
