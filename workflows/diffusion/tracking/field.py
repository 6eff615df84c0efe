"""The space in which streamlines move, and the arithmetic of moving in it.

A position is in voxels of the field's grid. A direction is a unit vector along the world's axes and a
length is in mm, so neither the shape of a voxel nor the tilt of the grid matters to a tracker.
"""

import math
from typing import NamedTuple

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline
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


def with_outside(table: Array) -> Array:
    """Put a row of zeros first, for voxels outside the mask, so that interpolation needs no branch."""
    return np.concatenate([np.zeros_like(table[:1]), table])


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
def row_at(field: Field, position: Vector) -> int:
    """The row of the nearest voxel, or -1."""
    x, y, z = position
    nx, ny, nz = field.rows.shape
    if (x >= 0.0) & (y >= 0.0) & (z >= 0.0) & (x < nx - 1.0) & (y < ny - 1.0) & (z < nz - 1.0):
        return int(field.rows[np.uint32(x + 0.5), np.uint32(y + 0.5), np.uint32(z + 0.5)])
    return -1


@inline
def cell_at(field: Field, position: Vector) -> int:
    """The flat index of the lowest of the eight voxels around a position, kept on the grid."""
    nx, ny, nz = field.rows.shape
    i, j, k = int(position[0]), int(position[1]), int(position[2])
    return int((max(min(i, nx - 2), 0) * ny + max(min(j, ny - 2), 0)) * nz + max(min(k, nz - 2), 0))


@inline
def corner_row(field: Field, cell: int, corner: int) -> np.uint32:
    """The row of one of a cell's eight voxels in a table made by :func:`with_outside`."""
    _, ny, nz = field.rows.shape
    offset = (ny * nz if corner & 4 else 0) + (nz if corner & 2 else 0) + (corner & 1)
    return np.uint32(field.rows.flat[np.uint64(cell + offset)] + 1)


@inline
def corner_weight(position: Vector, corner: int) -> float:
    """That voxel's trilinear weight."""
    x, y, z = added(position, -1.0, (np.floor(position[0]), np.floor(position[1]), np.floor(position[2])))
    return (x if corner & 4 else 1.0 - x) * (y if corner & 2 else 1.0 - y) * (z if corner & 1 else 1.0 - z)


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
