"""Which of AITER's gfx942 and gfx950 objects takes a problem: `fmha_fwd_v3` and `fmha_v3_bwd` of its C++ API."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fmha_ref.arith.casts import Rounding
from fmha_ref.families.aiter.host_tables import MaskKind
from fmha_ref.families.aiter.releases import AiterRelease, release_of
from fmha_ref.families.aiter.v3 import listed
from fmha_ref.families.aiter.v3.layouts import shares_strides, stride
from fmha_ref.families.aiter.v3.objects import DEVICES, BackwardObject, ForwardObject, ObjectT, V3Object, objects_of
from fmha_ref.families.choice import Choice, Refusal, total_lengths
from fmha_ref.families.ck.targets import compute_units
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import Direction
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import round_up

_MI300_COMPUTE_UNITS = 304
_MI308_COMPUTE_UNITS = (64, 80)
_MI308_PCI_IDS = (0x74A2, 0x74A8, 0x74B6, 0x74BC)
_DECLINED_FEATURES = {"bias": "bias", "alibi": "ALiBi", "dropout": "dropout"}
_IGNORED_FEATURES = ("softcap", "sink_tokens", "sink_logits", "min_seqlen_q")  # the dispatcher does not look at these


class V3Options:
    """A spec's options, with their defaults filled in. Raises BadInput for a value that an option cannot have."""

    def __init__(self, spec: Spec) -> None:
        for name in ("device", "pci_id"):
            if name in spec.options and spec.arch != "gfx942":
                raise BadInput(
                    f"{spec.family}:{spec.arch} has no option {name!r}. Only gfx942 has two sets of forwards"
                )
        self.is_gfx1250 = spec.arch == "gfx1250"  # which has one rounding, and one width of atomics
        self.release = release_of(spec)
        if self.is_gfx1250 and not self.release.gfx1250:
            raise NoKernel(f"{self.release} has no gfx1250 objects; they came with version=0.1.16")
        self.default_rounding = Rounding.NEAREST_AWAY if spec.arch == "gfx942" else Rounding.NEAREST_EVEN
        roundings = [self.default_rounding] if self.is_gfx1250 else list(Rounding)
        self.rounding = Rounding(spec.choice("bf16_cast", roundings, self.default_rounding))  # how_v3_bf16_cvt
        self.atomic_bits = int(spec.choice("atomic_bits", ["32"] if self.is_gfx1250 else ["32", "16"]))
        self.forced = spec.choice("dispatch", ("checked", "forced")) == "forced"  # on lengths that AITER declines
        self.shipped = spec.choice("addressing", ("shipped", "repaired")) == "shipped"  # with the binaries' defects
        self.device = ""  # on gfx942, which set of forwards is loaded
        if spec.arch == "gfx942":
            self.device = spec.choice("device", DEVICES, "mi308" if _is_mi308(spec, self.release) else "mi300")

    def resolved(self, direction: Direction) -> dict[str, object]:
        """The options that one pass reads, as a resolved spec has them."""
        options = {**self.release.resolved(direction), "bf16_cast": self.rounding.value}
        if self.is_gfx1250:
            options["dispatch"] = "forced" if self.forced else "checked"
        options["addressing"] = "shipped" if self.shipped else "repaired"
        if direction == "backward":
            options["atomic_bits"] = self.atomic_bits
        elif self.device:
            options["device"] = self.device
        return options


def pci_id_option(spec: Spec) -> int | None:
    """The GPU's PCI device id, if the spec has one."""
    text = spec.options.get("pci_id")
    if text is not None and not re.fullmatch("0x[0-9a-fA-F]{1,4}", text):
        raise BadInput(f"pci_id={text} is not valid; give the GPU's PCI device id in hexadecimal, such as 0x74a2")
    return None if text is None else int(text, 16)


def _is_mi308(spec: Spec, release: AiterRelease) -> bool:
    """As AITER's host tells it. Where the spec has no PCI id, the compute units of a whole MI308 stand for one."""
    pci_id = pci_id_option(spec)
    if pci_id is not None and release.mi308_by_pci_id:
        return pci_id in _MI308_PCI_IDS
    return compute_units(spec) in _MI308_COMPUTE_UNITS


