"""The participants of a BIDS directory, and each one's acquisitions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from brainbraid.pipeline.discovery import fieldmaps
from brainbraid.pipeline.discovery.acquisitions import Acquisition, acquire, by_protocol, tracer_of
from brainbraid.pipeline.discovery.diffusion import (
    is_qsiprep,
    prefer_preprocessed,
    qsiprep_images,
    raw_diffusion,
)
from brainbraid.pipeline.discovery.files import BidsImage, labelled_folders, list_images
from brainbraid.pipeline.discovery.filters import Query, matches, parse_filters
from brainbraid.pipeline.errors import InvalidBidsError, NoInputError
from brainbraid.pipeline.kinds import KINDS


def list_participants(bids: Path) -> list[str]:
    """List the labels, without ``sub-``, of the participants who have a folder."""
    if not bids.is_dir():
        raise NoInputError(f"{bids} is not a folder. Give the root of a BIDS dataset.")
    labels = labelled_folders(bids, "sub")
    if not labels and not any((bids / name).exists() for name in ("participants.tsv", "participants.csv")):
        raise InvalidBidsError(f"{bids} has no sub-<label> folder. {_where_else(bids)}")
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
            if image.datatype == KINDS[kind].datatype
            and (not visits or image.session in visits)
            and _passes(image, query)
        ]

    datatypes = dict.fromkeys([*(kind.datatype for kind in KINDS.values()), "fmap"])
    try:
        images = list_images(bids.absolute(), participant, datatypes)
    except OSError as error:
        problem = f"{error.filename} cannot be listed: {error.strerror}."
        return [Acquisition(participant, None, "T1w", problem=problem)]
    fmap_query = {"suffix": fieldmaps.SUFFIXES, **queries.get("fmap", {})}
    fmaps = [image for image in images if image.datatype == "fmap" and _passes(image, fmap_query)]

    single_band = [
        image
        for image in images
        if (image.datatype, image.suffix, image.entities.get("part", "mag")) == ("dwi", "sbref", "mag")
    ]
    diffusion = raw_diffusion(select(images, "dwi"), fmaps, single_band)
    for folder in reversed(derivatives):
        diffusion = prefer_preprocessed(diffusion, select(qsiprep_images(folder, participant), "dwi"))
    if any(map(is_qsiprep, derivatives)):  # Its networks and a raw scan's cannot share a table.
        problem = (
            "QSIPrep's output lacks this scan. Run QSIPrep on it, or do without --derivatives for everyone."
        )
        diffusion = [item if item.preprocessed else replace(item, problem=problem) for item in diffusion]
    found = []
    for kind in KINDS:
        if kind == "dwi":
            found += diffusion
        else:
            found += [acquire(kind, group)[0] for group in by_protocol(select(images, kind))]
    return sorted(found, key=lambda acquisition: acquisition.session or "")


def _where_else(folder: Path) -> str:
    """Point from a folder above or below a dataset's root to that root."""
    whole = folder.resolve()
    if person := next((own for own in (whole, *whole.parents[:2]) if own.name.startswith("sub-")), None):
        label = person.name.removeprefix("sub-")
        return f"For one person, give {person.parent} and --participant-label {label}."
    if roots := [path.parent for path in sorted(folder.glob("*/dataset_description.json"))]:
        return f"Give the root of a BIDS dataset; there is one at {' and at '.join(map(str, roots[:3]))}."
    return "Give the root of a BIDS dataset, where those folders are."


def _passes(image: BidsImage, query: Query) -> bool:
    known = {
        "suffix": image.suffix,
        "ses": image.session,
        "trc": tracer_of(image) if "trc" in query else None,
    }
    return matches({**image.entities, **known}, query)
