"""One run of a diffusion protocol, loaded into a form that does not depend on how it was stored."""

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
from brainbraid.workflows.diffusion.threads import one_blas_thread
from brainbraid.workflows.images import Array, Image, load_image, read_header
from brainbraid.workflows.products import Product
from brainbraid.workflows.scans import Scan, ScanError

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
    affine: Array
    gradients: Gradients
    phase: PhaseEncoding | None
    stored_axes: Array
    """The world directions of the axes that the file stored, as columns."""
    noise: float | None = None
    """The standard deviation of the noise, once denoising has estimated it."""

    def image(self) -> Image:
        """The 4D image, mapped read-only, each volume contiguous."""
        return Image(np.load(self.data_file, mmap_mode="r"), self.affine)

    def mask(self) -> Array:
        """The brain, before any correction."""
        return np.asarray(np.load(self.mask_file))

    def with_data(self, data: Array, path: Path) -> Self:
        """The same run with other voxel values, kept in this file."""
        np.save(path, np.asfortranarray(data, dtype=np.float32))
        return replace(self, data_file=path)


@one_blas_thread()
def load_runs(scans: tuple[Scan, ...], preprocessed: bool, folder: Path) -> tuple[tuple[Run, ...], Product]:
    """Load the runs of one protocol and drop their trace images. Runs that are complete come first."""
    runs, flags, found = [], [], 0
    for index, scan in enumerate(scans):
        name, stored = scan.path.name, load_image(scan.path)
        data = stored.data.reshape(*stored.shape, -1)
        table = read_gradients(
            scan.bval,
            scan.bvec,
            stored.affine,
            data.shape[3],
            image=name,
            convention="axes" if preprocessed else "bids",
        )
        gradients, keep = identify_volumes(table, data)
        flags += [*read_header(scan.path).notes, *_volume_notes(name, table, gradients)]
        found += len(table)
        if not keep.any():
            continue
        gradients = gradients[keep]
        image = in_ras_order(stored.like(data if keep.all() else data[..., keep]))
        mask = brain_mask(image.like(image.data[..., anatomical_volumes(gradients)].mean(axis=3)))
        if mask.sum() * image.voxel_volume < 50_000:
            raise ScanError(
                f"{name} shows no brain: expected one of at least 50 ml, found "
                f"{mask.sum() * image.voxel_volume / 1000:.0f} ml. Check the image and its voxel size."
            )
        box = image.box_around(mask, 18.0)
        image = image.crop(box)
        data_file, mask_file = folder / f"run{index}.npy", folder / f"mask{index}.npy"
        np.save(mask_file, mask[box])
        phase = phase_encoding(scan, stored)
        run = Run(name, data_file, mask_file, image.affine, gradients, phase, axes_of(stored.affine))
        runs.append(run.with_data(image.data, data_file))
    if not runs:
        raise ScanError(f"{scans[0].path.name} holds only trace images. Leave it out.")
    require_tensor(join_gradients([run.gradients for run in runs]), scans[0].path)
    runs.sort(key=lambda run: (not run.gradients.directed.any(), not run.gradients.reference.any()))
    facts = {"Runs": ", ".join(scan.path.name for scan in scans), "Volumes found": str(found)}
    return tuple(runs), Product(flags=tuple(flags), facts=facts)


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
    readout = positive_field(scan, "TotalReadoutTime")
    if readout is None and (spacing := positive_field(scan, "EffectiveEchoSpacing")):
        readout = spacing * (stored.shape[list(order[:, 0]).index(axis)] - 1)
    return PhaseEncoding(int(axis), int(sign), readout)


def positive_field(scan: Scan, name: str) -> float | None:
    """A sidecar's value, if it is a positive number."""
    try:
        value = float(scan.metadata[name])
    except (KeyError, TypeError, ValueError):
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
