"""Every correction of a volume, composed and applied in one interpolation."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from brainbraid.workflows.diffusion.motion import Motion, world_gradient
from brainbraid.workflows.diffusion.threads import each
from brainbraid.workflows.images import Array, Image


@dataclass(frozen=True, eq=False)
class Placement:
    """At its mean position, a run shows the undistorted point ``x`` at ``matrix x + shift field(x)``."""

    matrix: Array
    shift: Array
    """World mm per Hz."""


def correct_volumes(
    image: Image, motion: Motion, placement: Placement, field: Image, region: Array, *, order: int = 3
) -> tuple[Array, Array]:
    """Resample a run onto the grid of an off-resonance field (Hz), conserving its signal.

    Returns the (voxel, volume) values in ``region``, and which of those voxels most volumes cover.
    """
    points = apply_affine(placement.matrix @ field.affine, np.argwhere(region))
    points += field.data[region][:, None] * placement.shift
    direction = np.linalg.solve(placement.matrix[:3, :3], placement.shift)
    stretch = np.maximum(1 + world_gradient(field)[region] @ direction, 0.05)
    last = np.array(image.shape)[:, None] - 1

    def correct(row: int) -> tuple[Array, Array]:
        matrix = np.linalg.inv(image.affine) @ motion.eddy[row] @ motion.head[row]
        voxels = matrix[:3, :3] @ points.T + matrix[:3, 3:]
        volume = image.data[..., row]
        if order > 1:
            volume = ndimage.spline_filter(volume, order, output=np.float32, mode="mirror")
        values = ndimage.map_coordinates(
            volume, voxels.clip(0, last), order=order, mode="mirror", prefilter=False
        )
        values *= stretch * np.linalg.det(motion.eddy[row])
        return np.maximum(values, 0), ((voxels > -0.6) & (voxels < last + 0.6)).all(axis=0)

    values, covered = zip(*each(correct, range(image.data.shape[3])), strict=True)
    return np.array(values).T, np.mean(covered, axis=0) > 0.5


def undistort(image: Image, placement: Placement, field: Image) -> Image:
    """Resample one volume linearly onto the whole grid of a field. What it does not cover is 0."""
    everywhere = np.ones(field.shape, bool)
    values, covered = correct_volumes(
        image.like(image.data[..., None]), Motion.none(1), placement, field, everywhere, order=1
    )
    return field.like((values[:, 0] * covered).reshape(field.shape))
