"""One compiled CK kernel: the template arguments that the generator gives it, and the name that they spell.

A *tile* record holds what a row of the tile tables says. An *instance* adds the pad flags and the features.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fmha_ref.families.ck.releases import CkRelease
from fmha_ref.families.ck.table_changes import TableChange
from fmha_ref.problem.problem import DType, Problem

BiasKind = Literal["none", "bias", "alibi"]
VLayout = Literal["row", "column"]
Triple = tuple[int, int, int]

# The kernels for paged KV: each value of the option `paged`, and the function that launches that kernel.
PAGED_FUNCTIONS = {"splitkv": "fmha_fwd_splitkv", "pagedkv": "fmha_fwd_pagedkv", "batch_prefill": "fmha_batch_prefill"}
ROWS_1D = 64  # query rows in a workgroup of dot_do_o and of convert_dq


def bias_kind(problem: Problem) -> BiasKind:
    """What is added to the scores. CK has one template argument for the three cases."""
    if problem.bias:
        return "bias"
    return "alibi" if problem.alibi else "none"


class GeneratedKernel(NamedTuple):
    """One source file that a checkout's generator writes."""

    name: str
    digest: str  # of its code
    uses: str  # its #include lines, and every name in it


class Launched(NamedTuple):
    """What a checkout's own dispatcher launches."""

    kernels: Mapping[str, GeneratedKernel]  # by stage
    is_usual: bool  # whether the release's dispatcher launches the same. If not, there is no model


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """What the instances of both passes have."""

    custom: bool = False  # It has the spec's tile or pad flags, which the dispatcher would not pick.
    launched: Launched | None = field(default=None, compare=False, repr=False)

    @property
    def stage_names(self) -> dict[str, str]:
        """The generator's name for the kernel of each stage, in the order of the launches."""
        if self.launched and not self.launched.is_usual:
            return {stage: kernel.name for stage, kernel in self.launched.kernels.items()}
        return {stage: name for stage, name in self._usual_names().items() if name}

    @property
    def name(self) -> str:
        """That of the main kernel."""
        names = self.stage_names
        return names.get("forward") or names["dq_dk_dv"]

    def _usual_names(self) -> dict[str, str | None]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class ForwardTile:
    """A forward tile in one pipeline. The sizes have CK's names: GEMM0 is Q K^T, and GEMM1 is P V."""

    release: CkRelease
    table: str  # the branch of the dispatcher
    pipeline: str
    dtype: DType
    hdim_q: int  # The largest that it takes. A problem's may be smaller.
    hdim_v: int
    bm0: int  # query rows of a workgroup
    bn0: int  # keys of a tile
    bk0: int  # columns of Q and K in one step of GEMM0
    bn1: int  # columns of V
    bk1: int  # keys in one step of GEMM1
    bk0max: int  # columns of Q and K that GEMM0 sums over, padding included
    warps: int
    warp_qk: Triple  # a warp's tile: m, n, k
    warp_pv: Triple
    occupancy: int  # -1 is no hint
    v_layout: VLayout
    splits: int = 0  # if not 0, a split-KV kernel, which a combine kernel follows
    paged: str = ""  # with paged KV, a key of PAGED_FUNCTIONS

    @property
    def function(self) -> str:
        """The function of CK that launches it."""
        return PAGED_FUNCTIONS.get(self.paged, "fmha_fwd_splitkv" if self.splits else "fmha_fwd")


class PrefillCache(NamedTuple):
    """The KV cache that an instance of batch prefill is compiled for."""

    page_size: int
    layout: str  # linear or vectorized
    table: str  # sglang or vllm
    global_loads: bool  # It loads through 64-bit addresses, and not through a buffer.


