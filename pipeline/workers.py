"""Running jobs in worker processes, so that even a crash takes only its own job down."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import import_module
from queue import LifoQueue
from typing import Any, Self, TypeVar

from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from brainbraid.pipeline.errors import BrainbraidError
from brainbraid.pipeline.resources import environment

Job = TypeVar("Job")


class WorkerDiedError(BrainbraidError):
    """The process of a job ended without an answer."""


def show_progress(level: int) -> None:
    """Send brainbraid's messages to the standard error stream."""
    logger = logging.getLogger("brainbraid")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(level)
    logger.propagate = False


def _import(module: str) -> None:
    import_module(module)


class Workers:
    """A fixed number of processes, each with a fixed number of threads, kept from job to job.

    ``warm`` names a module that they import at once, while the caller is still preparing their jobs.
    """

    def __init__(self, processes: int, threads: int, warm: str | None = None) -> None:
        self._threads = threads
        self._dispatch = ThreadPoolExecutor(processes)
        self._all: list[ProcessPoolExecutor] = []
        self._idle: LifoQueue[ProcessPoolExecutor] = LifoQueue()
        for _ in range(processes):
            self._idle.put(self._start())
            if warm:
                self._all[-1].submit(_import, warm)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """End the processes, and any job that is still running."""
        self._dispatch.shutdown(wait=False, cancel_futures=True)
        while self._all:
            self._all.pop().shutdown(kill_workers=True)

    def map(self, function: Callable[[Job], Any], jobs: Iterable[Job]) -> Iterator[tuple[Job, Any]]:
        """Yield each job as it ends, with its result or with the exception that ended it."""
        futures = {self._dispatch.submit(self._call, function, job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.exception() or future.result()

    def _start(self) -> ProcessPoolExecutor:
        level = logging.getLogger("brainbraid").getEffectiveLevel()
        self._all.append(
            ProcessPoolExecutor(
                1, initializer=show_progress, initargs=(level,), env=environment(self._threads)
            )
        )
        return self._all[-1]

    def _call(self, function: Callable[[Job], Any], job: Job) -> Any:
        process = self._idle.get()
        try:
            return process.submit(function, job).result()
        except BrokenProcessPool:
            process = self._start()
            raise WorkerDiedError(
                "The process was killed, most often for lack of memory. Try a lower --nprocs."
            ) from None
        finally:
            self._idle.put(process)
