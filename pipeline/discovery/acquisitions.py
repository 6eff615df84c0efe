"""Which of a participant's images are runs of one protocol, and so are processed together."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from brainbraid.pipeline.discovery.files import BidsImage
from brainbraid.pipeline.discovery.filters import tracer_label
from brainbraid.workflows.scans import FieldMap, Scan

_NOT_VARIANTS = ("sub", "ses", "acq", "trc", "run", "dir")
_PROTOCOL_TOLERANCES = {"EchoTime": 0.05, "InversionTime": 0.05, "FlipAngle": 0.05, "RepetitionTime": 0.25}


@dataclass(frozen=True)
class Acquisition:
    """The runs of one protocol at one visit. The first five fields identify it."""

    participant: str
    session: str | None
    kind: str
    """A key of ``KINDS``, such as ``T1w``."""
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


def tracer_of(image: BidsImage) -> str | None:
    if image.datatype != "pet":
        return None
    name = image.entities.get("trc") or image.scan.metadata.get("TracerName")
    return None if name in (None, "n/a") else tracer_label(str(name)) or None


def by_protocol(images: Sequence[BidsImage]) -> list[list[BidsImage]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.session or "", image.entities.get("acq", ""), tracer_of(image) or ""].append(image)
    return [groups[key] for key in sorted(groups)]


def acquire(kind: str, images: Sequence[BidsImage]) -> tuple[Acquisition, list[BidsImage]]:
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
    problems = [run.problem or _unfit(kind, run) for run in runs]
    if len({image.entities.get("chunk") for image in images}) > 1 and "chunk" in first.entities:
        problems.append(
            f"{first.path.name} is one chunk of the field of view. Stitch the chunks into one image."
        )
    acquisition = Acquisition(
        first.participant,
        first.session,
        kind,
        "+".join(sorted({run.entities["acq"] for run in runs if "acq" in run.entities})) or None,
        tracer_of(first),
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
    if kind == "pet" and not tracer_of(image):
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

    if len(images) == 1:
        return list(images)
    best = min(map(rank, images))
    runs: dict[tuple[str, ...], BidsImage] = {}
    for image in sorted(images, key=lambda image: not image.path.exists()):
        if rank(image) == best:
            acq, direction, run = (image.entities.get(key, "") for key in ("acq", "dir", "run"))
            runs.setdefault((acq, direction, run.zfill(6)), image)
    return [runs[key] for key in sorted(runs)]


def _one_protocol(runs: Sequence[BidsImage]) -> list[BidsImage]:
    """Of runs whose labels agree but whose settings do not, keep the set with the most data."""
    if len(runs) == 1:
        return list(runs)
    protocols = [[other for other in runs if same_protocol(run, other)] for run in runs]
    return max(protocols, key=lambda protocol: sum(weighted_volumes(run) or 1 for run in protocol))


def same_protocol(one: BidsImage, other: BidsImage) -> bool:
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


def weighted_volumes(image: BidsImage) -> int | None:
    """Count the diffusion-weighted volumes, where the b-values can be read."""
    if not image.scan.bval:
        return None
    try:
        words = image.scan.bval.read_text(encoding="utf-8-sig").replace(",", " ").split()
        return sum(float(word) > 100 for word in words)
    except OSError, ValueError:
        return None
