"""Second-order Runge-Kutta streamlines on the peaks of an ODF."""

import math

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Vector,
    added,
    cell_at,
    corner_row,
    corner_weight,
    dot,
    scaled,
    unit,
    with_outside,
)
from brainbraid.workflows.diffusion.tracking.lanes import DIRECTION, SCRATCH, Lanes, get, put, slot
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, midpoint_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.peaks import MAX_PEAKS, start_on_fibre
from brainbraid.workflows.images import Array

MIN_SUPPORT = 0.25
"""The least trilinear weight of the voxels that offer a way on."""

_Model = tuple[Array, Array]
"""The peaks with their weights, and their directions alone."""


def prepare(models: LocalModels) -> Tracker:
    """Integrate the nearest peaks of an order-4 fibre ODF by the midpoint rule.

    Each of the eight voxels around a point offers its peak nearest to the heading, if that runs more
    along than across it. The direction is their mean, weighted by distance and by the 16th power of the
    cosine, which halves at 17 degrees, so that a bundle is not drawn into the one beside it.
    """
    peaks = models.separated_peaks
    model = peaks, with_outside(peaks[..., :3].reshape(len(peaks), -1))
    return Tracker(_TRACE, model, {"MaximumAngle": models.settings.max_angle, "ODFOrder": 4})


@inline
def _steer(fibres: Array, field: Field, lanes: Lanes, at: int, heading: int) -> None:
    for lane in range(lanes.busy):
        cell = cell_at(field, get(lanes, at, lane))
        for corner in range(8):
            peaks = fibres[corner_row(field, cell, corner)]
            for entry in range(3 * MAX_PEAKS):
                lanes.state[slot(SCRATCH + 3 * MAX_PEAKS * corner + entry, lane)] = peaks[entry]
    for lane in range(lanes.busy):
        position, incoming = get(lanes, at, lane), get(lanes, heading, lane)
        # Written out, since the compiler vectorises only a loop that holds no other.
        sums = _offer(lanes, lane, 0, position, incoming, (NOWHERE, 0.0))
        sums = _offer(lanes, lane, 1, position, incoming, sums)
        sums = _offer(lanes, lane, 2, position, incoming, sums)
        sums = _offer(lanes, lane, 3, position, incoming, sums)
        sums = _offer(lanes, lane, 4, position, incoming, sums)
        sums = _offer(lanes, lane, 5, position, incoming, sums)
        sums = _offer(lanes, lane, 6, position, incoming, sums)
        total, support = _offer(lanes, lane, 7, position, incoming, sums)
        put(lanes, DIRECTION, lane, scaled(unit(total), 1.0 if support >= MIN_SUPPORT else 0.0))


@inline
def _offer(
    lanes: Lanes, lane: int, corner: int, position: Vector, heading: Vector, sums: tuple[Vector, float]
) -> tuple[Vector, float]:
    """Add a corner's nearest peak to the weighted sum of directions, and its weight to the support."""
    nearest, best = NOWHERE, 0.0
    for peak in range(MAX_PEAKS):
        axis = get(lanes, SCRATCH + 3 * (MAX_PEAKS * corner + peak), lane)
        cosine = dot(axis, heading)
        if abs(cosine) > abs(best):
            nearest, best = axis, cosine
    weight = corner_weight(position, corner) if best * best >= 0.5 else 0.0
    return added(sums[0], math.copysign(weight * best**16, best), nearest), sums[1] + weight


@inline
def _start(model: _Model, field: Field, seed: Vector, chance: int) -> Vector:
    return start_on_fibre(model[0], field, seed, chance)


@inline
def _advance(model: _Model, field: Field, lanes: Lanes) -> None:
    midpoint_step(_steer, model[1], field, lanes)


_TRACE = tracking_loop(_start, _advance)
