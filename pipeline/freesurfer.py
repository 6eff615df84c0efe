"""FreeSurfer's measures as one more record of a visit, running recon-all first where asked."""

import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from brainbraid.pipeline.discovery.freesurfer import subject_id
from brainbraid.pipeline.records import Record, ScanId, clear_failure, last_success, note_failure, store
from brainbraid.workflows.anatomical.freesurfer import stats
from brainbraid.workflows.anatomical.freesurfer.settings import FreeSurferSettings
from brainbraid.workflows.fingerprint import code_version, fingerprint
from brainbraid.workflows.scans import ScanError

if TYPE_CHECKING:
    from brainbraid.pipeline.discovery import Acquisition

log = logging.getLogger(__name__)

KIND = "freesurfer"
VERSION_FACT, FOLDER_FACT = stats.VERSION_FACT, stats.FOLDER_FACT


def record_freesurfer(out: Path, participant: str, session: str | None, subject: Path) -> Record:
    """Store the measures of a recon-all folder, unless they are stored already."""
    scan = ScanId(participant, session, KIND)
    key = fingerprint(str(subject), sorted(subject.glob("stats/*.stats")), code_version(stats.__name__))
    earlier = last_success(out, scan)
    if earlier and earlier.key == key and earlier.is_whole(out) and not stats.unfinished(subject):
        clear_failure(out, scan)
        return earlier
    with tempfile.TemporaryDirectory() as folder:
        try:
            product = stats.tabulate(subject, Path(folder))
        except ScanError as error:
            log.error("%s failed: %s", scan.name, error)
            return note_failure(out, scan, str(error))
        return store(
            out,
            scan,
            product,
            datatype="anat",
            key=key,
            settings={},
            recipe={"method": 1},
            sources=[subject.name],
        )


def unless_gone(out: Path, record: Record) -> Record:
    """Mark a record absent if its recon-all folder was deleted from a directory that remains."""
    if record.scan.kind == KIND and record.usable:
        subject = Path(record.facts[FOLDER_FACT])
        if subject.parent.is_dir() and not subject.exists():
            return note_failure(out, record.scan, f"{subject} is gone.", "absent")
    return record


def reconstruct(t1w: Acquisition, found: Path | None, settings: FreeSurferSettings, work_dir: Path) -> Path:
    """Return a visit's finished recon-all folder, running or resuming recon-all if there is none."""
    own = settings.subjects_dir / subject_id(t1w.participant, t1w.session)
    if found and found.resolve() != own and not stats.unfinished(found):
        return found
    if t1w.problem:
        raise ScanError(t1w.problem)

    from brainbraid.workflows.anatomical.freesurfer.workflow import init_freesurfer_wf
    from brainbraid.workflows.nodes import run_workflow

    # How many cores a person gets is known only here, once the memory has limited how many run at a time.
    settings = replace(settings, threads=int(os.environ.get("OMP_NUM_THREADS", settings.threads)))
    log.info("recon-all of %s started", own.name)
    run_workflow(
        init_freesurfer_wf(scans=t1w.scans, subject_id=own.name, settings=settings), work_dir / own.name
    )
    return own
