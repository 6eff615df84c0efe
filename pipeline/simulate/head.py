"""A head around the template's brain, and each person's own version of it."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainbraid.pipeline.simulate.cohort import Person
from brainbraid.workflows.atlas import REGIONS, template_labels, tissue_priors
from brainbraid.workflows.images import Array, Image

CENTRE = np.array([0.0, -17.0, 5.0])
"""The middle of the template's head, in mm."""
FIELD_OF_VIEW = (184, 220, 188)

_LOSS_PER_YEAR = 0.003
_WARP_KNOTS = (9, 10, 9)


@dataclass(frozen=True)
class Head:
    """Tissue fractions on a 2 mm grid in the template's space, and the map from a person's space to it."""

    labels: Image
    fluid: Array
    grey: Array
    white: Array
    muscle: Array
    fat: Array
    linear: Array
    """The affine part of the map."""
    warp: Image
    """What is added to it, in mm, as a function of the affine's result."""

    def to_template(self, points: Array) -> Array:
        """Carry points (..., 3) from the person's T1w space to the template's."""
        moved = apply_affine(self.linear, points)
        shifts = [sample(self.warp.like(self.warp.data[..., axis]), moved) for axis in range(3)]
        return np.asarray(moved + np.stack(shifts, axis=-1))

    def at(self, values: Array, points: Array) -> Array:
        """Read values on this head's grid at points of the template's space."""
        return sample(self.labels.like(values), points)


def grid(spacing: float, extent: tuple[float, ...] = FIELD_OF_VIEW, centre: Array = CENTRE) -> Image:
    """Make an RAS grid whose voxels hold their own coordinates."""
    shape = np.round(np.divide(extent, spacing)).astype(int)
    affine = from_matvec(np.eye(3) * spacing, centre - spacing * (shape - 1) / 2)
    return Image(apply_affine(affine, np.moveaxis(np.indices(shape.tolist()), 0, -1)), affine)


def sample(image: Image, points: Array, order: int = 1) -> Array:
    """Interpolate an image at points (..., 3), continuing its border outwards."""
    voxels = np.moveaxis(apply_affine(np.linalg.inv(image.affine), points), -1, 0)
    return np.asarray(ndimage.map_coordinates(image.data, voxels, order=order, mode="nearest"))


def random_pose(rng: np.random.Generator, shift: float, degrees: float) -> Array:
    """Draw a turn about the head's centre and a shift, of the given sizes and in random directions."""
    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    rotation = Rotation.from_rotvec(axis * degrees, degrees=True).as_matrix()
    return np.asarray(from_matvec(rotation, CENTRE - rotation @ CENTRE + shift * direction))


def rician(signal: Array, sigma: float, rng: np.random.Generator) -> Array:
    """Add the noise of a magnitude image."""
    real, imaginary = sigma * rng.standard_normal((2, *signal.shape), dtype=np.float32)
    return np.asarray(np.hypot(signal + real, imaginary))


def make_head(person: Person) -> Head:
    """Give the standard head a person's size, shape, age and atrophy."""
    rng = person.random("head")
    labels, (fluid, grey, white, muscle, fat), depth = _standard_head()

    loss = _LOSS_PER_YEAR * (person.age - 35) + rng.normal(0, 0.02, len(REGIONS) + 1)
    loss += person.atrophy()
    lost = grey * np.clip((loss[labels.data] - depth) / 0.2 + 0.5, 0, 1).astype(np.float32)

    size = rng.normal(0.92 if person.sex == "F" else 0.95, 0.015) + rng.normal(0, 0.012, 3)
    scaling = from_matvec(np.diag(1 / size), CENTRE - CENTRE / size)
    linear = scaling @ random_pose(rng, rng.uniform(0, 4), rng.uniform(0, 5))

    knots = grid(6.0)
    zoom = np.divide(knots.shape, _WARP_KNOTS)
    warp = np.stack([ndimage.zoom(rng.normal(0, 1.3, _WARP_KNOTS), zoom) for _ in range(3)], axis=-1)
    # The ventricles widen with age: what lies around them is read from nearer their middle.
    outwards = knots.data - (0, -12, 16)
    nearness = np.exp(-0.5 * ((outwards / (22, 36, 18)) ** 2).sum(axis=-1, keepdims=True))
    warp -= 0.004 * (person.age - 45) * nearness * outwards
    return Head(labels, fluid + lost, grey - lost, white, muscle, fat, linear, knots.like(warp))


