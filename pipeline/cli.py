"""The entry point: parse, run, and turn a fault into a message and an exit status."""

import errno
import logging
import sys
from collections.abc import Sequence

from brainbraid.pipeline.errors import BrainbraidError, CannotWriteError, NoInputError
from brainbraid.pipeline.options import parse

_INTERRUPTED = 130
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EEXIST, errno.ENOTDIR)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)

        from brainbraid.pipeline.resources import granted_cores, limit_threads

        # The numerical libraries read their thread counts on import.
        options.nprocs = getattr(options, "nprocs", None) or granted_cores()
        limit_threads(options.nprocs)

        from brainbraid.pipeline import commands
        from brainbraid.pipeline.workers import show_progress

        show_progress(logging.WARNING if "quiet" in options else logging.INFO)
        getattr(commands, options.command)(vars(options))
    except (BrainbraidError, OSError) as error:
        print(f"brainbraid: {error}", file=sys.stderr)
        if isinstance(error, BrainbraidError):
            return error.exit_status
        return (CannotWriteError if error.errno in _UNWRITABLE else NoInputError).exit_status
    except KeyboardInterrupt:
        print("brainbraid: interrupted. The same command takes up the work again.", file=sys.stderr)
        return _INTERRUPTED
    return 0
