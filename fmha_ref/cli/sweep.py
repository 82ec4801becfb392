"""`fmha-ref sweep`."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from fmha_ref.cli.flags import GpuFlags, GridFlags, OverwriteFlag, PoolFlags, grouped
from fmha_ref.cli.judging import AcceptFlag, KnownFlags
from fmha_ref.cli.terminal import progress_bar, say
from fmha_ref.problem.errors import BadInput, NoKernel

if TYPE_CHECKING:
    from fmha_ref.workflows.sweeps.job import Record
    from fmha_ref.workflows.sweeps.results import Results

_FAILURES_SHOWN = 20
_SKIPS_SHOWN = 5
_WORTH_PROCESSES = 10  # seconds of work: each process takes about one to start


@dataclass(frozen=True)
class WorkerFlags(PoolFlags):
    """Where it runs."""

    shard: Annotated[str, Option(metavar="I/N", help="Run only part I of N, counted from 1.")] = "1/1"
    yes: Annotated[bool, Option("--yes", help="Start even if it will take more than an hour.")] = False


@dataclass(frozen=True)
class ResultFlags:
    """Results."""

    output: Annotated[Path | None, Option("--output", "-o", help="Write a line of JSON for each case.")] = None
    junit: Annotated[Path | None, Option(help="Write JUnit XML.")] = None
    resume: Annotated[bool, Option("--resume", help="Run only the cases that --output lacks.")] = False
    overwrite: OverwriteFlag = False


@grouped
def sweep(
    *,
    against: Annotated[
        str | None,
        Option(
            help="What judges each case: model (bits and addresses) or sanitizer (addresses only). "
            "By default sanitizer with --backend model, and otherwise model."
        ),
    ] = None,
    addresses_only: Annotated[bool, Option("--addresses-only", help="Sanitize without computing values.")] = False,
    accept: AcceptFlag = None,
    flags: GridFlags,
    findings: KnownFlags,
    outputs: ResultFlags,
    workers: WorkerFlags,
    gpu: GpuFlags,
) -> None:
    """Check every problem of a grid."""
    from fmha_ref.cli.working import announce, pool_of, sources_of
    from fmha_ref.families.profile import use_profile
    from fmha_ref.files.atomic_write import check_output
    from fmha_ref.workflows.grids.grid import load_grid
    from fmha_ref.workflows.sweeps.job import SweepJob
    from fmha_ref.workflows.sweeps.junit import check_junit, write_junit
    from fmha_ref.workflows.sweeps.results import open_results
    from fmha_ref.workflows.sweeps.sweep import run_sweep, shard_of, sweep_id

    if flags.profile:
        use_profile(flags.profile)
    backend = flags.backend
    against = against or ("sanitizer" if backend == "model" else "model")
    known = findings.read(outputs.overwrite, [*flags.files_read, outputs.output, outputs.junit])
    accepted = tuple(sorted(accept or ()))
    job = SweepJob(backend, against, addresses_only, sources_of(flags), gpu.repeat, gpu.library, accepted, known)
    flags.check_sources(backend)
    _check(outputs, findings)
    grid = load_grid(flags.grid, flags.kernel)
    identity = sweep_id(grid, job)
    inputs = [*flags.files_read, findings.known]
    if outputs.output:
        check_output(outputs.output, overwrite=True, keep=inputs)  # open_results judges its contents, under a lock
    if outputs.junit:
        check_junit(outputs.junit, identity, outputs.overwrite, outputs.resume, keep=[*inputs, outputs.output])

    indices = shard_of(len(grid), workers.shard)
    seconds = grid.core_seconds(indices, backend, values=not addresses_only)
    with ExitStack() as stack:
        path = outputs.output or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "results.jsonl"
        alone = backend in ("hip", "torch") or seconds < _WORTH_PROCESSES  # processes would share one GPU
        pool = stack.enter_context(pool_of(workers, alone))
        advice = "Take a part with --shard, use a cluster with --scheduler"
        if not outputs.resume:  # before --overwrite drops anything
            announce(seconds / pool.workers(), workers.yes, advice, f"these {len(indices):,} cases")
        results = stack.enter_context(open_results(path, identity, outputs.resume, outputs.overwrite))
        left = [index for index in indices if index not in results.statuses]
        again = results.outdated_cases(grid).intersection(left)
        if again:
            say(f"note: another version of fmha-ref judged {len(again):,} cases. Those lines stay, and they run again")
        seconds *= len(left) / max(len(indices), 1)
        if outputs.resume:
            announce(seconds / pool.workers(), workers.yes, advice, f"the remaining {len(left):,} cases")
        _follow(run_sweep(grid, left, job, pool, results, seconds), len(left))
        if outputs.junit:
            write_junit(outputs.junit, Path(flags.grid).stem, results, identity, outputs.overwrite)
        if findings.write_known:
            findings.write(results.finding_keys("listable"), results.finding_keys("harmful"), known)
        _conclude(results, len(left))


def _check(outputs: ResultFlags, findings: KnownFlags) -> None:
    if outputs.resume and not outputs.output:
        raise BadInput("--resume needs --output, the file with the results so far")
    if outputs.overwrite and not (outputs.output or outputs.junit or findings.write_known):
        raise BadInput("--overwrite needs --output, --junit or --write-known, the file that it replaces")


def _follow(records: "Iterator[Record]", total: int) -> None:
    from fmha_ref.cli.working import compile_notice
    from fmha_ref.workflows.sweeps.junit import headline

    failures = 0
    skips = 0
    with compile_notice(), progress_bar() as progress:
        for done, record in enumerate(records, 1):
            if record["status"] in ("fail", "error") and failures < _FAILURES_SHOWN:
                failures += 1
                print(f"{record['status']:<6}{record['name']}: {headline(record)}", flush=True)
                if "command" in record:
                    print(f"      {record['command']}", flush=True)
            elif record["status"] == "skip" and skips < _SKIPS_SHOWN:
                skips += 1
                print(f"skip  {record['name']}: {headline(record)}", flush=True)
            if progress:
                progress(done / total)


def _conclude(results: "Results", new: int) -> None:
    from fmha_ref.atomics.report import in_words

    known = sorted(results.finding_keys("known"))
    if known:
        print("known (no fault): " + "; ".join(map(in_words, known)))
    if any("addresses" in record for record in results):
        print("note: this kernel's addresses are not known, so each case only ran, and no access was checked")
    counts = Counter(results.statuses.values())
    earlier = f" ({counts.total() - new} from before)" if counts.total() > new else ""
    print(
        f"{counts.total()} cases{earlier}: {counts['pass']} passed, {counts['fail']} failed, "
        f"{counts['error']} errors, {counts['skip']} skipped for lack of a kernel or a model"
    )
    if counts["skip"] and counts["skip"] == counts.total():
        raise NoKernel(f"nothing was checked. The first case: {next(iter(results))['message']}")
    raise typer.Exit(1 if counts["fail"] or counts["error"] else 0)
