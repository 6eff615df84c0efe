"""Registering one image to another or to the template, and judging whether it worked."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from nibabel.affines import from_matvec

from brainbraid.workflows import atlas
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration.grids import shrink, smooth
from brainbraid.workflows.registration.linear import Match, align_linear, flatten
from brainbraid.workflows.registration.nonlinear import Level, deform
from brainbraid.workflows.registration.transform import Transform
from brainbraid.workflows.scans import ScanError

_SMOOTH_WARP = (Level(6, 20, 2, 0.7), Level(3, 15, 2.5, 0.8))
_BRIGHTNESS = {"b0": (1.0, 0.45, 0.3), "fa": (0.03, 0.12, 0.5), "pet": (0.05, 1.0, 0.4)}
"""The usual values of CSF, grey matter and white matter, to paint the template in another contrast."""
MIN_QUALITY = 0.3


@dataclass(frozen=True)
class Registration:
    """A transform from fixed to moving points, and how far to trust it."""

    transform: Transform
    quality: float
    """The share of the information between the images, inside the brain, that an 8 mm shift destroys."""
    flags: tuple[str, ...] = ()
    """Why the registration looks failed, if it does."""


def register(
    fixed: Image,
    moving: Image,
    *,
    model: Literal["rigid", "affine", "nonlinear"] = "rigid",
    mask: Array | None = None,
    initial: Transform | None = None,
) -> Registration:
    """Align two 3D images of any contrasts.

    ``mask`` marks the brain on the fixed grid; without it, all that is brighter than the mean counts,
    and scalp and neck can then leave an echo-planar slab a millimetre or two off.
    Without ``initial``, the headers need only agree on the axes to within about 45 degrees.
    """
    mask = fixed.data > fixed.data.mean() if mask is None else mask > 0
    if not mask.any() or np.ptp(fixed.data) == 0 or np.ptp(moving.data) == 0:
        raise ScanError("An image to be aligned is empty or holds one value throughout. Convert it again.")
    start = None if initial is None else initial.matrix
    transform = Transform(align_linear(fixed, moving, mask, affine=model != "rigid", initial=start))
    quality = _sharpness(fixed, moving, mask, transform.matrix)
    flags = []
    if quality < MIN_QUALITY:
        flags.append(f"Registration seems to have failed: its quality is {quality:.2f}, under {MIN_QUALITY}.")
    stretch = np.linalg.svd(transform.matrix[:3, :3], compute_uv=False)
    if stretch[0] > 1.4 or stretch[2] < 0.6 or stretch[0] > 1.45 * stretch[2]:
        flags.append(
            f"Registration seems to have failed: it scales the head by {stretch[2]:.2f} to {stretch[0]:.2f}."
        )
    if model == "nonlinear":
        transform = deform(fixed, moving, transform, mask, _SMOOTH_WARP)
    return Registration(transform, quality, tuple(flags))


def register_to_template(
    image: Image, *, contrast: Literal["t1", "b0", "fa", "pet"], mask: Array | None = None
) -> Registration:
    """Align the template (fixed) with a scan (moving), whose brain ``mask`` marks.

    PET gets an affine transform, since it holds too little anatomy to guide a warp.
    """
    if contrast == "t1":
        fixed = atlas.template()
    else:
        priors = atlas.tissue_priors()
        fixed = priors.like(priors.data @ np.array(_BRIGHTNESS[contrast], np.float32))
    fixed = shrink(fixed, 2)
    brain = atlas.template().data[::2, ::2, ::2] > 0
    moving = image if mask is None else image.like(image.data * (mask > 0))
    return register(fixed, moving, model="affine" if contrast == "pet" else "nonlinear", mask=brain)


def _sharpness(fixed: Image, moving: Image, mask: Array, matrix: Array) -> float:
    """Judge by the brain's interior, as outlines match in a failed registration too."""
    box = fixed.box_around(mask, 8)
    depth = smooth(shrink(fixed.like(mask).crop(box), 3), 6)
    inside = depth.data >= 0.97 * depth.data.max()
    fixed, moving = flatten(shrink(fixed.crop(box), 3)), flatten(shrink(moving, 3))
    match = Match.between(fixed, moving, depth.like(inside), 20_000, 20)
    shifts = 8 * np.vstack([np.eye(3), -np.eye(3)])
    nearby = np.mean([match.information(matrix @ from_matvec(np.eye(3), shift))[0] for shift in shifts])
    return float(max(1 - (nearby + 0.01) / (match.information(matrix)[0] + 0.01), 0))
