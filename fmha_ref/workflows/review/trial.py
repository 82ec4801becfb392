"""Runs one problem on HEAD and on BASE, and says whether HEAD is worse."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import format_of
from fmha_ref.atomics.report import Finding, faults_beyond, in_words
from fmha_ref.backends import interface
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.backends.model import walk
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import DoesNotBuild, FmhaError, NoKernel, NotModelled, Unavailable
from fmha_ref.verify.accuracy import Float64Reference
from fmha_ref.verify.bits import is_nan, rows_of
from fmha_ref.verify.difference import Difference, TensorDifference, compare_sides, side_of
from fmha_ref.verify.error_map import percent
from fmha_ref.verify.faults import with_known
from fmha_ref.verify.known import is_usual_hazard
from fmha_ref.verify.resolve.candidates import Open
from fmha_ref.verify.resolve.confirm import resolve
from fmha_ref.verify.steps import case_of_run
from fmha_ref.workflows.recipe import Recipe

_WORSE = 5  # times BASE's distance from float64. A cast that truncates in place of rounding gives about 3

Kind = Literal["does not build", "does not run", "new finding", "wrong output", "other bits"]
# `not run`: neither side can run the problem. `unchecked`: HEAD was not judged, and a regression may hide there.
Status = Literal["pass", "mended", "both wrong", "worse", "traded", "not run", "unchecked"]


class Outcome(NamedTuple):
    """The result for one problem."""

    status: Status
    kind: Kind | None = None  # if HEAD is worse
    reasons: tuple[str, ...] = ()  # each starts with a line that can stand alone
    has_base: bool = False  # Both sides ran, so that `compare` shows it.


@dataclass(frozen=True)
class Trial:
    """How both sides run."""

    base: Sources
    head: Sources
    backend: str = "emulator"

    def judge(self, recipe: Recipe, threads: int | None = None, always_base: bool = False) -> Outcome:
        """By default BASE runs only if HEAD is not plainly right."""
        try:
            case = recipe.sparse(interface.kernel_of(recipe, self.head)).case()
        except FmhaError as error:
            return Outcome("not run", reasons=(str(error),))
        try:
            head = interface.run(case, self.backend, Settings(threads=threads, sources=self.head))
        except DoesNotBuild as error:
            return Outcome("worse", "does not build", (str(error),))
        except Unavailable as error:
            return Outcome("unchecked", reasons=(str(error),))
        except NotModelled as error:  # such as an instruction that the emulator does not know
            return Outcome("unchecked" if self._base_run(case, threads) else "not run", reasons=(str(error),))
        except FmhaError as error:  # the object is corrupt, or the kernel hangs or traps
            if self._base_run(case, threads):
                return Outcome("worse", "does not run", (str(error),))
            return Outcome("not run", reasons=(str(error),))
        with ieee_mode(), np.errstate(all="ignore"):
            follows_model = _follows_a_model(head, threads, Open.FUSING)
            if follows_model and not always_base and not _faults(head) and not _far_outputs(head):
                return Outcome("pass")
            base = self._base_run(case, threads)
            if base is None:
                return _judge_alone(head, threads)
            return _judge_against(head, base, follows_model, threads)

    def _base_run(self, case: Case, threads: int | None) -> Run | None:
        """None if BASE has no kernel for it, or none that runs."""
        try:
            return interface.run(case, self.backend, Settings(threads=threads, sources=self.base))
        except Unavailable:
            raise
        except FmhaError:
            return None


def _follows_a_model(run: Run, threads: int | None, open_: Open) -> bool:
    """With `Open.UNSTATED`, that of any release will do."""
    if run.kernel is None or run.kernel.unmodelled or not any(x.size for x in run.outputs.values()):
        return False
    case = case_of_run(run)
    if open_ is Open.UNSTATED:
        case = replace(case, kernel=str(Spec.parse(str(case.kernel)).with_options(version=None)))
    try:
        return resolve(case, Settings(threads=threads), open_).comparison.matches
    except (NoKernel, NotModelled):
        return False


def _faults(run: Run) -> tuple[Finding, ...]:
    """Without those that are known to be harmless in the vendor's kernel."""
    assert run.memory and run.kernel
    case = run.case
    return with_known(run.memory, run.kernel, (), case.placement, case.existing_inputs, run).faults


def _far_outputs(run: Run) -> set[str]:
    accuracy = Float64Reference(run.case, whole=True).measure(run.outputs)
    return {name for name, each in accuracy.tensors.items() if each.far} if accuracy else set()


def _nans(run: Run, name: str) -> np.ndarray:
    """This also sees the LSE of a row without keys, which has no distance from float64."""
    output = run.outputs[name]
    return is_nan(output[rows_of(run.case.covered(name, output), output.shape)])


def _judge_alone(head: Run, threads: int | None) -> Outcome:
    """BASE has no kernel for this call. What the model of a release does too is that release's fault."""
    assert head.kernel
    usual = [fault for fault in _faults(head) if is_usual_hazard(fault, head.kernel)]
    faults = [fault for fault in _faults(head) if fault not in usual]
    far = _far_outputs(head)
    if not head.kernel.unmodelled:
        model = interface.run(replace(head.case, kernel=str(head.kernel)), "model", Settings(threads=threads))
        assert model.memory
        predicted = {fault.tensor for fault in model.memory.faults}
        faults = [fault for fault in faults if fault.pairs or fault.tensor not in predicted]
        far -= _far_outputs(model)
    elif (faults or far) and (shared := _faults_of_its_kind(head.kernel, head.case)):
        faults = [fault for fault in faults if fault.tensor not in shared]
        far = set()
    if faults:
        return Outcome("worse", "new finding", tuple(map(str, faults)))
    if far:
        return Outcome(
            "worse", "wrong output", (f"{', '.join(sorted(far))}: further from float64 than rounding explains",)
        )
    return Outcome("both wrong", reasons=tuple(in_words(fault.key) for fault in usual)) if usual else Outcome("pass")


