"""The support table, from what each family resolves: `python -m fmha_ref.workflows.support > docs/support.md`."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from fmha_ref.families.aiter.v3.support import UNMODELLED
from fmha_ref.families.kernel import Direction, Kernel, directions
from fmha_ref.families.registry import resolve
from fmha_ref.gpu.emulator.instruction_sets import EMULATED
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import make_problem

_CK_ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250")
_AITER_ARCHS = ("gfx942", "gfx950", "gfx1250")
_ARCHS = {"ck_tile": _CK_ARCHS, "rocm_ck": _CK_ARCHS[:2], "aiter_v3": _AITER_ARCHS}
SPECS = [
    "flash_attn_2:sm90",
    *(f"{family}:{arch},version={year}" for family, archs in _ARCHS.items() for arch in archs for year in (2025, 2026)),
]
_CAUSAL = {"mask": "bottom_right"}
FEATURES: dict[str, dict[str, Any]] = {
    "bf16": {"dtype": "bf16"},
    "fp16": {"dtype": "fp16"},
    "fp8": {"dtype": "fp8", "hdim": 128},
    "mxfp8": {"dtype": "mxfp8"},
    "mxfp4": {"dtype": "mxfp4"},
    "causal": _CAUSAL,
    "window": {**_CAUSAL, "window": (64, 0)},
    "group mode": {"seqlen_q": [256, 128]},
    "bias": {"bias": True},
    "ALiBi": {"alibi": True},
    "soft cap": {"softcap": 30},
    "dropout": {"dropout_p": 0.1},
    "sink tokens": {**_CAUSAL, "window": (64, 0), "sink_tokens": 4},
    "sink logits": {"sink_logits": True},
    "d128": {"hdim": 128},
    "d256": {"hdim": 256},
    "192/128": {"hdim": 192, "hdim_v": 128},
    "split-KV": {"spec": ",splits=2"},
    "deterministic": {"deterministic": True},
}
_ONLY_IN = {"split-KV": "forward", "deterministic": "backward"}

_INTRODUCTION = """\
# Support and evidence

<!-- Generated: python -m fmha_ref.workflows.support > docs/support.md -->

Every result says how far it can be trusted, on two axes. A level is claimed only where a test in this repository holds
it. **No part of fmha-ref has run on an AMD GPU.**

| Axis | Level | Meaning |
|---|---|---|
| Operation order | `hardware` | Equals recorded outputs of the real kernel on a GPU |
| | `machine_code` | Equals the real code object on an emulator |
| | `source` | Written from upstream's source only |
| Instruction arithmetic | `measured` | Every instruction equals captures from that GPU |
| | `assumed` | At least one is not held to such captures here; the result names which |

The emulator shares its arithmetic with the models, so their agreement says nothing about the second axis. AMD's
[matrix cores](matrix-cores.md) and [special functions](arithmetic.md) equal third parties' captures where those exist.
[`calibrate`](calibration.md) raises them to `measured` on your own GPU.

## Kernels

Each feature is resolved alone, with 256 rows and keys, at head dim 64 or else 128 (fp8: 128), in bf16 or else fp16. A
combination or another shape may have another level, and its result says so. What is not listed has no kernel, or is
refused by name. The family `aiter` resolves to a row of `aiter_v3` or `ck_tile`.

`model` reaches every row. `emulator` and `hip` take 2025's kernels from PyPI; a starred backend needs
[your own checkout](real-kernels.md).

| Kernel | Pass | Operation order | Arithmetic | Other backends |
|---|---|---|---|---|"""


def _probe(spec: str, direction: Direction, options: dict[str, Any]) -> Kernel | None:
    options = {"seqlen_q": 256, **options}
    spec += options.pop("spec", "")
    for hdim, dtype in product((64, 128), ("bf16", "fp16")):
        try:
            return resolve(spec, make_problem(**{"hdim": hdim, "dtype": dtype, **options}), direction)
        except FmhaError:
            continue
    return None


def _backends(spec: str) -> str:
    family, arch = spec.split(",")[0].split(":")
    if family == "flash_attn_2":
        return "torch"
    star = "\\*" * spec.endswith("2026")
    return ", ".join([f"emulator{star}"] * (arch in EMULATED) + [f"hip{star}"] + ["torch"] * (family != "rocm_ck"))


def _rows(spec: str) -> Iterator[str]:
    for direction in directions("backward" if spec.startswith("rocm_ck") else "both"):
        levels: dict[str, list[str]] = {"hardware": [], "machine_code": [], "source": []}
        arithmetic = set()
        for name, options in FEATURES.items():
            if _ONLY_IN.get(name, direction) == direction and (kernel := _probe(spec, direction, options)):
                levels[kernel.evidence.order].append(name)
                arithmetic.add(f"`{kernel.evidence.arithmetic}`")
        if order := "<br>".join(f"`{level}`: {', '.join(names)}" for level, names in levels.items() if names):
            yield f"| `{spec}` | {direction} | {order} | {', '.join(sorted(arithmetic))} | {_backends(spec)} |"


def support_page() -> str:
    lines = [_INTRODUCTION, *(row for spec in SPECS for row in _rows(spec))]
    lines += ["", "## AITER objects without a model", "", "| Version | Under `hsa/` | Why |", "|---|---|---|"]
    return "\n".join(lines + [f"| {gap.version} | `{gap.objects}` | {gap.reason} |" for gap in UNMODELLED]) + "\n"


if __name__ == "__main__":
    print(support_page(), end="")
