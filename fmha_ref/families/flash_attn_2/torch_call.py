"""Calls the `flash_attn` package or PyTorch's own operators: FlashAttention-2 on CUDA, and CK Tile on ROCm.

Source: flash_attn/flash_attn_interface.py at each tag from v2.6.0, and at 0251105a2f.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from fmha_ref.families.flash_attn_2.torch_keywords import call_function, keyword_values
from fmha_ref.families.registry import dispatch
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

# By direction and group mode, the function that `flash_attn_func` or `flash_attn_varlen_func` calls.
FUNCTIONS = {
    ("forward", False): "_flash_attn_forward",
    ("backward", False): "_flash_attn_backward",
    ("forward", True): "_flash_attn_varlen_forward",
    ("backward", True): "_flash_attn_varlen_backward",
}
AITER_SOURCE = "AMD's AITER comes from github.com/ROCm/aiter. The package called aiter on PyPI is unrelated"

# PyTorch has pinned AITER 9a469a608b, two weeks after this tag, and a CK of the same month (pytorch/pytorch#172592).
_PYTORCH_AITER = "0.1.10"


class FlashAttnLibrary:
    """The `flash_attn` package."""

    def __init__(self) -> None:
        self.module = import_library("flash_attn.flash_attn_interface")
        version = import_library("flash_attn").__version__
        self.title = f"flash_attn {version}"
        self.numbers = version_numbers(version)[:3]
        self.ck_release = "flash-attn-main" if self.numbers > (2, 8, 3) else "flash-attn-2.8.3"
        if getattr(self.module, "USE_TRITON_ROCM", False):
            raise NotModelled("this flash_attn runs Triton kernels, which are not modelled")

    def default_spec(self, arch: str, family: str | None) -> Spec:
        """On ROCm, the package's version decides the release of CK and its rounding."""
        if not torch.version.hip:
            return Spec(held_family(self.title, family, "flash_attn_2"), arch)
        spec = Spec(held_family(self.title, family, "ck_tile"), arch)
        cast = "nearest_even" if self.numbers >= (2, 7, 0) else "truncate"  # Earlier builds leave CK's default.
        return spec.with_options(version=self.ck_release, bf16_cast=cast)

    def notes(self, spec: Spec, problem: Problem) -> list[str]:
        """On CUDA, the package is compiled with other flags than the model's kernel."""
        if not torch.version.hip:
            return ["The model is of PyTorch's build; this one's fusing differs."]
        notes = one_row_notes(problem)
        if self.numbers < (2, 8, 3):
            notes += guessed_release_notes(spec, self.ck_release, f"The CK of {self.title} is older than any modelled")
        elif self.numbers > (2, 8, 3):
            notes += guessed_release_notes(spec, self.ck_release, f"{self.title} does not say which CK it has")
        return notes

    def run(self, call: LibraryCall) -> DeviceTensors:
        """Call the function that `flash_attn_func` or `flash_attn_varlen_func` would."""
        function = FUNCTIONS[call.direction, call.problem.varlen]
        if torch.version.hip and call.problem.varlen and self.numbers < (2, 7, 0):
            return self._run_with_padded_lse(function, call)
        return call_function(self.module, function, call, {})

    def _run_with_padded_lse(self, function: str, call: LibraryCall) -> DeviceTensors:
        """In group mode, the ROCm build of 2.6 keeps LSE and D as [batch, heads, max_seqlen_q]."""
        lengths = call.problem.seqlens_q
        if call.direction == "backward":
            sequences = call.inputs["lse"].split(lengths, dim=-1)
            padded = [torch.nn.functional.pad(x, (0, call.problem.host_seqlen_q - x.shape[-1])) for x in sequences]
            call = replace(call, inputs=call.inputs | {"lse": torch.stack(padded)})
        outputs = call_function(self.module, function, call, {})
        for name in ("lse", "d"):
            if name in outputs and outputs[name].ndim == 3:
                rows = [x[:, :length] for x, length in zip(outputs[name], lengths, strict=True)]
                outputs[name] = torch.cat(rows, dim=-1)
        return outputs


