"""Cortical thickness as the least line integral of the grey-matter share (after Aganj et al. 2009).

Integrating shares measures to a fraction of a voxel. Aganj et al. take the least integral over all lines
through a voxel; we take it over five rays from each point of the white surface, and end a ray in the
middle of a closed sulcus.

The shares are first brought to a 1 mm grid by filling k-space. Linear interpolation between larger voxels
would flatten thin blades of white matter and narrow sulci, and the cortex would seem thicker.
"""

import numpy as np
from nibabel.affines import apply_affine

from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration.grids import reimage, sample, smooth
from brainbraid.workflows.registration.transform import resample_labels
from brainbraid.workflows.threads import by_blocks

_GRID = 1.0
_STEP = 0.25
_LENGTH = 9.0
"""In mm: enough to cross both banks of a closed sulcus."""
_MOST_RAYS = 120_000


def mean_thickness(tissues: Image, parcels: Array, size: int) -> Array:
    """Give the mean thickness in mm over the white surface, for labels below ``size``; NaN for an absent one.

    ``tissues`` holds the shares of CSF, grey and white matter, and ``parcels`` labels the cortex.
    """
    scale = reimage(tissues.like(tissues.data[..., 1] + 2 * tissues.data[..., 2]), np.full(3, _GRID))
    parcels = resample_labels(tissues.like(parcels), scale).data
    white = scale.like(np.clip(scale.data - 1, 0, 1))
    grey = np.maximum(1 - np.abs(scale.data - 1), 0) * (parcels > 0)
    points, labels = _white_surface(white, parcels)
    soft = smooth(white, 0.8 * _GRID)
    normals = np.stack(
        [sample(soft, points - d) - sample(soft, points + d) for d in 0.5 * np.eye(3)], axis=-1
    )
    cortex = scale.like(np.stack([grey, white.data], axis=-1))
    behind = round(1.25 * _GRID / _STEP)
    depths = np.arange(-behind, _LENGTH / _STEP, dtype=np.float32) * _STEP

    def least(rays: slice) -> Array:
        profiles = (sample(cortex, points[rays] + depths[:, None, None] * way) for way in _fan(normals[rays]))
        return np.asarray(np.fmin.reduce([_integrate(own[..., 0], own[..., 1], behind) for own in profiles]))

    thickness = by_blocks(least, len(points), 2048) if len(points) else np.empty(0)
    found = np.isfinite(thickness)
    counts = np.bincount(labels[found], minlength=size)
    return np.asarray(np.bincount(labels[found], thickness[found], size) / np.where(counts, counts, np.nan))


def _fan(normals: Array) -> list[Array]:
    """Give each normal, and four directions tilted from it by 30 degrees, as unit vectors."""

    def unit(vectors: Array) -> Array:
        return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9), np.float32)

    normals = unit(normals)
    first = unit(np.cross(normals, np.eye(3)[np.abs(normals).argmin(axis=1)]))
    second = np.cross(normals, first)
    return [normals, *(unit(normals + 3**-0.5 * side) for side in (first, -first, second, -second))]


def _white_surface(white: Image, parcels: Array) -> tuple[Array, Array]:
    """Find where the white share crosses a half between two voxels: points and their labels."""
    inside = white.data >= 0.5
    points, labels = [], []
    for axis, step in enumerate(np.eye(3, dtype=int)):
        first = np.argwhere(np.diff(inside, axis=axis))
        a, b = white.data[tuple(first.T)], white.data[tuple((first + step).T)]
        points.append(first + ((a - 0.5) / (a - b))[:, None] * step)
        labels.append(parcels[tuple((first + (a >= 0.5)[:, None] * step).T)])
    label = np.concatenate(labels).astype(np.intp)
    kept = np.flatnonzero(label)
    kept = kept[:: len(kept) // _MOST_RAYS + 1]
    world = apply_affine(white.affine, np.concatenate(points)[kept]).astype(np.float32)
    return world, label[kept]


def _integrate(grey: Array, white: Array, surface: int) -> Array:
    """Sum each ray (a column; row ``surface`` is the white surface) up to the middle of its sulcus.

    The middle is the first dip towards CSF or, where the banks touch, halfway to the next white matter.
    A ray that shows neither ran along the cortex, and gives NaN.
    """
    brightness = grey + 2 * white
    rows = np.arange(len(grey))[:, None]
    # Behind a thin blade of white matter lies another bank's cortex.
    grey = grey * (rows >= brightness[: surface + 1].argmax(axis=0))
    outer = brightness[surface:]
    lowest = np.minimum.accumulate(outer, axis=0)
    turned = (outer > lowest + 0.1) & ((lowest < 0.85) | (outer >= 1.5))
    stop = np.where(turned.any(axis=0), turned.argmax(axis=0), len(outer))
    before = np.where(rows[: len(outer)] < stop, outer, np.inf)
    dipped = before.min(axis=0) < 0.85
    end = surface + np.where(dipped, before.argmin(axis=0), stop / 2)
    thickness = (grey * np.clip(end - rows + 0.5, 0, 1)).sum(axis=0) * _STEP
    return np.where(dipped | (stop < len(outer)), thickness, np.nan)
