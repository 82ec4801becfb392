"""AITER's attention code objects for gfx942 and gfx950: which exist, and what each is called.

Sources: the codegen.py files under hsa/ in amd-aiter 0.1.7.post2.dev18 (2025), and the .csv tables beside the objects
in ROCm/aiter e4048607a5 (2026).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Literal

from fmha_ref.arith.casts import Rounding
from fmha_ref.families.aiter.releases import AiterRelease

ARCHS = ("gfx942", "gfx950")
DEVICES = ("mi300", "mi308")  # gfx942 has a set of forwards for each

MaskKind = Literal["none", "top_left", "bottom_right", "window"]
_MASK_NAMES = {"none": "", "top_left": "_causal", "bottom_right": "_causal_br", "window": "_swa"}
_CAST_NAMES = {None: "", Rounding.NEAREST_EVEN: "_rtne", Rounding.NEAREST_AWAY: "_rtna", Rounding.TRUNCATE: "_rtz"}


@dataclass(frozen=True, kw_only=True)
class _Object:
    arch: str
    release: AiterRelease
    dtype: str
    hdim_q: int  # of the tile
    hdim_v: int
    mask: MaskKind
    group: bool
    rounding: Rounding | None  # None: it converts with the hardware's instruction

    @property
    def paired(self) -> bool:
        """Workgroup x does tile x, then the x-th from the end."""
        return self.mask in ("top_left", "bottom_right")

    @property
    def _mode(self) -> str:
        return "_group" if self.group else ""


@dataclass(frozen=True, kw_only=True)
class ForwardObject(_Object):
    device: str | None

    @property
    def name(self) -> str:
        """The path under hsa/ARCH."""
        folder = f"{self.device.upper()}/" if self.device else ""
        hdims = (
            f"{self.hdim_q}{'x' if self.device else '_hd'}{self.hdim_v}" if self.hdim_q != self.hdim_v else self.hdim_q
        )
        causal = "" if self.mask == "none" else "_causal"
        return f"fmha_v3_fwd/{folder}fwd_hd{hdims}_{self.dtype}{causal}{_CAST_NAMES[self.rounding]}{self._mode}.co"

    @property
    def rows(self) -> int:
        return 128 if self.hdim_q == 192 else 256

    @property
    def paired(self) -> bool:
        return super().paired and (self.arch, self.hdim_q) != ("gfx942", 192)


@dataclass(frozen=True, kw_only=True)
class BackwardObject(_Object):
    """The main kernel, dq_dk_dv."""

    atomic_bits: int
    padding: str  # pssk takes any lengths, pddv any head dim up to the tile's, and psskddv both

    @property
    def name(self) -> str:
        """The path under hsa/ARCH."""
        second = f"_{self.release.hdim_v_prefix}{self.hdim_v}" if self.hdim_q != self.hdim_v else ""
        kind = f"{self.dtype}{_MASK_NAMES[self.mask]}_a{self.atomic_bits}{_CAST_NAMES[self.rounding]}"
        return f"fmha_v3_bwd/bwd_hd{self.hdim_q}{second}_{kind}{self.padding and '_'}{self.padding}{self._mode}.co"

    @property
    def pads_lengths(self) -> bool:
        return self.padding.startswith("pssk")

    @property
    def pads_hdim(self) -> bool:
        return self.padding.endswith("ddv")

    @property
    def native(self) -> bool:
        """Written for gfx950. Its other objects are gfx942's programs, assembled again."""
        return self.arch == "gfx950" and self.hdim_v == 128 and self.mask != "window"

    @property
    def keys(self) -> int:
        return 64 if self.hdim_v == 192 else 256 if self.native and self.hdim_q == 128 else 192

    @property
    def returns_without_queries(self) -> bool:
        """In group mode, a workgroup whose sequence has no query row returns at once, and stores no dK or dV."""
        return self.group and (self.native or self.arch != "gfx950" or self.release.ported_backward_returns_early)

    @property
    def dot_do_o(self) -> str | None:
        """The object of the first stage, if that is AITER's own."""
        if not self.release.own_dot_do_o_and_convert_dq:
            return None
        return f"fmha_v3_bwd/bwd_hd{self.hdim_v}_odo_{self.dtype}{self._mode}.co"

    @property
    def has_workspace(self) -> bool:
        """Otherwise the atomics go straight into dq, and there is no third stage."""
        return self.atomic_bits == 32 or self.native

    @property
    def convert_dq(self) -> str | None:
        """The object of the third stage, if that is AITER's own."""
        if self.atomic_bits == 16:
            return f"fmha_v3_bwd/bwd_hd{self.hdim_q}_dq_shuffle{self._mode}.co" if self.native else None
        cast = _CAST_NAMES[self.rounding] if self.arch == "gfx942" else ""
        name = f"fmha_v3_bwd/bwd_hd{self.hdim_q}_dq_convert_{self.dtype}{cast}{self._mode}.co"
        return name if self.release.own_dot_do_o_and_convert_dq else None


