"""When each frame of a PET scan was taken, and how much it counts in the average. No voxel is read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from brainbraid.workflows.images import Array, read_header
from brainbraid.workflows.scans import Scan, ScanError

DEFAULT_SPAN = 1800.0
"""Without a window, this many seconds at the end of the scan are averaged."""

_HALF_LIVES = {"F18": 6586.2, "C11": 1221.8, "O15": 122.24, "N13": 597.9, "G68": 4062.6}
"""In seconds, by the element's initial and the mass, as in ``F18``, ``18F`` and DICOM's ``^18^Fluorine``."""
_LONGEST_FRAME = 6 * 3600
"""In seconds. A longer frame was given in milliseconds."""


@dataclass(frozen=True)
class Weighting:
    """The share of each frame of each run in the average."""

    weights: tuple[tuple[float, ...], ...]
    window: tuple[float, float] | None
    """The seconds after injection that the frames cover, where the sidecars tell."""
    notes: tuple[str, ...] = ()
    """How unusual timing fields were read."""
    flags: tuple[str, ...] = ()

    def describe(self) -> str:
        if self.window is None:
            return "unknown"
        return "{:.3g} to {:.3g} minutes after injection".format(*(time / 60 for time in self.window))


def weigh_frames(scans: Sequence[Scan], window: tuple[float, float] | None = None) -> Weighting:
    """Weigh each frame by the time that it spends inside the window."""
    name = scans[0].path.name
    counts = [_count_frames(scan) for scan in scans]
    notes: list[str] = []
    times = [_frame_times(scan, count, notes) for scan, count in zip(scans, counts, strict=True)]
    known = [frames for frames in times if frames is not None]
    if len(known) < len(scans):
        lack = f"{name} lacks FrameTimesStart or FrameDuration"
        if window:
            raise ScanError(f"{lack}, so the window cannot be placed. Add them to its sidecar.")
        flags = (f"{lack}, so all frames count equally.",) if sum(counts) > 1 else ()
        return Weighting(tuple((1 / sum(counts),) * count for count in counts), None, flags=flags)

    starts, ends = np.hstack(known)
    low, high = window or (ends[ends > starts].max() - DEFAULT_SPAN, ends.max())
    inside = np.clip(np.minimum(ends, high) - np.maximum(starts, low), 0, None)
    flagged = []
    if window:
        said = (
            f"{name} spans minutes {starts.min() / 60:.3g} to {ends.max() / 60:.3g} after injection, which "
            f"covers {inside.sum() / (high - low):.0%} of the window {low / 60:g} to {high / 60:g}."
        )
        if inside.sum() < (high - low) / 2:
            raise ScanError(f"{said} Choose another window, or correct InjectionStart.")
        if inside.sum() < 0.9 * (high - low):
            flagged.append(said)
        if (ends - starts)[inside > 0].sum() > 2 * inside.sum():
            flagged.append(
                f"The frames of {name} are too long for the window: most of their time is outside it."
            )
    # A frame cannot be divided, so what is stated is the time of the frames that were used.
    used = (float(starts[inside > 0].min()), float(ends[inside > 0].max()))
    shares = np.split(inside / inside.sum(), np.cumsum(counts)[:-1])
    weights = [
        share * _decay_correction(scan, frames.mean(axis=0) - used[0], notes, flagged)
        for scan, share, frames in zip(scans, shares, known, strict=True)
    ]
    return Weighting(tuple(tuple(run.tolist()) for run in weights), used, tuple(notes), tuple(flagged))


def _count_frames(scan: Scan) -> int:
    shape = read_header(scan.path).shape
    if len(shape) > 4:
        raise ScanError(f"{scan.path.name} should have three or four axes, but has the shape {shape}.")
    return shape[3] if len(shape) == 4 else 1


def _numbers(scan: Scan, field: str) -> Array | None:
    value = scan.metadata.get(field)
    if value in (None, "n/a", []):
        return None
    try:
        numbers = np.array(value, float).ravel()
    except TypeError, ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise ScanError(f"{field} of {scan.path.name} should hold seconds, but holds {str(value)[:60]}.")
    return numbers


def _frame_times(scan: Scan, count: int, notes: list[str]) -> Array | None:
    """Return the starts and ends, (2, count), in seconds after injection."""
    name = scan.path.name
    starts, durations = _numbers(scan, "FrameTimesStart"), _numbers(scan, "FrameDuration")
    if starts is None or durations is None:
        return None
    injected = _numbers(scan, "InjectionStart")
    injection = 0.0 if injected is None else float(injected[0])
    if len(durations) == 1:
        durations = np.repeat(durations, len(starts))
    if len(starts) != len(durations) or count not in (1, len(starts), np.count_nonzero(durations)):
        raise ScanError(
            f"{name} has {count} frames, but {len(starts)} FrameTimesStart and {len(durations)} "
            "FrameDuration. They must agree: correct its sidecar."
        )
    if len(starts) > 2 and np.allclose(durations[:-1], starts[1:], atol=1):
        durations = durations - starts
        notes.append(f"FrameDuration of {name} holds the frames' ends, and was read as such.")
    if durations.min() < 0 or durations.max() == 0:
        raise ScanError(f"FrameDuration of {name} should be positive, but holds {durations.min():g}.")
    if durations.max() > _LONGEST_FRAME:
        durations = durations / 1000
        starts = starts / 1000 if np.abs(starts).max() > _LONGEST_FRAME else starts
        injection = injection / 1000 if abs(injection) > _LONGEST_FRAME else injection
        notes.append(f"The times of {name} are too large for seconds, and were read as milliseconds.")
    times = np.array([starts, starts + durations]) - injection
    if count != len(starts):
        times = times[:, durations > 0]
    # A single volume with several frames' times is their sum.
    return times if count > 1 else np.array([[times[0].min()], [times[1].max()]])


def _decay_correction(scan: Scan, seconds: Array, notes: list[str], flags: list[str]) -> Array:
    if scan.metadata.get("ImageDecayCorrected") is not False or len(seconds) == 1:
        return np.ones(len(seconds))
    nuclide = str(scan.metadata.get("TracerRadionuclide")).upper()
    key = next(filter(str.isalpha, nuclide), "") + "".join(filter(str.isdigit, nuclide))
    if key not in _HALF_LIVES:
        flags.append(f"{scan.path.name} is not corrected for decay, and {nuclide} has no known half-life.")
        return np.ones(len(seconds))
    notes.append(f"The frames of {scan.path.name} were corrected for the decay of {nuclide}.")
    return np.asarray(2 ** (seconds / _HALF_LIVES[key]))
