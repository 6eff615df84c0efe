"""Running jobs in worker processes, so that even a crash takes only its own job down.

The usual pools do not fit: one dead worker fails all their jobs, their workers outlive a killed parent,
and loky replaces a worker whose memory has grown, which costs the import of torch each time.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, Self

import cloudpickle

from brainbraid.pipeline.errors import BrainbraidError
from brainbraid.pipeline.resources import environment

_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import _serve; _serve(*sys.argv[1:4])"


class WorkerDiedError(BrainbraidError):
    """The process of a job ended without an answer."""


def show_progress(level: int) -> None:
    """Send brainbraid's messages to the standard error stream."""
    logger = logging.getLogger("brainbraid")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(level)
    logger.propagate = False


class Workers:
    """A fixed number of processes, each with a fixed number of threads, kept from job to job.

    ``warm`` names a module that they import at once, while the caller is still preparing their jobs.
    """

    def __init__(self, processes: int, threads: int, warm: str | None = None) -> None:
        self._workers = [_Worker(threads, warm) for _ in range(processes)]
        self._feeders: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def keep(self, processes: int) -> None:
        """End all but this many processes."""
        while len(self._workers) > processes:
            self._workers.pop().end()

    def close(self) -> None:
        """End the processes, and any job that is still running."""
        self.keep(0)
        while self._feeders:
            self._feeders.pop().join(timeout=1)  # time to let go of what they hold

    def map[Job](
        self,
        function: Callable[[Job], Any],
        jobs: Iterable[Job],
        holding: Callable[[Job], AbstractContextManager[object]] = nullcontext,
    ) -> Iterator[tuple[Job, Any]]:
        """Yield each job as it ends, with its result or with the exception that ended it.

        ``holding`` is entered around each job in this process, so that it is left even if the worker dies.
        """
        waiting = deque(jobs)
        count = len(waiting)
        results: SimpleQueue[tuple[Job, Any]] = SimpleQueue()

        def feed(worker: _Worker) -> None:
            while not worker.ended:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                try:
                    with holding(job):
                        result = worker.call(function, job)
                except Exception as error:
                    result = error
                results.put((job, result))

        for worker in self._workers:
            self._feeders.append(threading.Thread(target=feed, args=(worker,), daemon=True))
            self._feeders[-1].start()
        try:
            yield from (results.get() for _ in range(count))
        finally:
            waiting.clear()


class _Worker:
    def __init__(self, threads: int, warm: str | None) -> None:
        self.ended = False
        self._threads, self._warm = threads, warm
        self._turn = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._channel, theirs = Pipe()
        level = logging.getLogger("brainbraid").getEffectiveLevel()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _START,
                    str(theirs.fileno()),
                    str(level),
                    self._warm or "",
                    *sys.path,
                ],
                stdin=subprocess.PIPE,
                env=os.environ | environment(self._threads),
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that it can be ended with the programs that it started
            )

    def call(self, function: Callable[[Any], Any], job: object) -> Any:
        with self._turn:
            if self._process.returncode is not None and not self.ended:
                self._start()
            try:
                self._channel.send_bytes(cloudpickle.dumps((function, job)))
                answer = self._channel.recv_bytes()
            except EOFError, OSError:
                raise WorkerDiedError(_cause_of_death(self._kill())) from None
        return pickle.loads(answer)

    def end(self) -> None:
        self.ended = True
        self._kill()
        with self._turn:
            self._kill()  # A job may have started another meanwhile.

    def _kill(self) -> int:
        process = self._process
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.stdin:
            process.stdin.close()
        return process.wait()


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The process was killed, most often for lack of memory. Give it more, or lower --nprocs."
    return f"The process ended: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}."


def _serve(descriptor: str, level: str, warm: str) -> None:
    """Be a worker: answer jobs for as long as the parent holds the other end of the standard input."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def end_with_parent() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    show_progress(int(level))
    os.set_inheritable(int(descriptor), False)
    channel = Connection(int(descriptor))
    if warm:
        import_module(warm)
    with suppress(EOFError, ConnectionError):
        while True:
            channel.send_bytes(_answer(channel.recv_bytes()))


def _answer(message: bytes) -> bytes:
    try:
        function, job = pickle.loads(message)
        answer: bytes = cloudpickle.dumps(function(job))
    except Exception as error:
        details = "In a worker:\n" + "".join(traceback.format_exception(error))
        error.add_note(details)
        try:
            pickle.loads(answer := cloudpickle.dumps(error))
        except Exception:
            answer = pickle.dumps(RuntimeError(details))
    return answer
