"""`pytest --fmha-drop-in`: the whole session runs with drop-ins in place of the real libraries."""

import os
from argparse import Namespace
from contextlib import ExitStack

import pytest

from fmha_ref.families.registry import whole_spec
from fmha_ref.problem.errors import BadInput, FmhaError

_INSTALLED = pytest.StashKey[bool]()


def install_drop_ins(config: pytest.Config, options: Namespace) -> None:
    """They stay until the session ends. The first test path says which checkout the tests belong to."""
    if config.stash.get(_INSTALLED, False):
        return
    config.stash[_INSTALLED] = True
    first_path = options.file_or_dir[0].partition("::")[0] if options.file_or_dir else "."
    kernel = options.fmha_kernel or config.getini("fmha_kernel") or os.environ.get("FMHA_REF_KERNEL")
    emulated = options.fmha_emulate
    stack = ExitStack()
    config.add_cleanup(stack.close)
    try:
        from fmha_ref.compat.install import installed

        if kernel and emulated and whole_spec(kernel).arch != emulated:
            raise BadInput(f"the kernel is {kernel}, but --fmha-emulate is {emulated}; they must name one GPU")
        start = config.invocation_params.dir / first_path
        accepts_faulty = "faulty" in options.fmha_accept
        stack.enter_context(installed(options.fmha_drop_in, start, kernel or emulated, accepts_faulty))
    except (FmhaError, ModuleNotFoundError) as error:
        raise pytest.UsageError(f"--fmha-drop-in: {error}") from error
