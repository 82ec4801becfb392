"""Which branch of CK's dispatchers a device enters, and so which rows of the tile tables it gets.

CK's generator writes one branch for each word of `--targets`. The dispatcher enters the first branch whose name is a
prefix of the device's. A build for other targets therefore has no kernel for the device, or the wrong ones.
"""

from collections.abc import Sequence

from fmha_ref.arith.gpus import GPUS, Gpu
from fmha_ref.families.ck.releases import DEFAULT_RELEASE, CkRelease, release_of
from fmha_ref.families.ck.tile_tables import table_names
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel

ARCHS = tuple(name for name, gpu in GPUS.items() if gpu.vendor == "amd")
DEFAULT_TARGETS = ("gfx9", "gfx950")  # the generator's own, which AITER leaves in force when it builds for any gfx9


def compute_units(spec: Spec) -> int:
    """The number of compute units that CK reads from the device: the spec's, or else the usual GPU's."""
    return spec.integer("compute_units", gpu_of(spec.arch).compute_units)


def table_of(target: str, release: CkRelease = DEFAULT_RELEASE, direction: str = "forward") -> str | None:
    """The branch that one word of `--targets` selects. If there is none, the generator stops with an error."""
    return next((table for table in table_names(release, direction) if target.startswith(table)), None)


def built_for(words: Sequence[str], archs: Sequence[str]) -> list[str]:
    """Those of the GPUs that get kernels from a build with these words of `--targets`."""
    return [arch for arch in archs if table_of(arch) in map(table_of, words)]


def dispatch_table(spec: Spec, direction: str) -> str:
    """The branch that the spec's device enters. Raises NoKernel if that branch holds no code for the device."""
    arch = gpu_of(spec.arch).name
    release = release_of(spec)
    # A prefix can match a device that came later: gfx12 is not for gfx1250, which has its own table in another release.
    own = table_of(arch, DEFAULT_RELEASE, direction)
    if own is None or table_of(arch, release, direction) != own:
        raise NoKernel(f"{release} has no tiles for {arch}; use version={DEFAULT_RELEASE.name}")

    targets = targets_of(spec)
    built = [table_of(target, release, direction) for target in targets]
    if None in built:
        unknown = targets[built.index(None)]
        raise NoKernel(f'{release} cannot be generated for {unknown!r} ("Unsupported device target")')
    flag = f"--targets {','.join(targets)}"
    entered = next((name for name in table_names(release, direction) if name in built and arch.startswith(name)), None)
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
    return own


def targets_of(spec: Spec) -> tuple[str, ...]:
    """The option is written `targets=gfx942+gfx1250`, or `default`. Without it, CK is built for the spec's device."""
    text = spec.options.get("targets", spec.arch).lower()
    return DEFAULT_TARGETS if text == "default" else tuple(word.strip() for word in text.split("+"))


def gpu_of(arch: str) -> Gpu:
    """The record of a GPU that CK runs on."""
    if arch not in ARCHS:
        raise BadInput(f"CK Tile has no model for {arch!r}; use one of {', '.join(ARCHS)}")
    return GPUS[arch]
