"""The ``group`` level: everyone's records become a feature folder."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from brainbraid.pipeline import freesurfer
from brainbraid.pipeline.atomic import remove_drafts
from brainbraid.pipeline.discovery import list_participants
from brainbraid.pipeline.discovery.filters import Query, matches
from brainbraid.pipeline.discovery.freesurfer import find_subjects
from brainbraid.pipeline.errors import DataError, NoInputError
from brainbraid.pipeline.features import DESCRIPTION
from brainbraid.pipeline.formats import read_versioned, write_versioned
from brainbraid.pipeline.kinds import KINDS, modality_recipe, recipe_difference
from brainbraid.pipeline.measures import gather_measures
from brainbraid.pipeline.people import KEYS, align, has_sessions, key_columns, read_people, some
from brainbraid.pipeline.quality import write_group_page
from brainbraid.pipeline.records import Record, read_records
from brainbraid.pipeline.status import update_status, with_absent
from brainbraid.pipeline.tables import write_rows, write_table

log = logging.getLogger(__name__)


def build_group(
    bids: Path,
    out: Path,
    *,
    labels: Sequence[str] = (),
    sessions: Sequence[str] = (),
    filters: Mapping[str, Query] | None = None,
    subjects_dirs: Sequence[Path] = (),
    freesurfer_measures: Sequence[str] | None = None,
    genotypes: Sequence[Path] = (),
) -> Path:
    """Write the feature folder, ``status.tsv`` and ``group.html``. People who lack a modality stay in."""
    folders, listed = set(list_participants(bids)), {key[0][4:] for key in read_people(bids).index}
    everyone = sorted(labels or folders | listed)
    subjects = find_subjects(subjects_dirs, everyone or None)
    for (participant, session), subject in subjects.items():
        freesurfer.record_freesurfer(out, participant, session, subject)
    everyone = everyone or sorted({participant for participant, _ in subjects})
    by_person = {
        label: [freesurfer.unless_gone(out, record) for record in read_records(out, label)]
        for label in everyone
    }
    records = [
        record
        for own in by_person.values()
        for record in own
        if not sessions or record.scan.session in (*sessions, None)
    ]
    chosen = _choose(records, filters or {})
    if not chosen:
        raise NoInputError(f"{out} has no finished scan. Run `brainbraid {bids} {out} participant` first.")
    update_status(out, {label: with_absent(label, own, list(KINDS)) for label, own in by_person.items()})

    people = read_people(bids, [record.scan.visit for record in records if record.status != "absent"])
    wanted = people.index.get_level_values(0).isin([f"sub-{label}" for label in everyone])
    if sessions:
        wanted &= people.index.get_level_values(1).isin(["", *(f"ses-{label}" for label in sessions)])
    people = people[wanted]
    about_genotypes: list[str] = []
    if genotypes:
        from brainbraid.pipeline.genotypes.cohort import locate, match_ids

        genotypes = [locate(path) for path in genotypes]
        about_genotypes = match_ids(genotypes[0], people)
    described = _write_folder(out, people, chosen, freesurfer_measures, genotypes)

    waiting = {label for label in folders.intersection(everyone) if not (out / f"sub-{label}").exists()}
    notes = [
        f"{len(who)} {what}: {some(sorted(who))}."
        for who, what in (
            (waiting, "people have not been through the participant level"),
            (folders - listed if listed else (), "people have a folder but no row in the participants table"),
            (listed - folders if folders else (), "people of the participants table have no folder"),
        )
        if who
    ] + about_genotypes
    recons = chosen.get(freesurfer.KIND, [])
    parts = (own.facts[freesurfer.FOLDER_FACT].rpartition("/sub-") for own in recons)
    if len(places := {place.partition("/ses-")[0] for place, _, _ in parts}) > 1:
        notes.append(f"FreeSurfer's measures come from several directories: {some(sorted(places))}.")
    visits = Counter(person for person, _ in people.index)
    if shared := [
        own.scan.visit[0] for own in recons if not own.scan.session and visits[own.scan.visit[0]] > 1
    ]:
        notes.append(f"One recon-all folder, named for no visit, serves all visits of {some(shared)}.")
    if len(versions := described.get(freesurfer.KIND, {}).get("versions", {})) > 1:
        notes.append(f"FreeSurfer versions are mixed, which biases its measures: {_counts(versions)}.")
    summary = pd.DataFrame(
        [
            (name, len(chosen[name]), entry["features"], _counts(entry["acquisitions"]))
            for name, entry in described.items()
        ],
        columns=["Modality", "Visits", "Features", "Acquisitions"],
    )
    write_group_page(out, people, records, summary, notes)
    for note in notes:
        log.warning(note)
    log.info("Wrote %s: %s", out / "features", _counts({name: len(rows) for name, rows in chosen.items()}))
    return out / "features"


def _choose(records: Sequence[Record], filters: Mapping[str, Query]) -> dict[str, list[Record]]:
    """Return one record per visit for each modality: of several acquisitions, the cohort's commonest."""
    offers: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        entities = {"acq": record.scan.acq, "ses": record.scan.session, "trc": record.scan.tracer}
        query = {
            key: value for key, value in filters.get(record.scan.kind.lower(), {}).items() if key in entities
        }
        for modality in record.tables if matches(entities, query) else ():
            offers[modality].append(record)
    chosen = {}
    for modality, own in sorted(offers.items()):
        counts = Counter(record.scan.acq for record in own)
        best: dict[tuple[str, str], Record] = {}
        for record in sorted(own, key=lambda record: (-counts[record.scan.acq], record.scan.acq or "")):
            best.setdefault(record.scan.visit, record)
        chosen[modality] = [best[visit] for visit in sorted(best)]
        first, *others = chosen[modality]
        recipe = modality_recipe(first.recipe, modality)
        for other in others:
            if difference := recipe_difference(recipe, modality_recipe(other.recipe, modality)):
                raise DataError(
                    f"{first.scan.name} and {other.scan.name} were processed differently ({difference}), so "
                    f"their {modality} cannot share a table. Process everyone with one set of options."
                )
    return chosen


