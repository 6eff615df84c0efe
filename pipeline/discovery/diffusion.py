"""Diffusion acquisitions: raw ones with what measures their distortion, and QSIPrep's in their place."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product, starmap
from pathlib import Path

from brainbraid.pipeline.discovery import fieldmaps
from brainbraid.pipeline.discovery.acquisitions import (
    Acquisition,
    acquire,
    by_protocol,
    same_protocol,
    weighted_volumes,
)
from brainbraid.pipeline.discovery.files import BidsImage, list_images
from brainbraid.pipeline.errors import NoInputError
from brainbraid.workflows.scans import FieldMap

_FEWEST_DIRECTIONS = 6


def raw_diffusion(
    images: Sequence[BidsImage], fmaps: Sequence[BidsImage], single_band: Sequence[BidsImage]
) -> list[Acquisition]:
    """Make acquisitions of the DWIs, each with a field map: from ``fmap/``, a reversed run or an sbref."""
    references = [image for group in by_protocol(images) for image in _references(group, images)]
    magnitudes = [image for image in images if image.entities.get("part", "mag") == "mag"]
    found = []
    for group in _join_parts(by_protocol([image for image in images if image not in references])):
        acquisition, runs = acquire("dwi", group)
        maps, notes = fieldmaps.declared_fieldmaps(runs, fmaps)
        named = [image for image in single_band if any(fieldmaps.points_at(image, run) for run in runs)]
        if not maps and (
            reverse := fieldmaps.opposite_run(runs, named) or fieldmaps.opposite_run(runs, magnitudes)
        ):
            maps = [FieldMap((("epi", reverse.scan),))]
            notes.append(f"{reverse.path.name} has the opposite phase encoding, and serves as the field map.")
        found.append(replace(acquisition, fieldmaps=tuple(maps), notes=(*acquisition.notes, *notes)))
    return found


def _join_parts(groups: Sequence[list[BidsImage]]) -> list[list[BidsImage]]:
    """Join the ``acq-`` labels over which one scan was split, as a shared ``MultipartID`` says."""

    def are_parts(one: BidsImage, other: BidsImage) -> bool:
        first, second = (image.scan.metadata.get("MultipartID") for image in (one, other))
        return bool(first) and (first, one.session) == (second, other.session) and same_protocol(one, other)

    joined: list[list[BidsImage]] = []
    for group in groups:
        whole = next((own for own in joined if any(starmap(are_parts, product(own, group)))), None)
        if whole:
            whole.extend(group)
        else:
            joined.append(list(group))
    return joined


def _references(group: Sequence[BidsImage], images: Sequence[BidsImage]) -> list[BidsImage]:
    """Find the short reverse-encoded series in a protocol, taken only to measure another's distortion."""

    def short(image: BidsImage) -> bool:
        count = weighted_volumes(image) if image.scan.bval else image.geometry and image.geometry[1] - 1
        return count is not None and count < _FEWEST_DIRECTIONS

    reverse = [
        image
        for image in group
        if any(fieldmaps.opposed(image, other) and not short(other) for other in images) and short(image)
    ]
    # Converters write no gradient files for a series of b = 0 volumes. One that has them is merged.
    return reverse if len(reverse) == len(group) else [image for image in reverse if not image.scan.bval]


def is_qsiprep(folder: Path) -> bool:
    descriptions = (root / "dataset_description.json" for root in (folder, folder / "qsiprep"))
    return any(path.is_file() and b"qsiprep" in path.read_bytes().lower() for path in descriptions)


def qsiprep_images(folder: Path, participant: str) -> list[BidsImage]:
    if not folder.is_dir():
        raise NoInputError(f"The derivatives folder {folder} does not exist.")
    root = folder / "qsiprep" if (folder / "qsiprep").is_dir() else folder
    return [
        image
        for image in list_images(root.absolute(), participant, ("dwi",))
        if image.entities.get("desc") == "preproc" and image.entities.get("space") in ("ACPC", "T1w")
    ]


def prefer_preprocessed(raw: Sequence[Acquisition], images: Sequence[BidsImage]) -> list[Acquisition]:
    done = [replace(acquire("dwi", group)[0], preprocessed=True) for group in by_protocol(images)]
    # QSIPrep drops the acq- label from a series that it joined out of several.
    covered = {(acquisition.session, acquisition.acq) for acquisition in done}
    return done + [
        item
        for item in raw
        if not covered & {(item.session, acq) for acq in (None, item.acq, *(item.acq or "").split("+"))}
    ]
