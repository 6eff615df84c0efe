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

    Each of the eight voxels around a point offers its peak nearest to the heading, if that runs more
    along than across it. The direction is their mean, weighted by distance and by the 16th power of the
    cosine, which halves at 17 degrees, so that a bundle is not drawn into the one beside it.
    """
    return Tracker(_TRACE, models.separated_peaks, {"MaximumAngle": models.settings.max_angle, "ODFOrder": 4})


@inline
def _steer(fibres: Array, field: Field, position: Vector, heading: Vector) -> Vector:
    total, support = NOWHERE, 0.0
    if on_grid(field, position):
        for corner in range(8):
            row, weight = neighbour(field, position, corner)
            if row >= 0:
                _, direction = nearest_fibre(fibres[row], heading)
                square = dot(direction, heading) ** 2
                weight *= square >= 0.5  # a branch here would be mispredicted half the time
                total = added(total, weight * square**8, direction)
                support += weight
    mean = unit(total)
    return mean if support >= MIN_SUPPORT and dot(mean, heading) >= field.min_cosine else NOWHERE


@inline
def _advance(
    fibres: Array, field: Field, position: Vector, heading: Vector, chance: int
) -> tuple[Vector, Vector]:
    return midpoint_step(_steer, fibres, field, position, heading)


_TRACE = tracking_loop(start_on_fibre, _advance)
