"""One tracker's run: seeds in, matrices out, a batch at a time so that memory does not grow with seeds."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainbraid.workflows.diffusion.tracking.edges import EdgeCounter
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker
from brainbraid.workflows.diffusion.tracking.shells import Unsuitable
from brainbraid.workflows.diffusion.tracking.tractograms import tck_writer
from brainbraid.workflows.images import Array
from brainbraid.workflows.threads import each

SAMPLE_SIZE = 2000
"""The most streamlines that a network keeps for figures."""

# Multiples of these fill a cube more evenly than random points do (Roberts' R3 sequence).
_LATTICE = 1.2207440846057595 ** -np.arange(1.0, 4.0)
_BATCH_POINTS = 1 << 20


@dataclass(frozen=True, eq=False)
class Network:
    """What one tracker found."""

    matrices: dict[str, pd.DataFrame]
    """Per parcellation, the share of the kept streamlines that link each pair of regions."""
    seeds: int
    streamlines: int
    """How many were kept: those of an allowed length."""
    steps: int
    """The steps of all kept streamlines."""
    mean_length: float
    sample: list[Array]
    """Streamlines from all over the brain, each (points, 3) in world mm."""
    metadata: dict[str, Any]
    """Settings and facts for a sidecar."""


class _Seeds:
    """Seeds spread evenly over the seed voxels, in the order of memory, each with a random stream."""

    def __init__(self, models: LocalModels, tracker: Tracker) -> None:
        weights = (models.tensors.fa >= models.settings.min_fa).astype(float)
        if tracker.seed_weights is not None:
            weights *= tracker.seed_weights
        self.count = tracker.seeds or models.settings.seeds
        self._voxels = np.ascontiguousarray(models.voxels, float)
        self._quotas = np.cumsum(weights) * (self.count / weights.sum())
        self._random_seed = models.settings.random_seed
        self._shift = np.random.default_rng(self._random_seed).random(3)

    def take(self, first: int, most: int) -> tuple[Array, Array]:
        numbers = np.arange(first, min(first + most, self.count))
        low, high = np.searchsorted(self._quotas, numbers[[0, -1]] + 0.5)
        voxels = self._voxels.take(low + np.searchsorted(self._quotas[low:high], numbers + 0.5), axis=0)
        within = numbers[:, None] * _LATTICE + self._shift
        within -= np.rint(within)
        streams = np.random.PCG64([self._random_seed, 1]).advance(first).random_raw(len(numbers))
        return voxels + 0.999 * within, streams


def prepare_tracker(name: str, models: LocalModels) -> Tracker:
    """Fit what one of ``TRACKERS`` needs and no other has fitted yet."""
    tracker: Tracker = import_module(f"{__package__}.trackers.{name}").prepare(models)
    return tracker


def trace_network(
    tracker: Tracker, models: LocalModels, counters: Mapping[str, EdgeCounter], tractogram: Path | None = None
) -> Network:
    """Trace from all seeds and count the links; stream the streamlines into a ``.tck`` file if named."""
    settings = models.settings
    seeds = _Seeds(models, tracker)
    fewest = max(math.ceil(settings.min_length / settings.step), 1) + 1
    most = int(settings.max_length / settings.step) + 1
    size = min(tracker.batch, _BATCH_POINTS // most)
    stride = math.ceil(seeds.count / SAMPLE_SIZE)

    def trace_batch(first: int) -> tuple[Array, Array, list[Array], dict[str, Array]]:
        positions, streams = seeds.take(first, size)
        points = np.empty((len(positions) * most + 1, 3), np.float32)
        counts = np.zeros(len(positions), np.int64)
        tracker.trace(tracker.model, models.field, positions, streams, fewest, most, points, counts)
        ends = np.cumsum(counts)
        shown = range(-first % stride, len(counts), stride)
        lines = [points[ends[seed] - counts[seed] : ends[seed]].copy() for seed in shown if counts[seed]]
        counts = counts[counts > 0]
        return points, counts, lines, {key: one.count(points, counts) for key, one in counters.items()}

    links = {key: np.zeros((len(one.names),) * 2, np.int64) for key, one in counters.items()}
    sample: list[Array] = []
    kept = steps = 0
    with tck_writer(tractogram) if tractogram else nullcontext() as write:
        for points, counts, lines, found in each(trace_batch, range(0, seeds.count, size)):
            kept += len(counts)
            steps += int(counts.sum()) - len(counts)
            sample += lines
            for key in links:
                links[key] += found[key]
            if write:
                write(points, counts)
    if not kept:
        if tractogram:
            tractogram.unlink()
        raise Unsuitable(
            f"none of its {seeds.count} seeds gave a streamline of {settings.min_length:g} to "
            f"{settings.max_length:g} mm. Check the mask, the gradient table and the voxel size"
        )
    metadata = {
        "Edges": settings.edges,
        **({"EndRadius": settings.end_radius} if settings.edges == "ends" else {}),
        "Seeds": seeds.count,
        "Streamlines": kept,
        "RandomSeed": settings.random_seed,
        "StepSize": settings.step,
        "LengthRange": [settings.min_length, settings.max_length],
        "MinimumFA": settings.min_fa,
        **tracker.facts,
    }
    matrices = {key: one.shares(links[key], kept) for key, one in counters.items()}
    return Network(matrices, seeds.count, kept, steps, settings.step * steps / kept, sample, metadata)
