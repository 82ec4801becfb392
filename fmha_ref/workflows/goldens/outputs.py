"""How a run's outputs differ from a golden's, as tensors or as digests."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from fmha_ref.backends.interface import Settings
from fmha_ref.files.digits import restore_digits
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.tensors import SECOND_RUN, Tensors
from fmha_ref.verify.compare import check_tensor
from fmha_ref.verify.legal.orders import ORDER_DEPENDENT
from fmha_ref.verify.resolve.candidates import Open
from fmha_ref.verify.resolve.confirm import resolve
from fmha_ref.workflows.goldens.manifest import tensor_digest

_INTERMEDIATE = ("d", "dq_acc", *SECOND_RUN)  # A library keeps these to itself, and their errors show in dq.


class OutputChanges(NamedTuple):
    """The verdict on the bits: identical, legal or different."""

    verdict: str
    changed: tuple[str, ...] = ()  # the outputs that differ
    what: tuple[str, ...] = ()
    why: tuple[str, ...] = ()


def tensor_changes(golden: Case, case: Case, settings: Settings) -> OutputChanges:
    """Compare two results of one input. Two legal orders of atomic adds are no difference, if a model can tell."""
    lines = {}
    for name, stored in golden.outputs.items():
        got = case.tensors.get(name)
        if got is None:
            if name not in _INTERMEDIATE:
                lines[name] = f"{name}: this run has no such output"
        elif got.dtype != stored.dtype:
            lines[name] = f"{name}: the golden is {stored.dtype}, and this run is {got.dtype}"
        else:
            expected = restore_digits(stored, got, golden.digits[name]) if name in golden.digits else stored
            check = check_tensor(case, name, got, expected, None)
            if check.differing:
                lines[name] = f"{name}: {check.summary}"
    if not lines:
        return OutputChanges("identical")
    different = OutputChanges("different", tuple(lines), tuple(lines.values()))
    if any(name not in case.tensors or case.tensors[name].dtype != golden.tensors[name].dtype for name in lines):
        return different
    try:
        before = resolve(replace(golden, kernel=case.kernel), settings, Open.FUSING).comparison
        now = resolve(case, settings, Open.FUSING).comparison
    except (NoKernel, NotModelled) as error:
        return different._replace(why=(f"no model can say which is right: {error}",))
    if only_order_may_differ(lines) and before.matches and now.matches:
        return OutputChanges("legal")
    judged = f"against the model of {case.kernel}, the golden is {before.verdict}, and this run is {now.verdict}"
    return different._replace(why=(judged,))


def digest_changes(pinned: Mapping[str, str], tensors: Tensors, is_model: bool = True) -> OutputChanges:
    """Compare outputs with their digests."""
    now = {name: tensor_digest(x) for name, x in tensors.items()}
    order = dict.fromkeys([*now, *pinned])  # as they are computed, so the first is nearest to the cause
    compared = [name for name in order if name in pinned and (is_model or name in now or name not in _INTERMEDIATE)]
    changed = tuple(name for name in compared if pinned[name] != now.get(name))
    if not changed:
        return OutputChanges("identical")
    same = [name for name in compared if name not in changed]
    what = f"{', '.join(changed)} changed" + (f"; {', '.join(same)} did not" if same else "")
    return OutputChanges("different", changed, (what,))


def only_order_may_differ(changed: Collection[str]) -> bool:
    """Whether each of these outputs is a sum of atomic adds."""
    return set(changed) <= {*ORDER_DEPENDENT, "dsink"}
