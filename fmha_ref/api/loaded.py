"""What `load` returns."""

from dataclasses import replace

import numpy as np

from fmha_ref.problem.arrays import to_numpy
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import input_names, length_tensors


class Loaded:
    """A dump or a case file, with its tensors as numpy arrays under their canonical names and in their logical order.

    Each tensor is an attribute. `forward(x.q, x.k, x.v, kernel=..., **x.options)` runs its problem again.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self.tensors: dict[str, np.ndarray] = case.inputs | case.outputs
        self.problem: Problem = case.problem
        self.kernel: str | None = case.kernel
        self.notes: tuple[str, ...] = (*case.notes, *(f"not used: {each.name}" for each in case.unused))
        if case.lacks_inputs:
            self.notes += ("the inputs are zero in the rows that the chosen heads do not read",)

    def __getattr__(self, name: str) -> np.ndarray:
        tensors: dict[str, np.ndarray] = vars(self).get("tensors", {})
        if name not in tensors:
            raise AttributeError(f"this dump has no {name}; its tensors are {', '.join(tensors)}")
        return tensors[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("tensors", {}):
            self.tensors[name] = to_numpy(name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tensors]

    def __repr__(self) -> str:
        return f"Loaded({', '.join(self.tensors)}; q is {self.q.dtype} {list(self.q.shape)}; kernel={self.kernel})"

    @property
    def options(self) -> dict[str, object]:
        """The keywords with which `forward` and `backward` pose this problem."""
        problem = self.problem
        scalars = {option.name: getattr(problem, option.field) for option in problem.options_in_use}
        masking = {"mask": problem.mask} | ({"window": problem.window} if problem.windowed else {})
        tensors = {name: self.tensors[name] for name in input_names(problem, "forward") if name in self.tensors}
        others = {name: x for name, x in tensors.items() if name not in "qkv"}
        selection = vars(self._case.selection) if self._case.lacks_inputs else {}
        chosen = {name: items for name, items in selection.items() if items is not None}
        return scalars | masking | others | length_tensors(problem) | chosen

    def _as_case(self) -> Case:
        """With any tensor that the user has replaced in `tensors`."""
        return replace(self._case, tensors=self._case.tensors | self.tensors)
