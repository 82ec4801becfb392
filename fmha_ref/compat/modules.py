"""Puts another package under a name in `sys.modules` for a while."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def replaced_package(name: str) -> Iterator[None]:
    """The block starts without this package and its modules, and at its end they are back as they were.

    `mock.patch.dict` would also unload every other module that the block imports, which numpy and torch do not survive.
    """
    original = _unload(name)
    try:
        yield
    finally:
        _unload(name)
        sys.modules.update(original)


def _unload(package: str) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}
