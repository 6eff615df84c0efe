"""The ``participant`` level: many people side by side on one machine."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from brainbraid.pipeline.atomic import write_json, write_text
from brainbraid.pipeline.discovery import list_participants
from brainbraid.pipeline.errors import BrainbraidError, DataError, NothingMatchedError, UsageError
from brainbraid.pipeline.kinds import KINDS
from brainbraid.pipeline.participant import ParticipantRun, process_participant
from brainbraid.pipeline.people import some
from brainbraid.pipeline.records import read_records
from brainbraid.pipeline.status import update_status, with_absent
from brainbraid.pipeline.workers import WorkerDiedError, Workers

log = logging.getLogger(__name__)

GB_PER_PERSON = 3


def start_output(bids: Path, out: Path) -> None:
    """Make ``out`` a derivatives dataset, unless it would overwrite the input or another dataset."""
    inside = out.resolve().is_relative_to(bids.resolve())
    if inside and out.resolve().relative_to(bids.resolve()).parts[:-1][:1] != ("derivatives",):
        raise UsageError(f"{out} lies in the input. Choose a folder outside it, or one under derivatives/.")
    description = out / "dataset_description.json"
    if description.exists() and b"brainbraid" not in description.read_bytes():
        raise UsageError(f"{out} holds another dataset. Choose a new folder for the output.")
    generator = {"Name": "brainbraid", "Version": version("brainbraid")}
    write_json(
        description,
        {
            "Name": "brainbraid",
            "BIDSVersion": "1.10.0",
            "DatasetType": "derivative",
            "GeneratedBy": [generator],
        },
    )
    write_text(out / ".bidsignore", "*.html\nstatus.tsv\nfeatures/\nstudy/\nfigures/\nrecords/\n")


def choose_participants(bids: Path, labels: Sequence[str]) -> list[str]:
    known = list_participants(bids)
    asked = list(dict.fromkeys(label.removeprefix("sub-") for label in labels))
    if unknown := sorted(set(asked) - set(known)):
        raise NothingMatchedError(f"{bids} has no participant {some(unknown)}. It has: {some(known)}.")
    return asked or known


def run_participants(run: ParticipantRun, labels: Sequence[str], *, cores: int, memory: float) -> None:
    """Process people in as many processes as cores and memory allow; spare cores become threads."""
    processes = max(1, min(cores, len(labels), int(memory // GB_PER_PERSON)))
    log.info("Processing %d participant(s), %d at a time on %d core(s)", len(labels), processes, cores)
    counts: Counter[str] = Counter()
    with Workers(processes, cores // processes) as workers:
        for number, (label, outcome) in enumerate(workers.map(partial(process_participant, run), labels), 1):
            if isinstance(outcome, WorkerDiedError) or (
                isinstance(outcome, BrainbraidError) and len(labels) > 1
            ):
                log.error("sub-%s failed: %s", label, outcome)
                counts["failed"] += 1
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                counts.update(record.status for record in outcome)
            update_status(run.out, {label: with_absent(label, read_records(run.out, label), list(KINDS))})
            log.info("[%d/%d] sub-%s", number, len(labels), label)
    if not counts:
        raise NothingMatchedError(f"No T1w, DWI or PET scan in {run.bids} matches the labels and filters.")
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    summary = f"Scans: {summary}. See {run.out / 'status.tsv'}"
    if counts["failed"]:
        raise DataError(summary)
    log.info(summary)
