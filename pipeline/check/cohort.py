"""The problems of a cohort's tables and names, and those that show only between its scans."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brainbraid.pipeline.check.scans import Problem, check_acquisition
from brainbraid.pipeline.discovery import (
    Acquisition,
    find_acquisitions,
    list_participants,
    nearest_t1w,
)
from brainbraid.pipeline.discovery.files import list_folder, read_json
from brainbraid.pipeline.discovery.freesurfer import find_subjects, strangers, subjects_dirs
from brainbraid.pipeline.errors import BrainbraidError, NothingMatchedError
from brainbraid.pipeline.kinds import KINDS
from brainbraid.pipeline.people import find_table, numbers, read_keys, read_people
from brainbraid.pipeline.tables import open_table
from brainbraid.workflows.anatomical.freesurfer.stats import read_stats
from brainbraid.workflows.messages import some
from brainbraid.workflows.pet.settings import PetSettings, bare_tracer
from brainbraid.workflows.scans import ScanError

_LOOKS_USABLE = re.compile(r"(^|_)(t1w?|mprage|dwi|dti|pet)\.nii(\.gz)?$", re.IGNORECASE)
_WINDOW_TOLERANCE = 600
"""Seconds by which the middle of a PET window may differ from the cohort's."""


@dataclass(frozen=True)
class Findings:
    """What a cohort holds, and what is wrong with it."""

    problems: list[Problem]
    """Errors first, then by topic."""
    counts: dict[str, int]
    """Of participants, visits, acquisitions by kind (``T1w``, ``dwi``, ``pet_<tracer>``) and FreeSurfer."""


def check(
    bids: Path,
    participants: Sequence[str] = (),
    *,
    sessions: Sequence[str] = (),
    filters: Mapping[str, Any] | None = None,
    derivatives: Sequence[Path] = (),
    fs_subjects_dir: Path | None = None,
    pet: PetSettings | None = None,
) -> Findings:
    """Check the given participants, or all, as a run with the same options would find them."""
    folders = list_participants(bids)
    asked = {label.removeprefix("sub-") for label in participants}
    listed, problems = check_tables(bids)
    places = subjects_dirs(bids, None, fs_subjects_dir, derivatives)
    subjects = find_subjects(places, asked or {*folders, *listed})
    if sessions:
        wanted = {None, *(session.removeprefix("ses-") for session in sessions)}
        subjects = {visit: folder for visit, folder in subjects.items() if visit[1] in wanted}
    with_freesurfer = {participant for participant, _ in subjects}
    if unknown := asked - {*folders, *listed, *with_freesurfer}:
        raise NothingMatchedError(f"{bids} has no participant {some(sorted(unknown))}.")
    labels = [label for label in folders if not asked or label in asked]

    for label in sorted((asked or listed) - {*folders, *with_freesurfer}):
        problems.append(
            Problem(label, None, "warning", f"sub-{label} is listed but has no folder.", "no folder")
        )
    for label in strangers(places, {*folders, *listed}) if (folders or listed) and not asked else ():
        message = f"sub-{label} has a recon-all folder but is not in the cohort, so it is left out."
        problems.append(Problem(label, None, "warning", message, "not listed"))
    found: list[Acquisition] = []
    windows = defaultdict(list)
    for label in labels:
        if listed and label not in listed:
            message = f"sub-{label} has a folder but is not in the participants table, so it has no label."
            problems.append(Problem(label, None, "warning", message, "not listed"))
        own = find_acquisitions(bids, label, sessions=sessions, filters=filters, derivatives=derivatives)
        every = find_acquisitions(bids, label, filters=filters) if sessions else own
        if not own and not sessions and label not in with_freesurfer:
            problems.append(
                Problem(label, None, "warning", f"sub-{label} has no T1w, DWI or PET.", "no scans")
            )
        problems += [*_check_names(bids, label, every), *_check_anatomy(bids, own, every)]
        for acquisition in own:
            faults, window = check_acquisition(acquisition, pet or PetSettings())
            problems += faults
            if window:
                windows[acquisition.tracer].append((acquisition, window))
        found += own

    problems += [*_check_description(bids), *_check_tracers(found), *_check_freesurfer(subjects)]
    problems += [problem for scans in windows.values() for problem in _check_windows(scans)]
    kinds = Counter(f"pet_{item.tracer}" if item.tracer else item.kind for item in found)
    counts = {
        "participants": len({*labels, *with_freesurfer}),
        "visits": len({(item.participant, item.session) for item in found} or subjects),
        **{kind: kinds[kind] for kind in sorted(kinds)},
        **({"freesurfer": len(subjects)} if subjects else {}),
    }
    if not found and not subjects:
        problems.append(
            Problem(None, bids, "error", "No T1w, DWI, PET or FreeSurfer output was found.", "no scans")
        )
    problems = sorted(dict.fromkeys(problems), key=lambda problem: (problem.severity, problem.topic))
    return Findings(problems, counts)


def _check_description(bids: Path) -> Iterator[Problem]:
    path = bids / "dataset_description.json"
    try:
        if not path.exists():
            raise ScanError(f"{bids} has no {path.name}, which BIDS requires.")
        read_json(path)
    except ScanError as error:
        yield Problem(None, path, "warning", str(error), "description")


