"""The streamlines that one thread grows side by side.

A step is a long chain of operations that each wait for the last. Taking it for many streamlines at once,
stage by stage, lets the processor overlap their reads and do their arithmetic on vectors.

The state is one flat float32 array of rows with ``LANES`` entries each. The distance between rows is then
a constant, which the compiler needs in order to vectorise.
"""

from typing import NamedTuple

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import Vector
from brainbraid.workflows.images import Array

LANES = 64

# The first of the three rows of each vector. A rule may use the rows from SCRATCH on as it likes.
POSITION, HEADING, PROBE, SLOPE, DIRECTION, SCRATCH = range(0, 18, 3)
ROWS = 96


class Lanes(NamedTuple):
    """The first ``busy`` lanes hold a growing streamline."""

    state: Array
    chances: Array
    """62 fresh random bits per lane."""
    indices: Array
    """(2, LANES) whole numbers for a rule's own use."""
    busy: int


@inline
def slot(row: int, lane: int) -> np.uint64:
    """An index into the state. It is unsigned, since numba's test for a negative one prevents vectorising."""
    return np.uint64(row * LANES + lane)


@inline
def get(lanes: Lanes, row: int, lane: int) -> Vector:
    x, y, z = lanes.state[slot(row, lane)], lanes.state[slot(row + 1, lane)], lanes.state[slot(row + 2, lane)]
    return np.float64(x), np.float64(y), np.float64(z)


@inline
def put(lanes: Lanes, row: int, lane: int, vector: Vector) -> None:
    state = lanes.state
    state[slot(row, lane)], state[slot(row + 1, lane)], state[slot(row + 2, lane)] = vector
