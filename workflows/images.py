"""The one way to read and write an image, so that every step agrees on where its voxels lie."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import nibabel as nib
import numpy as np
from numpy.typing import DTypeLike, NDArray

from brainbraid.workflows.scans import ScanError

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Image:
    """Voxels, three spatial axes first, and the affine from their indices to RAS millimetres."""

    data: Array
    affine: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of the three spatial axes."""
        return tuple(self.data.shape[:3])

    @property
    def spacing(self) -> Array:
        """The voxel's edges, in mm."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def voxel_volume(self) -> float:
        """In cubic millimetres."""
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    def like(self, data: Array) -> Image:
        """Put other values on this grid."""
        return Image(data, self.affine)

    def crop(self, box: tuple[slice, ...]) -> Image:
        """Cut out a box of voxels, which keep their place in the world."""
        affine = self.affine.copy()
        affine[:3, 3] += self.affine[:3, :3] @ [side.start or 0 for side in box]
        affine[:3, :3] *= [side.step or 1 for side in box]
        return Image(np.ascontiguousarray(self.data[box]), affine)

    def canonical(self) -> Image:
        """Swap and flip the voxel axes to the nearest to RAS."""
        return self.oriented_like(np.eye(4))

    def oriented_like(self, affine: Array) -> Image:
        """Swap and flip the voxel axes to the order of another affine's. No value changes its place."""
        change = nib.orientations.ornt_transform(nib.io_orientation(self.affine), nib.io_orientation(affine))
        data = np.ascontiguousarray(nib.apply_orientation(self.data, change))
        return Image(data, self.affine @ nib.orientations.inv_ornt_aff(change, self.shape))

    def box_around(self, mask: Array, margin: float = 0.0) -> tuple[slice, ...]:
        """Find the box that holds a mask, which must not be empty, and ``margin`` mm on each side."""
        box = []
        for axis, pad in enumerate(np.ceil(margin / self.spacing).astype(int)):
            filled = np.flatnonzero(mask.any(axis=tuple({0, 1, 2} - {axis})))
            box.append(slice(max(filled[0] - pad, 0), min(filled[-1] + pad + 1, self.shape[axis])))
        return tuple(box)

    def save(self, path: Path, dtype: DTypeLike | None = None) -> Path:
        """Write a NIfTI file. Floats asked to be stored as an integer ``dtype`` are scaled to fit it."""
        narrower = {"bool": np.uint8, "int64": np.int32, "float64": np.float32}
        data = self.data.astype(narrower.get(self.data.dtype.name, self.data.dtype), copy=False)
        slope = 1.0
        if dtype is not None and data.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
            # nibabel would add an intercept, after which 0 is no longer exactly 0.
            slope = max(float(data.max()), -float(data.min()), 1e-20) / np.iinfo(dtype).max
            data = np.divide(data, np.float32(slope))
            data = np.rint(data, out=data).astype(dtype)
        image = nib.Nifti1Image(_reordered(data, "F"), self.affine, dtype=dtype)
        if slope != 1:
            image.header.set_slope_inter(slope, 0)
        image.set_qform(self.affine, "scanner")
        image.set_sform(self.affine, "scanner")
        image.header.set_xyzt_units("mm")
        image.to_filename(path)
        return path


@dataclass(frozen=True, eq=False)
class Header:
    """What an image's header says. ``notes`` are oddities that a person should hear of."""

    shape: tuple[int, ...]
    affine: Array
    notes: tuple[str, ...] = ()
    size: int = 0
    """The bytes that the uncompressed file must hold."""


def read_header(path: Path) -> Header:
    """Read an image's geometry without its voxels: the sform where it is set, else the qform."""
    with reading(path):
        stat = path.stat()
        header = _remembered_header(path, stat.st_ino, stat.st_size, stat.st_ctime_ns)
    return replace(header, affine=header.affine.copy())


@lru_cache(maxsize=2**16)
def _remembered_header(path: Path, *stamp: int) -> Header:
    """Checking a cohort and planning its jobs ask for each header several times."""
    with nib.openers.ImageOpener(path) as stream:
        image = _open(path, stream)
    voxels = image.dataobj
    size = voxels.offset + int(np.prod(voxels.shape)) * voxels.dtype.itemsize
    return replace(_header(image, path), size=size)


def load_image(path: Path, dtype: DTypeLike | None = np.float32) -> Image:
    """Read an image in its stored voxel order, with 0 for any value that is not finite.

    ``dtype=None`` keeps the stored type, as labels need.
    """
    with reading(path), nib.openers.ImageOpener(path) as stream:
        image = _open(path, stream)
        header = _header(image, path)
        data = np.asarray(image.dataobj, dtype).reshape(header.shape)
        stream.read()  # gzip checks its checksum only at the very end
    data = _reordered(data, "C")
    if data.dtype.kind == "f":
        data[~np.isfinite(data)] = 0
    return Image(data, header.affine)


def _open(path: Path, stream: Any) -> Any:
    """``nib.load`` opens a file three times to learn its format, which is nearly always NIfTI-1."""
    usual = stream.read(348)[344:] == b"n+1\0"
    stream.seek(0)
    return (nib.Nifti1Image if usual else type(nib.load(path))).from_stream(stream.fobj)


def _reordered(data: Array, order: Literal["C", "F"]) -> Array:
    """Copy into another order and the native byte order, plane by plane, which stays in the cache."""
    copy = np.empty(data.shape, data.dtype.newbyteorder("="), order)
    for plane in range(data.shape[1]):
        copy[:, plane] = data[:, plane]
    return copy


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading an image into a message about its file."""
    if path.is_symlink() and not path.exists():
        raise ScanError(f"{path.name} is a link to a file that is not there. Fetch it (datalad get).")
    try:
        yield
    except ScanError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        nib.filebasedimages.ImageFileError,
        nib.spatialimages.HeaderDataError,
    ) as error:
        cause = " ".join(str(error).replace(str(path), path.name).split())
        raise ScanError(
            f"{path.name} is truncated, corrupt or unreadable ({cause}). Copy or convert it again."
        ) from error


def _header(image: Any, path: Path) -> Header:
    shape = tuple(int(length) for length in image.shape)
    while len(shape) > 3 and shape[-1] == 1:
        shape = shape[:-1]
    if len(shape) < 3 or min(shape[:3]) < 2 or image.get_data_dtype().kind not in "iuf":
        raise ScanError(
            f"{path.name} should be a volume of real numbers, but holds {image.get_data_dtype()} "
            f"of shape {shape}. Convert it again."
        )
    affine = np.array(image.affine, dtype=float)
    notes: tuple[str, ...] = ()
    if isinstance(image.header, nib.Nifti1Header):
        coded = [bool(image.header[code]) for code in ("qform_code", "sform_code")]
        if not any(coded):
            raise ScanError(
                f"{path.name} has no orientation (qform_code and sform_code are both 0), so left and "
                "right are unknown. Convert it again from DICOM."
            )
        if all(coded):
            notes = _disagreement(image.get_qform(), affine, path)
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-12:
        raise ScanError(f"{path.name} has a degenerate affine, {affine[:3].tolist()}. Convert it again.")
    return Header(shape, affine, notes)


def _disagreement(qform: Array, sform: Array, path: Path) -> tuple[str, ...]:
    if np.linalg.det(qform) * np.linalg.det(sform) < 0:
        return (f"The qform and sform of {path.name} disagree on left and right; the sform was used.",)
    if np.allclose(qform[:3, :3], sform[:3, :3], atol=0.02) and np.allclose(qform, sform, atol=1):
        return ()
    return (f"The qform and sform of {path.name} disagree; the sform was used.",)
