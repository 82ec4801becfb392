import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fmha_ref.arith.float_mode import ieee_mode, is_ieee
from fmha_ref.arith.special import SM90
from fmha_ref.problem.errors import Unavailable
from tests.support import words


def subnormal_result():
    return words(SM90.exp2(np.float32([-140])))[0]


def on_a_flushing_thread(function):
    torch = pytest.importorskip("torch")

    def run():
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU has no flush mode")
        function()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


def test_the_default_mode_is_left_alone():
    with ieee_mode():
        assert is_ieee() and subnormal_result() == 512


def test_flushing_is_cleared_and_given_back_even_after_an_error():
    def check():
        assert not is_ieee() and subnormal_result() == 0
        with pytest.raises(KeyError), ieee_mode():
            assert is_ieee() and subnormal_result() == 512
            raise KeyError
        assert not is_ieee()

    on_a_flushing_thread(check)


def test_a_mode_that_cannot_be_cleared_is_an_error(monkeypatch):
    def check():
        monkeypatch.setattr(ctypes, "CDLL", lambda name: object())
        with pytest.raises(Unavailable, match="set_flush_denormal"), ieee_mode():
            pass

    on_a_flushing_thread(check)
