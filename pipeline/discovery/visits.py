"""How far apart a participant's visits are, and so which T1w serves a scan."""

import csv
import math
import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import lru_cache
from pathlib import Path

from brainbraid.pipeline.discovery.acquisitions import Acquisition
from brainbraid.pipeline.discovery.files import labelled_folders, stamp

_Rows = list[dict[str, str]]


def nearest_t1w(
    bids: Path, acquisition: Acquisition, candidates: Sequence[Acquisition]
) -> Acquisition | None:
    """Choose the T1w for another scan: that of the same visit, else the nearest, else the earlier."""
    usable = [
        candidate
        for candidate in candidates
        if (candidate.kind, candidate.participant, candidate.problem)
        == ("T1w", acquisition.participant, None)
    ]
    usable.sort(key=lambda candidate: (candidate.session or "", candidate.acq or ""))
    same_visit = [candidate for candidate in usable if candidate.session == acquisition.session]
    dated = [candidate for candidate in usable if candidate.session]
    if same_visit or not dated or not acquisition.session:
        return next(iter(same_visit or usable), None)
    visits = sorted({acquisition.session, *(candidate.session or "" for candidate in dated)})
    times = visit_times(bids, acquisition.participant, visits)
    lags = [times[candidate.session or ""] - times[acquisition.session] for candidate in dated]
    return dated[lags.index(min(lags, key=lambda lag: (abs(lag), lag)))]


def visit_times(bids: Path, participant: str, sessions: Sequence[str]) -> dict[str, float]:
    """Place visits on one time line: by date if all have one, else by age, else by their labels."""
    person = bids / f"sub-{participant}"
    listed = _rows(person / f"sub-{participant}_sessions.tsv")
    for name in ("sessions.tsv", "participants.tsv"):
        if (table := bids / name).is_file():
            listed += _by_person(table, stamp(table)).get(person.name, [])
    rows = {
        session: [row for row in listed if row.get("session_id") in (session, f"ses-{session}")]
        + _rows(person / f"ses-{session}" / f"sub-{participant}_ses-{session}_scans.tsv")
        for session in sessions
    }
    for column, parse in (("acq_time", _day), ("age", float)):
        times = {session: _first(rows[session], column, parse) for session in sessions}
        if all(map(math.isfinite, times.values())) and len(set(times.values())) > 1:
            return times
    numbered = [re.fullmatch(r"(\D*)(\d+)", session) for session in sessions]
    if all(numbered) and len({match[1].lower() for match in numbered if match}) == 1:
        return {match[0]: float(match[2]) for match in numbered if match}
    order = sorted({*labelled_folders(person, "ses"), *sessions}, key=_label_order)
    return {session: float(order.index(session)) for session in sessions}


def _label_order(label: str) -> tuple[bool, str]:
    first = label.lower() in ("sc", "screening", "bl", "baseline", "pre", "test")
    return not first, re.sub(r"\d+", lambda number: number[0].zfill(12), label.lower())


def _day(text: str) -> float:
    return date.fromisoformat(text[:10]).toordinal()


def _first(rows: _Rows, column: str, parse: Callable[[str], float]) -> float:
    for row in rows:
        try:
            return parse(row.get(column, ""))
        except ValueError:
            continue
    return math.nan


@lru_cache(maxsize=4)
def _by_person(path: Path, changed: float) -> dict[str, _Rows]:
    """Read a table of the whole cohort once for all participants."""
    people: dict[str, _Rows] = {}
    for row in _rows(path):
        people.setdefault(row.get("participant_id", ""), []).append(row)
    return people


def _rows(path: Path) -> _Rows:
    if not path.is_file():
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
        return [
            {name.strip().lower(): value.strip() for name, value in row.items() if name and value}
            for row in csv.DictReader(stream, delimiter="\t")
        ]
