"""The peaks of an order-4 fibre ODF, separated by low-rank decomposition (Schultz and Seidel 2008).

At order 4 the lobes of fibres that cross at under 55 degrees or so merge into one maximum, which points
along neither. The coefficients still tell them apart: the ODF is written as a constant plus up to three
order-4 lobes. Schultz and Seidel minimise the misfit to the ODF; we minimise it to the signal, where the
noise is white, and so can accept a further lobe only if it explains more than noise would.
"""

import numpy as np
from dipy.data import small_sphere

from brainbraid.workflows.diffusion.compiled import kernel
from brainbraid.workflows.diffusion.tracking.cholesky import solve_packed
from brainbraid.workflows.diffusion.tracking.peaks import MAX_PEAKS, SAME_PEAK
from brainbraid.workflows.diffusion.tracking.shells import Shell
from brainbraid.workflows.images import Array
from brainbraid.workflows.threads import by_blocks

MIN_WEIGHT = 0.1
"""The least weight of a lobe; one whole fibre has 1."""
MAX_SHARE = 1.5
"""How much of a voxel's mean signal its lobes may claim. Some fibres are sharper than the response."""
EVIDENCE = 11.3
"""The gain, in noise variances, that earns a further lobe: chi-squared for three parameters at 1%."""

_ROUNDS = (3, 10, 10)

f32 = np.float32


def separate_peaks(shell: Shell, response: Array, noise: float) -> Array:
    """The (voxels, ``MAX_PEAKS``, 4) unit directions and weights of the lobes; absent ones are zero."""
    legendre = np.zeros(5)
    legendre[::2] = response * np.sqrt(np.array([1, 5, 9]) / (4 * np.pi))
    # Up to a constant, a lobe's signal is a quadratic in the squared cosine.
    _, _, second, _, fourth = np.polynomial.Legendre(legendre).convert(kind=np.polynomial.Polynomial).coef
    shape = f32(second), f32(fourth)
    directions = np.ascontiguousarray(shell.gradients.bvecs, f32)
    squares = (small_sphere.vertices @ directions.T) ** 2
    candidates = squares * (second + fourth * squares)
    candidates -= candidates.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(candidates, axis=1)
    candidates = (candidates / lengths[:, None]).astype(f32)

    def separate(block: slice) -> Array:
        signal = np.ascontiguousarray(shell.attenuation[block].T)
        variance = (noise / shell.reference[block]) ** 2 + 0.002**2
        peaks = np.zeros((len(variance), MAX_PEAKS, 4), f32)
        voxels = np.arange(len(variance))
        mean = signal.mean(axis=0)
        parameters = mean[None]
        residuals = signal - parameters
        for count, rounds in enumerate(_ROUNDS, 1):
            overlaps = residuals.T @ candidates.T
            best = overlaps.argmax(axis=1)
            weight = np.maximum(overlaps[np.arange(len(best)), best] / lengths[best], 1e-4)
            lobe = small_sphere.vertices.T.take(best, axis=1) * np.sqrt(weight)
            parameters = np.vstack([parameters, lobe], dtype=f32)
            before = (residuals**2).sum(axis=0)
            parameters, residuals = _fit(directions, shape, signal.take(voxels, axis=1), parameters, rounds)

            lobes = parameters[1:].T.reshape(-1, count, 3)
            weights = (lobes**2).sum(axis=2, keepdims=True)
            axes = lobes / np.sqrt(weights + 1e-20)
            after = (residuals**2).sum(axis=0)
            # Ever larger lobes over a negative constant could imitate any noise.
            possible = legendre[0] * weights.sum(axis=(1, 2)) <= MAX_SHARE * mean[voxels]
            earned = (possible & (before - after > EVIDENCE * variance[voxels])) | (count == 1)
            apart = (np.abs(np.triu(axes @ axes.transpose(0, 2, 1), 1)) < SAME_PEAK).all(axis=(1, 2))
            found = np.concatenate([axes, weights], axis=2) * (weights >= MIN_WEIGHT)
            peaks[voxels[earned & apart], :count] = found[earned & apart]
            voxels = voxels[earned]
            parameters, residuals = parameters.compress(earned, axis=1), residuals.compress(earned, axis=1)
        return peaks

    return by_blocks(separate, len(shell.reference), 2048)


def _fit(
    directions: Array, shape: tuple[np.float32, np.float32], signal: Array, parameters: Array, rounds: int
) -> tuple[Array, Array]:
    """Levenberg-Marquardt on the constant and, for each lobe, its axis times the root of its weight."""
    size, voxels = parameters.shape
    diagonal = np.arange(size) * (np.arange(size) + 3) // 2
    normal, step = np.empty((diagonal[-1] + 1, voxels), f32), np.empty((size, voxels), f32)
    slopes, residuals, tried = np.empty((size, voxels), f32), np.empty_like(signal), np.empty_like(signal)
    damping = np.full(voxels, 0.01, f32)
    for _ in range(rounds):
        normal[:], step[:] = 0, 0
        _linearise(directions, shape, signal, parameters, residuals, True, slopes, normal, step)
        normal[diagonal[1:]] += damping * normal[diagonal[1:]].mean(axis=0) + f32(1e-5)
        solve_packed(normal, step)
        trial = parameters + step
        _linearise(directions, shape, signal, trial, tried, False, slopes, normal, step)
        better = np.einsum("nv,nv->v", tried, tried) < np.einsum("nv,nv->v", residuals, residuals)
        parameters = np.where(better, trial, parameters)
        damping *= np.where(better, f32(0.25), f32(8))
    _linearise(directions, shape, signal, parameters, residuals, False, slopes, normal, step)
    return parameters, residuals


@kernel
def _linearise(
    directions: Array,
    shape: tuple[np.float32, np.float32],
    signal: Array,
    parameters: Array,
    residuals: Array,
    accumulate: bool,
    slopes: Array,
    normal: Array,
    gradient: Array,
) -> None:
    """Find the residuals and, if asked, add to the normal equations. Voxels are on the last axes."""
    second, fourth = shape
    size, voxels = parameters.shape
    for volume in range(len(directions)):
        gx, gy, gz = directions[volume, 0], directions[volume, 1], directions[volume, 2]
        residual = residuals[volume]
        for v in range(voxels):
            residual[v] = signal[volume, v] - parameters[0, v]
            slopes[0, v] = 1
        for row in range(1, size, 3):
            x, y, z = parameters[row], parameters[row + 1], parameters[row + 2]
            dx, dy, dz = slopes[row], slopes[row + 1], slopes[row + 2]
            for v in range(voxels):
                along = gx * x[v] + gy * y[v] + gz * z[v]
                square = along * along / (x[v] * x[v] + y[v] * y[v] + z[v] * z[v] + f32(1e-9))
                residual[v] -= along * along * (second + fourth * square)
                a, b = f32(2) * along * (second + f32(2) * fourth * square), f32(2) * fourth * square * square
                dx[v], dy[v], dz[v] = a * gx - b * x[v], a * gy - b * y[v], a * gz - b * z[v]
        if accumulate:
            for i in range(size):
                slope, total = slopes[i], gradient[i]
                for v in range(voxels):
                    total[v] += slope[v] * residual[v]
                for j in range(i + 1):
                    other, entry = slopes[j], normal[i * (i + 1) // 2 + j]
                    for v in range(voxels):
                        entry[v] += slope[v] * other[v]
