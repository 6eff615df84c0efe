"""Finding recon-all's output: the subjects directories, and whose visit each folder is."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from brainbraid.pipeline.errors import NoInputError
from brainbraid.workflows.anatomical.freesurfer.stats import unfinished

Visit = tuple[str, str | None]
"""A participant's and a session's label, without ``sub-`` and ``ses-``."""

_NAME = re.compile(
    r"(?:sub-)?(?P<participant>.+?)(?:[_.-]?ses-(?P<session>[^_.]+))?"
    r"(?P<scan>(?:_(?:acq|ce|rec|run|part|echo|desc)-[^_.]+)*(?:_T1w)?)(?P<long>\.long\..+)?"
)
_NOT_PEOPLE = re.compile(r"\.|(cvs_avg35|fsaverage|V1_average|[lr]h\.EC_average)")


def recon_dir(bids: Path, out: Path, named: Path | None = None) -> Path:
    """Say where recon-all writes: the directory that was named, unless that lies in the input."""
    if named and not named.resolve().is_relative_to(bids.resolve()):
        return named
    return out / "sourcedata" / "freesurfer"


def subjects_dirs(
    bids: Path, out: Path | None = None, named: Path | None = None, derivatives: Sequence[Path] = ()
) -> list[Path]:
    """List the places to look for recon-all folders, the preferred first.

    ``$SUBJECTS_DIR`` is not among them: it may well hold the ``sub-01`` of another study.
    """
    if named and not named.is_dir():
        raise NoInputError(f"The FreeSurfer subjects directory {named} does not exist.")
    places = [named] if named else []
    if not named:
        for parent in (*derivatives, bids / "derivatives", bids):
            for pattern in ("", "sourcedata/", "*prep*/sourcedata/"):
                places += sorted(parent.glob(f"{pattern}[Ff]ree[Ss]urfer*"), key=_version, reverse=True)
            places.append(parent)
    if out:
        places.append(recon_dir(bids, out))
    return list(dict.fromkeys(place.absolute() for place in places if place.is_dir()))


def find_subjects(places: Sequence[Path], participants: Collection[str] | None = None) -> dict[Visit, Path]:
    """Find the recon-all folder of each visit, for everyone or for the given labels.

    A finished run goes before an unfinished one, and a cross-sectional before a longitudinal one,
    which has seen the person's later visits. A folder named for no visit has the session None; it
    is left out, as a within-subject template, where the person's visits have their own.
    """
    labels = set(participants or ())
    # Most names of a large cohort are ruled out at a glance when one person is looked for.
    hint = min(labels) if len(labels) == 1 else ""
    found: dict[Visit, list[tuple[bool, Path]]] = defaultdict(list)
    for place in places:
        for visit, longitudinal, folder in _subjects(
            place, lambda label: participants is None or label in labels, hint
        ):
            found[visit].append((longitudinal, folder))
    with_visits = {participant for participant, session in found if session}
    return {
        visit: min(folders, key=lambda item: (len(folders) > 1 and bool(unfinished(item[1])), item[0]))[1]
        for visit, folders in sorted(found.items(), key=lambda item: (item[0][0], item[0][1] or ""))
        if visit[1] or visit[0] not in with_visits
    }


def strangers(places: Sequence[Path], known: Collection[str]) -> list[str]:
    """List the labels of those who have a recon-all folder but are not among the ``known``."""
    labels = set(known)
    found = (_subjects(place, lambda label: label not in labels) for place in places)
    return sorted({participant for subjects in found for (participant, _), _, _ in subjects})


def subject_id(participant: str, session: str | None) -> str:
    """Name the folder of a new recon-all run."""
    return f"sub-{participant}" + (f"_ses-{session}" if session else "")


def _version(place: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", place.name)]


def _folders(parent: Path, hint: str = "") -> list[str]:
    try:
        with os.scandir(parent) as entries:
            likely = (entry for entry in entries if hint in entry.name or entry.name.startswith("ses-"))
            return sorted(entry.name for entry in likely if entry.is_dir())
    except OSError:
        return []


def _subjects(
    place: Path,
    wanted: Callable[[str], bool],
    hint: str = "",
    participant: str | None = None,
    session: str | None = None,
) -> Iterator[tuple[Visit, bool, Path]]:
    """Walk ``sub-X_ses-Y``, ``sub-X/ses-Y``, ``ses-Y/sub-X`` and their kin."""
    for name in _folders(place, hint):
        visit_folder = name.startswith("ses-") and session is None
        if visit_folder and not participant:
            yield from _subjects(place / name, wanted, hint, None, name.removeprefix("ses-"))
            continue
        match = _NAME.fullmatch(f"{participant}_{name}" if visit_folder else name)
        if not match or _NOT_PEOPLE.match(name) or participant not in (None, match["participant"]):
            continue
        if not wanted(match["participant"]):
            continue
        visit = (match["participant"], match["session"] or session)
        folder = place / name
        inside = set(_folders(folder))
        if inside & {"stats", "mri"} or (folder / "scripts" / "recon-all.log").exists():
            if not (folder / "base-tps").exists():
                yield visit, bool(match["long"]), folder
        elif (visit_folder or not participant) and name.startswith(("sub-", "ses-")):
            yield from _subjects(folder, wanted, hint, *visit)
