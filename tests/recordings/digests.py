"""Digests of what real kernels gave: the lines of golden/digests/FAMILY.jsonl.

A line holds a seeded problem and a hash of each output. Only a run of the real kernel writes one, and the model never
does. So replaying a line on the model compares the model with that kernel, and needs no compiler and no GPU.
"""

import hashlib
import json
from dataclasses import dataclass, fields, replace

import numpy as np
from filelock import FileLock

from fmha_ref.atomics.report import HAZARDS
from fmha_ref.backends.interface import kernel_of
from fmha_ref.families.spec import Spec
from fmha_ref.problem.cache import cache_root
from fmha_ref.problem.paging import shuffled_paging
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import head_of
from fmha_ref.workflows.recipe import Recipe
from tests.support import GOLDEN

FOLDER = GOLDEN / "digests"


@dataclass(frozen=True)
class Digest:
    recipe: Recipe  # with a resolved spec
    cancelling: bool  # the inputs go through `make_sums_cancel`
    evidence: str  # as in a case file: emulated, or hardware
    outputs: dict[str, str]
    tree: str | None = None  # where the sources came from, unless from the pinned wheel; see trees.py
    findings: dict[str, str] | None = None  # what `findings_of` gave, if the addresses were recorded too
    hidden_rows: bool = False  # the inputs go through `hide_rows`

    @property
    def run(self):
        """What was run, whatever the order in which a line spells the options."""
        inputs = replace(self.recipe, kernel=None)
        return Spec.parse(self.recipe.kernel), inputs, self.cancelling, self.hidden_rows, self.evidence, self.tree

    def case(self):
        case = self.recipe.case()
        if self.cancelling:
            make_sums_cancel(case.problem, case.tensors)
        return hide_rows(case) if self.hidden_rows else case

    def differing(self, case, outputs):
        """The names of the recorded outputs that these do not equal."""
        return [name for name, recorded in self.outputs.items() if hash_of(case, name, outputs[name]) != recorded]

    def line(self):
        recipe = self.recipe
        values = {field.name: getattr(recipe.problem, field.name) for field in fields(Problem)}
        problem = {field.name: values[field.name] for field in fields(Problem) if values[field.name] != field.default}
        if paging := recipe.problem.paging:
            problem["paging"] = {"page_size": paging.page_size, "pages": paging.pages, "v_in_k": paging.v_in_k}
            assert paging == shuffled_paging(recipe.problem.seqlens_k, **problem["paging"]), "a line holds no table"
        inputs = {"problem": problem, "seed": recipe.seed, "values": recipe.values, "cancelling": self.cancelling}
        inputs |= {"hidden_rows": True} if self.hidden_rows else {}
        tree = {"tree": self.tree} if self.tree else {}
        findings = {} if self.findings is None else {"findings": self.findings}
        result = {"evidence": self.evidence, **tree, "outputs": self.outputs, **findings}
        return json.dumps({"kernel": recipe.kernel, "pass": recipe.pass_, **inputs, **result})

    @classmethod
    def parse(cls, line):
        stored = json.loads(line)
        options = {name: tuple(x) if isinstance(x, list) else x for name, x in stored["problem"].items()}
        if "paging" in options:
            options["paging"] = shuffled_paging(options["seqlens_k"], **options["paging"])
        recipe = Recipe(Problem(**options), stored["pass"], stored["kernel"], stored["seed"], stored["values"])
        optional = {name: stored[name] for name in ("tree", "findings", "hidden_rows") if name in stored}
        return cls(recipe, stored["cancelling"], stored["evidence"], stored["outputs"], **optional)


def hash_of(case, name, tensor):
    """Of the rows that belong to a sequence. CPUs and GPUs differ in the NaN that they make, so all count as one."""
    covered = np.broadcast_to(case.selection.covered(case.problem, name, tensor.shape), tensor.shape)
    values = tensor[covered].astype("<f4")
    values[np.isnan(values)] = np.nan
    return hashlib.sha256(values.tobytes()).hexdigest()[:12]


def findings_of(report):
    """The count and a hash of the byte ranges of each fault, and how many writes each buffer dropped.

    Hazards are left out, since only machine code shows them, and misplaced reads, since only the model does.
    """
    found = {" ".join(each.key): str(each.count) for each in report.dropped}
    for fault in report.faults:
        if fault.kind not in (*HAZARDS, "misplaced_read"):
            ranges = hashlib.sha256(json.dumps(fault.ranges).encode()).hexdigest()[:12]
            found[" ".join(fault.key)] = f"{fault.count} {ranges}"
    return found


def read_digests(folder=FOLDER):
    return [Digest.parse(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]


def record(
    recipe, case, outputs, evidence, *, cancelling=False, hidden_rows=False, tree=None, report=None, folder=FOLDER
):
    """Store what a real kernel gave for `case`, which was made from `recipe`. A stored digest must not change."""
    assert evidence in ("emulated", "hardware"), "only a real kernel's outputs are recorded"
    spec = kernel_of(recipe).spec
    hashes = {name: hash_of(case, name, outputs[name]) for name in sorted(outputs)}
    findings = None if report is None else findings_of(report)
    new = Digest(replace(recipe, kernel=str(spec)), cancelling, evidence, hashes, tree, findings, hidden_rows)
    path = folder / f"{spec.family}.jsonl"
    cache_root().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_root() / "digests.lock"):  # the long runs use several processes
        lines = path.read_text().splitlines() if path.exists() else []
        for stored in map(Digest.parse, lines):
            if stored.run == new.run:
                assert stored.outputs == new.outputs, "the real kernel no longer gives what was recorded"
                assert stored.findings in (None, findings), "the real kernel no longer accesses what was recorded"
                return
        path.write_text("".join(f"{line}\n" for line in sorted([*lines, new.line()])))


def hide_rows(case):
    """The case with a bias of -inf at every key of every fifth row."""
    bias = case.tensors["bias"].copy()
    bias[..., ::5, :] = -np.inf
    return replace(case, tensors={**case.tensors, "bias": bias})


def make_sums_cancel(problem, tensors):
    """Rounding to 16 bits hides nearly every float32 error, so make O, dK and dV of such errors alone.

    The second half of the summed rows repeats the first with the other sign, and an odd distance keeps a pair apart.
    """
    forward = "do" not in tensors
    signed, equal = ("v", ("k",)) if forward else ("do", ("q", "o", "lse"))
    for sequence, head in Selection().slices(problem):
        x = head_of(problem, signed, tensors[signed], sequence, head)
        half = min(len(x) // 2 - 1 | 1, 37) if len(x) > 1 else 0
        start = 0 if forward else len(x) - 2 * half  # under a causal mask, most rows see these keys, or these rows most
        first, second = slice(start, start + half), slice(start + half, start + 2 * half)
        x[second], x[:start], x[second.stop :] = -x[first].astype(np.float32), 0, 0
        for name in equal:
            y = head_of(problem, name, tensors[name], sequence, head)
            y[first] = y[second]
