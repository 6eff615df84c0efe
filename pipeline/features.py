"""Reading a feature folder into the one frame that the estimators take."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow
from numpy.typing import NDArray

from brainbraid.models.genetics import SNP
from brainbraid.pipeline.errors import DataError, NoInputError, UsageError
from brainbraid.pipeline.formats import read_versioned
from brainbraid.pipeline.people import PeopleTables, Visit, find_table, key_names, read_keys, row_numbers
from brainbraid.pipeline.tables import NumberTable, open_numbers, table_name
from brainbraid.workflows.messages import some

if TYPE_CHECKING:
    from brainbraid.pipeline.genotypes.cohort import Genotypes

log = logging.getLogger(__name__)

DESCRIPTION = "features.json"
_RESERVED = ("confound", "confounds", "missingness")
EDGE = "--"
"""What joins the two regions in the name of a connection."""


@dataclass(frozen=True)
class Genotyped:
    calls: Genotypes
    columns: NDArray[np.intp]
    """Each row's column of the calls, or -1."""


@dataclass(frozen=True)
class FeatureFolder:
    people: pd.DataFrame
    """Text, indexed by participant and session."""
    X: pd.DataFrame
    """The same rows; columns are ``modality:feature``, all NaN where a modality is missing."""
    present: pd.DataFrame
    """The same rows; one boolean column per modality."""
    recipes: dict[str, dict[str, Any]]
    """How ``group`` made each of its modalities. Users' own tables have none."""
    notes: list[str]
    genotyped: Genotyped | None = None
    """Modality ``snp`` is in ``present`` but not in ``X``: each training set has SNPs of its own."""


def find_tables(folder: Path, *, required: bool = True) -> dict[str, Path]:
    """Return the file of each modality."""
    if not folder.is_dir():
        raise NoInputError(f"{folder} is not a folder. `brainbraid BIDS OUT group` makes OUT/features.")
    if (folder / "features" / DESCRIPTION).exists():
        raise UsageError(f"{folder} is an output folder; its feature folder is {folder / 'features'}.")
    tables: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        name = table_name(path)
        if name is None or name.lower() in ("participants", "sessions"):
            continue
        if name in tables:
            raise DataError(f"{tables[name]} and {path.name} are both the modality {name!r}. Keep one.")
        if ":" in name or name in _RESERVED:
            raise DataError(
                f"{path}: a modality cannot hold a colon or be named {some(_RESERVED)}. Rename it, or "
                "move covariates to the participants table."
            )
        tables[name] = path
    if required and not tables:
        raise NoInputError(
            f"{folder} has no feature table (TSV, CSV or xlsx). `brainbraid BIDS OUT group` makes them."
        )
    return tables


def recorded_genotypes(folder: Path) -> list[Path]:
    """Return the genotypes that ``group`` was given."""
    described = _description(folder)
    return [Path(name) for name in described.get("genotypes", ())]


