"""The smooth displacement along the phase-encoding axis that makes a scan match another image."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.interpolate import BSpline
from scipy.sparse.linalg import LinearOperator, cg

from brainbraid.workflows.diffusion.masking import grow, local_mean, separable
from brainbraid.workflows.diffusion.motion import rigid_columns, rigid_matrices, world_gradient
from brainbraid.workflows.images import Array, Image


@dataclass(frozen=True, eq=False)
class View:
    """An image of the head, with channels last, and the world displacement in mm that 1 Hz causes in it."""

    image: Image
    shift: Array


@dataclass(frozen=True)
class Level:
    """One scale of the search. Lengths are in mm."""

    smoothing: float
    distance: float
    """Between the points compared."""
    knots: float
    """Between the control points of the field."""
    stiffness: float
    steps: int
    pile_up: bool = True
    """Whether compression brightens the image. Against tissue maps, coil shading would pass for it."""


PAIR = (Level(6, 6, 24, 1.0, 6), Level(3, 4, 12, 0.3, 6), Level(1, 3, 7, 0.15, 6))
"""For two echo-planar images of the same contrast."""
ANATOMY = (Level(3, 6, 30, 2.0, 5, pile_up=False), Level(1.5, 4, 16, 2.0, 5, pile_up=False))
"""For a scan and tissue maps, which predict its contrast only roughly."""


def fit_field(
    scan: View, other: View, mask: Array, placement: Array, levels: tuple[Level, ...]
) -> tuple[Array, Array]:
    """Find the off-resonance field under which two views of a head agree.

    A view is undistorted by reading it at ``x + shift * field(x)`` and multiplying by the Jacobian of that
    map (Andersson et al. 2003). Each channel of ``scan`` is compared with its best linear prediction from
    the channels of ``other``, up to a smooth gain. So ``other`` may be a b0 of the opposite encoding, or
    tissue maps with no shift. The field is a cubic spline with a membrane penalty. It is fitted together
    with the head's rigid motion between the views, by robustly weighted Gauss-Newton steps.

    ``mask`` is the brain on the grid of ``scan``, and ``placement`` a first map from its world to that of
    ``other``. Returns the field in Hz on that grid, and the refined placement.
    """
    unit = float(np.linalg.norm(scan.shift))
    scan, other = View(scan.image, scan.shift / unit), View(other.image, other.shift / unit)
    region = grow(mask, scan.image.spacing, 9.0)
    field = np.zeros(scan.image.shape, np.float32)
    for level in levels:
        problem = _Problem(scan, other, region, level)
        weights = separable(field, [np.linalg.pinv(basis, rcond=1e-3) for basis in problem.whole])
        for _ in range(level.steps):
            weights, placement = problem.improve(weights, placement)
        field = separable(weights, problem.whole)
    return field / unit, placement


class _Problem:
    """The comparison of two views at one level. The field is in mm of the scan's displacement."""

    def __init__(self, scan: View, other: View, region: Array, level: Level) -> None:
        image, self.pile_up = scan.image, level.pile_up
        steps = np.clip(np.round(level.distance / image.spacing), 1, np.array(image.shape) // 2).astype(int)
        self.grid = image.like(region).crop(tuple(slice(0, None, step) for step in steps))
        self.points = apply_affine(self.grid.affine, np.moveaxis(np.indices(self.grid.shape), 0, -1))
        self.centre = self.points[self.grid.data].mean(axis=0)
        # The finer view is blurred to the voxel size of the coarser.
        coarsest = max(view.image.voxel_volume for view in (scan, other)) ** (1 / 3)
        self.views = [
            View(_blurred(view.image, level.smoothing, coarsest), view.shift) for view in (scan, other)
        ]
        splines = [
            _spline_basis(n, size, level.knots) for n, size in zip(image.shape, image.spacing, strict=True)
        ]
        self.whole = [values for values, _ in splines]
        self.values = [values[::step] for (values, _), step in zip(splines, steps, strict=True)]
        self.slopes = [slopes[::step] for (_, slopes), step in zip(splines, steps, strict=True)]
        # The squared slope of the field, integrated over the volume, in units of one sample's volume.
        self.stiffness = level.stiffness * level.knots / self.grid.voxel_volume

    def improve(self, weights: Array, placement: Array) -> tuple[Array, Array]:
        """Take one Gauss-Newton step in the spline's weights and the placement."""
        own = self._read(self.views[0], np.eye(4), weights)
        other = self._read(self.views[1], placement, weights)
        seen = self.grid.data * own.seen * other.seen
        observed = own.values * own.jacobian
        mixing = np.linalg.lstsq((other.values * other.jacobian)[:, seen].T, observed[:, seen].T)[0].T
        predicted = np.tensordot(mixing, other.values, 1)
        scales = np.array([self._shading(channel, seen) for channel in observed])
        others = np.array([self._shading(channel, seen) for channel in predicted * other.jacobian])
        mine, theirs = own.values / scales, predicted / others
        residuals = mine * own.jacobian - theirs * other.jacobian
        spread = np.sqrt((residuals[:, seen] ** 2).mean(axis=1))[:, None, None, None] + 0.01
        trust = (seen / (spread**2 + residuals**2 / 4)).astype(np.float32)

        # The residuals change by the sum, over these terms, of a factor times the field or its slope.
        change = sum(
            sign * reading.rate * np.gradient(values, self.grid.spacing[reading.axis], axis=1 + reading.axis)
            for sign, reading, values in ((1, own, mine), (-1, other, theirs))
        )
        factors = {}
        if self.pile_up:
            factors[own.axis] = own.rate * mine
            factors[other.axis] = factors.get(other.axis, 0) - other.rate * theirs
        terms = [
            (np.asarray(change), self.values),
            *((factor, self._bases(axis)) for axis, factor in factors.items()),
        ]
        offsets = (self.points - self.centre).reshape(-1, 3)
        moves = -np.concatenate(
            [
                rigid_columns(world_gradient(self.grid.like(channel)).reshape(-1, 3), offsets)
                for channel in theirs * other.jacobian
            ]
        ).astype(np.float32)
        step = self._solve(terms, moves, trust, residuals, weights)
        moved = placement @ rigid_matrices(step[None, -6:], self.centre)[0]
        return weights + step[:-6].reshape(weights.shape), moved

    def _solve(
        self,
        terms: list[tuple[Array, list[Array]]],
        moves: Array,
        trust: Array,
        residuals: Array,
        weights: Array,
    ) -> Array:
        def penalty(values: Array) -> Array:
            return np.asarray(self.stiffness * (1e-3 * values - ndimage.laplace(values, mode="nearest")))

        def backward(values: Array, penalised: Array) -> Array:
            total = sum(
                separable((factor * values).sum(axis=0), [b.T for b in bases]) for factor, bases in terms
            )
            return np.concatenate([(total + penalty(penalised)).ravel(), values.ravel() @ moves])

        def normal(step: Array) -> Array:
            step = step.astype(np.float32)
            change = step[:-6].reshape(weights.shape)
            values = sum(factor * separable(change, bases) for factor, bases in terms)
            return backward(trust * (values + (moves @ step[-6:]).reshape(trust.shape)), change)

        diagonal = 6 * self.stiffness + sum(
            separable((trust * factor**2).sum(axis=0), [b.T**2 for b in bases]) for factor, bases in terms
        )
        scale = np.concatenate([np.ravel(diagonal), trust.ravel() @ moves**2 + 1e-6])
        size = (len(scale), len(scale))
        step, _ = cg(
            LinearOperator(size, normal, dtype=np.float32),
            -backward(trust * residuals, weights),
            M=LinearOperator(size, lambda values: values / scale, dtype=np.float32),
            rtol=0.01,
            maxiter=25,
        )
        return np.asarray(step)

    def _read(self, view: View, placement: Array, weights: Array) -> _Reading:
        points = (
            apply_affine(placement, self.points) + separable(weights, self.values)[..., None] * view.shift
        )
        voxels = np.moveaxis(apply_affine(np.linalg.inv(view.image.affine), points), -1, 0)
        values = [
            ndimage.map_coordinates(c, voxels, order=1, mode="nearest")
            for c in np.moveaxis(view.image.data, 3, 0)
        ]
        last = np.array(view.image.shape)[:, None, None, None] - 1
        along = np.linalg.solve((placement @ self.grid.affine)[:3, :3], view.shift) * self.grid.spacing
        axis = int(np.abs(along).argmax())
        rate = float(along[axis])
        jacobian = np.maximum(1 + self.pile_up * rate * separable(weights, self._bases(axis)), 0.05)
        return _Reading(
            np.array(values), jacobian, ((voxels > -0.25) & (voxels < last + 0.25)).all(axis=0), axis, rate
        )

    def _bases(self, axis: int) -> list[Array]:
        return [self.slopes[i] if i == axis else self.values[i] for i in range(3)]

    def _shading(self, values: Array, seen: Array) -> Array:
        shading = local_mean(self.grid.like(values), seen, 25.0)
        return np.asarray(np.maximum(shading, 0.1 * np.abs(shading).mean() + 1e-12))


@dataclass(frozen=True, eq=False)
class _Reading:
    """A view under the current field, and its shift as a rate along the grid's nearest axis."""

    values: Array
    jacobian: Array
    seen: Array
    axis: int
    rate: float


def _blurred(image: Image, sigma: float, voxel: float) -> Image:
    extra = np.maximum(voxel**2 - image.spacing**2, 0) / 8
    sigmas = np.sqrt(sigma**2 + extra) / image.spacing
    return image.like(
        ndimage.gaussian_filter(image.data.astype(np.float32), (*sigmas, 0), mode="nearest", truncate=3)
    )


def _spline_basis(length: int, spacing: float, distance: float) -> tuple[Array, Array]:
    """Cubic B-splines this far apart, and their slopes per mm, at the voxels of one axis."""
    count = int((length - 1) * spacing // distance) + 4
    spline = BSpline((np.arange(count + 4) - 3.0) * distance, np.eye(count), 3)
    positions = np.arange(length) * spacing
    return spline(positions).astype(np.float32), spline(positions, 1).astype(np.float32)
