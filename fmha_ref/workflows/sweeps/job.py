"""What a sweep does with each point. This is all that runs on a worker."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import fmha_ref
from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.backends import interface, model
from fmha_ref.backends.interface import RUN_OBJECTS
from fmha_ref.families.kernel import Defect
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.profile import PROFILE_VARIABLE, profile_in_use
from fmha_ref.gpu.emulator.errors import UnknownInstruction
from fmha_ref.problem.errors import BadInput, FmhaError, NoKernel, NotModelled, Unavailable
from fmha_ref.problem.options import check_choice
from fmha_ref.problem.printing import shell_line
from fmha_ref.verify.faults import with_known
from fmha_ref.verify.known import Key, Known, split_keys
from fmha_ref.verify.steps import verify_run
from fmha_ref.verify.verdict import PASSED, Policy, memory_verdict
from fmha_ref.workflows.goldens.manifest import joint_digest
from fmha_ref.workflows.grids.point import Point, name_of, recipe_of
from fmha_ref.workflows.lost_kernels import lost_kernel
from fmha_ref.workflows.pools import check_version
from fmha_ref.workflows.recipe_flags import flags_of, flags_of_sources

Record = dict[str, Any]  # one line of a sweep's results (docs/reference/formats.md)
Chunk = list[tuple[int, Point]]  # points, each with its index in the grid


def _profile_digest() -> str | None:
    profile = profile_in_use()
    return hashlib.sha256(profile.to_json().encode()).hexdigest() if profile else None


@dataclass(frozen=True)
class SweepJob:
    """How each case is run and checked. Stored results hold a digest of its repr, so keep the fields as they are."""

    backend: str = "model"
    against: str = "sanitizer"
    addresses_only: bool = False
    sources: Sources = field(default_factory=Sources)
    repeat: int = 1
    library: str | None = None
    accept: tuple[str, ...] = ()  # verdicts that pass too
    known: Known = ()
    version: str = fmha_ref.__version__  # this and the profile decide results, so a worker's must be the same
    profile: str | None = field(default_factory=_profile_digest)

    def __post_init__(self) -> None:
        interface.check_backend(self.backend, self.settings())
        check_choice("--against", self.against, ("model", "sanitizer"))
        if self.backend == self.against:
            raise BadInput("the model always equals itself: name another --backend, or use --against sanitizer")
        if self.addresses_only and self.backend != "model":
            raise BadInput("--addresses-only walks the model's schedule, so it takes no other --backend")
        if self.against == "sanitizer":
            interface.check_sees_addresses(self.backend)
        if "near" in self.policy.accepted and self.against == "sanitizer":
            raise BadInput("--accept near is about bits, and --against sanitizer compares none")

    @property
    def policy(self) -> Policy:
        """The rules of a gate, with what the user accepts."""
        return Policy.of(self.accept, strict=True, known=self.known)

    def settings(self, threads: int | None = None) -> interface.Settings:
        """The backend's settings for one case."""
        return interface.Settings(threads=threads, sources=self.sources, repeat=self.repeat, library=self.library)


def run_chunk(job: SweepJob, chunk: Chunk, threads: int | None = 1) -> list[Record]:
    """Run and check each point. A case that raises becomes a record too."""
    check_version(job.version)
    if job.profile != _profile_digest():
        raise Unavailable(f"a worker's profile is not this sweep's; give every worker the same {PROFILE_VARIABLE}")
    return [_run_point(job, index, point, threads) for index, point in chunk]


def record_of(index: int, point: Point, result: Record, seconds: float = 0.0) -> Record:
    """The line for one case. `result` has its status, and whatever was found."""
    return {"index": index, "name": name_of(point), **result, "point": point, "seconds": seconds}


def _run_point(job: SweepJob, index: int, point: Point, threads: int | None) -> Record:
    start = time.perf_counter()
    try:
        result = _check_point(job, point, job.settings(threads))
    except Unavailable:  # every other case would end the same way
        raise
    except UnknownInstruction as error:  # the kernel exists, so this is no case to skip
        result = {"status": "error", "message": str(error)}
    except (NoKernel, NotModelled) as error:
        result = _refused(job, point, error)
    except Exception as error:  # one case must not end the sweep
        result = {"status": "error", "message": str(error) if isinstance(error, FmhaError) else repr(error)}
    if result["status"] in ("fail", "error"):
        with suppress(FmhaError):  # the point itself may be what is wrong
            result["command"] = _command(job, point, result)
    return record_of(index, point, result, round(time.perf_counter() - start, 5))


