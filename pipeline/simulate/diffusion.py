"""A simulated diffusion scan: tubes of fibres, some crossing, in isotropic tissue."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline
from scipy.spatial import KDTree

from brainbraid.pipeline.simulate.cohort import Person
from brainbraid.pipeline.simulate.head import CENTRE, Head, grid, random_pose, rician
from brainbraid.workflows.diffusion.gradients import Gradients
from brainbraid.workflows.images import Array, Image

_Point = tuple[int, int, int]


@dataclass(frozen=True)
class Bundle:
    """A tube through points of the template's space."""

    points: tuple[_Point, ...]
    radius: float = 5.5
    weakened: tuple[str, str] | None = None
    """If it is thinner in patients, the two regions that it joins."""


def _across(*left: _Point) -> Bundle:
    """Continue a path that ends on the midline into the other hemisphere."""
    return Bundle((*left, *_mirrored(left[-2::-1])))


def _paired(*left: _Point) -> tuple[Bundle, Bundle]:
    return Bundle(left), Bundle(_mirrored(left))


def _weakened(left: tuple[_Point, ...], one: str, other: str) -> list[Bundle]:
    sides = {"Left": left, "Right": _mirrored(left)}
    return [Bundle(points, 6.0, (f"{side}_{one}", f"{side}_{other}")) for side, points in sides.items()]


def _mirrored(points: tuple[_Point, ...]) -> tuple[_Point, ...]:
    return tuple((-x, y, z) for x, y, z in points)


# An edge counts every streamline through both regions. So that the truth is plain, the weakened
# bundles are straight, graze no third region, and touch no other bundle.
BUNDLES = (
    *_weakened(((-25, 56, 26), (-10, 30, 52)), "Frontal_Pole", "Superior_Frontal_Gyrus"),
    _across((-20, 62, 4), (-21, 44, 5), (-14, 31, 5), (0, 24, 5)),
    _across((-16, 8, 64), (-19, 5, 44), (-14, 3, 30), (0, 2, 23)),
    _across((-54, -14, 44), (-36, -17, 35), (-18, -18, 30), (0, -18, 26)),
    _across((-28, -52, 60), (-24, -42, 42), (-14, -35, 28), (0, -33, 22)),
    _across((-18, -96, 6), (-26, -72, 12), (-20, -50, 18), (0, -40, 14)),
    _across((-36, -64, -38), (-22, -44, -36), (-12, -28, -33), (0, -23, -32)),
    *_paired((-5, -32, -48), (-12, -22, -18), (-23, -17, 8), (-26, -20, 36), (-24, -22, 66)),
    *_paired((-42, 26, 32), (-36, 0, 28), (-35, -26, 31), (-38, -50, 32), (-42, -70, 38)),
    *_paired((-40, 10, -32), (-42, -14, -20), (-40, -42, -8), (-36, -66, 0), (-34, -88, 0)),
    *_paired((-52, 14, 14), (-42, -6, 23), (-42, -32, 25), (-44, -48, 14), (-58, -52, 2)),
    *_paired((-10, -14, 6), (-20, 2, 10), (-30, 18, 12), (-48, 30, 10)),
    *_paired((-16, -26, 4), (-26, -30, 18), (-36, -32, 38), (-44, -30, 58)),
    *_paired((-30, 24, -16), (-32, 6, -8), (-36, -2, -14), (-50, -2, -20)),
)

_DIFFUSIVITIES = np.array([0.85e-3, 0.72e-3, 3e-3, 1.5e-3])
"""Of grey matter, white matter outside the bundles, fluid and muscle, in mm2/s."""
_THINNING = 0.45


def gradient_table(directions: int = 24, shells: tuple[int, ...] = (1000,), references: int = 2) -> Gradients:
    """Make reference volumes and one spiral of directions, which are dealt to the shells in turn."""
    count = directions * len(shells)
    steps = np.arange(count) + 0.5
    height, turn = steps / count, steps * np.pi * (3 - 5**0.5)
    width = np.sqrt(1 - height**2)
    spiral = np.c_[width * np.cos(turn), width * np.sin(turn), height]
    bvals = np.r_[np.zeros(references), np.tile(shells, directions)]
    return Gradients(bvals, np.vstack([np.zeros((references, 3)), spiral]), np.ones(len(bvals)))


