"""What can be refused before any work: people, tracers and columns that the cohort does not have."""

from collections.abc import Sequence
from pathlib import Path

from brainbraid.pipeline.discovery import find_acquisitions, list_participants
from brainbraid.pipeline.discovery.freesurfer import find_subjects, subjects_dirs
from brainbraid.pipeline.errors import NothingMatchedError, UsageError
from brainbraid.pipeline.participant import ParticipantRun
from brainbraid.pipeline.people import read_people
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.workflows.messages import some
from brainbraid.workflows.pet.settings import bare_tracer


def read_labels(bids: Path, words: Sequence[str]) -> list[str]:
    """Return labels without ``sub-``. A word is a label, several with commas, or a file with one a line."""
    labels: list[str] = []
    for word in words:
        if (bids / f"sub-{word.removeprefix('sub-')}").is_dir():
            labels.append(word)
        elif Path(word).is_file():
            labels += Path(word).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        else:
            labels += word.split(",")
    labels = [label.strip().removeprefix("sub-") for label in labels if label.strip()]
    if words and not labels:
        raise NothingMatchedError(f"--participant-label {' '.join(words)} names nobody.")
    return list(dict.fromkeys(labels))


def choose_participants(bids: Path, words: Sequence[str]) -> list[str]:
    """Return the labels that were asked for, or everyone's."""
    known = list_participants(bids) or sorted({label for label, _ in find_subjects(subjects_dirs(bids))})
    asked = read_labels(bids, words)
    if unknown := sorted(set(asked) - set(known)):
        raise NothingMatchedError(f"{bids} has no participant {some(unknown)}. It has: {some(known)}.")
    return asked or known


def check_tracers(run: ParticipantRun) -> None:
    """Refuse a PET setting for a tracer that nobody has, since the default would silently take its place."""
    unseen, seen = run.settings["pet"].named_tracers(), set()
    for label in list_participants(run.bids) if unseen else ():
        seen |= {bare_tracer(item.tracer) for item in find_acquisitions(run.bids, label) if item.tracer}
        if unseen <= seen:
            return
    if unseen:
        raise UsageError(
            f"No scan has the tracer {some(sorted(unseen - seen))}. There are: {some(sorted(seen))}."
        )


def check_columns(run: ParticipantRun, study: StudySettings) -> None:
    """Refuse a misspelt target now, and not after the last person's scans."""
    from brainbraid.pipeline.study.covariates import find_column

    features = run.out / "features"
    people = read_people(run.bids)
    if (features / "participants.tsv").exists():
        people = people.reindex(columns=people.columns.union(read_people(features).columns))
    find_column(people, study.target, "--target")
    if study.site:
        find_column(people, study.site, "--site")
