"""What `forward` and `backward` return."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.interface import Run
from fmha_ref.files.case_file import write_case
from fmha_ref.kernels.evidence import Evidence
from fmha_ref.problem.case import Case
from fmha_ref.verify.quantisation import ErrorSplit, split_error


class Result:
    """Each output is an attribute (`o`, `lse`, `dq`, `dk`, `dv`, `d`, `dq_acc`, ...), in the kind of array given."""

    def __init__(self, run: Run, convert: Callable[[np.ndarray], Any], unquantised: Case | None = None) -> None:
        self._run, self._unquantised = run, unquantised
        self.tensors: dict[str, Any] = {name: convert(x) for name, x in run.outputs.items()}
        self.backend: str = run.backend
        self.kernel: str | None = str(run.kernel) if run.kernel else None  # the resolved spec
        self.evidence: Evidence | None = run.evidence
        self.p_cast = run.p_cast
        self.notes: tuple[str, ...] = (*run.case.notes, *run.notes)

    def __getattr__(self, name: str) -> Any:
        tensors = vars(self).get("tensors", {})
        if name not in tensors:
            raise AttributeError(f"this result has no {name}; its tensors are {', '.join(tensors)}")
        return tensors[name]

    def __repr__(self) -> str:
        return f"Result({', '.join(self.tensors)}; backend={self.backend}; kernel={self.kernel})"

    @property
    def memory(self) -> MemoryReport | None:
        """None for a backend that cannot see addresses."""
        return self._run.memory

    @cached_property
    def error(self) -> ErrorSplit | None:
        """After `forward(..., quantise=...)`: O's error against float64, by cause."""
        return split_error(self._unquantised, self._run) if self._unquantised else None

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the inputs, the outputs and the resolved spec as a case file."""
        write_case(os.fspath(path), self._run.recording(), overwrite=overwrite)
