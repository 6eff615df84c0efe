"""Who a row is about: participant and visit keys, and the tables that describe people."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brainbraid.pipeline.errors import DataError, NoInputError
from brainbraid.pipeline.tables import PARTICIPANT_COLUMN, Table, not_a_number, open_table, table_name

log = logging.getLogger(__name__)

KEYS = ["participant_id", "session_id"]
NO_SESSION = ""
Visit = tuple[str, str]
_SESSION_COLUMN = re.compile(r"session_?id|session")
_NEEDS_IDS = "Each row needs its id in a participant_id column."
_SEXES = {"m": "M", "male": "M", "man": "M", "f": "F", "female": "F", "woman": "F"}


def plain_name(name: str) -> str:
    """Return the spelling under which ``Sex``, ``SEX `` and ``sex`` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def key_names(names: Sequence[str], participant: str | None = None) -> list[str]:
    """Return the column of ids, unless all rows are one ``participant``'s, and that of sessions if any."""
    who = None if participant else _named(names, PARTICIPANT_COLUMN) or names[0]
    return [name for name in dict.fromkeys([who, _named(names, _SESSION_COLUMN)]) if name]


def read_keys(table: Table, participant: str | None = None) -> tuple[list[Visit], list[str]]:
    """Return each row's ``sub-`` and ``ses-`` labels, and the names of the other columns."""
    text, when = key_names(table.names, participant), _named(table.names, _SESSION_COLUMN)
    who = None if participant else text[0]
    labels = table.text(who) if who else [participant] * len(table.lines)
    sessions = table.text(when) if when else [None] * len(table.lines)
    keys: dict[Visit, int] = {}
    for line, label, visit in zip(table.lines, labels, sessions, strict=True):
        if label is None:
            raise DataError(f"{table.path}, column {who!r}, row {line}: no participant. " + _NEEDS_IDS)
        label, _, session = label.partition("_ses-")
        session = visit or session
        key = (prefixed("sub-", label), session and prefixed("ses-", session))
        if key in keys:
            raise DataError(
                f"{table.path}, column {who or when!r}, rows {keys[key]} and {line}: {' '.join(key).strip()} "
                "appears twice. Remove one row, or tell visits apart in a session_id column. " + _NEEDS_IDS
            )
        keys[key] = line
    return list(keys), [name for name in table.names if name not in text]


def find_table(folder: Path, name: str) -> Path | None:
    """Return a folder's table of this name, in whichever format; a TSV goes first."""
    found = sorted(path for path in folder.glob("*") if (table_name(path) or "").lower() == name)
    return next((path for path in found if path.suffix == ".tsv"), found[0] if found else None)


class PeopleTables:
    """A folder's participants, sessions and phenotype tables, as text.

    Attributes
    ----------
    listed : set of str
        The participants of its participants and sessions tables.
    """

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise NoInputError(f"{folder} is not a folder.")
        main, sessions = find_table(folder, "participants"), find_table(folder, "sessions")
        phenotypes = sorted(path for path in folder.glob("phenotype/*") if table_name(path))
        sources = {main: _read_rows(main)} if main else {}
        for path in phenotypes:
            try:
                sources[path] = _read_rows(path)
            except DataError as error:
                log.warning("A phenotype table is left out. %s", error)
        if sessions:
            sources[sessions] = _read_rows(sessions)
        if own := sorted(folder.glob("sub-*/sub-*_sessions.tsv")):
            rows = (row for path in own for row in _read_rows(path, path.parent.name).items())
            sources[folder / "sub-*" / "*_sessions.tsv"] = dict(rows)
        self._visits = {key for path, rows in sources.items() if path not in phenotypes for key in rows}
        self.listed = {person for person, _ in self._visits}
        self._frames = {
            path: pd.DataFrame(list(rows.values()), _index(rows), dtype=object)
            for path, rows in sources.items()
        }

    def join(self, visits: Iterable[Visit] = ()) -> pd.DataFrame:
        """Return one row per visit. ``visits`` get a row even if no table lists them.

        A visit's own value goes before the person's. ``attrs["origin"]`` names each column's file.
        """
        keys, frames = {*visits, *self._visits}, self._frames
        keys |= {
            key for own in frames.values() for key in own.index if key[1] and (key[0], NO_SESSION) in keys
        }
        with_visits = {person for person, session in keys if session}
        index = _index(sorted(key for key in keys if key[1] or key[0] not in with_visits))
        columns: dict[str, pd.Series] = {}
        origin: dict[str, Path] = {}
        for path in sorted(frames, key=lambda path: has_sessions(frames[path].index)):
            by_visit = has_sessions(frames[path].index)
            for name, values in align(frames[path], index).items():
                if name in columns:
                    first, then = (values, columns[name]) if by_visit else (columns[name], values)
                    values = first.where(first.notna(), then)
                columns[name] = values
                origin.setdefault(name, path)
        people = pd.DataFrame(columns, index=index, dtype=object)
        people.attrs["origin"] = origin
        return people


