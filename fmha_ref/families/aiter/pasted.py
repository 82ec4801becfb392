"""The command lines of AITER's test programs (ROCm/aiter e4048607a5).

`python op_tests/test_mha.py` calls the Python layer. The C++ benchmarks in op_tests/cpp/mha call the dispatchers
directly, and began as copies of CK's example runners.
"""

import argparse
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from fmha_ref.arith.casts import Rounding
from fmha_ref.arith.formats import E4M3_FNUZ, Format
from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.families.aiter.releases import release_of
from fmha_ref.families.ck.pasted import ExampleRunner, draw_lengths
from fmha_ref.families.ck.pasted_flags import BACKWARD_FLAGS, FORWARD_FLAGS, RunnerFlags, defaults
from fmha_ref.families.ck.releases import CkRelease, RunnerBehaviour
from fmha_ref.families.ck.runner_inputs import BACKWARD_INITS, FORWARD_INITS
from fmha_ref.families.pasted.command import Pasted, PastedSpec
from fmha_ref.families.pasted.fills import Uniform, mt19937
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.generate import dense_places
from fmha_ref.problem.masks import resolve_mask
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import MAX_SEQLEN, MAX_SLICES, Problem

SEED = 0
_HDIMS = [(32, 32), (40, 40), (64, 64), (111, 111), (128, 128), (160, 160), (192, 128)]
_GRID = {"dtype": "-d", "d_qk_v": "-d_qk_v", "gqa_ratio": "-gr", "causal": "-c", "local": "-l", "deterministic": "-det"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"test_mha.py: {message}")


def boolean(word: str) -> bool:
    """A truth value, as the script spells them. argparse reports the ValueError for any other word."""
    return ("no", "false", "f", "n", "0", "yes", "true", "t", "y", "1").index(word.lower()) >= 5


def pair(word: str) -> tuple[int, int]:
    """Two head dims, as in `192,128`."""
    hdim_q, hdim_v = word.strip("()").split(",")
    return int(hdim_q), int(hdim_v)


def _parser() -> _Parser:
    parser = _Parser(add_help=False)
    add = parser.add_argument
    add("-b", "--batch_size", type=int, default=2)
    add("-n", "--nheads", type=int, default=16)
    add("-q", "--seqlen_q", type=int, default=512)
    add("-k", "--seqlen_k", type=int, default=512)
    add("-d_qk_v", type=pair, nargs="+", default=_HDIMS)
    add("-p", "--dropout_p", type=float, default=0.0)
    for short, long in (("-c", "--causal"), ("-l", "--local"), ("-det", "--deterministic")):
        add(short, long, type=boolean, nargs="+", default=[False, True])
    add("-bt", "--bias_type", choices=["no", "bias", "alibi"], default="no")
    add("-gr", "--gqa_ratio", type=int, nargs="+", choices=[1, 8], default=[1, 8])
    add("-d", "--dtype", nargs="+", choices=["bf16", "fp16"], default=["bf16", "fp16"])
    add("-i", "--input_layout", choices=["BSHD", "BHSD", "SBHD", "QKVPACKED", "KVPACKED"], default="BSHD")
    add("-ns", "--num_splits", type=int, default=0)
    return parser


def parse_test_mha(words: Sequence[str]) -> Pasted:
    """Read the script's arguments. It runs a grid of problems, and this is the first of them."""
    args = _parser().parse_args(words)
    if args.num_splits > 1:
        raise NotModelled(f"-ns {args.num_splits}: AITER's native split-K forward is not modelled")
    if not (1 <= args.batch_size <= MAX_SLICES and 1 <= args.seqlen_k <= MAX_SEQLEN):
        raise BadInput(f"test_mha.py: -b must lie between 1 and {MAX_SLICES}, and -k between 1 and {MAX_SEQLEN}")
    point = argparse.Namespace(**vars(args) | {name: getattr(args, name)[0] for name in _GRID})
    notes = []
    if open_axes := [name for name in _GRID if len(getattr(args, name)) > 1]:
        count = math.prod(len(getattr(args, name)) for name in _GRID)
        chosen = " ".join(
            f"{_GRID[name]} {str(getattr(point, name)).strip('()').replace(' ', '').lower()}" for name in open_axes
        )
        notes.append(f"this line runs {count} problems, and the first is taken: {chosen}. Set those flags for another")
    if args.dropout_p:
        notes.append("the dropout seed and offset are 0; the script takes them from the GPU's generator")
    problem = _problem(point)
    return Pasted(
        problem=problem,
        pass_="both",
        placement=Placement(_places(problem, args.input_layout)),
        # The script passes how_v3_bf16_cvt=2.
        spec=PastedSpec("aiter", bf16_casts={"gfx942": "truncate"}, cast_option="v3_bf16_cast"),
        inputs=_refuse_inputs,
        values="normal",
        seed=SEED,
        notes=tuple(notes),
    )


def _refuse_inputs(spec: Spec, problem: Problem) -> NoReturn:
    raise NotModelled("it calls torch.randn on the GPU, whose values depend on the device and on rocRAND's arithmetic")


