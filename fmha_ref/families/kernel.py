"""A resolved kernel: everything besides the problem that decides bits and addresses."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fmha_ref.families.choice import KernelInstance
from fmha_ref.families.corrections import Correction
from fmha_ref.families.evidence import Evidence, Fingerprint, look_up
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Pass
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launch import Order

Direction = Literal["forward", "backward"]


def directions(pass_: Pass) -> tuple[Direction, ...]:
    """The passes that `pass_` stands for, in the order in which they run."""
    return ("forward", "backward") if pass_ == "both" else (pass_,)


@dataclass(frozen=True)
class Defect:
    """A known fault of upstream's kernel that this problem reaches, and that the model reproduces."""

    name: str
    what: str  # one sentence: what the kernel does wrong
    avoid: str  # one sentence: the way round it
    # Whether it changes the result, given a run's inputs and outputs. None if it does for any inputs.
    shows_in: Callable[[Tensors], bool] | None = field(default=None, compare=False, repr=False)
    findings: tuple[str, ...] = ()  # the tensors whose memory findings it causes
    rare: bool = False  # Ordinary values never show it, so it is left out of the kernel's notes.

    def __str__(self) -> str:
        return f"{self.what} {self.avoid}"


class KernelKey(NamedTuple):
    """What is equal for all releases that run the same kernel on a problem."""

    value: Hashable  # It stands for the instance and the release.
    covers: frozenset[str] = frozenset()  # the options that say no more than `value` does, such as `version`


class PassKernel(NamedTuple):
    """The kernel of one pass, the forward or the backward, as its family models it."""

    pipeline: Forward | Backward
    instance: KernelInstance  # what the dispatcher picked
    assumed: tuple[str, ...]  # the instructions whose bits no test holds to captures from this GPU
    options: Mapping[str, object]  # every spec option that this pass reads, with the value that it took
    notes: tuple[str, ...] = ()
    defects: tuple[Defect, ...] = ()
    lacks: Mapping[str, str] = {}  # options of the family that this instance does not have, and why
    fingerprint: Fingerprint | None = None  # The registry fills this in. An altered kernel has none.
    corrections: tuple[Correction, ...] = ()  # those of the model that may have changed this problem's result
    key: KernelKey | None = None  # Without one, kernels of two releases count as different.
    unmodelled: str = ""  # If this real kernel has no model, the reason. Then `pipeline` only lays out its buffers.

    @property
    def evidence(self) -> Evidence:
        """The level that the repository's recordings give this kernel, and what its arithmetic assumes."""
        return look_up(self.fingerprint, self.assumed)


@dataclass(frozen=True)
class Kernel:
    """What a spec resolves to for one problem: a `PassKernel` for each pass that runs."""

    spec: Spec  # fully resolved, so that no later change of a default can change what it means
    atomic_order: Order
    passes: Mapping[Direction, PassKernel] = field(repr=False)
    option_notes: tuple[str, ...] = ()  # on stated options that no instance has

    @property
    def forward(self) -> Forward:
        """The forward's pipeline record."""
        pipeline = self.passes["forward"].pipeline
        assert isinstance(pipeline, Forward)
        return pipeline

    @property
    def backward(self) -> Backward:
        """The backward's pipeline record."""
        pipeline = self.passes["backward"].pipeline
        assert isinstance(pipeline, Backward)
        return pipeline

    @property
    def evidence(self) -> Evidence:
        """The weaker evidence of the passes that run."""
        return Evidence.weakest(pass_kernel.evidence for pass_kernel in self.passes.values())

    @property
    def unmodelled(self) -> str:
        """Why some pass has no model, or an empty string. Only a kernel that is resolved with sources can lack one."""
        return next((each.unmodelled for each in self.passes.values() if each.unmodelled), "")

    @property
    def instances(self) -> dict[str, str]:
        """Upstream's name for each pass's main kernel."""
        return {direction: pass_kernel.instance.name for direction, pass_kernel in self.passes.items()}

    @property
    def knows_addresses(self) -> bool:
        """Whether the model says where the real kernel reads and writes."""
        return all(each.pipeline.knows_addresses for each in self.passes.values())

    def require_addresses(self) -> None:
        """Refuse to look for stray accesses, if the model could not show any."""
        if not self.knows_addresses:
            raise NotModelled(
                f"{self.spec.family} knows no addresses, so there is nothing to sanitize. "
                "Run the kernel itself under `fmha-ref emulate`, or with fmha_ref.launch"
            )

    @property
    def skips_short_sequences(self) -> bool:
        """Whether the forward obeys the problem's min_seqlen_q. If not, it stores O and LSE of every sequence."""
        changed = self.forward.host_change if "forward" in self.passes else None
        return changed is None or changed.seen.min_seqlen_q == changed.asked.min_seqlen_q

    @property
    def notes(self) -> tuple[str, ...]:
        """What a user should be told: unused options, what the model assumes, and known defects."""
        remarks = [note for pass_kernel in self.passes.values() for note in pass_kernel.notes]
        defects = [str(defect) for defect in self.defects if not defect.rare]
        return tuple(dict.fromkeys((*self.option_notes, *remarks, *defects)))

    @property
    def defects(self) -> tuple[Defect, ...]:
        """The known defects that this problem reaches, in either pass."""
        return tuple(dict.fromkeys(defect for pass_kernel in self.passes.values() for defect in pass_kernel.defects))

    @property
    def corrections(self) -> tuple[Correction, ...]:
        """The corrections of the model that reach this problem, in either pass."""
        return tuple(dict.fromkeys(each for pass_kernel in self.passes.values() for each in pass_kernel.corrections))

    def __str__(self) -> str:
        return str(self.spec)
