"""Orders of the atomic adds that `legal` must pass, and inputs on which their rounding errors go together."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.backends.interface import Settings, kernel_of, run
from fmha_ref.backends.model import execute
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import Values
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.access import Write
from fmha_ref.verify.legal.addends import UNEXPLAINED
from fmha_ref.verify.legal.orders import Orders
from fmha_ref.workflows.recipe import Recipe


def _ramp(x: np.ndarray) -> np.ndarray:
    """From 0 to 1 along the rows."""
    return np.linspace(0, 1, x.shape[1], dtype=np.float32)[None, :, None, None]


def _first_row(x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x[:, :1], x.shape)


def _first_column(x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x[..., :1], x.shape)


def _repeated(x: np.ndarray) -> np.ndarray:
    """Every key tile is like every other."""
    return x[:, np.arange(x.shape[1]) % 64]


def _with_sink(x: np.ndarray) -> np.ndarray:
    return np.where(_ramp(x) == 0, x + 1, x)


INPUTS: dict[str, dict[str, Callable[[np.ndarray], np.ndarray]]] = {
    "as drawn": {},
    "positive": dict.fromkeys(("q", "k", "v", "do"), abs),
    "equal rows": {"q": _first_row, "do": _first_row},
    "equal rows and columns": {"q": _first_row, "do": _first_row, "k": _first_column},
    "nearly equal rows and columns": {
        "q": lambda x: _first_row(x) + x / 256,
        "do": lambda x: _first_row(x) + x / 256,
        "k": lambda x: _first_column(x) + x / 256,
    },
    "equal key tiles": {"k": _repeated, "v": _repeated},
    "keys with an offset": {"k": lambda x: x + 8},
    "values that rise along the keys": {"k": lambda x: x + 2, "v": lambda x: x + 8 * _ramp(x), "do": abs},
    "keys that fade": {"q": lambda x: x + 1, "k": lambda x: x - _ramp(x)},
    "one key takes most weight": {"q": lambda x: x + 0.8, "k": _with_sink},
    "tiny gradients": {"do": lambda x: x * 2.0**-14},
}


def backward_case(kernel: str, problem: Problem, kind: str = "as drawn", values: Values = "normal") -> Case:
    """In batch mode, with its inputs changed as `INPUTS` says. O and LSE are CK's, which has a forward for each."""
    case = Recipe(problem, "both", "ck_tile:gfx942", values=values).case()
    tensors = dict(case.tensors)
    for name, change in INPUTS[kind].items():
        tensors[name] = change(widen(tensors[name])).astype(tensors[name].dtype, order="C")
    forward = run(replace(case, pass_="forward", tensors=tensors), settings=Settings(threads=1)).outputs
    return replace(case, kernel=kernel, pass_="backward", tensors=tensors | forward)


class Recording:
    """The addends of one run of the model on one sequence, from which many dumps can be made and judged."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.writes: list[Write] = []
        result = execute(kernel_of(case), case, Settings(threads=1), watchers=[self._keep])
        self.outputs: Tensors = result.outputs
        self.kernel = result.kernel.backward
        self.add = self.kernel.unordered_add
        _, rows, heads, width = self.outputs["dq"].shape
        tiles = sum(len(write.heads) for write in self.writes) // heads
        self.addends = np.zeros((tiles, rows, heads, width), self.add.format.dtype)
        for index, write in enumerate(self.writes):
            top = write.box.top
            for (_, head), part in zip(write.heads.members, write.values[:, : max(rows - top, 0), :width], strict=True):
                self.addends[index % tiles, top : top + len(part), head] = part

    def _keep(self, write: Write) -> None:
        if write.add:
            self.writes.append(write._replace(values=write.values.copy()))

    def orders(self, seed: int) -> Iterator[tuple[str, np.ndarray]]:
        """Each order's name, and the sums that it gives."""
        rng = np.random.default_rng(seed)
        tiles, rows, heads, _ = self.addends.shape
        tile = np.arange(tiles)[:, None, None, None]
        values = widen(self.addends)
        block = np.arange(rows) // 16
        arrivals = {
            "descending": -tile,
            "rotated": (tile + rng.integers(1, tiles)) % tiles,
            "eight dies in turn": tile % 8,
            "nearly ascending": tile + 3 * rng.random((tiles, rows, heads, 1)),
            "shuffled": rng.random((tiles, 1, 1, 1)),
            "shuffled for each 16 rows": rng.random((tiles, rows, heads, 1))[:, block],
            "up or down for each 16 rows": tile * rng.choice([-1, 1], (1, rows, heads, 1))[:, block],
            "shuffled for each row": rng.random((tiles, rows, heads, 1)),
            "shuffled for each element": rng.random(values.shape),
            "by value": values,
            "largest first": -abs(values),
            "smallest first": abs(values),
        }
        for name, arrival in arrivals.items():
            total = np.zeros_like(self.addends[0])
            for addend in np.take_along_axis(self.addends, arrival.argsort(axis=0, kind="stable"), axis=0):
                total = self.add.add(total, addend)
            yield name, widen(total)[None]

    def unexplained(self, total: np.ndarray) -> int:
        """How many elements fail in a dump of these sums: its dq_acc, or its dq if the kernel has none."""
        name = "dq_acc" if "dq_acc" in self.outputs else "dq"
        got = total.astype(self.add.format.dtype).astype(self.outputs[name].dtype)
        orders = Orders(self.kernel, self.add, replace(self.case, tensors=self.case.inputs | {name: got}))
        for write in self.writes:
            orders(write)
        methods = orders.explained(self.outputs)[name]
        return int(((methods == UNEXPLAINED) & (got != self.outputs[name])).sum())
