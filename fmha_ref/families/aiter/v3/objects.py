"""AITER's attention code objects: what each is called, and how it is built. tables/ lists those that exist.

An *unpadded* backward has no bounds on its rows. It needs batch mode and equal lengths that are whole tiles. A
*native* backward was written for gfx950. That GPU's other backwards are gfx942's programs, assembled again.

Sources: the codegen.py files under hsa/ in the wheel, and the .csv tables beside the objects in a checkout.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from fmha_ref.arith.casts import Rounding
from fmha_ref.families.aiter.host_tables import MaskKind, Row
from fmha_ref.families.aiter.releases import AiterRelease, Widening
from fmha_ref.families.tables import read_table, record_from

ARCHS = ("gfx942", "gfx950")  # gfx1250 has objects of another design
DEVICES = ("mi300", "mi308")  # gfx942 has a set of forwards for each

_MASK_NAMES = {"none": "", "top_left": "_causal", "bottom_right": "_causal_br", "window": "_swa"}
_CAST_NAMES = {None: "", Rounding.NEAREST_EVEN: "_rtne", Rounding.NEAREST_AWAY: "_rtna", Rounding.TRUNCATE: "_rtz"}


@dataclass(frozen=True, kw_only=True)
class Listed:
    """An object that may have been found in the tables of a checkout, which then say what is launched."""

    listed: Mapping[str, Row] = field(default_factory=dict, compare=False, repr=False)  # by stage

    def file_of(self, stage: str, usual: str) -> str:
        """The path under hsa/ARCH of a stage's object."""
        return self.listed[stage].file if stage in self.listed else usual

    @property
    def tiles(self) -> dict[str, int]:
        """By stage, the tile of the releases' objects: query rows, or keys for dq_dk_dv."""
        raise NotImplementedError

    def tile_of(self, stage: str) -> int:
        """The tile by which the host counts a stage's workgroups."""
        row = self.listed.get(stage)
        return row.tile if row and row.tile else self.tiles[stage]


@dataclass(frozen=True, kw_only=True)
class CdnaObject(Listed):
    """What the objects for gfx942 and gfx950 are told apart by."""

    arch: str
    release: AiterRelease
    dtype: str
    hdim_q: int  # of the tile
    hdim_v: int
    mask: MaskKind
    group: bool  # group mode
    rounding: Rounding | None = None  # of its casts to bf16; None if it converts with the hardware's instruction

    @property
    def hdims(self) -> tuple[int, int]:
        """Both head dims of the tile."""
        return self.hdim_q, self.hdim_v

    @property
    def paired(self) -> bool:
        """Whether workgroup x does tile x and then the x-th from the end, which evens out the work under a mask."""
        return self.mask in ("top_left", "bottom_right")

    @property
    def _mode(self) -> str:
        return "_group" if self.group else ""


@dataclass(frozen=True, kw_only=True)
class ForwardObject(CdnaObject):
    """A forward for gfx942 or gfx950."""

    device: str  # one of DEVICES on gfx942, and otherwise empty

    @property
    def name(self) -> str:
        """The path under hsa/ARCH."""
        folder = f"{self.device.upper()}/" if self.device else ""
        hdims = f"hd{self.hdim_q}"
        if self.hdim_v != self.hdim_q:
            hdims += f"x{self.hdim_v}" if self.device else f"_hd{self.hdim_v}"
        causal = "" if self.mask == "none" else "_causal"
        kind = f"{self.dtype}{causal}{_CAST_NAMES[self.rounding]}{self._mode}"
        return self.file_of("forward", f"fmha_v3_fwd/{folder}fwd_{hdims}_{kind}.co")

    @property
    def rounds_in_software(self) -> bool:
        """Whether its casts to bf16 are integer code, so that there is an object for each rounding."""
        return self.arch == "gfx942" and self.dtype == "bf16"

    @property
    def rows(self) -> int:
        """The query rows of a workgroup's tile."""
        return 128 if self.hdim_q == 192 else 256

    @property
    def paired(self) -> bool:
        """As in the others, but gfx942's objects for 192/128 do one tile each. So did gfx950's for fp8 at first."""
        if self.native_fp8 and not self.release.gfx950_fp8_pairs_tiles:
            return False
        return super().paired and (self.arch, self.hdim_q) != ("gfx942", 192)

    @property
    def native_fp8(self) -> bool:
        """Whether it is one of gfx950's objects for fp8, which have a design of their own."""
        return (self.arch, self.dtype) == ("gfx950", "fp8")

    @property
    def stores_lse(self) -> bool:
        """Whether it has a store for LSE at all."""
        return not self.native_fp8 or self.release.gfx950_fp8_stores_lse

    @property
    def files(self) -> dict[str, str]:
        """By stage, the path of each of AITER's own objects in this pass."""
        return {"forward": self.name}

    @property
    def tiles(self) -> dict[str, int]:
        """As in `Listed`."""
        return {"forward": self.rows}


