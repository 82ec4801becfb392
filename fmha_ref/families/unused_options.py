"""Notes on the options that a spec states and that the chosen kernels do not have."""

from collections.abc import Callable, Iterator, Mapping

from fmha_ref.families.kernel import Direction, PassKernel, directions
from fmha_ref.families.spec import Spec

_FORWARD_ONLY = ("pipeline", "instances", "filtered", "splits", "lse", "rescale_fma", "device", "num_splits")
_BACKWARD_ONLY = (
    "atomic_bits",
    "atomics",
    "dq_acc_layout",
    "unfused_keys_backward",
    "tile_backward",
    "pad_backward",
    "variant",
    "host_block_n0",
)


def unused_option_notes(
    spec: Spec, passes: Mapping[Direction, PassKernel], idle_pass: Callable[[Direction], PassKernel | None]
) -> Iterator[str]:
    """One spec serves both passes, so an option of a pass that does not run gets no note.

    `idle_half` resolves such a pass, and gives None if it has no kernel.
    """
    for name, value in spec.options.items():
        readers = _readers(name)
        running = [passes[direction] for direction in readers if direction in passes]
        if not running or any(name not in pass_kernel.lacks for pass_kernel in running):
            continue
        idle = [idle_pass(direction) for direction in readers if direction not in passes]
        if all(pass_kernel is None or name in pass_kernel.lacks for pass_kernel in idle):
            reasons = dict.fromkeys(pass_kernel.lacks[name] for pass_kernel in running)
            yield f"{name}={value} is not an option of this kernel: {'; '.join(reasons)}."


def _readers(option: str) -> tuple[Direction, ...]:
    if option in _FORWARD_ONLY:
        return ("forward",)
    return ("backward",) if option in _BACKWARD_ONLY else directions("both")
