"""One person's scans, from the BIDS directory to derivatives and a quality-control page."""

import dataclasses
import glob
import logging
import os
import shutil
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from brainbraid.pipeline import freesurfer
from brainbraid.pipeline.atomic import remove_drafts, write_text
from brainbraid.pipeline.discovery import Acquisition, find_acquisitions, nearest_t1w
from brainbraid.pipeline.discovery.freesurfer import find_subjects
from brainbraid.pipeline.errors import DISK_FULL
from brainbraid.pipeline.kinds import KINDS, describe
from brainbraid.pipeline.quality import write_participant_page
from brainbraid.pipeline.receipts import (
    IMAGE_VARIABLE,
    Request,
    draft_receipt,
    make_request,
    write_receipt,
)
from brainbraid.pipeline.records import (
    RAW,
    UNFINISHED,
    Record,
    ScanId,
    clear_failure,
    last_success,
    note_failure,
    read_records,
    receipt_path,
    store,
)
from brainbraid.workflows.anatomical.freesurfer.settings import FreeSurferSettings
from brainbraid.workflows.fingerprint import code_version, fingerprint
from brainbraid.workflows.products import Product
from brainbraid.workflows.scans import ANATOMY_FILES, Anatomy, ScanError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParticipantRun:
    """What to do for each person."""

    bids: Path
    out: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings dataclass of each kind of scan that has one."""
    sessions: tuple[str, ...] = ()
    filters: Mapping[str, Any] | None = None
    derivatives: tuple[Path, ...] = ()
    subjects_dirs: tuple[Path, ...] = ()
    """Where to look for recon-all's output."""
    recon_all: FreeSurferSettings | None = None
    """How to run recon-all for whoever lacks it."""
    work_dir: Path | None = None
    """Where intermediate results are kept. Without it they go once a person is done."""

    def find(self, label: str) -> tuple[list[Acquisition], list[Acquisition]]:
        """Return the scans that are asked for, and the T1ws that they may lean on, of any visit."""
        found = find_acquisitions(
            self.bids, label, sessions=self.sessions, filters=self.filters, derivatives=self.derivatives
        )
        every = find_acquisitions(self.bids, label, filters=self.filters) if self.sessions else found
        return found, [acquisition for acquisition in every if acquisition.kind == "T1w"]

    def request(
        self, found: list[Acquisition], t1ws: list[Acquisition], image: str | None, recon_all: bool
    ) -> Request:
        nearest = [nearest_t1w(self.bids, item, t1ws) for item in found if KINDS[item.kind].needs_anatomy]
        return make_request(self.bids, [*found, *filter(None, nearest)], self.settings, image, recon_all)


def process_participant(run: ParticipantRun, label: str) -> list[Record]:
    """Bring a person's derivatives up to date, and return the outcome of each scan that was asked for.

    The caller holds the person's lock: a process that is busy with a scan could not keep one fresh.
    """
    folder = run.out / f"sub-{label}"
    found, t1ws = run.find(label)
    if not receipt_path(run.out, label).exists():  # Else the last run finished, and OUT need not be listed.
        remove_drafts(run.out, f".{glob.escape(folder.name)}.html")
    receipt_path(run.out, label).unlink(missing_ok=True)
    receipt = draft_receipt(run.request(found, t1ws, os.environ.get(IMAGE_VARIABLE), bool(run.recon_all)))
    shutil.rmtree(folder / ".work", ignore_errors=True)
    remove_drafts(folder)
    person = _Person(run, t1ws, run.work_dir or folder / ".work")
    try:
        for acquisition in sorted(found, key=lambda item: list(KINDS).index(item.kind)):
            person.outcome(acquisition)
        person.add_freesurfer(label, [acquisition for acquisition in found if acquisition.kind == "T1w"])
    finally:
        shutil.rmtree(folder / ".work", ignore_errors=True)
    unfiltered = (
        find_acquisitions(run.bids, label, derivatives=run.derivatives) if run.sessions or run.filters else []
    )
    existing = {*person.outcomes, *map(_scan_id, [*unfiltered, *t1ws])}
    for record in read_records(run.out, label):
        if record.scan.kind in KINDS and record.scan not in existing:
            note_failure(run.out, record.scan, "No longer in the BIDS directory.", "absent")
    write_participant_page(run.out, label, read_records(run.out, label))
    write_receipt(run.out, label, receipt, failed=not all(own.usable for own in person.outcomes.values()))
    return list(person.outcomes.values())


def _scan_id(found: Acquisition) -> ScanId:
    return ScanId(found.participant, found.session, found.kind, found.acq, found.tracer)