def _faults_of_its_kind(kernel: Kernel, case: Case) -> set[str]:
    """The tensors that the release's nearest kernel gets wrong too, if sequences are empty or tensors are placed."""
    problem = case.problem
    if problem.paging:  # Such a kernel's stand-in knows nothing of its addresses.
        return set()
    if 0 not in (*problem.seqlens_q, *problem.seqlens_k) and not (case.placement.tensors or case.drawn_rows):
        return set()
    return {fault.tensor for fault in walk(kernel, problem, case.placement, case.selection).faults}


def _judge_against(head: Run, base: Run, follows_model: bool, threads: int | None) -> Outcome:
    difference = compare_sides(side_of(head, "HEAD"), side_of(base, "BASE"), whole=True)
    new_faults = _only_in(head, base)
    old_faults = _only_in(base, head)
    wrong = {name: reason for name in difference.tensors if (reason := _why_worse(name, difference, head, base))}
    mended = [name for name, each in difference.tensors.items() if _is_much_further(each, "b", base, head, name)]
    base_is_wrong = any(each.b and each.b.far for each in difference.tensors.values())
    head_is_wrong = any(each.a and each.a.far for each in difference.tensors.values())
    if (old_faults or mended) and not (new_faults or wrong or head_is_wrong):
        return Outcome("mended", reasons=(*(in_words(fault.key) for fault in old_faults), *mended))
    # Where addresses overflow, one wrong result is not worse than another.
    has_far_pages = head.case.pages_to_copy is not None
    is_noise = base_is_wrong and bool(head.case.placement.tensors or head.case.drawn_rows or has_far_pages)
    # A hazard that has gone makes up for no stray access and no wrong output.
    only_hazards = not wrong and all(fault.pairs for fault in new_faults)
    has_mended_a_fault = any(only_hazards or not fault.pairs for fault in old_faults)
    is_a_trade = bool(mended) or (has_mended_a_fault and (base_is_wrong or not wrong))
    is_as_wrong = base_is_wrong and not (new_faults or wrong)
    if is_noise or is_a_trade or is_as_wrong:
        return Outcome("both wrong", reasons=tuple(in_words(fault.key) for fault in new_faults))
    if new_faults or wrong:
        kind: Kind = "new finding" if new_faults else "wrong output"
        return Outcome("worse", kind, (*map(str, new_faults), *wrong.values()), has_base=True)
    differing = {name: each for name, each in difference.tensors.items() if each.differing}
    could_have_left = differing and not follows_model and head.kernel and not head.kernel.unmodelled
    had_a_model = could_have_left and _follows_a_model(base, threads, Open.UNSTATED)
    if had_a_model and not _follows_a_model(head, threads, Open.UNSTATED):
        lines = [f"{name} has left its model: {_distances(each)}" for name, each in differing.items()]
        return Outcome("worse", "other bits", tuple(lines), has_base=True)
    return Outcome("pass")


def _only_in(run: Run, other: Run) -> list[Finding]:
    """A fault that now hits real elements, and not only a tile's padding, counts as another."""
    assert other.memory
    theirs = {(fault.key, real) for fault in other.memory.faults for real in (False, fault.real)}
    faults = _faults(run)
    strays = [fault for fault in faults if not fault.pairs and (fault.key, fault.real) not in theirs]
    return strays + faults_beyond((fault for fault in faults if fault.pairs), other.memory.faults)


def _is_much_further(each: TensorDifference, side: Literal["a", "b"], run: Run, other: Run, name: str) -> bool:
    own, theirs = (each.a, each.b) if side == "a" else (each.b, each.a)
    if name == "lse" and _nans(run, name).any() and not _nans(other, name).any():
        return True
    # Many paged kernels are wrong somewhere in a ragged batch. That must not hide a NaN somewhere else.
    if run.case.problem.paging and (_nans(run, name) & ~_nans(other, name)).any():
        return True
    if own is None or theirs is None or theirs.far:
        return False
    one_ulp = 2.0 ** -format_of(run.case.tensors["q"].dtype).fraction_bits
    return own.far or own.relative_l2 > max(_WORSE * theirs.relative_l2, one_ulp)


def _why_worse(name: str, difference: Difference, head: Run, base: Run) -> str | None:
    each = difference.tensors[name]
    if not _is_much_further(each, "a", head, base, name):
        return None
    lines = [f"{name} is wrong: {_distances(each)}"]
    if first := each.bits.first:
        index = ", ".join(f"{axis} {at}" for axis, at in first.index.items())
        lines.append(f"  first: [{index}]: HEAD has {first.got}, BASE has {first.expected}")
    return "\n".join(lines)


def _distances(each: TensorDifference) -> str:
    text = f"{each.differing} of {each.count} elements differ from BASE's"
    if each.a and each.b:
        text += f". Relative L2 from float64: HEAD {percent(each.a.relative_l2)}, BASE {percent(each.b.relative_l2)}"
    return text