def simulate_t1w(person: Person, head: Head) -> Image:
    """Image the head at 2 mm, with the site's contrast and noise and a smooth bias field."""
    rng, site = person.random("T1w"), person.site
    contrast = 0.22 * head.fluid + site.grey_intensity * head.grey + head.white
    contrast += 0.5 * head.muscle + 1.15 * head.fat
    voxels = grid(2.0)
    signal = head.at(contrast, head.to_template(voxels.data))
    bias = np.exp((voxels.data - CENTRE) @ rng.normal(0, 0.0008, 3))
    return voxels.like(np.rint(site.gain * rician(signal * bias, 0.018 * site.noise, rng)).astype(np.int16))


@cache
def _standard_head() -> tuple[Image, tuple[Array, ...], Array]:
    """Return the labels, the five tissues, and the order, from 0 to 1, in which grey matter is lost."""
    voxels = grid(2.0, (200, 232, 208))
    priors = tissue_priors()
    # The template is an average; a single brain has sharper borders. Sulci are kept open.
    sharp = (priors.data * np.array([1.6, 1, 1.1], np.float32)) ** 3
    sharp /= np.maximum(sharp.sum(axis=-1, keepdims=True), 1e-6)
    grey, white = (
        sample(priors.like(ndimage.gaussian_filter(sharp[..., tissue], 0.5)), voxels.data)
        for tissue in (1, 2)
    )
    labels = voxels.like(sample(template_labels("HO113"), voxels.data, order=0))

    def ellipsoid(centre: tuple[int, ...], radii: tuple[int, ...]) -> Array:
        radius = np.linalg.norm((voxels.data - centre) / radii, axis=-1)
        return np.asarray((radius - 1) * min(radii))

    def within(distance: Array, limit: float) -> Array:
        return np.asarray(np.clip((limit - distance) / 2 + 0.5, 0, 1), np.float32)

    brain = ndimage.binary_fill_holes(ndimage.gaussian_filter(grey + white, 1.5) > 0.35)
    outside = ndimage.gaussian_filter(ndimage.distance_transform_edt(~brain, sampling=2), 1)
    face, neck = ellipsoid((0, 30, -62), (62, 52, 62)), ellipsoid((0, -30, -90), (60, 64, 75))
    skin = np.minimum(outside - 14, np.minimum(face, neck))
    eyes = sum(within(ellipsoid((x, 58, -38), (12, 12, 12)), 0) for x in (-33, 33))
    air = within(ellipsoid((0, 35, -55), (10, 35, 16)), 0)
    soft = within(skin, 0) * (1 - within(outside, 8)) * (1 - air)
    fat = soft * (1 - eyes) * (1 - within(skin, -5)) + 0.15 * (within(outside, 6.5) - within(outside, 4.5))
    muscle = soft * (1 - eyes) * within(skin, -5)
    fluid = np.clip(within(outside, 2) - grey - white, 0, 1) + soft * eyes

    inwardness = ndimage.gaussian_filter(0.3 * white - fluid, 1.2)
    depth = np.full(grey.shape, np.inf, np.float32)
    for label in range(1, len(REGIONS) + 1):
        members = np.flatnonzero(labels.data == label)
        members = members[np.argsort(inwardness.flat[members])]
        depth.flat[members] = np.cumsum(grey.flat[members]) / grey.flat[members].sum()
    return labels, (fluid, grey, white, muscle, fat), depth
