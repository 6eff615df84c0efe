"""Choosing the best evidence of a scan's susceptibility distortion, and estimating the field from it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from brainbraid.workflows.diffusion.fieldmaps import measured_field
from brainbraid.workflows.diffusion.gradients import Gradients, read_gradients
from brainbraid.workflows.diffusion.masking import brain_mask, grow, local_mean
from brainbraid.workflows.diffusion.motion import Motion, estimate_motion, mean_volume, realigned
from brainbraid.workflows.diffusion.resampling import Placement, undistort
from brainbraid.workflows.diffusion.runs import (
    PhaseEncoding,
    Run,
    anatomical_volumes,
    in_ras_order,
    phase_encoding,
)
from brainbraid.workflows.diffusion.series import read_series
from brainbraid.workflows.diffusion.unwarping import ANATOMY, PAIR, View, fit_field
from brainbraid.workflows.images import Array, Image, load_image
from brainbraid.workflows.products import Product
from brainbraid.workflows.registration import Transform, register, resample
from brainbraid.workflows.registration.grids import shrink
from brainbraid.workflows.scans import Anatomy, FieldMap, Scan, ScanError


@dataclass(frozen=True, eq=False)
class Echo:
    """The mean images of an echo-planar series, with its motion undone."""

    name: str
    phase: PhaseEncoding | None
    b0: Image | None
    weighted: Image | None = None
    """The mean of the largest shell."""
    spread: Image | None = None
    """Its standard deviation across directions, which shows the white matter."""

    @classmethod
    def of(cls, run: Run, motion: Motion) -> Echo:
        """Summarise a run."""
        image, references = run.image(), np.flatnonzero(run.gradients.reference)
        b0 = image.like(mean_volume(image, motion, references)) if len(references) else None
        if not run.gradients.directed.any():
            return cls(run.name, run.phase, b0)
        rows, (total, squares) = anatomical_volumes(run.gradients), np.zeros((2, *image.shape))
        for volume in realigned(image, motion, rows):
            total += volume
            squares += volume**2
        mean = total / len(rows)
        spread = np.sqrt(np.maximum(squares / len(rows) - mean**2, 0))
        return cls(run.name, run.phase, b0, *(image.like(one.astype(np.float32)) for one in (mean, spread)))

    @property
    def image(self) -> Image:
        """The b0, or failing that the weighted image."""
        image = self.b0 or self.weighted
        assert image
        return image

    @property
    def shift(self) -> Array:
        """World mm per Hz; zero if the phase encoding is unknown."""
        return self.phase.shift(self.image.affine) if self.phase else np.zeros(3)

    def opposes(self, other: Echo) -> bool:
        """Whether both have a b0, and are known to be distorted in clearly different directions."""
        if not all(echo.b0 and echo.phase and echo.phase.sign for echo in (self, other)):
            return False
        return bool(self.shift @ other.shift < 0.3 * np.linalg.norm(self.shift) * np.linalg.norm(other.shift))


@dataclass(frozen=True, eq=False)
class Distortion:
    """The off-resonance field in Hz on the first run's grid, and where each run lies."""

    field: Image
    placements: tuple[Placement, ...]
    product: Product


def estimate_distortion(
    echoes: list[Echo],
    mask: Array,
    fieldmaps: tuple[FieldMap, ...],
    anatomy: Anatomy | None,
    *,
    correct: bool,
) -> Distortion:
    """Estimate the field from the best source that can be used, and align every run with the first."""
    echoes = [echoes[0], *(_timed_like(echo, echoes[0]) for echo in echoes[1:])]
    first, flags = echoes[0], list[str]()
    field, known = np.zeros(first.image.shape, np.float32), dict[str, Array]()
    if not correct:
        method = "none"
    elif first.phase is None:
        method = "none: the sidecar gives no phase-encoding axis"
    else:
        method = "none: there is no opposite phase encoding, usable field map or T1w"
        for source, estimate in _sources(echoes, mask, fieldmaps, anatomy, flags):
            try:
                field, known = estimate()
            except ScanError as error:
                flags.append(f"A source of susceptibility correction was passed over: {error}")
            else:
                method = source
                break
    grid = first.image.like(field.astype(np.float32))
    placements = [Placement(np.eye(4), first.shift)]
    for echo in echoes[1:]:
        placement = Placement(known.get(echo.name, np.eye(4)), echo.shift if echo.phase else first.shift)
        if echo.name not in known:
            placement = _place(echo, placement, first, grid, mask, flags)
        placements.append(placement)
    if not field.any() and any(first.opposes(echo) for echo in echoes[1:]):
        flags.append("Runs of different phase encoding were merged with their distortions uncorrected.")
    metrics = {}
    if field.any():
        displacement = np.abs(field[mask] - np.median(field[mask])) * np.linalg.norm(first.shift)
        metrics["distortion_mm"] = float(np.percentile(displacement, 95))
    product = Product(flags=tuple(flags), facts={"Susceptibility correction": method}, metrics=metrics)
    return Distortion(grid, tuple(placements), product)