class PyTorchLibrary:
    """PyTorch's two flash attention operators. On ROCm they run CK's and AITER's kernels, if it is built with CK."""

    def __init__(self) -> None:
        self.title = f"PyTorch {torch.__version__}"
        if torch.version.hip and not getattr(torch.backends.cuda, "is_ck_sdpa_available", bool)():
            reason = "this PyTorch has AOTriton's kernels only, which are not modelled"
            raise NotModelled(f"{reason}. Use flash-attn or AITER. {AITER_SOURCE}")

    def default_spec(self, arch: str, family: str | None) -> Spec:
        """On ROCm, `aiter` with `host=pytorch` picks between the other two families as PyTorch does."""
        if not torch.version.hip:
            return Spec(held_family(self.title, family, "flash_attn_2"), arch)
        ck_build = {"optdim": "32+64+128+256"}
        options = {
            "aiter": {"version": _PYTORCH_AITER, "host": "pytorch", **ck_build},
            "ck_tile": {"version": f"aiter-{_PYTORCH_AITER}", **ck_build},
            "aiter_v3": {"version": _PYTORCH_AITER, "bf16_cast": "nearest_away"},
        }
        family = held_family(self.title, family, *options)
        return Spec(family, arch, options[family])

    def notes(self, spec: Spec, problem: Problem) -> list[str]:
        """On CUDA, this is the very kernel that is modelled."""
        if not torch.version.hip:
            return []
        guess = self.default_spec(spec.arch, spec.family).options["version"]
        notes = guessed_release_notes(spec, guess, f"{self.title} does not say which CK and AITER it has")
        return notes if spec.family == "aiter" else [*notes, *one_row_notes(problem)]

    def run(self, call: LibraryCall) -> DeviceTensors:
        """The backward takes the forward's generator state, so the forward runs in either case."""
        problem = call.problem
        if lost := sorted(problem.features - {"varlen"}):
            raise NotModelled(f"the torch backend does not call PyTorch's own kernels with {' or '.join(lost)}")
        if "lse" not in call.inputs.keys() | call.outputs:
            raise NotModelled("PyTorch's forward always stores LSE, so it cannot be given lse=false")
        if torch.version.hip:
            _check_pytorch_takes_the_spec(call)
        tensors = dict(call.inputs)
        if padding := -problem.hdim_q % 8:  # as scaled_dot_product_attention pads
            tensors |= {name: torch.nn.functional.pad(x, (0, padding)) for name, x in tensors.items() if name != "lse"}
        values = keyword_values(problem, tensors)
        qkv = [tensors[name] for name in "qkv"]
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "dropout_p", "causal")
        shared = [values[name] for name in names]
        scale = problem.softmax_scale
        with _operator_mode(problem.deterministic):
            o, lse, *state, _ = torch.ops.aten._flash_attention_forward(*qkv, *shared, False, scale=scale)
            if call.direction == "forward":
                return {"o": o[..., : problem.hdim_v], "lse": lse}
            saved = [tensors[name].contiguous() for name in ("o", "lse")]
            gradients = torch.ops.aten._flash_attention_backward(
                tensors["do"], *qkv, *saved, *shared, *state, scale=scale
            )
        return {name: x[..., : problem.hdim_q] for name, x in zip(("dq", "dk", "dv"), gradients, strict=True)}


def _check_pytorch_takes_the_spec(call: LibraryCall) -> None:
    """Refuse a spec whose family or arguments are not those of the kernel that PyTorch picks."""
    spec = call.spec
    version = spec.options["version"] if spec.family != "ck_tile" else _PYTORCH_AITER
    own = Spec("aiter", spec.arch, {"version": version, "host": "pytorch"})
    choice = dispatch(own, call.problem, call.direction)[call.direction]
    takes_assembly = all(refusal.candidate != "aiter_v3" for refusal in choice.refused)
    family = "aiter_v3" if takes_assembly else "ck_tile"
    if spec.family != family and spec.options.get("host") != "pytorch":
        raise BadInput(f"PyTorch runs {family} for this {call.direction}; use --kernel aiter:{spec.arch},host=pytorch")
    cast = call.options.get("v3_bf16_cast", call.options.get("bf16_cast"))
    if takes_assembly and (cast != "nearest_away" or str(call.options["atomic_bits"]) != "32"):
        raise NotModelled("PyTorch calls AITER's assembly only with atomic_bits=32 and the rounding nearest_away")


@contextlib.contextmanager
def _operator_mode(deterministic: bool) -> Iterator[None]:
    """PyTorch's operators read these two choices from global state."""
    with contextlib.ExitStack() as undo:
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, was_deterministic, warn_only=warn_only)
        torch.use_deterministic_algorithms(deterministic)
        if torch.version.hip:
            prefer = torch.backends.cuda.preferred_rocm_fa_library
            undo.callback(prefer, prefer())
            prefer("ck")
        yield


def one_row_notes(problem: Problem) -> list[str]:
    """What the libraries' hosts change in a call, and the families of bare kernels do not."""
    if problem.host_seqlen_q != 1:
        return []
    return ["With one query row the library drops a causal mask and turns a GQA group into rows; the model does not."]
