"""The GPU of this machine, for tests marked `gpu`."""

import pytest

from fmha_ref.gpu.device.device import Device, open_any_device
from fmha_ref.problem.errors import Unavailable


def real_device(api=None):
    """Or a skip that says why there is none."""
    try:
        return Device(api) if api else open_any_device()
    except Unavailable as error:
        pytest.skip(" ".join(str(error).split()))
