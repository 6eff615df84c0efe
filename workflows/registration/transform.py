"""Maps between the spaces of two images, and carrying images and labels along them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration.grids import pull, sample, shrink


@dataclass(frozen=True, eq=False)
class Transform:
    """Sends a point ``x`` of the fixed space to ``matrix @ (x + warp(x))`` in the moving space, in RAS mm."""

    matrix: Array = field(default_factory=lambda: np.eye(4))
    warp: Image | None = None
    """Displacements in mm, on a grid of the fixed space. Beyond the grid, its edge values hold."""

    def apply(self, points: Array) -> Array:
        """Map points of shape ``(..., 3)`` from the fixed space to the moving one."""
        if self.warp is not None:
            points = points + sample(self.warp, points, extend=True)
        return np.asarray(apply_affine(self.matrix, points))

    def inverse(self) -> Transform:
        """Swap the two spaces. A warp is inverted numerically."""
        if self.warp is None:
            return Transform(np.linalg.inv(self.matrix))
        to_voxels = np.linalg.inv(self.warp.affine)
        back = np.zeros_like(self.warp.data)
        # Damped steps converge wherever the warp stretches less than fourfold.
        for _ in range(24):
            forth = pull(self.warp.data, self.warp.shape, np.eye(4), back, to_voxels, extend=True)
            back -= 0.5 * (back + forth)
        shifts = back @ self.matrix[:3, :3].T.astype(np.float32)
        return Transform(np.linalg.inv(self.matrix), Image(shifts, self.matrix @ self.warp.affine))

    def thinned(self, spacing: float) -> Transform:
        """Keep the warp on a grid of about ``spacing`` mm, to store or invert it cheaply."""
        return self if self.warp is None else Transform(self.matrix, shrink(self.warp, spacing))

    def save(self, path: Path) -> Path:
        """Write an ``.npz`` file."""
        if self.warp is None:
            np.savez(path, matrix=self.matrix)
        else:
            np.savez(path, matrix=self.matrix, warp=self.warp.data, affine=self.warp.affine)
        return path

    @classmethod
    def load(cls, path: Path) -> Transform:
        """Read what :meth:`save` wrote."""
        with np.load(path) as saved:
            return cls(saved["matrix"], Image(saved["warp"], saved["affine"]) if "warp" in saved else None)


def resample(
    image: Image,
    onto: Image,
    transform: Transform | None = None,
    *,
    nearest: bool = False,
    extend: bool = False,
) -> Image:
    """Interpolate a 3D or 4D image on another's grid. ``transform`` maps ``onto``'s points to ``image``'s.

    Outside ``image`` the result is 0, or with ``extend`` the nearest edge value.
    """
    transform = transform or Transform()
    to_voxels = np.linalg.inv(image.affine) @ transform.matrix
    warp = transform.warp
    if warp is not None and not (warp.shape == onto.shape and np.array_equal(warp.affine, onto.affine)):
        warp = resample(warp, onto, extend=True)
    shift = None if warp is None else warp.data
    matrix = to_voxels @ onto.affine
    return onto.like(pull(image.data, onto.shape, matrix, shift, to_voxels, nearest=nearest, extend=extend))


def resample_labels(labels: Image, onto: Image, transform: Transform | None = None) -> Image:
    """Like :func:`resample`, by nearest neighbour and keeping the data type."""
    return onto.like(resample(labels, onto, transform, nearest=True).data.astype(labels.data.dtype))


def field_of_view(scan: Image, onto: Image, transform: Transform | None = None) -> Array:
    """Mark the voxels of ``onto`` that ``scan`` covers, with ``transform`` as in :func:`resample`."""
    size = np.array(scan.shape)
    one_voxel = Image(np.ones((1, 1, 1), bool), scan.affine @ from_matvec(np.diag(size), (size - 1) / 2))
    return resample_labels(one_voxel, onto, transform).data


def coverage(labels: Image, scan: Image, transform: Transform | None = None) -> Array:
    """Give, by label, the share of its voxels that lie in a scan's field of view; 0 for an unused label.

    ``transform`` maps the points of ``labels`` to those of ``scan``.
    """
    labelled = labels.data > 0
    numbers = labels.data[labelled].astype(np.intp)
    inside = field_of_view(scan, labels, transform)[labelled]
    return np.asarray(np.bincount(numbers, inside) / np.maximum(np.bincount(numbers), 1))
