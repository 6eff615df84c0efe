"""The table of what became of every scan."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from brainbraid.pipeline.atomic import remove_drafts, write_text
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.records import Record, ScanId
from brainbraid.pipeline.table_writing import guard

COLUMNS = ("participant_id", "session_id", "scan", "acq", "tracer", "status", "reason")


def with_absent(participant: str, records: Sequence[Record], kinds: Sequence[str]) -> list[Record]:
    """Add an ``absent`` record for each kind of scan that a visit lacks."""
    have = {(record.scan.session, record.scan.kind) for record in records}
    sessions: set[str | None] = {session for session, _ in have if session} or {None}
    lacking = [ScanId(participant, s, kind) for s in sessions for kind in kinds if (s, kind) not in have]
    return sorted([*records, *(Record(scan, "absent") for scan in lacking)], key=lambda r: r.scan.name)


def update_status(out: Path, people: Mapping[str, Sequence[Record]]) -> None:
    """Replace these people's rows of ``status.tsv``, which other runs may be updating too.

    Hundreds of tasks may wait for the lock, so the others' rows are copied as lines and not parsed.
    """
    path = out / "status.tsv"
    lines = _lines(_row(record) for records in people.values() for record in records)
    replaced = set(_lines([f"sub-{label}"] for label in people))
    with locked(out / ".status.lock", path):
        earlier = path.read_text(encoding="utf-8", errors="replace").splitlines()[1:] if path.exists() else []
        lines = sorted([*lines, *(line for line in earlier if line.partition("\t")[0] not in replaced)])
        if lines != earlier:
            remove_drafts(out, ".status.tsv")
            write_text(path, "\n".join(["\t".join(COLUMNS), *lines, ""]))


def _lines(rows: Iterable[Sequence[str]]) -> list[str]:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    return text.getvalue().splitlines()


def _row(record: Record) -> list[str]:
    scan = record.scan
    reason = " ".join(" | ".join(record.reasons).split())
    return [
        str(guard(cell or "n/a"))
        for cell in (*scan.visit, scan.kind, scan.acq, scan.tracer, record.status, reason)
    ]
