import pytest

from tests.gpu.emulator_support import needs_decoder


@pytest.fixture(autouse=True)
def _extra():
    needs_decoder("gfx942")
