"""What `forward` and `backward` return."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.interface import Run, kernel_of
from fmha_ref.backends.packed_pools import PackedPools
from fmha_ref.families.evidence import Evidence
from fmha_ref.files.case_file import write_case
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.arrays import Array
from fmha_ref.problem.case import Case
from fmha_ref.problem.sparse import contiguous_copy
from fmha_ref.tiles.threads import copy_into
from fmha_ref.verify.quantisation import ErrorSplit, split_error


class Result:
    """The outputs of one pass, with the kernel that gave them and its memory report.

    Each output is an attribute (`o`, `lse`, `dq`, `dk`, `dv`, `d`, `dq_acc`, ...), numpy or torch as `q` was.
    A result keeps its own copy of the inputs and the outputs, so a later change to an array does not reach `save`.
    """

    def __init__(
        self,
        run: Run,
        convert: Callable[[np.ndarray], Array],
        threads: int,
        unquantised: Case | None = None,
        is_decode: bool = False,  # q had no axis for its one row, so o has none
        packed: PackedPools | None = None,
    ) -> None:
        self._kept_run = run
        self._packed = packed
        self._unquantised = unquantised
        self.tensors: dict[str, Array] = {}
        for name, x in run.outputs.items():
            rows = run.case.rows_held(name, x)
            copy = copy_into(np.empty(x.shape, x.dtype), x, threads) if rows is None else contiguous_copy(x, rows)
            self.tensors[name] = convert(copy[:, 0] if is_decode and name == "o" else copy)
        self.backend: str = run.backend
        self.kernel: str | None = str(run.kernel) if run.kernel else None  # the resolved spec
        self.evidence: Evidence | None = run.evidence
        self.p_cast = run.p_cast
        self.notes: tuple[str, ...] = (*run.case.notes, *run.notes)

    def __getattr__(self, name: str) -> Array:
        tensors = vars(self).get("tensors", {})
        if name not in tensors:
            raise AttributeError(f"this result has no {name}; its tensors are {', '.join(tensors)}")
        return tensors[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tensors]

    def __getstate__(self) -> dict[str, object]:
        """A kernel holds functions, so it is left out and resolved again from its spec."""
        audit = None if self.memory is None else partial(replace, self.memory)
        return vars(self) | {"_kept_run": replace(self._run, kernel=None, audit=audit), "_packed": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self.kernel:
            self._kept_run = replace(self._run, kernel=kernel_of(replace(self._run.case, kernel=self.kernel)))

    def __repr__(self) -> str:
        return f"Result({', '.join(self.tensors)}; backend={self.backend}; kernel={self.kernel})"

    @property
    def _run(self) -> Run:
        if self._packed:
            self._packed.unpack()
        return self._kept_run

    @property
    def memory(self) -> MemoryReport | None:
        """The stray accesses and unwritten outputs of this run. None for a backend that cannot see addresses."""
        return self._run.memory

    @cached_property
    def error(self) -> ErrorSplit | None:
        """After `forward(..., quantise=...)`: O's error against float64, by cause."""
        return split_error(self._unquantised, self._run) if self._unquantised else None

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the inputs, the outputs and the resolved spec as a case file."""
        write_case(path, self._run.recording(), overwrite=overwrite)
