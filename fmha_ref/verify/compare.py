"""Does a case hold the outputs that its kernel should give?"""

from dataclasses import replace

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends import model
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.families.kernel import Kernel
from fmha_ref.files.digits import restore_digits
from fmha_ref.files.ignoring import GAPS
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, ROW_STATISTICS, SECOND_RUN, Tensors, output_names
from fmha_ref.tiles.host import host_sum
from fmha_ref.tiles.launch import OnStore
from fmha_ref.verify.bits import differs
from fmha_ref.verify.comparison import Comparison, TensorCheck, check_tensor
from fmha_ref.verify.dsink import explain_dsink
from fmha_ref.verify.legal import ORDER_DEPENDENT, Orders

_WITH_GAPS = ("o", "lse", "d", "dq", "dk", "dv")


def compare(
    case: Case,
    settings: Settings | None = None,
    resolved: Kernel | None = None,
    on_store: OnStore | None = None,
    kept: model.KeptForward | None = None,
) -> Comparison:
    """Bits only. Each stage starts from the case's own `o`, `lse`, `d` and `dq_acc`, so no fault is reported twice.

    `resolved` takes the place of the kernel that the case names. `on_store` sees each store of the model as it lands.
    `kept` holds the forward between calls, so that it runs once for builds that differ only in the backward.
    """
    require_outputs(case)
    resolved = resolved or kernel_of(case)
    settings = settings or Settings()
    case = with_host_sums(case, resolved)
    if not resolved.skips_short_sequences:  # then every sequence has outputs to compare
        case = replace(case, problem=replace(case.problem, min_seqlen_q=0))
    dump = case.outputs
    kernel, orders = resolved, None
    if dump.keys() <= set(FORWARD_OUTPUTS):
        kernel = replace(kernel, passes={"forward": kernel.passes["forward"]})
    elif (add := kernel.backward.unordered_add) and dump.keys() & set(ORDER_DEPENDENT):
        orders = Orders(kernel.backward, add, case)
        settings = replace(settings, on_addend=orders)

    def recorded(computed: Tensors) -> Tensors:
        """The dump's tensors in place of these. Digits that a text file lost are not held against it."""
        found = {name: x for name, x in dump.items() if SECOND_RUN.get(name, name) in computed}
        for name in found.keys() & case.digits.keys():
            found[name] = restore_digits(found[name], computed[SECOND_RUN.get(name, name)], case.digits[name])
        return computed | found

    def given_d(own: np.ndarray) -> np.ndarray:
        return np.where(case.selection.covered(case.problem, "d", own.shape), recorded({"d": own})["d"], own)

    run = model.execute(kernel, case, settings, recorded, given_d, on_store, kept)
    got = {name: x for name, x in recorded(run.outputs).items() if name in dump}
    methods = orders.explained(run.outputs) if orders else {}
    if "dsink" in dump and "dsink" in run.outputs:
        lse = (case.tensors | recorded(run.outputs))["lse"]
        methods["dsink"] = explain_dsink(kernel.backward, case, lse, run.outputs)
    checks: dict[str, TensorCheck] = {}
    wanted: Tensors = {}
    for name in dump:
        label = case.labels.get(name, name)
        if (expected := run.outputs.get(SECOND_RUN.get(name, name))) is None:
            instance = resolved.instances["forward" if name in FORWARD_OUTPUTS else "backward"]
            raise BadInput(f"the dump has {label}, but {instance} has no such output. Give --ignore {label}")
        if got[name].dtype != expected.dtype:
            raise BadInput(f"{label} is {got[name].dtype}, but {resolved} stores it as {expected.dtype}")
        if (total := name.replace("dq", "dq_acc")) in checks and (wrong := checks[total].wrong) is not None:
            with ieee_mode():
                expected = np.where(wrong, kernel.backward.finish_dq(np.ascontiguousarray(got[total])), expected)
        if name in case.per_head:
            got[name], expected = _with_differing_heads(case, run, name, got[name], expected)
        wanted[name] = expected
        checks[name] = check_tensor(case, name, got[name], expected, methods.get(name))
    if all(check.verdict == "not checked" for check in checks.values()):
        raise BadInput("there is nothing to check: no output has an element in the chosen batches, heads and rows")
    notes = [*case.notes, *run.notes, *(orders.notes if orders else ())]
    if not case.selection.whole:
        notes.append(f"only a selection is checked: {case.selection.to_json()}")
    return Comparison(case, run, resolved, checks, got, wanted, _changed_gaps(case, got, wanted), tuple(notes))


def require_outputs(case: Case) -> None:
    if not case.outputs:
        wanted = ", ".join(output_names(case.problem, case.pass_))
        raise BadInput(f"there is nothing to check: the dump has none of the {case.pass_} pass's outputs ({wanted})")


def with_host_sums(case: Case, kernel: Kernel) -> Case:
    """Where the dump has dk and dv for each query head, their sums as this kernel's host makes them."""
    if "backward" not in kernel.passes or not case.per_head:
        return case
    backward = kernel.backward
    with ieee_mode(), np.errstate(all="ignore"):
        sums = {
            name: host_sum(heads, case.tensors[name].shape, backward.group_lanes, backward.key_cast)
            for name, heads in case.per_head.items()
        }
    return replace(case, tensors=case.tensors | sums)


def _with_differing_heads(
    case: Case, run: Run, name: str, got: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A sum's rounding can hide an error in one query head. There, that head's values take the place of the sums."""
    if (differs(got, expected) & case.selection.covered(case.problem, name, got.shape)).any():
        return got, expected  # the sums show it
    got, expected = got.copy(), expected.copy()
    group = case.problem.group
    for member in range(group):
        got_head = case.per_head[name][..., member::group, :]
        expected_head = run.per_head[name][..., member::group, :]
        hidden = differs(got_head, expected_head) & ~differs(got, expected)
        got[hidden] = got_head[hidden]
        expected[hidden] = expected_head[hidden]
    return got, expected


def _changed_gaps(case: Case, got: Tensors, expected: Tensors) -> dict[str, int]:
    """Rows between sequences, and those of skipped sequences, belong to no selection."""
    if not case.selection.whole or GAPS in case.ignored:
        return {}
    counts = {}
    for name in (name for name in _WITH_GAPS if name in got):
        covered = case.selection.covered(case.problem, name, got[name].shape)
        if covered.all():
            continue
        changed = differs(got[name], expected[name]) & ~covered
        if name in ROW_STATISTICS:  # the reader repacks a padded one, with zeros in the gaps
            changed &= got[name] != 0
        if changed.any():
            counts[name] = int(changed.sum())
    return counts
