"""Head motion and eddy currents within a run."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation

from brainbraid.workflows.diffusion.gradients import Gradients, axes_of
from brainbraid.workflows.diffusion.masking import grow, local_mean, shrink
from brainbraid.workflows.diffusion.runs import anatomical_volumes
from brainbraid.workflows.diffusion.series import empty_series
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration import Transform, register
from brainbraid.workflows.registration.grids import blur, convolve, pull, sample
from brainbraid.workflows.threads import each

_RADIUS = 60.0
"""Rotations and shears are solved for as the displacement, in mm, that they cause at this radius."""
_LEVELS = ((5.0, 7.0), (2.5, 4.5), (1.25, 3.0))
"""The smoothing and the distance between sample points, in mm."""


@dataclass(frozen=True, eq=False)
class Motion:
    """Where each volume shows the head, relative to the head's mean position."""

    head: Array
    """(n, 4, 4) rigid maps from world points of the mean position to those of each volume."""
    eddy: Array
    """(n, 4, 4) shears and stretches along the phase-encoding axis, which act after ``head``."""

    @classmethod
    def none(cls, n: int) -> Motion:
        """No motion in any of ``n`` volumes."""
        return cls(np.tile(np.eye(4), (n, 1, 1)), np.tile(np.eye(4), (n, 1, 1)))

    def __getitem__(self, rows: Array | slice) -> Motion:
        return Motion(self.head[rows], self.eddy[rows])


def estimate_motion(image: Image, gradients: Gradients, mask: Array, phase_axis: int | None) -> Motion:
    """Estimate each volume's rigid motion and, given the phase-encoding axis, its linear eddy field.

    The volumes of each shell are aligned with one another, and then each shell's mean with the
    references. Eddy fields grow with the gradient, so the part that all volumes of a shell share is found by
    regression on the gradient, and is removed too.
    """
    image, mask = _thinned(image, mask)
    frame = _Frame(image, mask, phase_axis)
    rigid = _Frame(image, mask, None)
    groups = [
        rows for rows in (np.flatnonzero(gradients.reference), *gradients.shells().values()) if len(rows)
    ]
    head, eddy = astuple(Motion.none(len(gradients)))
    means = []
    for rows in groups:
        volumes, directions = [image.data[..., row] for row in rows], gradients.bvecs[rows]
        if len(rows) > 1:
            own = frame if directions.any() else rigid
            found = own.motion(_align_shell(volumes, directions, own))
            head[rows], eddy[rows] = found.head, found.eddy
        means.append(mean_volume(image, Motion(head, eddy), rows))
    to_first = [np.eye(4), *(_align_contrasts(image.like(mean), means[0], mask) for mean in means[1:])]
    largest = next(i for i, rows in enumerate(groups) if anatomical_volumes(gradients)[0] in rows)
    for rows, matrix in zip(groups, to_first, strict=True):
        head[rows] = head[rows] @ np.linalg.solve(matrix, to_first[largest])
    return Motion(head, eddy)


def mean_volume(image: Image, motion: Motion, rows: Array) -> Array:
    """The mean of some volumes with their motion undone."""
    return np.asarray(sum(realigned(image, motion, rows)) / len(rows))


def realigned(image: Image, motion: Motion, rows: Array) -> Iterator[Array]:
    """Some volumes with their motion undone, interpolated linearly."""

    def undo(row: int) -> Array:
        matrix = np.linalg.inv(image.affine) @ motion.eddy[row] @ motion.head[row] @ image.affine
        return pull(image.data[..., row], image.shape, matrix, extend=True)

    return each(undo, rows)


def rigid_matrices(parameters: Array, centre: Array) -> Array:
    """Turn (n, 6) translations and rotations about a centre, all in mm, into (n, 4, 4) matrices."""
    matrices = np.tile(np.eye(4), (len(parameters), 1, 1))
    matrices[:, :3, :3] = Rotation.from_rotvec(parameters[:, 3:6] / _RADIUS).as_matrix()
    matrices[:, :3, 3] = parameters[:, :3] + centre - matrices[:, :3, :3] @ centre
    return matrices


def rigid_columns(slopes: Array, offsets: Array) -> Array:
    """How values with these (v, 3) world gradients, this far from the centre, change with the parameters."""
    return np.hstack([slopes, np.cross(offsets / _RADIUS, slopes)])


def world_gradient(image: Image) -> Array:
    """The (x, y, z, 3) change per mm along the world axes."""
    to_world = np.linalg.inv(image.affine[:3, :3]).astype(np.float32)
    return np.asarray(np.stack(list(np.gradient(image.data)), axis=-1) @ to_world)


