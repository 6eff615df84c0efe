"""The tracking loop, which follows any direction rule from a batch of seeds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brainbraid.workflows.diffusion.tracking.compiled import inline, kernel
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Vector,
    added,
    applied,
    dot,
    drawn_row,
    is_nowhere,
    moved,
    random_bits,
    row_at,
    scaled,
    vector_in,
)
from brainbraid.workflows.images import Array

ATTEMPTS = 8
"""How often a probabilistic rule draws before it gives a streamline up."""

Start = Callable[[Any, Field, Vector, int], Vector]
"""(model, field, seed, 62 random bits) -> the first direction, or ``NOWHERE``."""

Advance = Callable[[Any, Field, Vector, Vector, int], tuple[Vector, Vector]]
"""(model, field, position, heading, 62 random bits) -> the next position and heading, or ``NOWHERE``."""

Trace = Callable[[Any, Field, Array, Array, int, int, Array, Array], None]
"""(model, field, seeds, their random streams, fewest points, most points, points, counts).

Writes the streamlines one after the other into ``points``, in world mm, and each seed's number of points
into ``counts``: 0 for one that is too short or too long. ``points`` has room for one more than the most.
"""


@dataclass(frozen=True, eq=False)
class Tracker:
    """A compiled rule together with the fitted model that it reads."""

    trace: Trace
    model: Any
    """An array or a tuple of arrays and numbers."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What a reader of the network should know of the model."""
    seeds: int | None = None
    """The tracker's own number of seeds, if it has one."""
    seed_weights: Array | None = None
    """A prior on where seeds lie, per row of the field; uniform by default."""
    batch: int = 2048
    """How many seeds make a piece of work for a thread."""


def tracking_loop(start: Start, advance: Advance) -> Trace:
    """Compile the loop around a rule, given as two :func:`~.compiled.inline` functions.

    A streamline grows both ways from its seed. Each half ends with its first point that is outside the
    mask or from which the rule finds no way on, so it touches a region that borders on the mask.
    """

    def trace(
        model: Any,
        field: Field,
        seeds: Array,
        streams: Array,
        fewest: int,
        most: int,
        points: Array,
        counts: Array,
    ) -> None:
        first = 0
        for seed in range(len(seeds)):
            counts[seed] = 0
            origin = vector_in(seeds[seed])
            direction = start(model, field, origin, random_bits(streams[seed], 0))
            if is_nowhere(direction):
                continue
            record(field, origin, points[first])
            count = draws = 1
            for half in range(2):
                position, heading = origin, scaled(direction, 1.0 - 2.0 * half)
                while count <= most:
                    chance = random_bits(streams[seed], draws)
                    draws += 1
                    position, heading = advance(model, field, position, heading, chance)
                    if is_nowhere(heading):
                        break
                    record(field, position, points[first + count])
                    count += 1
                    if row_at(field, position) < 0:
                        break
                if half == 0:
                    reverse(points, first, count)
            if fewest <= count <= most:
                counts[seed] = count
                first += count

    return kernel(trace)


@inline
def record(field: Field, position: Vector, point: Array) -> None:
    """Write a position as a point in world mm."""
    point[0], point[1], point[2] = added(field.origin, 1.0, applied(field.to_world, position))


@inline
def reverse(points: Array, first: int, count: int) -> None:
    """Turn a run of points round, so that the second half of a streamline can follow its seed."""
    for offset in range(count // 2):
        a, b = first + offset, first + count - 1 - offset
        for axis in range(3):
            points[a, axis], points[b, axis] = points[b, axis], points[a, axis]


@inline
def midpoint_step(
    steer: Callable[[Any, Field, Vector, Vector], Vector],
    model: Any,
    field: Field,
    position: Vector,
    heading: Vector,
) -> tuple[Vector, Vector]:
    """A second-order Runge-Kutta step on the directions that ``steer`` gives.

    Where the field ends before the midpoint, the step is Euler's.
    """
    here = steer(model, field, position, heading)
    if is_nowhere(here):
        return position, here
    ahead = steer(model, field, moved(field, position, 0.5 * field.step, here), here)
    direction = here if is_nowhere(ahead) else ahead
    if dot(direction, heading) < field.min_cosine:
        return position, NOWHERE
    return moved(field, position, field.step, direction), direction


@inline
def drawn_step(
    draw: Callable[[Any, int, Vector, int], Vector],
    model: Any,
    field: Field,
    position: Vector,
    heading: Vector,
    chance: int,
) -> tuple[Vector, Vector]:
    """An Euler step along what ``draw`` gives, from 32 random bits, in a voxel drawn near the position.

    A draw that is empty or turns too sharply is made again. If it ended the streamline, a thin bundle
    would lose some at every step, and a connection's weight would fall exponentially with its length.
    """
    for _ in range(ATTEMPTS):
        row = drawn_row(field, position, chance)
        if row >= 0:
            direction = draw(model, row, heading, chance >> 30)
            if dot(direction, heading) >= field.min_drawn_cosine:
                return moved(field, position, field.step, direction), direction
        chance = random_bits(np.uint64(chance), 1)
    return position, NOWHERE
