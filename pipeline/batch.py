"""The ``participant`` level: many people side by side on one machine."""

import json
import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

from brainbraid.pipeline.atomic import write_text
from brainbraid.pipeline.discovery import find_acquisitions, list_participants
from brainbraid.pipeline.discovery.freesurfer import find_subjects, subjects_dirs
from brainbraid.pipeline.errors import BrainbraidError, DataError, NothingMatchedError, UsageError
from brainbraid.pipeline.kinds import KINDS
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.needs import person_need
from brainbraid.pipeline.participant import ParticipantRun, process_participant
from brainbraid.pipeline.people import some
from brainbraid.pipeline.records import lock_path, read_records
from brainbraid.pipeline.status import update_status, with_absent
from brainbraid.pipeline.workers import WorkerDiedError, Workers
from brainbraid.workflows.pet.settings import bare_tracer

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 10


def check_output(run: ParticipantRun) -> None:
    """Refuse folders whose use would overwrite the input or another dataset."""
    bids, out = run.bids.resolve(), run.out
    for folder in filter(None, (out, run.work_dir)):
        inside = folder.resolve().is_relative_to(bids)
        if inside and folder.resolve().relative_to(bids).parts[:-1][:1] != ("derivatives",):
            raise UsageError(
                f"{folder} lies in the input. Choose a folder outside it, or under derivatives/."
            )
    description = out / "dataset_description.json"
    if description.exists() and b"brainbraid" not in description.read_bytes():
        raise UsageError(f"{out} holds another dataset. Choose a new folder for the output.")


def start_output(out: Path) -> None:
    """Make ``out`` a derivatives dataset. Of thousands of tasks, only the first few write anything."""
    description = {
        "Name": "brainbraid",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "brainbraid", "Version": version("brainbraid")}],
    }
    for name, text in {
        "dataset_description.json": json.dumps(description, indent=2) + "\n",
        ".bidsignore": "*.html\nstatus.tsv\nfeatures/\nstudy/\nfigures/\nrecords/\njobs/\n",
    }.items():
        if not (out / name).exists() or (out / name).read_bytes() != text.encode():
            write_text(out / name, text)


def choose_participants(bids: Path, labels: Sequence[str]) -> list[str]:
    known = list_participants(bids) or sorted({label for label, _ in find_subjects(subjects_dirs(bids))})
    asked = list(dict.fromkeys(label.removeprefix("sub-") for label in labels))
    if unknown := sorted(set(asked) - set(known)):
        raise NothingMatchedError(f"{bids} has no participant {some(unknown)}. It has: {some(known)}.")
    return asked or known


def check_tracers(run: ParticipantRun) -> None:
    """Refuse a PET setting for a tracer that nobody has, since the default would silently take its place."""
    unseen, seen = run.settings["pet"].named_tracers(), set()
    for label in list_participants(run.bids) if unseen else ():
        seen |= {bare_tracer(item.tracer) for item in find_acquisitions(run.bids, label) if item.tracer}
        if unseen <= seen:
            return
    if unseen:
        raise UsageError(
            f"No scan has the tracer {some(sorted(unseen - seen))}. There are: {some(sorted(seen))}."
        )


def run_participants(run: ParticipantRun, labels: Sequence[str], *, cores: int, memory: float) -> None:
    """Process people in as many processes as cores and memory allow; spare cores become threads."""
    processes = max(1, min(cores, len(labels)))
    if processes > 1:
        needs = [
            person_need(run.find(label)[0], run.settings.get("dwi"), bool(run.recon_all)) for label in labels
        ]
        # As many as fit even if the largest should meet.
        largest = sorted((need.gigabytes for need in needs), reverse=True)[:processes]
        processes = max(1, sum(total <= memory for total in accumulate(largest)))
    log.info("Processing %d participant(s), %d at a time on %d core(s)", len(labels), processes, cores)
    counts: Counter[str] = Counter()
    unlisted, updated = [], time.monotonic()
    with Workers(processes, cores // processes) as workers:
        outcomes = workers.map(
            partial(process_participant, run),
            labels,
            lambda label: locked(lock_path(run.out, label), f"sub-{label}"),
        )
        for number, (label, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, WorkerDiedError) or (
                isinstance(outcome, BrainbraidError) and len(labels) > 1
            ):
                log.error("sub-%s failed: %s", label, outcome)
                counts["failed"] += 1
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                counts.update(record.status for record in outcome)
            unlisted.append(label)
            if number == len(labels) or time.monotonic() - updated > _SECONDS_BETWEEN_UPDATES:
                rows = {own: with_absent(own, read_records(run.out, own), list(KINDS)) for own in unlisted}
                update_status(run.out, rows)
                unlisted, updated = [], time.monotonic()
            log.info("[%d/%d] sub-%s", number, len(labels), label)
    if not counts:
        raise NothingMatchedError(f"No T1w, DWI or PET scan in {run.bids} matches the labels and filters.")
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    summary = f"Scans: {summary}. See {run.out / 'status.tsv'}"
    if counts["failed"]:
        raise DataError(summary)
    log.info(summary)
