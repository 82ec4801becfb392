"""One compiled CK kernel: the template arguments that the generator gives it, and the name that they spell."""

from dataclasses import dataclass
from typing import Literal

from fmha_ref.families.ck.releases import CkRelease
from fmha_ref.families.ck.targets import wave_size
from fmha_ref.problem.problem import DType, Problem

BiasKind = Literal["none", "bias", "alibi"]
VLayout = Literal["row", "column"]
Triple = tuple[int, int, int]

ROWS_1D = 64  # query rows in a workgroup of dot_do_o and of convert_dq


def bias_kind(problem: Problem) -> BiasKind:
    return "bias" if problem.bias else "alibi" if problem.alibi else "none"


@dataclass(frozen=True, kw_only=True)
class ForwardInstance:
    release: CkRelease
    table: str
    pipeline: str
    hdim_q: int  # the bucket's; a problem's may be smaller
    hdim_v: int
    bm0: int  # query rows of a workgroup
    bn0: int  # keys of a tile
    bk0: int
    bn1: int
    bk1: int
    bk0max: int  # the length of the QK chain
    warps: int
    warp_qk: Triple  # m, n, k
    warp_pv: Triple
    occupancy: int  # -1 is no hint
    spad: bool
    skpad: bool
    dpad: bool
    dvpad: bool
    v_layout: VLayout
    dtype: DType
    group: bool
    mask: bool
    causal_only: bool  # compiled for a causal mask, not for any window
    bias: BiasKind
    lse: bool
    dropout: bool
    softcap: bool
    skip: bool  # leaves out sequences of at most min_seqlen_q rows
    sink: bool
    splits: int = 0  # if any: a split-KV kernel, which a combine kernel follows
    custom: bool = False  # the spec's tile or pad flags, which the dispatcher would not pick

    @property
    def pad(self) -> str:
        return "".join("ft"[flag] for flag in (self.spad, self.skpad, self.dpad, self.dvpad))

    @property
    def threads(self) -> int:
        return self.warps * wave_size(self.table)

    @property
    def name(self) -> str:
        warps = f"r{self.warps}x1x1"
        words = [
            f"fmha_fwd{'_splitkv' * bool(self.splits)}_d{self.hdim_q}",
            "fp8bf16" if self.dtype == "fp8" else self.dtype,  # bf16 output, the form that AITER builds
            _mode(self.group),
            f"b{_by(self.bm0, self.bn0, self.bk0, self.bn1, self.bk1, self.bk0max)}",
            f"{warps}_{warps}_w{_by(*self.warp_qk)}_w{_by(*self.warp_pv)}{_occupancy(self.occupancy)}",
            f"{self.pipeline}_v{self.v_layout[0]}",
            _pads(s=self.spad, sk=self.skpad, d=self.dpad, dv=self.dvpad),
            _flag("logits", self.softcap),
            _bias(self.bias),
            "mc" if self.causal_only else _flag("mask", self.mask),
        ]
        if self.splits:
            return "_".join([*words, "lse_nsquant_npagedkv"]) + f"_{_flag('sink', self.sink)}" * self.release.has_sinks
        words += [_flag("lse", self.lse), _flag("dropout", self.dropout), _flag("skip", self.skip)]
        trload = _flag("trload", "trload" in self.pipeline)
        if not self.release.reads_descales:
            return "_".join([*words, _flag("squant", self.dtype == "fp8"), trload])
        words += [{"fp8": "pertensor", "mxfp8": "mx", "mxfp4": "mx"}.get(self.dtype, "nqscale"), trload]
        if self.pipeline == "qr_tdm":
            wide = self.dtype != "fp8"
            words += [_flag("kvlp", wide and self.hdim_q < 256), _flag("plk", wide)]
        return "_".join([*words, _flag("sink", self.sink)])

    @property
    def combine_name(self) -> str | None:
        if not self.splits:
            return None
        ending = f"{_pads(s=self.spad, dv=self.dvpad)}_{_flag('lse', self.lse)}_nsquant"
        return f"fmha_fwd_splitkv_combine_d{self.hdim_q}_{self.dtype}_{_mode(self.group)}_b32_unused_{ending}"


