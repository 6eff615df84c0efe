"""Rigid and affine alignment by mutual information (Mattes et al. 2003), for any pair of contrasts.

The fixed image is read at seeded points off its grid, which avoids the false optima where two grids
coincide. Points that fall outside the moving image are left out, so a slab aligns as well as a whole head.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from numba import njit
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration.grids import sample, shrink, smooth
from brainbraid.workflows.registration.transform import resample

Freedom = Literal["rigid", "similarity", "affine"]

_RADIUS = 50.0
"""Angles and strains are multiplied by this, so that every parameter moves the brain by about 1 mm."""
_TURNS = np.cross(np.eye(3)[:, None], np.eye(3)).astype(float)


@dataclass(frozen=True)
class Match:
    """Points of the fixed image, to be compared with the moving image under a trial matrix."""

    points: Array
    fixed_bins: Array
    moving: Image
    """In units of histogram bins."""
    bins: int

    @classmethod
    def between(cls, fixed: Image, moving: Image, region: Image, count: int, bins: int) -> Match:
        """Draw ``count`` points from the voxels that ``region`` marks."""
        random = np.random.default_rng(0)
        voxels = np.argwhere(region.data)
        chosen = voxels[np.linspace(0, len(voxels) - 1, count).astype(int)]
        points = apply_affine(region.affine, chosen + random.uniform(-0.5, 0.5, chosen.shape))
        fixed_bins = (_unit_range(sample(fixed, points, extend=True)) * (bins - 0.001)).astype(np.intp)
        return cls(points, fixed_bins, moving.like(1 + _unit_range(moving.data) * (bins - 3.001)), bins)

    def information(self, matrix: Array, *, slope: bool = False) -> tuple[float, float, Array]:
        """Give the mutual information, the share of points in view and the gradient by ``matrix[:3]``.

        With ``slope`` the gradient is computed, and a point out of view takes the nearest edge value.
        """
        to_voxels = np.linalg.inv(self.moving.affine)
        value, overlap, gradient = _information(
            self.points, self.fixed_bins, self.moving.data, to_voxels @ matrix, self.bins, slope
        )
        return value, overlap, to_voxels[:3, :3].T @ gradient

    def score(self, matrix: Array) -> float:
        """Rank far-apart poses: a small overlap shows high information by chance."""
        value, overlap, _ = self.information(matrix)
        return float(value * overlap**0.5)

    def refine(self, matrix: Array, freedom: Freedom, steps: int = 40) -> Array:
        """Climb from ``matrix`` to the nearest optimum."""
        # Points keep their part for the whole climb, or pushing bad ones out of view would pay.
        voxels = apply_affine(np.linalg.inv(self.moving.affine) @ matrix, self.points)
        in_view = ((voxels >= 0) & (voxels <= np.array(self.moving.shape) - 1)).all(axis=1)
        if in_view.mean() < 0.05:
            return matrix
        match = replace(self, points=self.points[in_view], fixed_bins=self.fixed_bins[in_view])
        centre = match.points.mean(axis=0)

        def pose(parameters: Array) -> tuple[Array, Array]:
            linear, slopes = _linear_part(parameters[3:] / _RADIUS)
            return matrix @ from_matvec(linear, parameters[:3] + centre - linear @ centre), slopes

        def cost(parameters: Array) -> tuple[float, Array]:
            trial, slopes = pose(parameters)
            value, _, gradient = match.information(trial, slope=True)
            gradient = matrix[:3, :3].T @ gradient
            by_linear = gradient[:, :3] - np.outer(gradient[:, 3], centre)
            return -value, -np.r_[gradient[:, 3], (slopes * by_linear).sum(axis=(1, 2)) / _RADIUS]

        start = np.zeros({"rigid": 6, "similarity": 7, "affine": 12}[freedom])
        options = {"maxiter": steps, "maxfun": 2 * steps, "ftol": 1e-6, "maxls": 6}
        return pose(minimize(cost, start, jac=True, method="L-BFGS-B", options=options).x)[0]


def align_linear(fixed: Image, moving: Image, mask: Array, *, affine: bool, initial: Array | None) -> Array:
    """Find the matrix from fixed to moving points, coarse to fine, by what lies in and near ``mask``."""
    finest = max(2.0, fixed.spacing.min(), 0.7 * moving.spacing.min())
    box = fixed.box_around(mask, 16)
    inside = shrink(fixed.like(mask).crop(box), finest)
    fixed, moving = flatten(shrink(fixed.crop(box), finest)), flatten(shrink(moving, finest))
    starts = [] if initial is None else [initial]
    if not starts:
        region = smooth(shrink(inside, 4), 6)
        brain = fixed.like(fixed.data * inside.data)
        starts = _search(shrink(brain, 6), shrink(moving, 6), region.like(region.data > 0.1), affine)
    for spacing, count in ((2 * finest, 8000), (finest, 40_000)):
        near = smooth(inside, spacing)
        match = Match.between(
            shrink(fixed, spacing), shrink(moving, spacing), near.like(near.data > 0.3), count, 32
        )
        starts = [max((match.refine(s, "affine" if affine else "rigid") for s in starts), key=match.score)]
    return starts[0]


def flatten(image: Image) -> Image:
    """Divide by the foreground's local mean, since a coil's shading misleads a global histogram."""
    coarse = shrink(image, 8)
    weight = np.clip(_unit_range(coarse.data) / 0.2, 1e-3, 1) ** 2
    sums = smooth(coarse.like(np.stack([np.abs(coarse.data) * weight, weight], axis=-1)), 16).data
    shading = resample(coarse.like(sums[..., 0] / sums[..., 1]), image, extend=True).data
    return image.like(image.data / np.maximum(shading, 0.2 * shading.max() + 1e-20))


def _search(fixed: Image, moving: Image, region: Image, scale: bool) -> list[Array]:
    """Try the headers' alignment and a lattice of poses about the centres of mass, and climb from the best.

    The lattice is long in z, because a neck or a missing part moves the centre of mass that way.
    """
    match = Match.between(fixed, moving, region, 2500, 16)
    here, there = _centre(fixed), _centre(moving)
    angles = list(product((0, -20, 20, -40, 40), (0, -25, 25), (0, -25, 25)))
    offsets = np.array(list(product([0], (0, -15, 15), (0, -15, 15, -30, 30, 45, 60))))
    starts = []
    for turn in Rotation.from_euler("xyz", angles, degrees=True).as_matrix():
        starts.append(max((from_matvec(turn, there + o - turn @ here) for o in offsets), key=match.score))
    starts = [np.eye(4), starts[0], *sorted(starts[1:], key=match.score)[-5:]]
    peaks = sorted((match.refine(s, "similarity" if scale else "rigid", 25) for s in starts), key=match.score)
    return peaks[-3:]


def _centre(image: Image) -> Array:
    values = _unit_range(image.data)
    return np.asarray(apply_affine(image.affine, np.argwhere(values >= values.mean()).mean(axis=0)))


def _unit_range(values: Array) -> Array:
    """Scale to [0, 1], clipping the brightest few, however much of the image is background."""
    some = values.ravel()[:: 1 + 2 * (values.size // 200_000)]
    low = np.percentile(some, 0.5)
    high = np.percentile(some[some >= min(some.mean(), some.max())], 99.5)
    return np.asarray(np.clip((values - low) / max(high - low, 1e-20), 0, 1), np.float32)


def _linear_part(parameters: Array) -> tuple[Array, Array]:
    """Give the 3 x 3 matrix and its derivative by each parameter: 3 turn it, 4 also scale it, 9 are free."""
    eye = np.eye(3)
    if parameters.size == 9:
        return eye + parameters.reshape(3, 3), np.eye(9).reshape(9, 3, 3)
    # The Cayley map: an exact rotation with a simple derivative.
    half = np.tensordot(parameters[:3], _TURNS, 1) / 2
    undo = np.linalg.inv(eye - half)
    turn = undo @ (eye + half)
    slopes = np.concatenate([undo @ _TURNS @ (eye + turn) / 2, [turn]])[: parameters.size]
    size = np.exp(np.clip(parameters[3:].sum(), -1, 1))
    return size * turn, size * slopes


@njit(cache=True, fastmath=True, nogil=True)
def _information(
    points: Array, fixed_bins: Array, moving: Array, m: Array, bins: int, slope: bool
) -> tuple[float, float, Array]:
    nx, ny, nz = moving.shape
    joint = np.zeros((bins, bins))
    seen = np.zeros((len(points), 4))  # the moving image's gradient and value
    total = 0.0
    for n in range(len(points)):
        u, v, w = points[n, 0], points[n, 1], points[n, 2]
        x = m[0, 0] * u + m[0, 1] * v + m[0, 2] * w + m[0, 3]
        y = m[1, 0] * u + m[1, 1] * v + m[1, 2] * w + m[1, 3]
        z = m[2, 0] * u + m[2, 1] * v + m[2, 2] * w + m[2, 3]
        in_x, in_y, in_z = 0 <= x <= nx - 1, 0 <= y <= ny - 1, 0 <= z <= nz - 1
        if not (slope or (in_x and in_y and in_z)):
            continue
        x, y, z = min(max(x, 0.0), nx - 1.001), min(max(y, 0.0), ny - 1.001), min(max(z, 0.0), nz - 1.001)
        i, j, k = int(x), int(y), int(z)
        value = along_x = along_y = along_z = 0.0
        for a in range(2):
            wx = x - i if a else i + 1 - x
            for b in range(2):
                wy = y - j if b else j + 1 - y
                rise = moving[i + a, j + b, k + 1] - moving[i + a, j + b, k]
                edge = moving[i + a, j + b, k] + (z - k) * rise
                value += wx * wy * edge
                along_x += (2 * a - 1) * wy * edge
                along_y += (2 * b - 1) * wx * edge
                along_z += wx * wy * rise
        value = max(value, 1.0)
        # Beyond a face the value still changes along that face.
        seen[n, 0], seen[n, 1], seen[n, 2], seen[n, 3] = in_x * along_x, in_y * along_y, in_z * along_z, value
        row, column = fixed_bins[n], int(value)
        t = value - column  # spread over four bins by a cubic B-spline
        joint[row, column - 1] += (1 - t) * (1 - t) * (1 - t) / 6
        joint[row, column] += (4 + t * t * (3 * t - 6)) / 6
        joint[row, column + 1] += (1 + 3 * t * (1 + t - t * t)) / 6
        joint[row, column + 2] += t * t * t / 6
        total += 1
    gradient = np.zeros((3, 4))
    if total < 50:
        return 0.0, 0.0, gradient
    rows, columns, logs = np.zeros(bins), np.zeros(bins), np.zeros((bins, bins))
    for row in range(bins):
        for column in range(bins):
            rows[row] += joint[row, column]
            columns[column] += joint[row, column]
    information = 0.0
    for row in range(bins):
        for column in range(bins):
            if joint[row, column] > 1e-12:
                logs[row, column] = np.log(joint[row, column] * total / (rows[row] * columns[column]))
                information += joint[row, column] * logs[row, column] / total
    for n in range(len(points) if slope else 0):
        if seen[n, 3] > 0:
            row, column = fixed_bins[n], int(seen[n, 3])
            t = seen[n, 3] - column
            gain = (
                -(1 - t) * (1 - t) * logs[row, column - 1]
                + t * (3 * t - 4) * logs[row, column]
                + (1 + t * (2 - 3 * t)) * logs[row, column + 1]
                + t * t * logs[row, column + 2]
            ) / (2 * total)
            for a in range(3):
                gradient[a, 3] += gain * seen[n, a]
                for b in range(3):
                    gradient[a, b] += gain * seen[n, a] * points[n, b]
    return information, total / len(points), gradient