def open_points(request: Request, kernel: V3Object) -> Iterator[str]:
    """Where this release leaves open what happens, and what the model then takes."""
    release = kernel.release
    if isinstance(kernel, ForwardObject) and kernel.arch == "gfx942":
        units = compute_units(request.spec)
        if not release.mi308_by_pci_id and units not in (_MI300_COMPUTE_UNITS, *_MI308_COMPUTE_UNITS):
            yield f"{release} fails to load a forward on {units} compute units. This is that of {kernel.device}."
        if release.reads_seqlen_early and (kernel.hdim_q, kernel.mask) == (192, "bottom_right"):
            yield f"In {release} this object uses seqlen_q without waiting for its load. The model takes it as loaded."
    is_one_of_three = isinstance(kernel, BackwardObject) and kernel.rounds_in_software
    if is_one_of_three and kernel.arch == "gfx950" and release.gfx950_ignores_backward_cast:
        yield f"On gfx950 {release} launches this backward with any of its three roundings. bf16_cast says which ran."


def choose_object(request: Request, options: V3Options) -> Choice[ForwardObject | BackwardObject]:
    """The object that AITER's C++ dispatcher launches."""
    spec = request.spec
    problem = request.problem
    choice = _forward(request, options) if request.direction == "forward" else _backward(request, options)
    if choice.instance is None:
        cause = f"AITER's v3 dispatcher declines this {request.direction}: {choice.cause}"
        if options.forced:
            raise NotModelled(f"dispatch=forced is not modelled on {spec.arch}. {cause}")
        return Choice(None, choice.refused, cause=cause)

    notes = [f"AITER would launch this and ignore {name}" for name in _IGNORED_FEATURES if name in problem.features]
    if isinstance(choice.instance, BackwardObject) and choice.instance.lacks_a_row:
        notes.append(f"{options.release} has no row for this object, and declines the call; a harness can launch it")
    has_one_rounding = spec.arch == "gfx950" and choice.instance.rounding is None and problem.dtype != "fp16"
    if has_one_rounding and options.rounding is not Rounding.NEAREST_EVEN:
        notes.append(f"this object rounds to nearest even; AITER ignores bf16_cast={options.rounding} for it")
    return Choice(choice.instance, choice.refused, (*choice.path, *listed.rows_taken(choice.instance), *notes))


def _forward(request: Request, options: V3Options) -> Choice[ForwardObject]:
    problem = request.problem
    mask = mask_kind(problem)
    path = []
    may_swap_mask = not problem.varlen or options.release.group_top_left_as_bottom_right
    if mask == "top_left" and _is_square(problem) and may_swap_mask:
        mask = "bottom_right"
        if problem.seqlens_q != problem.seqlens_k:
            path.append("AITER compares only the total lengths, and runs bottom_right for this top_left mask")
    objects = [each for each in listed.forwards(request, options.release) if each.device == options.device]
    found, cause = _narrow(request, options, objects, (problem.hdim_q, problem.hdim_v), {"mask": mask})
    if not found:
        return Choice(None, cause=cause)
    has_one_row = problem.dtype == "fp8" and options.device and not found[0].listed
    if has_one_row and options.rounding is not Rounding.NEAREST_AWAY:
        return Choice(None, cause=f"{found[0].name} is listed under bf16_cast=nearest_away only")
    return Choice(found[0], path=tuple(path))


def _backward(request: Request, options: V3Options) -> Choice[BackwardObject]:
    problem = request.problem
    arch = request.spec.arch
    if problem.deterministic:
        return Choice(None, cause="it has no deterministic kernel")
    if problem.hdim_q % 8 or problem.hdim_v % 8:
        return Choice(None, cause="head dims must be multiples of 8")
    hdims = padded_hdims(problem)
    mask = mask_kind(problem)
    if mask == "bottom_right" and _runs_as_top_left(problem, options, arch, hdims[1]):
        mask = "top_left"
    if mask == "window" and options.release.window_needs_positive_side and max(problem.window) <= 0:
        return Choice(None, cause="a window needs a side above 0")

    objects = listed.backwards(request, options.release)
    if options.forced:
        objects = [*objects, *(each for each in objects_of(BackwardObject, arch, options.release) if each.lacks_a_row)]
    found, cause = _narrow(request, options, objects, hdims, {"atomic_bits": options.atomic_bits, "mask": mask})
    refused: list[Refusal] = []
    for candidate in found:
        reason = _misfit(request, candidate)
        if not reason:
            return listed.with_stages(request, Choice(candidate, tuple(refused)), options.rounding)
        refused.append(Refusal(candidate.name, reason))
        cause = f"{candidate.name} {reason}"
    return Choice(None, tuple(refused), cause=cause)


