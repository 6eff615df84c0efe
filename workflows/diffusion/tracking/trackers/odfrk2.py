"""Second-order Runge-Kutta streamlines on the peaks of an ODF."""

from brainbraid.workflows.diffusion.tracking.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Vector,
    added,
    dot,
    neighbour,
    on_grid,
    unit,
)
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, midpoint_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.peaks import nearest_fibre, start_on_fibre
from brainbraid.workflows.images import Array

MIN_SUPPORT = 0.25
"""The least trilinear weight of the voxels that offer a way on."""


def prepare(models: LocalModels) -> Tracker:
    """Integrate the nearest peaks of an order-4 fibre ODF by the midpoint rule.

    Each of the eight voxels around a point offers its peak nearest to the heading, if that is within the
    angle limit. The direction is their mean, weighted by distance and height.
    """
    return Tracker(_TRACE, models.peaks(4).fibres, {"MaximumAngle": models.settings.max_angle, "ODFOrder": 4})


@inline
def _steer(fibres: Array, field: Field, position: Vector, heading: Vector) -> Vector:
    total, support = NOWHERE, 0.0
    if on_grid(field, position):
        for corner in range(8):
            row, weight = neighbour(field, position, corner)
            if row >= 0:
                peak, direction = nearest_fibre(fibres[row], heading)
                if dot(direction, heading) >= field.min_cosine:
                    total = added(total, weight * fibres[row, peak, 3], direction)
                    support += weight
    return unit(total) if support >= MIN_SUPPORT else NOWHERE


@inline
def _advance(
    fibres: Array, field: Field, position: Vector, heading: Vector, chance: int
) -> tuple[Vector, Vector]:
    return midpoint_step(_steer, fibres, field, position, heading)


_TRACE = tracking_loop(start_on_fibre, _advance)
