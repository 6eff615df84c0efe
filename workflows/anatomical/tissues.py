"""Bias correction and tissue classes of a T1w.

The bias field and a mixture of three Gaussians are fitted in turn under the template's priors (Van Leemput
et al. 1999). The image is then put on the *tissue scale*, where CSF is 0, grey matter 1 and white matter 2,
and a value between two of them is their mixture in the voxel.
"""

from functools import cache

import numpy as np

from brainbraid.workflows import atlas
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration.grids import convolve, shrink, smooth
from brainbraid.workflows.registration.transform import Transform, resample
from brainbraid.workflows.scans import ScanError

_BIAS_SMOOTHING = 14.0
"""The sigma, in mm, of the local means that make the bias field."""
_TEMPLATE_LEVELS = (0.3, 0.65, 0.87)


def fit_bias(image: Image, mask: Array, to_template: Transform) -> tuple[Image, Array]:
    """Give the smooth field to divide by, and the levels of CSF, grey and white matter after dividing."""
    thinned = tuple(slice(None, None, int(step)) for step in np.maximum(2.4 // image.spacing, 1))
    grid = image.crop(thinned)
    inside = mask[thinned] & (grid.data > 0)
    raw = grid.data[inside]
    priors = np.ascontiguousarray(resample(_coarse_priors(), grid, to_template).data[inside].T)
    # Atrophy puts CSF anywhere, and the template's gyri are not this person's.
    classes = priors + np.float32(0.1)
    field = _local_mean(grid, inside, np.log(raw), priors[2] ** 2 + 0.05 * priors[1])
    means: Array
    spreads: Array
    for round_ in range(10):
        values = raw / np.exp(resample(field, grid, extend=True).data[inside])
        if round_ == 0:
            means, spreads = np.percentile(values, [4, 40, 85]), np.array([0.15, 0.12, 0.08])
        for _ in range(3):
            z = (values - means[:, None].astype(np.float32)) / spreads[:, None].astype(np.float32)
            shares = classes * np.exp(-0.5 * z**2) / spreads[:, None].astype(np.float32) + np.float32(1e-12)
            shares /= shares.sum(axis=0) + np.float32(1e-3)
            sizes = shares.sum(axis=1)
            means = (shares * values).sum(axis=1) / sizes
            spreads = np.sqrt((shares * (values - means[:, None]) ** 2).sum(axis=1) / sizes) + 0.003
        # Grey matter has little say: it darkens where it thins, which must not pass for shading.
        weights = shares[1:] * np.array([[0.1], [1.0]], np.float32)
        expected = (weights * np.log(means[1:, None])).sum(axis=0) / weights.sum(axis=0)
        field = _local_mean(grid, inside, np.log(raw) - expected, weights.sum(axis=0))
    values = raw / np.exp(resample(field, grid, extend=True).data[inside])
    return field.like(np.exp(field.data)), _levels(values, priors, means)


def tissue_scale(values: Array, levels: Array | tuple[float, ...]) -> Array:
    """Map corrected intensities to the tissue scale, which goes on to 2.5 for the brightest voxels."""
    fluid, grey, white = (np.float32(level) for level in levels)
    scale = 1 + (values - grey) / np.where(values < grey, grey - fluid, white - grey)
    return np.asarray(np.clip(scale, 0, 2.5))


def denoise(values: Array, white: Array) -> Array:
    """Pull each voxel towards its neighbours' mean as far as noise explains their spread (Lee 1980).

    The noise is measured where ``white`` marks the white matter.
    """
    window = [np.array([1.0, 2.0, 1.0])] * 3
    mean = convolve(values, window)
    variance = np.maximum(convolve(values**2, window) - mean**2, 1e-9)
    noise = np.percentile(variance[white], 20)
    return np.asarray(mean + np.maximum(1 - noise / variance, 0) * (values - mean), np.float32)


def fractions(scale: Array) -> Array:
    """Give the shares of CSF, grey and white matter, on a new last axis."""
    fluid, white = np.clip(1 - scale, 0, 1), np.clip(scale - 1, 0, 1)
    return np.stack([fluid, 1 - fluid - white, white], axis=-1)


@cache
def template_scale() -> Image:
    """The template on the tissue scale, where the CSF about the brain is as dark as the background."""
    template = atlas.template()
    template = template.crop(template.box_around(template.data > 0, 10))
    return template.like(tissue_scale(template.data, _TEMPLATE_LEVELS))


@cache
def _coarse_priors() -> Image:
    return shrink(atlas.tissue_priors(), 2)


def _local_mean(grid: Image, inside: Array, values: Array, weights: Array) -> Image:
    """Smooth weighted values. A second pass over the residue restores the slopes at the brain's edge."""
    sums = np.zeros((*grid.shape, 2), np.float32)
    sums[inside] = np.column_stack([values * weights, weights])
    cells = shrink(grid.like(sums), 6)
    total, weight = cells.data[..., 0], cells.data[..., 1]
    mass = smooth(cells.like(weight), _BIAS_SMOOTHING).data + 1e-4
    field = np.full(cells.shape, total.sum() / weight.sum(), np.float32)
    for _ in range(2):
        field += smooth(cells.like(total - weight * field), _BIAS_SMOOTHING).data / mass
    return cells.like(field)


def _levels(values: Array, priors: Array, means: Array) -> Array:
    """Estimate the pure tissues, as mixed voxels drag the mixture's means towards each other."""
    fluid, grey, white = means
    for _ in range(5):
        low, high = (fluid + grey) / 2, (grey + white) / 2
        groups = (
            values[values < low],
            values[(values >= low) & (values < high) & (priors[1] > 0.4)],
            values[(values >= high) & (priors[2] > 0.4)],
        )
        if min(group.size for group in groups) < 50:
            raise ScanError("No CSF, grey and white matter can be told apart. Is this a T1w of a brain?")
        fluid, grey, white = (np.percentile(g, q) for g, q in zip(groups, (25, 50, 55), strict=True))
    return np.array([fluid, grey, white])
