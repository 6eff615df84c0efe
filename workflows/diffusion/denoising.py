"""Marchenko-Pastur PCA denoising."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from brainbraid.workflows.diffusion.masking import grow
from brainbraid.workflows.diffusion.runs import Run
from brainbraid.workflows.diffusion.threads import each, one_blas_thread
from brainbraid.workflows.images import Array
from brainbraid.workflows.products import Product

MIN_VOLUMES = 10
"""With fewer, too few eigenvalues are pure noise to tell its level."""


def denoise(data: Array, mask: Array, *, stride: int | None = None) -> tuple[Array, Array]:
    """Remove from each patch the principal components whose eigenvalues pure noise explains.

    The noise level comes from the Marchenko-Pastur law (Veraart et al. 2016), and the threshold and the
    averaging of overlapping patches from Manjon et al. 2013, as in dipy's ``mppca``. A patch is the
    smallest cube, of five voxels a side or more, that has more voxels than the scan has volumes.
    Our departure: patches overlap by half, not by all but one voxel; ``stride=1`` gives dipy's result.

    Returns the (x, y, z, volume) data, unchanged away from the mask, and the noise's standard deviation.
    """
    shape, n = data.shape[:3], data.shape[3]
    side = 5
    while side**3 <= n:
        side += 2
    sides = tuple(min(side, length) for length in shape)
    wanted = ndimage.maximum_filter(mask, sides)
    starts = [
        np.unique([*range(0, length - width, stride or side // 2 + 1), length - width])
        for length, width in zip(shape, sides, strict=True)
    ]
    corners = np.stack(np.meshgrid(*starts, indexing="ij"), axis=-1).reshape(-1, 3)
    corners = corners[wanted[tuple((corners + np.array(sides) // 2).T)]]
    data = np.array(data, dtype=np.float32, order="C")
    windows = sliding_window_view(data, (*sides, n))

    def clean(batch: Array) -> tuple[Array, Array, Array]:
        return _project(windows[tuple(batch.T)].reshape(len(batch), -1, n))

    total, weights, variances = np.zeros_like(data), np.zeros(shape, "f4"), np.zeros(shape, "f4")
    batches = np.array_split(corners, 1 + len(corners) * side**3 * n // 500_000)
    # A few batches at a time, so that finished patches do not pile up in memory.
    for first in range(0, len(batches), 32):
        some = batches[first : first + 32]
        for batch, cleaned in zip(some, each(clean, some), strict=True):
            for corner, patch, weight, variance in zip(batch.tolist(), *cleaned, strict=True):
                box = tuple(slice(start, start + width) for start, width in zip(corner, sides, strict=True))
                total[box] += patch.reshape(*sides, n)
                weights[box] += weight
                variances[box] += weight * variance
    reached = weights > 0
    data[reached] = np.maximum(total[reached] / weights[reached, None], 0)
    return data, np.sqrt(variances / np.where(reached, weights, 1))


@one_blas_thread()
def denoise_runs(runs: tuple[Run, ...], correct: bool, folder: Path) -> tuple[tuple[Run, ...], Product]:
    """Denoise each run by itself, before any interpolation has correlated its noise."""
    if not correct:
        return runs, Product(facts={"Denoising": "none"})
    done, ratios = [], []
    for index, run in enumerate(runs):
        if len(run.gradients) >= MIN_VOLUMES:
            image, mask = run.image(), run.mask()
            data, noise = denoise(image.data, grow(mask, image.spacing, 4.0))
            level = float(np.median(noise[mask]))
            if run.gradients.reference.any() and level > 0:
                ratios.append(np.median(data[mask][:, run.gradients.reference]) / level)
            run = replace(run.with_data(data, folder / f"run{index}.npy"), noise=level or None)
        done.append(run)
    short = sum(len(run.gradients) < MIN_VOLUMES for run in runs)
    fact = "MP-PCA" if short < len(runs) else "none"
    if short:
        fact += f"; {short} of {len(runs)} runs have under {MIN_VOLUMES} volumes, too few for MP-PCA"
    metrics = {"b0_snr": float(np.mean(ratios))} if ratios else {}
    return tuple(done), Product(facts={"Denoising": fact}, metrics=metrics)


def _project(patches: Array) -> tuple[Array, Array, Array]:
    """Denoise (patch, voxel, volume) values. Returns them times their weights, the weights and variances."""
    _, voxels, n = patches.shape
    means = patches.mean(axis=1, keepdims=True)
    centred = patches - means
    values, vectors = np.linalg.eigh(centred.transpose(0, 2, 1) @ centred / voxels)
    spectrum = np.maximum(values[:, -min(n, voxels - 1) :], 0)
    counts = np.arange(1, spectrum.shape[1] + 1)
    variances = spectrum.cumsum(axis=1) / counts
    fits = spectrum - spectrum[:, :1] <= 4 * np.sqrt(counts / voxels) * variances
    variance = variances[np.arange(len(patches)), (fits * counts).argmax(axis=1)]
    signal = values >= (1 + np.sqrt(n / voxels)) ** 2 * variance[:, None]
    basis = vectors * signal[:, None, :]
    weights = (1 / (1 + signal.sum(axis=1))).astype(np.float32)
    cleaned = centred @ (basis @ basis.transpose(0, 2, 1)) + means
    return cleaned * weights[:, None, None], weights, variance
