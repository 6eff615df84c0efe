"""Global tractography by a Hough transform over polynomial curves."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline, kernel
from brainbraid.workflows.diffusion.tracking.field import (
    Field,
    Matrix,
    Vector,
    applied,
    is_nowhere,
    moved,
    random_bits,
    row_at,
    scaled,
    unit,
    vector_in,
)
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, record, reverse
from brainbraid.workflows.diffusion.tracking.peaks import start_on_fibre
from brainbraid.workflows.diffusion.tracking.shells import harmonics
from brainbraid.workflows.images import Array
from brainbraid.workflows.threads import by_blocks

STRIDE = 2.0
"""The spacing, in mm, at which a curve is scored."""
BREAK_EVEN = 0.05
"""exp(-lambda): a stretch pays where FA times the ODF, as a share of one whole fibre's height, is more."""
FLOOR = 0.02
"""The least share that counts, so that the logarithm of an empty direction stays finite."""
GIVE_UP = 12.0
"""A curve is followed no further once its score, in nats times mm, is this far under its best."""

_LEVELS = 5
_CELLS = 16
_NAT = 16
"""Scores are tabulated in 1/16 nat."""

# Rows of the curves that are being followed. The six coefficients, in turns, come first.
_X, _Y, _Z, _SCORE, _BEST, _NUMBER = range(6, 12)

f32 = np.float32


class _Model(NamedTuple):
    scores: Array
    """(voxels, cells) int8: the integrand, by the direction's :func:`_cell`."""
    fibres: Array
    coarse: Array
    """(6, curves) coefficients: the grid that every seed starts with."""
    fine: Array
    """(6, curves): offsets to the neighbours at the first refinement."""


class _Room(NamedTuple):
    """One thread's working space."""

    centre: Array
    """(6,) the best coefficients so far."""
    curves: Array
    lookups: Array
    totals: Array


def prepare(models: LocalModels) -> Tracker:
    """Keep each seed's curve with the greatest integral of ``log(ODF * prior) + lambda`` (Aganj 2011).

    The two angles of a curve's tangent are quadratic in arc length, and its length to either side of the
    seed is free. The prior is FA, by which the seeds are spread too. The six coefficients are searched on a
    grid, and then on finer grids around the best. We use the fibre ODF where Aganj has the solid-angle
    one, and take the angles from a peak of the seed's ODF, not from the scanner's axes.
    """
    order, settings, fa = models.finest_order, models.settings, models.tensors.fa
    odfs = models.odfs(order)
    basis = harmonics(order, _cell_centres()).T.astype(f32) / f32(odfs.model.fibre_height)

    def tabulate(block: slice) -> Array:
        odf = np.maximum(odfs.coefficients[block] @ basis, f32(FLOOR))
        odf *= np.maximum(fa[block, None], f32(0.05)) / f32(BREAK_EVEN)
        return np.asarray(np.rint(_NAT * np.log(odf)).clip(-127, 127), np.int8)

    bends, twists = np.linspace(-0.06, 0.06, 7), np.linspace(-0.0012, 0.0012, 7)
    steps = np.array([0.1, bends[1] - bends[0], twists[1] - twists[0]] * 2)
    coarse = _grid([[0], bends, twists] * 2)
    fine = _grid([[0, -step, step] for step in 0.6 * steps])
    model = _Model(by_blocks(tabulate, len(fa), 1024), models.peaks(order).fibres, coarse, fine)
    seeds = settings.hough_seeds or math.ceil(settings.seeds / 20)
    facts = {"ODFOrder": order, "CurvesPerSeed": coarse.shape[1] + _LEVELS * fine.shape[1]}
    return Tracker(_trace, model, facts, seeds=seeds, seed_weights=fa, batch=64)


def _grid(axes: Sequence[Iterable[float]]) -> Array:
    """All combinations of coefficients given in radians, in turns."""
    return np.ascontiguousarray(np.array(list(itertools.product(*axes))).T / (2 * np.pi), f32)