def _refused(job: SweepJob, point: Point, error: NoKernel | NotModelled) -> Record:
    """A case that has lost its kernel fails. One that never had one is skipped."""
    lost = lost_kernel(recipe_of(point), job.sources if job.backend in RUN_OBJECTS else None, error)
    if lost:
        return {"status": "fail", "message": f"{lost}\n{error}", "lost_kernel": True}
    return {"status": "skip", "message": str(error)}


def _command(job: SweepJob, point: Point, result: Record) -> str:
    """The command that runs this case again."""
    flags = flags_of(recipe_of(point))
    if result.get("lost_kernel"):
        return shell_line("fmha-ref", "dispatch", *flags, *flags_of_sources(replace(job.sources, code_objects=())))
    flags += flags_of_sources(job.sources)
    if job.against == "sanitizer":
        return shell_line(
            "fmha-ref", "sanitize", *flags, *(["--backend", job.backend] if job.backend != "model" else [])
        )
    flags += ["--library", job.library] if job.library else []
    flags += ["--repeat", str(job.repeat)] if job.repeat > 1 else []
    return shell_line("fmha-ref", "diff", *flags, "--backend", job.backend)


def _check_point(job: SweepJob, point: Point, settings: interface.Settings) -> Record:
    recipe = recipe_of(point)
    if job.addresses_only:
        kernel = interface.kernel_of(recipe)
        kernel.require_addresses()
        report = model.walk(kernel, recipe.problem, recipe.placement)
        defects = tuple(defect for defect in kernel.defects if defect.shows_in is None)  # the others need values
        result = _sanitized(job, with_known(report, kernel, job.known, recipe.placement), defects)
        return result | {"kernel": str(kernel), "evidence": kernel.evidence.to_dict()}
    if job.against == "model" or job.backend == "model":
        # A case without a kernel is skipped before its inputs are made.
        interface.kernel_of(recipe, job.sources if job.backend in RUN_OBJECTS else None)
    run = interface.run(recipe.case(), job.backend, settings)
    case = run.to_case()
    facts = {"kernel": case.kernel, "evidence": run.evidence and run.evidence.to_dict()}
    facts["outputs"] = joint_digest(case.outputs)
    if job.against == "sanitizer":
        assert run.memory and run.kernel  # SweepJob has refused the backends that give none
        report = with_known(run.memory, run.kernel, job.known, case.placement, case.existing_inputs, run)
        # A real kernel may have been fixed, so only its own findings count.
        return _sanitized(job, report, run.defects if job.backend == "model" else ()) | facts
    found = verify_run(run, settings, job.policy)
    outcome = {"status": "pass"} if found else {"status": "fail", "message": str(found), "cause": found.cause}
    return outcome | {"verdict": found.verdict} | _finding_keys(found.faults.findings, found.faults.known) | facts


def _sanitized(job: SweepJob, report: MemoryReport, defects: tuple[Defect, ...]) -> Record:
    record: Record = {"status": "pass"}
    if job.policy.exit_status(memory_verdict(report.faults, defects)) != PASSED:
        lines = [*map(str, report.faults), *(f"known defect: {defect}" for defect in defects)]
        record = {"status": "fail", "message": "\n".join(lines)}
    record["faults"] = [{"kind": fault.kind, "tensor": fault.tensor, "count": fault.count} for fault in report.faults]
    if not report.checked:
        record["addresses"] = "not checked"
    if defects:
        record["defects"] = [defect.name for defect in defects]
    return record | _finding_keys(report.faults, report.known)


def _finding_keys(findings: tuple[Finding, ...], known: tuple[Finding, ...]) -> dict[str, list[Key]]:
    """Findings by kind, tensor and stage: those that a list accepted, could accept, and can never accept."""
    listable, harmful = split_keys(findings)
    lists = {"known": {each.key for each in known}, "listable": listable, "harmful": harmful}
    return {name: sorted(keys) for name, keys in lists.items() if keys}