def read_features(
    folder: Path,
    modalities: Sequence[str] = (),
    *,
    keep_unlisted: bool = False,
    genotypes: Sequence[Path] = (),
    scratch: Path | None = None,
) -> FeatureFolder:
    """Read the given modalities, or all, and join them to the people by participant and visit.

    ``genotypes`` go before those that the folder records. ``scratch`` is where they may keep a copy of a VCF.
    """
    if not genotypes and (not modalities or SNP in modalities):
        genotypes = recorded_genotypes(folder)
    paths = find_tables(folder, required=not genotypes)
    if genotypes and SNP in paths:
        raise DataError(f"{paths[SNP]} and the genotypes are both the modality {SNP!r}. Rename the table.")
    modalities = [name for name in modalities or paths if name != SNP or not genotypes]
    if unknown := [name for name in modalities if name not in paths]:
        raise UsageError(f"{folder} has no modality {some(unknown)}. It has: {some(paths, 30)}.")
    described = _description(folder)
    if not described.get("complete", True):
        raise DataError(f"The group run that wrote {folder} was interrupted. Run it again.")
    listing = find_table(folder, "participants")
    if listing is None and not (keep_unlisted and modalities):
        raise NoInputError(f"{folder} has no participants.tsv, which gives each person's label.")
    about_people = PeopleTables(folder)
    tables = {name: _read_modality(paths[name]) for name in sorted(set(modalities))}

    keys, listed = {name: read_keys(table.keys)[0] for name, table in tables.items()}, about_people.listed
    notes = [note for name in keys if listing for note in _unmatched(paths[name], keys[name], listed)]
    people = about_people.join(
        key for own in keys.values() for key in own if keep_unlisted or key[0] in listed
    )
    _require_one_spelling(folder, people.index)
    if unread := sorted(
        path.name for path in folder.iterdir() if path.suffix.lower() in (".txt", ".xls", ".ods")
    ):
        notes.append(f"Not read: {some(unread)}. A table must end in .tsv, .csv or .xlsx.")
    X, present = _join(tables, keys, people.index)
    recipes = {
        name: entry["recipe"] for name, entry in described.get("modalities", {}).items() if name in keys
    }
    genotyped = None
    if genotypes:
        from brainbraid.pipeline.genotypes.cohort import Genotypes

        calls = Genotypes(genotypes, people, scratch)
        columns, about = calls.columns(people.index)
        genotyped, notes = Genotyped(calls, columns), notes + about
        present = present.assign(**{SNP: columns >= 0}).sort_index(axis=1)
    for note in notes:
        log.warning(note)
    return FeatureFolder(people, X, present, recipes, notes, genotyped)


def _description(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / DESCRIPTION, "features") if (folder / DESCRIPTION).exists() else {}


def _read_modality(path: Path) -> NumberTable:
    table = open_numbers(path, key_names)
    pyarrow.default_memory_pool().release_unused()
    if not table.names:
        raise DataError(f"{path} has no column of features. Separate them by tabs or commas.")
    return table


def _join(
    tables: dict[str, NumberTable], keys: dict[str, list[Visit]], index: pd.MultiIndex
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the features and who has each modality. ``tables`` is emptied on the way, to save memory."""
    columns = [f"{modality}:{name}" for modality, table in tables.items() for name in table.names]
    values, present, start = np.empty((len(columns), len(index)), np.float32), {}, 0
    for modality, own in keys.items():
        cells, rows = tables.pop(modality).values, row_numbers(own, index)
        block = values[start : start + len(cells)]
        cells.take(rows, axis=1, out=block, mode="clip")
        np.copyto(block, np.nan, where=rows < 0)
        present[modality] = ~np.isnan(block).all(axis=0)
        start += len(cells)
    return pd.DataFrame(values.T, index, pd.Index(columns, dtype=str), copy=False), pd.DataFrame(
        present, index
    )


def _unmatched(path: Path, visits: list[Visit], listed: Collection[str]) -> list[str]:
    own = {person for person, _ in visits}
    unlisted = sorted(own.difference(listed))
    if not unlisted:
        return []
    loose = {_loosely(person): person for person in listed if person not in own}
    if twin := next((person for person in unlisted if _loosely(person) in loose), None):
        raise DataError(
            f"{path} has {twin} where the participants table has {loose[_loosely(twin)]}. Spell ids alike: "
            "a spreadsheet drops leading zeros unless the column is formatted as text."
        )
    if len(unlisted) == len(own):
        raise DataError(
            f"No row of {path} is in the participants table: it has {some(unlisted, 3)}, not "
            f"{some(sorted(listed), 3)}. Its participant_id column must use the same ids."
        )
    return [f"{len(unlisted)} people of {path.name} are not in the participants table: {some(unlisted, 50)}."]


def _require_one_spelling(folder: Path, visits: pd.MultiIndex) -> None:
    seen: dict[tuple[str, str], str] = {}
    for person, session in visits:
        if seen.setdefault((person, _loosely(session)), session) != session:
            raise DataError(
                f"The tables of {folder} give {person} both {seen[person, _loosely(session)]} and {session}. "
                "Spell a visit alike in all: a spreadsheet drops leading zeros unless the column is text."
            )


def _loosely(label: str) -> str:
    return label.partition("-")[2].removesuffix(".0").lstrip("0").casefold()
