"""Real kernels that `generic` describes, each as a function from a problem and its inputs to its outputs."""

import importlib.util
import os
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import fmha_ref
from fmha_ref.problem.arrays import converter_like, to_numpy
from tests.gpu.emulator_support import needs_decoder

torch = pytest.importorskip("torch", reason="needs the torch extra")


@contextmanager
def running_on(arch):
    """An H100 for sm90, and the emulator for the others."""
    if arch == "sm90":
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs an H100")
        yield
    else:
        pytest.importorskip("triton", reason="needs the triton extra")
        needs_decoder(arch)
        with fmha_ref.emulate(arch):
            yield


def dump_from(kernel, case, arch):
    """The case with the outputs of a real kernel."""
    to_torch = converter_like(torch.zeros(1))
    with running_on(arch):
        inputs = {name: to_torch(np.ascontiguousarray(x)).to("cuda") for name, x in case.inputs.items()}
        outputs = {name: to_numpy(name, x.contiguous()).copy() for name, x in kernel(case.problem, inputs).items()}
    return replace(case, tensors=case.inputs | outputs)


def _through_autograd(attend, lse_of, tensors):
    """`attend` takes [batch, heads, rows, hdim], and `lse_of` finds LSE among what it saved for the backward."""
    q, k, v = (tensors[name].transpose(1, 2).contiguous().requires_grad_() for name in "qkv")
    o = attend(q, k, v)
    outputs = {"o": o.detach().transpose(1, 2), "lse": lse_of(o.grad_fn).reshape(*q.shape[:2], -1)[..., : q.shape[2]]}
    o.backward(tensors["do"].transpose(1, 2).contiguous())
    return outputs | {f"d{name}": x.grad.transpose(1, 2) for name, x in zip("qkv", (q, k, v), strict=True)}


def sdpa(problem, tensors, backend=None):
    """PyTorch's own choice, or the named one of its backends."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(q, k, v):
        options = {"is_causal": problem.causal, "scale": problem.softmax_scale, "enable_gqa": problem.group > 1}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, tensors.get("bias"), **options)

    def lse_of(node):
        return node._saved_logsumexp if hasattr(node, "_saved_logsumexp") else node._saved_log_sumexp

    with sdpa_kernel(getattr(SDPBackend, backend)) if backend else nullcontext():
        return _through_autograd(attend, lse_of, tensors)


def folder_named_by(variable, what):
    if variable not in os.environ:
        pytest.skip(f"needs {variable}, {what}")
    return Path(os.environ[variable])


@cache
def _tutorial(arch):
    path = folder_named_by("FMHA_REF_TRITON_TUTORIAL", "the file of Triton's tutorial on fused attention")
    spec = importlib.util.spec_from_file_location(f"tutorial_{arch}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)  # Under pytest it has a single configuration.
    return module


def tutorial(arch, problem, tensors):
    attention = _tutorial(arch).attention
    switches = [False] * (attention.__self__.forward.__code__.co_argcount - 6)  # such as warp_specialize
    return _through_autograd(
        lambda q, k, v: attention(q, k, v, problem.causal, float(str(np.float32(problem.softmax_scale))), *switches),
        lambda node: node.saved_tensors[4],
        tensors,
    )


def aiter_triton(problem, tensors):
    root = folder_named_by("FMHA_REF_AITER_PYTHON", "a folder that holds AITER's Python package")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AITER_TRITON_ONLY", "1")
        patch.syspath_prepend(root)
        from aiter.ops.triton.attention.mha import flash_attn_func

    q, k, v = (tensors[name].clone().requires_grad_() for name in "qkv")
    o, lse = flash_attn_func(q, k, v, causal=problem.causal, return_lse=True)
    o.backward(tensors["do"])
    return {"o": o.detach(), "lse": lse.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}
