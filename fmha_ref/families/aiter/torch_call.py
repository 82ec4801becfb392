"""Calls the installed `aiter` package, which holds the families `aiter`, `aiter_v3` and `ck_tile`.

Source: aiter/ops/mha.py at each tag from v0.1.4.
"""

import contextlib
import importlib
import importlib.metadata

from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.families.aiter.releases import AITER_2025, AITER_2026, NEWEST_TAG, RELEASES, TAGS
from fmha_ref.families.flash_attn_2 import torch_call as flash_attn
from fmha_ref.families.flash_attn_2.torch_keywords import Argument, call_function, parameters_of
from fmha_ref.families.plans import wheel
from fmha_ref.families.spec import Spec
from fmha_ref.families.torch_library import (
    DeviceTensors,
    LibraryCall,
    guessed_release_notes,
    held_family,
    import_library,
    version_numbers,
)
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.problem import Problem

# For each family, its function by direction and group mode. Those of `aiter` pick between the other two.
FUNCTIONS = {
    "aiter": flash_attn.FUNCTIONS,
    "aiter_v3": {
        ("forward", False): "fmha_v3_fwd",
        ("backward", False): "fmha_v3_bwd",
        ("forward", True): "fmha_v3_varlen_fwd",
        ("backward", True): "fmha_v3_varlen_bwd",
    },
    "ck_tile": {
        ("forward", False): "mha_fwd",
        ("backward", False): "mha_bwd",
        ("forward", True): "mha_varlen_fwd",
        ("backward", True): "mha_varlen_bwd",
    },
}
_UNKNOWN_VERSION = (0, 1, 0, 0)  # what a build from sources without their git history calls itself


class AiterLibrary:
    """The `aiter` package."""

    def __init__(self) -> None:
        self.module = import_library("aiter.ops.mha", flash_attn.AITER_SOURCE)
        self.version = _installed_version()
        self.title = f"aiter {self.version}" if self.version else "aiter"
        self.release_name = self._nearest_release()

    def _nearest_release(self) -> str:
        """The value of `version=` for the installed package: its tag, or else the nearest by number."""
        if self.version is None:
            has_sinks = "sink_size" in parameters_of(self.module, "_flash_attn_forward")
            return AITER_2026.name if has_sinks else AITER_2025.name
        numbers = version_numbers(self.version)
        if numbers > version_numbers(NEWEST_TAG):
            return AITER_2026.name
        return next((tag for tag in reversed(TAGS) if version_numbers(tag) <= numbers), next(iter(TAGS)))

    def default_spec(self, arch: str, family: str | None) -> Spec:
        """The installed package fixes the release."""
        family = held_family(self.title, family, *FUNCTIONS)
        if family != "aiter_v3" and not getattr(self.module, "ENABLE_CK", True):
            raise NotModelled(
                "with ENABLE_CK=0, aiter has no CK and its flash_attn_func runs Triton kernels, which are not "
                f"modelled. To check the assembly, give --kernel aiter_v3:{arch}"
            )
        version = RELEASES[self.release_name].ck.name if family == "ck_tile" else self.release_name
        return Spec(family, arch).with_options(version=version)

    def notes(self, spec: Spec, problem: Problem) -> list[str]:
        """Only the family `aiter` models what the host changes in a call."""
        notes = [] if spec.family == "aiter" else flash_attn.one_row_notes(problem)
        if self.version not in TAGS and f"amd-aiter=={self.version}" != wheel.REQUIREMENT:
            release = RELEASES[self.release_name]
            guess = release.ck.name if spec.family == "ck_tile" else release.name
            reason = f"{self.title} is not a modelled release" if self.version else "aiter does not give its version"
            notes += guessed_release_notes(spec, guess, reason)
        return notes

    def run(self, call: LibraryCall) -> DeviceTensors:
        """Call the function that stands for the spec's family."""
        if call.options.get("dispatch") == "forced":
            raise NotModelled("aiter's own dispatcher cannot be forced; the hip backend runs dispatch=forced")
        if call.spec.options.get("host") == "pytorch":
            raise BadInput("host=pytorch is for --library pytorch, and not for aiter's own functions")
        family = call.spec.family
        if (family, call.spec.arch, call.direction) == ("aiter_v3", "gfx1250", "forward"):
            family = "aiter"  # fmha_v3_fwd has no gfx1250 kernels
        function = FUNCTIONS[family][call.direction, call.problem.varlen]
        return call_function(self.module, function, call, _own_arguments(call))


def _installed_version() -> str | None:
    """The version without its local part, such as `+rocm7.2`."""
    version = ""
    with contextlib.suppress(ImportError):
        version = importlib.metadata.version("amd-aiter")
    with contextlib.suppress(ImportError):  # The build writes this module, so it is of the very copy that is imported.
        version = importlib.import_module("aiter._version").__version__
    return version.partition("+")[0] if version_numbers(version) > _UNKNOWN_VERSION else None


def _own_arguments(call: LibraryCall) -> dict[str, Argument]:
    """The arguments that pick among AITER's objects."""
    options = call.options
    option = "bf16_cast" if call.spec.family == "aiter_v3" else "v3_bf16_cast"
    cast = options.get(option, "nearest_even")
    # A forward that has no how_v3_bf16_cvt rounds as it does by default. gfx950's and gfx1250's have one rounding.
    picks_object = option in options and call.spec.arch == "gfx942" and cast != "nearest_away"
    has_16_bit_atomics = str(options.get("atomic_bits", 32)) == "16"
    splits = call.spec.integer("num_splits", 0, least=0)
    return {
        "how_v3_bf16_cvt": Argument(
            next(number for number, name in V3_CASTS.items() if name == cast),
            f"{option}={cast}" if picks_object else "",
        ),
        "is_v3_atomic_fp32": Argument(not has_16_bit_atomics, "atomic_bits=16" if has_16_bit_atomics else ""),
        "num_splits": Argument(splits, f"num_splits={splits}" if splits > 1 and call.direction == "forward" else ""),
    }
