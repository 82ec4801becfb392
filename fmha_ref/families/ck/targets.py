"""Which of CK's tile tables a device gets: the generator's `--targets`, and the dispatcher's test of the device."""

from typing import Literal

from fmha_ref.families.ck.releases import DEFAULT_RELEASE, RELEASES, CkRelease, release_of
from fmha_ref.families.ck.tile_tables import table_names
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel

Direction = Literal["forward", "backward"]

# What CK reads, hipDeviceProp_t.multiProcessorCount, on each architecture's usual device. RDNA counts pairs of CUs.
_COMPUTE_UNITS = {
    "gfx90a": 104,  # MI210, or one die of an MI250
    "gfx942": 304,  # MI300X
    "gfx950": 256,  # MI355X
    "gfx1100": 48,  # RX 7900 XTX
    "gfx1101": 30,  # RX 7800 XT
    "gfx1102": 16,  # RX 7600
    "gfx1103": 6,  # Radeon 780M
    "gfx1150": 8,  # Radeon 890M
    "gfx1151": 20,  # Radeon 8060S
    "gfx1152": 4,  # Radeon 860M
    "gfx1200": 16,  # RX 9060 XT
    "gfx1201": 32,  # RX 9070 XT
    "gfx1250": 256,  # as in AITER's build targets
}
OTHER_COMPUTE_UNITS = {
    "gfx90a": (110,),  # one die of an MI250X
    "gfx942": (228, 80, 64),  # MI300A, and two sizes of MI308
    "gfx1100": (42, 40),  # RX 7900 XT and GRE
    "gfx1201": (28,),  # RX 9070
}
ARCHS = tuple(_COMPUTE_UNITS)
GENERATOR_DEFAULT = ("gfx9", "gfx950")


def version_of(spec: Spec) -> int:
    return int(release_of(spec).name)


def default_compute_units(arch: str) -> int:
    return _COMPUTE_UNITS[_known(arch)]


def compute_units(spec: Spec) -> int:
    return spec.integer("compute_units", default_compute_units(spec.arch))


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
    arch, release, targets = _known(spec.arch), release_of(spec), targets_of(spec)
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


def _known(arch: str) -> str:
    if arch not in ARCHS:
        raise BadInput(f"CK Tile has no model for {arch!r}; use one of {', '.join(ARCHS)}")
    return arch
