"""Where chunks of work run: in this process, in local ones, or on a Dask cluster. Each chunk is answered once."""

import asyncio
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import fmha_ref
from fmha_ref.problem.errors import Unavailable, missing_extra

CONNECT_SECONDS = 30
_AHEAD = 3  # chunks in flight for each worker, so that none waits for its next
WORKERS_DIED = "each worker that was given this case died"

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
Work = Callable[[list[ItemT], int | None], list[ResultT]]  # from a chunk and a count of threads; it must pickle


@dataclass(frozen=True)
class Pool:
    """Workers that chunks can be sent to."""

    submit: Callable[[Work[Any, Any], list[Any]], Future[list[Any]]]
    workers: Callable[[], int]  # a cluster may grow
    ahead: int = _AHEAD
    killed: tuple[type[Exception], ...] = ()  # says that a chunk took down every worker that it was given to
    broken: tuple[type[Exception], ...] = ()  # says that the pool itself has failed
    advice: str = ""

    def map(
        self, work: Work[ItemT, ResultT], chunks: Iterator[list[ItemT]], died: Callable[[ItemT], ResultT]
    ) -> Iterator[list[ResultT]]:
        """Yield each chunk's results as it finishes. `died` gives the result of an item that kills its workers.

        Few chunks are in flight, so memory does not grow with their number.
        """
        try:
            yield from self._map(work, chunks, died)
        except self.broken as error:
            raise Stopped(f"the workers stopped: {error!r}. {self.advice}") from error

    def _map(
        self, work: Work[ItemT, ResultT], chunks: Iterator[list[ItemT]], died: Callable[[ItemT], ResultT]
    ) -> Iterator[list[ResultT]]:
        running: dict[Future[list[ResultT]], list[ItemT]] = {}
        again: deque[list[ItemT]] = deque()  # the single items of a chunk that killed its workers
        while True:
            room = self.ahead * self.workers()
            while len(running) < room:
                chunk = again.popleft() if again else next(chunks, None)
                if not chunk:
                    break
                running[self.submit(work, chunk)] = chunk
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                chunk = running.pop(future)
                if not isinstance(future.exception(), self.killed):
                    yield future.result()
                elif len(chunk) > 1:
                    again.extend([item] for item in chunk)
                else:
                    yield [died(chunk[0])]


class Stopped(Unavailable):
    """The pool itself has failed."""


def check_version(version: str) -> None:
    """On a worker: refuse work that another version of fmha-ref has sent."""
    if version != fmha_ref.__version__:
        raise Unavailable(f"a worker has fmha-ref {fmha_ref.__version__}; install {version} on every worker")


@contextmanager
def local_pool(jobs: int, threads: int | None = None) -> Iterator[Pool]:
    """A pool of processes, since a small case spends most of its time in Python. One job runs in this process."""
    if jobs == 1:
        yield Pool(lambda work, chunk: _finished(work(chunk, threads)), lambda: 1, ahead=1)
        return
    context = multiprocessing.get_context("spawn")
    stop, stopper = context.Pipe(duplex=False)
    executor = ProcessPoolExecutor(jobs, context, _end_with, (stop,))
    try:
        yield Pool(
            lambda work, chunk: executor.submit(work, chunk, threads or 1),
            lambda: jobs,
            broken=(BrokenExecutor,),
            advice="If a process ran out of memory, give fewer --jobs",
        )
    finally:
        stopper.close()
        executor.shutdown(cancel_futures=True)


def _finished(results: list[ResultT]) -> Future[list[ResultT]]:
    future: Future[list[ResultT]] = Future()
    future.set_result(results)
    return future


def _end_with(stop: multiprocessing.connection.Connection) -> None:
    """The pipe closes when the work ends, even by a kill, so no worker is left behind."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        multiprocessing.connection.wait([stop])
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def cluster_pool(address: str, threads: int | None = None) -> Iterator[Pool]:
    """A pool on the Dask cluster at `address`. Dask runs a chunk again if its worker dies."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise missing_extra("cluster", "--scheduler") from error
    _check_scheduler(address)
    client = Client.__new__(Client)  # a client that fails to start must be closed too, or Python hangs at its exit
    try:
        client.__init__(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except Exception as error:  # the scheduler's own errors are raised here, whatever their type
        client.close()
        raise Unavailable(f"the Dask scheduler at {address} refused the work: {error!r}. Check --scheduler") from error
    with client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}.", file=sys.stderr)
        executor = client.get_executor(pure=False)
        yield Pool(
            lambda work, chunk: executor.submit(work, chunk, threads or 1),
            lambda: max(sum(client.nthreads().values()), 1),
            killed=(KilledWorker,),
            broken=(CancelledError, ImportError, OSError, RuntimeError),
            advice=f"See that the scheduler at {address} is up, and that it and its workers have fmha-ref",
        )


def _check_scheduler(address: str) -> None:
    """Dask's protocol changes between releases, and a client waits for ever for an answer that it cannot read."""
    import distributed

    async def ask_version() -> str:
        security = distributed.Security().get_connection_args("client")
        async with distributed.rpc(address, timeout=CONNECT_SECONDS, connection_args=security) as scheduler:
            versions = await scheduler.versions()
        return str(versions["packages"]["distributed"])

    try:
        theirs = asyncio.run(asyncio.wait_for(ask_version(), CONNECT_SECONDS))
    except Exception as error:  # what listens there may be anything
        raise Unavailable(f"no Dask scheduler answers at {address}: {str(error) or 'timed out'}") from error
    if theirs != distributed.__version__:
        raise Unavailable(
            f"the --scheduler at {address} has distributed {theirs}, and this machine has {distributed.__version__}. "
            "Install one version here, on the scheduler and on every worker"
        )