def simulate_dwi(person: Person, head: Head, gradients: Gradients) -> tuple[Image, dict[str, Any]]:
    """Image the head a little off its T1w pose and slightly distorted, and return it with its sidecar."""
    rng = person.random("DWI")
    voxels = grid(3.5, (168, 203, 161), CENTRE + np.array([0, 0, 3]))
    scanned = ScannedHead(person, head, voxels, random_pose(rng, 2, 2), distortion=3)
    signal = np.stack(list(map(scanned.volume, gradients.bvals, gradients.bvecs, strict=True)), axis=-1)
    noisy = person.site.gain * rician(signal, 0.011 * person.site.noise, rng)
    sidecar = {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.03, "EchoTime": 0.08}
    return voxels.like(np.rint(noisy).astype(np.int16)), sidecar


class ScannedHead:
    """A head on a :func:`~.head.grid`, posed and displaced along y by up to ``distortion`` mm."""

    def __init__(self, person: Person, head: Head, voxels: Image, pose: Array, distortion: float) -> None:
        self._person, self._spacing = person, float(voxels.spacing[1])
        self._from_template = np.linalg.inv((head.linear @ pose)[:3, :3])
        distorted = voxels.data @ pose[:3, :3].T + pose[:3, 3]
        shift = distortion * np.exp(-0.5 * (np.linalg.norm(voxels.data - (0, 30, -25), axis=-1) / 22) ** 2)
        distorted[..., 1] += shift
        points = head.to_template(distorted)
        fluid, grey, white, muscle = (
            head.at(ndimage.gaussian_filter(tissue, 0.5), points)
            for tissue in (head.fluid, head.grey, head.white, head.muscle)
        )
        self._solid = np.flatnonzero(grey + white > 0.05)
        self._points = points.reshape(-1, 3)[self._solid]
        pile_up = 1 + np.gradient(shift, self._spacing, axis=1).astype(np.float32)
        self._water = np.stack([0.5 * grey, 0.38 * white, fluid, 0.06 * muscle]) * pile_up

    def volume(self, b: float, direction: Array) -> Array:
        """Compute the signal, free of noise, under one gradient."""
        decays = np.exp(-b * _DIFFUSIVITIES).astype(np.float32)
        signal = np.tensordot(decays, self._water, 1)
        if b:
            voxels, shares, axes = self.fibres
            fibre = np.exp(-b * (0.35e-3 + 1.3e-3 * (axes @ direction) ** 2))
            grey, white = self._water.reshape(4, -1)[:2, voxels]
            change = shares * (grey * (fibre - decays[0]) + white * (fibre - decays[1]))
            np.add.at(signal.reshape(-1), voxels, change.astype(np.float32))
        return signal

    @cached_property
    def fibres(self) -> tuple[Array, Array, Array]:
        """For each bundle in each voxel: the voxel's flat index, the share of its tissue, and the axis."""
        rng, pieces = self._person.random("bundles"), []
        for bundle in BUNDLES:
            thinning = _THINNING * self._person.severity * bool(bundle.weakened)
            radius = bundle.radius * rng.normal(1, 0.03) * (1 - thinning)
            tree, tangents = _centre_line(bundle)
            distance, nearest = tree.query(self._points, distance_upper_bound=radius + self._spacing / 2)
            inside = np.isfinite(distance)
            filled = np.clip((radius - distance[inside]) / self._spacing + 0.5, 0, 1)
            pieces.append((self._solid[inside], filled, tangents[nearest[inside]] @ self._from_template.T))
        voxels, filled, axes = map(np.concatenate, zip(*pieces, strict=True))
        shares = filled / np.maximum(np.bincount(voxels, filled), 1)[voxels]
        return voxels, shares, axes / np.linalg.norm(axes, axis=1, keepdims=True)


@cache
def _centre_line(bundle: Bundle) -> tuple[KDTree, Array]:
    lengths = np.r_[0, np.linalg.norm(np.diff(bundle.points, axis=0), axis=1).cumsum()]
    curve = CubicSpline(lengths, bundle.points, bc_type="natural")
    steps = np.arange(0, lengths[-1], 1.0)
    return KDTree(curve(steps)), curve(steps, 1)