@dataclass(frozen=True, kw_only=True)
class ForwardInstance(ForwardTile, Compiled):
    """A forward kernel."""

    spad: bool  # Whether accesses test the query row. The next three test the key, and the columns of Q and of V.
    skpad: bool
    dpad: bool
    dvpad: bool
    group: bool  # group mode, which is CK's name for sequences of different lengths
    mask: bool
    causal_only: bool  # compiled for a causal mask, not for any window
    bias: BiasKind
    lse: bool
    dropout: bool
    softcap: bool
    skip: bool  # leaves out sequences of at most min_seqlen_q rows
    sink: bool
    cache: PrefillCache | None = None

    @property
    def pad(self) -> str:
        """The four pad flags as letters, as in `tftt`."""
        return "".join("t" if flag else "f" for flag in (self.spad, self.skpad, self.dpad, self.dvpad))

    @property
    def transform(self) -> str | None:
        """What changes the scores before the softmax: softcap, bias, alibi or nothing. Each also scales them."""
        if self.softcap:
            return "softcap"
        return None if self.bias == "none" else self.bias

    def _usual_names(self) -> dict[str, str | None]:
        return {"forward": self._main_name, "combine": self.combine_name}

    @property
    def _main_name(self) -> str:
        warps = f"r{self.warps}x1x1"
        words = [
            self.function,
            f"d{self.hdim_q}",
            "fp8bf16" if self.dtype == "fp8" else self.dtype,  # bf16 output, the form that AITER builds
            _mode(self.group),
            *self._page_words,
            f"b{_by(self.bm0, self.bn0, self.bk0, self.bn1, self.bk1, self.bk0max)}",
            f"{warps}_{warps}_w{_by(*self.warp_qk)}_w{_by(*self.warp_pv)}{_occupancy(self.occupancy)}",
            f"{self.pipeline}_v{self.v_layout[0]}",
            _pads(s=self.spad, sk=self.skpad, d=self.dpad, dv=self.dvpad),
            _flag("logits", self.softcap),
            _bias(self.bias),
            "mc" if self.causal_only else _flag("mask", self.mask),
        ]
        if self.paged == "batch_prefill":
            return "_".join((*words, *self._prefill_words))
        if self.splits:
            words.append(f"lse_nsquant_{_flag('pagedkv', bool(self.paged))}")
        elif self.paged:
            words.append("nlse_nskip_nsquant_pagedkv")
        else:
            words += [_flag("lse", self.lse), _flag("dropout", self.dropout), _flag("skip", self.skip)]
            words.append(self._scaling_word)
            if not self.release.early_names:
                words.append(_flag("trload", "trload" in self.pipeline))
        if self.pipeline == "qr_tdm":
            wide = self.dtype != "fp8"
            words += [_flag("kvlp", wide and self.hdim_q < 256), _flag("plk", wide)]
        if self.release.has_sinks:
            words.append(_flag("sink", self.sink))
        return "_".join(words)

    @property
    def _page_words(self) -> list[str]:
        if not (self.cache and self.release.prefill_names_its_cache):
            return []
        loads = ["gload" if self.cache.global_loads else "bload"] if self.release.page_offsets == "int64" else []
        return [f"ps{self.cache.page_size}", *loads]

    @property
    def _prefill_words(self) -> list[str]:
        words = [_flag("lse", self.lse), _flag("dropout", self.dropout), self._scaling_word]
        if TableChange.PREFILL_SINKS in self.release.table_changes:
            words.append(_flag("sink", self.sink))
        if self.cache and self.release.prefill_names_its_cache:
            words += [self.cache.layout, self.cache.table]
        return words

    @property
    def combine_name(self) -> str | None:
        """The name of the kernel that combines the splits, if there are any."""
        if not self.splits:
            return None
        ending = f"{_pads(s=self.spad, dv=self.dvpad)}_{_flag('lse', self.lse)}_nsquant"
        return f"fmha_fwd_splitkv_combine_d{self.hdim_q}_{self.dtype}_{_mode(self.group)}_b32_unused_{ending}"

    @property
    def _scaling_word(self) -> str:
        if not self.release.reads_descales:
            return _flag("squant", self.dtype == "fp8")
        return {"fp8": "pertensor", "mxfp8": "mx", "mxfp4": "mx"}.get(self.dtype, "nqscale")


@dataclass(frozen=True, kw_only=True)
class BackwardTile:
    """A tile of dq_dk_dv. CK numbers its products: GEMM0 gives S, 1 gives dV, 2 dP, 3 dK and 4 dQ."""

    release: CkRelease
    table: str  # the branch of the dispatcher
    pipeline: str
    hdim: int  # The largest that it takes. A problem's may be smaller.
    bm0: int  # query rows of a tile
    bn0: int  # keys of a workgroup
    bk4: int  # keys in one step of GEMM4
    warps_02: Triple  # how the warps are arranged in GEMM0 and GEMM2
    warps_13: Triple
    warps_4: Triple
    warp_k_02: int  # A warp's tile is 16 x 16 x this.
    warp_k_13: int
    kmap_02: str  # the order in which one step feeds the reduction index to the matrix core; a key of K_ORDERS
    kmap_13: str
    kmap_4: str
    occupancy: int  # -1 is no hint
    tuning: str  # the end of the tile's name

    @property
    def hdim_q(self) -> int:
        """The same as `hdim`, under the name that a forward tile has."""
        return self.hdim

    @property
    def short_q(self) -> bool:
        """Whether one workgroup holds all query rows and walks the keys. Then there is no dq_acc or convert_dq."""
        return "qr_qtr_dor" in self.pipeline


