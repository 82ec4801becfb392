"""`fmha-ref switches`."""

from fmha_ref.cli.flags import RunFlags, grouped
from fmha_ref.cli.terminal import say


@grouped
def switches(*, flags: RunFlags) -> None:
    """Print the kernel spec that a CK code object follows.

    It runs the object on the emulator, to find what its compiler and macros decided: unfused_keys, rescale_fma and
    bf16_cast.
    """
    from fmha_ref.backends.emulator_switches import read_switches
    from fmha_ref.cli.inputs import case_of, read_input
    from fmha_ref.cli.working import working

    subject = read_input(flags)
    with working(subject, flags, model_runs=0) as settings:
        found = read_switches(case_of(subject), settings)
    print(found.spec)
    for switch in found.undecided:
        say(f"note: this input cannot tell {switch}. Try one with more keys and rows, no mask, and normal values")
