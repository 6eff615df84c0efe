"""Nonlinear alignment by local correlation.

The objective is the squared correlation in a small window about each voxel (Avants et al. 2008), so slow
changes of brightness and an inverted contrast do no harm. Small smooth steps are composed, as in the
diffeomorphic demons (Vercauteren et al. 2009). We depart from both in dividing each step by the local
curvature of the objective: all parts of the brain then converge together, in tens of steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration.grids import blur, convolve, limit_detail, pull, regrid, shrink
from brainbraid.workflows.registration.transform import Transform, field_of_view, resample

_WINDOW = [np.ones(5)] * 3
_NOISE = 0.02**2
"""Local variance below this, in units of the image's bright tissue, counts as flat."""


@dataclass(frozen=True)
class Level:
    """One resolution of a nonlinear registration."""

    spacing: float
    """The grid's, in mm."""
    steps: int
    fluid: float = 1.7
    """The smoothing of each step, in voxels."""
    elastic: float = 0.5
    """The smoothing of the whole warp after each step, in voxels."""


def deform(fixed: Image, moving: Image, start: Transform, mask: Array, levels: Sequence[Level]) -> Transform:
    """Add a warp to ``start``, or improve the one it has, in and near ``mask`` on the fixed grid."""
    transform = start
    fixed, moving = _normalised(fixed.crop(fixed.box_around(mask, 8))), _normalised(moving)
    for level in levels:
        grid = regrid(fixed, level.spacing)
        target = grid.data
        source = shrink(limit_detail(moving, 0.87 * level.spacing), level.spacing / 2)
        seen = field_of_view(moving, grid, transform)
        matrix = np.linalg.inv(source.affine) @ transform.matrix @ grid.affine
        to_mm = grid.affine[:3, :3].T.astype(np.float32)
        warp = np.zeros((*grid.shape, 3), np.float32)
        if transform.warp is not None:
            warp += resample(transform.warp, grid, extend=True).data @ np.linalg.inv(to_mm)
        own = convolve(np.stack([target, target**2], axis=-1), _WINDOW)
        for _ in range(level.steps):
            warped = pull(source.data, grid.shape, matrix, warp, extend=True)
            moments = convolve(np.stack([warped, warped * warped, warped * target], axis=-1), _WINDOW)
            step = _step(blur(_forces(target, warped, own, moments, seen), level.fluid))
            step += pull(warp, grid.shape, np.eye(4), step, extend=True)
            warp = blur(step, level.elastic)
        transform = Transform(transform.matrix, grid.like(warp @ to_mm))
    return transform


def local_correlation(first: Array, second: Array) -> Array:
    """Correlate two images on one grid in a window of five voxels about each voxel."""
    a, b = _normalised(Image(first, np.eye(4))).data, _normalised(Image(second, np.eye(4))).data
    ma, mb, aa, bb, ab = (convolve(values, _WINDOW) for values in (a, b, a * a, b * b, a * b))
    return np.asarray((ab - ma * mb) / np.sqrt((aa - ma**2 + _NOISE) * (bb - mb**2 + _NOISE)))


def _normalised(image: Image) -> Image:
    some = np.abs(image.data[::2, ::2, ::2])
    return image.like(np.asarray(image.data / np.percentile(some[some >= some.mean()], 90), np.float32))


@njit(cache=True, fastmath=True, error_model="numpy")
def _forces(fixed: Array, moving: Array, own: Array, moments: Array, seen: Array) -> Array:
    """Give each voxel's gradient of the objective (three values) and its curvature (one)."""
    nx, ny, nz = fixed.shape
    forces = np.zeros((nx, ny, nz, 4), np.float32)
    for i in range(1, nx - 1):
        for j in range(1, ny - 1):
            for k in range(1, nz - 1):
                if not seen[i, j, k]:
                    continue
                fixed_mean, moving_mean = own[i, j, k, 0], moments[i, j, k, 0]
                fixed_variance = own[i, j, k, 1] - fixed_mean * fixed_mean + _NOISE
                moving_variance = moments[i, j, k, 1] - moving_mean * moving_mean + _NOISE
                gain = (moments[i, j, k, 2] - fixed_mean * moving_mean) / moving_variance
                residual = fixed[i, j, k] - fixed_mean - gain * (moving[i, j, k] - moving_mean)
                push = gain * residual / fixed_variance
                dx = (moving[i + 1, j, k] - moving[i - 1, j, k]) / 2
                dy = (moving[i, j + 1, k] - moving[i, j - 1, k]) / 2
                dz = (moving[i, j, k + 1] - moving[i, j, k - 1]) / 2
                forces[i, j, k, 0], forces[i, j, k, 1], forces[i, j, k, 2] = push * dx, push * dy, push * dz
                forces[i, j, k, 3] = (dx * dx + dy * dy + dz * dz) / moving_variance
    return forces


@njit(cache=True, fastmath=True, error_model="numpy")
def _step(forces: Array) -> Array:
    """Divide gradient by curvature. Steps stay under one voxel, so that each can be undone."""
    nx, ny, nz, _ = forces.shape
    step = np.empty((nx, ny, nz, 3), np.float32)
    for i in range(nx):
        for j in range(ny):
            for k in range(nz):
                x, y, z = forces[i, j, k, 0], forces[i, j, k, 1], forces[i, j, k, 2]
                damping = (forces[i, j, k, 3] + 0.05) / 3
                scale = 1 / np.sqrt(damping * damping + x * x + y * y + z * z)
                step[i, j, k, 0], step[i, j, k, 1], step[i, j, k, 2] = scale * x, scale * y, scale * z
    return step
