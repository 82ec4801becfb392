"""A launch plan: buffers, and the kernel launches that work on them. It knows nothing of the device that runs it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fmha_ref.atomics.coverage import checked_outputs
from fmha_ref.atomics.layout import Matrix
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.owners import Owners
from fmha_ref.gpu.code_object import CodeObject
from fmha_ref.problem.errors import BadInput

Dim3 = tuple[int, int, int]
Bases = Mapping[str, int]  # each allocation's address, by name


@dataclass(frozen=True, kw_only=True)
class KernelLaunch:
    """One launch of one kernel of a code object."""

    stage: str  # what findings call this launch
    code: CodeObject
    kernel: str  # the symbol
    grid: Dim3  # in workgroups
    block: Dim3  # in threads
    pack: Callable[[Bases], bytes] = field(repr=False)  # makes the explicit arguments
    lds: int = 0  # bytes, besides those that the kernel declares
    # Several waves may load an element that only one of them uses and then overwrites, as in Triton. That is no race.
    spare_reads: bool = False
    passes_on: str | None = None  # the buffer that a workgroup reads again for its second pass; see `machine.launch`
    size_slack: int = 0  # the kernel's usual host passes this many bytes more than the metadata declares (or fewer)
    notes: tuple[str, ...] = ()  # for the user to read

    @property
    def image(self) -> bytes:
        """The bytes that a runtime loads."""
        return self.code.image

    def arguments(self, bases: Bases) -> bytes:
        """The explicit kernel arguments, for allocations at these addresses."""
        packed = self.pack(bases)
        declared = self.code.kernel(self.kernel).explicit_bytes
        if len(packed) not in (declared, declared + self.size_slack):
            raise BadInput(
                f"{self.code.label} takes {declared} bytes of arguments, but the {self.stage} stage of this kernel "
                f"spec passes {len(packed)}. The object is of another version, mode or set of features"
            )
        return packed


LaunchType = TypeVar("LaunchType", bound=KernelLaunch)


@dataclass(frozen=True)
class Plan(Generic[LaunchType]):
    """What the emulator or a GPU needs to run some kernels and to judge their accesses."""

    memory: Memory  # holds the inputs, and zeros wherever the host clears; a device leaves its results there too
    launches: tuple[LaunchType, ...]  # in order, on one stream
    owners: Owners  # of the elements in `memory`

    @property
    def notes(self) -> tuple[str, ...]:
        """Those of all launches, each once."""
        return tuple(dict.fromkeys(note for launch in self.launches for note in launch.notes))

    @property
    def bases(self) -> dict[str, int]:
        """The addresses of `memory` itself, for a device that can use them."""
        return {name: tensor.allocation.base for name, tensor in self.memory.tensors.items()}

    def required(self) -> Iterator[tuple[Tensor, Matrix]]:
        """The parts of outputs that must be written. One whose allocation is too short shows as stray writes."""
        for tensor in checked_outputs(self.memory):
            if tensor.fits:
                yield from ((tensor, part) for part in self.owners.required(tensor) if part.rows and part.columns)
