"""Calls the installed `aiter` package, which holds the families `aiter`, `aiter_v3` and `ck_tile`.

Source: aiter/ops/mha.py in each release of releases.py.
"""

import inspect
from typing import NamedTuple

from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.families.aiter.releases import RELEASES, AiterRelease
from fmha_ref.families.flash_attn_2.torch_call import BACKWARD, FORWARD, VARLEN, call_function, one_row_notes
from fmha_ref.families.spec import Spec
from fmha_ref.families.torch_library import DeviceTensors, LibraryCall, held_family, import_library
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem


class AiterFunction(NamedTuple):
    """A function of aiter.ops.mha, and the keywords that it is given."""

    name: str
    always: str
    newer: str = ""  # those that came with sinks and descales

    def keywords(self, release: AiterRelease) -> list[str]:
        """The keywords that it takes in this release."""
        return self.always.split() + (self.newer.split() if release.takes_sink_ptr else [])


_PADDED = "cu_seqlens_q_padded cu_seqlens_k_padded"
_DESCALES = "q_descale k_descale v_descale"
_V3 = "is_v3_atomic_fp32 how_v3_bf16_cvt"
_VARLEN_FORWARD = f"{VARLEN} min_seqlen_q logits_soft_cap"
_OP_FORWARD = f"{FORWARD} is_causal return_softmax_lse return_dropout_randval"
_LAYER_FORWARD = f"{FORWARD} causal bias return_lse return_softmax how_v3_bf16_cvt"
_NEWER_FORWARD = f"sink_size sink_ptr {_DESCALES}"
_NEWER_BACKWARD = "sink d_sink"

# For each family: the forward and the backward in batch mode, then the same in group mode.
FUNCTIONS = {
    "aiter": (  # what flash_attn_func calls; these pick between the next two
        AiterFunction("_flash_attn_forward", _LAYER_FORWARD, f"{_NEWER_FORWARD} num_splits"),
        AiterFunction("_flash_attn_backward", f"{BACKWARD} causal bias dbias {_V3}", _NEWER_BACKWARD),
        AiterFunction("_flash_attn_varlen_forward", f"{_LAYER_FORWARD} {_VARLEN_FORWARD} {_PADDED}", _NEWER_FORWARD),
        AiterFunction("_flash_attn_varlen_backward", f"{BACKWARD} causal {_V3} {VARLEN} {_PADDED}", _NEWER_BACKWARD),
    ),
    "aiter_v3": (
        AiterFunction("fmha_v3_fwd", f"{_OP_FORWARD} how_v3_bf16_cvt", _DESCALES),
        AiterFunction("fmha_v3_bwd", f"{BACKWARD} is_causal {_V3}"),
        AiterFunction(
            "fmha_v3_varlen_fwd", f"{_OP_FORWARD} how_v3_bf16_cvt {_VARLEN_FORWARD}", f"{_DESCALES} {_PADDED}"
        ),
        AiterFunction("fmha_v3_varlen_bwd", f"{BACKWARD} is_causal {_V3} {VARLEN} {_PADDED}"),
    ),
    "ck_tile": (
        AiterFunction("mha_fwd", f"{_OP_FORWARD} bias", _NEWER_FORWARD),
        AiterFunction("mha_bwd", f"{BACKWARD} is_causal bias dbias", _NEWER_BACKWARD),
        AiterFunction("mha_varlen_fwd", f"{_OP_FORWARD} bias {_VARLEN_FORWARD} {_PADDED}", _NEWER_FORWARD),
        AiterFunction("mha_varlen_bwd", f"{BACKWARD} is_causal {VARLEN} {_PADDED}", _NEWER_BACKWARD),
    ),
}


class AiterLibrary:
    """The `aiter` package. Its release is told from the signature of its forward."""

    title = "aiter"

    def __init__(self) -> None:
        self.module = import_library("aiter.ops.mha")
        has_sinks = "sink_size" in inspect.signature(self.module._flash_attn_forward).parameters
        self.release = next(each for each in RELEASES.values() if each.takes_sink_ptr == has_sinks)

    def default_spec(self, arch: str, family: str | None) -> Spec:
        """The installed package fixes the release."""
        family = held_family(self.title, family, *FUNCTIONS)
        version = self.release.ck.name if family == "ck_tile" else self.release.name
        return Spec(family, arch).with_options(version=version)

    def notes(self, spec: Spec, problem: Problem) -> list[str]:
        """Only the family `aiter` models what the host changes in a call."""
        return [] if spec.family == "aiter" else one_row_notes(problem)

    def run(self, call: LibraryCall) -> DeviceTensors:
        """Call the function that stands for the spec's family."""
        options = call.options
        if options.get("dispatch") == "forced":
            raise NotModelled("aiter's own dispatcher cannot be forced; the hip backend runs dispatch=forced")
        family = call.spec.family
        if (family, call.spec.arch, call.direction) == ("aiter_v3", "gfx1250", "forward"):
            family = "aiter"  # fmha_v3_fwd has no gfx1250 kernels
        function = FUNCTIONS[family][2 * call.problem.varlen + (call.direction == "backward")]
        cast = options.get("v3_bf16_cast", options.get("bf16_cast", "nearest_even"))
        extra = {
            "how_v3_bf16_cvt": next(number for number, name in V3_CASTS.items() if name == cast),
            "is_v3_atomic_fp32": str(options.get("atomic_bits", 32)) == "32",
            "num_splits": call.spec.integer("num_splits", 0, least=0),
        }
        return call_function(self.module, function.name, function.keywords(self.release), call, extra)
