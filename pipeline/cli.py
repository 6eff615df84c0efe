"""The entry point: parse, run, and turn a fault into a message and an exit status."""

import errno
import logging
import signal
import sys
from collections.abc import Sequence

from brainbraid.pipeline.errors import DISK_FULL, BrainbraidError, CannotWriteError, NoInputError
from brainbraid.pipeline.options import parse

_SIGNALLED = 128
_UNWRITABLE = (*DISK_FULL, errno.EROFS, errno.EACCES, errno.EEXIST, errno.ENOTDIR)


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def main(arguments: Sequence[str] | None = None) -> int:
    usual = signal.signal(signal.SIGTERM, _interrupt)  # how a scheduler ends a job
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)

        from brainbraid.pipeline.resources import granted_cores, limit_threads

        # The numerical libraries read their thread counts on import.
        if options.command in ("submit", "status"):
            # --nprocs is for the jobs, which inherit this environment and must choose their own caches.
            limit_threads(1, caches=False)
        else:
            options.nprocs = getattr(options, "nprocs", None) or granted_cores()
            limit_threads(options.nprocs)

        from brainbraid.pipeline import commands
        from brainbraid.pipeline.workers import show_progress

        show_progress(logging.WARNING if "quiet" in options else logging.INFO)
        getattr(commands, options.command)(vars(options))
    except (BrainbraidError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in DISK_FULL
        advice = ". Make room, and the same command takes up the work again." if full else ""
        print(f"brainbraid: {error}{advice}", file=sys.stderr)
        if isinstance(error, BrainbraidError):
            return error.exit_status
        return (CannotWriteError if error.errno in _UNWRITABLE else NoInputError).exit_status
    except KeyboardInterrupt as interruption:
        print("brainbraid: interrupted. The same command takes up the work again.", file=sys.stderr)
        return _SIGNALLED + int(next(iter(interruption.args), signal.SIGINT))
    finally:
        signal.signal(signal.SIGTERM, usual)
    return 0
