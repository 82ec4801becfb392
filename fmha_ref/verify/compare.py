"""Does a case hold the outputs that its kernel should give?"""

from dataclasses import replace

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends import model
from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.files.digits import restore_digits
from fmha_ref.kernels.kernel import Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, SECOND_RUN, Tensors, output_names
from fmha_ref.verify.legal import ORDER_DEPENDENT, Orders
from fmha_ref.verify.verdicts import TensorCheck, Verification, check_tensor


def compare(case: Case, settings: Settings | None = None, resolved: Kernel | None = None) -> Verification:
    """Bits only. Each stage starts from the case's own `o`, `lse`, `d` and `dq_acc`, so no fault is reported twice.

    `resolved` takes the place of the kernel that the case names.
    """
    dump, resolved, settings = case.outputs, resolved or kernel_of(case), settings or Settings()
    if not dump:
        wanted = ", ".join(output_names(case.problem, case.pass_))
        raise BadInput(f"there is nothing to check: the dump has none of the {case.pass_} pass's outputs ({wanted})")
    kernel, orders = resolved, None
    if dump.keys() <= set(FORWARD_OUTPUTS):
        kernel = replace(kernel, halves={"forward": kernel.halves["forward"]})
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

    run = model.execute(kernel, case, settings, recorded, given_d)
    got, methods = recorded(run.outputs), orders.explained(run.outputs) if orders else {}
    checks: dict[str, TensorCheck] = {}
    wanted_of: Tensors = {}
    for name in dump:
        if (expected := run.outputs.get(SECOND_RUN.get(name, name))) is None:
            raise BadInput(f"the dump has {name}, but {resolved.instances.get('backward')} has no such output")
        if got[name].dtype != expected.dtype:
            raise BadInput(f"{name} is {got[name].dtype}, but {resolved} stores it as {expected.dtype}")
        if (total := name.replace("dq", "dq_acc")) in checks and (wrong := checks[total].wrong) is not None:
            with ieee_mode():
                expected = np.where(wrong, kernel.backward.finish_dq(np.ascontiguousarray(got[total])), expected)
        wanted_of[name] = expected
        checks[name] = check_tensor(case, name, got[name], expected, methods.get(name))
    if not any(check.elements for check in checks.values()):
        raise BadInput("there is nothing to check: no output has an element in the chosen batches, heads and rows")
    notes = [*case.notes, *run.notes]
    notes += orders.notes if orders else []
    if not case.selection.whole:
        notes.append(f"only a selection is checked: {case.selection.to_json()}")
    return Verification(
        case, run, str(resolved), checks, tuple(notes), got={n: got[n] for n in dump}, expected=wanted_of
    )
