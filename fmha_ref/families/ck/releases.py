"""The releases of CK that are modelled. Each is a row of named behaviours, and a spec picks one with `version=`.

To add a release, copy the nearest row with `replace`, and list it in `RELEASES`. `verify` then tries it. For a
behaviour that no release has yet, add a field whose default is what the others do, and read it where it matters. If it
changes bits, declare it with `behaviour`, which makes it a spec option.
"""

from dataclasses import dataclass

from fmha_ref.families.releases import Release, behaviour
from fmha_ref.families.spec import Spec


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CkRelease(Release):
    """What differs between releases of CK. The defaults are those of the oldest. Code never asks for the name."""

    in_wheel: bool  # The pinned amd-aiter wheel holds its sources, so that real kernels need no checkout.

    # The generator and the dispatcher
    tables: str  # the folder under tables/ that lists its tiles
    instance_lists: tuple[str, ...] = ("shipped",)  # the values that `instances=` may have
    async_hdim_multiple: int = 8  # A padded `qr_async` takes only head dims that are a multiple of this.
    short_backward_names: bool = False  # `_ntl` and `dropout_w16` for `_ntrload` and `dropout_wg16`, and no `_o-1`

    # Both passes
    has_sinks: bool = False
    # On these architectures, by prefix, the compiler's cast to bf16 overrides CK's own, which truncates (with HIP 7).
    native_bf16_cast_on: tuple[str, ...] = ("gfx",)

    # The forward
    reads_descales: bool = False  # Otherwise the caller folds fp8's descale factors into scalar arguments.
    # A row keeps its old maximum, and skips the rescale, while the new one is close.
    conditional_rescale: bool = behaviour(False, "rescale", "forward", always=False, conditional=True)
    clamps_fp8_p: bool = False  # P is clamped to fp8's finite range before the cast.
    async_lacks_barrier: bool = True  # `qr_async` has a race at head dims 96 and 192.

    # The backward
    # The deterministic kernel has a fixed number of workers; see persistent.py.
    persistent_deterministic: bool = behaviour(False, "persistent", "backward")
    skips_sequences_without_queries: bool = True  # In group mode it never stores their dK and dV.
    tests_lse_rows: bool = False  # Loads of LSE and D test the row. Otherwise only the buffer's bound stops them.
    wide_dq_acc_offsets: bool = False  # Offsets into dq_acc have 64 bits, not 32.
    dq_acc_layout: str = "A"  # the one that its callers use: A, B or C

    def __repr__(self) -> str:
        return f"CK {self.name}"


# The CK in amd-aiter 0.1.7.post2.dev18.
CK_2025 = CkRelease(name="2025", in_wheel=True, tables="2025")

# ROCm/rocm-libraries, at the commits that its tables name.
CK_2026 = CkRelease(
    name="2026",
    in_wheel=False,
    tables="2026",
    instance_lists=("shipped", "pr6526"),
    async_hdim_multiple=1,
    short_backward_names=True,
    has_sinks=True,
    native_bf16_cast_on=("gfx950", "gfx12"),
    reads_descales=True,
    conditional_rescale=True,
    clamps_fp8_p=True,
    async_lacks_barrier=False,
    persistent_deterministic=True,
    skips_sequences_without_queries=False,
    tests_lse_rows=True,
    wide_dq_acc_offsets=True,
    dq_acc_layout="C",
)

# `verify` tries them in this order, so the likeliest comes first.
RELEASES = {release.name: release for release in (CK_2026, CK_2025)}
DEFAULT_RELEASE = CK_2026


def release_of(spec: Spec) -> CkRelease:
    """The release that the spec's `version` names, with the behaviours that the spec states."""
    return RELEASES[spec.choice("version", RELEASES, DEFAULT_RELEASE.name)].as_stated(spec)
