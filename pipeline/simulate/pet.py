"""A simulated FDG scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from brainbraid.pipeline.simulate.cohort import LOW_UPTAKE, Person
from brainbraid.pipeline.simulate.head import Head, grid, random_pose
from brainbraid.workflows.atlas import CEREBELLUM, REGIONS
from brainbraid.workflows.images import Array, Image

TRACER = "FDG"

_DEFICIT = 0.35
_START, _DURATION = 1800, 1800


def draw_poses(person: Person, shift: float = 15, degrees: float = 8) -> list[Array]:
    """Draw each frame's map from the scanner's space to the T1w's: one offset, then a slow drift."""
    rng = person.random("PET poses")
    poses = [random_pose(rng, shift, degrees)]
    for _ in range(1, person.pet_frames):
        poses.append(poses[-1] @ random_pose(rng, 1.5, 1))
    return poses


def simulate_pet(
    person: Person, head: Head, poses: Sequence[Array], white: float = 0.28, scalp: float = 0.14
) -> tuple[Image, dict[str, Any]]:
    """Image the uptake at 3 mm, one frame to each pose, and return it with its sidecar.

    ``white`` and ``scalp`` are the uptake of those tissues where that of the cortex is 1.
    """
    rng = person.random("PET")
    uptake = rng.normal(1, 0.025, len(REGIONS) + 1) * (1 - _DEFICIT * person.planted(LOW_UPTAKE))
    uptake[list(CEREBELLUM)] = 0.85
    activity = (
        uptake[head.labels.data] * head.grey + white * head.white + scalp * (head.muscle + head.fat / 2)
    )
    activity = ndimage.gaussian_filter(activity, person.site.pet_fwhm / 2.355 / head.labels.spacing)

    durations = np.linspace(1, 2, len(poses))
    durations = np.rint(_DURATION * durations / durations.sum())
    dose = rng.uniform(6000, 10000)
    voxels = grid(3.0, (222, 246, 204))
    frames = []
    for pose, duration in zip(poses, durations, strict=True):
        signal = head.at(activity, head.to_template(apply_affine(pose, voxels.data)))
        # Reconstruction leaves noise that is correlated, and grows as the root of the counts.
        noise = ndimage.gaussian_filter(rng.standard_normal(signal.shape), 0.6)
        sigma = 0.12 * person.site.noise * np.sqrt((signal + 0.01) * _DURATION / duration)
        frames.append(np.rint(dose * np.maximum(signal + sigma * noise, 0)).astype(np.int16))
    sidecar = {
        "TracerName": TRACER,
        "TracerRadionuclide": "F18",
        "Units": "Bq/mL",
        "InjectionStart": 0,
        "ScanStart": _START,
        "FrameTimesStart": (_START + np.cumsum(durations) - durations).tolist(),
        "FrameDuration": durations.tolist(),
        "ImageDecayCorrected": True,
        "ImageDecayCorrectionTime": 0,
    }
    return voxels.like(np.stack(frames, axis=-1) if len(frames) > 1 else frames[0]), sidecar
