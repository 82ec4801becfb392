"""The problem, the inputs and the kernel that CK's example runners build from their flags.

Source: example/ck_tile/01_fmha, in amd-aiter 0.1.7.post2.dev18 and in rocm-libraries 036dc481f3.
"""

import functools
import itertools
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fmha_ref.arith.casts import Rounding
from fmha_ref.arith.formats import E4M3, Format
from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.ck.pasted_flags import BACKWARD_FLAGS, FORWARD_FLAGS, RunnerFlags, defaults
from fmha_ref.families.ck.releases import (
    DEFAULT_RELEASE,
    EVERYTHING,
    EXAMPLE_BACKWARD_FLAGS,
    EXAMPLE_FORWARD_FLAGS,
    CkRelease,
    GeneratorFlags,
    RunnerBehaviour,
    release_of,
)
from fmha_ref.families.ck.runner_inputs import BACKWARD_INITS, FORWARD_INITS, MOST_SEEDS, CkInputs, Host
from fmha_ref.families.pasted.command import Pasted, PastedSpec, Values
from fmha_ref.families.pasted.fills import Distribution, mt19937
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.generate import dense_places
from fmha_ref.problem.masks import MASK_CODES, Masking, resolve_mask
from fmha_ref.problem.paging import HOST_PAGE_STEP, Paging, shuffled_paging
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import MAX_SEQLEN, MAX_SLICES, DType, Problem
from fmha_ref.problem.tensors import ceil_div

MAX_MOVES = 2**19  # of rows between sequences, when lengths are drawn

_DTYPES: dict[str, DType] = {"fp16": "fp16", "bf16": "bf16", "fp8bf16": "fp8", "mxfp8": "mxfp8", "mxfp4": "mxfp4"}
_GPU_REFERENCE = "with -v=2 the reference comes from another GPU kernel, which is not modelled; run it with -v=1"
_HDIMS_OF_EVERY_BUILD = (32, 64, 128, 256)
_UNMODELLED_PRECISIONS = ("fp32", "fp8", "bf8", "fp8fp32")
_QSCALES = {"fp8": ("pt", "1"), "mxfp8": ("mx", "4"), "mxfp4": ("mx", "4")}  # the spellings of -qscale for each type
_VALUES: dict[str, Values] = {"0": "integers", "ui": "integers", "ni": "integers", "nf": "normal"}
_VALUES |= dict.fromkeys(("1", "uf", "2", "tf", "3"), "uniform")


