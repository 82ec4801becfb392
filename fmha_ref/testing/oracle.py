"""The object behind the `fmha_oracle` fixture."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmha_ref.api import attention
from fmha_ref.api.checks import Words, with_outputs, words_of
from fmha_ref.api.keywords import make_case
from fmha_ref.api.result import Result
from fmha_ref.backends.interface import Settings
from fmha_ref.families.registry import whole_spec
from fmha_ref.families.spec import Spec
from fmha_ref.files.case_file import read_case, write_case
from fmha_ref.files.hints import GAPS
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.arrays import Array
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.printing import shell_line
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, FORWARD_OUTPUTS, is_pool, output_names
from fmha_ref.verify.bits import differs
from fmha_ref.verify.known import read_known
from fmha_ref.verify.report.text import Verification
from fmha_ref.verify.steps import verify_case
from fmha_ref.verify.verdict import Policy
from fmha_ref.workflows.goldens.faulty import faults_of_outputs
from fmha_ref.workflows.goldens.outputs import tensor_changes


@dataclass
class Oracle:
    """Checks one test's attention outputs against the model of a kernel, or against a recorded golden.

    Its assertions take `q, k, v`, then by name the outputs, `do` if there are gradients, and `fmha_ref.forward`'s
    keywords.
    """

    kernel: str
    golden_stem: Path
    failure_stem: Path
    record: bool = False
    update: bool = False
    accept: tuple[str, ...] = ()
    known: Path | None = None
    on_replace: Callable[[str], object] = lambda line: None  # is told of each golden that is replaced
    _uses: Counter[Path] = field(default_factory=Counter, repr=False)

    def forward(self, *arrays: Array, kernel: str | None = None, **options: Any) -> Result:
        """`fmha_ref.forward` for the chosen kernel."""
        return attention.forward(*arrays, kernel=self._spec(kernel), **options)

    def backward(self, *arrays: Array, kernel: str | None = None, **options: Any) -> Result:
        """`fmha_ref.backward` for the chosen kernel."""
        return attention.backward(*arrays, kernel=self._spec(kernel), **options)

    def assert_matches(
        self,
        q: Array,
        k: Array,
        v: Array = None,
        *,
        accept: Words = None,
        identify: bool = False,
        known: FilePath | None = None,
        **given: Any,
    ) -> Verification:
        """Assert that the outputs are the model's, for some order of atomic adds, and that the kernel has no fault.

        Options that the spec leaves out take their defaults, so a changed cast fails. Only the compiler's fusing is
        found from the outputs, unless `identify` is set.
        """
        __tracebackhide__ = True
        case = self._case(q, k, v, given)
        known = known or self.known
        accepted = (*self.accept, *words_of(accept))
        verification = verify_case(case, policy=Policy.of(accepted, identify, not identify, read_known(known)))
        if verification:
            return verification
        flags = ["--identify" if identify else "--strict"]
        for verdict in accepted:
            flags += ["--accept", verdict]
        if GAPS in case.ignored:
            flags += ["--ignore", GAPS]
        if known:
            flags += ["--known", str(Path(known).absolute())]
        command = shell_line("fmha-ref", "verify", self._saved(case), *flags)
        raise AssertionError(f"{verification.complaint}\n\nThe case is saved. To see this again: {command}")

    def assert_golden(self, q: Array, k: Array, v: Array = None, *, accept: Words = None, **given: Any) -> None:
        """Assert that the outputs are those that this test recorded. This needs a model only for unordered atomics."""
        __tracebackhide__ = True
        accepted = (*self.accept, *words_of(accept))
        case = self._case(q, k, v, given)
        path = self._golden_path(case)
        if not path.exists():
            if not (self.record or self.update):
                raise AssertionError(f"there is no golden {path}. Record it with --fmha-record-goldens")
            self._refuse_faulty(case, accepted)
            write_case(path, case, overwrite=False)
            return
        changes = _changes(read_case(path), case)
        if changes and self.update:
            self._refuse_faulty(case, accepted)
            write_case(path, case)
            self.on_replace(f"{path}: {changes[0]}")
        elif changes:
            advice = f"This run is saved as {self._saved(case)}. If it is right, give --fmha-update-goldens"
            raise AssertionError("\n".join([f"this run differs from the golden {path}", *changes, advice]))

    def _golden_path(self, case: Case) -> Path:
        """The first architecture that is recorded has the plain name, and any other adds its own."""
        plain = self._next(self.golden_stem)
        arch = Spec.parse(str(case.kernel)).arch
        own = plain.with_suffix(f".{arch}{plain.suffix}")
        is_taken = plain.exists() and whole_spec(read_case(plain).kernel or arch).arch != arch
        return own if own.exists() or is_taken else plain

    def _refuse_faulty(self, case: Case, accepted: tuple[str, ...]) -> None:
        __tracebackhide__ = True
        if "faulty" in Policy.of(accepted).accepted:
            return
        if faults := faults_of_outputs(case, read_known(self.known)):
            advice = "No golden was written. To pin this result all the same, give --fmha-accept faulty"
            raise AssertionError("\n".join(["this run is faulty:", *faults, advice]))

    def _spec(self, kernel: str | None) -> str:
        return str(whole_spec(kernel)) if kernel else self.kernel

    def _case(self, q: Array, k: Array, v: Array, given: dict[str, Any]) -> Case:
        kernel = self._spec(given.pop("kernel", None))
        do = given.pop("do", None)
        outputs = {name: given.pop(name) for name in (*FORWARD_OUTPUTS, *BACKWARD_OUTPUTS) if name in given}
        ignore = words_of(given.pop("ignore", None))
        arrays = {"q": q, "k": k, "v": v} | ({} if do is None else {"do": do})
        case = make_case("forward" if do is None else "both", arrays, kernel, given)
        names = output_names(case.problem, case.pass_)
        if not outputs or outputs.keys() - set(names):
            found = ", ".join(outputs) or "none"
            raise BadInput(f"give outputs by name from {', '.join(names)}, and do=... with gradients; got {found}")
        if do is not None and outputs.keys() <= set(FORWARD_OUTPUTS):
            raise BadInput("do is given, but no gradient to check. Give dq, dk and dv, or leave do out")
        return with_outputs(case, outputs, ignore)

    def _saved(self, case: Case) -> Path:
        path = self._next(self.failure_stem)
        write_case(path, case)
        return path

    def _next(self, stem: Path) -> Path:
        """A test may assert more than once, and each assertion gets a file of its own."""
        self._uses[stem] += 1
        count = f"+{self._uses[stem]}" if self._uses[stem] > 1 else ""
        return stem.with_name(f"{stem.name}{count}.safetensors")


def file_name(test: str) -> str:
    """A file name that no other test gets, even on a file system that ignores letter case."""
    plain = re.sub(r"[^\w.-]+", "-", test, flags=re.ASCII).strip("-.")[:120]
    return plain if plain == test.lower() else f"{plain}-{hashlib.sha256(test.encode()).hexdigest()[:8]}"


def _changes(golden: Case, case: Case) -> list[str]:
    """How the run differs from the golden. Two legal orders of atomic adds are no difference."""
    if (golden.problem, golden.pass_) != (case.problem, case.pass_):
        old, new = (vars(each.problem) | {"pass": each.pass_} for each in (golden, case))
        return [f"the problem changed: {key} was {old[key]}, and is {new[key]}" for key in old if old[key] != new[key]]
    old, new = ({name: x.dtype.name for name, x in each.tensors.items()} for each in (golden, case))
    if old != new:
        return [f"the tensors changed: the golden has {old}, and this run {new}"]
    pages = case.problem.used_slots.pages if case.problem.paging else None
    changed = []
    for name, x in case.inputs.items():
        read = pages if is_pool(case.problem, name) else ...
        if differs(x[read], golden.tensors[name][read]).any():
            changed.append(name)
    if changed:
        return [
            f"the inputs changed ({', '.join(changed)}), so the outputs cannot be compared. Is every generator seeded?"
        ]
    changes = tensor_changes(golden, case, Settings())
    return [*changes.what, *(f"{why[0].upper()}{why[1:]}" for why in changes.why)]
