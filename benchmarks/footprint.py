"""Start-up time, peak memory and the estimates of time: `python -m benchmarks.footprint [PART...]`.

The parts are start, sanitize, verify, selection, paged and estimates. Each target is a ratio within one run, or a bound
on memory. Commands run in processes of their own, with a cache folder that starts empty. Unix only. `selection` writes
a sparse file of 23 GiB, which takes 1.3 GiB of disk.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

MIB = 2**20
CASE = Path(__file__).parents[1] / "golden/sm90/bwd_fp16_d64_q130_k300.safetensors"
KERNEL = "ck_tile:gfx942"
VIDEO = "--batch 8 --heads 40 --seqlen-q 75600 --hdim 128"
LONG_KEYS = "--seqlen-k 200000 --hdim 128"
SELECTION_IN_PYTHON = f"""
import sys, ml_dtypes, numpy as np, fmha_ref
from fmha_ref.problem.sparse import sparse_zeros

q, k, v = (sparse_zeros(name, (8, 75600, 40, 128), ml_dtypes.bfloat16) for name in "qkv")
for x in (q, k, v):
    x[5, :, 7] = np.random.default_rng(0).standard_normal((75600, 128), np.float32)
assert fmha_ref.check(fmha_ref.forward(q, k, v, kernel="{KERNEL}", batches=[5], heads=[7], rows=range(16)))
assert fmha_ref.check(sys.argv[1])
"""
DECODE = "--pass forward --batch 64 --heads 32 --kv-heads 8 --seqlen-q 1 --seqlen-k 4096 --hdim 128"
POOL = "--page-size 16 --pages 1310720"  # 40 GiB of K, and as much of V
DECODE_IN_PYTHON = """
import sys, time, fmha_ref
from fmha_ref.problem.generate import generate, make_problem

kernel, backend, record, kind = sys.argv[1:]
paging = {"page_size": 16, "pages": 1310720} if kind == "paged" else {}
inputs = generate(make_problem(64, 32, 8, 1, 4096, 128, **paging), "forward", 0)
times = []
for _ in range(3):
    start = time.perf_counter()
    fmha_ref.forward(**inputs, kernel=kernel, backend=backend)
    times.append(time.perf_counter() - start)
with open(record, "w") as file:
    print(min(times), file=file)
"""
SPOIL = """
import sys
from fmha_ref.files.case_file import read_case, write_case