@dataclass(frozen=True, kw_only=True)
class BackwardObject(CdnaObject):
    """The main kernel of a backward for gfx942 or gfx950, dq_dk_dv."""

    atomic_bits: int
    padding: str  # pssk takes any lengths, pddv any head dim up to the tile's, and psskddv both

    @property
    def name(self) -> str:
        """The path under hsa/ARCH."""
        hdims = f"hd{self.hdim_q}"
        if self.hdim_v != self.hdim_q:
            hdims += f"_{self.release.hdim_v_prefix}{self.hdim_v}"
        kind = f"{self.dtype}{_MASK_NAMES[self.mask]}_a{self.atomic_bits}{_CAST_NAMES[self.rounding]}"
        padding = f"_{self.padding}" if self.padding else ""
        return self.file_of("dq_dk_dv", f"fmha_v3_bwd/bwd_{hdims}_{kind}{padding}{self._mode}.co")

    @property
    def pads_lengths(self) -> bool:
        """Whether it takes any seqlen_q and seqlen_k. If not, it is unpadded."""
        return self.padding.startswith("pssk")

    @property
    def pads_hdim(self) -> bool:
        """Whether it takes a head dim below its tile's."""
        return self.padding.endswith("ddv")

    @property
    def native(self) -> bool:
        """Whether it was written for gfx950."""
        return self.arch == "gfx950" and self.hdim_v == 128 and self.mask != "window"

    @property
    def lacks_a_row(self) -> bool:
        """Whether the release ships it, but has no row for it. Then only a harness of one's own launches it."""
        return not self.listed and self.release.dispatches_by_table and (self.arch, self.mask) == ("gfx950", "window")

    @property
    def rounds_in_software(self) -> bool:
        """As in `ForwardObject`."""
        return self.dtype == "bf16" and not self.native

    @property
    def keys(self) -> int:
        """The keys of a workgroup's tile."""
        if self.hdim_v == 192:
            return 64
        return 256 if self.native and self.hdim_q == 128 else 192

    @property
    def returns_without_queries(self) -> bool:
        """Whether a workgroup whose sequence has no query row returns at once, and stores no dK or dV."""
        ported = self.arch == "gfx950" and not self.native
        came_later = ported and self.mask != "bottom_right"
        return self.group and (not came_later or self.release.ported_backward_returns_early)

    @property
    def overruns_keys(self) -> bool:
        """Whether it has the defect key-overrun."""
        has_defect = self.release.overruns_keys_in_groups if self.group else self.release.overruns_keys
        return has_defect and (self.keys, self.mask, self.atomic_bits) == (256, "bottom_right", 32)

    @property
    def has_workspace(self) -> bool:
        """Whether its atomics go to dq_acc. Otherwise they go straight into dq, and there is no third stage."""
        return self.atomic_bits == 32 or self.native

    @property
    def dot_do_o(self) -> str | None:
        """The object of the first stage, if that is AITER's own and not CK's."""
        if not self._has_own_stages:
            return None
        return f"fmha_v3_bwd/bwd_hd{self.hdim_v}_odo_{self.dtype}{self._mode}.co"

    @property
    def convert_dq(self) -> str | None:
        """The object of the third stage, if there is one and it is AITER's own."""
        if self.atomic_bits == 16:
            return f"fmha_v3_bwd/bwd_hd{self.hdim_q}_dq_shuffle{self._mode}.co" if self.native else None
        if not self._has_own_stages:
            return None
        cast = _CAST_NAMES[self.rounding] if self.arch == "gfx942" else ""
        return f"fmha_v3_bwd/bwd_hd{self.hdim_q}_dq_convert_{self.dtype}{cast}{self._mode}.co"

    @property
    def files(self) -> dict[str, str]:
        """As in `ForwardObject`."""
        stages = {"dot_do_o": self.dot_do_o, "dq_dk_dv": self.name, "convert_dq": self.convert_dq}
        return {stage: self.file_of(stage, file) for stage, file in stages.items() if file}

    @property
    def tiles(self) -> dict[str, int]:
        """As in `Listed`."""
        return {"dot_do_o": 128, "dq_dk_dv": self.keys, "convert_dq": 64}

    def is_widened(self, stage: str) -> bool:
        """Whether this stage's object has had its turn in the widening of offsets. Some offsets were missed in it."""
        if (self.arch, self.hdim_q) == ("gfx942", 128):
            turn = Widening.PR2151
        elif self.native or stage != "dq_dk_dv":
            turn = Widening.PR2189
        elif self.arch == "gfx950":
            turn = Widening.PR3124
        else:
            turn = Widening.PR2189 if self.pads_lengths and self.mask == "none" else Widening.PR2937
        return self.release.wide_offsets >= turn

    @property
    def _has_own_stages(self) -> bool:
        return self.release.own_stages == "all" or (self.release.own_stages == "native" and self.native)


