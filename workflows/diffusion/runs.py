"""One run of a diffusion protocol, loaded into a form that does not depend on how it was stored."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from nibabel import orientations

from brainbraid.workflows.diffusion.gradients import (
    Gradients,
    axes_of,
    identify_volumes,
    join_gradients,
    read_gradients,
    require_tensor,
)
from brainbraid.workflows.diffusion.masking import brain_mask
from brainbraid.workflows.diffusion.series import map_series, mean_of, read_series, store_series
from brainbraid.workflows.images import Array, Image, read_header
from brainbraid.workflows.products import Product
from brainbraid.workflows.scans import Scan, ScanError
from brainbraid.workflows.threads import one_blas_thread

_LABELS = {"LR": (0, 1), "RL": (0, -1), "PA": (1, 1), "AP": (1, -1), "IS": (2, 1), "SI": (2, -1)}


@dataclass(frozen=True)
class PhaseEncoding:
    """The axis along which an echo-planar image is distorted."""

    axis: int
    """Among the RAS-ordered voxel axes."""
    sign: int
    """1 or -1, or 0 where the polarity is not recorded."""
    readout: float | None
    """The total readout time in seconds."""

    def shift(self, affine: Array) -> Array:
        """The world displacement in mm that 1 Hz causes, with usual values for what is not recorded."""
        return np.asarray(affine[:3, self.axis] * (self.sign or 1) * (self.readout or 0.05))


@dataclass(frozen=True, eq=False)
class Run:
    """A run with its voxel axes in RAS order, cut to the head. Its arrays are on disk."""

    name: str
    data_file: Path
    mask_file: Path
    shape: tuple[int, ...]
    affine: Array
    gradients: Gradients
    phase: PhaseEncoding | None
    stored_axes: Array
    """The world directions of the axes that the file stored, as columns."""
    noise: float | None = None
    """The standard deviation of the noise, once denoising has estimated it."""

    def image(self) -> Image:
        """The 4D image, mapped from its file."""
        return Image(map_series(self.data_file, self.shape), self.affine)

    def mask(self) -> Array:
        """The brain, before any correction."""
        return np.asarray(np.load(self.mask_file))

    def with_data(self, data: Array, path: Path) -> Self:
        """The same run with other voxel values, kept in this file."""
        return replace(self, data_file=store_series(path, np.moveaxis(data, 3, 0)))


@one_blas_thread()
def load_runs(scans: tuple[Scan, ...], preprocessed: bool, folder: Path) -> tuple[tuple[Run, ...], Product]:
    """Load the runs of one protocol and drop their trace images. Runs that are complete come first."""
    loaded = [_load_run(scan, preprocessed, folder / f"run{index}") for index, scan in enumerate(scans)]
    runs = [run for run, _ in loaded if run]
    if not runs:
        raise ScanError(f"{scans[0].path.name} holds only trace images. Leave it out.")
    require_tensor(join_gradients([run.gradients for run in runs]), scans[0].path)
    runs.sort(key=lambda run: (not run.gradients.directed.any(), not run.gradients.reference.any()))
    found = sum(math.prod(read_header(scan.path).shape[3:]) for scan in scans)
    facts = {"Runs": ", ".join(scan.path.name for scan in scans), "Volumes found": str(found)}
    return tuple(runs), Product(flags=tuple(flag for _, flags in loaded for flag in flags), facts=facts)


def _load_run(scan: Scan, preprocessed: bool, stem: Path) -> tuple[Run | None, list[str]]:
    """One run, unless it holds only trace images, and what was odd about it."""
    name, stored = scan.path.name, read_series(scan.path)
    table = read_gradients(
        scan.bval,
        scan.bvec,
        stored.affine,
        stored.data.shape[3],
        image=name,
        convention="axes" if preprocessed else "bids",
    )
    gradients, keep = identify_volumes(table, stored.data)
    flags = [*read_header(scan.path).notes, *_volume_notes(name, table, gradients)]
    if not keep.any():
        return None, flags
    image, rows, gradients = in_ras_order(stored), np.flatnonzero(keep), gradients[keep]
    mask = brain_mask(image.like(mean_of(image.data, rows[anatomical_volumes(gradients)])))
    if (millilitres := mask.sum() * image.voxel_volume / 1000) < 50:
        raise ScanError(
            f"{name} shows no brain: expected one of at least 50 ml, found {millilitres:.0f} ml. "
            "Check the image and its voxel size."
        )
    box = image.box_around(mask, 18.0)
    brain = image.like(mask).crop(box)
    np.save(mask_file := stem.with_suffix(".npy"), brain.data)
    data_file = store_series(stem, (image.data[box][..., row] for row in rows))
    phase, axes = phase_encoding(scan, stored), axes_of(stored.affine)
    return Run(name, data_file, mask_file, brain.shape, brain.affine, gradients, phase, axes), flags


def anatomical_volumes(gradients: Gradients) -> Array:
    """The volumes whose mean shows the brain best: the largest shell, or else the references."""
    return max(gradients.shells().values(), key=len, default=np.flatnonzero(gradients.reference))


def in_ras_order(image: Image) -> Image:
    """Reorder and flip the voxel axes to lie nearest to right, anterior and superior. Nothing moves."""
    order = orientations.io_orientation(image.affine)
    affine = image.affine @ orientations.inv_ornt_aff(order, image.shape)
    return Image(orientations.apply_orientation(image.data, order), affine)


def phase_encoding(scan: Scan, stored: Image) -> PhaseEncoding | None:
    """Read the phase encoding of an image as it was stored, from its sidecar or else its ``dir`` label."""
    fields = scan.metadata
    order = orientations.io_orientation(stored.affine).astype(int)
    label = re.search(r"_dir-([A-Z]{2})_", scan.path.name, re.IGNORECASE)
    axis, sign = _LABELS.get(label[1].upper() if label else "", (None, 0))
    if direction := re.fullmatch(r"([ijk])(-?)", str(fields.get("PhaseEncodingDirection"))):
        axis, flip = order["ijk".index(direction[1])]
        sign = -flip if direction[2] else flip
    elif (letter := fields.get("PhaseEncodingAxis")) in ("i", "j", "k"):
        labelled, axis = axis, order["ijk".index(letter), 0]
        sign = sign if labelled == axis else 0
    if axis is None:
        return None
    return PhaseEncoding(int(axis), int(sign), _readout(scan, stored.shape[list(order[:, 0]).index(axis)]))


def _readout(scan: Scan, voxels: int) -> float | None:
    """The total readout time, as recorded or by the formulas of BIDS."""
    lines = positive_field(scan, "ReconMatrixPE") or voxels
    bandwidth = positive_field(scan, "BandwidthPerPixelPhaseEncode")
    spacing = positive_field(scan, "EffectiveEchoSpacing") or (bandwidth and 1 / (bandwidth * lines))
    return positive_field(scan, "TotalReadoutTime") or (spacing and spacing * (lines - 1))


def positive_field(scan: Scan, name: str) -> float | None:
    """A sidecar's value, if it is a positive number."""
    try:
        value = float(scan.metadata[name])
    except KeyError, TypeError, ValueError:
        return None
    return value if value > 0 else None


def _volume_notes(name: str, read: Gradients, settled: Gradients) -> list[str]:
    notes = []
    for volume in np.flatnonzero(read.ambiguous):
        outcome = (
            "a trace image, and was dropped" if settled.ambiguous[volume] else "a b0, and was used as one"
        )
        notes.append(
            f"Volume {volume + 1} of {name} has b = {read.bvals[volume]:g} and no direction: "
            f"by its signal it is {outcome}."
        )
    if (read.bvals != settled.bvals)[read.directed].any():
        notes.append(f"The signal of {name} follows the lengths of its bvecs, so they scaled its b-values.")
    return notes