@dataclass(frozen=True, kw_only=True)
class BackwardInstance:
    """dq_dk_dv, with the dot_do_o and convert_dq that the dispatcher launches around it."""

    release: CkRelease
    table: str
    pipeline: str
    hdim: int  # the bucket's
    bm0: int  # query rows of a tile
    bn0: int  # keys of a workgroup
    bk4: int
    warps_02: Triple  # GEMM0 is S, 1 is dV, 2 is dP, 3 is dK and 4 is dQ
    warps_13: Triple
    warps_4: Triple
    warp_k_02: int  # a warp tile is 16 x 16 x this
    warp_k_13: int
    kmap_02: str  # the order in which one step feeds the reduction index to the matrix core
    kmap_13: str
    kmap_4: str
    occupancy: int
    tuning: str  # the end of the tile's name
    dpad: int  # 0: the head dim is the tile's; 8: it is a multiple of 8; 1: it is anything
    dvpad: int
    spad: bool  # of dot_do_o and convert_dq; dq_dk_dv never tests a row
    dtype: DType
    group: bool
    mask: bool
    bias: BiasKind
    dbias: bool
    dropout: bool
    deterministic: bool
    custom: bool = False

    @property
    def threads(self) -> int:
        return self.warps_02[0] * self.warps_02[1] * wave_size(self.table)

    @property
    def short_q(self) -> bool:
        """One workgroup holds all query rows and walks the keys: no dq_acc, no convert_dq."""
        return "qr_qtr_dor" in self.pipeline

    @property
    def dot_do_o_dvpad(self) -> bool:
        return self.dvpad > 0

    @property
    def convert_dq_dpad(self) -> bool:
        return self.dpad > 0

    @property
    def pads_dq_acc_rows(self) -> bool:
        """dq_acc has rows of the tile's head dim, not the problem's."""
        return self.pipeline == "tdm_kr_ktr" and self.dpad > 0

    @property
    def name(self) -> str:
        old, d, m = not self.release.short_backward_names, self.hdim, self.bm0
        pads = "".join(f"{name}{pad}" for name, pad in (("d", self.dpad), ("dv", self.dvpad)) if pad)
        words = [
            f"fmha_bwd_d{d}_{self.dtype}_{_mode(self.group)}_b{_by(m, self.bn0, d, m, d, m, self.bk4, d, d)}",
            *(f"r{_by(*warps)}" for warps in (self.warps_02, self.warps_13, self.warps_4)),
            f"w16x16x{self.warp_k_02}",
            f"w16x16x{self.warp_k_13}" + (f"_o{self.occupancy}" if old else _occupancy(self.occupancy)),
            self.tuning,
            f"p{pads}" if pads else "npad",
            _bias(self.bias),
            _flag("dbias", self.dbias),
            _flag("mask", self.mask),
            ("dropout_wg16" if old else "dropout_w16") if self.dropout else "ndropout",
            _flag("deterministic", self.deterministic),
            _flag("trload" if old else "tl", "trload" in self.pipeline),
        ]
        return "_".join(words)

    @property
    def dot_do_o_name(self) -> str:
        pads = _pads(s=self.spad, dv=self.dot_do_o_dvpad)
        return f"fmha_bwd_dot_do_o_d{self.hdim}_{self.dtype}_b{ROWS_1D}_{_mode(self.group)}_o2_{pads}"

    @property
    def convert_dq_name(self) -> str | None:
        if self.short_q:
            return None
        tile = ROWS_1D if self.release.short_backward_names else _by(ROWS_1D, self.bn0 * self.deterministic)
        pads = _pads(s=self.spad, d=self.convert_dq_dpad) + "_dqaccrow" * self.pads_dq_acc_rows
        ending = f"{_mode(self.group)}_o2_{pads}_{_flag('deterministic', self.deterministic)}"
        return f"fmha_bwd_convert_dq_d{self.hdim}_{self.dtype}_b{tile}_{ending}"


def _by(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def _flag(word: str, on: bool) -> str:
    return word if on else f"n{word}"


def _mode(group: bool) -> str:
    return "group" if group else "batch"


def _bias(kind: BiasKind) -> str:
    return "nbias" if kind == "none" else kind


def _occupancy(hint: int) -> str:
    return "" if hint == -1 else f"_o{hint}"


def _pads(**flags: bool) -> str:
    padded = "".join(name for name, on in flags.items() if on)
    return f"p{padded}" if padded else "npad"
