"""The brain in a diffusion scan, and the filters that find it."""

import numpy as np
from scipy import ndimage

from brainbraid.workflows.images import Array, Image


def brain_mask(image: Image) -> Array:
    """Find the brain in a mean weighted image, where scalp, eyes and fluid are dark.

    The coil's shading is divided out. Bright voxels are opened, to cut the bridges to the face, and the
    largest piece is closed and filled, to take in the ventricles. No contrast gives an empty mask.
    """
    smooth = ndimage.gaussian_filter(image.data, 1.5 / image.spacing)
    bright = smooth > _threshold(smooth)
    for _ in range(2 if bright.any() else 0):
        flat = smooth / local_mean(image.like(smooth), bright, 15.0)
        bright = flat > _threshold(flat)
    core = _largest_piece(shrink(bright, image.spacing, 5.0))
    mask = _largest_piece(bright & grow(core, image.spacing, 9.0))
    margin = np.ceil(7.0 / image.spacing).astype(int)
    padded = np.pad(mask, margin[:, None])
    closed = shrink(grow(padded, image.spacing, 6.0), image.spacing, 6.0)
    mask = closed[tuple(slice(side, -side) for side in margin)]
    # A slab may cut through the ventricles, which are then holes only within its slices.
    in_plane = ndimage.generate_binary_structure(2, 1)[:, :, None]
    return np.asarray(ndimage.binary_fill_holes(mask, in_plane))


def local_mean(image: Image, weights: Array, sigma: float) -> Array:
    """The weighted mean within a Gaussian of ``sigma`` mm, which far from any weight is the overall mean."""
    total, weight = image.data * weights, weights.astype(np.float32)
    overall = total.sum() / weight.sum()
    positions = [
        np.arange(count) * step / sigma for count, step in zip(image.shape, image.spacing, strict=True)
    ]
    kernels = [np.exp(-0.5 * np.minimum((x[:, None] - x) ** 2, 40)).astype(np.float32) for x in positions]
    total, weight = separable(total, kernels), separable(weight, kernels)
    floor = 1e-3 * weight.max()
    return np.asarray((total + floor * overall) / (weight + floor), dtype=np.float32)


def separable(values: Array, matrices: list[Array]) -> Array:
    """Multiply each axis of a volume by its own matrix."""
    for matrix in matrices:
        values = np.tensordot(values, matrix, (0, 1))
    return values


def grow(mask: Array, spacing: Array, distance: float) -> Array:
    """Add the voxels within ``distance`` mm of a mask."""
    # Squared distances, axis by axis. Looking no further than needed is much faster than scipy's transform.
    squares = np.where(mask, np.float32(0), np.float32(np.inf))
    for axis, step in enumerate(spacing):
        before, after = (np.moveaxis(values, axis, 0) for values in (squares.copy(), squares))
        for shift in range(1, int(distance / step) + 1):
            further = before + np.float32((shift * step) ** 2)
            np.minimum(after[shift:], further[:-shift], out=after[shift:])
            np.minimum(after[:-shift], further[shift:], out=after[:-shift])
    return np.asarray(squares <= np.float32(distance**2))


def shrink(mask: Array, spacing: Array, distance: float) -> Array:
    """Drop the voxels within ``distance`` mm of a mask's outside. The image's border is no outside."""
    return ~grow(~mask, spacing, distance)


def _largest_piece(mask: Array) -> Array:
    pieces, count = ndimage.label(mask)
    return np.asarray(pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()) if count else mask


def _threshold(values: Array) -> float:
    """A level a little under halfway between the mean of the background and that of the brain."""
    values = np.minimum(values[::2, ::2, ::2], np.percentile(values, 99.5))
    level = values.mean()
    for _ in range(20):
        if (above := values > level).all() or not above.any():
            return float("inf")
        dark, light = values[~above].mean(), values[above].mean()
        level = dark + 0.4 * (light - dark)
    return float(level)
