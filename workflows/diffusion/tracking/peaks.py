"""The peaks of ODFs, and the rules that choose among a voxel's fibres."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from dipy.data import default_sphere

from brainbraid.workflows.diffusion.compiled import inline, kernel
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Vector,
    added,
    dot,
    row_at,
    scaled,
    unit,
    vector_in,
)
from brainbraid.workflows.diffusion.tracking.shells import harmonics
from brainbraid.workflows.images import Array
from brainbraid.workflows.threads import by_blocks

MAX_PEAKS = 3
MIN_HEIGHT = 0.15
"""The least height of a peak, as a share of the height that one whole fibre gives."""
MIN_RELATIVE_HEIGHT = 0.25
"""The least height of a peak, as a share of the highest in its voxel."""

SAME_PEAK = math.cos(math.radians(25))
"""Directions with a larger cosine than this are one peak."""


@dataclass(frozen=True, eq=False)
class Peaks:
    """Up to ``MAX_PEAKS`` peaks in each voxel, the highest first; absent ones are zero."""

    fibres: Array
    """(voxels, peaks, 4): the unit direction, then the height."""
    sharpness: Array
    """(voxels, peaks): the mean of the two curvatures at the top, per square radian."""


def find_peaks(coefficients: Array, order: int, min_height: float) -> Peaks:
    """Find the local maxima on dipy's sphere, and polish each by a Newton step on the harmonics."""
    neighbours, frames, derivatives = _sphere(order)
    basis = np.ascontiguousarray(derivatives[:, 0].T)

    def find(block: slice) -> Array:
        odfs = np.ascontiguousarray(coefficients[block], np.float32)
        found = np.zeros((len(odfs), MAX_PEAKS, 5), np.float32)
        _climb(odfs, odfs @ basis, neighbours, frames, derivatives, float(min_height), found)
        return found

    found = by_blocks(find, len(coefficients), 1024)
    found[found[..., 3] < MIN_RELATIVE_HEIGHT * found[:, :1, 3]] = 0
    return Peaks(found[..., :4].copy(), found[..., 4].copy())


@cache
def _sphere(order: int) -> tuple[Array, Array, Array]:
    """Per vertex: its neighbours; itself and two tangents u, v; the maps to f, fu, fv, fuu, fvv, fuv."""
    vertices = default_sphere.vertices
    neighbours = np.argsort(-np.abs(vertices @ vertices.T), axis=1, kind="stable")[:, 1:7]
    u = np.cross(vertices, np.eye(3)[np.abs(vertices).argmin(axis=1)])
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    v = np.cross(vertices, u)
    h = 1e-3
    f, east, west, north, south, rising, falling = (
        harmonics(order, vertices + h * offset) for offset in (0, u, -u, v, -v, u + v, -u - v)
    )
    fuu, fvv = (east + west - 2 * f) / h**2, (north + south - 2 * f) / h**2
    fuv = ((rising + falling - 2 * f) / h**2 - fuu - fvv) / 2
    derivatives = np.stack([f, (east - west) / (2 * h), (north - south) / (2 * h), fuu, fvv, fuv], axis=1)
    return neighbours.astype(np.uint16), np.stack([vertices, u, v], axis=1), derivatives.astype(np.float32)


@inline
def _inner(a: Array, b: Array) -> float:
    total = np.float32(0)
    for index in range(len(a)):
        total += a[index] * b[index]
    return np.float64(total)


@kernel
def _climb(
    odfs: Array,
    amplitudes: Array,
    neighbours: Array,
    frames: Array,
    derivatives: Array,
    min_height: float,
    found: Array,
) -> None:
    for voxel in range(len(odfs)):
        odf, values = odfs[voxel], amplitudes[voxel]
        for vertex in range(len(values)):
            if not values[vertex] > min_height:
                continue
            around = values[neighbours[vertex, 0]]
            for other in range(1, 6):
                around = max(around, values[neighbours[vertex, other]])
            if around > values[vertex]:
                continue
            maps, frame = derivatives[vertex], frames[vertex]
            fu, fv = _inner(maps[1], odf), _inner(maps[2], odf)
            fuu, fvv, fuv = _inner(maps[3], odf), _inner(maps[4], odf), _inner(maps[5], odf)
            determinant = fuu * fvv - fuv * fuv
            if not (determinant > 0 and fuu < 0):
                continue  # a vertex on a ridge can top its neighbours
            du, dv = (fuv * fv - fvv * fu) / determinant, (fuv * fu - fuu * fv) / determinant
            trust = min(1.0, 0.15 / math.sqrt(du * du + dv * dv + 1e-30))
            top = added(vector_in(frame[0]), trust * du, vector_in(frame[1]))
            top = unit(added(top, trust * dv, vector_in(frame[2])))
            height = values[vertex] + 0.5 * trust * (fu * du + fv * dv)
            _insert(found[voxel], top, height, -0.5 * (fuu + fvv))


@inline
def _insert(peaks: Array, direction: Vector, height: float, sharpness: float) -> None:
    """Put a peak in the place of its twin, or else of the lowest, if it is higher; keep the order."""
    place = MAX_PEAKS - 1
    for peak in range(MAX_PEAKS):
        if abs(dot(vector_in(peaks[peak]), direction)) > SAME_PEAK:
            place = peak
            break
    if height <= peaks[place, 3]:
        return
    while place > 0 and peaks[place - 1, 3] < height:
        for column in range(5):
            peaks[place, column] = peaks[place - 1, column]
        place -= 1
    peaks[place, 0], peaks[place, 1], peaks[place, 2] = direction
    peaks[place, 3], peaks[place, 4] = height, sharpness


@inline
def nearest_fibre(fibres: Array, heading: Vector) -> tuple[int, Vector]:
    """Which of a voxel's (fibres, 4) is most nearly parallel to a heading, and its direction that way."""
    x, y, z = np.float32(heading[0]), np.float32(heading[1]), np.float32(heading[2])
    nearest, best = 0, np.float32(0)
    for fibre in range(MAX_PEAKS):  # a constant bound, so that the loop is unrolled
        if fibre < len(fibres):
            cosine = x * fibres[fibre, 0] + y * fibres[fibre, 1] + z * fibres[fibre, 2]
            nearer = abs(cosine) > abs(best)
            nearest += nearer * (fibre - nearest)
            best = cosine if nearer else best
    return nearest, scaled(vector_in(fibres[np.uint32(nearest)]), math.copysign(1.0, best))


@inline
def drawn_fibre(fibres: Array, chance: int) -> Vector:
    """One of a voxel's (fibres, 4), drawn in proportion to the last column by the low 20 random bits."""
    total = 0.0
    for fibre in range(len(fibres)):
        total += fibres[fibre, 3]
    mark = total * ((chance & 0xFFFFF) + 0.5) / 0x100000
    for fibre in range(len(fibres)):
        mark -= fibres[fibre, 3]
        if mark < 0:
            return unit(vector_in(fibres[fibre]))
    return NOWHERE


@inline
def start_on_fibre(fibres: Array, field: Field, seed: Vector, chance: int) -> Vector:
    """One of the fibres in a seed's voxel, drawn by height."""
    return drawn_fibre(fibres[row_at(field, seed)], chance)
