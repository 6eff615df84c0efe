"""The ``participant`` level: many people side by side on one machine."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from brainbraid.pipeline.errors import BrainbraidError, DataError, NothingMatchedError
from brainbraid.pipeline.kinds import KINDS
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.needs import person_need
from brainbraid.pipeline.participant import ParticipantRun, process_participant
from brainbraid.pipeline.records import lock_path, read_records
from brainbraid.pipeline.status import update_status, with_absent
from brainbraid.pipeline.workers import WorkerDiedError, Workers

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 10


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
            log.info("[%d/%d] sub-%s is finished", number, len(labels), label)
    if not counts:
        raise NothingMatchedError(f"No T1w, DWI or PET scan in {run.bids} matches the labels and filters.")
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    page = f"sub-{labels[0] if len(labels) == 1 else '*'}.html"
    summary = f"Scans: {summary}. See status.tsv and {page} in {run.out}."
    if counts["failed"]:
        raise DataError(
            f"{summary} Mend what failed and run this again, or go on to the group level without it."
        )
    log.info(summary)
