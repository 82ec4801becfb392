"""A launch plan: one pass as allocations and kernel launches. It knows nothing of the device that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fmha_ref.atomics.memory import Memory
from fmha_ref.atomics.owners import Owners
from fmha_ref.gpu.code_object import CodeObject, KernelInfo
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import Tensors

Dim3 = tuple[int, int, int]
Bases = Mapping[str, int]  # each allocation's address, by name


@dataclass(frozen=True, kw_only=True)
class Launch:
    stage: str  # forward, dot_do_o, dq_dk_dv or convert_dq
    code: CodeObject
    kernel: str  # the symbol
    grid: Dim3  # in workgroups
    block: Dim3  # in threads
    pack: Callable[[Bases], bytes] = field(repr=False)
    axes: tuple[str, str, str] = ("tile", "head", "batch")  # what x, y and z count
    remapped: bool = False  # the kernel deals its tiles and heads out again, so only the batch follows from `axes`
    paired_tiles: int = 0  # if not 0, workgroup x does tile x and then tile `paired_tiles - 1 - x`
    passes_on: str | None = None  # the tensor whose second read starts a paired tile; see `machine.launch`
    size_slack: int = 0  # upstream's own host passes this many bytes more than the metadata declares (or fewer)
    notes: tuple[str, ...] = ()  # for the user to read

    @property
    def info(self) -> KernelInfo:
        return self.code.kernel(self.kernel)

    @property
    def image(self) -> bytes:
        return self.code.image

    def arguments(self, bases: Bases) -> bytes:
        """The explicit kernel arguments, for allocations at these addresses."""
        packed, info = self.pack(bases), self.info
        declared = info.explicit_bytes if info.hidden else info.kernarg_bytes
        if len(packed) not in (declared, declared + self.size_slack):
            raise BadInput(
                f"{self.code.label} takes {declared} bytes of arguments, but the {self.stage} stage of this kernel "
                f"spec passes {len(packed)}. The object is of another version, mode or set of features"
            )
        return packed

    def place_of(self, workgroup: Dim3) -> Dim3:
        """A workgroup's (tile, head, batch)."""
        place = dict(zip(self.axes, workgroup, strict=True))
        return place["tile"], place["head"], place["batch"]

    def workgroup_at(self, tile: int, head: int, batch: int) -> Dim3:
        place = {"tile": tile, "head": head, "batch": batch}
        x, y, z = self.axes
        return place[x], place[y], place[z]


@dataclass(frozen=True)
class Plan:
    memory: Memory  # holds the inputs, and zeros wherever the host clears; a device leaves its results there too
    launches: tuple[Launch, ...]  # in order, on one stream
    results: Callable[[], Tensors] = field(repr=False)  # the host's last steps: logical tensors, GQA groups summed
    owners: Owners  # of the elements in `memory`

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note for launch in self.launches for note in launch.notes))

    @property
    def bases(self) -> dict[str, int]:
        """The addresses of `memory` itself, for a device that can use them."""
        return {name: tensor.allocation.base for name, tensor in self.memory.tensors.items()}
