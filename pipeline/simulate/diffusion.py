"""A simulated diffusion scan: tubes of fibres, some crossing, in isotropic tissue."""

from dataclasses import dataclass
from functools import cache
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

_SPACING = 3.5
_DIRECTIONS = 24
_THINNING = 0.45


def gradient_table() -> Gradients:
    """Make two reference volumes and a spiral of directions at b = 1000."""
    steps = np.arange(_DIRECTIONS) + 0.5
    height, turn = steps / _DIRECTIONS, steps * np.pi * (3 - 5**0.5)
    width = np.sqrt(1 - height**2)
    vectors = np.vstack([np.zeros((2, 3)), np.c_[width * np.cos(turn), width * np.sin(turn), height]])
    return Gradients(np.where(vectors.any(axis=1), 1000.0, 0.0), vectors, np.ones(len(vectors)))


def simulate_dwi(person: Person, head: Head, gradients: Gradients) -> tuple[Image, dict[str, Any]]:
    """Image the head a little off its T1w pose and slightly distorted, and return it with its sidecar."""
    rng = person.random("DWI")
    voxels = grid(_SPACING, (168, 203, 161), CENTRE + np.array([0, 0, 3]))
    pose = random_pose(rng, 2, 2)
    distorted = voxels.data @ pose[:3, :3].T + pose[:3, 3]
    shift = 3 * np.exp(-0.5 * (np.linalg.norm(voxels.data - (0, 30, -25), axis=-1) / 22) ** 2)
    distorted[..., 1] += shift
    points = head.to_template(distorted)
    fluid, grey, white, muscle = (
        head.at(ndimage.gaussian_filter(tissue, 0.5), points)
        for tissue in (head.fluid, head.grey, head.white, head.muscle)
    )

    def decay(diffusivity: float | Array) -> Array:
        return np.asarray(np.exp(-gradients.bvals * diffusivity), np.float32)

    solid = grey + white > 0.05
    share, fibres = _fibres(person, points[solid], gradients, (head.linear @ pose)[:3, :3])
    tissue = 0.5 * grey[..., None] * decay(0.85e-3) + 0.38 * white[..., None] * decay(0.72e-3)
    tissue[solid] = (1 - share[:, None]) * tissue[solid] + (0.5 * grey + 0.38 * white)[solid, None] * fibres
    signal = tissue + fluid[..., None] * decay(3e-3) + 0.06 * muscle[..., None] * decay(1.5e-3)
    signal *= 1 + np.gradient(shift, _SPACING, axis=1)[..., None]
    noisy = person.site.gain * rician(signal, 0.011 * person.site.noise, rng)
    sidecar = {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.03, "EchoTime": 0.08}
    return voxels.like(np.rint(noisy).astype(np.int16)), sidecar


def _fibres(person: Person, points: Array, gradients: Gradients, to_template: Array) -> tuple[Array, Array]:
    """Return the share of the tissue that bundles fill at each point, and their signal."""
    rng = person.random("bundles")
    share = np.zeros(len(points))
    signal = np.zeros((len(points), len(gradients.bvals)))
    for bundle in BUNDLES:
        radius = (
            bundle.radius * rng.normal(1, 0.03) * (1 - _THINNING * person.severity * bool(bundle.weakened))
        )
        tree, tangents = _centre_line(bundle)
        distance, nearest = tree.query(points, distance_upper_bound=radius + _SPACING / 2)
        inside = np.isfinite(distance)
        filled = np.clip((radius - distance[inside]) / _SPACING + 0.5, 0, 1)
        axes = tangents[nearest[inside]] @ np.linalg.inv(to_template).T
        cosines = axes @ gradients.bvecs.T / np.linalg.norm(axes, axis=1, keepdims=True)
        share[inside] += filled
        signal[inside] += filled[:, None] * np.exp(-gradients.bvals * (0.35e-3 + 1.3e-3 * cosines**2))
    return np.minimum(share, 1), signal / np.maximum(share, 1)[:, None]


@cache
def _centre_line(bundle: Bundle) -> tuple[KDTree, Array]:
    lengths = np.r_[0, np.linalg.norm(np.diff(bundle.points, axis=0), axis=1).cumsum()]
    curve = CubicSpline(lengths, bundle.points, bc_type="natural")
    steps = np.arange(0, lengths[-1], 1.0)
    return KDTree(curve(steps)), curve(steps, 1)