@dataclass
class _Person:
    run: ParticipantRun
    t1ws: list[Acquisition]
    work_dir: Path
    outcomes: dict[ScanId, Record] = field(default_factory=dict)

    def outcome(self, found: Acquisition) -> Record:
        scan = _scan_id(found)
        if scan not in self.outcomes:
            try:
                self.outcomes[scan] = self._update(scan, found)
            except Exception as error:
                self._fail(scan, error)
        return self.outcomes[scan]

    def add_freesurfer(self, label: str, t1ws: list[Acquisition]) -> None:
        subjects = {
            session: path for (_, session), path in find_subjects(self.run.subjects_dirs, [label]).items()
        }
        first_t1w = {t1w.session: t1w for t1w in reversed(t1ws)} if self.run.recon_all else {}
        for session in dict.fromkeys([*subjects, *first_t1w]):
            if session and self.run.sessions and session not in self.run.sessions:
                continue
            scan = ScanId(label, session, freesurfer.KIND)
            try:
                if self.run.recon_all and session in first_t1w:
                    subjects[session] = freesurfer.reconstruct(
                        first_t1w[session], subjects.get(session), self.run.recon_all, self.work_dir
                    )
                self.outcomes[scan] = freesurfer.record_freesurfer(
                    self.run.out, label, session, subjects[session]
                )
            except Exception as error:
                self._fail(scan, error)

    def _update(self, scan: ScanId, found: Acquisition) -> Record:
        if found.problem:
            raise ScanError(found.problem)
        out, kind = self.run.out, KINDS[found.kind]
        settings = kind.narrow(self.run.settings.get(found.kind), found)
        arguments = {"scans": found.scans, **kind.arguments(found)}
        context = Product(facts={"Choice of files": " ".join(found.notes)} if found.notes else {})
        if kind.needs_anatomy:
            arguments["anatomy"], origin = self._anatomy(found)
            context += origin

        recipe, earlier = kind.recipe(settings, found), last_success(out, scan)
        if earlier and earlier.recipe == recipe and "trackers" in earlier.settings:
            # Asking for one tracker, or no longer for tractograms, must not lose what is there.
            settings = dataclasses.replace(
                settings,
                trackers=tuple(dict.fromkeys([*earlier.settings["trackers"], *settings.trackers])),
                save_tractograms=settings.save_tractograms or earlier.settings["save_tractograms"],
            )
        key = fingerprint(arguments, describe(settings), context, code_version(kind.module))
        if earlier and earlier.key == key and earlier.is_whole(out):
            clear_failure(out, scan)
            log.debug("%s is up to date", scan.name)
            return earlier

        from brainbraid.workflows.nodes import run_workflow  # a rerun with nothing to do is spared Nipype

        started = time.monotonic()
        note_failure(out, scan, UNFINISHED)
        log.info("%s started", scan.name)
        workflow = kind.build(**arguments, **({"settings": settings} if settings else {}))
        record = store(
            out,
            scan,
            context + run_workflow(workflow, self.work_dir / scan.name)["product"],
            datatype=kind.datatype,
            key=key,
            settings=describe(settings),
            recipe=recipe,
            sources=[f"bids:{RAW}:{os.path.relpath(item.path, self.run.bids)}" for item in found.scans],
        )
        if not self.run.work_dir:
            shutil.rmtree(self.work_dir / scan.name, ignore_errors=True)
        reasons = "".join(f"\n    {reason}" for reason in record.reasons)
        log.info("%s %s in %.0f s%s", scan.name, record.status, time.monotonic() - started, reasons)
        return record

    def _anatomy(self, found: Acquisition) -> tuple[Anatomy | None, Product]:
        """Return the nearest T1w that could be processed, and what to record about the choice."""
        candidates = list(self.t1ws)
        while nearest := nearest_t1w(self.run.bids, found, candidates):
            # Of a visit's T1ws, the first that needs no second look.
            same_visit = (self.outcome(other) for other in candidates if other.session == nearest.session)
            record = next((own for own in same_visit if own.status == "done"), self.outcome(nearest))
            if record.usable:
                paths = {name: self.run.out / record.files[file] for name, file in ANATOMY_FILES.items()}
                flags = (f"It relies on {record.scan.name}, which is flagged.",) if record.reasons else ()
                return Anatomy(**paths), Product(facts={"T1w used": record.scan.name}, flags=flags)
            candidates.remove(nearest)
        return None, Product(facts={"T1w used": "none: it failed" if self.t1ws else "none"})

    def _fail(self, scan: ScanId, error: Exception) -> None:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, OSError) and cause.errno in DISK_FULL:
                raise cause from None  # No fault of the scan, and the next one would fare no better.
            cause = cause.__cause__ or cause.__context__
        shutil.rmtree(self.work_dir / scan.name, ignore_errors=True)  # A purged cache may be the cause.
        reason = str(error)
        if not isinstance(error, ScanError | OSError):
            details = self.run.out / scan.visit[0] / "records" / f"{scan.name}.log"
            write_text(details, "".join(traceback.format_exception(error)))
            reason = f"{type(error).__name__}: {error} (details in {details})"
        log.error("%s failed: %s", scan.name, reason)
        self.outcomes[scan] = note_failure(self.run.out, scan, reason)
