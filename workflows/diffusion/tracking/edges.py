"""Regions, and counting the streamlines that link them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from brainbraid.workflows.diffusion.compiled import inline, kernel
from brainbraid.workflows.diffusion.tracking.field import (
    Matrix,
    Vector,
    added,
    applied,
    as_matrix,
    as_vector,
    dot,
    vector_in,
)
from brainbraid.workflows.diffusion.tracking.settings import TrackingSettings
from brainbraid.workflows.images import Array, Image


@dataclass(frozen=True, eq=False)
class Parcellation:
    """The regions of a network."""

    labels: Image
    """Whole numbers, on any grid in the scan's world space. A label without a name is background."""
    names: Mapping[int, str | int]
    """The name of each label, in the order of the matrix. A label need not occur in the image."""


class EdgeCounter:
    """Turns streamlines into a matrix over the regions of a parcellation.

    A region with no voxel in the ``scanned`` mask was not measured: its row and column are NaN.
    """

    def __init__(self, parcellation: Parcellation, scanned: Image, settings: TrackingSettings) -> None:
        labels = parcellation.labels
        self.names = list(parcellation.names.values())
        self._through = settings.edges == "through"
        self._radius = float(settings.end_radius)
        # Regions are numbered from 1 in the order of the matrix.
        numbers = pd.Index(list(parcellation.names)).get_indexer(labels.data.ravel()) + 1
        self._regions = numbers.astype(np.int16).reshape(labels.shape)
        inverse = np.linalg.inv(labels.affine)
        self._grid = (as_matrix(inverse), as_vector(inverse[:3, 3]), as_matrix(labels.affine))
        self._search = _search_order(labels, self._radius)
        to_scan = np.linalg.solve(scanned.affine, labels.affine)
        inside = ndimage.affine_transform(
            scanned.data, to_scan, output_shape=labels.shape, order=0, mode="grid-constant"
        )
        self.measured = np.bincount(self._regions[inside], minlength=len(self.names) + 1)[1:] > 0

    def count(self, points: Array, counts: Array) -> Array:
        """Count streamlines, given as runs of float32 points in world mm, once for each pair they link."""
        size = len(self.names) + 1
        links = np.zeros((size, size), np.int32)
        if self._through:
            seen, visited = np.full(size, -1), np.empty(size, np.int64)
            _count_through(points, counts, self._regions, self._grid, seen, visited, links)
        else:
            _count_ends(points, counts, self._regions, self._grid, *self._search, self._radius, links)
        return links[1:, 1:]

    def shares(self, links: Array, streamlines: int) -> pd.DataFrame:
        """The symmetric matrix of shares, from the sum of what :meth:`count` gave."""
        matrix = (links + links.T) / streamlines
        np.fill_diagonal(matrix, 0)
        matrix[~self.measured] = matrix[:, ~self.measured] = np.nan
        return pd.DataFrame(matrix, index=self.names, columns=self.names)


_Grid = tuple[Matrix, Vector, Matrix]
"""World to voxels as a matrix and a shift, and voxels to mm."""


def _search_order(labels: Image, radius: float) -> tuple[Array, Array]:
    """Voxel offsets, nearest first, and the least distance of each from any point in the middle voxel."""
    slack = np.linalg.norm(np.abs(labels.affine[:3, :3]).sum(axis=1)) / 2
    reach = np.ceil(radius / labels.spacing + 0.5).astype(int)
    offsets = np.indices(2 * reach + 1).reshape(3, -1).T - reach
    least = np.linalg.norm(offsets @ labels.affine[:3, :3].T, axis=1) - slack
    order = np.argsort(least, kind="stable")
    return np.ascontiguousarray(offsets[order], float), least[order]


@inline
def _region_at(regions: Array, voxel: Vector) -> int:
    x, y, z = voxel[0] + 0.5, voxel[1] + 0.5, voxel[2] + 0.5
    nx, ny, nz = regions.shape
    if (x >= 0.0) & (y >= 0.0) & (z >= 0.0) & (x < nx) & (y < ny) & (z < nz):
        return int(regions[int(x), int(y), int(z)])
    return 0


@inline
def _voxel_of(point: Array, grid: _Grid) -> Vector:
    return added(grid[1], 1.0, applied(grid[0], vector_in(point)))


@kernel
def _count_through(
    points: Array, counts: Array, regions: Array, grid: _Grid, seen: Array, visited: Array, links: Array
) -> None:
    first = 0
    for streamline in range(len(counts)):
        found = 0
        seen[0] = streamline
        for point in range(first, first + counts[streamline]):
            region = _region_at(regions, _voxel_of(points[point], grid))
            if seen[region] != streamline:
                seen[region] = streamline
                for earlier in range(found):
                    links[visited[earlier], region] += 1
                visited[found] = region
                found += 1
        first += counts[streamline]


@inline
def _nearest_region(
    point: Array, regions: Array, grid: _Grid, offsets: Array, least: Array, radius: float
) -> int:
    voxel = _voxel_of(point, grid)
    nearest = _region_at(regions, voxel)
    if nearest:
        return nearest
    middle = (np.floor(voxel[0] + 0.5), np.floor(voxel[1] + 0.5), np.floor(voxel[2] + 0.5))
    for index in range(len(offsets)):
        if least[index] >= radius:
            break
        other = added(middle, 1.0, vector_in(offsets[index]))
        region = _region_at(regions, other)
        if region:
            gap = applied(grid[2], added(other, -1.0, voxel))
            distance = np.sqrt(dot(gap, gap))
            if distance < radius:
                nearest, radius = region, distance
    return nearest


@kernel
def _count_ends(
    points: Array,
    counts: Array,
    regions: Array,
    grid: _Grid,
    offsets: Array,
    least: Array,
    radius: float,
    links: Array,
) -> None:
    first = 0
    for count in counts:
        head = _nearest_region(points[first], regions, grid, offsets, least, radius)
        tail = _nearest_region(points[first + count - 1], regions, grid, offsets, least, radius)
        links[head, tail] += 1
        first += count