def _write_folder(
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
    covariates: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for records in chosen.values():
        for record in records:
            covariates[record.scan.visit] |= record.covariates
    rows_measured = [covariates[person, ""] | covariates[person, session] for person, session in people.index]
    people = people.join(
        pd.DataFrame(rows_measured, people.index).drop(columns=people.columns, errors="ignore")
    )
    ours = {
        "tables": sorted({*earlier["tables"], *chosen}),
        "columns": sorted({*earlier["columns"], *people}),
    }
    if (folder / "participants.tsv").exists():
        theirs = read_people(folder).drop(columns=ours["columns"], errors="ignore").dropna(how="all")
        kept = {*people.index, *((person, "") for person, _ in people.index)}
        if lost := [" ".join(key).strip() for key in theirs.index if key not in kept]:
            raise DataError(
                f"{folder / 'participants.tsv'} has your {some(theirs.columns)} for {some(lost)}, whom "
                "this run leaves out. Move those rows elsewhere first, or use `fit --exclude`."
            )
        people = people.join(align(theirs, people.index))

    remove_drafts(folder, ".*")
    write_versioned(description, "features", ours | {"complete": False})
    sessions = has_sessions(people.index)
    write_table(folder / "participants.tsv", key_columns(people.index).join(people.reset_index(drop=True)))
    described = {}
    for modality, records in chosen.items():
        paths = [out / record.tables[modality] for record in records]
        names, rows = gather_measures(paths, freesurfer_measures if modality == freesurfer.KIND else None)
        index = pd.MultiIndex.from_tuples([record.scan.visit for record in records], names=KEYS)
        write_rows(folder / f"{modality}.tsv", key_columns(index, sessions), names, rows)
        described[modality] = _describe(modality, records, len(names))
    for name in set(earlier["tables"]) - chosen.keys():
        (folder / f"{name}.tsv").unlink(missing_ok=True)
    ours |= {"genotypes": [str(path) for path in genotypes]} if genotypes else {}
    write_versioned(
        description, "features", ours | {"tables": list(chosen), "complete": True, "modalities": described}
    )
    return described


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


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())
