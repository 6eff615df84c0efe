"""The entry point: parse, run, and turn a fault into a message and an exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from brainbraid.pipeline.errors import BrainbraidError, explain
from brainbraid.pipeline.parsing import parse

_SIGNALLED = 128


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
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    except (BrainbraidError, OSError) as error:
        fault = explain(error) if isinstance(error, OSError) else error
        print(f"brainbraid: {fault}", file=sys.stderr)
        return fault.exit_status
    except KeyboardInterrupt as interruption:
        print("brainbraid: interrupted. The same command takes up the work again.", file=sys.stderr)
        return _SIGNALLED + int(next(iter(interruption.args), signal.SIGINT))
    finally:
        signal.signal(signal.SIGTERM, usual)
    return 0
