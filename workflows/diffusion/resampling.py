"""Every correction of a volume, composed and applied in one interpolation."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from brainbraid.workflows.diffusion.compiled import inline, kernel
from brainbraid.workflows.diffusion.masking import separable
from brainbraid.workflows.diffusion.motion import Motion, world_gradient
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration.grids import sample
from brainbraid.workflows.threads import each

f32 = np.float32


@dataclass(frozen=True, eq=False)
class Placement:
    """At its mean position, a run shows the undistorted point ``x`` at ``matrix x + shift field(x)``."""

    matrix: Array
    shift: Array
    """World mm per Hz."""


def correct_volumes(
    image: Image, motion: Motion, placement: Placement, field: Image, region: Array
) -> tuple[Array, Array]:
    """Resample a run onto the grid of an off-resonance field (Hz) by cubic splines, conserving its signal.

    Returns the (volume, voxel) values in ``region``, and which of those voxels most volumes cover.
    """
    points, stretch = _distorted(placement, field, region)
    filters = [_spline_filter(length) for length in image.shape]
    values = np.empty((image.data.shape[3], len(stretch)), np.float32)

    def correct(row: int) -> Array:
        matrix = np.linalg.inv(image.affine) @ motion.eddy[row] @ motion.head[row]
        voxels, covered = _within(image, matrix, points)
        _interpolate(separable(image.data[..., row], filters), voxels, values[row])
        np.maximum(values[row] * stretch * float(np.linalg.det(motion.eddy[row])), 0, out=values[row])
        return covered

    covering = np.zeros(len(stretch), np.int32)
    for covered in each(correct, range(len(values))):
        covering += covered
    return values, covering > len(values) / 2


def undistort(image: Image, placement: Placement, field: Image) -> Image:
    """Resample one volume linearly onto the whole grid of a field. What it does not cover is 0."""
    points, stretch = _distorted(placement, field, np.ones(field.shape, bool))
    covered = _within(image, np.linalg.inv(image.affine), points)[1]
    values = np.maximum(sample(image, points.T, extend=True) * stretch, 0)
    return field.like((values * covered).reshape(field.shape))


def _distorted(placement: Placement, field: Image, region: Array) -> tuple[Array, Array]:
    """The (3, voxel) world points at which a run shows a region, and by how much it is stretched there."""
    points = apply_affine(placement.matrix @ field.affine, np.argwhere(region))
    points += field.data[region][:, None] * placement.shift
    direction = np.linalg.solve(placement.matrix[:3, :3], placement.shift)
    stretch = np.maximum(1 + world_gradient(field)[region] @ direction, 0.05)
    return np.ascontiguousarray(points.T, np.float32), stretch.astype(np.float32)


def _within(image: Image, to_voxels: Array, points: Array) -> tuple[Array, Array]:
    """The nearest (3, point) positions on an image's grid, and which points the image covers."""
    matrix, last = to_voxels.astype(np.float32), np.array(image.shape, np.float32)[:, None] - 1
    voxels = matrix[:3, :3] @ points
    voxels += matrix[:3, 3:]
    covered = ((voxels > -0.6) & (voxels < last + 0.6)).all(axis=0)
    return voxels.clip(0, last, out=voxels), np.asarray(covered)


def _spline_filter(length: int) -> Array:
    """The matrix from values to cubic B-spline coefficients, mirrored for one before and two beyond."""
    matrix = ndimage.spline_filter1d(np.eye(length), axis=0, mode="mirror")
    matrix[np.abs(matrix) < 1e-8] = 0  # Subnormal numbers are slow.
    return np.pad(matrix, ((1, 2), (0, 0)), "reflect").astype(np.float32)


@inline
def _spline_weights(position: np.float32) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    t = position - np.floor(position)
    s = f32(1) - t
    first, last = f32(1 / 6) * s * s * s, f32(1 / 6) * t * t * t
    return first, f32(2 / 3) - t * t + f32(3) * last, f32(2 / 3) - s * s + f32(3) * first, last


@kernel
def _interpolate(coefficients: Array, voxels: Array, values: Array) -> None:
    """scipy's ``map_coordinates`` at order 3, which takes ten times as long."""
    for point in range(len(values)):
        x, y, z = voxels[0, point], voxels[1, point], voxels[2, point]
        along_x, along_y, along_z = _spline_weights(x), _spline_weights(y), _spline_weights(z)
        total = f32(0)
        for i in range(4):
            plane = f32(0)
            for j in range(4):
                line, part = coefficients[np.uint32(int(x) + i), np.uint32(int(y) + j)], f32(0)
                for k in range(4):
                    part += along_z[k] * line[np.uint64(int(z) + k)]
                plane += along_y[j] * part
            total += along_x[i] * plane
        values[point] = total
