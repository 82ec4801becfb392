"""An attention problem without its values: enough to dispatch a kernel and to walk its addresses."""

import itertools
from dataclasses import MISSING, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from fmha_ref.problem import options
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.masks import CAUSAL, UNBOUNDED, Mask, Masking, checked_window
from fmha_ref.problem.options import FINITE, LENGTH, NON_NEGATIVE, PROBABILITY, SWITCH, UINT64, scalar_option

if TYPE_CHECKING:  # It imports numpy, which `--help` does without.
    from fmha_ref.problem.paging import Paging, UsedSlots

Pass = Literal["forward", "backward", "both"]
DType = Literal["bf16", "fp16", "fp8", "mxfp8", "mxfp4"]

MAX_HDIM = 576  # that of MLA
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
    """The shapes and options of one attention call.

    In batch mode every sequence has the same length. In group mode, which flash-attention calls varlen, sequences of
    any length are packed along one axis. With `paging` the keys are in a pool, and their lengths may differ in either
    mode. To add a scalar option, add a field with `scalar_option` below.
    """

    dtype: DType
    heads: int
    kv_heads: int
    hdim_q: int
    hdim_v: int
    seqlens_q: tuple[int, ...]  # one for each batch entry
    seqlens_k: tuple[int, ...]
    starts_q: tuple[int, ...] | None = None  # group mode: batch + 1 physical starts, which may leave gaps
    starts_k: tuple[int, ...] | None = None  # paged keys have none
    paging: "Paging | None" = None
    mask: Mask = "none"  # see problem/masks.py
    window: tuple[int, int] = UNBOUNDED
    bias: tuple[int, int] | None = None  # the bias tensor's batch and head extents; 1 broadcasts
    alibi: tuple[int] | None = None  # the slopes' batch extent
    sink_logits: bool = False  # whether each head has one extra logit

    softmax_scale: float = scalar_option(
        FINITE,
        "The factor on Q K^T before the softmax. By default 1/sqrt(hdim).",
        default=MISSING,
        short_name="scale",
        aliases=("scale", "sm_scale", "scale_s", "scaling"),
        in_every_kernel=True,
    )
    deterministic: bool = scalar_option(
        SWITCH, "Use the backward kernel that has no unordered atomic adds.", in_every_kernel=True
    )
    softcap: float = scalar_option(
        NON_NEGATIVE,
        "Cap each score s at softcap * tanh(s / softcap). 0 is no cap.",
        aliases=("logits_soft_cap", "logit_softcap", "logit_cap", "attn_logit_softcapping"),
        forward_only=True,
    )
    dropout_p: float = scalar_option(
        PROBABILITY,
        "The probability that dropout zeroes an element of P.",
        aliases=("dropout", "p_drop", "p_dropout"),
        feature="dropout",
    )
    dropout_seed: int = scalar_option(
        UINT64, "The Philox seed of dropout.", aliases=("philox_seed", "drop_seed"), in_every_kernel=True
    )
    dropout_offset: int = scalar_option(
        UINT64, "The Philox offset of dropout.", aliases=("philox_offset", "drop_offset"), in_every_kernel=True
    )
    sink_tokens: int = scalar_option(
        UINT64, "How many leading keys stay visible outside a window.", aliases=("sink_size",), forward_only=True
    )
    min_seqlen_q: int = scalar_option(
        UINT64, "Group mode: skip sequences with at most this many query rows.", forward_only=True
    )
    # These two are 0 if the call passed the length of the longest sequence.
    launch_seqlen_q: int = scalar_option(
        LENGTH,
        "Group mode: the max_seqlen_q that the call passed. By default the longest sequence's.",
        name="max_seqlen_q",
        aliases=("max_q",),
        in_every_kernel=True,
    )
    launch_seqlen_k: int = scalar_option(
        LENGTH,
        "Group mode: the max_seqlen_k that the call passed. By default the longest sequence's.",
        name="max_seqlen_k",
        aliases=("max_seqlen_kv", "max_k"),
        in_every_kernel=True,
    )

    def __post_init__(self) -> None:
        self._check_shape()
        self._check_sequences("q", self.seqlens_q, self.starts_q)
        self._check_sequences("k", self.seqlens_k, self.starts_k)
        object.__setattr__(self, "window", checked_window(self.mask, self.window))
        for option in OPTIONS:
            object.__setattr__(self, option.field, option.checked(getattr(self, option.field)))
        self._check_combinations()
        self._normalise_launch_seqlen("q", self.max_seqlen_q)
        self._normalise_launch_seqlen("k", self.max_seqlen_k)

    @property
    def batch(self) -> int:
        """The number of sequences."""
        return len(self.seqlens_q)

    @property
    def varlen(self) -> bool:
        """Whether the problem is in group mode."""
        return self.starts_q is not None

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def max_seqlen_q(self) -> int:
        """The query rows of the longest sequence."""
        return max(self.seqlens_q)

    @property
    def max_seqlen_k(self) -> int:
        """The keys of the longest sequence."""
        return max(self.seqlens_k)

    @property
    def host_seqlen_q(self) -> int:
        """The `max_seqlen_q` that host code sees. It sizes grids and workspaces, and dispatchers test it."""
        return self.launch_seqlen_q or self.max_seqlen_q

    @property
    def host_seqlen_k(self) -> int:
        """The `max_seqlen_k` that host code sees."""
        return self.launch_seqlen_k or self.max_seqlen_k

    @property
    def causal(self) -> bool:
        """Whether the mask hides later keys and nothing else."""
        return self.window == CAUSAL

    @property
    def windowed(self) -> bool:
        """Whether there is a mask, and it is not the plain causal one."""
        return self.mask != "none" and not self.causal

    @property
    def masking(self) -> Masking:
        """The mask and the window together."""
        return Masking(self.mask, self.window)

    @property
    def sequences(self) -> list[Sequence]:
        """Each batch entry. In batch mode all start at row 0."""
        zeros = (0,) * self.batch
        columns = (range(self.batch), self.seqlens_q, self.seqlens_k, self.starts_q or zeros, self.starts_k or zeros)
        return [Sequence(*row) for row in zip(*columns, strict=False)]

    @cached_property
    def used_slots(self) -> "UsedSlots":
        """Which slots of a paged problem's pool hold a key of any sequence."""
        assert self.paging
        return self.paging.used_slots(dict(enumerate(self.seqlens_k)))

    @property
    def options_in_use(self) -> list[options.ProblemOption]:
        """The scalar options that differ from their defaults."""
        return [option for option in OPTIONS if getattr(self, option.field) != option.default]

    @property
    def features(self) -> frozenset[str]:
        """The optional features in use, by the names under which a kernel accepts or refuses them."""
        used = {
            "varlen": self.varlen,
            "padded_varlen": _has_gaps(self.starts_q, self.seqlens_q) or _has_gaps(self.starts_k, self.seqlens_k),
            "window": self.windowed,
            "bias": self.bias,
            "alibi": self.alibi,
            "sink_logits": self.sink_logits,
            "unequal_hdims": self.hdim_q != self.hdim_v,
            "paged_kv": self.paging,
            "mla": self.paging and self.paging.v_in_k,
        }
        features = {name for name, value in used.items() if value}
        features |= {option.feature for option in self.options_in_use if not option.in_every_kernel}
        return frozenset(features)

    def _check_shape(self) -> None:
        if self.dtype not in get_args(DType):
            raise NotModelled(f"dtype {self.dtype} is not modelled; use one of {', '.join(get_args(DType))}")
        for name in ("heads", "kv_heads", "hdim_q", "hdim_v", "batch"):
            if getattr(self, name) < 1:
                raise BadInput(f"{name} is {getattr(self, name)}; it must be at least 1")
        if self.heads % self.kv_heads:
            raise BadInput(f"{self.heads} query heads are not a multiple of {self.kv_heads} KV heads")
        if max(self.hdim_q, self.hdim_v) > MAX_HDIM:
            raise NotModelled(f"head dim {max(self.hdim_q, self.hdim_v)} is above {MAX_HDIM}, which is not modelled")
        if self.batch * self.heads > MAX_SLICES:
            raise BadInput(f"batch x heads is {self.batch * self.heads}; the limit is {MAX_SLICES}")

    def _check_sequences(self, side: str, lengths: tuple[int, ...], starts: tuple[int, ...] | None) -> None:
        if len(self.seqlens_k) != self.batch or (self.starts_k is not None) != (self.varlen and not self.paging):
            raise BadInput(f"there are {self.batch} query sequences but {len(self.seqlens_k)} key sequences")
        if min(lengths) < 0 or max(lengths) > MAX_SEQLEN or max(starts or (0,)) > MAX_SEQLEN:
            raise BadInput(f"seqlen_{side} must lie between 0 and {MAX_SEQLEN}")
        if starts is None:
            if len(set(lengths)) > 1 and not (self.paging and side == "k"):
                raise BadInput(f"sequences of different lengths need cu_seqlens_{side}")
            return
        if starts and starts[0] < 0:
            raise BadInput(f"cu_seqlens_{side} begins at {starts[0]}; it must not be negative")
        room = _steps(starts)
        if len(room) != self.batch or any(rows < length for rows, length in zip(room, lengths, strict=True)):
            raise BadInput(f"seqlens_{side} {list(lengths)} do not fit between cu_seqlens_{side} {list(starts)}")

    def _check_combinations(self) -> None:
        transforms = [name for name in ("alibi", "bias", "softcap") if getattr(self, name)]
        if len(transforms) > 1:
            raise BadInput(f"{' and '.join(transforms)} exclude each other: a kernel has at most one")
        if self.min_seqlen_q and not self.varlen:
            raise BadInput("min_seqlen_q needs cu_seqlens_q: only group mode skips sequences")
        if self.paging:
            self._check_paging(self.paging)

    def _check_paging(self, paging: "Paging") -> None:
        paging.check(self.seqlens_k)
        if self.dtype.startswith("mx"):
            raise NotModelled(f"paged KV is not modelled with {self.dtype}")
        if paging.v_in_k and self.hdim_v > self.hdim_q:
            raise BadInput(f"V is a view of K, so its head dim of {self.hdim_v} cannot be above K's {self.hdim_q}")

    def _normalise_launch_seqlen(self, side: str, longest: int) -> None:
        given = getattr(self, f"launch_seqlen_{side}")
        if given in (0, longest):
            object.__setattr__(self, f"launch_seqlen_{side}", 0)
        elif not (self.varlen or (self.paging and side == "k")):
            raise BadInput(
                f"max_seqlen_{side} is {given}, but seqlen_{side} is {longest}. "
                f"They can differ only in group mode, with cu_seqlens_{side}"
            )
        elif given < longest:
            raise BadInput(
                f"max_seqlen_{side} is {given}, but the longest sequence has {longest} rows: "
                "a kernel launched like that leaves the rest of it out"
            )


OPTIONS = tuple(options.declared_options(Problem))


def _steps(starts: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(end - start for start, end in itertools.pairwise(starts))


def _has_gaps(starts: tuple[int, ...] | None, lengths: tuple[int, ...]) -> bool:
    return starts is not None and (starts[0] > 0 or _steps(starts) != lengths)
