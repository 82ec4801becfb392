"""The exact bits and addresses that a fused attention kernel should produce, on any CPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmha_ref.api.attention import backward, forward
    from fmha_ref.api.checks import assert_matches, check, dispatch, load, sanitize, trace
    from fmha_ref.api.comparing import compare
    from fmha_ref.api.loaded import Loaded
    from fmha_ref.api.result import Result
    from fmha_ref.atomics.report import Finding, MemoryReport
    from fmha_ref.emulation.block import emulate
    from fmha_ref.emulation.record import Emulation
    from fmha_ref.families.evidence import Evidence
    from fmha_ref.gpu.arguments import Out
    from fmha_ref.gpu.launch import Launched, launch
    from fmha_ref.problem.errors import BadInput, FaultyKernel, FmhaError, NoKernel, NotModelled, Unavailable
    from fmha_ref.verify.difference import Difference
    from fmha_ref.verify.report.text import Verification
    from fmha_ref.verify.trace import Trace

__version__ = "0.3.0"
__all__ = [
    "BadInput",
    "Difference",
    "Emulation",
    "Evidence",
    "FaultyKernel",
    "Finding",
    "FmhaError",
    "Launched",
    "Loaded",
    "MemoryReport",
    "NoKernel",
    "NotModelled",
    "Out",
    "Result",
    "Trace",
    "Unavailable",
    "Verification",
    "assert_matches",
    "backward",
    "check",
    "compare",
    "dispatch",
    "emulate",
    "forward",
    "launch",
    "load",
    "sanitize",
    "trace",
]

# Imported on first use, so that `--help` and the pytest plugin do not load numba.
_HOMES = {
    "api.attention": ("forward", "backward"),
    "api.checks": ("check", "assert_matches", "sanitize", "trace", "load", "dispatch"),
    "api.comparing": ("compare",),
    "api.loaded": ("Loaded",),
    "api.result": ("Result",),
    "atomics.report": ("Finding", "MemoryReport"),
    "emulation.block": ("emulate",),
    "emulation.record": ("Emulation",),
    "gpu.arguments": ("Out",),
    "gpu.launch": ("Launched", "launch"),
    "families.evidence": ("Evidence",),
    "problem.errors": ("FmhaError", "BadInput", "FaultyKernel", "NoKernel", "NotModelled", "Unavailable"),
    "verify.difference": ("Difference",),
    "verify.trace": ("Trace",),
    "verify.report.text": ("Verification",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"fmha_ref.{module}"), name)
    if name in ("mx", "parts"):
        return importlib.import_module(f"fmha_ref.{name}")
    raise AttributeError(f"module 'fmha_ref' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
