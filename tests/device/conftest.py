import pytest

import fmha_ref
from tests.gpu.emulator_support import needs_decoder


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.kernels), pytest.param("real", marks=pytest.mark.gpu)]
)
def gpu(request):
    """Within the test, `device="cuda"` is the emulator, which must find no stray access, or a real GPU."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton", reason="needs the device extra")
    if request.param == "real":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield
        return
    needs_decoder("gfx942")
    with fmha_ref.emulate("gfx942") as emulation:
        yield
    assert not [fault for launch in emulation.launches for fault in launch.memory.faults]
