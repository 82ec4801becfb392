"""What a review of one changed AITER object costs, as a ratio to one `diff` of that object. The target is 30.

On 2 cores a warm `diff` takes about 2 s, so that is a minute. Each runs as a user starts it, in a new process.

In the review of AITER's history (docs/reference/measurements.md), undoing b0adff0d16, f1fd879081 or ec9c755fc9 fails
only because the earlier objects are missing or do not fit the later host. 17d4a33b6f passes, with a new overflow past
2 GiB in its report. a375fd97c2 puts dQ 58% off with 16-bit atomics in group mode, until AITER 0.1.14.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fmha_ref.families.plans.wheel import wheel_aiter

TARGET = 30
OBJECTS = {
    "forward": "hsa/gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_causal_rtna.co",
    "backward": "hsa/gfx942/fmha_v3_bwd/bwd_hd128_bf16_causal_br_a32_rtna_psskddv.co",
}
DIFF = "diff --backend emulator --kernel aiter_v3:gfx942,version=2025 --hdim 128 --seqlen-q 200 --seqlen-k 300 --causal"


def warm_seconds(*words: str | Path) -> float:
    """The time of a command's second run."""
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fmha_ref", *words], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> int:
    """Print each ratio, and return 1 if one misses the target."""
    worst = 0.0
    for direction, file in OBJECTS.items():
        with tempfile.TemporaryDirectory() as head:
            shutil.copytree(wheel_aiter() / "hsa", Path(head, "hsa"))
            with Path(head, file).open("ab") as stream:
                stream.write(b"rebuilt")
            review = warm_seconds("review", wheel_aiter(), head)
        diff = warm_seconds(*DIFF.split(), "--pass", direction)
        print(f"{direction}: review {review:.0f} s, diff {diff:.1f} s, ratio {review / diff:.0f} (target {TARGET})")
        worst = max(worst, review / diff)
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
