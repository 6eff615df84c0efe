"""One writer at a time, across machines.

Cluster file systems often have no ``flock``, or one that holds only within a node. So a lock is a file
that its holder keeps touching. A killed holder's is taken over: at once on the same machine, and from
another after it has lain untouched for ``LEASE_SECONDS``.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

log = logging.getLogger(__name__)

LEASE_SECONDS = 60
_PATIENCE_SECONDS = 5


@contextmanager
def locked(path: Path, what: object) -> Iterator[None]:
    """Hold the lock on ``what``, waiting for as long as another run does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 6)
    try:
        lease.acquire(timeout=_PATIENCE_SECONDS, poll_interval=0.1)
    except Timeout:
        log.warning("Waiting for another run that is writing %s.", what)
        while not lease.is_locked:
            # A run that was killed, or met a full disk, before it had signed the lock: no lease ever ends it.
            with suppress(FileNotFoundError):
                if not path.stat().st_size and last_sign_of_life(path) is None:
                    path.unlink()
            with suppress(Timeout):
                lease.acquire(timeout=_PATIENCE_SECONDS, poll_interval=1)
    try:
        yield
    finally:
        lease.release()


def last_sign_of_life(path: Path) -> float | None:
    """Return when a lock's holder last touched it, unless it is free or has expired."""
    try:
        touched = path.stat().st_mtime
    except FileNotFoundError:
        return None
    return touched if time.time() - touched < LEASE_SECONDS else None
