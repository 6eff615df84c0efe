"""The probabilistic index of connectivity (PICo)."""

import math

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    Field,
    Vector,
    added,
    dot,
    vector_in,
)
from brainbraid.workflows.diffusion.tracking.lanes import Lanes
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, drawn_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.peaks import Peaks, find_peaks, nearest_fibre, start_on_fibre
from brainbraid.workflows.diffusion.tracking.shells import Unsuitable, harmonics
from brainbraid.workflows.images import Array

MIN_FIBRE = 0.15
"""The least anisotropic signal, in whole fibres, of a voxel that is tracked through.

Deconvolution breaks even the flat signal of grey matter into peaks, and FA would also shut out crossings.
"""

_TRIALS = 8000
_LEVELS = 12
_DEVIATES = 1 << 12

_Model = tuple[Array, Array, Array]
"""The peaks with their heights, the same with their spreads, and a table of normal deviates."""


def prepare(models: LocalModels) -> Tracker:
    """Draw each step from a distribution around the nearest ODF peak (Parker 2003).

    The distribution's width is what the scan's noise does to such a peak: see :func:`_calibrate`. It is
    round and normal in the tangent plane, which is the Watson distribution at small angles.
    """
    fibrous = models.separated_peaks[..., 3].sum(axis=1) >= MIN_FIBRE
    if not fibrous.any():
        raise Unsuitable("no voxel holds a fibre. Check the mask and the gradient table")
    order = models.finest_order
    peaks = models.peaks(order)
    rng = np.random.default_rng([models.settings.random_seed, 2])
    table = _calibrate(models, np.flatnonzero(fibrous), rng)
    spreads = np.interp(_clarity(peaks, models.shell.reference), *table).astype(np.float32)
    deviates = rng.standard_normal((_DEVIATES // 2, 3), np.float32)
    fibres = peaks.fibres * fibrous[:, None, None]
    model = (
        fibres,
        np.concatenate([fibres[..., :3], spreads[..., None]], axis=2),
        np.concatenate([deviates, -deviates]),
    )
    facts = {"MaximumAngle": models.settings.max_drawn_angle, "ODFOrder": order, "Noise": models.noise}
    return Tracker(_TRACE, model, facts)


def _calibrate(models: LocalModels, rows: Array, rng: np.random.Generator) -> tuple[list[float], list[float]]:
    """Levels of :func:`_clarity`, and at each the standard deviation of a peak along one axis, in radians.

    Parker adds noise to synthetic voxels, reconstructs them and tabulates the deflection against
    anisotropy. Our synthetic voxels copy the fibres, mean signal and noise of the scan's own, and the table
    runs over a peak's sharpness (Seunarine 2007) times its voxel's unweighted signal.
    """
    rows = rows[np.linspace(0, len(rows) - 1, _TRIALS).astype(int)]
    model, shell, truth = models.odfs(models.finest_order).model, models.shell, models.separated_peaks[rows]
    present = truth[..., 3] > 0
    lobes = np.zeros((*present.shape, model.forward.shape[1]))
    lobes[present] = truth[present, 3:] * harmonics(model.order, truth[present, :3])
    clean = np.einsum("vc,nc->vn", lobes.sum(axis=1), model.forward)
    clean += (shell.attenuation[rows] - clean).mean(axis=1, keepdims=True)
    real, imaginary = rng.standard_normal((2, *clean.shape)) * models.noise / shell.reference[rows, None]
    noisy = np.hypot(clean + real, imaginary).astype(np.float32)
    found = find_peaks(model.fit(noisy), model.order, 0.0)

    cosines = np.abs(np.einsum("vpi,vqi->vpq", truth[..., :3], found.fibres[..., :3]))
    levels = np.take_along_axis(_clarity(found, shell.reference[rows]), cosines.argmax(axis=2), 1)[present]
    angles = np.arccos(np.minimum(cosines.max(axis=2)[present], 1))
    groups = np.array_split(np.argsort(levels, kind="stable"), _LEVELS)
    # The median ignores peaks that noise erased. Rayleigh's is sqrt(2 log 2) standard deviations.
    spreads = [np.median(angles[group]) / math.sqrt(2 * math.log(2)) for group in groups]
    return [np.median(levels[group]) for group in groups], spreads


def _clarity(peaks: Peaks, reference: Array) -> Array:
    return np.asarray(np.log(np.maximum(peaks.sharpness * reference[:, None], 1e-30)))


@inline
def _start(model: _Model, field: Field, seed: Vector, chance: int) -> Vector:
    return start_on_fibre(model[0], field, seed, chance)


@inline
def _draw(model: _Model, row: np.uint32, heading: Vector, chance: int) -> Vector:
    _, table, deviates = model
    peak, axis = nearest_fibre(table[row], heading)
    deviate = vector_in(deviates[chance & _DEVIATES - 1])
    across = added(deviate, -dot(deviate, axis), axis)
    # An absent peak has no length, and gets no spread.
    return added(axis, table[row, peak, 3] * dot(axis, axis), across)


@inline
def _advance(model: _Model, field: Field, lanes: Lanes) -> None:
    drawn_step(_draw, model, field, lanes)


_TRACE = tracking_loop(_start, _advance)
