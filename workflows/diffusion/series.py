"""4D scans, handled a volume at a time, since a few copies of one would fill a laptop's memory.

A series is an (x, y, z, volume) float32 array in which each volume is contiguous.
"""

import gzip
import struct
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import nibabel as nib
import numpy as np

from brainbraid.workflows.images import Array, Image, read_header, reading
from brainbraid.workflows.threads import each


def empty_series(shape: tuple[int, ...], count: int) -> Array:
    """A series of zeros."""
    return np.moveaxis(np.zeros((count, *shape), np.float32), 0, 3)


def store_series(path: Path, volumes: Iterable[Array]) -> Path:
    """Keep volumes for a later step, as bare numbers."""
    with path.open("wb") as stream:
        for volume in volumes:
            stream.write(np.ascontiguousarray(volume, np.float32).data)
    return path


def map_series(path: Path, shape: tuple[int, ...]) -> Array:
    """Open what :func:`store_series` kept. Writing to the array does not change the file."""
    return np.moveaxis(np.asarray(np.memmap(path, np.float32, "c")).reshape(-1, *shape), 0, 3)


def read_series(path: Path) -> Image:
    """Read a 3D or 4D image as :func:`~..images.load_image` does, but as a series."""
    header = read_header(path)
    with reading(path), nib.openers.ImageOpener(path) as stream:
        stored = type(nib.load(path)).from_stream(stream.fobj).dataobj.reshape((*header.shape[:3], -1))
        data = empty_series(stored.shape[:3], stored.shape[3])

        def place(row: int, volume: Array) -> None:
            data[..., row] = volume
            data[..., row][~np.isfinite(data[..., row])] = 0

        rows = range(stored.shape[3])
        list(each(place, rows, (stored[..., row] for row in rows)))
        stream.read()  # gzip checks its checksum only at the very end
    return Image(data, header.affine)


def write_series(path: Path, grid: Image, count: int, volume: Callable[[int], Array], top: float) -> Path:
    """Write a ``.nii.gz`` file of ``count`` volumes on a grid, with values from 0 to ``top`` in 16 bits.

    Volumes are made and compressed side by side, and joined into one gzip stream as pigz does it. The
    search for repeats finds nothing in noise and takes most of zlib's time, so only runs are coded.
    """
    header = nib.Nifti1Header()
    header.set_data_dtype("<i2")
    header.set_data_shape((*grid.shape, count))
    header.set_qform(grid.affine, "scanner")
    header.set_sform(grid.affine, "scanner")
    header.set_xyzt_units("mm")
    header.set_slope_inter(slope := np.float32(top / 32767), 0)
    header.set_data_offset(352)

    def compress(row: int) -> tuple[bytes, bytes]:
        if row < 0:
            plain = header.binaryblock + bytes(4)
        else:
            plain = np.rint(volume(row) / slope).clip(0, 32767).astype("<i2").tobytes("F")
        coder = zlib.compressobj(1, wbits=-15, strategy=zlib.Z_RLE)
        return plain, coder.compress(plain) + coder.flush(
            zlib.Z_SYNC_FLUSH if row < count - 1 else zlib.Z_FINISH
        )

    checksum = size = 0
    with path.open("wb") as stream:
        stream.write(gzip.compress(b"", mtime=0)[:10])
        for plain, packed in each(compress, range(-1, count)):
            checksum, size = zlib.crc32(plain, checksum), size + len(plain)
            stream.write(packed)
        stream.write(struct.pack("<II", checksum, size % 2**32))
    return path


def mean_of(data: Array, rows: Array) -> Array:
    """The mean of some volumes, without a copy of them all."""
    total = np.zeros(data.shape[:3], np.float32)
    for row in rows:
        total += data[..., row]
    return total / np.float32(len(rows))


def voxel_signal(data: Array, voxels: tuple[Array, ...], rows: Array) -> Array:
    """The (voxel, volume) values of some volumes at some indices, gathered volume by volume."""
    flat = np.ravel_multi_index(voxels, data.shape[:3])
    signal = np.empty((len(rows), len(flat)), np.float32)
    for place, row in enumerate(rows):
        signal[place] = data[..., row].take(flat)
    return signal.T
