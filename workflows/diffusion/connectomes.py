"""From a clean diffusion scan, a mask and regions to one network per tracker."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainbraid.workflows.diffusion.gradients import (
    Gradients,
    identify_volumes,
    read_gradients,
    require_tensor,
)
from brainbraid.workflows.diffusion.parcellations import read_parcellation
from brainbraid.workflows.diffusion.series import read_series
from brainbraid.workflows.diffusion.tracking.edges import EdgeCounter, Parcellation
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.networks import Network, prepare_tracker, trace_network
from brainbraid.workflows.diffusion.tracking.settings import TRACKERS, TrackingSettings
from brainbraid.workflows.diffusion.tracking.shells import Unsuitable
from brainbraid.workflows.images import Array, Image, load_image, read_header
from brainbraid.workflows.scans import ScanError


@dataclass(frozen=True, eq=False)
class Tracking:
    """The networks of a scan, and the tensor's maps on its grid."""

    networks: dict[str, Network]
    skipped: dict[str, str]
    """For each tracker that could not run, a sentence that says why."""
    fa: Array
    md: Array
    """In mm2/s."""
    principal: Array
    """(x, y, z, 3) unit vectors along the world's axes."""
    facts: dict[str, str]


def track_scan(
    dwi: Image,
    gradients: Gradients,
    mask: Array,
    parcellations: Mapping[str, Parcellation],
    settings: TrackingSettings,
    *,
    noise: float | None = None,
    tractograms: Path | None = None,
    scanned: Array | None = None,
) -> Tracking:
    """Run the trackers on local models that they share.

    ``mask`` lies on the scan's grid and bounds the streamlines. A region with no voxel in ``scanned``,
    which by default is the mask, gets NaN. ``noise`` is the standard deviation before any denoising, in
    the data's units. ``tractograms`` is a folder that gets each tracker's streamlines as ``<tracker>.tck``.
    """
    require_tensor(gradients[~gradients.ambiguous], "The scan")
    mask = np.asarray(mask, bool)
    usable = mask & (dwi.data[..., gradients.reference].sum(axis=-1) > 0)
    if not usable.any():
        raise ScanError("No voxel of the mask holds any unweighted signal. Check the mask and the b-values.")
    models = LocalModels(dwi, gradients, usable, settings, noise)
    tensors = models.tensors
    if not tensors.fa.max() >= settings.min_fa:
        raise ScanError(
            f"There is nowhere to seed: expected FA of {settings.min_fa:g} or more within the mask, found "
            f"{tensors.fa.max():.2f} at most. Check the mask and the gradient table."
        )
    extent = dwi.like(usable if scanned is None else np.asarray(scanned, bool))
    counters = {key: EdgeCounter(regions, extent, settings) for key, regions in parcellations.items()}
    if tractograms:
        tractograms.mkdir(parents=True, exist_ok=True)
    networks, skipped = {}, {}
    for name in dict.fromkeys(settings.trackers):
        path = tractograms / f"{name}.tck" if tractograms else None
        try:
            networks[name] = trace_network(prepare_tracker(name, models), models, counters, path)
        except Unsuitable as reason:
            skipped[name] = f"{name} did not run: {reason}."
    fa, md, principal = (models.on_grid(values) for values in (tensors.fa, tensors.md, tensors.principal))
    return Tracking(networks, skipped, fa, md, principal, models.facts)


def build_connectomes(
    dwi: Path | str,
    bval: Path | str,
    bvec: Path | str,
    labels: Path | str,
    mask: Path | str,
    *,
    trackers: Sequence[str] = tuple(TRACKERS),
    seeds: int = TrackingSettings.seeds,
    edges: str = TrackingSettings.edges,
    tractograms: Path | str | None = None,
    **settings: Any,
) -> dict[str, pd.DataFrame]:
    """Build a structural network with each tracker.

    Parameters
    ----------
    dwi, bval, bvec
        A corrected 4D scan and its gradient table, in the BIDS (FSL) convention.
    labels
        The regions, on any grid in the scan's space. :mod:`~.parcellations` says how they get names.
    mask
        Where streamlines may run, on the scan's grid: the brain or its white matter.
    trackers
        Names from ``TRACKERS``. One that the scan cannot support is left out with a warning.
    seeds
        For each tracker; ``hough`` gets a twentieth unless ``hough_seeds`` is given.
    edges
        Whether a streamline links all the regions that it passes ``"through"``, or those at its ``"ends"``.
    tractograms
        A folder that gets each tracker's streamlines as ``<tracker>.tck``.
    **settings
        Further fields of :class:`~.tracking.settings.TrackingSettings`, such as ``random_seed``.

    Returns
    -------
    For each tracker a symmetric frame with a zero diagonal: the share of its streamlines that link each
    pair of regions. A region that the scan does not cover has NaN.
    """
    names = (trackers,) if isinstance(trackers, str) else tuple(trackers)
    chosen = TrackingSettings(trackers=names, seeds=seeds, edges=edges, **settings)
    dwi, labels = Path(dwi), Path(labels)
    if len(shape := read_header(dwi).shape) != 4:
        raise ScanError(f"{dwi.name}: expected a 4D diffusion scan, found the shape {shape}.")
    scan = read_series(dwi)
    scanned = np.asarray(scan.data.any(axis=-1))
    if not scanned.any():
        raise ScanError(f"{dwi.name} holds only zeros. Convert it again.")
    gradients = read_gradients(bval, bvec, scan.affine, scan.data.shape[3], image=dwi)
    gradients, _ = identify_volumes(gradients, scan.data)
    require_tensor(gradients[~gradients.ambiguous], dwi)
    inside = _read_mask(Path(mask), scan, dwi)
    regions = read_parcellation(labels)
    if not EdgeCounter(regions, scan.like(scanned), chosen).measured.any():
        raise ScanError(f"No region of {labels.name} overlaps {dwi.name}. Register the labels to the scan.")
    folder = None if tractograms is None else Path(tractograms)
    result = track_scan(scan, gradients, inside, {"": regions}, chosen, tractograms=folder, scanned=scanned)
    if not result.networks:
        raise ScanError(f"{dwi.name}: {' '.join(result.skipped.values())}")
    for reason in result.skipped.values():
        warnings.warn(f"{dwi.name}: {reason}", stacklevel=2)
    return {name: network.matrices[""] for name, network in result.networks.items()}


def _read_mask(path: Path, scan: Image, dwi: Path) -> Array:
    mask = load_image(path)
    if mask.data.shape != scan.shape or not np.allclose(mask.affine, scan.affine, atol=0.01):
        raise ScanError(
            f"{path.name} is not on the grid of {dwi.name}: expected the shape {scan.shape} and the affine "
            f"{scan.affine[:3].round(2).tolist()}, found {mask.data.shape} and "
            f"{mask.affine[:3].round(2).tolist()}. Resample it to the scan."
        )
    if not mask.data.max() > 0:
        raise ScanError(f"{path.name} is empty. Give a mask of the brain or of its white matter.")
    # A map of probabilities counts from one half.
    return np.asarray(mask.data >= 0.5 * min(mask.data.max(), 1))