_Estimate = tuple[Array, dict[str, Array]]
"""A field, and the placements of any runs that were found with it."""


def _sources(
    echoes: list[Echo],
    mask: Array,
    fieldmaps: tuple[FieldMap, ...],
    anatomy: Anatomy | None,
    flags: list[str],
) -> Iterator[tuple[str, Callable[[], _Estimate]]]:
    """Every way to estimate the field, best first."""
    first = echoes[0]
    for echo in echoes[1:]:
        if first.opposes(echo):
            yield f"opposite phase encoding ({echo.name})", partial(_from_pair, first, echo, mask)
    if epis := [scan for fieldmap in fieldmaps for suffix, scan in fieldmap.images if suffix == "epi"]:
        names = ", ".join(scan.path.name for scan in epis)
        yield f"opposite phase encoding ({names})", partial(_from_epis, first, epis, mask, flags)
    for fieldmap in fieldmaps:
        if names := ", ".join(scan.path.name for suffix, scan in fieldmap.images if suffix != "epi"):
            yield f"field map ({names})", partial(_from_gradient_echo, first, fieldmap, mask, flags)
    if anatomy:
        yield "against the T1w", partial(_from_anatomy, first, anatomy, mask)


def _from_pair(first: Echo, other: Echo, mask: Array) -> _Estimate:
    start = register(first.image, other.image, mask=mask).transform.matrix
    views = [View(_channels(echo.image), echo.shift) for echo in (first, other)]
    field, placement = fit_field(views[0], views[1], mask, start, PAIR)
    return field, {other.name: placement}


def _from_epis(first: Echo, scans: list[Scan], mask: Array, flags: list[str]) -> _Estimate:
    """Prefer a pair among the field map's own images, which surely share their contrast."""
    echoes = [_timed_like(_load_epi(scan), first) for scan in scans]
    for one in echoes:
        for other in echoes:
            if one.opposes(other) and _is_timed(first):
                field = one.image.like(_from_pair(one, other, brain_mask(one.image))[0])
                straight = undistort(one.image, Placement(np.eye(4), one.shift), field)
                return _carry(first, field, straight, mask, flags), {}
    for echo in echoes:
        if first.opposes(echo):
            return _from_pair(first, echo, mask)[0], {}
    raise ScanError(f"the sidecars show no phase encoding in {scans[0].path.name} opposite to the scan's.")


def _from_gradient_echo(first: Echo, fieldmap: FieldMap, mask: Array, flags: list[str]) -> _Estimate:
    if not _is_timed(first):
        raise ScanError(f"{first.name} has no TotalReadoutTime or EffectiveEchoSpacing to scale it by.")
    return _carry(first, *measured_field(fieldmap), mask, flags), {}


def _from_anatomy(first: Echo, anatomy: Anatomy, mask: Array) -> _Estimate:
    t1w, brain = load_image(anatomy.t1w), load_image(anatomy.mask).data > 0
    found = register(t1w, first.image, mask=brain)
    if found.flags:
        raise ScanError(f"{first.name} could not be aligned with the T1w.")
    start = found.transform.inverse().matrix
    box = t1w.box_around(brain, 20.0)
    maps = np.concatenate(
        [load_image(anatomy.tissues).data[box], np.ones((*brain[box].shape, 1), "f4")], axis=3
    )
    tissues = View(shrink(t1w.crop(box).like(maps), 2), np.zeros(3))
    channels = _channels(*(image for image in (first.b0, first.weighted, first.spread) if image))
    shading = local_mean(first.weighted or first.image, mask, 12.0)
    scan = View(channels.like(channels.data / shading[..., None]), first.shift)
    return fit_field(scan, tissues, mask, start, ANATOMY)[0], {}


