"""Large and small T1w and PET scans for the benchmarks, as BIDS directories."""

import json
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import signal

from brainbraid.pipeline.simulate.head import rician
from brainbraid.workflows.images import Image, load_image

_EXTENT = np.array([182, 217.7, 182])
"""In mm: 260 x 311 x 260 voxels of 0.7 mm."""


def real_t1w(data: Path) -> Path:
    return data / "scans" / "sub-uih1" / "anat" / "sub-uih1_T1w.nii.gz"


def resampled_t1w(data: Path, spacing: float) -> Image:
    """Image a real 1 mm head at another resolution, by filling or cutting k-space, with fresh noise."""
    scan = load_image(real_t1w(data))
    values, affine = scan.data, scan.affine
    bright = float(np.percentile(values, 95))
    crown = np.flatnonzero((values > bright / 2).sum(axis=(0, 1)) > 100)[-1]
    centre = np.array([scan.shape[0] / 2, scan.shape[1] / 2, crown + 6 - _EXTENT[2] / 2])
    for axis, length in enumerate(np.round(_EXTENT / spacing).astype(int)):
        count = round(scan.shape[axis] / spacing)
        step = np.where(np.arange(3) == axis, scan.shape[axis] / count, 1)
        start = round(centre[axis] / step[axis] - length / 2)
        values = signal.resample(values, count, axis=axis).take(
            range(start, start + length), axis, mode="clip"
        )
        affine = affine @ from_matvec(np.diag(step), np.eye(3)[axis] * start * step)
    noisy = rician(values, 0.015 * bright / spacing**1.5, np.random.default_rng(0))
    return Image(np.rint(noisy).astype(np.int16), affine)


def add_scan(bids: Path, name: str, image: Image, sidecar: dict[str, object] | None = None) -> Path:
    """Write a scan of ``sub-1``, whose ``name`` is like ``anat/sub-1_T1w``."""
    path = bids / "sub-1" / f"{name}.nii.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    (bids / "dataset_description.json").write_text('{"Name": "benchmark", "BIDSVersion": "1.10.0"}')
    (bids / "sub-1" / f"{name}.json").write_text(json.dumps(sidecar or {}))
    return image.save(path)
