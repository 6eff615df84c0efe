"""Probabilistic tracking on the ball-and-sticks posterior, as Probtrackx does it."""

import math

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    Field,
    Vector,
    row_at,
)
from brainbraid.workflows.diffusion.tracking.lanes import Lanes
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, drawn_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.peaks import drawn_fibre, nearest_fibre
from brainbraid.workflows.diffusion.tracking.shells import determines
from brainbraid.workflows.diffusion.tracking.sticks import SAMPLES, sample_sticks
from brainbraid.workflows.images import Array

SUPPORTED = 0.05
"""The least volume fraction of a stick that is followed."""


def prepare(models: LocalModels) -> Tracker:
    """Follow the nearest supported stick of a posterior sample, drawn anew at each step (Behrens 2007).

    :mod:`~..sticks` has the model. Behrens ends a line at a turn over 80 degrees; our limit is tighter, and
    a draw beyond it is made again.
    """
    start = _first_sticks(models)
    hidden_noise = math.sqrt(models.noise**2 - models.residual_noise**2)
    references = int(models.gradients.reference.sum())
    samples = sample_sticks(models.shell, references, start, hidden_noise, models.settings.random_seed)
    samples.view(np.int32)[samples[..., 3:] < 127 * SUPPORTED] = 0
    facts = {"MaximumAngle": models.settings.max_drawn_angle, "Sticks": start.shape[1], "Samples": SAMPLES}
    return Tracker(_TRACE, samples, facts)


def _first_sticks(models: LocalModels) -> Array:
    """Where the chains start: at the ODF's peaks, with as many sticks as the directions can carry."""
    gradients = models.shell.gradients
    if not determines(gradients, 4):
        return np.column_stack([models.tensors.principal, np.ones(len(models.voxels))])[:, None]
    sticks = 3 if gradients.count_directions() >= 50 else 2
    peaks = models.separated_peaks
    start = np.take_along_axis(peaks, np.argsort(-peaks[..., 3:], axis=1, kind="stable")[:, :sticks], axis=1)
    for stick in range(sticks):
        absent = start[:, stick, 3] == 0
        start[absent, stick, :3] = np.roll(models.tensors.principal[absent], stick, axis=1)
    start[start[:, 0, 3] == 0, 0, 3] = 1
    start[..., 3] /= start[..., 3].sum(axis=1, keepdims=True)
    return start


@inline
def _start(samples: Array, field: Field, seed: Vector, chance: int) -> Vector:
    return drawn_fibre(samples[row_at(field, seed), (chance >> 30) % samples.shape[1]], chance)


@inline
def _draw(samples: Array, row: np.uint32, heading: Vector, chance: int) -> Vector:
    return nearest_fibre(samples[row, np.uint32(chance * samples.shape[1] >> 32)], heading)[1]


@inline
def _advance(samples: Array, field: Field, lanes: Lanes) -> None:
    drawn_step(_draw, samples, field, lanes)


_TRACE = tracking_loop(_start, _advance)