case = read_case(sys.argv[1])
case.tensors[sys.argv[2]][0, 3:12] *= 2
write_case(sys.argv[1], case)
"""
# A kernel, a pass and a problem that takes some seconds on each thread; see `estimates`.
ESTIMATED = {
    "large heads": (KERNEL, "both", {"seqlen_q": 8192, "hdim": 128}),
    "causal": ("flash_attn_2:sm90", "both", {"heads": 4, "seqlen_q": 6000, "hdim": 128, "causal": True}),
    "tiny heads": (KERNEL, "both", {"batch": 256, "heads": 64, "seqlen_q": 4, "hdim": 128}),
    "decode": (KERNEL, "forward", {"batch": 32, "heads": 64, "kv_heads": 8, "seqlen_q": 1, "seqlen_k": 2048}),
    "gfx90a": ("ck_tile:gfx90a", "forward", {"heads": 4, "seqlen_q": 6000, "hdim": 128}),
    "gfx950": ("ck_tile:gfx950", "forward", {"heads": 4, "seqlen_q": 6000, "hdim": 128}),
    "gfx1100": ("ck_tile:gfx1100", "forward", {"heads": 2, "seqlen_q": 6000, "hdim": 128}),
    "gfx1201": ("ck_tile:gfx1201", "forward", {"heads": 2, "seqlen_q": 6000, "hdim": 128}),
    "gfx1250": ("aiter_v3:gfx1250", "forward", {"heads": 2, "seqlen_q": 6000, "hdim": 128}),
    "fp8": (KERNEL, "forward", {"heads": 6, "seqlen_q": 6000, "hdim": 128, "dtype": "fp8"}),
    "MXFP8": ("ck_tile:gfx950", "forward", {"heads": 2, "seqlen_q": 6016, "hdim": 128, "dtype": "mxfp8"}),
    "float64": (None, "both", {"heads": 3, "seqlen_q": 4096, "hdim": 128}),
}


class Cost(NamedTuple):
    seconds: float
    peak: float  # MiB


def python(cache: Path, *arguments: str) -> Cost:
    """Run Python in a process of its own. It keeps its bytecode, as an installed package does."""
    environment = os.environ | {"FMHA_REF_CACHE": str(cache), "PYTHONPYCACHEPREFIX": str(cache / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    errors = child.stderr.read()
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in ((0, 1) if arguments[0] == "-m" else (0,)):
        raise SystemExit(f"failed: {' '.join(arguments)}\n{errors.decode()}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024))


def command(cache: Path, line: str) -> Cost:
    return python(cache, "-m", "fmha_ref", *line.split())


def row(label: str, value: float, most: float, unit: str, least: float = 0) -> bool:
    """Print a figure beside its target, and return whether it meets that."""
    meets = least <= value <= most
    target = f"{least:g} to {most:g}" if least else f"at most {round(most, 1):g}"
    print(
        f"{label:<78}{value:>7.{2 if unit == 'x' else 0}f} {unit:<4}({target}{'' if meets else ': MISSED'})", flush=True
    )
    return meets


def start(cache: Path) -> list[bool]:
    cold = command(cache, f"verify {CASE}").seconds
    pairs = [(command(cache, f"verify {CASE}"), python(cache, "-c", "import numba")) for _ in range(9)]
    warm, numba = (min(cost.seconds for cost in costs) for costs in zip(*pairs, strict=True))
    return [
        row("first verify of a small case, which compiles", cold, 60, "s"),
        row(f"later ones ({warm:.2f} s), over the import of numba", warm / numba, 2, "x"),
    ]


def sanitize(cache: Path) -> list[bool]:
    met = []
    kernels = KERNEL, "ck_tile:gfx1100,atomics=raw", "aiter_v3:gfx1250,dispatch=forced"
    for kernel in (*kernels, f"{KERNEL},version=2025 --deterministic"):
        cost = command(cache, f"sanitize --kernel {kernel} {VIDEO}")
        met.append(row(f"sanitize b8 h40 s75600, {kernel}", cost.seconds, 10, "s"))
        met.append(row("  its peak", cost.peak, 1024, "MiB"))
    return met


def verify(cache: Path) -> list[bool]:
    """The peak of `verify`, over three times its tensors plus 400 MiB. A dump fails in the output that is named."""
    dumps = [
        ("--heads 2 --seqlen-q 16384 --hdim 128", None),
        (f"--pass forward --seqlen-q 300 --heads 2 --kv-heads 1 {LONG_KEYS}", None),
        (f"--pass forward --seqlen-q 16 {LONG_KEYS}", "o"),
        (f"--seqlen-q 16 {LONG_KEYS}", "dk"),
        (f"--seqlen-q 200 --heads 4 --kv-heads 2 {LONG_KEYS}", None),
        (f"--seqlen-q 16 --heads 8 --kv-heads 1 {LONG_KEYS}", None),
    ]
    path = cache / "dump.safetensors"
    met = []
    for shape, spoilt in dumps:
        command(cache, f"run --kernel {KERNEL},atomic_order=descending {shape} -o {path} --overwrite")
        if spoilt:
            python(cache, "-c", SPOIL, str(path), spoilt)
        peak = command(cache, f"verify {path} --kernel {KERNEL}").peak
        label = f"verify {shape}{f', wrong {spoilt}' if spoilt else ''}".replace("--", "").replace(" hdim 128", "")
        met.append(row(label, peak, 3 * path.stat().st_size / MIB + 400, "MiB"))
    return met


def selection(cache: Path) -> list[bool]:
    path = cache / "selection.safetensors"
    chosen = "--pass forward --only-batches 5 --only-heads 7 --only-rows 1000-1015"
    costs = {
        "run": command(cache, f"run --kernel {KERNEL} {VIDEO} {chosen} -o {path}"),
        "verify": command(cache, f"verify {path}"),
        "forward and check": python(cache, "-c", SELECTION_IN_PYTHON, str(path)),
    }
    return [
        row(f"{name}, one head and 16 rows of b8 h40 s75600", cost.peak, 1024, "MiB") for name, cost in costs.items()
    ]


def paged(cache: Path) -> list[bool]:
    """A decode of 64 sequences of 4,096 keys from a large pool, over the dense one."""
    met = []

    def compare(label: str, cost_of: Callable[[str], Cost]) -> None:
        dense = cost_of("dense")
        pool = cost_of("paged")
        met.append(row(f"paged {label}, over dense ({dense.seconds:.1f} s)", pool.seconds / dense.seconds, 1.3, "x"))
        met.append(row(f"  its peak, over dense ({dense.peak:.0f} MiB)", pool.peak / dense.peak, 1.3, "x"))

    def forward(kernel: str, backend: str, kind: str) -> Cost:
        """The best of three calls, without the time to make their inputs."""
        record = cache / "seconds"
        peak = python(cache, "-c", DECODE_IN_PYTHON, kernel, backend, str(record), kind).peak
        return Cost(float(record.read_text()), peak)

    for kernel, backend in (("generic:gfx942", "model"), (KERNEL, "model"), (KERNEL, "float64")):
        compare(f"forward, {kernel if backend == 'model' else backend}", partial(forward, kernel, backend))
    line = f"run --kernel {KERNEL} {DECODE} --overwrite"
    compare("run", lambda kind: command(cache, f"{line} {POOL * (kind == 'paged')} -o {cache / kind}.safetensors"))
    compare("verify", lambda kind: command(cache, f"verify {cache / kind}.safetensors"))
    return met


def estimates(cache: Path) -> list[bool]:
    """The estimate for seeded inputs and one run, over the time that they take. The batch grows with the threads."""
    from fmha_ref.backends.interface import Settings, kernel_of, run
    from fmha_ref.problem.generate import make_problem
    from fmha_ref.tiles.threads import thread_count
    from fmha_ref.workflows import timing
    from fmha_ref.workflows.recipe import Recipe

    timing.WORTH_TIMING = 0  # These stand for work that is long enough for its estimate to be shown.
    threads = thread_count()
    met = []
    for label, (spec, pass_, shape) in ESTIMATED.items():
        problem = make_problem(**shape | {"batch": shape.get("batch", 1) * threads})
        recipe = Recipe(problem, pass_, spec)
        estimate = timing.seconds_here(recipe, spec and kernel_of(recipe), Settings(), float64_runs=int(spec is None))
        began = time.perf_counter()
        run(recipe.case(threads), "model" if spec else "float64")
        seconds = time.perf_counter() - began
        met.append(row(f"estimate over time, {label} ({seconds:.1f} s)", estimate / seconds, 2, "x", least=0.5))
    return met


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, sanitize, verify, selection, paged, estimates)}
    with tempfile.TemporaryDirectory() as folder:
        results = [met for name in sys.argv[1:] or parts for met in parts[name](Path(folder))]
    sys.exit(0 if all(results) else 1)
