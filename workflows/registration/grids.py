"""Smoothing and interpolation on voxel grids: the two kernels that registration spends its time in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from numba import njit
from scipy import fft

from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.threads import by_slabs


def smooth(image: Image, sigma: float) -> Image:
    """Blur a 3D or 4D image with a Gaussian of ``sigma`` mm, repeating the edge voxels."""
    return image.like(blur(image.data, sigma / image.spacing))


def shrink(image: Image, spacing: float) -> Image:
    """Thin an image to voxels of about ``spacing`` mm along its own axes, without aliasing."""
    steps = np.maximum(np.floor(spacing / image.spacing + 0.25), 1).astype(int)
    return limit_detail(image, spacing).crop(tuple(slice(None, None, step) for step in steps))


def limit_detail(image: Image, spacing: float) -> Image:
    """Remove the detail that voxels of ``spacing`` mm cannot hold."""
    return image.like(blur(image.data, 0.42 * np.sqrt(np.maximum((spacing / image.spacing) ** 2 - 1, 0))))


def regrid(image: Image, spacing: float) -> Image:
    """Resample an image to cubic voxels of ``spacing`` mm along its own axes, without aliasing."""
    steps = spacing / image.spacing
    shape = np.floor((np.array(image.shape) - 1) / steps + 1.001).astype(int)
    matrix = np.diag([*steps, 1])
    return Image(pull(limit_detail(image, spacing).data, shape, matrix), image.affine @ matrix)


def reimage(image: Image, spacing: Array) -> Image:
    """Change the voxels' edges to about ``spacing`` mm as a scanner would, by cutting or filling k-space.

    Unlike interpolation, this blurs nothing that the new voxels can hold.
    """
    data = image.data
    shape = np.rint(image.shape * image.spacing / spacing).astype(int)
    for axis in np.flatnonzero(shape != image.shape):
        data = fft.idct(fft.dct(data, axis=axis, norm="forward"), n=shape[axis], axis=axis, norm="forward")
    steps = image.shape / shape
    return Image(data, image.affine @ from_matvec(np.diag(steps), (steps - 1) / 2))


def blur(data: Array, sigma: float | Array) -> Array:
    """Blur the three first axes with a Gaussian of ``sigma`` voxels, cut at about 2.5 sigma."""
    kernels = []
    for width in np.broadcast_to(sigma, 3):
        reach = int(2.5 * width + 0.5)
        kernels.append(np.exp(-0.5 * (np.arange(-reach, reach + 1) / max(width, 0.01)) ** 2))
    return convolve(data, kernels)


def convolve(data: Array, kernels: Sequence[Array]) -> Array:
    """Average along each of the three first axes with that axis's weights, which are odd in number."""
    volumes = _volumes(data)
    out = np.empty_like(volumes)
    by_slabs(_convolve, volumes, *((kernel / kernel.sum()).astype(np.float32) for kernel in kernels), out)
    return out.reshape(data.shape)


def pull(
    data: Array,
    shape: Sequence[int] | Array,
    matrix: Array,
    shift: Array | None = None,
    shift_matrix: Array | None = None,
    *,
    nearest: bool = False,
    extend: bool = False,
) -> Array:
    """Fill a grid: its voxel ``v`` takes ``data`` at index ``matrix @ v + shift_matrix @ shift[v]``.

    Beyond the outer faces of ``data``'s voxels the result is 0, or with ``extend`` the edge value.
    """
    volumes = _volumes(data)
    out = np.empty((*shape, volumes.shape[3]), np.float32)
    both = np.hstack([matrix[:3], (matrix if shift_matrix is None else shift_matrix)[:3, :3]])
    shifts = np.empty((0, 0, 0, 3), np.float32) if shift is None else _volumes(shift)
    by_slabs(_pull, volumes, np.ascontiguousarray(both, float), shifts, nearest, extend, out)
    return out.reshape(*shape, *data.shape[3:])


def sample(image: Image, points: Array, *, extend: bool = False) -> Array:
    """Interpolate an image at world points of shape ``(..., 3)``."""
    to_voxels = np.linalg.inv(image.affine)
    *leading, length, _ = np.atleast_2d(points).shape
    flat = points.reshape(math.prod(leading), 1, length, 3)
    origin = from_matvec(np.zeros((3, 3)), to_voxels[:3, 3])
    values = pull(image.data, flat.shape[:3], origin, flat, to_voxels, extend=extend)
    return values.reshape(points.shape[:-1] + image.data.shape[3:])


def _volumes(data: Array) -> Array:
    return np.require(data, np.float32, ["C", "W"]).reshape(*data.shape[:3], -1)


