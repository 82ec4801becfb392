"""The drop-ins in place of the real libraries: `installed`, `pytest --fmha-drop-in` and `python -m fmha_ref.compat`."""

import importlib
import math
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

import fmha_ref  # noqa: E402
from fmha_ref.compat import aiter, flash_attn  # noqa: E402
from fmha_ref.compat.install import installed  # noqa: E402

# A checkout in miniature. It has AITER's module names, and fails wherever AITER would need a GPU.
CHECKOUT = {
    "aiter/__init__.py": "raise RuntimeError('this builds kernels')",
    "aiter/jit/utils/chip_info.py": "raise RuntimeError('this asks the GPU')",
    "aiter/utility/dtypes.py": "from ..jit.utils.chip_info import get_gfx_runtime\nARCH = get_gfx_runtime()",
    "aiter/test_common.py": "def perftest(): raise RuntimeError\ndef timed(f, *a): return perftest(n=9)(f)(*a)",
    "aiter/ops/quant.py": "def quantiser(): return 'from the checkout'",
    "aiter/ops/mha.py": """
from ..jit.core import compile_ops

def flash_attn_func(): raise RuntimeError('this runs a kernel')

@compile_ops('module_a', fc_name='mha_fwd')
def mha_fwd(q, k, v, dropout_p=0.0, softmax_scale=None, is_causal=False, window_size_left=-1, window_size_right=-1,
            return_softmax_lse=False, return_dropout_randval=False, block_table=None): ...

@compile_ops('module_b')
def paged(q): ...
""",
    "op_tests/test_it.py": """
import sys, torch, aiter
from aiter import dtypes

def test_it():
    q = torch.ones(1, 9, 1, 32, dtype=torch.bfloat16, device='cuda')
    assert dtypes.ARCH == 'gfx950' and torch.equal(aiter.flash_attn_func(q, q, q), q)

if __name__ == '__main__':
    test_it()
    print(sys.argv[1:])
    aiter.paged(None)
""",
}


@pytest.fixture(autouse=True)
def _no_target(monkeypatch):
    monkeypatch.delenv("FMHA_REF_KERNEL", raising=False)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "aiter"  # as a clone is named
    for name, text in CHECKOUT.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


def test_helpers_come_from_the_checkout_and_attention_from_the_drop_in(checkout):
    with installed(["aiter"], checkout / "op_tests", "gfx950"):
        package = importlib.import_module("aiter")
        assert (package.dtypes.ARCH, package.quantiser()) == ("gfx950", "from the checkout")
        assert package.flash_attn_func is package.ops.mha.flash_attn_func is aiter.flash_attn_func
        calls = []
        _, time = package.test_common.timed(calls.append, "once")
        assert (calls, math.isnan(time)) == (["once"], True)
        with pytest.raises(AttributeError, match="aiter has no gemm"):
            _ = package.gemm
    assert not [name for name in sys.modules if name.partition(".")[0] == "aiter"]


def test_a_compiled_operator_runs_its_model_or_is_refused_by_name(checkout):
    with installed(["aiter"], checkout):
        package = importlib.import_module("aiter")
        q, k, v = torch.randn(3, 1, 9, 1, 32, dtype=torch.bfloat16, device="cuda")
        assert torch.equal(package.mha_fwd(q, k, v, is_causal=True)[0], aiter.flash_attn_func(q, k, v, causal=True))
        with pytest.raises(fmha_ref.NotModelled, match="mha_fwd with block_table"):
            package.mha_fwd(q, k, v, block_table=q)
        with pytest.raises(fmha_ref.NotModelled, match="paged, of module_b"):
            package.paged(q)


def test_triton_names_the_gpu_and_launches_nothing(checkout):
    triton = pytest.importorskip("triton", reason="needs the triton extra")
    with installed(["aiter"], checkout, "gfx950"):
        assert triton.runtime.driver.active.get_current_target().arch == "gfx950"
        with pytest.raises(fmha_ref.NotModelled, match="--fmha-emulate"):
            triton.runtime.driver.active.get_current_device()


def test_a_helper_that_lacks_a_package_is_named(checkout):
    (checkout / "aiter/test_common.py").write_text("import a_missing_package")
    with pytest.raises(fmha_ref.Unavailable, match="a_missing_package"), installed(["aiter"], checkout):
        pass
    assert "aiter" not in sys.modules


def test_only_the_named_libraries_are_replaced_and_only_within_the_block(tmp_path):
    real = torch.nn.functional.scaled_dot_product_attention
    with installed(["flash_attn"], tmp_path):
        assert importlib.import_module("flash_attn") is flash_attn
        assert torch.nn.functional.scaled_dot_product_attention is real
    with installed(["torch"], tmp_path, "flash_attn_2:sm90"), aiter.modelling() as calls:
        assert (torch.cuda.get_device_capability(), torch.version.hip) == ((9, 0), None)
        layer = torch.nn.MultiheadAttention(64, 2, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(9, 1, 64, device="cuda", dtype=torch.bfloat16)
        layer(x, x, x, need_weights=False)[0].sum().backward()
    assert [call.kernel.partition(",")[0] for call in calls] == ["flash_attn_2:sm90"] * 2
    assert torch.nn.functional.scaled_dot_product_attention is real
    assert sys.modules.get("flash_attn") is not flash_attn


def test_an_unknown_library_is_refused(tmp_path):
    with pytest.raises(fmha_ref.BadInput, match="no drop-in for 'xformers'"), installed(["xformers"], tmp_path):
        pass


def test_pytest_runs_a_file_unedited(checkout):
    flags = ("--fmha-drop-in", "aiter", "--fmha-kernel", "gfx950")
    done = python("-m", "pytest", "aiter/op_tests/test_it.py::test_it", *flags, cwd=checkout.parent)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr


def test_a_script_gets_its_own_flags_and_a_refusal_exits_with_2(checkout):
    flags = ("--drop-in", "aiter", "--kernel", "gfx950")
    done = python("-m", "fmha_ref.compat", *flags, "op_tests/test_it.py", "--kernel", "mine", cwd=checkout)
    assert (done.returncode, done.stdout) == (2, "['--kernel', 'mine']\n"), done.stderr
    assert "error: AITER's paged, of module_b, is not modelled" in done.stderr