@dataclass(frozen=True)
class ExampleRunner:
    """One of CK's example programs. A program that began as a copy of one overrides the methods in which it differs."""

    name: str
    forward: bool
    defaults: Mapping[str, str]
    generator: GeneratorFlags = EVERYTHING
    inits: Mapping[str, Distribution] = field(kw_only=True)  # what each value of -init fills the tensors with
    takes_sink_tokens: bool = False

    def read(self, words: Sequence[str]) -> Pasted:
        """What the program does with these arguments."""
        flags = RunnerFlags(self.name, self.forward, self.defaults, words)
        notes: list[str] = []
        if flags.text("init") not in _VALUES:
            raise flags.invalid("init", f"one of {', '.join(_VALUES)}")
        engine = mt19937(flags.integer("seed") % 2**32)
        problem = self._problem(flags, engine, notes)
        seeds = tuple(itertools.islice(engine, MOST_SEEDS))
        stores_no_lse = self.forward and not flags.flag("lse")
        if not self.forward:
            unset = ", but with -v=0 it leaves both uninitialised" if flags.text("v", "1") == "0" else ""
            notes.append(f"{self.name} gives the kernel its CPU reference's o and lse{unset}")
        if stores_no_lse and not problem.paging:
            notes.append(
                "without -lse=1 the runner's kernel stores no LSE; `run` gives it all the same, unless lse=false"
            )
        return Pasted(
            problem=problem,
            pass_="forward" if self.forward else "backward",
            spec=self.spec(flags, problem, notes),
            placement=_placement(flags, problem),
            inputs=functools.partial(self._inputs, flags, seeds),
            values=_VALUES[flags.text("init")],
            seed=flags.integer("seed") % 2**32,
            notes=tuple(notes),
            unknown_reference=_GPU_REFERENCE if self.forward and flags.text("v", "1") == "2" else "",
            without_lse=_without_lse if stores_no_lse else None,
        )

    def spec(self, flags: RunnerFlags, problem: Problem, notes: list[str]) -> PastedSpec:
        """The kernel that the program runs. What the user should know about it is added to `notes`."""
        options = self._generator_options(problem, notes)
        splits = flags.integer("num_splits", "1")
        if splits < 1:
            raise NotModelled(f"-num_splits={splits} leaves the count to the runner's heuristic, which is not modelled")
        if splits > 1:
            options["splits"] = str(splits)
            notes.append("a runner built without the fwd_splitkv API, as by default, ignores -num_splits")
        if problem.paging:
            if not flags.flag("lse"):  # That decides between two kernels, whose bits differ.
                options["lse"] = "false"
            notes.append("a runner built without the pagedkv_prefill and fwd_splitkv APIs ignores -page_block_size")
        plain = (
            not (problem.features & {"paged_kv", "varlen", "bias", "alibi", "sink_logits"}) and problem.mask == "none"
        )
        if plain and problem.group > 1 and all(map(flags.flag, ("pack_gqa", "iperm", "operm"))):
            notes.append(
                "CK 2026's runner folds these grouped heads into seqlen_q; -pack_gqa=0 gives the modelled launch"
            )
        # The backward is built to round to nearest on every GPU, and the forward on RDNA.
        prefixes = ("gfx11", "gfx120") if self.forward else ("",)
        return PastedSpec("ck_tile", options, bf16_casts=dict.fromkeys(prefixes, "nearest_even"))

    def release(self, spec: Spec) -> CkRelease:
        """The CK that the program was built with, if its kernel is the spec's."""
        return release_of(spec) if spec.family == "ck_tile" else DEFAULT_RELEASE

    def behaviour(self, release: CkRelease) -> RunnerBehaviour:
        """What the program does when it is built with this release."""
        return release.runner

    def host_types(self, spec: Spec, release: CkRelease, problem: Problem) -> tuple[Rounding, Format]:
        """How the program's host code rounds to bf16, and its fp8 type. CMake sets both for all targets together."""
        others = set(spec.options.get("targets", spec.arch).split("+")) - {spec.arch}
        if "bf16_cast" in spec.options:
            nearest = spec.options["bf16_cast"] != "truncate"  # On the host, ties never go away from zero.
        else:
            nearest = not self.forward or spec.arch.startswith(release.rounds_bf16_on)
        has_ocp_target = any(target.startswith(("gfx950", "gfx12")) for target in others)
        fp8 = GPUS[spec.arch].fp8 if spec.arch in GPUS else E4M3
        if problem.dtype == "fp8" and has_ocp_target and fp8 is not E4M3:
            raise NotModelled(f"a build for these targets fills OCP fp8, which {spec.arch} reads as another type")
        return Rounding.NEAREST_EVEN if nearest or "gfx950" in others else Rounding.TRUNCATE, fp8

    def _inputs(self, flags: RunnerFlags, seeds: tuple[int, ...], spec: Spec, problem: Problem) -> CkInputs:
        release = self.release(spec)
        init = flags.text("init")
        seed = flags.integer("seed") % 2**32
        if not seed:
            raise NotModelled("with -seed=0 they differ on every run")
        if problem.paging:
            raise NotModelled("the fills of its pools and the order of its pages are not modelled")
        behaviour = self.behaviour(release)
        shares_seed = behaviour.shares_seed
        # The older backward reads -init as a number.
        if init not in self.inits or (shares_seed and not self.forward and not init.isdigit()):
            raise NotModelled(f"it has no fill -init={init}")
        listed = len(flags.integers("s")) if self.forward else 1
        if shares_seed and problem.varlen and listed < problem.batch:
            raise NotModelled("it draws other lengths on every run")
        rounding, fp8 = self.host_types(spec, release, problem)
        notes = []
        if problem.dtype == "bf16":
            notes.append(f"the host's cast to bf16 is taken to be {rounding}; a build's flags can change it")
        if platform.libc_ver()[0] != "glibc" and (init not in ("0", "ui", "1", "uf", "3") or not self.forward):
            notes.append("this machine's C library is not glibc, so a few of the values may differ in their last bit")
        known = "as inferred for" if release.inferred else "with"
        description = f"{self.name}'s own {known} {release}, -init={init} -seed={seed}"
        seeds = (seed,) * MOST_SEEDS if shares_seed else seeds
        host = Host(self.forward, release, behaviour, self.inits[init], seeds, _orders(flags), rounding, fp8)
        return host.inputs(problem, description, tuple(notes))

    def _generator_options(self, problem: Problem, notes: list[str]) -> dict[str, str]:
        """The flags with which the program's kernels were generated, unless the line shows that they were others.

        They are left out where every build has the same instance.
        """
        generator = self.generator
        if generator == EVERYTHING:
            return {}
        if not self.forward and (problem.bias or problem.deterministic):
            notes.append(
                f"as shipped, with --receipt {generator.receipt}, {self.name} has no kernel with a bias tensor or in "
                "deterministic mode; this is a build with receipt=0"
            )
            generator = generator._replace(receipt=0)
        if problem.hdim_q == problem.hdim_v and problem.hdim_q in _HDIMS_OF_EVERY_BUILD:
            return {} if generator == self.generator else {"receipt": str(generator.receipt)}
        if max(problem.hdim_q, problem.hdim_v) > max(generator.optdim):
            notes.append(f"as shipped, {self.name} has no kernel for these head dims; this is a build with optdim=all")
            generator = generator._replace(optdim=())
        return {"receipt": str(generator.receipt), "optdim": "+".join(map(str, generator.optdim)) or "all"}

    def group_lengths(
        self, words: Iterator[int], flags: RunnerFlags, queries: list[int], keys: list[int], key_pad: int
    ) -> tuple[list[int], list[int], bool]:
        """Complete the lists of lengths in group mode, and say whether every run of the program draws the same.

        CK caps the drawn lengths of q at their mean, so only those of k vary. A seed of 0 stands for a random one.
        """
        missing = flags.integer("b") - len(queries)
        queries = queries + draw_lengths(words, missing, queries[-1], most=queries[-1])
        keys = keys + draw_lengths(words, missing, keys[-1], most=key_pad)
        return queries, keys, missing < 2 or flags.integer("seed") != 0

    def _problem(self, flags: RunnerFlags, words: Iterator[int], notes: list[str]) -> Problem:
        batch = flags.integer("b")
        heads = flags.integer("h")
        hdim = flags.integer("d")
        for name, value, most in (("b", batch, MAX_SLICES), ("d", hdim, MAX_SEQLEN)):
            if not 1 <= value <= most:
                raise flags.invalid(name, f"a number from 1 to {most}")
        dtype = _dtype(flags)
        # The runner takes the root in float32, which can differ in the last bit from Python's hdim ** -0.5.
        scale = flags.number("scale_s" if self.forward else "scale") or 1 / float(np.sqrt(np.float32(hdim)))
        dropout_p = flags.number("p_drop")
        if dropout_p and (flags.integer("num_splits") > 1 or flags.integer("page_block_size")):
            notes.append("split-KV kernels have no dropout: the runner ignores -p_drop")
            dropout_p = 0
        queries, keys = self._lengths(flags, words, batch, notes)
        if dtype == "mxfp4":  # V holds keys in pairs
            keys = [length + length % 2 for length in keys]
        masking, sink_tokens = _mask(flags)
        if sink_tokens and not self.takes_sink_tokens:
            notes.append(f"{self.name} ignores the sink tokens of -mask")
            sink_tokens = 0
        bias, alibi = _bias_and_alibi(flags, batch, notes)
        paging = _paging(flags, keys)
        return Problem(
            dtype=dtype,
            heads=heads,
            kv_heads=_or_else(flags.integer("h_k"), heads),
            hdim_q=hdim,
            hdim_v=_or_else(flags.integer("d_v"), hdim),
            seqlens_q=tuple(queries),
            seqlens_k=tuple(keys),
            starts_q=_starts(flags, "s_qpad", queries),
            starts_k=None if paging else _starts(flags, "s_kpad", keys),
            paging=paging,
            softmax_scale=scale,
            softcap=flags.number("logits_soft_cap"),
            mask=masking.mask,
            window=masking.window,
            sink_tokens=sink_tokens,
            sink_logits=flags.flag("init_sink"),
            bias=bias,
            alibi=alibi,
            deterministic=flags.flag("deterministic"),
            dropout_p=dropout_p,
            dropout_seed=flags.integer("drop_seed") % 2**64 if dropout_p else 0,
            dropout_offset=flags.integer("drop_offset") % 2**64 if dropout_p else 0,
        )

    def _lengths(
        self, flags: RunnerFlags, words: Iterator[int], batch: int, notes: list[str]
    ) -> tuple[list[int], list[int]]:
        """Each sequence's seqlen_q and seqlen_k. In group mode, those that the line leaves out come from the seed."""
        if flags.integer("mode") not in (0, 1):
            raise flags.invalid("mode", "0 (batch) or 1 (group)")
        group = flags.integer("mode") == 1
        queries = flags.integers("s")[: batch if group else 1]
        keys = list(map(_or_else, _stretched(flags.integers("s_k"), len(queries)), queries))
        if not group:
            return queries * batch, keys * batch
        listed = len(queries)
        queries, keys, repeatable = self.group_lengths(words, flags, queries, keys, _spans(flags, "s_kpad")[-1])
        if not repeatable:
            notes.append(f"{self.name} draws other lengths on every run; this is one such draw")
        if listed < batch:
            notes.append(f"lengths drawn as the runner draws them: q {queries[:16]}, k {keys[:16]}")
        return queries, keys


