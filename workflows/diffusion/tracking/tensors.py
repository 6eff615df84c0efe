"""The diffusion tensor: its fit, and its value between voxels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from dipy.reconst import dti

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.gradients import Gradients
from brainbraid.workflows.diffusion.series import voxel_signal
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Matrix,
    Vector,
    applied,
    cell_at,
    corner_row,
    corner_weight,
    row_at,
    unit,
    vector_in,
    with_outside,
)
from brainbraid.workflows.diffusion.tracking.lanes import DIRECTION, SCRATCH, Lanes, get, put
from brainbraid.workflows.diffusion.tracking.shells import dipy_table, tensor_volumes
from brainbraid.workflows.images import Array
from brainbraid.workflows.threads import by_blocks

# 2 cos(2/3 arccos s) on [0, 1], to 1e-5: the largest root of a scaled characteristic cubic.
_ROOT: tuple[Any, ...] = tuple(
    np.polynomial.Chebyshev.interpolate(lambda s: 2 * np.cos(2 / 3 * np.arccos(s)), 5, domain=[0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)


@dataclass(frozen=True, eq=False)
class Tensors:
    """One tensor per voxel, along the world's axes."""

    components: Array
    """(voxels, 6) in mm2/s, in dipy's order: xx, xy, yy, xz, yz, zz."""
    principal: Array
    """(voxels, 3) unit eigenvectors of the largest eigenvalue."""
    fa: Array
    md: Array


def fit_tensors(data: Array, voxels: tuple[Array, ...], gradients: Gradients) -> Tensors:
    """Fit the voxels of a scan at these indices, by weighted least squares on the signal's logarithm.

    This is dipy's ``WLS`` estimator on the shells that suit a tensor. dipy takes a pseudo-inverse per
    voxel; here one matrix product gives the normal equations of a whole block.
    """
    volumes = tensor_volumes(gradients)
    signal = voxel_signal(data, voxels, volumes)
    design = dti.design_matrix(dipy_table(gradients[volumes]))
    scale = np.abs(design).max(axis=0)
    design /= scale
    smoother = design @ np.linalg.pinv(design)
    products = np.einsum("ni,nj->nij", design, design).reshape(len(design), -1)

    def fit(block: slice) -> Array:
        values = signal[block].astype(float)
        brightest = np.maximum(values.max(axis=1, keepdims=True), 1e-30)
        logs = np.log(np.maximum(values / brightest, 1e-3))
        weights = np.exp(2 * logs @ smoother)
        normal = (weights @ products).reshape(-1, 7, 7)
        solution = np.linalg.solve(normal, ((weights * logs) @ design)[..., None])[..., 0] / scale
        spectrum, axes = dti.decompose_tensor(
            dti.from_lower_triangular(solution[:, :6]), min_diffusivity=1e-9
        )
        axes, spectrum = axes.reshape(-1, 3, 3), spectrum.reshape(-1, 3)
        tensors = (axes * spectrum[:, None]) @ axes.transpose(0, 2, 1)
        # An eigenvector's sign is arbitrary; rounding must not decide which way a streamline sets out.
        principal = axes[..., 0] * np.where(axes[..., 0] @ [0.48, 0.6, 0.64] < 0, -1, 1)[:, None]
        measures = dti.fractional_anisotropy(spectrum), dti.mean_diffusivity(spectrum)
        return np.column_stack([dti.lower_triangular(tensors), principal, *measures]).astype(np.float32)

    table = by_blocks(fit, len(signal), 4096)
    return Tensors(table[:, :6].copy(), table[:, 6:9].copy(), table[:, 9].copy(), table[:, 10].copy())


def tensor_table(tensors: Tensors) -> Array:
    """What the interpolating trackers read: per row the six components, then the principal direction."""
    return with_outside(np.column_stack([tensors.components, tensors.principal]))


@inline
def _interpolate(table: Array, field: Field, position: Vector) -> tuple[Any, Any]:
    """The trilinear mean of the six components; voxels outside the mask count as zero."""
    cell = cell_at(field, position)
    xx = xy = yy = xz = yz = zz = np.float32(0)
    for corner in range(8):
        values, weight = table[corner_row(field, cell, corner)], np.float32(corner_weight(position, corner))
        xx, xy, yy = xx + weight * values[0], xy + weight * values[1], yy + weight * values[2]
        xz, yz, zz = xz + weight * values[3], yz + weight * values[4], zz + weight * values[5]
    return (xx, xy, yy), (xz, yz, zz)


@inline
def _unpack(first: Vector, second: Vector) -> Matrix:
    (xx, xy, yy), (xz, yz, zz) = first, second
    return (xx, xy, xz), (xy, yy, yz), (xz, yz, zz)


@inline
def read_tensors(table: Array, field: Field, lanes: Lanes, at: int) -> None:
    """Interpolate the tensor at a position of each lane, for :func:`tensor_in`."""
    for lane in range(lanes.busy):
        first, second = _interpolate(table, field, get(lanes, at, lane))
        put(lanes, SCRATCH, lane, first)
        put(lanes, SCRATCH + 3, lane, second)


@inline
def tensor_in(lanes: Lanes, lane: int) -> Matrix:
    return _unpack(get(lanes, SCRATCH, lane), get(lanes, SCRATCH + 3, lane))


@inline
def principal_axis(tensor: Matrix, heading: Vector, min_fa: float) -> tuple[Vector, float]:
    """The principal eigenvector on the side of a heading, and Westin's linearity (l1 - l2) / trace.

    The direction is ``NOWHERE`` if FA is under ``min_fa``. The eigenvalue is a root of the characteristic
    cubic, and the adjugate of the tensor less that eigenvalue projects the heading on the eigenvector.
    """
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = tensor
    mean = (xx + yy + zz) / 3
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    spread = xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)
    if not 1.5 * spread > min_fa * min_fa * (spread + 3 * mean * mean):
        return NOWHERE, 0.0
    size = math.sqrt(spread / 6)
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    s = math.sqrt(max(0.5 + 1.5 * determinant / (spread * size), 0.0))
    root = _ROOT[0] + s * (_ROOT[1] + s * (_ROOT[2] + s * (_ROOT[3] + s * (_ROOT[4] + s * _ROOT[5]))))
    largest = size * root
    second = 0.5 * (math.sqrt(max(2 * spread - 3 * largest * largest, 0.0)) - largest)
    xx, yy, zz = xx - largest, yy - largest, zz - largest
    a, b, c = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    adjugate = (yy * zz - yz * yz, a, b), (a, xx * zz - xz * xz, c), (b, c, xx * yy - xy * xy)
    return unit(applied(adjugate, heading)), (largest - second) / (3 * mean)


@inline
def steer_by_tensor(table: Array, field: Field, lanes: Lanes, at: int, heading: int) -> None:
    """The interpolated tensor's principal direction, unless FA is too low."""
    read_tensors(table, field, lanes, at)
    for lane in range(lanes.busy):
        axis, _ = principal_axis(tensor_in(lanes, lane), get(lanes, heading, lane), field.min_fa)
        put(lanes, DIRECTION, lane, axis)


@inline
def start_on_tensor(table: Array, field: Field, seed: Vector, chance: int) -> Vector:
    """The principal direction of a seed's voxel, which the first step turns into the interpolated one."""
    return vector_in(table[row_at(field, seed) + 1, 6:])
