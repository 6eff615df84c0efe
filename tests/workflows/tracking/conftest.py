"""Simulated scans whose fibres are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from brainbraid.workflows.diffusion.connectomes import track_scan
from brainbraid.workflows.diffusion.gradients import Gradients
from brainbraid.workflows.diffusion.tracking.edges import Parcellation
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.settings import TrackingSettings
from brainbraid.workflows.images import Image


def table(*shells):
    """One reference, then a spiral over the hemisphere for each (b, directions)."""
    bvals, bvecs = [0.0], [np.zeros(3)]
    for b, count in shells:
        z, turn = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - 5**0.5) + b
        bvecs += list(
            np.column_stack([np.sqrt(1 - z * z) * np.cos(turn), np.sqrt(1 - z * z) * np.sin(turn), z])
        )
        bvals += [b] * count
    return Gradients(np.array(bvals, float), np.array(bvecs), np.ones(len(bvals)))


def signal(gradients, axes, weights, snr=None, seed=0):
    """Fibres of (..., k, 3) axes and (..., k) weights in isotropic tissue, with S0 = 100 and Rician noise."""
    squares = (np.asarray(axes) @ gradients.bvecs.T) ** 2
    fibres = np.exp(-gradients.bvals * (0.3e-3 + 1.4e-3 * squares))
    weights = np.asarray(weights)[..., None]
    clean = (weights * fibres).sum(axis=-2) + (1 - weights.sum(axis=-2)) * np.exp(-0.9e-3 * gradients.bvals)
    noise = np.random.default_rng(seed).standard_normal((2, *clean.shape)) / (snr or np.inf)
    return (100 * np.hypot(clean + noise[0], noise[1])).astype(np.float32)


def grid(spacing=(2, 2, 2), extent=(60, 60, 20), rotation=None):
    """The affine of a grid around the origin, and the world coordinates of its voxels."""
    shape = np.round(np.divide(extent, spacing)).astype(int)
    affine = np.eye(4)
    affine[:3, :3] = (np.eye(3) if rotation is None else rotation) * spacing
    affine[:3, 3] = -affine[:3, :3] @ (shape - 1) / 2
    return affine, np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]


def cross(gradients=None, angle=90, snr=40, **geometry):
    """A bundle from region 1 to 2 that crosses one from 3 to 4. Region 5 has no voxels."""
    gradients = gradients or table((1500, 32))
    affine, points = grid(**geometry)
    turns = np.radians([20, 20 + angle])
    axes = np.column_stack([np.cos(turns), np.sin(turns), [0, 0]])
    along = points @ axes.T
    radii = np.sqrt(np.maximum((points**2).sum(axis=-1, keepdims=True) - along**2, 0))
    inside = (radii < 6) & (np.abs(along) < 26)
    weights = inside * np.where(inside.all(axis=-1, keepdims=True), 0.5, 1.0)
    ends = np.stack([along < -21, along > 21], axis=-1) & inside[..., None]
    labels = (ends.reshape(*points.shape[:3], 4) * [1, 2, 3, 4]).max(axis=-1)
    dwi = Image(signal(gradients, axes, weights, snr), affine)
    regions = Parcellation(dwi.like(labels), dict(enumerate("ABCDE", 1)))
    return SimpleNamespace(dwi=dwi, gradients=gradients, mask=inside.any(axis=-1), regions=regions)


def track(scan, tractograms=None, **settings):
    chosen = TrackingSettings(**{"seeds": 2000, **settings})
    return track_scan(
        scan.dwi, scan.gradients, scan.mask, {"": scan.regions}, chosen, tractograms=tractograms
    )


def models(gradients, voxels, noise=None):
    """The local models of (voxels, volumes) of signal."""
    dwi = Image(voxels[:, None, None], np.eye(4))
    return LocalModels(dwi, gradients, np.ones(dwi.shape, bool), TrackingSettings(), noise)


def pairs(count, angle, seed=0):
    """(count, 2, 3) random pairs of axes, an angle in degrees apart."""
    frames = np.linalg.qr(np.random.default_rng(seed).standard_normal((count, 3, 3)))[0]
    turn = np.radians(angle)
    return np.array([[1, 0, 0], [np.cos(turn), np.sin(turn), 0]]) @ frames


def errors(truth, found):
    """The degrees from each of (..., k, 3) axes to the nearest of (..., j, 3)."""
    cosines = np.abs(truth @ np.swapaxes(found[..., :3], -1, -2)).max(axis=-1)
    return np.degrees(np.arccos(np.minimum(cosines, 1)))


@pytest.fixture(scope="session")
def sim():
    helpers = table, signal, grid, cross, track, models, pairs, errors
    return SimpleNamespace(**{helper.__name__: helper for helper in helpers})
