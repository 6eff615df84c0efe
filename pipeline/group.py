"""The ``group`` level: everyone's records become a feature folder."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from brainbraid.pipeline import freesurfer
from brainbraid.pipeline.discovery import list_participants
from brainbraid.pipeline.discovery.filters import Query, matches
from brainbraid.pipeline.discovery.freesurfer import find_subjects, strangers
from brainbraid.pipeline.errors import DataError, NoInputError
from brainbraid.pipeline.feature_writing import write_features
from brainbraid.pipeline.kinds import KINDS, modality_recipe, recipe_difference
from brainbraid.pipeline.options import command_line
from brainbraid.pipeline.people import PeopleTables
from brainbraid.pipeline.quality import write_group_page
from brainbraid.pipeline.records import Record, read_records
from brainbraid.pipeline.status import update_status, with_absent
from brainbraid.workflows.messages import some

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
    tables = PeopleTables(bids)
    folders, listed = set(list_participants(bids)), {person.removeprefix("sub-") for person in tables.listed}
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
        raise nothing_finished(bids, out)
    update_status(out, {label: with_absent(label, own, list(KINDS)) for label, own in by_person.items()})

    people = tables.join(record.scan.visit for record in records if record.status != "absent")
    wanted = people.index.get_level_values(0).isin([f"sub-{label}" for label in everyone])
    if sessions:
        wanted &= people.index.get_level_values(1).isin(["", *(f"ses-{label}" for label in sessions)])
    people = people[wanted]
    about_genotypes: list[str] = []
    if genotypes:
        from brainbraid.pipeline.genotypes.cohort import locate, match_ids

        genotypes = [locate(path) for path in genotypes]
        about_genotypes = match_ids(genotypes[0], people)
    described = write_features(out, people, chosen, freesurfer_measures, genotypes)

    waiting = {label for label in folders.intersection(everyone) if not (out / f"sub-{label}").exists()}
    unknown = strangers(subjects_dirs, {*folders, *listed, *everyone})
    failed = [record.scan.name for record in records if record.status == "failed"]
    notes = [
        f"{len(who)} {what}: {some(sorted(who))}."
        for who, what in (
            (failed, "scans failed or are unfinished, and are left out"),
            (waiting, "people have not been through the participant level"),
            (folders - listed if listed else (), "people have a folder but no row in the participants table"),
            (listed - folders if folders else (), "people of the participants table have no folder"),
            (unknown, "people have a recon-all folder but are not in the cohort, and are left out"),
        )
        if who
    ]
    notes += [*about_genotypes, *_freesurfer_notes(chosen.get(freesurfer.KIND, []), people)]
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
    log.info("Quality control: %s", out / "group.html")
    return out / "features"


def nothing_finished(bids: Path, out: Path) -> NoInputError:
    command = command_line(bids, out, "participant")
    return NoInputError(f"{out} has no finished scan that was asked for. Run `{command}` first.")


def _freesurfer_notes(recons: Sequence[Record], people: pd.DataFrame) -> Iterator[str]:
    parts = (own.facts[freesurfer.FOLDER_FACT].rpartition("/sub-") for own in recons)
    if len(places := {place.partition("/ses-")[0] for place, _, _ in parts}) > 1:
        yield f"FreeSurfer's measures come from several directories: {some(sorted(places))}."
    visits = Counter(person for person, _ in people.index)
    if shared := [
        own.scan.visit[0] for own in recons if not own.scan.session and visits[own.scan.visit[0]] > 1
    ]:
        yield f"One recon-all folder, named for no visit, serves all visits of {some(shared)}."
    if len(versions := Counter(own.facts[freesurfer.VERSION_FACT] for own in recons)) > 1:
        yield f"FreeSurfer versions are mixed, which biases its measures: {_counts(versions)}."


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
            if other.recipe == first.recipe:
                continue
            if difference := recipe_difference(recipe, modality_recipe(other.recipe, modality)):
                raise DataError(
                    f"{first.scan.name} and {other.scan.name} were processed differently ({difference}), so "
                    f"their {modality} cannot share a table. Process everyone with one set of options."
                )
    return chosen


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())
