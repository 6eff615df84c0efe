"""Fibre assignment by continuous tracking (FACT) on the tensor."""

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Vector,
    added,
    applied,
    dot,
    row_at,
    with_outside,
)
from brainbraid.workflows.diffusion.tracking.lanes import (
    DIRECTION,
    HEADING,
    POSITION,
    SCRATCH,
    Lanes,
    get,
    put,
    slot,
)
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, tracking_loop
from brainbraid.workflows.diffusion.tracking.peaks import drawn_fibre, nearest_fibre
from brainbraid.workflows.images import Array

_OVERSHOOT = 0.05
"""How far past a border the line runs, in steps. It slides along a border that both sides point at."""

_HERE, _INCOMING, _LEFT = SCRATCH, SCRATCH + 3, SCRATCH + 6


def prepare(models: LocalModels) -> Tracker:
    """Run straight along each voxel's principal eigenvector, and turn at its border (Mori 1999).

    Mori ends a line where neighbouring eigenvectors lose coherence; we end it at low FA or a sharp turn.
    Points are recorded a step apart along the line, not at the borders.
    """
    tensors, settings = models.tensors, models.settings
    fibres = np.column_stack([tensors.principal, np.ones_like(tensors.fa)])
    fibres[tensors.fa < settings.min_fa] = 0
    return Tracker(FACT, with_outside(fibres.reshape(-1, 1, 4)), {"MaximumAngle": settings.max_angle})


@inline
def _to_border(coordinate: float, speed: float) -> float:
    within = coordinate + 0.5 - np.floor(coordinate + 0.5)
    return float((1.0 - within if speed > 0 else within) / (abs(speed) + 1e-12))


@inline
def _advance(fibres: Array, field: Field, lanes: Lanes) -> None:
    """Cross voxel after voxel until a step is used up or a voxel offers no way on.

    Each round lists the lanes that are still on their way. They are packed to the front of the scratch
    rows, where the run to the next border is found on vectors.
    """
    state, waiting, count = lanes.state, lanes.indices[0], lanes.busy
    for lane in range(count):
        waiting[lane], state[slot(_LEFT, lane)] = lane, field.step
        put(lanes, _HERE, lane, get(lanes, POSITION, lane))
        put(lanes, _INCOMING, lane, get(lanes, HEADING, lane))
        put(lanes, HEADING, lane, NOWHERE)
    while count:
        for place in range(count):
            row = np.uint32(row_at(field, get(lanes, _HERE, place)) + 1)
            put(lanes, DIRECTION, place, nearest_fibre(fibres[row], get(lanes, _INCOMING, place))[1])
        for place in range(count):
            position, direction = get(lanes, _HERE, place), get(lanes, DIRECTION, place)
            speed = applied(field.to_voxels, direction)
            border = min(_to_border(position[0], speed[0]), _to_border(position[1], speed[1]))
            border = min(border, _to_border(position[2], speed[2]))
            length = min(border + _OVERSHOOT * field.step, np.float64(state[slot(_LEFT, place)]))
            allowed = dot(direction, get(lanes, _INCOMING, place)) >= field.min_cosine
            put(lanes, _HERE, place, added(position, length, speed))
            state[slot(_LEFT, place)] = state[slot(_LEFT, place)] - length if allowed else -1.0
        tried, count = count, 0
        for place in range(tried):
            lane, left = waiting[place], state[slot(_LEFT, place)]
            if left >= 0:
                position, direction = get(lanes, _HERE, place), get(lanes, DIRECTION, place)
                put(lanes, POSITION, lane, position)
                put(lanes, HEADING, lane, direction)
                put(lanes, _HERE, count, position)
                put(lanes, _INCOMING, count, direction)
                waiting[count], state[slot(_LEFT, count)] = lane, left
                count += left > 0


@inline
def _start(fibres: Array, field: Field, seed: Vector, chance: int) -> Vector:
    return drawn_fibre(fibres[row_at(field, seed) + 1], chance)


FACT = tracking_loop(_start, _advance)
"""The rule on any (voxels, fibres, 4) array of directions and weights, :func:`~..field.with_outside`."""
