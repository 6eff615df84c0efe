"""Which volumes of a scan suit which local model, and how noisy they are."""

from dataclasses import dataclass

import numpy as np
from dipy.core.geometry import cart2sphere
from dipy.core.gradients import GradientTable, gradient_table
from dipy.reconst.shm import real_sh_descoteaux
from scipy.special import chdtri

from brainbraid.workflows.diffusion.gradients import Gradients
from brainbraid.workflows.images import Array

TENSOR_B = 1500
"""Above this b-value (s/mm2) the decay is no longer exponential, as a tensor has it."""


class Unsuitable(ValueError):
    """A tracker cannot run on this scan. The message completes "<tracker> did not run: "."""


@dataclass(frozen=True, eq=False)
class Shell:
    """The volumes of one b-value, and what they hold in each voxel."""

    gradients: Gradients
    attenuation: Array
    """(voxels, volumes) float32: the signal over the reference."""
    reference: Array
    """(voxels,) the mean unweighted signal."""

    @property
    def b(self) -> int:
        return round(float(self.gradients.bvals.mean()))

    def __str__(self) -> str:
        return f"b = {self.b}, {self.gradients.count_directions()} directions"


def dipy_table(gradients: Gradients) -> GradientTable:
    """The gradients for dipy, whose models then lie along the world's axes too."""
    table: GradientTable = gradient_table(gradients.bvals, bvecs=gradients.bvecs, b0_threshold=0)
    return table


def harmonics(order: int, directions: Array) -> Array:
    """The (directions, coefficients) values of dipy's real, even spherical harmonics."""
    _, polar, azimuth = cart2sphere(*directions.T)
    return np.asarray(real_sh_descoteaux(order, polar, azimuth, legacy=False)[0])


def coefficient_count(order: int) -> int:
    """How many even spherical harmonics there are up to an order."""
    return (order + 1) * (order + 2) // 2


def determines(gradients: Gradients, order: int) -> bool:
    """Whether the directions are enough, and spread enough, to fit harmonics up to an order."""
    if gradients.count_directions() < coefficient_count(order):
        return False
    return bool(np.linalg.cond(harmonics(order, gradients.bvecs[gradients.directed])) < 100)


def tensor_volumes(gradients: Gradients) -> Array:
    """The references, the shells up to ``TENSOR_B``, and higher ones only until a tensor is determined."""
    chosen = gradients.reference.copy()
    for b, volumes in gradients.shells().items():
        # Shells of very low b carry little direction, and do not stand in for a proper one.
        if b > TENSOR_B and determines(gradients[chosen & (gradients.bvals >= 500)], 2):
            break
        chosen[volumes] = True
    return np.flatnonzero(chosen)


def crossing_volumes(gradients: Gradients) -> Array:
    """The one shell that best tells crossing fibres apart.

    Of the shells that determine the highest order up to 4, and if possible lie between b = 500 and 4000,
    it has the greatest product of directions and b-value. Past 3000, noise takes what contrast gains.
    """

    def merit(shell: tuple[int, Array]) -> tuple[bool, bool, bool, int]:
        b, table = shell[0], gradients[shell[1]]
        worth = min(b, 3000) * table.count_directions()
        return determines(table, 4), determines(table, 2), 500 <= b <= 4000, worth

    return max(gradients.shells().items(), key=merit)[1]


def residual_noise(shell: Shell) -> float:
    """The noise in data units, from what a smooth function on the sphere leaves unexplained.

    It is 0 where too few volumes are left over to tell.
    """
    volumes = len(shell.gradients)
    orders = [k for k in (2, 4, 6) if volumes >= coefficient_count(k) + 4 and determines(shell.gradients, k)]
    if not orders:
        return 0.0
    basis = harmonics(orders[-1], shell.gradients.bvecs)
    unexplained = np.linalg.svd(basis)[0][:, basis.shape[1] :]
    some = slice(None, None, len(shell.reference) // 20_000 + 1)
    residuals = np.einsum("vn,nk,v->vk", shell.attenuation[some], unexplained, shell.reference[some])
    return float(np.sqrt(np.median((residuals**2).sum(axis=1)) / chdtri(unexplained.shape[1], 0.5)))
