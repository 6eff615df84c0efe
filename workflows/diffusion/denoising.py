"""Marchenko-Pastur PCA denoising."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.linalg import lapack

from brainbraid.workflows.diffusion.masking import grow
from brainbraid.workflows.diffusion.runs import Run
from brainbraid.workflows.diffusion.series import empty_series
from brainbraid.workflows.images import Array
from brainbraid.workflows.products import Product
from brainbraid.workflows.threads import each, one_blas_thread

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
    centres = wanted[np.ix_(*(start + width // 2 for start, width in zip(starts, sides, strict=True)))]

    def clean(column: Array) -> tuple[tuple[slice, ...], Array, Array]:
        """Sum the patches of one column along z, laid out so that each is one piece of memory."""
        x, y, heights = starts[0][column[0]], starts[1][column[1]], starts[2][centres[tuple(column)]]
        box = np.s_[x : x + sides[0], y : y + sides[1], heights[0] : heights[-1] + sides[2]]
        values = np.ascontiguousarray(data[box].transpose(2, 0, 1, 3), np.float32)
        layers = [slice(z, z + sides[2]) for z in heights - heights[0]]
        total, tallies = np.zeros_like(values), np.zeros((len(values), 2), np.float32)
        for layer in layers:
            patch, weight, variance = _project(values[layer].reshape(-1, n))
            total[layer] += weight * patch.reshape(values[layer].shape)
            tallies[layer] += weight, weight * variance
        return box, np.ascontiguousarray(total.transpose(3, 1, 2, 0)), tallies

    total, sums = np.moveaxis(empty_series(shape, n), 3, 0), np.zeros((*shape, 2), np.float32)
    for box, values, tallies in each(clean, np.argwhere(centres.any(axis=2))):
        total[:, *box] += values
        sums[box] += tallies
    missed = sums[..., 0] == 0
    weights = sums[..., 0] + missed

    def average(row: int) -> None:
        np.maximum(total[row] / weights, 0, out=total[row])
        np.copyto(total[row], data[..., row], where=missed)

    list(each(average, range(n)))
    return np.moveaxis(total, 0, 3), np.sqrt(sums[..., 1] / weights)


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
                ratios.append(np.median(data[..., run.gradients.reference][mask]) / level)
            run = replace(run.with_data(data, folder / f"run{index}"), noise=level or None)
            del data  # before the next run's is made
        done.append(run)
    short = sum(len(run.gradients) < MIN_VOLUMES for run in runs)
    fact = "MP-PCA" if short < len(runs) else "none"
    if short:
        fact += f"; {short} of {len(runs)} runs have under {MIN_VOLUMES} volumes, too few for MP-PCA"
    metrics = {"b0_snr": float(np.mean(ratios))} if ratios else {}
    return tuple(done), Product(facts={"Denoising": fact}, metrics=metrics)


def _project(patch: Array) -> tuple[Array, float, float]:
    """Denoise (voxel, volume) values. Returns them, their weight and the variance of the noise.

    All eigenvalues are needed, but only the few vectors that hold signal. So we take LAPACK's steps one by
    one, which at 200 volumes costs a quarter of a full decomposition.
    """
    voxels, n = patch.shape
    mean = patch.mean(axis=0)
    centred = patch - mean
    covariance = centred.T @ centred
    # On this scale no step overflows, whatever the units of the scan.
    scale = float(covariance.trace()) or 1.0
    reflectors, diagonal, beside, factors, _ = lapack.ssytrd(covariance.T / scale, lower=1, lwork=32 * n)
    values = lapack.ssterf(diagonal, beside)[0]
    spectrum = np.maximum(values[-min(n, voxels - 1) :], 0)
    counts = np.arange(1, len(spectrum) + 1)
    variances = spectrum.cumsum() / counts
    fits = spectrum - spectrum[0] <= 4 * np.sqrt(counts / voxels) * variances
    variance = variances[fits][-1]
    signal = values[values > max((1 + math.sqrt(n / voxels)) ** 2 * variance, 1e-9)]
    if not len(signal):
        return np.broadcast_to(mean, patch.shape), 1.0, variance * scale / voxels
    basis = lapack.sstein(diagonal, beside, signal, np.ones(n, np.int32), np.full(n, n, np.int32))[0]
    basis[1:] = lapack.sormqr("L", "N", reflectors[1:, :-1], factors, basis[1:], n)[0]
    return centred @ basis @ basis.T + mean, 1 / (1 + len(signal)), variance * scale / voxels
