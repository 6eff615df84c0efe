"""The table of what became of every scan."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from brainbraid.pipeline.atomic import remove_drafts, replacing
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.records import Record, ScanId
from brainbraid.pipeline.tables import guard

COLUMNS = ("participant_id", "session_id", "scan", "acq", "tracer", "status", "reason")


def with_absent(participant: str, records: Sequence[Record], kinds: Sequence[str]) -> list[Record]:
    """Add an ``absent`` record for each kind of scan that a visit lacks."""
    have = {(record.scan.session, record.scan.kind) for record in records}
    sessions: set[str | None] = {session for session, _ in have if session} or {None}
    lacking = [ScanId(participant, s, kind) for s in sessions for kind in kinds if (s, kind) not in have]
    return sorted([*records, *(Record(scan, "absent") for scan in lacking)], key=lambda r: r.scan.name)


def update_status(out: Path, people: Mapping[str, Sequence[Record]]) -> None:
    """Replace these people's rows of ``status.tsv``, which other runs may be updating too."""
    path = out / "status.tsv"
    rows = [_row(record) for records in people.values() for record in records]
    with locked(out / ".status.lock", path):
        remove_drafts(out, ".status.tsv")
        if path.exists():
            with path.open(encoding="utf-8", newline="") as stream:
                earlier = list(csv.reader(stream, delimiter="\t"))[1:]
            rows += [row for row in earlier if row and row[0].removeprefix("sub-") not in people]
        with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream, delimiter="\t", lineterminator="\n").writerows([COLUMNS, *sorted(rows)])


def _row(record: Record) -> list[str]:
    scan = record.scan
    reason = " ".join(" | ".join(record.reasons).split())
    return [
        str(guard(cell or "n/a"))
        for cell in (*scan.visit, scan.kind, scan.acq, scan.tracer, record.status, reason)
    ]