def _thinned(image: Image, mask: Array) -> tuple[Image, Array]:
    """A fine scan with no more voxels than the last level compares, and its mask."""
    steps = np.maximum(np.floor(_LEVELS[-1][1] / image.spacing + 0.01), 1).astype(int)
    if (steps == 1).all():
        return image, mask
    box, rows = tuple(slice(None, None, step) for step in steps), range(image.data.shape[3])
    grid = image.like(mask).crop(box)
    data = empty_series(grid.shape, len(rows))
    sigma = 0.42 * np.sqrt(steps**2 - 1)
    for row, volume in enumerate(each(lambda row: blur(image.data[..., row], sigma), rows)):
        data[..., row] = volume[box]
    return grid.like(data), grid.data


class _Frame:
    """The geometry of a run, and the meaning of a row of motion parameters in it."""

    def __init__(self, image: Image, mask: Array, phase_axis: int | None) -> None:
        self.image, self.mask = image, mask
        self.centre = apply_affine(image.affine, np.argwhere(mask).mean(axis=0))
        self.phase = None if phase_axis is None else axes_of(image.affine)[:, phase_axis]
        self.size = 6 if phase_axis is None else 9

    def motion(self, parameters: Array) -> Motion:
        eddy = Motion.none(len(parameters)).eddy
        if self.phase is not None:
            shear = self.phase[:, None] * parameters[:, None, 6:] / _RADIUS
            eddy[:, :3, :3] += shear
            eddy[:, :3, 3] = -shear @ self.centre
        return Motion(rigid_matrices(parameters, self.centre), eddy)


class _Lattice:
    """Evenly spread voxels around the brain, at which smoothed volumes are compared."""

    def __init__(self, frame: _Frame, sigma: float, distance: float) -> None:
        image = frame.image
        self.frame = frame
        # Without half a voxel of smoothing, interpolation would pull estimates towards whole voxels.
        # With too much across a thin slab, every point would feel its faces, and the fit would run away.
        self.sigma = np.maximum(np.minimum(sigma / image.spacing, np.array(image.shape) / 10), 0.5)
        steps = np.maximum(np.round(distance / image.spacing), 1).astype(int)
        self.box = tuple(
            slice(1, -1, step) if n > 4 else slice(0, n, 1)
            for step, n in zip(steps, image.shape, strict=True)
        )
        self.grid = image.like(frame.mask).crop(self.box)
        self.inside = grow(self.grid.data, self.grid.spacing, 2 * sigma + 3)
        self.points = apply_affine(self.grid.affine, np.argwhere(self.inside)).astype(np.float32)

    def smooth(self, volume: Array) -> Array:
        reaches = (3 * self.sigma + 0.5).astype(int)
        offsets = [
            np.arange(-reach, reach + 1) / sigma for reach, sigma in zip(reaches, self.sigma, strict=True)
        ]
        return convolve(volume, [np.exp(-0.5 * offset**2) for offset in offsets])

    def sample(self, volume: Array, matrix: Array) -> tuple[Array, Array]:
        """The values where a matrix takes the points, and weights that fade at the field of view's edge."""
        moved = Image(volume, np.linalg.solve(matrix, self.frame.image.affine))
        middle = (np.array(volume.shape)[:, None] - 1) / 2
        to_voxels = np.linalg.inv(moved.affine)[:3]
        to_voxels[:, 3:] -= middle
        scaled, room = ((values / self.sigma[:, None]).astype(np.float32) for values in (to_voxels, middle))
        depth = room - np.abs(scaled[:, :3] @ self.points.T + scaled[:, 3:])
        return sample(moved, self.points, extend=True), np.clip(depth.min(axis=0) - 0.5, 0, 1)

    def columns(self, volume: Array) -> Array:
        """How a volume's values at the points change with each parameter."""
        slopes = world_gradient(self.frame.image.like(volume))[self.box][self.inside]
        offsets = self.points - self.frame.centre
        columns = rigid_columns(slopes, offsets)
        if self.frame.phase is None:
            return columns
        return np.hstack([columns, (slopes @ self.frame.phase)[:, None] * offsets / _RADIUS])

    def blur(self, values: Array, sigma: float) -> Array:
        """Average values at the points over their neighbourhood."""
        volume = np.zeros(self.grid.shape, np.float32)
        volume[self.inside] = values
        return np.asarray(local_mean(self.grid.like(volume), self.inside, sigma)[self.inside], dtype=float)

    def less_gain(self, columns: Array, mean: Array, weights: Array) -> Array:
        """Weight the columns, and take from them what a smooth change of brightness would also do."""
        weighted, along = columns * weights[:, None], weights * mean
        gains = [self.blur(column * mean, 10.0) for column in weighted.T]
        return np.asarray(weighted - (gains * (along / (self.blur(along * mean, 10.0) + 1e-20))).T)


