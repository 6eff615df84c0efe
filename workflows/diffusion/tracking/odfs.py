"""Fibre orientation distributions by constrained spherical deconvolution (Tournier 2007)."""

import math
from dataclasses import dataclass

import numpy as np
from dipy.data import small_sphere
from dipy.reconst.shm import sph_harm_ind_list

from brainbraid.workflows.diffusion.tracking.cholesky import solve_packed
from brainbraid.workflows.diffusion.tracking.shells import Shell, harmonics
from brainbraid.workflows.diffusion.tracking.tensors import Tensors
from brainbraid.workflows.images import Array
from brainbraid.workflows.threads import by_blocks

_TAU = 0.1
"""An amplitude under this share of the mean is penalised."""
_ROUNDS = 50


def estimate_response(shell: Shell, tensors: Tensors, order: int) -> Array:
    """The attenuation by one fibre along z, as the zonal harmonics of degrees 0, 2, ... ``order``.

    It is fitted to the twentieth of the voxels with the highest FA, each turned to its principal direction,
    and then again to the fifth of these that follow the fit most closely. That leaves out the brain's rim,
    where noise and misalignment give a high FA too.
    """
    single = np.argsort(tensors.fa, kind="stable")[int(0.95 * len(tensors.fa)) :]
    single = single[:: len(single) // 10_000 + 1]
    cosines = np.einsum("vi,ni->vn", tensors.principal[single], shell.gradients.bvecs)
    degrees = np.arange(0, order + 1, 2)
    zonal = np.polynomial.legendre.legvander(cosines, order)[..., degrees]
    zonal *= np.sqrt((2 * degrees + 1) / (4 * np.pi))
    signal = shell.attenuation[single]

    def fit(rows: Array | slice) -> Array:
        normal = np.einsum("vni,vnj->ij", zonal[rows], zonal[rows])
        return np.asarray(np.linalg.lstsq(normal, np.einsum("vni,vn->i", zonal[rows], signal[rows]))[0])

    fitted = np.einsum("vni,i->vn", zonal, fit(slice(None)))
    fitted -= fitted.mean(axis=1, keepdims=True)
    likeness = (fitted * signal).mean(axis=1) / (fitted.std(axis=1) * signal.std(axis=1) + 1e-12)
    return fit(np.argsort(likeness, kind="stable")[int(0.8 * len(single)) :])


class Deconvolution:
    """dipy's ``ConstrainedSphericalDeconvModel`` with its default penalty, solved a block at a time.

    The fit minimises ``|X f - s|^2 + |B f|^2``, where the rows of B are the directions in which the
    ODF f is too low, and repeats until these settle. dipy loops over voxels in Python. Here one matrix
    product gives all the normal equations, and a Cholesky solver runs across voxels.
    """

    def __init__(self, directions: Array, response: Array) -> None:
        self.order = 2 * (len(response) - 1)
        degrees = sph_harm_ind_list(self.order)[1]
        gains = response[degrees // 2] * np.sqrt(4 * np.pi / (2 * degrees + 1))
        self.forward = (harmonics(self.order, directions) * gains).astype(np.float32)
        """(volumes, coefficients): from an ODF to its attenuation."""
        weight = len(degrees) * gains[0] / math.sqrt(362 * len(small_sphere.vertices))
        self._probe = (weight * harmonics(self.order, small_sphere.vertices)).astype(np.float32)
        rows, columns = np.tril_indices(len(degrees))
        normal = self.forward.T.astype(float) @ self.forward + 1e-5 * np.eye(len(degrees))
        self._normal = normal[rows, columns, None].astype(np.float32)
        self._penalties = np.ascontiguousarray((self._probe[:, rows] * self._probe[:, columns]).T)
        self._smooth = np.linalg.solve(normal, self.forward.T)[:15].astype(np.float32)
        axes = harmonics(self.order, small_sphere.vertices).astype(np.float32)
        self.fibre_height = float(np.einsum("vc,vc->", self.fit(axes @ self.forward.T), axes)) / len(axes)
        """How high the fitted ODF of one whole fibre rises."""

    def fit(self, attenuation: Array) -> Array:
        """The (voxels, coefficients) ODFs of (voxels, volumes). One whole fibre integrates to 1."""
        block_size = 1024 if self.order <= 6 else 256
        return by_blocks(lambda block: self._fit(attenuation[block].T).T, len(attenuation), block_size)

    def _fit(self, signal: Array) -> Array:
        moments = self.forward.T @ signal
        smooth = self._smooth @ signal
        threshold = _TAU * self._probe[0, 0] * smooth[0]
        low = self._probe[:, :15] @ smooth < threshold
        odfs = np.empty_like(moments)
        unsettled = np.arange(signal.shape[1])
        for _ in range(_ROUNDS):
            normal = self._penalties @ low.astype(np.float32)
            normal += self._normal
            solution = moments.take(unsettled, axis=1)
            solve_packed(normal, solution)
            odfs[:, unsettled] = solution
            now = self._probe @ solution < threshold[unsettled]
            changed = (now != low).any(axis=0)
            unsettled, low = unsettled[changed], now.compress(changed, axis=1)
            if not len(unsettled):
                break
        return np.asarray(odfs)


@dataclass(frozen=True, eq=False)
class Odfs:
    """The fibre ODFs of a scan."""

    model: Deconvolution
    coefficients: Array
    """(voxels, coefficients) of :func:`~.shells.harmonics`."""
