"""AITER's C++ benchmarks (op_tests/cpp/mha at e4048607a5), which began as copies of CK's example runners."""

from collections.abc import Iterator
from dataclasses import replace

from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.families.ck.pasted import ExampleRunner, draw_lengths
from fmha_ref.families.ck.pasted_flags import BACKWARD_FLAGS, FORWARD_FLAGS, RunnerFlags, defaults
from fmha_ref.families.pasted.command import PastedSpec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem


class _Benchmark(ExampleRunner):
    def spec(self, flags: RunnerFlags, problem: Problem, notes: list[str]) -> PastedSpec:
        """The assembly kernel if the line asks for it, and CK Tile's otherwise."""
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


_FORWARD = _Benchmark("benchmark_mha_fwd", True, FORWARD_FLAGS | defaults("fwd_v3=0 v3_bf16_cvt=1"))
_BACKWARD = _Benchmark("benchmark_mha_bwd", False, BACKWARD_FLAGS | defaults("bwd_v3=0 v3_atomic_fp32=1 v3_bf16_cvt=1"))
PROGRAMS = {
    "benchmark_mha_fwd": _FORWARD.read,
    "benchmark_mha_bwd": _BACKWARD.read,
    "fwd.exe": _FORWARD.read,
    "bwd.exe": _BACKWARD.read,
}
