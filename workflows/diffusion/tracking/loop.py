"""The tracking loop, which follows any direction rule from a batch of seeds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline, kernel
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
    unit,
    vector_in,
)
from brainbraid.workflows.diffusion.tracking.lanes import (
    DIRECTION,
    HEADING,
    LANES,
    POSITION,
    PROBE,
    ROWS,
    SLOPE,
    Lanes,
    get,
    put,
)
from brainbraid.workflows.images import Array

ATTEMPTS = 8
"""How often a probabilistic rule draws before it gives a streamline up."""

Start = Callable[[Any, Field, Vector, int], Vector]
"""(model, field, seed, 62 random bits) -> the first direction, or ``NOWHERE``."""

Advance = Callable[[Any, Field, Lanes], None]
"""(model, field, lanes): move each lane's position and renew its heading, or set that to ``NOWHERE``."""

Steer = Callable[[Any, Field, Lanes, int, int], None]
"""(model, field, lanes, at, heading): from two vectors of each lane, find its ``DIRECTION``."""

Trace = Callable[[Any, Field, Array, Array, int, int, Array, Array], None]
"""(model, field, seeds, their random streams, fewest points, most points, points, counts).

Writes the streamlines one after the other into ``points``, in world mm, and their numbers of points into
``counts``, which starts as zeros. One that is too short or too long is left out. ``points`` has room for
the most from each seed, and one more.
"""

# What the loop notes of each lane: its seed, which half it is on, its points so far and where they are kept.
_SEED, _HALF, _COUNT, _TRAIL = range(4)
_Room = tuple[Array, Array, Array, Array, Array, Array]
"""The lanes' state, chances, indices and notes; then, per trail, the first direction and the points."""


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
    """Compile the loop around a rule, given as two :func:`~..compiled.inline` functions.

    A streamline grows both ways from its seed. Each half ends with its first point that is outside the
    mask or from which the rule finds no way on, so it touches a region that borders on the mask.
    """

    def grow(
        model: Any,
        field: Field,
        seeds: Array,
        streams: Array,
        fewest: int,
        most: int,
        points: Array,
        counts: Array,
        room: _Room,
    ) -> None:
        state, chances, indices, notes, beginnings, trails = room
        busy = sown = done = filled = 0
        while busy or sown < len(seeds):
            lanes = Lanes(state, chances, indices, busy)
            while busy < LANES and sown < len(seeds):
                origin = vector_in(seeds[sown])
                direction = start(model, field, origin, random_bits(streams[sown], 0))
                if not is_nowhere(direction):
                    put(lanes, POSITION, busy, origin)
                    put(lanes, HEADING, busy, direction)
                    note, trail = notes[busy], notes[busy, _TRAIL]
                    note[_SEED], note[_HALF], note[_COUNT] = sown, 0, 1
                    beginnings[trail, 0], beginnings[trail, 1], beginnings[trail, 2] = direction
                    record(field, origin, trails[trail, 0])
                    busy += 1
                sown += 1

            for lane in range(busy):
                note = notes[lane]
                chances[lane] = random_bits(streams[note[_SEED]], 2 * note[_COUNT] + note[_HALF])
            advance(model, field, Lanes(state, chances, indices, busy))

            for lane in range(busy - 1, -1, -1):
                note, position = notes[lane], get(lanes, POSITION, lane)
                trail, count = trails[note[_TRAIL]], note[_COUNT]
                if not is_nowhere(get(lanes, HEADING, lane)):
                    record(field, position, trail[count])
                    note[_COUNT] = count = count + 1
                    if count <= most and row_at(field, position) >= 0:
                        continue
                if note[_HALF] == 0 and count <= most:
                    note[_HALF] = 1
                    reverse(trail, 0, count)
                    put(lanes, POSITION, lane, vector_in(seeds[note[_SEED]]))
                    put(lanes, HEADING, lane, scaled(vector_in(beginnings[note[_TRAIL]]), -1.0))
                    continue
                if fewest <= count <= most:
                    for point in range(count):
                        for axis in range(3):
                            points[filled + point, axis] = trail[point, axis]
                    counts[done] = count
                    done, filled = done + 1, filled + count
                # The last busy lane takes this one's place.
                busy -= 1
                put(lanes, POSITION, lane, get(lanes, POSITION, busy))
                put(lanes, HEADING, lane, get(lanes, HEADING, busy))
                for entry in range(4):
                    note[entry], notes[busy, entry] = notes[busy, entry], note[entry]

    compiled = kernel(grow)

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
        notes = np.zeros((LANES, 4), np.int64)
        notes[:, _TRAIL] = range(LANES)
        state, chances = np.zeros(ROWS * LANES, np.float32), np.zeros(LANES, np.int64)
        beginnings, trails = np.empty((LANES, 3)), np.empty((LANES, most + 1, 3), np.float32)
        room = state, chances, np.zeros((2, LANES), np.int64), notes, beginnings, trails
        compiled(model, field, seeds, streams, fewest, most, points, counts, room)

    return trace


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
def euler_step(field: Field, lanes: Lanes, min_cosine: float) -> None:
    """Step along each lane's ``DIRECTION``, unless that turns too sharply."""
    for lane in range(lanes.busy):
        direction = get(lanes, DIRECTION, lane)
        direction = direction if dot(direction, get(lanes, HEADING, lane)) >= min_cosine else NOWHERE
        put(lanes, POSITION, lane, moved(field, get(lanes, POSITION, lane), field.step, direction))
        put(lanes, HEADING, lane, direction)


