"""The space in which streamlines move, and the arithmetic of moving in it.

A position is in voxels of the field's grid. A direction is a unit vector along the world's axes and a
length is in mm, so neither the shape of a voxel nor the tilt of the grid matters to a tracker.
"""

import math
from typing import NamedTuple

import numpy as np

from brainbraid.workflows.diffusion.tracking.compiled import inline
from brainbraid.workflows.images import Array

Vector = tuple[float, float, float]
Matrix = tuple[Vector, Vector, Vector]

NOWHERE = (0.0, 0.0, 0.0)
"""The direction with which a rule says that there is no way on."""


class Field(NamedTuple):
    """The tracking mask and the limits that all rules share."""

    rows: Array
    """Each voxel's row in the arrays of a local model; -1 outside the mask and on the grid's rim."""
    to_voxels: Matrix
    to_world: Matrix
    origin: Vector
    step: float
    min_cosine: float
    min_drawn_cosine: float
    min_fa: float


def as_vector(values: Array) -> Vector:
    """Three numbers in the form that kernels keep in registers."""
    return float(values[0]), float(values[1]), float(values[2])


def as_matrix(values: Array) -> Matrix:
    """The upper left 3 x 3 block of an array, likewise."""
    return as_vector(values[0]), as_vector(values[1]), as_vector(values[2])


@inline
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def scaled(a: Vector, factor: float) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]


@inline
def added(a: Vector, factor: float, b: Vector) -> Vector:
    """``a + factor * b``."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@inline
def applied(matrix: Matrix, a: Vector) -> Vector:
    return dot(matrix[0], a), dot(matrix[1], a), dot(matrix[2], a)


@inline
def unit(a: Vector) -> Vector:
    """The direction of a vector; ``NOWHERE`` stays as it is."""
    return scaled(a, 1.0 / math.sqrt(dot(a, a) + 1e-200))


@inline
def is_nowhere(direction: Vector) -> bool:
    return not dot(direction, direction) > 0.5


@inline
def vector_in(values: Array) -> Vector:
    """The first three numbers of an array."""
    return np.float64(values[0]), np.float64(values[1]), np.float64(values[2])


@inline
def moved(field: Field, position: Vector, length: float, direction: Vector) -> Vector:
    """The position that lies ``length`` mm further along a direction."""
    return added(position, length, applied(field.to_voxels, direction))


@inline
def on_grid(field: Field, position: Vector) -> bool:
    """Whether all eight voxels around a position exist."""
    x, y, z = position
    nx, ny, nz = field.rows.shape
    return bool((x >= 0.0) & (y >= 0.0) & (z >= 0.0) & (x < nx - 1.0) & (y < ny - 1.0) & (z < nz - 1.0))


@inline
def row_at(field: Field, position: Vector) -> int:
    """The row of the nearest voxel, or -1."""
    if not on_grid(field, position):
        return -1
    return int(field.rows[int(position[0] + 0.5), int(position[1] + 0.5), int(position[2] + 0.5)])


@inline
def neighbour(field: Field, position: Vector, corner: int) -> tuple[int, float]:
    """The row and trilinear weight of one of the eight voxels around a position that is on the grid."""
    i, j, k = int(position[0]), int(position[1]), int(position[2])
    x, y, z = position[0] - i, position[1] - j, position[2] - k
    weight = (x if corner & 4 else 1.0 - x) * (y if corner & 2 else 1.0 - y) * (z if corner & 1 else 1.0 - z)
    return int(field.rows[i + (corner >> 2), j + (corner >> 1 & 1), k + (corner & 1)]), weight


@inline
def drawn_row(field: Field, position: Vector, chance: int) -> int:
    """The row, or -1, of a voxel drawn with its trilinear weight (Behrens 2003) by the low 30 random bits."""
    offset = (float(chance & 1023), float(chance >> 10 & 1023), float(chance >> 20 & 1023))
    return row_at(field, added(position, 1 / 1024, added(offset, -511.5, (1.0, 1.0, 1.0))))


@inline
def random_bits(stream: np.uint64, count: int) -> int:
    """62 random bits: number ``count`` of a SplitMix64 stream (Steele 2014)."""
    bits = stream + np.uint64(count) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(2)))