def padded_hdims(problem: Problem) -> tuple[int, int]:
    """The head dims under which a backward is looked up."""
    if problem.hdim_q == problem.hdim_v <= 192:
        return round_up(problem.hdim_q, 64), round_up(problem.hdim_v, 64)
    return problem.hdim_q, problem.hdim_v


def _runs_as_top_left(problem: Problem, options: V3Options, arch: str, hdim_v: int) -> bool:
    """Whether a bottom_right mask on equal lengths goes to the top_left object."""
    if problem.varlen or not _is_square(problem):
        return False
    if options.release.square_as_top_left == "most":
        return arch == "gfx942" or hdim_v != 128
    return options.release.square_as_top_left == "a16" and arch == "gfx942" and options.atomic_bits == 16


def _misfit(request: Request, candidate: BackwardObject) -> str | None:
    """Why an object's padding does not cover the problem."""
    problem = request.problem
    release = candidate.release
    if not candidate.pads_hdim and problem.hdim_q != candidate.hdim_q:
        return f"needs head dim {candidate.hdim_q}"
    if candidate.pads_lengths:
        return None
    needs_whole_tiles = release.unpadded_a32_whole_tiles and candidate.atomic_bits == 32
    multiple = candidate.tile_of("dq_dk_dv") if needs_whole_tiles else 64
    if not _is_square(problem) or problem.max_seqlen_k % multiple:
        return f"needs seqlen_q = seqlen_k, a multiple of {multiple}"
    if release.checks_unpadded_strides:
        batches_outside_rows = stride(request, "q", "batch") >= stride(request, "q", "row")
        if not (shares_strides(request) and batches_outside_rows):
            return "needs do with the strides of q, and v, dk and dv with those of k"
    return None


def _narrow(
    request: Request,
    options: V3Options,
    objects: Iterable[ObjectT],
    hdims: tuple[int, int],
    traits: Mapping[str, object],
) -> tuple[Sequence[ObjectT], str]:
    """The objects that have the problem's type and mode, these head dims and these traits. If none does, why not."""
    problem = request.problem
    if declined := [words for feature, words in _DECLINED_FEATURES.items() if feature in problem.features]:
        return [], f"it takes no {' and no '.join(declined)}"
    mask = traits["mask"]
    words = {
        "dtype": problem.dtype,
        "hdims": f"head dims {problem.hdim_q} and {problem.hdim_v}",
        "atomic_bits": f"{options.atomic_bits}-bit atomics",
        "mask": "a window" if mask == "window" else f"mask {mask}",
        "group": "group mode" if problem.varlen else "batch mode",
    }
    found = list(objects)
    owner = f"version {options.release.name}" if found and not found[0].listed else "the checkout's table"
    tested = []
    for name, value in {"dtype": problem.dtype, "hdims": hdims, **traits, "group": problem.varlen}.items():
        found = [each for each in found if getattr(each, name) == value]
        tested.append(words[name])
        if not found:
            return [], f"{owner} has no {request.spec.arch} object for {', '.join(tested)}"
    found = [each for each in found if _cast_of(each) in (None, options.rounding)]
    return found, f"{owner} has no {request.spec.arch} object for {', '.join(tested)}, bf16_cast={options.rounding}"


def _cast_of(kernel: ObjectT) -> Rounding | None:
    """The rounding that a call must ask for to get this object. None if any will do."""
    return next((row.cast for row in kernel.listed.values()), kernel.rounding)


def mask_kind(problem: Problem) -> MaskKind:
    """The problem's mask, as the tables tell masks apart."""
    if problem.window == (-1, -1):
        return "none"
    return problem.mask if problem.causal else "window"


def _is_square(problem: Problem) -> bool:
    seqlen_q, seqlen_k = total_lengths(problem)
    return seqlen_q == seqlen_k