def _cell_centres() -> Array:
    """The directions that :func:`_cell` numbers."""
    u, v = (np.indices((_CELLS, _CELLS)).reshape(2, -1) + 0.5) * 2 / _CELLS - 1
    x, y = (u + v) / 2, (u - v) / 2
    return np.column_stack([x, y, 1 - np.abs(x) - np.abs(y)])


@inline
def _cell(x: np.float32, y: np.float32, z: np.float32) -> np.float32:
    """Number an axis by where it meets the upper half of an octahedron, seen from above."""
    half = f32(_CELLS / 2)
    scale = (f32(0.9999) if z >= 0 else f32(-0.9999)) * half / (abs(x) + abs(y) + abs(z))
    return f32(f32(_CELLS) * np.floor(half + scale * (x + y)) + np.floor(half + scale * (x - y)))


@inline
def _sine(turns: np.float32) -> np.float32:
    """sin(2 pi turns) to 1e-3, in arithmetic that runs on vectors."""
    x = turns - f32(np.floor(turns + f32(0.5)))
    y = x * (f32(8) - f32(16) * abs(x))
    return y * (f32(0.775) + f32(0.225) * abs(y))


@inline
def _tangent(elevation: np.float32, azimuth: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    level = _sine(elevation + f32(0.25))
    return level * _sine(azimuth + f32(0.25)), level * _sine(azimuth), _sine(elevation)


@inline
def _frame(axis: Vector) -> Matrix:
    """A rotation that takes x to an axis."""
    x, y, z = axis
    u = unit((-y, x, 0.0) if abs(z) < 0.9 else (0.0, -z, y))
    return (x, u[0], y * u[2] - z * u[1]), (y, u[1], z * u[0] - x * u[2]), (z, u[2], x * u[1] - y * u[0])


@inline
def _times(row: Vector, x: np.float32, y: np.float32, z: np.float32) -> np.float32:
    return f32(row[0]) * x + f32(row[1]) * y + f32(row[2]) * z


@inline
def _extend(
    field: Field, frame: Matrix, room: _Room, alive: int, arc: np.float32, stride: np.float32
) -> None:
    """Move all living curves by a stride whose middle is at an arc length; note their voxels and cells."""
    c, lookups = room.curves, room.lookups
    nx, ny, nz = field.rows.shape
    for k in range(alive):
        a, b, e = _tangent(
            c[0, k] + arc * (c[1, k] + arc * c[2, k]), c[3, k] + arc * (c[4, k] + arc * c[5, k])
        )
        tx, ty, tz = _times(frame[0], a, b, e), _times(frame[1], a, b, e), _times(frame[2], a, b, e)
        lookups[0, k], lookups[1, k], lookups[2, k], lookups[3, k] = tx, ty, tz, _cell(tx, ty, tz)
    for axis in range(3):
        along, last = scaled(field.to_voxels[axis], np.float64(stride)), f32((nx, ny, nz)[axis] - 1)
        place, voxel = c[_X + axis], lookups[4 + axis]
        for k in range(alive):
            move = _times(along, lookups[0, k], lookups[1, k], lookups[2, k])
            # The grid's rim is outside the mask, so whatever lies beyond may be put on it.
            voxel[k] = min(max(np.floor(place[k] + f32(0.5) * move + f32(0.5)), f32(0)), last)
            place[k] += move


@inline
def _score_side(
    scores: Array,
    field: Field,
    frame: Matrix,
    seed: Vector,
    room: _Room,
    count: int,
    side: float,
    strides: int,
) -> int:
    """Add to each curve's total the best score of one of its sides. Returns the last stride to gain."""
    c, lookups, totals = room.curves, room.lookups, room.totals
    for k in range(count):
        c[_X, k], c[_Y, k], c[_Z, k] = seed
        c[_SCORE, k], c[_BEST, k], c[_NUMBER, k] = 0, 0, k
    alive, reach = count, 0
    for stride in range(strides):
        _extend(field, frame, room, alive, f32(side * STRIDE * (stride + 0.5)), f32(side * STRIDE))
        for k in range(alive - 1, -1, -1):
            row = field.rows[np.uint32(lookups[4, k]), np.uint32(lookups[5, k]), np.uint32(lookups[6, k])]
            score = c[_SCORE, k] + f32(scores[row, np.uint32(lookups[3, k])]) if row >= 0 else f32(-1e9)
            best = max(c[_BEST, k], score)
            reach = stride + 1 if score > c[_BEST, k] else reach
            c[_SCORE, k], c[_BEST, k] = score, best
            if score < best - f32(GIVE_UP * _NAT / STRIDE) or stride == strides - 1:
                totals[int(c[_NUMBER, k])] += best
                alive -= 1
                for entry in range(12):
                    c[entry, k] = c[entry, alive]
        if not alive:
            break
    return reach


@kernel
def _search(
    model: _Model,
    field: Field,
    seeds: Array,
    streams: Array,
    fewest: int,
    most: int,
    points: Array,
    counts: Array,
    room: _Room,
) -> None:
    centre, totals = room.centre, room.totals
    strides = int(most * field.step / STRIDE / 2)
    first = 0
    for number in range(len(seeds)):
        seed = vector_in(seeds[number])
        axis = start_on_fibre(model.fibres, field, seed, random_bits(streams[number], 0))
        if is_nowhere(axis):
            continue
        frame = _frame(axis)
        for term in range(6):
            centre[term] = 0
        record(field, seed, points[first])
        count = 1
        # The last level holds the winner alone, to measure and draw it.
        for level in range(_LEVELS + 2):
            offsets = model.fine if level else model.coarse
            scale = f32(0.6 ** max(level - 1, 0))
            size = offsets.shape[1] if level <= _LEVELS else 1
            for k in range(size):
                totals[k] = 0
            for half in range(2):
                for term in range(6):
                    for k in range(size):
                        room.curves[term, k] = centre[term] + scale * offsets[term, k]
                side = 1.0 - 2.0 * half
                reach = _score_side(model.scores, field, frame, seed, room, size, side, strides)
                if size == 1:
                    steps = min(math.ceil((reach + 0.5) * STRIDE / field.step), most + 1 - count)
                    count += _draw(
                        field, frame, seed, centre, side, points[first + count : first + count + steps]
                    )
                    if half == 0:
                        reverse(points, first, count)
            winner = 0
            for k in range(size):
                winner = k if totals[k] > totals[winner] else winner
            for term in range(6):
                centre[term] += scale * offsets[term, winner]
        if fewest <= count <= most:
            counts[number] = count
            first += count


@inline
def _draw(field: Field, frame: Matrix, position: Vector, c: Array, side: float, points: Array) -> int:
    """Fill the points with one side of a curve, up to its first outside the mask. Returns how many."""
    for step in range(len(points)):
        arc = f32(side * field.step * (step + 0.5))
        a, b, e = _tangent(c[0] + arc * (c[1] + arc * c[2]), c[3] + arc * (c[4] + arc * c[5]))
        direction = unit(applied(frame, (np.float64(a), np.float64(b), np.float64(e))))
        position = moved(field, position, side * field.step, direction)
        record(field, position, points[step])
        if row_at(field, position) < 0:
            return step + 1
    return len(points)


def _trace(
    model: _Model,
    field: Field,
    seeds: Array,
    streams: Array,
    fewest: int,
    most: int,
    points: Array,
    counts: Array,
) -> None:
    size = max(model.coarse.shape[1], model.fine.shape[1])
    room = _Room(np.empty(6, f32), np.empty((12, size), f32), np.empty((7, size), f32), np.empty(size, f32))
    _search(model, field, seeds, streams, fewest, most, points, counts, room)