@njit(cache=True, fastmath=True, nogil=True)
def _weigh(total: Array, values: Array, weights: Array, centre: int, count: int, stride: int) -> None:
    """Average the runs of ``values``, of which there are ``count``, about run ``centre``."""
    reach = weights.size // 2
    middle, weight = values[centre * stride :], weights[reach]
    for i in range(total.size):
        total[i] = weight * middle[i]
    for k in range(1, reach + 1):
        below, above = values[max(centre - k, 0) * stride :], values[min(centre + k, count - 1) * stride :]
        lower, upper = weights[reach - k], weights[reach + k]
        for i in range(total.size):
            total[i] += lower * below[i] + upper * above[i]


@njit(cache=True, fastmath=True, nogil=True)
def _convolve(
    data: Array, along_x: Array, along_y: Array, along_z: Array, out: Array, first: int, last: int
) -> None:
    # One plane at a time, so that all three passes work in the cache.
    nx, ny, nz, channels = data.shape
    width, reach = nz * channels, along_z.size // 2
    source, target, pad = data.reshape(-1), out.reshape(-1, width), reach * channels
    plane, row = np.empty(ny * width, np.float32), np.empty(width + 2 * pad, np.float32)
    for x in range(first, last):
        _weigh(plane, source, along_x, x, nx, plane.size)
        for y in range(ny):
            _weigh(row[pad : pad + width], plane, along_y, y, ny, width)
            for i in range(pad):
                row[pad - 1 - i] = row[pad - 1 - i + channels]
                row[pad + width + i] = row[pad + width + i - channels]
            _weigh(target[x * ny + y], row, along_z, reach, along_z.size, channels)


@njit(cache=True, fastmath=True, nogil=True)
def _pull(
    data: Array, m: Array, shift: Array, nearest: bool, extend: bool, out: Array, first: int, last: int
) -> None:
    # A row's coordinates are found before any value is read, so that their loop is vectorised.
    # Unsigned indices spare numba its test for negative ones.
    nx, ny, nz, channels = data.shape
    _, height, length, _ = out.shape
    source, moves, target = data.reshape(-1), shift.reshape(-1), out.reshape(-1)
    sx, sy, sz = ny * nz * channels, nz * channels, channels
    dx, dy, dz = np.uint64(sx * (nx > 1)), np.uint64(sy * (ny > 1)), np.uint64(sz * (nz > 1))
    corner, inside = np.empty(length, np.uint64), np.empty(length, np.bool_)
    fx, fy, fz = np.empty(length, np.float32), np.empty(length, np.float32), np.empty(length, np.float32)
    still = np.zeros(0 if moves.size else 3 * length, np.float32)
    xi, xj, xk, x0, xu, xv, xw = m[0]
    yi, yj, yk, y0, yu, yv, yw = m[1]
    zi, zj, zk, z0, zu, zv, zw = m[2]
    half, reach = (0.5, 1) if nearest else (0.0, 2)
    for row in range(first * height, last * height):
        i, j = row // height, row % height
        move = moves[3 * length * row :] if moves.size else still
        for k in range(length):
            u, v, w = move[np.uint64(3 * k)], move[np.uint64(3 * k + 1)], move[np.uint64(3 * k + 2)]
            x = xi * i + xj * j + x0 + xk * k + xu * u + xv * v + xw * w
            y = yi * i + yj * j + y0 + yk * k + yu * u + yv * v + yw * w
            z = zi * i + zj * j + z0 + zk * k + zu * u + zv * v + zw * w
            beyond = max(abs(2 * x + 1 - nx) - nx, abs(2 * y + 1 - ny) - ny, abs(2 * z + 1 - nz) - nz)
            inside[k] = extend | (beyond <= 0)
            x, y, z = min(max(x, 0.0), nx - 1.0), min(max(y, 0.0), ny - 1.0), min(max(z, 0.0), nz - 1.0)
            a = max(min(int(x + half), nx - reach), 0)
            b = max(min(int(y + half), ny - reach), 0)
            c = max(min(int(z + half), nz - reach), 0)
            corner[k], fx[k], fy[k], fz[k] = a * sx + b * sy + c * sz, x - a, y - b, z - c
        for channel in range(channels):
            for k in range(length):
                p, value = corner[k] + np.uint64(channel), np.float32(0)
                if inside[k] and nearest:
                    value = source[p]
                elif inside[k]:
                    near = _bilinear(source, p, dy, dz, fy[k], fz[k])
                    value = near + fx[k] * (_bilinear(source, p + dx, dy, dz, fy[k], fz[k]) - near)
                target[np.uint64((row * length + k) * channels + channel)] = value


@njit(inline="always")
def _bilinear(values: Array, corner: Any, dy: Any, dz: Any, fy: float, fz: float) -> Any:
    near = values[corner] + fz * (values[corner + dz] - values[corner])
    far = values[corner + dy] + fz * (values[corner + dy + dz] - values[corner + dy])
    return near + fy * (far - near)
