"""What Slurm's controller knows: its queue and its limits."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

from brainbraid.pipeline.errors import BrainbraidError

log = logging.getLogger(__name__)

USUAL_ARRAY_SIZE = 1001
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ASKS_TOO_MUCH = re.compile("PartitionConfig|PartitionTimeLimit|BadConstraints|(QOS|Assoc)Max.*PerJob.*")


class SlurmError(BrainbraidError):
    """Slurm did not answer, or refused."""

    exit_status = 69


@dataclass(frozen=True)
class Queued:
    """A job, or one task of an array, that has not ended."""

    name: str
    job: str
    task: int | None
    pending: bool
    reason: str

    def __str__(self) -> str:
        why = f" ({self.reason})" if self.pending and self.reason != "None" else ""
        if self.pending and _ASKS_TOO_MUCH.fullmatch(self.reason):
            why += f" asks for more than is allowed: `scancel {self.job}`, and submit with other limits"
        return f"Job {self.job}{'' if self.task is None else f'_{self.task}'}{why}"


def is_installed() -> bool:
    return all(map(shutil.which, ("sbatch", "squeue", "scontrol")))


def queue(names: Collection[str]) -> list[Queued]:
    """List the jobs of these names, whoever sent them."""
    if not names or not is_installed():
        return []
    options = ["--all", "--array", "--noheader", "--format=%j|%F|%K|%T|%r", "--name=" + ",".join(names)]
    rows = [line.split("|", 4) for line in _ask("squeue", *options).splitlines()]
    return [
        Queued(name, job, int(task) if task.isdigit() else None, state in _WAITING, reason)
        for name, job, task, state, reason in rows
    ]


def array_limit() -> int:
    """Return the most tasks that one array may have."""
    try:
        configuration = _ask("scontrol", "show", "config") if is_installed() else ""
    except SlurmError:
        log.warning("scontrol did not answer, so arrays are split at the usual %d tasks.", USUAL_ARRAY_SIZE)
        configuration = ""
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", configuration)
    if not (limit := min(map(int, limits), default=USUAL_ARRAY_SIZE)):
        raise SlurmError("This cluster allows no job arrays: its MaxArraySize is 0.")
    return limit


def node_cores(partition: str | None) -> int | None:
    """Return the cores of the largest node of a partition, or of the default one, if Slurm tells."""
    try:
        nodes = _ask("sinfo", "--noheader", "--exact", "--format=%P %c") if shutil.which("sinfo") else ""
    except SlurmError:
        return None
    name = rf"{re.escape(partition)}\*?" if partition else r"\S+\*"
    return max(map(int, re.findall(rf"^{name} (\d+)", nodes, re.MULTILINE)), default=None)


def _ask(*words: str) -> str:
    # A user's own defaults for squeue could hide jobs, which would then be sent twice.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=variables)
    if done.returncode:
        raise SlurmError(f"{words[0]} failed: {done.stderr.strip()}")
    return done.stdout
