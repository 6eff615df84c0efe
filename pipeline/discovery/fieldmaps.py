"""Which images measure the susceptibility distortion of a diffusion scan."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import PurePosixPath

from brainbraid.pipeline.discovery.files import BidsImage
from brainbraid.workflows.scans import FieldMap

_NEEDS = {
    "epi": (),
    "phasediff": ("magnitude1",),
    "phase1": ("phase2", "magnitude1"),
    "fieldmap": ("magnitude",),
}
"""The image that defines each kind of field map, and those that must come with it."""
SUFFIXES = (*_NEEDS, "phase2", "magnitude", "magnitude1", "magnitude2")


def declared_fieldmaps(
    runs: Sequence[BidsImage], images: Sequence[BidsImage]
) -> tuple[list[FieldMap], list[str]]:
    """Find the field maps of ``fmap/`` that are meant for the runs, with notes on those left out."""
    groups: dict[object, list[BidsImage]] = defaultdict(list)
    for image in images:
        if image.suffix == "epi" and image.entities.get("part", "mag") != "mag":
            continue
        shared = tuple(item for item in image.entities.items() if item[0] != "dir" or image.suffix != "epi")
        groups[image.suffix == "epi", shared].append(image)

    fieldmaps, notes = [], []
    for group in groups.values():
        problem = next((image.problem for image in group if image.problem), None) or _incomplete(group)
        same_visit = group[0].session == runs[0].session
        linked = any(_listed(image, key) for image in group for key in ("IntendedFor", "B0FieldIdentifier"))
        label = group[0].entities.get("acq", "").lower()
        named = same_visit and not linked and any(word in label for word in ("dwi", "dti", "diff"))
        meant = named or any(points_at(image, run) for image in group for run in runs)
        if meant and not problem:
            fieldmaps.append(FieldMap(tuple((image.suffix, image.scan) for image in group)))
        elif meant or (same_visit and not linked):
            reason = problem or "neither IntendedFor nor B0FieldIdentifier says which scan it is for."
            notes.append(f"The field map {group[-1].path.name} is not used: {reason}")
    return fieldmaps, notes


def opposed(one: BidsImage, other: BidsImage) -> bool:
    """Say whether two images were phase-encoded in opposite directions along one axis."""
    first, second = (str(image.scan.metadata.get("PhaseEncodingDirection", "")) for image in (one, other))
    return one.session == other.session and first != second and first.rstrip("-") == second.rstrip("-")


def opposite_run(runs: Sequence[BidsImage], others: Sequence[BidsImage]) -> BidsImage | None:
    """Among other diffusion images, find the closest match to the runs with the opposite encoding."""
    if any(opposed(runs[0], run) for run in runs):
        return None

    def likeness(image: BidsImage) -> tuple[int, float]:
        fields = ("ShimSetting", "TotalReadoutTime", "SliceThickness", "ReconMatrixPE", "EchoTime")
        alike = sum(image.scan.metadata.get(key) == runs[0].scan.metadata.get(key) for key in fields)
        return alike, SequenceMatcher(None, image.path.name, runs[0].path.name).ratio()

    usable = [image for image in others if opposed(runs[0], image) and not image.problem]
    return max(usable, key=likeness, default=None)


def _incomplete(group: Sequence[BidsImage]) -> str | None:
    found = {image.suffix for image in group}
    kind = next((suffix for suffix in _NEEDS if suffix in found), None)
    if kind is None:
        return "it has no phase or field image."
    missing = [suffix for suffix in _NEEDS[kind] if suffix not in found]
    return f"it has no {' or '.join(missing)} image." if missing else None


def _listed(image: BidsImage, key: str) -> list[str]:
    value = image.scan.metadata.get(key) or []
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


def points_at(image: BidsImage, run: BidsImage) -> bool:
    """Say whether an image is declared to measure the field of a run."""
    # Identifiers are often reused from visit to visit, where the field is another.
    if image.session == run.session and {*_listed(image, "B0FieldIdentifier")} & {
        *_listed(run, "B0FieldSource")
    }:
        return True
    # The name holds the visit, so relative paths and BIDS URIs need not be told apart.
    targets = (PurePosixPath(target.replace("\\", "/")).name for target in _listed(image, "IntendedFor"))
    return run.path.name.removesuffix(".gz") in {target.removesuffix(".gz") for target in targets}