def read_people(folder: Path, visits: Iterable[Visit] = ()) -> pd.DataFrame:
    """Read and join a folder's :class:`PeopleTables`."""
    return PeopleTables(folder).join(visits)


def has_sessions(index: pd.MultiIndex) -> bool:
    return bool((index.get_level_values(1) != NO_SESSION).any())


def row_numbers(own: Iterable[Visit], wanted: Iterable[Visit]) -> NDArray[np.intp]:
    """Find each wanted visit among a table's, or give -1. A row with no session serves all of a person's."""
    place = {key: number for number, key in enumerate(own)}
    return np.array([place.get(key, place.get((key[0], NO_SESSION), -1)) for key in wanted], np.intp)


def align(frame: pd.DataFrame, index: pd.MultiIndex) -> pd.DataFrame:
    """Give a table the rows of ``index``."""
    return frame.reset_index(drop=True).reindex(row_numbers(frame.index, index)).set_axis(index)


def key_columns(index: pd.MultiIndex, sessions: bool | None = None) -> pd.DataFrame:
    """Return the leading columns of a table: ``participant_id``, and ``session_id`` if there are visits."""
    keys = index.to_frame(index=False).replace(NO_SESSION, None)
    return keys if (has_sessions(index) if sessions is None else sessions) else keys[KEYS[:1]]


def levels(values: pd.Series) -> pd.Series:
    """Give each level of a column one spelling: ``AD`` and ``ad``, ``M`` and ``male``, ``1`` and ``1.0``."""
    column = str(values.name)
    spelling: dict[str, str] = {}
    counts = values.value_counts()
    for text in sorted(counts.index, key=lambda text: (-counts[text], text)):
        spelling.setdefault(level_key(text, column), text)
    return values.map(lambda text: spelling[level_key(text, column)], na_action="ignore").astype(object)


def level_key(text: str, column: str) -> str:
    """Return what the spellings of one level have in common."""
    key = re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(normalize("NFKC", text).casefold().split()).rstrip("."))
    return _SEXES.get(key, key) if column in ("sex", "gender") else key


def numbers(people: pd.DataFrame, column: str) -> pd.Series | None:
    """Return a column as numbers, or None if it is mostly text. Stray text among numbers is an error."""
    text = people[column]
    values = pd.to_numeric(text, errors="coerce").astype(float)
    wrong = text.notna() & ~(values.abs() < float("inf"))
    if not wrong.any():
        return values
    few_labels = values.isna().all() and text.nunique() <= 5 and not text.str.fullmatch(r"[\d.,]+").any()
    if few_labels or 2 * text.dropna().str.fullmatch(r"[+-]?[\d.,]+ ?[A-Za-z]*").sum() < text.count():
        return None
    key = wrong.idxmax()
    raise not_a_number(people.attrs["origin"][column], column, " ".join(key).strip(), text[key])


def _index(visits: Iterable[Visit]) -> pd.MultiIndex:
    return pd.MultiIndex.from_tuples(list(visits), names=KEYS)


def _read_rows(path: Path, participant: str | None = None) -> dict[Visit, dict[str, str | None]]:
    """Rows are plain dicts, as a frame for each of 10,000 sessions files would take most of a minute."""
    table = open_table(path)
    visits, names = read_keys(table, participant)
    rows: dict[Visit, dict[str, str | None]] = {visit: {} for visit in visits}
    spelling: dict[str, str] = {}
    for name in names:
        column = plain_name(name)
        first = spelling.setdefault(column, name)
        for row, cell in zip(rows.values(), table.text(name), strict=True):
            row[column] = row.get(column) or cell
            if cell not in (None, row[column]):
                raise DataError(f"{path}: columns {first!r} and {name!r} are one name, and disagree.")
    return rows


def _named(names: Sequence[str], pattern: re.Pattern[str]) -> str | None:
    """Return the column that the pattern names; the longest name wins, so ``participant_id`` beats ``id``."""
    matches = [name for name in names[:200] if pattern.fullmatch(plain_name(name))]
    return max(matches, key=len, default=None)


def prefixed(prefix: str, label: str) -> str:
    return prefix + (label[len(prefix) :] if label.lower().startswith(prefix) else label)
