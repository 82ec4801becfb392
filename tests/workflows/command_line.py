"""Running the command line in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from fmha_ref.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def fmha_ref(*words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return Ran(stop.value.code, out.getvalue(), err.getvalue())


def refusal(*words):
    ran = fmha_ref(*words)
    assert ran.status == 2, ran
    return ran.err
