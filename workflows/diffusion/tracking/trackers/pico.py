"""The probabilistic index of connectivity (PICo)."""

import math

import numpy as np

from brainbraid.workflows.diffusion.tracking.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Vector,
    added,
    dot,
    is_nowhere,
    unit,
    vector_in,
)
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, drawn_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.peaks import Peaks, find_peaks, nearest_fibre, start_on_fibre
from brainbraid.workflows.images import Array

MIN_FIBRE = 0.15
"""The least anisotropic signal, in whole fibres, of a voxel that is tracked through.

Deconvolution breaks even the flat signal of grey matter into peaks, and FA would also shut out crossings.
"""

_TRIALS = 8000
_LEVELS = 12
_DEVIATES = 1 << 12

_Model = tuple[Array, Array, Array]
"""The fibres, their spreads and a table of normal deviates."""


def prepare(models: LocalModels) -> Tracker:
    """Draw each step from a distribution around the nearest ODF peak (Parker 2003).

    The distribution's width is what the scan's noise does to such a peak: see :func:`calibrate`. It is
    round and normal in the tangent plane, which is the Watson distribution at small angles.
    """
    order = models.finest_order
    rng = np.random.default_rng([models.settings.random_seed, 2])
    spreads = calibrate(models, order, rng)
    deviates = rng.standard_normal((_DEVIATES // 2, 3), np.float32)
    fibrous = models.separated_peaks[..., 3].sum(axis=1) >= MIN_FIBRE
    fibres = models.peaks(order).fibres * fibrous[:, None, None]
    facts = {"MaximumAngle": models.settings.max_drawn_angle, "ODFOrder": order, "Noise": models.noise}
    return Tracker(_TRACE, (fibres, spreads, np.concatenate([deviates, -deviates])), facts)


def calibrate(models: LocalModels, order: int, rng: np.random.Generator) -> Array:
    """The (voxels, peaks) standard deviation of each peak's direction along one axis, in radians.

    Parker adds noise to synthetic voxels, reconstructs them and tabulates the deflection against
    anisotropy. Our synthetic voxels are the scan's own fitted ODFs, with Rician noise at its level, and
    the table runs over a peak's sharpness (Seunarine 2007) times its voxel's unweighted signal.
    """
    odfs, peaks, reference = models.odfs(order), models.peaks(order), models.shell.reference
    occupied = np.flatnonzero(peaks.sharpness[:, 0] > 0)
    if not len(occupied):
        return np.zeros_like(peaks.sharpness)
    rows = occupied[np.linspace(0, len(occupied) - 1, _TRIALS).astype(int)]
    clean = np.einsum("vc,nc->vn", odfs.coefficients[rows], odfs.model.forward)
    real, imaginary = (
        rng.standard_normal((2, *clean.shape), np.float32) * models.noise / reference[rows, None]
    )
    noisy = find_peaks(odfs.model.fit(np.hypot(clean + real, imaginary)), order, 0.0)

    cosines = np.abs(np.einsum("vpi,vqi->vpq", peaks.fibres[rows, :, :3], noisy.fibres[..., :3])).max(axis=2)
    clarity = _clarity(peaks, reference)
    present = peaks.sharpness[rows] > 0
    levels, angles = clarity[rows][present], np.arccos(np.minimum(cosines[present], 1))
    groups = np.array_split(np.argsort(levels, kind="stable"), _LEVELS)
    # The median ignores peaks that noise erased. Rayleigh's is sqrt(2 log 2) standard deviations.
    spreads = [np.median(angles[group]) / math.sqrt(2 * math.log(2)) for group in groups]
    return np.interp(clarity, [np.median(levels[group]) for group in groups], spreads).astype(np.float32)


def _clarity(peaks: Peaks, reference: Array) -> Array:
    return np.asarray(np.log(np.maximum(peaks.sharpness * reference[:, None], 1e-30)))


@inline
def _start(model: _Model, field: Field, seed: Vector, chance: int) -> Vector:
    return start_on_fibre(model[0], field, seed, chance)


@inline
def _draw(model: _Model, row: int, heading: Vector, chance: int) -> Vector:
    fibres, spreads, deviates = model
    peak, axis = nearest_fibre(fibres[row], heading)
    deviate = vector_in(deviates[chance % _DEVIATES])
    across = added(deviate, -dot(deviate, axis), axis)
    return NOWHERE if is_nowhere(axis) else unit(added(axis, np.float64(spreads[row, peak]), across))


@inline
def _advance(
    model: _Model, field: Field, position: Vector, heading: Vector, chance: int
) -> tuple[Vector, Vector]:
    return drawn_step(_draw, model, field, position, heading, chance)


_TRACE = tracking_loop(_start, _advance)
