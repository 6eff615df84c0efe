"""One look at every person: who is up to date, who is in the queue, and what the others need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brainbraid.pipeline.check import check_acquisition
from brainbraid.pipeline.cluster import launchers
from brainbraid.pipeline.cluster.history import OUT_OF_MEMORY, OUT_OF_TIME, History
from brainbraid.pipeline.cluster.settings import ClusterSettings
from brainbraid.pipeline.needs import Need, person_need
from brainbraid.pipeline.participant import ParticipantRun
from brainbraid.pipeline.receipts import ReceiptChecker
from brainbraid.pipeline.records import read_records


@dataclass(frozen=True)
class Survey:
    missing: dict[str, Need]
    busy: list[str]
    done: int
    visits: int
    has_diffusion: bool
    files: list[Path]
    errors: list[str]
    """Why some scans of the missing people will fail."""


def survey(
    run: ParticipantRun,
    labels: Sequence[str],
    options: Mapping[str, Any],
    settings: ClusterSettings,
    history: History,
) -> Survey:
    image = launchers.image_name(settings.container) if settings.container else None
    receipts, recon_all = ReceiptChecker(run.out), "run_freesurfer" in options
    missing, busy, visits, kinds = {}, [], set(), set()
    files: list[Path] = []
    errors: list[str] = []
    done = 0
    for label in labels:
        found, t1ws = run.find(label)
        request = run.request(found, t1ws, image, recon_all)
        visits |= {(label, acquisition.session) for acquisition in found}
        kinds |= {acquisition.kind for acquisition in found}
        files += request.files.values()
        if history.in_queue(label):
            busy.append(label)
            continue
        records = [record for record in read_records(run.out, label) if record.scan.kind != "freesurfer"]
        if not found and not any(record.usable for record in records):
            continue
        sound = records and all(own.status != "failed" and own.is_whole(run.out) for own in records)
        if sound and receipts.holds(label, request):
            done += 1
            continue
        for acquisition in found:
            problems, _ = check_acquisition(acquisition, run.settings["pet"])
            errors += [problem.message for problem in problems if problem.severity == "error"]
        need = person_need(found, run.settings["dwi"], recon_all)
        causes = [attempt.stopped_by() for attempt in history.people.get(label, ())]
        missing[label] = Need(
            need.seconds * 2 ** causes.count(OUT_OF_TIME), need.gigabytes * 2 ** causes.count(OUT_OF_MEMORY)
        )
    return Survey(missing, busy, done, len(visits) or len(labels), "dwi" in kinds, files, errors)
