"""``brainbraid status``: who is done, running, pending or failed, from the records, queue and logs."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from brainbraid.pipeline.cluster import slurm
from brainbraid.pipeline.cluster.history import Attempt, History, read_history
from brainbraid.pipeline.errors import NoInputError
from brainbraid.pipeline.locks import last_sign_of_life
from brainbraid.pipeline.records import UNFINISHED, lock_path, read_records, receipt_path

log = logging.getLogger(__name__)

_SHOWN = {"done": 0, "running": 10, "pending": 10, "failed": 30}
"""How many people of each state are named."""
STATES = tuple(_SHOWN)


@dataclass(frozen=True)
class Progress:
    """How far a person, or the group or study job, has come."""

    name: str
    state: str
    cause: str = ""
    log: Path | None = None


def read_progress(out: Path) -> tuple[list[Progress], list[Progress]]:
    """Return the progress of each person, and of the jobs that follow them."""
    history = read_history(out)
    labels = sorted({*history.people, *(path.parent.name[4:] for path in out.glob("sub-*/records"))})
    if not labels and not history.others:
        raise NoInputError(f"{out} holds no work of brainbraid. Give the OUT of `submit` or `participant`.")
    if history.others and not slurm.is_installed():
        log.warning("squeue is not on the PATH, so jobs that wait in the queue are shown as failed.")
    others = [_of_job(attempt.log.stem, attempt) for attempt in history.others]
    return [_of_person(out, label, history) for label in labels], others


def show_status(out: Path, *, everyone: bool = False) -> None:
    people, others = read_progress(out)
    counts = Counter(own.state for own in people)
    print(f"{len(people)} participants: " + ", ".join(f"{counts[state]} {state}" for state in STATES) + ".")
    for state in STATES:
        most = len(people) if everyone else _SHOWN[state]
        for own in [own for own in people if own.state == state][:most]:
            _show(own)
        if 0 < most < counts[state]:
            print(f"{counts[state] - most} more are {state}; --all lists them.")
    for own in others:
        _show(own)
    if any(own.state == "failed" for own in [*people, *others]):
        print("Mend what failed and run the same command again: only that is redone.")
    if all(own.state in ("done", "failed") for own in [*people, *others]):
        written = [
            out / name for name in ("group.html", "features", "study/report.html") if (out / name).exists()
        ]
        print(f"Results: {', '.join(map(str, written))}" if written else "The group level has not run yet.")


def _show(own: Progress) -> None:
    print(f"{own.name}: {own.state}. {own.cause}".strip() + (f"\n    log: {own.log}" if own.log else ""))


def _of_job(name: str, attempt: Attempt) -> Progress:
    written = attempt.log if attempt.log.exists() else None
    if attempt.queued:
        return Progress(
            name, "pending" if attempt.queued.pending else "running", f"{attempt.queued}.", written
        )
    cause = attempt.failure()
    return Progress(name, "failed" if cause else "done", cause or "", written)


def _of_person(out: Path, label: str, history: History) -> Progress:
    name, receipt = f"sub-{label}", receipt_path(out, label)
    attempt = history.in_queue(label) or next(reversed(history.people.get(label, [])), None)
    job = _of_job(name, attempt) if attempt else Progress(name, "failed", UNFINISHED)
    if attempt and attempt.queued:
        return job
    # A lock that was last touched before the job's last words is that job's, and dead.
    touched = last_sign_of_life(lock_path(out, label))
    if touched and not (job.log and touched <= job.log.stat().st_mtime):
        return Progress(name, "running", "Outside the queue.")

    records = read_records(out, label)
    causes = [
        f"{record.scan.name}: {' '.join(record.reasons)}"
        for record in records
        if record.status == "failed" and record.reasons != [UNFINISHED]
    ]
    if receipt.exists():
        finished = not attempt or job.state == "done" or receipt.stat().st_mtime >= attempt.sent
    else:  # the group level alone records FreeSurfer's measures
        finished = not attempt and bool(records) and all(own.scan.kind == "freesurfer" for own in records)
    if not finished:
        causes.insert(0, job.cause or UNFINISHED)
    return Progress(name, "failed" if causes else "done", " ".join(causes), job.log)
