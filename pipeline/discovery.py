"""Finding a participant's scans, and deciding which of them belong together."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from brainbraid.pipeline import discovery_fieldmaps as fieldmaps
from brainbraid.pipeline.discovery_files import BidsImage, labelled_folders, list_images
from brainbraid.pipeline.discovery_filters import Query, matches, parse_filters, read_filters, tracer_label
from brainbraid.pipeline.discovery_visits import visit_times
from brainbraid.pipeline.errors import InvalidBidsError, NoInputError
from brainbraid.workflows.scans import FieldMap, Scan

__all__ = ["Acquisition", "find_acquisitions", "list_participants", "nearest_t1w", "read_filters"]

DATATYPES = {"T1w": "anat", "dwi": "dwi", "pet": "pet"}
"""The folder of each kind of scan."""

_NOT_VARIANTS = ("sub", "ses", "acq", "trc", "run", "dir")
_PROTOCOL_TOLERANCES = {"EchoTime": 0.05, "InversionTime": 0.05, "FlipAngle": 0.05, "RepetitionTime": 0.25}
_FEWEST_DIRECTIONS = 6


@dataclass(frozen=True)
class Acquisition:
    """The runs of one protocol at one visit. The first five fields identify it."""

    participant: str
    session: str | None
    kind: str
    """``T1w``, ``dwi`` or ``pet``."""
    acq: str | None = None
    tracer: str | None = None
    scans: tuple[Scan, ...] = ()
    fieldmaps: tuple[FieldMap, ...] = ()
    preprocessed: bool = False
    """Taken from QSIPrep."""
    notes: tuple[str, ...] = ()
    """What was chosen or ignored."""
    problem: str | None = None
    """Why it cannot be run."""


def list_participants(bids: Path) -> list[str]:
    """List the labels, without ``sub-``, of the participants who have a folder."""
    if not bids.is_dir():
        raise NoInputError(f"{bids} is not a folder. Give the root of a BIDS dataset.")
    labels = labelled_folders(bids, "sub")
    if not labels and not any((bids / name).exists() for name in ("participants.tsv", "participants.csv")):
        raise InvalidBidsError(
            f"{bids} has no sub-<label> folder. Give the root of a BIDS dataset, where those folders are."
        )
    return labels


def find_acquisitions(
    bids: Path,
    participant: str,
    *,
    sessions: Sequence[str] = (),
    filters: Mapping[str, Any] | None = None,
    derivatives: Sequence[Path] = (),
) -> list[Acquisition]:
    """Find one participant's acquisitions, by visit and kind. No other person's folder is opened.

    A scan that cannot be run comes back with its ``problem``. Where one of ``derivatives`` holds
    QSIPrep's output for a diffusion scan, that takes the place of the raw one.
    """
    queries = parse_filters(filters or {})
    visits = {session.removeprefix("ses-") for session in sessions}

    def select(images: Sequence[BidsImage], kind: str) -> list[BidsImage]:
        query = {"suffix": (kind,), **queries.get(kind.lower(), {})}
        return [
            image
            for image in images
            if image.path.parent.name == DATATYPES[kind]
            and (not visits or image.session in visits)
            and _passes(image, query)
        ]

    try:
        images = list_images(bids.absolute(), participant, (*DATATYPES.values(), "fmap"))
    except OSError as error:
        problem = f"{error.filename} cannot be listed: {error.strerror}."
        return [Acquisition(participant, None, "T1w", problem=problem)]
    fmap_query = {"suffix": fieldmaps.SUFFIXES, **queries.get("fmap", {})}
    fmaps = [image for image in images if image.path.parent.name == "fmap" and _passes(image, fmap_query)]

    diffusion = _diffusion(select(images, "dwi"), fmaps)
    for folder in reversed(derivatives):
        diffusion = _prefer_preprocessed(diffusion, select(_qsiprep_images(folder, participant), "dwi"))
    if any(map(_is_qsiprep, derivatives)):  # Its networks and a raw scan's cannot share a table.
        problem = (
            "QSIPrep's output lacks this scan. Run QSIPrep on it, or do without --derivatives for everyone."
        )
        diffusion = [item if item.preprocessed else replace(item, problem=problem) for item in diffusion]
    found = [
        *(_acquire("T1w", group)[0] for group in _by_protocol(select(images, "T1w"))),
        *diffusion,
        *(_acquire("pet", group)[0] for group in _by_protocol(select(images, "pet"))),
    ]
    return sorted(found, key=lambda acquisition: acquisition.session or "")


def nearest_t1w(
    bids: Path, acquisition: Acquisition, candidates: Sequence[Acquisition]
) -> Acquisition | None:
    """Choose the T1w for a DWI or PET: that of the same visit, else the nearest, else the earlier."""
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


def _tracer(image: BidsImage) -> str | None:
    if image.path.parent.name != "pet":
        return None
    name = image.entities.get("trc") or image.scan.metadata.get("TracerName")
    return None if name in (None, "n/a") else tracer_label(str(name)) or None


def _passes(image: BidsImage, query: Query) -> bool:
    known = {"suffix": image.suffix, "ses": image.session, "trc": _tracer(image) if "trc" in query else None}
    return matches({**image.entities, **known}, query)


def _by_protocol(images: Sequence[BidsImage]) -> list[list[BidsImage]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.session or "", image.entities.get("acq", ""), _tracer(image) or ""].append(image)
    return [groups[key] for key in sorted(groups)]


def _acquire(kind: str, images: Sequence[BidsImage]) -> tuple[Acquisition, list[BidsImage]]:
    """Make one acquisition of images that share their labels, and say which runs went into it."""
    versions = _one_version(images)
    runs = _one_protocol(versions)
    first = runs[0]
    notes = []
    if others := [image.path.name for image in images if image not in versions]:
        notes.append(f"Ignored as other versions of {first.path.name}: {', '.join(others)}.")
    if others := [image.path.name for image in versions if image not in runs]:
        notes.append(
            f"Not merged with {first.path.name}, as timing or voxel size differ: {', '.join(others)}. "
            "Give each protocol its own acq- label to process both."
        )
    if "ce" in first.entities:
        notes.append(f"{first.path.name} was taken with a contrast agent, which biases tissue classes.")
    problems = (run.problem or _unfit(kind, run) for run in runs)
    acquisition = Acquisition(
        first.participant,
        first.session,
        kind,
        first.entities.get("acq"),
        _tracer(first),
        tuple(run.scan for run in runs),
        notes=tuple(notes),
        problem=next(filter(None, problems), None),
    )
    return acquisition, runs


def _unfit(kind: str, image: BidsImage) -> str | None:
    name = image.path.name
    if image.entities.get("part", "mag") != "mag":
        return f"{name} is not a magnitude image, and none comes with it."
    if kind == "dwi" and not (image.scan.bval and image.scan.bvec):
        missing = " or ".join(f".{end}" for end in ("bval", "bvec") if not getattr(image.scan, end))
        return f"{name} has no {missing} file, beside it or in a folder above. Add the scanner's gradients."
    if kind == "pet" and not _tracer(image):
        return f"{name} names no tracer. Add trc-<label> to its name, or TracerName to its sidecar."
    if kind == "pet" and _uncorrected(image):
        return f"{name} is not corrected for attenuation. Add the corrected reconstruction."
    return None


def _uncorrected(image: BidsImage) -> bool:
    return image.entities.get("rec", "").lower().startswith("nac")


def _one_version(images: Sequence[BidsImage]) -> list[BidsImage]:
    """Of several reconstructions, parts or echoes keep the plainest, and one file for each run."""

    def rank(image: BidsImage) -> tuple[Any, ...]:
        extra = {key: value for key, value in image.entities.items() if key not in _NOT_VARIANTS}
        unusable = extra.pop("part", "mag") != "mag" or _uncorrected(image)
        if extra.get("task") == "rest":
            del extra["task"]
        labels = sorted((key, value.zfill(4)) for key, value in extra.items())
        return unusable, "ce" in extra, len(extra), labels, image.suffix

    best = min(map(rank, images))
    runs: dict[tuple[str, str], BidsImage] = {}
    for image in sorted(images, key=lambda image: not image.path.exists()):
        if rank(image) == best:
            runs.setdefault((image.entities.get("dir", ""), image.entities.get("run", "").zfill(6)), image)
    return [runs[key] for key in sorted(runs)]


def _one_protocol(runs: Sequence[BidsImage]) -> list[BidsImage]:
    """Of runs whose labels agree but whose settings do not, keep the set with the most data."""
    if len(runs) == 1:
        return list(runs)
    protocols = [[other for other in runs if _same_protocol(run, other)] for run in runs]
    return max(protocols, key=lambda protocol: sum(_weighted_volumes(run) or 1 for run in protocol))


def _same_protocol(one: BidsImage, other: BidsImage) -> bool:
    pairs = [
        (one.scan.metadata.get(key), other.scan.metadata.get(key), tolerance)
        for key, tolerance in _PROTOCOL_TOLERANCES.items()
    ]
    if one.geometry and other.geometry:
        pairs += [(a, b, 0.05) for a, b in zip(one.geometry[0], other.geometry[0], strict=False)]
    return all(
        math.isclose(a, b, rel_tol=tolerance)
        for a, b, tolerance in pairs
        if isinstance(a, int | float) and isinstance(b, int | float)
    )


def _weighted_volumes(image: BidsImage) -> int | None:
    """Count the diffusion-weighted volumes, where the b-values can be read."""
    if not image.scan.bval:
        return None
    try:
        words = image.scan.bval.read_text(encoding="utf-8-sig").replace(",", " ").split()
        return sum(float(word) > 100 for word in words)
    except (OSError, ValueError):
        return None


def _diffusion(images: Sequence[BidsImage], fmaps: Sequence[BidsImage]) -> list[Acquisition]:
    references = [image for group in _by_protocol(images) for image in _references(group, images)]
    magnitudes = [image for image in images if image.entities.get("part", "mag") == "mag"]
    found = []
    for group in _by_protocol([image for image in images if image not in references]):
        acquisition, runs = _acquire("dwi", group)
        maps, notes = fieldmaps.declared_fieldmaps(runs, fmaps)
        if not maps and (reverse := fieldmaps.opposite_run(runs, magnitudes)):
            maps = [FieldMap((("epi", reverse.scan),))]
            notes.append(f"{reverse.path.name} has the opposite phase encoding, and serves as the field map.")
        found.append(replace(acquisition, fieldmaps=tuple(maps), notes=(*acquisition.notes, *notes)))
    return found


def _references(group: Sequence[BidsImage], images: Sequence[BidsImage]) -> list[BidsImage]:
    """Find the short reverse-encoded series in a protocol, taken only to measure another's distortion."""

    def short(image: BidsImage) -> bool:
        count = _weighted_volumes(image) if image.scan.bval else image.geometry and image.geometry[1] - 1
        return count is not None and count < _FEWEST_DIRECTIONS

    reverse = [
        image
        for image in group
        if any(fieldmaps.opposed(image, other) and not short(other) for other in images) and short(image)
    ]
    # Converters write no gradient files for a series of b = 0 volumes. One that has them is merged.
    return reverse if len(reverse) == len(group) else [image for image in reverse if not image.scan.bval]


def _is_qsiprep(folder: Path) -> bool:
    descriptions = (root / "dataset_description.json" for root in (folder, folder / "qsiprep"))
    return any(path.is_file() and b"qsiprep" in path.read_bytes().lower() for path in descriptions)


def _qsiprep_images(folder: Path, participant: str) -> list[BidsImage]:
    if not folder.is_dir():
        raise NoInputError(f"The derivatives folder {folder} does not exist.")
    root = folder / "qsiprep" if (folder / "qsiprep").is_dir() else folder
    return [
        image
        for image in list_images(root.absolute(), participant, ("dwi",))
        if image.entities.get("desc") == "preproc" and image.entities.get("space") in ("ACPC", "T1w")
    ]


def _prefer_preprocessed(raw: Sequence[Acquisition], images: Sequence[BidsImage]) -> list[Acquisition]:
    done = [replace(_acquire("dwi", group)[0], preprocessed=True) for group in _by_protocol(images)]
    # QSIPrep drops the acq- label from a series that it joined out of several.
    covered = {(acquisition.session, acquisition.acq) for acquisition in done}
    return done + [item for item in raw if not covered & {(item.session, item.acq), (item.session, None)}]