_RUNNERS = (
    ExampleRunner(
        "tile_example_fmha_fwd",
        True,
        FORWARD_FLAGS | defaults("s_qpad=-1 init_sink=0 pack_gqa=1"),
        EXAMPLE_FORWARD_FLAGS,
        inits=FORWARD_INITS,
        takes_sink_tokens=True,
    ),
    ExampleRunner(
        "tile_example_fmha_bwd",
        False,
        BACKWARD_FLAGS | defaults("s_qpad=-1 s_kpad=-1"),
        EXAMPLE_BACKWARD_FLAGS,
        inits=BACKWARD_INITS,
    ),
)
PROGRAMS = {runner.name: runner.read for runner in _RUNNERS}


def draw_lengths(words: Iterator[int], count: int, mean: int, most: int) -> list[int]:
    """CK's `generate_seqlens`: equal lengths, then single rows moved between random sequences. -1 is no limit."""
    most = most if most > 0 else 2**31 - 1
    lengths = [min(max(mean, 1), most)] * count
    moves = mean * (count // 2)
    if moves > MAX_MOVES:
        raise BadInput(f"drawing {count} lengths around {mean} takes too long: list each one in -s and -s_k")
    for _ in range(moves):
        giver = _draw_below(words, count)
        if lengths[giver] > 1:
            taker = (giver + 1 + _draw_below(words, count - 1)) % count
            if lengths[taker] < most:
                lengths[giver] -= 1
                lengths[taker] += 1
    return lengths


def _draw_below(words: Iterator[int], count: int) -> int:
    """`std::uniform_int_distribution` of libstdc++ 11 and later: Lemire's method."""
    product = next(words) * count
    while product % 2**32 < 2**32 % count:
        product = next(words) * count
    return product >> 32


def _without_lse(spec: Spec) -> Spec:
    if spec.family != "ck_tile":
        return spec
    return replace(spec, options={"lse": "false", **spec.options})


def _or_else(value: int, otherwise: int) -> int:
    """A negative value means that the flag is not given."""
    return otherwise if value < 0 else value


def _stretched(values: list[int], count: int) -> list[int]:
    """Exactly `count` values: the last one is repeated as needed."""
    return (values + values[-1:] * count)[:count]


def _spans(flags: RunnerFlags, name: str) -> list[int]:
    """The padded length of each sequence, from -s_qpad or -s_kpad. The runner reads as many as -s lists."""
    return _stretched(flags.integers(name, "-1")[: len(flags.integers("s"))], flags.integer("b"))


def _starts(flags: RunnerFlags, pad_flag: str, lengths: list[int]) -> tuple[int, ...] | None:
    spans = _spans(flags, pad_flag)
    if flags.integer("mode") == 0:
        return None
    return (0, *itertools.accumulate(spans if spans[0] > 0 else lengths))


def _paging(flags: RunnerFlags, keys: list[int]) -> Paging | None:
    """The runner's pool has room for the longest sequence in every row of the table."""
    page_size = flags.integer("page_block_size")
    if not page_size:
        return None
    if page_size < 0 or page_size % HOST_PAGE_STEP:
        raise flags.invalid("page_block_size", f"a multiple of {HOST_PAGE_STEP}")
    if max(_spans(flags, "s_qpad") + _spans(flags, "s_kpad")) > 0:
        raise BadInput(f"{flags.program} takes no -s_qpad or -s_kpad with -page_block_size")
    return shuffled_paging(keys, page_size, len(keys) * max(ceil_div(max(keys), page_size), 1))


def _dtype(flags: RunnerFlags) -> DType:
    precision = flags.text("prec")
    if precision in _UNMODELLED_PRECISIONS:
        raise NotModelled(f"-prec={precision} is not modelled; these are: {', '.join(_DTYPES)}")
    allowed = list(_DTYPES) if flags.forward else ["fp16", "bf16"]
    if precision not in allowed:
        raise flags.invalid("prec", f"one of {', '.join(allowed)}")
    if flags.text("squant") != "auto" and flags.flag("squant"):
        raise NotModelled("-squant, the static quantisation of 2025, is not modelled; -qscale=pt is")
    scales = _QSCALES.get(_DTYPES[precision], ("n", "0"))
    if flags.text("qscale") not in scales:
        raise NotModelled(f"-prec={precision} is modelled with -qscale={scales[0]}, not -qscale={flags.text('qscale')}")
    return _DTYPES[precision]


def _mask(flags: RunnerFlags) -> tuple[Masking, int]:
    """The mask and the number of sink tokens."""
    text = flags.text("mask")
    if text in MASK_CODES:
        return resolve_mask(MASK_CODES[text]), 0
    centred = re.fullmatch(r"x([tb]):(-?[0-9]{1,9})", text)  # as in xformers: a window of this many keys
    if centred:
        size = int(centred[2])
        window = (size // 2, size - 1 - size // 2) if size > 0 else None
        return resolve_mask(MASK_CODES[centred[1]], window), 0
    sides = re.fullmatch(r"([tb]):(-?[0-9]{1,9}),(-?[0-9]{1,9})(?:,([0-9]{1,9}))?", text)
    if sides:
        return resolve_mask(MASK_CODES[sides[1]], (int(sides[2]), int(sides[3]))), int(sides[4] or 0)
    if text.startswith("g:"):
        raise NotModelled(f"-mask={text}, CK's generic mask for debugging, is not modelled; use t:l,r or b:l,r")
    raise flags.invalid("mask", "0, 1, 2, t, b, t:l,r, b:l,r, xt:w or xb:w")


def _bias_and_alibi(
    flags: RunnerFlags, batch: int, notes: list[str]
) -> tuple[tuple[int, int] | None, tuple[int] | None]:
    """The leading shapes of the bias and of ALiBi's slopes, as `Problem` holds them."""
    kind, _, rank = flags.text("bias").partition(":")
    elementwise = kind in ("1", "e", "elementwise") and rank in ("", "0", "1", "2")
    if flags.flag("dbias") and not elementwise:
        raise BadInput("-dbias=1 needs an elementwise bias: -bias=e")
    if elementwise:
        if rank not in ("", "0"):
            notes.append(f"the runner broadcasts one bias over batch and heads, also for -bias={flags.text('bias')}")
        if not flags.forward and not flags.flag("dbias"):
            notes.append("without -dbias=1 the runner's kernel stores no dbias; the model gives it all the same")
        return (1, 1), None
    if kind in ("2", "a", "alibi") and rank in ("", "0", "1"):
        return None, (batch if rank == "1" else 1,)
    if flags.text("bias") not in ("0", "n"):
        raise flags.invalid("bias", "n, e, e:1, e:2, a or a:1")
    return None, None


def _orders(flags: RunnerFlags) -> dict[str, str]:
    """The axes of q, k, v, o and do in memory, from the slowest to the fastest."""
    inputs = "bhsd" if flags.flag("iperm") else "bshd"
    outputs = "bhsd" if flags.flag("operm") else "bshd"
    orders = {"q": inputs, "k": inputs, "v": inputs, "o": outputs}
    if flags.text("vlayout", "r") != "r":
        orders["v"] = "bhds" if inputs == "bhsd" else "bdhs"
    return orders if flags.forward else orders | {"do": outputs}


def _placement(flags: RunnerFlags, problem: Problem) -> Placement:
    orders = _orders(flags)
    if not flags.forward:
        # With grouped heads the kernel writes dk and dv for each query head, so those are not the logical tensors.
        orders |= dict.fromkeys(("dq", "dk", "dv") if problem.group == 1 else ("dq",), orders["q"])
    column_major = flags.text("vlayout", "r") != "r"
    block_scaled = problem.dtype.startswith("mx")
    if block_scaled and not column_major:
        raise BadInput(f"-prec={flags.text('prec')} needs -vlayout=c: CK's MX kernels read V with its keys contiguous")
    if column_major and not block_scaled:
        raise NoKernel(f"-vlayout={flags.text('vlayout')}: CK generates column-major V only for mxfp8 and mxfp4")
    return Placement(dense_places(problem, orders))