@inline
def midpoint_step(steer: Steer, model: Any, field: Field, lanes: Lanes) -> None:
    """A second-order Runge-Kutta step. Where the field ends before the midpoint, the step is Euler's."""
    steer(model, field, lanes, POSITION, HEADING)
    for lane in range(lanes.busy):
        here = get(lanes, DIRECTION, lane)
        put(lanes, PROBE, lane, moved(field, get(lanes, POSITION, lane), 0.5 * field.step, here))
        put(lanes, SLOPE, lane, here)
    steer(model, field, lanes, PROBE, SLOPE)
    for lane in range(lanes.busy):
        ahead = get(lanes, DIRECTION, lane)
        put(lanes, DIRECTION, lane, get(lanes, SLOPE, lane) if is_nowhere(ahead) else ahead)
    euler_step(field, lanes, field.min_cosine)


@inline
def drawn_step(
    draw: Callable[[Any, np.uint32, Vector, int], Vector], model: Any, field: Field, lanes: Lanes
) -> None:
    """Step along the vector, of any length, that ``draw`` gives from 32 random bits in a nearby voxel.

    A draw that is empty or turns too sharply is made again. If it ended the streamline, a thin bundle
    would lose some at every step, and a connection's weight would fall exponentially with its length.
    """
    waiting, rows = lanes.indices[0], lanes.indices[1]
    left, least = lanes.busy, field.min_drawn_cosine**2
    for lane in range(left):
        waiting[lane] = lane
    for _ in range(ATTEMPTS):
        for place in range(left):
            lane = waiting[place]
            rows[place] = drawn_row(field, get(lanes, POSITION, lane), lanes.chances[lane])
        tried, left = left, 0
        for place in range(tried):
            lane = waiting[place]
            heading, chance = get(lanes, HEADING, lane), lanes.chances[lane]
            direction = draw(model, np.uint32(max(rows[place], 0)), heading, chance >> 30)
            # No branch on the verdict, which no processor could foresee.
            along = dot(direction, heading)
            allowed = (rows[place] >= 0) & (along > 0) & (along * along >= least * dot(direction, direction))
            put(lanes, DIRECTION, lane, scaled(direction, 1.0 * allowed))
            waiting[left] = lane
            left += not allowed
        for place in range(left):
            lanes.chances[waiting[place]] = random_bits(np.uint64(lanes.chances[waiting[place]]), 1)
    for lane in range(lanes.busy):
        put(lanes, DIRECTION, lane, unit(get(lanes, DIRECTION, lane)))
    euler_step(field, lanes, 0.0)
