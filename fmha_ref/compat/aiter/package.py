"""Makes `import aiter` give the user's own AITER, with the drop-in in place of its attention functions.

AITER's helpers are plain Python, and load from the checkout as they are. Only the modules that would build a kernel,
ask the GPU or time it are replaced.
"""

import functools
import importlib
import importlib.util
import inspect
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from fmha_ref.arith.gpus import gpu_named
from fmha_ref.compat import aiter as drop_in
from fmha_ref.compat.aiter.functions import spec_of
from fmha_ref.compat.aiter.ops import OPERATORS
from fmha_ref.compat.modules import replaced_package
from fmha_ref.compat.triton_target import triton_targets
from fmha_ref.families.ck.targets import compute_units
from fmha_ref.problem.errors import NotModelled, Unavailable

Function = Callable[..., object]
Decorator = Callable[[Function], Function]

# AITER's __init__.py imports the names of all its operators. These are the modules that attention tests need of them.
_TOP_LEVEL_NAMES_IN = ("aiter.ops.mha", "aiter.ops.quant")


@contextmanager
def as_aiter(start: Path) -> Iterator[None]:
    """The helpers come from the checkout that holds `start`, or else from an installed AITER.

    With neither, `aiter` has only the drop-in's functions.
    """
    with replaced_package("aiter"):
        found = _find_package([start, *start.parents])
        if found is None:
            sys.modules["aiter"] = drop_in
            yield
            return
        with triton_targets(gpu_named(spec_of().arch)):
            try:
                _load(found)
            except ImportError as error:
                raise Unavailable(f"the helpers beside {found.origin} cannot be imported: {error}") from error
            yield


def _find_package(folders: Sequence[Path]) -> ModuleSpec | None:
    """A mere folder of that name, such as the clone itself, is not the package."""
    for found in (PathFinder.find_spec("aiter", list(map(str, folders))), importlib.util.find_spec("aiter")):
        if found and found.origin and found.submodule_search_locations:
            return found
    return None


def _load(found: ModuleSpec) -> None:
    package = importlib.util.module_from_spec(found)  # Its __init__.py, which builds and loads kernels, is not run.
    vars(package).update(logger=_logger(), __getattr__=_top_level_name)
    sys.modules["aiter"] = package
    for name, members in _stand_ins(Path(str(found.origin)).parents[1]).items():
        module = ModuleType(name)
        vars(module).update(members)
        sys.modules[name] = module
        parent, _, own_name = name.rpartition(".")
        setattr(importlib.import_module(parent), own_name, module)

    vars(package)["dtypes"] = importlib.import_module("aiter.utility.dtypes")
    functions = {name: getattr(drop_in, name) for name in drop_in.__all__}
    vars(importlib.import_module("aiter.ops.mha")).update(functions)
    vars(importlib.import_module("aiter.test_common")).update(perftest=_perftest)


def _stand_ins(root: Path) -> dict[str, dict[str, object]]:
    """The members of each module that is replaced."""
    return {
        "aiter.jit.core": {
            "compile_ops": _compile_ops,
            "get_module": _get_module,
            "ENABLE_CK": True,
            "AITER_META_DIR": str(root),
            "AITER_CSRC_DIR": str(root / "csrc"),
            "CK_DIR": str(root / "3rdparty" / "composable_kernel"),
        },
        "aiter.jit.utils.chip_info": {
            "get_gfx": lambda: spec_of().arch,
            "get_gfx_runtime": lambda: spec_of().arch,
            "get_cu_num": lambda: compute_units(spec_of()),
        },
        "aiter.jit.utils.torch_guard": {"torch_compile_guard": lambda *_, **__: lambda function: function},
        "aiter.ops.enum": {name: _CompiledEnum(name) for name in ("ActivationType", "QuantType")},
    }


def _logger() -> logging.Logger:
    """AITER's tests log their results, so these must show."""
    logger = logging.getLogger("aiter")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
    return logger


def _top_level_name(name: str) -> object:
    """`aiter.name`. Its module is imported only now, since the quantisers need Triton."""
    if not name.startswith("_") and importlib.util.find_spec(f"aiter.{name}") is None:
        for module in map(importlib.import_module, _TOP_LEVEL_NAMES_IN):
            if name in vars(module):
                return vars(module)[name]
    raise AttributeError(f"under fmha-ref's drop-in, aiter has no {name}")


def _compile_ops(module: str, fc_name: str | None = None, *_: object, **__: object) -> Decorator:
    """AITER declares each compiled operator with this. A call runs the operator's model, or is refused."""

    def declare(declaration: Function) -> Function:
        name = fc_name or declaration.__name__

        @functools.wraps(declaration)
        def operator(*arguments: object, **keywords: object) -> object:
            if name not in OPERATORS:
                raise NotModelled(f"AITER's {name}, of {module}, is not modelled")
            bound = inspect.signature(declaration).bind(*arguments, **keywords)
            bound.apply_defaults()
            return OPERATORS[name](name, bound.arguments)

        return operator

    return declare


def _get_module(module: str) -> NoReturn:
    raise NotModelled(f"AITER's {module} is compiled code, which is not modelled")


class _CompiledEnum:
    """The helpers import these enums, but attention uses none of their members."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> NoReturn:
        if member.startswith("_"):
            raise AttributeError(member)
        raise NotModelled(f"AITER's {self._name}.{member} is compiled code, which is not modelled")


def _perftest(*_: object, **__: object) -> Decorator:
    """AITER's own profiles a hundred calls. A model has no time to measure, so this makes one call and gives NaN."""

    def untimed(function: Function) -> Function:
        return lambda *arguments, **keywords: (function(*arguments, **keywords), math.nan)

    return untimed
