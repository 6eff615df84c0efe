"""Who a row is about: participant and visit keys, and the tables that describe people."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

import pandas as pd

from brainbraid.pipeline.errors import DataError, NoInputError
from brainbraid.pipeline.tables import PARTICIPANT_COLUMN, Table, not_a_number, open_table, table_name

log = logging.getLogger(__name__)

KEYS = ["participant_id", "session_id"]
NO_SESSION = ""
_SESSION_COLUMN = re.compile(r"session_?id|session")
_NEEDS_IDS = "Each row needs its id in a participant_id column."
_SEXES = {"m": "M", "male": "M", "man": "M", "f": "F", "female": "F", "woman": "F"}


def plain_name(name: str) -> str:
    """Return the spelling under which ``Sex``, ``SEX `` and ``sex`` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def some(names: Iterable[object], most: int = 8) -> str:
    """List names in a message, cut short if they are many."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def read_keys(table: Table, participant: str | None = None) -> tuple[pd.MultiIndex, list[str]]:
    """Return each row's ``sub-`` and ``ses-`` labels, and the names of the other columns."""
    who = None if participant else _named(table, PARTICIPANT_COLUMN) or table.names[0]
    when = _named(table, _SESSION_COLUMN)
    text = table.text([name for name in (who, when) if name])
    keys: dict[tuple[str, str], int] = {}
    for line, row in zip(table.lines, text.to_dict("records") or [{}] * len(table.lines), strict=True):
        label = participant or row[who]
        if label is None:
            raise DataError(f"{table.path}, column {who!r}, row {line}: no participant. " + _NEEDS_IDS)
        label, _, session = label.partition("_ses-")
        session = row.get(when) or session
        key = (prefixed("sub-", label), session and prefixed("ses-", session))
        if key in keys:
            raise DataError(
                f"{table.path}, column {who or when!r}, rows {keys[key]} and {line}: {' '.join(key).strip()} "
                "appears twice. Remove one row, or tell visits apart in a session_id column. " + _NEEDS_IDS
            )
        keys[key] = line
    return pd.MultiIndex.from_tuples(keys, names=KEYS), [n for n in table.names if n not in (who, when)]


def find_participants_table(folder: Path, name: str = "participants") -> Path | None:
    found = sorted(path for path in folder.glob("*") if (table_name(path) or "").lower() == name)
    return next((path for path in found if path.suffix == ".tsv"), found[0] if found else None)


def read_people(folder: Path, visits: Sequence[tuple[str, str]] = ()) -> pd.DataFrame:
    """Join a folder's participants, sessions and phenotype tables, as text, one row per visit.

    ``visits`` get a row even if no table lists them. A visit's own value goes before the person's.
    ``attrs["origin"]`` names the file that each column came from.
    """
    if not folder.is_dir():
        raise NoInputError(f"{folder} is not a folder.")
    main = find_participants_table(folder)
    phenotypes = sorted(path for path in folder.glob("phenotype/*") if table_name(path))
    sources = [(path, _read_people_table(path)) for path in ([main] if main else [])]
    for path in phenotypes:
        try:
            sources.append((path, _read_people_table(path)))
        except DataError as error:
            log.warning("A phenotype table is left out. %s", error)
    if sessions := find_participants_table(folder, "sessions"):
        sources.append((sessions, _read_people_table(sessions)))
    if own := sorted(folder.glob("sub-*/sub-*_sessions.tsv")):
        frames = [_read_people_table(path, path.parent.name) for path in own]
        sources.append((folder / "sub-*" / "*_sessions.tsv", pd.concat(frames)))

    keys = {*visits, *(key for path, frame in sources if path not in phenotypes for key in frame.index)}
    keys |= {key for _, frame in sources for key in frame.index if key[1] and (key[0], NO_SESSION) in keys}
    with_visits = {person for person, session in keys if session}
    index = pd.MultiIndex.from_tuples(
        sorted(key for key in keys if key[1] or key[0] not in with_visits), names=KEYS
    )
    columns: dict[str, pd.Series] = {}
    origin: dict[str, Path] = {}
    for path, frame in sorted(sources, key=lambda source: has_sessions(source[1].index)):
        for name, values in align(frame, index).items():
            if name in columns:
                first, then = (
                    (values, columns[name]) if has_sessions(frame.index) else (columns[name], values)
                )
                values = first.where(first.notna(), then)
            columns[name] = values
            origin.setdefault(name, path)
    people = pd.DataFrame(columns, index=index, dtype=object)
    people.attrs["origin"] = origin
    return people


def has_sessions(index: pd.MultiIndex) -> bool:
    return bool((index.get_level_values(1) != NO_SESSION).any())


def align(frame: pd.DataFrame, index: pd.MultiIndex) -> pd.DataFrame:
    """Give a table the rows of ``index``. A row without a session stands for all its person's visits."""
    own = set(frame.index)
    wanted = [key if key in own else (key[0], NO_SESSION) for key in index]
    return frame.reindex(pd.MultiIndex.from_tuples(wanted, names=KEYS)).set_axis(index)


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


def _read_people_table(path: Path, participant: str | None = None) -> pd.DataFrame:
    table = open_table(path)
    index, names = read_keys(table, participant)
    columns: dict[str, pd.Series] = {}
    for name, values in table.text(names).set_axis(index).items():
        earlier = columns.get(plain_name(name), values)
        if (earlier.notna() & values.notna() & (earlier != values)).any():
            raise DataError(f"{path}: columns {earlier.name!r} and {name!r} are one name, and disagree.")
        columns[plain_name(name)] = earlier.where(earlier.notna(), values)
    return pd.DataFrame(columns, index=index)


def _named(table: Table, pattern: re.Pattern[str]) -> str | None:
    """Return the column that the pattern names; the longest name wins, so ``participant_id`` beats ``id``."""
    matches = [name for name in table.names[:200] if pattern.fullmatch(plain_name(name))]
    return max(matches, key=len, default=None)


def prefixed(prefix: str, label: str) -> str:
    return prefix + (label[len(prefix) :] if label.lower().startswith(prefix) else label)