def _problem(args: argparse.Namespace) -> Problem:
    if args.nheads % args.gqa_ratio:
        raise BadInput(f"test_mha.py: -n {args.nheads} is not a multiple of -gr {args.gqa_ratio}")
    window = None
    if args.local:  # torch.randint(0, seqlen_k, (2,)), the first draw after the seed is set
        window = [word % args.seqlen_k for word in itertools.islice(mt19937(SEED), 2)]
    masking = resolve_mask(window=window, causal=args.causal)
    hdim_q, hdim_v = args.d_qk_v
    return Problem(
        dtype=args.dtype,
        heads=args.nheads,
        kv_heads=args.nheads // args.gqa_ratio,
        hdim_q=hdim_q,
        hdim_v=hdim_v,
        seqlens_q=(args.seqlen_q,) * args.batch_size,
        seqlens_k=(args.seqlen_k,) * args.batch_size,
        softmax_scale=min(max(hdim_q, 1), MAX_SEQLEN) ** -0.5,
        mask=masking.mask,
        window=masking.window,
        deterministic=args.deterministic,
        dropout_p=args.dropout_p,
        bias=(1, 1) if args.bias_type == "bias" else None,
        alibi=(args.batch_size,) if args.bias_type == "alibi" else None,
    )


def _places(problem: Problem, layout: str) -> dict[str, Place]:
    """The strides of the inputs. In a packed layout, one row holds the heads of several tensors."""
    if not layout.endswith("PACKED"):
        return dense_places(problem, dict.fromkeys("qkv", layout.lower()))
    names = layout.removesuffix("PACKED").lower()
    if problem.hdim_q != problem.hdim_v or ("q" in names and problem.seqlens_q != problem.seqlens_k):
        raise BadInput(f"test_mha.py: -i {layout} needs equal head dims, and QKVPACKED equal lengths too")
    row = (2 * problem.kv_heads + problem.heads * ("q" in names)) * problem.hdim_q
    return dict.fromkeys(names, Place(strides=(problem.max_seqlen_k * row, row, problem.hdim_q, 1)))


class _Benchmark(ExampleRunner):
    def spec(self, flags: RunnerFlags, problem: Problem, notes: list[str]) -> PastedSpec:
        """The assembly kernel if the line asks for it, and CK Tile's otherwise."""
        if not self.forward:
            notes.append("`build_mha.sh bwd_v3` builds another program as bwd.exe, whose inputs differ from these")
        switch = "fwd_v3" if self.forward else "bwd_v3"
        if not flags.flag(switch):
            notes.append(f"without -{switch}=1, {self.name} runs CK Tile's kernel")
            spec = super().spec(flags, problem, notes)
            return replace(spec, bf16_casts={}) if self.forward else spec  # the forward keeps CK's default cast
        if flags.integer("v3_bf16_cvt") not in V3_CASTS:
            raise flags.invalid("v3_bf16_cvt", "0, 1 or 2")
        if flags.integer("num_splits", "1") != 1:
            raise NotModelled("-num_splits with -fwd_v3=1: the assembly kernels do not split")
        if flags.text("bwd_v3") == "2":
            notes.append("-bwd_v3=2 does not force CK, whatever its help says: the program reads it as true")
        notes.append(f"where no assembly kernel fits, {self.name} falls back to CK Tile: use --kernel ck_tile:ARCH")
        options = {} if self.forward else {"atomic_bits": "32" if flags.flag("v3_atomic_fp32") else "16"}
        # Later architectures convert in hardware, and have one rounding only.
        return PastedSpec("aiter_v3", options, bf16_casts={"gfx942": V3_CASTS[flags.integer("v3_bf16_cvt")]})

    def release(self, spec: Spec) -> CkRelease:
        """The CK that AITER's release pins."""
        return release_of(spec).ck if spec.family.startswith("aiter") else super().release(spec)

    def behaviour(self, release: CkRelease) -> RunnerBehaviour:
        """Only CK's library is the release's. The copies took none of the runners' later changes."""
        return RunnerBehaviour(shares_seed=not self.forward, fills_with_minstd=release.runner.fills_with_minstd)

    def host_types(self, spec: Spec, release: CkRelease, problem: Problem) -> tuple[Rounding, Format]:
        """build_mha.sh defines none of CK's macros, so the host has CK's defaults whatever the GPU."""
        if problem.dtype == "fp8" and super().host_types(spec, release, problem)[1] is not E4M3_FNUZ:
            raise NotModelled(f"it fills FNUZ fp8, which {spec.arch} reads as another type")
        return Rounding.NEAREST_EVEN if release.runner.has_native_bf16_cast else Rounding.TRUNCATE, E4M3_FNUZ

    def group_lengths(
        self, words: Iterator[int], flags: RunnerFlags, queries: list[int], keys: list[int], key_pad: int
    ) -> tuple[list[int], list[int], bool]:
        """The backward draws all lengths anew on every run, around the first that is given. One such draw is taken."""
        if self.forward:
            return super().group_lengths(words, flags, queries, keys, key_pad)
        batch = flags.integer("b")
        queries = draw_lengths(words, batch, queries[0], most=-1)
        keys = draw_lengths(words, batch, keys[0], most=-1)
        return queries, keys, batch == 1


_FORWARD = _Benchmark(
    "benchmark_mha_fwd", True, FORWARD_FLAGS | defaults("fwd_v3=0 v3_bf16_cvt=1"), inits=FORWARD_INITS
)
_BACKWARD = _Benchmark(
    "benchmark_mha_bwd",
    False,
    BACKWARD_FLAGS | defaults("bwd_v3=0 v3_atomic_fp32=1 v3_bf16_cvt=1"),
    inits={**BACKWARD_INITS, "1": Uniform(-1, 1)},
)
BENCHMARKS = {
    "benchmark_mha_fwd": _FORWARD.read,
    "benchmark_mha_bwd": _BACKWARD.read,
    "fwd.exe": _FORWARD.read,
    "bwd.exe": _BACKWARD.read,
}
