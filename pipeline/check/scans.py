"""The problems of one acquisition that its headers, sidecars and gradient files show."""

import gzip
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from brainbraid.pipeline.discovery import Acquisition
from brainbraid.pipeline.kinds import KINDS
from brainbraid.workflows.diffusion.gradients import Gradients, join_gradients, read_gradients, require_tensor
from brainbraid.workflows.images import Header, read_header
from brainbraid.workflows.pet.settings import PetSettings
from brainbraid.workflows.pet.timing import weigh_frames
from brainbraid.workflows.scans import Scan, ScanError

Severity = Literal["error", "warning"]

_BRAIN_EXTENT = (125, 150, 105)
"""A field of view under this, in mm from left to right, back to front and bottom to top, cuts a brain."""
_ODF_DIRECTIONS = 15


@dataclass(frozen=True)
class Problem:
    """An ``error`` keeps a scan or the study from running. A ``warning`` deserves a look."""

    participant: str | None
    file: Path | None
    severity: Severity
    message: str
    topic: str
    """A few words that problems of one kind share, to list them together."""


def check_acquisition(
    found: Acquisition, pet: PetSettings
) -> tuple[list[Problem], tuple[float, float] | None]:
    """List an acquisition's problems. For PET, also give the window that will be averaged."""
    problems: list[Problem] = []

    def note(scan: Scan | None, severity: Severity, topic: str, *messages: str) -> None:
        path = scan.path if scan else None
        problems.extend(Problem(found.participant, path, severity, message, topic) for message in messages)

    first = next(iter(found.scans), None)
    note(first, "warning", "choice of files", *found.notes)
    if found.problem or not first:
        note(first, "error", "unusable scan", found.problem or "")
        return problems, None

    headers = []
    for scan in (*found.scans, *(scan for fieldmap in found.fieldmaps for _, scan in fieldmap.images)):
        try:
            headers.append(_whole_header(scan.path))
            note(scan, "warning", "orientation", *headers[-1].notes)
        except ScanError as error:
            note(scan, "error", "unreadable image", str(error))
    if found.kind == "dwi" and not found.preprocessed:
        for scan in found.scans:
            note(scan, "warning", "phase encoding", *_phase_encoding(scan))
    if any(problem.severity == "error" for problem in problems):
        return problems, None

    runs = list(zip(found.scans, headers, strict=False))
    for scan, header in runs:
        note(scan, "warning", "field of view", *_field_of_view(scan, header))
        note(scan, "warning", "voxel size", *_voxel_size(scan, header, KINDS[found.kind].coarsest))
        if found.kind == "T1w" and len(header.shape) > 3:
            note(scan, "error", "4D T1w", f"{scan.path.name} has the shape {header.shape}; a T1w is 3D.")
    try:
        if found.kind == "dwi":
            tables = [_gradients(scan, header) for scan, header in runs]
            joined = join_gradients(tables)
            require_tensor(joined, first.path)
            note(first, "warning", "few directions", *_few_directions(first, joined))
            for scan, table in zip(found.scans, tables, strict=True):
                note(scan, "warning", "gradients", *_odd_gradients(scan, table))
        if found.kind == "pet":
            weighting = weigh_frames(found.scans, pet.window_for(found.tracer or ""))
            note(first, "warning", "PET timing", *weighting.notes, *weighting.flags)
            return problems, weighting.window
    except ScanError as error:
        note(first, "error", "gradients" if found.kind == "dwi" else "PET timing", str(error))
    return problems, None


def _whole_header(path: Path) -> Header:
    """Read a header, and make sure that the file is as long as it promises."""
    if not path.stat().st_size:
        raise ScanError(f"{path.name} is an empty file. Copy or convert it again.")
    header = read_header(path)
    needed = header.size
    if not _holds(path, needed):
        raise ScanError(f"{path.name} is truncated: its header promises {needed:,} bytes. Copy it again.")
    return header


def _holds(path: Path, needed: int) -> bool:
    if path.suffix != ".gz":
        return path.stat().st_size >= needed
    with path.open("rb") as stream:
        stream.seek(-4, 2)
        if int.from_bytes(stream.read(), "little") == needed % 2**32:  # gzip ends with the length.
            return True
    try:
        with gzip.open(path) as content:
            content.seek(needed - 1)
            return bool(content.read(1))
    except OSError, EOFError, zlib.error:
        return False


def _field_of_view(scan: Scan, header: Header) -> Iterator[str]:
    spacing = np.linalg.norm(header.affine[:3, :3], axis=0)
    nearest_axes = np.abs(header.affine[:3, :3] / spacing).argmax(axis=1)
    extent = (spacing * header.shape[:3])[nearest_axes]
    size = " x ".join(f"{length:.3g}" for length in extent)
    if extent.max() > 1000 or extent.max() < 40:
        yield f"{scan.path.name} spans {size} mm, which is no human head. Check the units of its voxel size."
    elif (extent < _BRAIN_EXTENT).any():
        yield f"{scan.path.name} spans only {size} mm (R, A, S), so part of the brain may lie outside it."


def _voxel_size(scan: Scan, header: Header, coarsest: float) -> Iterator[str]:
    size = np.linalg.norm(header.affine[:3, :3], axis=0).max()
    if size > coarsest + 0.01:
        yield f"{scan.path.name} has voxels of {size:.2g} mm. Over {coarsest:g}, small regions suffer."


def _phase_encoding(scan: Scan) -> Iterator[str]:
    fields = scan.metadata
    if fields.get("PhaseEncodingDirection") not in ("i", "j", "k", "i-", "j-", "k-"):
        yield f"{scan.path.name} has no valid PhaseEncodingDirection, which limits distortion correction."
    elif not fields.get("TotalReadoutTime") and not fields.get("EffectiveEchoSpacing"):
        yield f"{scan.path.name} has no TotalReadoutTime, which a field map in Hz needs."


def _gradients(scan: Scan, header: Header) -> Gradients:
    return read_gradients(scan.bval, scan.bvec, header.affine, math.prod(header.shape[3:]), image=scan.path)


def _few_directions(scan: Scan, table: Gradients) -> Iterator[str]:
    count = max(table[volumes].count_directions() for volumes in table.shells().values())
    if count < _ODF_DIRECTIONS:
        yield f"{scan.path.name} has {count} directions on one shell; ODF trackers need {_ODF_DIRECTIONS}."


def _odd_gradients(scan: Scan, table: Gradients) -> Iterator[str]:
    if table.ambiguous.any():
        volumes = ", ".join(map(str, np.flatnonzero(table.ambiguous) + 1))
        yield (
            f"Volume {volumes} of {scan.path.name} has a b-value but no direction. "
            "Its signal will tell a trace image, which is dropped, from a b0."
        )
    lengths = table.lengths[table.directed]
    if (np.abs(lengths - 1) > 0.05).any():
        yield (
            f"The bvecs of {scan.path.name} have lengths from {lengths.min():.2f} to {lengths.max():.2f}. "
            "They will be normalised, and scale the b-values only if the signal follows them."
        )
