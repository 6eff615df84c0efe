"""Fibre assignment by continuous tracking (FACT) on the tensor."""

import numpy as np

from brainbraid.workflows.diffusion.tracking.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import NOWHERE, Field, Vector, added, applied, dot, row_at
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, tracking_loop
from brainbraid.workflows.diffusion.tracking.peaks import nearest_fibre, start_on_fibre
from brainbraid.workflows.images import Array

_OVERSHOOT = 0.05
"""How far past a border the line runs, in steps. It slides along a border that both sides point at."""


def prepare(models: LocalModels) -> Tracker:
    """Run straight along each voxel's principal eigenvector, and turn at its border (Mori 1999).

    Mori ends a line where neighbouring eigenvectors lose coherence; we end it at low FA or a sharp turn.
    Points are recorded a step apart along the line, not at the borders.
    """
    tensors, settings = models.tensors, models.settings
    fibres = np.column_stack([tensors.principal, np.ones_like(tensors.fa)])
    fibres[tensors.fa < settings.min_fa] = 0
    return Tracker(FACT, fibres.reshape(-1, 1, 4), {"MaximumAngle": settings.max_angle})


@inline
def _to_border(coordinate: float, speed: float) -> float:
    within = coordinate + 0.5 - int(coordinate + 0.5)
    return (1.0 - within if speed > 0 else within) / (abs(speed) + 1e-12)


@inline
def _advance(
    fibres: Array, field: Field, position: Vector, heading: Vector, chance: int
) -> tuple[Vector, Vector]:
    left, last = field.step, NOWHERE
    while left > 0:
        row = row_at(field, position)
        if row < 0:
            break
        _, direction = nearest_fibre(fibres[row], heading)
        if not dot(direction, heading) >= field.min_cosine:
            break
        speed = applied(field.to_voxels, direction)
        border = min(_to_border(position[0], speed[0]), _to_border(position[1], speed[1]))
        border = min(border, _to_border(position[2], speed[2]))
        length = min(border + _OVERSHOOT * field.step, left)
        position = added(position, length, speed)
        left -= length
        heading = last = direction
    return position, last


FACT = tracking_loop(start_on_fibre, _advance)
"""The rule on any (voxels, fibres, 4) array of directions and weights."""
