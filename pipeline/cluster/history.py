"""What was sent for an output folder, and how it ended.

Each submission is a numbered folder of ``OUT/jobs``. A job there has a script ``NAME.sh``, logs, and, if
it processes people, a list ``NAME.tsv`` with a line of labels for each task. Jobs are found in the queue
by name, so no job number has to be recorded and an interrupted submission loses track of nothing.
"""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from brainbraid.pipeline.cluster import slurm

JOBS = "jobs"
FINISHED = "Finished."
"""What a script prints last if its command succeeded."""
OUT_OF_TIME = "Slurm ended the job at its time limit."
OUT_OF_MEMORY = "The job ran out of memory."
NEVER_STARTED = "The job never started: it was cancelled or refused, or the job before it failed."

_SLURM_SAYS = {
    r"DUE TO TIME LIMIT": OUT_OF_TIME,
    r"oom[-_]kill|[Ee]xceeded (job )?memory limit": OUT_OF_MEMORY,
    r"DUE TO PREEMPTION": "Slurm gave the job's place to another.",
    r"DUE TO NODE FAILURE": "The job's node failed.",
    r"CANCELLED AT": "The job was cancelled.",
}
_TAIL_BYTES = 8192


@dataclass(frozen=True)
class Attempt:
    """One job, or one task of an array."""

    submission: Path
    job: str
    task: int | None
    queued: slurm.Queued | None

    @property
    def log(self) -> Path:
        return self.submission / (f"{self.job}.log" if self.task is None else f"{self.job}_{self.task}.log")

    @property
    def sent(self) -> float:
        return (self.submission / f"{self.job}.sh").stat().st_mtime

    def stopped_by(self) -> str | None:
        """Return why Slurm ended it, if Slurm did."""
        # Older releases sign their lines "slurmstepd", and newer ones begin with the time.
        said = "\n".join(line for line in self._tail() if "slurmstepd" in line or "error: " in line)
        return next((cause for pattern, cause in _SLURM_SAYS.items() if re.search(pattern, said)), None)

    def failure(self) -> str | None:
        """Return why it failed, or None if it succeeded. For one that has left the queue."""
        if not self.log.exists():
            return NEVER_STARTED
        lines = self._tail()
        if FINISHED in lines:
            return None
        own = [line.removeprefix("brainbraid: ") for line in lines if line.startswith("brainbraid: ")]
        last = f"The job ended early, after: {lines[-1]}" if lines else "The job ended without a word."
        return self.stopped_by() or (own[-1] if own else last)

    def _tail(self) -> list[str]:
        if not self.log.exists():
            return []
        with self.log.open("rb") as stream:
            stream.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            return list(filter(None, stream.read().decode(errors="replace").splitlines()))


@dataclass(frozen=True)
class History:
    people: dict[str, list[Attempt]]
    """Each person's attempts, oldest first."""
    others: list[Attempt]
    """The group and study jobs of the last submission, in their order."""
    queued: list[slurm.Queued]
    next_folder: Path

    def in_queue(self, label: str) -> Attempt | None:
        return next((attempt for attempt in self.people.get(label, ()) if attempt.queued), None)


def job_name(submission: Path, job: str) -> str:
    token = hashlib.sha256(os.fsencode(submission)).hexdigest()[:10]
    return f"brainbraid-{job}-{token}"


def read_history(out: Path) -> History:
    """Read the submissions of an output folder, and ask Slurm about their jobs."""
    root = out.resolve() / JOBS
    numbered = {int(path.name): path for path in root.glob("*") if path.name.isdecimal()}
    folders = [numbered[number] for number in sorted(numbered)]
    scripts = {
        job_name(folder, path.stem): path for folder in folders for path in sorted(folder.glob("*.sh"))
    }
    queued = slurm.queue(scripts)
    by_task = {(entry.name, entry.task): entry for entry in queued}
    people: dict[str, list[Attempt]] = {}
    others = []
    for name, script in scripts.items():
        folder, job, listed = script.parent, script.stem, script.with_suffix(".tsv")
        if listed.exists():
            for task, line in enumerate(os.fsdecode(listed.read_bytes()).splitlines()):
                for label in line.split("\t"):
                    attempt = Attempt(folder, job, task, by_task.get((name, task)))
                    people.setdefault(label.removeprefix("sub-"), []).append(attempt)
        elif folder == folders[-1]:
            array = re.search(rb"^#SBATCH --array=0-(\d+)", script.read_bytes(), re.MULTILINE)
            for number in range(int(array[1]) + 1) if array else [None]:
                others.append(Attempt(folder, job, number, by_task.get((name, number))))
    return History(people, others, queued, root / f"{max(numbered, default=0) + 1:03d}")