@dataclass(frozen=True, kw_only=True)
class BackwardInstance(BackwardTile, Compiled):
    """A dq_dk_dv kernel, with the dot_do_o and the convert_dq that the dispatcher launches before and after it."""

    dpad: int  # 0: the head dim is the tile's; 8: it is a multiple of 8; 1: it is anything
    dvpad: int
    spad: bool  # Whether dot_do_o and convert_dq test the row.
    main_spad: bool = False  # Whether dq_dk_dv does. Only a release with `backward_pads_lengths` has this and the next.
    main_skpad: bool = False  # Whether dq_dk_dv tests the key.
    dtype: DType
    group: bool
    mask: bool
    bias: BiasKind
    dbias: bool
    dropout: bool
    deterministic: bool

    @property
    def walks_without_keys(self) -> bool:
        """Whether it does one tile of keys where there are none. A short-Q loop tests for its end only after a tile."""
        return self.pipeline == "trload_qr_qtr_dor"

    @property
    def walks_without_queries(self) -> bool:
        """Whether it does one tile of rows where there are none."""
        tests_late = self.pipeline in ("kr_ktr_vr_iglp", "trload_kr_ktr_vr")
        return self.walks_without_keys or (tests_late and self.release.enters_empty_walk and not self.mask)

    @property
    def persistent(self) -> bool:
        """Whether a fixed number of workers share the key tiles; see persistent.py."""
        in_this_mode = self.release.persistent_in_group_mode or not self.group
        return self.deterministic and self.release.persistent_deterministic and in_this_mode and not self.short_q

    @property
    def pads_dq_acc_rows(self) -> bool:
        """Whether the rows of dq_acc have the tile's head dim, and not the problem's."""
        return self.pipeline == "tdm_kr_ktr" and self.dpad > 0

    def _usual_names(self) -> dict[str, str | None]:
        return {"dot_do_o": self.dot_do_o_name, "dq_dk_dv": self._main_name, "convert_dq": self.convert_dq_name}

    @property
    def _main_name(self) -> str:
        short = self.release.short_backward_names
        sizes = _by(self.bm0, self.bn0, self.hdim, self.bm0, self.hdim, self.bm0, self.bk4, self.hdim, self.hdim)
        early = self.release.early_names
        dropout = "dropout_w16" if short else "dropout_wg16"
        words = [
            f"fmha_bwd_d{self.hdim}_{self.dtype}_{_mode(self.group)}_b{sizes}",
            *(f"r{_by(*warps)}" for warps in (self.warps_02, self.warps_13, self.warps_4)),
            f"w16x16x{self.warp_k_02}",
            f"w16x16x{self.warp_k_13}" + (_occupancy(self.occupancy) if short else f"_o{self.occupancy}"),
            self.pipeline if early else self.tuning,
            self._pad_word,
            _bias(self.bias),
            _flag("dbias", self.dbias),
            _flag("mask", self.mask),
            dropout if self.dropout else "ndropout",
            _flag("deterministic", self.deterministic),
        ]
        if not early:
            words.append(_flag("tl" if short else "trload", "trload" in self.pipeline))
        return "_".join(words)

    @property
    def _pad_word(self) -> str:
        if self.release.backward_pads_lengths:
            return _pads(s=self.main_spad, sk=self.main_skpad, d=self.dpad > 0, dv=self.dvpad > 0)
        pads = "".join(f"{name}{pad}" for name, pad in (("d", self.dpad), ("dv", self.dvpad)) if pad)
        return f"p{pads}" if pads else "npad"

    @property
    def dot_do_o_name(self) -> str:
        """The name of the kernel that computes D."""
        pads = _pads(s=self.spad, dv=self.dvpad > 0)
        tile = "" if self.release.early_names else f"_b{ROWS_1D}"
        return f"fmha_bwd_dot_do_o_d{self.hdim}_{self.dtype}{tile}_{_mode(self.group)}_o2_{pads}"

    @property
    def convert_dq_name(self) -> str | None:
        """The name of the kernel that casts dq_acc to dQ, if there is one."""
        if self.short_q:
            return None
        tile = str(ROWS_1D)
        if not self.release.short_backward_names:
            tile = _by(ROWS_1D, self.bn0 if self.deterministic or self.release.early_names else 0)
        pads = _pads(s=self.spad, d=self.dpad > 0) + ("_dqaccrow" if self.pads_dq_acc_rows else "")
        ending = f"{_mode(self.group)}_o2_{pads}_{_flag('deterministic', self.deterministic)}"
        return f"fmha_bwd_convert_dq_d{self.hdim}_{self.dtype}_b{tile}_{ending}"


CkInstance = ForwardInstance | BackwardInstance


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