_TOP_LEFT: tuple[MaskKind, ...] = ("none", "top_left")
_CAUSAL: tuple[MaskKind, ...] = (*_TOP_LEFT, "bottom_right")
_BATCH, _GROUP, _BOTH = (False,), (True,), (False, True)
_BACKWARDS: tuple[
    tuple[tuple[str, ...], int, int, tuple[int, ...], str, tuple[MaskKind, ...], tuple[bool, ...]], ...
] = (
    # architectures, head dims, atomic bits, padding, masks, modes. The less padding, the sooner it is tried.
    (ARCHS, 64, 64, (16,), "", _TOP_LEFT, _BATCH),
    (ARCHS, 64, 64, (32,), "pssk", _CAUSAL, _BOTH),
    (("gfx942",), 128, 128, (16, 32), "", _TOP_LEFT, _BATCH),
    (("gfx942",), 128, 128, (16,), "pddv", _TOP_LEFT, _BATCH),
    (("gfx942",), 128, 128, (32,), "pssk", _CAUSAL, _GROUP),
    (("gfx942",), 128, 128, (32,), "psskddv", _CAUSAL, _BOTH),
    (("gfx950",), 128, 128, (16, 32), "psskddv", _CAUSAL, _BOTH),
    (ARCHS, 128, 128, (32,), "psskddv", ("window",), _BATCH),
    (("gfx950",), 192, 128, (16, 32), "pssk", _CAUSAL, _BATCH),
    (ARCHS, 192, 192, (32,), "psskddv", _CAUSAL, _BOTH),
)


@cache
def forward_objects(arch: str, release: AiterRelease) -> tuple[ForwardObject, ...]:
    devices = DEVICES if arch == "gfx942" else (None,)
    roundings = tuple(Rounding) if arch == "gfx942" else (None,)
    hdims = (128, 192) if arch in release.hdim192_forward_archs else (128,)
    kinds: list[tuple[str, int, int, str | None, Rounding | None]] = [
        ("bf16", hdim, 128, device, rounding) for hdim, device, rounding in product(hdims, devices, roundings)
    ]
    if release.fp8_forward:
        kinds += [("fp8", 128, 128, device, None) for device in devices]
        kinds += [("fp8", 256, 256, None, None)] * (arch == "gfx950")
    masks: tuple[MaskKind, ...] = ("none", "bottom_right")
    return tuple(
        ForwardObject(
            arch=arch, release=release, dtype=dtype, hdim_q=hdim_q, hdim_v=hdim_v, mask=mask, group=group,
            rounding=rounding, device=device,
        )
        for (dtype, hdim_q, hdim_v, device, rounding), mask, group in product(kinds, masks, _BOTH)
    )  # fmt: skip


@cache
def backward_objects(arch: str, release: AiterRelease) -> tuple[BackwardObject, ...]:
    return tuple(_backward_objects(arch, release))


def _backward_objects(arch: str, release: AiterRelease) -> Iterator[BackwardObject]:
    for archs, hdim_q, hdim_v, widths, padding, masks, modes in _BACKWARDS:
        for bits, mask, group, dtype in product(widths, masks, modes, ("bf16", "fp16")):
            if arch not in archs or (
                hdim_q != hdim_v and mask == "bottom_right" and not release.masked_hdim192_backward
            ):
                continue
            plain = BackwardObject(
                arch=arch, release=release, dtype=dtype, hdim_q=hdim_q, hdim_v=hdim_v, mask=mask, group=group,
                rounding=None, atomic_bits=bits, padding=padding,
            )  # fmt: skip
            by_hand = dtype == "bf16" and not plain.native
            yield from [replace(plain, rounding=rounding) for rounding in Rounding] if by_hand else [plain]
