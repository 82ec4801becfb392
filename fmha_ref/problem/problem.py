"""An attention problem without its values: enough to dispatch a kernel and to walk its addresses."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from fmha_ref.problem.errors import BadInput, NotModelled

Pass = Literal["forward", "backward", "both"]
Mask = Literal["none", "top_left", "bottom_right"]
DType = Literal["bf16", "fp16", "fp8", "mxfp8", "mxfp4"]

MAX_HDIM = 512
MAX_SEQLEN = 2**31 - 1  # kernels hold lengths and starts in int32
MAX_SLICES = 2**22  # batch x heads


class Sequence(NamedTuple):
    """One batch entry. In group mode its rows start at `start_q` and `start_k` of the packed tensors."""

    batch: int
    seqlen_q: int
    seqlen_k: int
    start_q: int
    start_k: int


@dataclass(frozen=True, kw_only=True)
class Problem:
    dtype: DType
    heads: int
    kv_heads: int
    hdim_q: int
    hdim_v: int
    seqlens_q: tuple[int, ...]  # one for each batch entry; all equal in batch mode
    seqlens_k: tuple[int, ...]
    starts_q: tuple[int, ...] | None = None  # group mode: batch + 1 physical starts, which may leave gaps
    starts_k: tuple[int, ...] | None = None
    softmax_scale: float  # held as a float32
    mask: Mask = "none"  # the window's alignment
    window: tuple[int, int] = (-1, -1)  # left, right; -1 is unbounded. A mask without a window is (-1, 0)
    deterministic: bool = False
    softcap: float = 0.0
    dropout_p: float = 0.0
    dropout_seed: int = 0
    dropout_offset: int = 0
    bias: tuple[int, int] | None = None  # the bias tensor's batch and head extents; 1 broadcasts
    alibi: tuple[int] | None = None  # the slopes' batch extent
    sink_tokens: int = 0  # leading keys that a window does not hide
    sink_logits: bool = False  # one extra logit for each head
    min_seqlen_q: int = 0  # group mode: sequences of at most this length are skipped
    # Group mode: the max_seqlen_q and max_seqlen_k that the caller passed. 0 stands for the longest sequence.
    launch_seqlen_q: int = 0
    launch_seqlen_k: int = 0

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            for name in ("softmax_scale", "softcap", "dropout_p"):
                object.__setattr__(self, name, float(np.float32(getattr(self, name))))
        object.__setattr__(self, "window", tuple(max(int(side), -1) for side in self.window))
        self._check_shape()
        self._check_sequences()
        self._check_options()
        self._normalise_launch_seqlens()

    @property
    def batch(self) -> int:
        return len(self.seqlens_q)

    @property
    def varlen(self) -> bool:
        return self.starts_q is not None

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def max_seqlen_q(self) -> int:
        return max(self.seqlens_q)

    @property
    def max_seqlen_k(self) -> int:
        return max(self.seqlens_k)

    @property
    def host_seqlen_q(self) -> int:
        """The `max_seqlen_q` that host code sees. It sizes grids and workspaces, and dispatchers test it."""
        return self.launch_seqlen_q or self.max_seqlen_q

    @property
    def host_seqlen_k(self) -> int:
        return self.launch_seqlen_k or self.max_seqlen_k

    @property
    def causal(self) -> bool:
        """A mask that hides the future and nothing else."""
        return self.window == (-1, 0)

    @property
    def windowed(self) -> bool:
        return self.mask != "none" and not self.causal

    @property
    def sequences(self) -> list[Sequence]:
        zeros = (0,) * self.batch
        columns = (range(self.batch), self.seqlens_q, self.seqlens_k, self.starts_q or zeros, self.starts_k or zeros)
        return [Sequence(*row) for row in zip(*columns, strict=False)]

    @property
    def features(self) -> frozenset[str]:
        """The optional features in use, by the names under which a kernel accepts or refuses them."""
        gaps = any(
            starts and (starts[0] > 0 or tuple(np.diff(starts)) != lengths)
            for starts, lengths in ((self.starts_q, self.seqlens_q), (self.starts_k, self.seqlens_k))
        )
        used = {
            "varlen": self.varlen,
            "padded_varlen": gaps,
            "window": self.windowed,
            "softcap": self.softcap,
            "dropout": self.dropout_p,
            "bias": self.bias,
            "alibi": self.alibi,
            "sink_tokens": self.sink_tokens,
            "sink_logits": self.sink_logits,
            "min_seqlen_q": self.min_seqlen_q,
            "unequal_hdims": self.hdim_q != self.hdim_v,
        }
        return frozenset(name for name, value in used.items() if value)

    def _check_shape(self) -> None:
        if self.dtype not in get_args(DType):
            raise NotModelled(f"dtype {self.dtype} is not modelled; use one of {', '.join(get_args(DType))}")
        for name in ("heads", "kv_heads", "hdim_q", "hdim_v", "batch"):
            if getattr(self, name) < 1:
                raise BadInput(f"{name} is {getattr(self, name)}; it must be at least 1")
        if self.heads % self.kv_heads:
            raise BadInput(f"{self.heads} query heads are not a multiple of {self.kv_heads} KV heads")
        if max(self.hdim_q, self.hdim_v) > MAX_HDIM:
            raise NotModelled(f"head dim {max(self.hdim_q, self.hdim_v)} is above {MAX_HDIM}; MLA is not modelled")
        if self.batch * self.heads > MAX_SLICES:
            raise BadInput(f"batch x heads is {self.batch * self.heads}; the limit is {MAX_SLICES}")

    def _check_sequences(self) -> None:
        if len(self.seqlens_k) != self.batch or (self.starts_k is None) != (self.starts_q is None):
            raise BadInput(f"there are {self.batch} query sequences but {len(self.seqlens_k)} key sequences")
        for side, lengths, starts in (("q", self.seqlens_q, self.starts_q), ("k", self.seqlens_k, self.starts_k)):
            if not 0 <= min(lengths) <= max(*lengths, *(starts or (0,))) <= MAX_SEQLEN:
                raise BadInput(f"seqlen_{side} must lie between 0 and {MAX_SEQLEN}")
            if starts is None and len(set(lengths)) > 1:
                raise BadInput(f"sequences of different lengths need cu_seqlens_{side}")
            if starts and starts[0] < 0:
                raise BadInput(f"cu_seqlens_{side} begins at {starts[0]}; it must not be negative")
            if starts is not None and (len(starts) != self.batch + 1 or (np.diff(starts) < lengths).any()):
                raise BadInput(f"seqlens_{side} {list(lengths)} do not fit between cu_seqlens_{side} {list(starts)}")

    def _check_options(self) -> None:
        if self.mask not in get_args(Mask):
            raise BadInput(f"mask is {self.mask!r}; use one of {', '.join(get_args(Mask))}")
        if len(self.window) != 2:
            raise BadInput(f"window is {self.window}; give (left, right)")
        if self.mask == "none" and self.window != (-1, -1):
            raise BadInput(f"window {self.window} needs a mask, top_left or bottom_right, to give its alignment")
        if not math.isfinite(self.softmax_scale):
            raise BadInput(f"softmax_scale is {self.softmax_scale}; it must be a finite float32")
        if not 0 <= self.softcap < math.inf:
            raise BadInput(f"softcap is {self.softcap}; give a positive number, or 0 for none")
        if not 0 <= self.dropout_p < 1:
            raise BadInput(f"dropout_p is {self.dropout_p}; it must be at least 0 and below 1")
        for name in ("dropout_seed", "dropout_offset", "sink_tokens", "min_seqlen_q"):
            if not 0 <= getattr(self, name) < 2**64:
                raise BadInput(f"{name} is {getattr(self, name)}; it must be an unsigned 64-bit number")
        if len(transforms := sorted(self.features & {"bias", "alibi", "softcap"})) > 1:
            raise BadInput(f"{' and '.join(transforms)} exclude each other: a kernel has at most one")
        if self.min_seqlen_q and not self.varlen:
            raise BadInput("min_seqlen_q needs cu_seqlens_q: only group mode skips sequences")

    def _normalise_launch_seqlens(self) -> None:
        for side, longest in (("q", self.max_seqlen_q), ("k", self.max_seqlen_k)):
            given = getattr(self, f"launch_seqlen_{side}")
            if given in (0, longest):
                object.__setattr__(self, f"launch_seqlen_{side}", 0)
            elif not self.varlen:
                raise BadInput(
                    f"max_seqlen_{side} is {given}, but seqlen_{side} is {longest}. "
                    f"They can differ only in group mode, with cu_seqlens_{side}"
                )
            elif given < longest:
                raise BadInput(
                    f"max_seqlen_{side} is {given}, but the longest sequence has {longest} rows: "
                    "a kernel launched like that leaves the rest of it out"
                )
            elif given > MAX_SEQLEN:
                raise BadInput(f"max_seqlen_{side} is {given}; the limit is {MAX_SEQLEN}")


def default_window(mask: str, window: tuple[int, int] | None) -> tuple[int, int]:
    """A mask without a window is causal."""
    return window if window is not None else (-1, -1) if mask == "none" else (-1, 0)