def _carry(first: Echo, field: Image, undistorted: Image, mask: Array, flags: list[str]) -> Array:
    """Bring a field from the grid of an undistorted image to the scan's, and check its sign.

    Makers differ in the sign of their phase, and some sidecars give no polarity. So the sign is the one
    that makes the scan more like the undistorted image.
    """
    assert first.phase
    start = register(first.image, undistorted, mask=mask).transform
    around = grow(mask, first.image.spacing, 6.0)
    trials = []
    for sign in (1, -1):
        transform = start
        for _ in range(2):
            carried = resample(field.like(sign * field.data), first.image, transform, extend=True)
            straight = undistort(first.image, Placement(np.eye(4), first.shift), carried)
            transform = register(straight, undistorted, mask=mask, initial=transform).transform
        information = _information(
            straight.data[around], resample(undistorted, straight, transform).data[around]
        )
        trials.append((information, carried.data))
    if trials[1][0] <= trials[0][0] * (1.02 if first.phase.sign else 1):
        return trials[0][1]
    if first.phase.sign:
        flags.append(
            f"The field map fits {first.name} better with its sign reversed, and was used so. "
            "Check PhaseEncodingDirection and the order of the echo times."
        )
    return trials[1][1]


def _place(
    echo: Echo, placement: Placement, first: Echo, field: Image, mask: Array, flags: list[str]
) -> Placement:
    """Align a further run with the first. Undistorting it needs its place, so the two alternate."""
    both = [first.weighted, echo.weighted]
    fixed, moving = (both[0], both[1]) if both[0] and both[1] else (first.image, echo.image)
    placement = replace(placement, matrix=register(fixed, moving, mask=mask).transform.matrix)
    fixed = undistort(fixed, Placement(np.eye(4), first.shift), field)
    for _ in range(2):
        straight = undistort(moving, placement, field)
        found = register(fixed, straight, mask=mask & (straight.data > 0), initial=Transform())
        placement = replace(placement, matrix=placement.matrix @ found.transform.matrix)
    flags.extend(f"{echo.name} to {first.name}: {flag}" for flag in found.flags)
    return placement


def _load_epi(scan: Scan) -> Echo:
    stored = read_series(scan.path)
    data = stored.data
    table = (
        read_gradients(scan.bval, scan.bvec, stored.affine, data.shape[3], image=scan.path)
        if scan.bval and scan.bvec
        else None
    )
    if table is not None:
        keep = table.reference
    else:
        levels = data.mean(axis=(0, 1, 2))
        keep = levels > 0.8 * levels.max()
    if not keep.any():
        raise ScanError(f"{scan.path.name} has no b0.")
    image = in_ras_order(stored.like(data[..., keep]))
    count = image.data.shape[3]
    mask = brain_mask(image.like(image.data[..., 0]))
    if not mask.any():
        raise ScanError(f"{scan.path.name} shows no brain.")
    references = Gradients(np.zeros(count), np.zeros((count, 3)), np.zeros(count))
    mean = mean_volume(image, estimate_motion(image, references, mask, None), np.arange(count))
    return Echo(scan.path.name, phase_encoding(scan, stored), image.like(mean))


def _is_timed(echo: Echo) -> bool:
    return bool(echo.phase and echo.phase.readout)


def _timed_like(echo: Echo, first: Echo) -> Echo:
    """Take two series to have the same readout time unless both record theirs."""
    if echo.phase is None or first.phase is None or (_is_timed(echo) and _is_timed(first)):
        return echo
    return replace(echo, phase=replace(echo.phase, readout=first.phase.readout))


def _channels(*images: Image) -> Image:
    return images[0].like(np.stack([image.data for image in images], axis=-1))


def _information(one: Array, other: Array) -> float:
    """The mutual information of two samples."""
    one, other = (np.minimum(values, np.percentile(values, 99)) for values in (one, other))
    joint = np.histogram2d(one, other, 24)[0]
    joint /= joint.sum()
    filled = joint > 0
    return float(
        joint[filled] @ np.log(joint[filled] / np.outer(joint.sum(axis=1), joint.sum(axis=0))[filled])
    )
