"""Writing the group level's tables into a feature folder that users may have added to."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from brainbraid.pipeline import freesurfer
from brainbraid.pipeline.atomic import remove_drafts, write_json
from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.features import DESCRIPTION
from brainbraid.pipeline.formats import read_versioned, version, write_versioned
from brainbraid.pipeline.kinds import modality_recipe
from brainbraid.pipeline.measures import gather_measures
from brainbraid.pipeline.people import KEYS, align, has_sessions, key_columns, read_people
from brainbraid.pipeline.records import Record
from brainbraid.pipeline.table_writing import write_rows, write_table
from brainbraid.workflows.fingerprint import fingerprint
from brainbraid.workflows.messages import some

RECEIPT = ".receipt"
"""For each table, a hash of the sizes and dates of it and its sources. If that holds, it is not rewritten."""


def write_features(
    out: Path,
    people: pd.DataFrame,
    chosen: Mapping[str, list[Record]],
    freesurfer_measures: Sequence[str] | None,
    genotypes: Sequence[Path],
) -> dict[str, Any]:
    """Write our tables, and leave alone the tables and participants' columns that the user has added."""
    folder = out / "features"
    description = folder / DESCRIPTION
    earlier = (
        read_versioned(description, "features") if description.exists() else {"tables": [], "columns": []}
    )
    for name in chosen.keys() - earlier["tables"]:
        if (folder / f"{name}.tsv").exists():
            raise DataError(f"{folder / name}.tsv is not brainbraid's, and would be overwritten. Rename it.")
    people = _with_covariates(people, chosen)
    ours = {
        "tables": sorted({*earlier["tables"], *chosen}),
        "columns": sorted({*earlier["columns"], *people}),
    }
    if (folder / "participants.tsv").exists():
        people = _with_users_columns(people, folder, ours["columns"])

    remove_drafts(folder, ".*")
    write_versioned(description, "features", ours | {"complete": False})
    sessions = has_sessions(people.index)
    write_table(folder / "participants.tsv", key_columns(people.index).join(people.reset_index(drop=True)))
    described, receipt = {}, {}
    with suppress(OSError, ValueError):
        receipt = json.loads((folder / RECEIPT).read_bytes())
    for modality, records in chosen.items():
        table, paths = folder / f"{modality}.tsv", [out / record.tables[modality] for record in records]
        only = freesurfer_measures if modality == freesurfer.KIND else None
        names, rows = gather_measures(paths, only)
        visits = [record.scan.visit for record in records]
        sources = fingerprint(version("brainbraid"), names, visits, sessions, list(map(_stamp, paths)))
        if receipt.get(modality) != fingerprint(sources, _stamp(table)):
            write_rows(
                table, key_columns(pd.MultiIndex.from_tuples(visits, names=KEYS), sessions), names, rows
            )
            receipt[modality] = fingerprint(sources, _stamp(table))
        described[modality] = _describe(modality, records, len(names))
    write_json(folder / RECEIPT, receipt)
    for name in set(earlier["tables"]) - chosen.keys():
        (folder / f"{name}.tsv").unlink(missing_ok=True)
    ours |= {"genotypes": [str(path) for path in genotypes]} if genotypes else {}
    write_versioned(
        description, "features", ours | {"tables": list(chosen), "complete": True, "modalities": described}
    )
    return described


def _with_covariates(people: pd.DataFrame, chosen: Mapping[str, list[Record]]) -> pd.DataFrame:
    """Add what the workflows measured of each visit, such as head size, unless the user has that column."""
    covariates: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for records in chosen.values():
        for record in records:
            covariates[record.scan.visit] |= record.covariates
    rows = [covariates[person, ""] | covariates[person, session] for person, session in people.index]
    return people.join(pd.DataFrame(rows, people.index).drop(columns=people.columns, errors="ignore"))


def _with_users_columns(people: pd.DataFrame, folder: Path, ours: Sequence[str]) -> pd.DataFrame:
    theirs = read_people(folder).drop(columns=ours, errors="ignore").dropna(how="all")
    kept = {*people.index, *((person, "") for person, _ in people.index)}
    if lost := [" ".join(key).strip() for key in theirs.index if key not in kept]:
        raise DataError(
            f"{folder / 'participants.tsv'} has your {some(theirs.columns)} for {some(lost)}, whom "
            "this run leaves out. Move those rows elsewhere first, or use `fit --exclude`."
        )
    return people.join(align(theirs, people.index))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(FileNotFoundError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_ctime_ns
    return None


def _describe(modality: str, records: Sequence[Record], features: int) -> dict[str, Any]:
    kind = records[0].scan.kind
    entry = {
        "features": features,
        "recipe": {"kind": kind, **modality_recipe(records[0].recipe, modality)},
        "acquisitions": Counter(record.scan.acq or "unnamed" for record in records),
        "scans": [record.scan.name for record in records],
    }
    if kind == freesurfer.KIND:
        versions = Counter(record.facts[freesurfer.VERSION_FACT] for record in records)
        entry["versions"] = versions
        entry["recipe"] = {
            "kind": kind,
            **records[0].recipe,
            "release": sorted({v.split(".")[0] for v in versions}),
        }
    return entry