@dataclass(frozen=True)
class Gfx1250Object(Listed):
    """A forward, or the main kernel of the backward, for gfx1250."""

    name: str  # the path under hsa/gfx1250
    release: AiterRelease
    shipped: bool  # with the defects of the binaries
    rounding = None  # Every conversion is v_cvt_pk_bf16_f32.
    arch = "gfx1250"

    @property
    def files(self) -> dict[str, str]:
        """As in `ForwardObject`."""
        if not self.name.startswith("fmha_v3_bwd/"):
            return {"forward": self.name}
        return {
            "dot_do_o": self.file_of("dot_do_o", "fmha_v3_bwd/bwd_hd128_odo_bf16.co"),
            "dq_dk_dv": self.name,
            "convert_dq": self.file_of("convert_dq", "fmha_v3_bwd/bwd_hd128_dq_convert_bf16.co"),
        }

    @property
    def tiles(self) -> dict[str, int]:
        """As in `Listed`."""
        rows = 256 if self.name.startswith("fmha_fwd_mxfp8/") else 128
        return {"forward": rows, "dot_do_o": 128, "dq_dk_dv": 128, "convert_dq": 64}


V3Object = ForwardObject | BackwardObject | Gfx1250Object
ObjectT = TypeVar("ObjectT", ForwardObject, BackwardObject)


@cache
def objects_of(kind: type[ObjectT], arch: str, release: AiterRelease) -> tuple[ObjectT, ...]:
    """Every forward, or every main backward, that a release has for gfx942 or gfx950, in the dispatcher's order."""
    table = "forward.txt" if kind is ForwardObject else "backward.txt"
    objects: list[ObjectT] = []
    for line in read_table(Path(__file__).parent / "tables" / table):
        if line["arch"] == arch and (not line["needs"] or getattr(release, line["needs"])):
            plain = record_from(kind, line, release=release)
            objects += [replace(plain, rounding=each) for each in Rounding] if plain.rounds_in_software else [plain]
    return tuple(objects)