class _LocalFit:
    """Linear regression on a target within each point's neighbourhood."""

    def __init__(self, lattice: _Lattice, target: Array) -> None:
        self.blur = partial(lattice.blur, sigma=float(lattice.grid.spacing.mean()))
        self.target, self.mean = target, self.blur(target)
        self.variance = _floored(self.blur(target**2) - self.mean**2)

    def __call__(self, values: Array) -> tuple[Array, Array]:
        """The slope and the residual at each point."""
        mean = self.blur(values)
        slopes = (self.blur(values * self.target) - mean * self.mean) / self.variance
        slope = self.blur(slopes)
        return slope, values - slope * self.target - self.blur(mean - slopes * self.mean)


def _align_shell(volumes: list[Array], directions: Array, frame: _Frame) -> Array:
    """Align volumes of one b-value with their mean, by weighted Gauss-Newton steps.

    Each voxel's deviations from the mean are split into the part that anisotropy can explain (quadratic in
    the direction) and the rest. Each part is weighted by its local inverse variance, so that the contrast
    between directions, large in white matter, is not taken for motion.
    """
    n = len(volumes)
    quadratic = (directions[:, :, None] * directions[:, None, :]).reshape(n, 9)
    explained = quadratic @ np.linalg.pinv(quadratic, rcond=1e-3)
    parts = [explained, np.eye(n) - explained] if n >= 10 and directions.any() else [np.eye(n)]
    parameters = np.zeros((n, frame.size))
    for sigma, distance in _LEVELS:
        lattice = _Lattice(frame, sigma, distance)
        smoothed = list(each(lattice.smooth, volumes))
        motion = frame.motion(parameters)
        some = np.unique(np.linspace(0, n - 1, 12).astype(int))
        stack = frame.image.like(np.stack([smoothed[row] for row in some]).transpose(1, 2, 3, 0))
        columns = lattice.columns(mean_volume(stack, motion[some], np.arange(len(some))))
        for _ in range(15):
            motion = frame.motion(parameters)
            samples = list(each(lattice.sample, smoothed, motion.eddy @ motion.head))
            values = np.array([row for row, _ in samples])
            seen = np.min([row for _, row in samples], axis=0)
            mean = values.mean(axis=0)
            step = np.zeros_like(parameters)
            for part in parts:
                residuals = part.astype(np.float32) @ (values - mean)
                weights = seen / _floored(lattice.blur((residuals**2).mean(axis=0), 4.0))
                step += _solve(lattice.less_gain(columns, mean, weights), columns, residuals)
            parameters -= step
            if np.abs(step).max() < 0.02 * sigma:
                break
    if frame.phase is not None and n >= 10:
        design = np.column_stack([np.ones(n), directions])
        parameters[:, 6:] -= (np.linalg.pinv(design, rcond=0.05) @ parameters[:, 6:])[0]
    return parameters


def _align_contrasts(fixed: Image, moving: Array, mask: Array) -> Array:
    """The rigid map from one volume to another of different contrast.

    Mutual information finds it to a millimetre or two, being misled by the fluid around the brain, which
    shines in a b0 alone. It is refined deep inside the brain, where each volume is taken to be locally
    linear in the other. That holds for sulci and ventricles, but not once smoothing has blended them.
    """
    around, core = grow(mask, fixed.spacing, 6.0), shrink(mask, fixed.spacing, 13.0)
    core = core if core.any() else mask
    shading = local_mean(fixed, mask, 12.0)
    flat, transform = (fixed.like(fixed.data / shading), fixed.like(moving / shading)), Transform()
    for region in (around, core):
        transform = register(*flat, mask=region, initial=transform).transform
    lattice = _Lattice(_Frame(fixed, core, None), *_LEVELS[-1])
    target, smoothed, matrix = lattice.smooth(fixed.data), lattice.smooth(moving), transform.matrix
    fit = _LocalFit(lattice, target[lattice.box][lattice.inside])
    changes = np.column_stack([fit(column)[1] for column in lattice.columns(target).T])
    for _ in range(30):
        values, seen = lattice.sample(smoothed, matrix)
        slope, residuals = fit(values)
        columns, weights = changes * slope[:, None], seen / _floored(fit.blur(residuals**2))
        step = _solve(columns * weights[:, None], columns, residuals[None])
        matrix = matrix @ rigid_matrices(-step, lattice.frame.centre)[0]
        if np.abs(step).max() < 0.02:
            break
    return matrix


def _floored(variance: Array) -> Array:
    return np.asarray(np.maximum(variance, 0) + 0.01 * np.abs(variance).mean() + 1e-20)


def _solve(weighted: Array, columns: Array, residuals: Array) -> Array:
    """The steps along the columns that leave each row of residuals orthogonal to the weighted columns."""
    return np.asarray(residuals @ weighted @ np.linalg.pinv(columns.T @ weighted))
