"""The one way in which this package compiles a function.

numba's own disk cache looks only at the file that holds a function, so a caller keeps running an edited callee's old
code. Here the cache folder is named by a hash of that file, of every file of this package that it imports, directly
or not, and of the tables beside them. Stale code is then never found, and copies of the same source share a cache.
"""

import contextlib
import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.typing import Signature

from fmha_ref.arith.turns import TurnTakingCompiler
from fmha_ref.problem.cache import cache_root

Function = TypeVar("Function", bound=Callable[..., object])
Intrinsic = tuple[Signature, Callable[..., object]]
"""What a numba intrinsic returns: its signature, and a function that emits its code."""

_PACKAGE = Path(__file__).resolve().parents[1]
_IMPORT = re.compile(r"from (fmha_ref[\w.]*) import (\([^)]*\)|.*)|import (fmha_ref[\w.]*)")
# Without an explicit fastmath=False, a function first compiled under a fastmath caller stays fused.
_EXACT = {"fastmath": False, "error_model": "numpy"}

on_compile: list[Callable[[str], None]] = []
"""Called with a function's name when the cache lacks it, just before it is compiled."""


@cache
def _source(path: Path) -> bytes:
    return path.read_bytes()


@cache
def _files_of(module: str) -> list[Path]:
    """The file of a module or a package, if there is one."""
    stem = _PACKAGE.parent.joinpath(*module.split("."))
    return [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.exists()]


@cache
def _imports(path: Path) -> frozenset[Path]:
    modules = []
    for source, names, whole in _IMPORT.findall(_source(path).decode("utf-8")):
        modules.append(source or whole)
        if any(file.name == "__init__.py" for file in _files_of(source)):  # a package's names may be modules
            modules += [f"{source}.{name}" for name in re.findall(r"\w+", names)]
    return frozenset(file for module in modules for file in _files_of(module))


@cache
def _tables_in(folder: Path) -> list[Path]:
    return list(folder.glob("tables/*.*"))


@cache
def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.name.encode() + _source(path)).digest()


@cache
def source_key(path: Path) -> str:
    """A hash of everything that can decide the machine code of a function in this file."""
    files = set()
    pending = {path.resolve()}
    while pending:
        files |= pending
        pending = {imported for file in pending for imported in _imports(file)} - files
    files |= {table for folder in {file.parent for file in files} for table in _tables_in(folder)}
    versions = f"{sys.version} {numba.__version__} {llvmlite.__version__} {np.__version__}"
    return hashlib.sha256(versions.encode() + b"".join(map(_digest, sorted(files)))).hexdigest()[:20]


class _Locator(caching._CacheLocator):
    def __init__(self, function: Callable[..., object], path: str) -> None:
        self._py_file = path
        self._line = function.__code__.co_firstlineno
        self._key = source_key(Path(path))

    @classmethod
    def from_function(cls, function: Callable[..., object], path: str) -> "_Locator":
        return cls(function, path)

    def get_cache_path(self) -> str:
        return str(cache_root() / "jit" / f"{Path(self._py_file).stem}-{self._key}")

    def get_source_stamp(self) -> str:
        return self._key

    def get_disambiguator(self) -> str:
        return str(self._line)


class _Impl(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)

    def reduce(self, result: CompileResult) -> tuple[object, ...]:
        """Leave out the environments of callees, which only object mode reads. Each would import its module."""
        *stored, _environments = super().reduce(result)
        return (*stored, ())


class _CheckedFiles(caching.IndexDataCacheFile):
    """numba runs whatever bytes a file holds. Here code is stored with a digest, and with the key that it is for.

    The key guards against two processes that compile for different types or CPUs at once, and pick one file name.
    """

    def save(self, key: object, code: object) -> None:
        data = serialize.dumps((key, code))
        super().save(key, (hashlib.sha256(data).digest(), data))

    def load(self, key: object) -> object:
        stored = super().load(key)
        if stored is None:
            return None
        digest, data = stored
        if hashlib.sha256(data).digest() != digest:
            return None
        stored_key, code = pickle.loads(data)
        return code if stored_key == key else None


class _Cache(caching.FunctionCache):
    """A folder that cannot be read or written costs a compilation, and is no error."""

    _impl_class = _Impl

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        # numba would first import and register all that its compiler can lower. Finished code needs only the runtime.
        rtsys.initialize(context)
        try:
            found = self._load_overload(signature, context)
        except Exception:  # a file cut short raises whatever its reader meets first
            found = None
            with contextlib.suppress(OSError):
                self.flush()
        if found is None:
            for listener in on_compile:
                listener(self._py_func.__name__)
        return found

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


def jit(function: Function) -> Function:
    """Compile on first call, without the GIL or any fast-math, and keep the code on disk."""
    dispatcher = numba.njit(nogil=True, pipeline_class=TurnTakingCompiler, **_EXACT)(function)
    dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """A helper of jitted functions, inlined into each. Called from Python, it compiles in every process."""
    return cast(Function, numba.njit(forceinline=True, **_EXACT)(function))
