"""Peak memory, start-up time and address-only mode: `python -m benchmarks.footprint`.

Each command runs in a process of its own, with a cache folder that starts empty. Unix only.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 2**20
CASE = Path(__file__).parents[1] / "golden/sm90/bwd_fp16_d64_q130_k300.safetensors"


def measured(cache: str, line: str) -> tuple[float, float]:
    """Wall seconds and peak MiB of one command."""
    command, start = [sys.executable, "-m", "fmha_ref", *line.split()], time.perf_counter()
    environment = os.environ | {"FMHA_REF_CACHE": cache}
    child = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"failed: {line}")
    return time.perf_counter() - start, usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)


def commands(cache: str) -> None:
    cold, warm = measured(cache, f"verify {CASE}")[0], min(measured(cache, f"verify {CASE}")[0] for _ in range(3))
    print(f"verify of a small case: first run {cold:.1f} s (target: under 60), later {warm:.2f} s (about 1)")
    kernels = "ck_tile:gfx942", "ck_tile:gfx1100,atomics=raw", "aiter_v3:gfx1250,dispatch=forced"
    for kernel in (*kernels, "ck_tile:gfx942,version=2025 --deterministic"):
        shape = "--batch 8 --heads 40 --seqlen-q 75600 --hdim 128"
        seconds, peak = measured(cache, f"sanitize --kernel {kernel} {shape}")
        print(f"sanitize b8 h40 s75600 d128, {kernel}: {seconds:.1f} s, {peak:.0f} MiB (under 10 s and 1024 MiB)")
    out = Path(cache) / "large.safetensors"
    shape = "--heads 2 --seqlen-q 16384 --hdim 128"
    _, ran = measured(cache, f"run --kernel ck_tile:gfx942,atomic_order=descending {shape} -o {out}")
    _, verified = measured(cache, f"verify {out} --kernel ck_tile:gfx942")
    tensors = out.stat().st_size / MIB
    print(
        f"b1 h2 s16384 d128, forward and backward: run {ran:.0f} MiB, verify {verified:.0f} MiB "
        f"(under 3 x {tensors:.0f} MiB of tensors + 400 = {3 * tensors + 400:.0f})"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        commands(folder)