def check_tables(bids: Path) -> tuple[set[str], list[Problem]]:
    """Return the labels in the participants table, and the problems of the tables about people."""
    path = find_table(bids, "participants")
    if path is None:
        message = "There is no participants.tsv. Scans can be processed, but a study needs it for the labels."
        return set(), [Problem(None, bids, "warning", message, "table")]
    try:
        listed = {person.removeprefix("sub-") for person, _ in read_keys(open_table(path))[0]}
        people = read_people(bids)
    except BrainbraidError as error:
        return set(), [Problem(None, path, "error", str(error), "table")]
    problems = []
    for column in people:
        origin = people.attrs["origin"][column]
        try:
            if origin.parent.name != "phenotype":  # Those tables have thousands of columns, few of them used.
                numbers(people, column)
        except BrainbraidError as error:
            problems.append(Problem(None, origin, "warning", str(error), "text among numbers"))
        if column in ("age", "sex", "site") and (lacking := people.index[people[column].isna()]).size:
            who = some(" ".join(key).strip() for key in lacking)
            message = f"{column}, which is removed as a confound by default, is missing for {who}."
            problems.append(Problem(None, origin, "warning", message, "missing confound"))
    return listed, problems


def _check_names(bids: Path, label: str, found: Sequence[Acquisition]) -> Iterator[Problem]:
    """Find the images that look meant for us, but are passed over for their name or place."""
    person = bids / f"sub-{label}"
    if not re.fullmatch(r"[A-Za-z0-9+]+", label):
        yield Problem(label, person, "warning", f"The label {label!r} should be letters and digits.", "name")
    for session, folder, name in _images_anywhere(person):
        path, suffix = folder / name, name.split(".")[0].rpartition("_")[2]
        if KINDS[suffix].datatype != folder.name if suffix in KINDS else _LOOKS_USABLE.search(name):
            names = ", ".join(f"{kind.datatype}/*_{own}" for own, kind in KINDS.items())
            message = f"{path.name} is not used. BIDS names are {names}."
            yield Problem(label, path, "warning", message, "name")
        if suffix == "UNIT1" and not any((item.kind, item.session) == ("T1w", session) for item in found):
            message = (
                f"{path.name} is not used as a T1w, for the noise around an MP2RAGE head. Save a clean "
                'one as _T1w, or select it with the filter {"t1w": {"suffix": "UNIT1"}}.'
            )
            yield Problem(label, path, "warning", message, "MP2RAGE")


def _images_anywhere(visit: Path, session: str | None = None) -> Iterator[tuple[str | None, Path, str]]:
    """Yield the visit, folder and name of each NIfTI file of a person, field maps apart."""
    with suppress(OSError):  # Discovery reports a folder that cannot be listed.
        files, folders = list_folder(visit)
        yield from ((session, visit, name) for name in files if ".nii" in name)
        for folder in (visit / name for name in folders if name != "fmap"):
            if folder.name.startswith("ses-") and session is None:
                yield from _images_anywhere(folder, folder.name.removeprefix("ses-"))
            else:
                yield from ((session, folder, name) for name in list_folder(folder)[0] if ".nii" in name)


def _check_anatomy(bids: Path, own: Sequence[Acquisition], every: Sequence[Acquisition]) -> Iterator[Problem]:
    for found in own:
        if not KINDS[found.kind].needs_anatomy or found.problem:
            continue
        t1w, path = nearest_t1w(bids, found, every), found.scans[0].path
        if t1w is None:
            message = f"{path.name} has no T1w. It will be registered to the template, and flagged."
            yield Problem(found.participant, path, "warning", message, "no T1w")
        elif t1w.session != found.session:
            message = f"{path.name} has no T1w at its visit, and will use {t1w.scans[0].path.name}."
            yield Problem(found.participant, path, "warning", message, "T1w of another visit")


def _check_tracers(found: Sequence[Acquisition]) -> Iterator[Problem]:
    spellings = defaultdict(set)
    for item in found:
        if item.tracer:
            spellings["label", bare_tracer(item.tracer)].add(item.tracer)
            if name := item.scans[0].metadata.get("TracerName"):
                spellings["name", str(name)].add(item.tracer)
    for tracers in spellings.values():
        if len(tracers) > 1:
            message = f"{some(sorted(tracers))} seem one tracer, but make two modalities. Use one trc- label."
            yield Problem(None, None, "warning", message, "tracer")


def _check_windows(scans: Sequence[tuple[Acquisition, tuple[float, float]]]) -> Iterator[Problem]:
    usual = sorted(sum(window) / 2 for _, window in scans)[len(scans) // 2]
    for found, window in scans:
        if abs(sum(window) / 2 - usual) > _WINDOW_TOLERANCE:
            path = found.scans[0].path
            message = (
                f"{path.name} centres on minute {sum(window) / 120:.0f} after injection, and the cohort "
                f"on minute {usual / 60:.0f}. Ratios change with time: set --pet-window."
            )
            yield Problem(found.participant, path, "warning", message, "PET window")


def _check_freesurfer(subjects: Mapping[tuple[str, str | None], Path]) -> Iterator[Problem]:
    versions: Counter[str] = Counter()
    for (label, _), folder in subjects.items():
        try:
            stats = read_stats(folder)
        except ScanError as error:
            yield Problem(label, folder, "error", str(error), "FreeSurfer")
            continue
        versions[stats.version] += 1
        yield from (Problem(label, folder, "warning", note, "FreeSurfer") for note in stats.notes)
    if len(versions) > 1:
        counted = ", ".join(f"{version} ({count})" for version, count in sorted(versions.items()))
        message = f"FreeSurfer versions are mixed: {counted}. They measure differently; use one for everyone."
        yield Problem(None, None, "warning", message, "FreeSurfer versions")
