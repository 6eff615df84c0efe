"""Smoothing and interpolation on voxel grids: the two kernels that registration spends its time in."""

from collections.abc import Sequence

import numpy as np
from nibabel.affines import from_matvec
from numba import njit

from brainbraid.workflows.images import Array, Image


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
    _convolve(volumes, *((kernel / kernel.sum()).astype(np.float32) for kernel in kernels), out)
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
    out = np.zeros((*shape, volumes.shape[3]), np.float32)
    both = np.hstack([matrix[:3], (matrix if shift_matrix is None else shift_matrix)[:3, :3]])
    shifts = np.empty((0, 0, 0, 3), np.float32) if shift is None else _volumes(shift)
    _pull(volumes, np.ascontiguousarray(both, float), shifts, nearest, extend, out)
    return out.reshape(*shape, *data.shape[3:])


def sample(image: Image, points: Array, *, extend: bool = False) -> Array:
    """Interpolate an image at world points of shape ``(..., 3)``."""
    to_voxels = np.linalg.inv(image.affine)
    flat = points.reshape(1, 1, -1, 3)
    origin = from_matvec(np.zeros((3, 3)), to_voxels[:3, 3])
    values = pull(image.data, flat.shape[:3], origin, flat, to_voxels, extend=extend)
    return values.reshape(points.shape[:-1] + image.data.shape[3:])


def _volumes(data: Array) -> Array:
    return np.require(data, np.float32, ["C", "W"]).reshape(*data.shape[:3], -1)


@njit(cache=True, fastmath=True)
def _add_scaled(total: Array, values: Array, weight: float) -> None:
    for i in range(total.size):
        total[i] += weight * values[i]


@njit(cache=True, fastmath=True)
def _convolve(data: Array, along_x: Array, along_y: Array, along_z: Array, out: Array) -> None:
    # One plane at a time, so that all three passes work in the cache.
    nx, ny, nz, channels = data.shape
    width, pad = nz * channels, along_z.size // 2 * channels
    source, target = data.reshape(-1), out.reshape(-1)
    area = ny * width
    plane, row = np.empty(area, np.float32), np.empty(width + 2 * pad, np.float32)
    for x in range(nx):
        plane[:] = 0
        for k in range(along_x.size):
            start = min(max(x + k - along_x.size // 2, 0), nx - 1) * area
            _add_scaled(plane, source[start : start + area], along_x[k])
        for y in range(ny):
            row[:] = 0
            for k in range(along_y.size):
                start = min(max(y + k - along_y.size // 2, 0), ny - 1) * width
                _add_scaled(row[pad : pad + width], plane[start : start + width], along_y[k])
            for i in range(pad):
                row[pad - 1 - i] = row[pad - 1 - i + channels]
                row[pad + width + i] = row[pad + width + i - channels]
            line = target[x * area + y * width : x * area + (y + 1) * width]
            line[:] = 0
            for k in range(along_z.size):
                _add_scaled(line, row[k * channels : k * channels + width], along_z[k])


@njit(cache=True, fastmath=True)
def _pull(data: Array, m: Array, shift: Array, nearest: bool, extend: bool, out: Array) -> None:
    nx, ny, nz, channels = data.shape
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                x = m[0, 0] * i + m[0, 1] * j + m[0, 2] * k + m[0, 3]
                y = m[1, 0] * i + m[1, 1] * j + m[1, 2] * k + m[1, 3]
                z = m[2, 0] * i + m[2, 1] * j + m[2, 2] * k + m[2, 3]
                if shift.size:
                    u, v, w = shift[i, j, k, 0], shift[i, j, k, 1], shift[i, j, k, 2]
                    x += m[0, 4] * u + m[0, 5] * v + m[0, 6] * w
                    y += m[1, 4] * u + m[1, 5] * v + m[1, 6] * w
                    z += m[2, 4] * u + m[2, 5] * v + m[2, 6] * w
                inside = -0.5 <= x <= nx - 0.5 and -0.5 <= y <= ny - 0.5 and -0.5 <= z <= nz - 0.5
                if not (inside or extend):
                    continue
                x, y, z = min(max(x, 0.0), nx - 1.0), min(max(y, 0.0), ny - 1.0), min(max(z, 0.0), nz - 1.0)
                if nearest:
                    for c in range(channels):
                        out[i, j, k, c] = data[int(x + 0.5), int(y + 0.5), int(z + 0.5), c]
                    continue
                # Unsigned indices spare numba its test for negative ones.
                x0, y0, z0 = np.uint32(x), np.uint32(y), np.uint32(z)
                x1, y1 = np.uint32(min(int(x) + 1, nx - 1)), np.uint32(min(int(y) + 1, ny - 1))
                z1 = np.uint32(min(int(z) + 1, nz - 1))
                fx, fy, fz = np.float32(x - x0), np.float32(y - y0), np.float32(z - z0)
                for c in range(channels):
                    a = data[x0, y0, z0, c] + fz * (data[x0, y0, z1, c] - data[x0, y0, z0, c])
                    b = data[x0, y1, z0, c] + fz * (data[x0, y1, z1, c] - data[x0, y1, z0, c])
                    d = data[x1, y0, z0, c] + fz * (data[x1, y0, z1, c] - data[x1, y0, z0, c])
                    e = data[x1, y1, z0, c] + fz * (data[x1, y1, z1, c] - data[x1, y1, z0, c])
                    near, far = a + fy * (b - a), d + fy * (e - d)
                    out[i, j, k, c] = near + fx * (far - near)
