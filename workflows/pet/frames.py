"""Undoing head motion between the frames of a PET scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine

from brainbraid.workflows.images import Array, Image, load_image, read_header, reading
from brainbraid.workflows.pet.timing import weigh_frames
from brainbraid.workflows.products import Product
from brainbraid.workflows.registration import Transform, register, resample, smooth
from brainbraid.workflows.registration.grids import shrink
from brainbraid.workflows.scans import Scan, ScanError
from brainbraid.workflows.threads import each

_MUCH_MOTION = 8.0
"""Millimetres, beyond which the attenuation map no longer fits the head."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One frame of the window."""

    path: Path
    weight: float
    motion: Array
    """From points of the first frame, which is the one that counts most, to this one's."""


def align_frames(
    scans: tuple[Scan, ...], window: tuple[float, float] | None, folder: Path
) -> tuple[tuple[Frame, ...], Product]:
    """Align the frames inside the window to the one that counts most."""
    weighting = weigh_frames(scans, window)
    flags = [*weighting.flags, *(note for scan in scans for note in read_header(scan.path).notes)]
    found = []
    for run, (scan, weights) in enumerate(zip(scans, weighting.weights, strict=True)):
        indices = np.flatnonzero(weights).tolist()
        paths = [folder / f"run{run}_frame{index}.nii" for index in indices]
        copies = each(_set_aside, _read_frames(scan.path, indices), paths)
        for index, path, copy in zip(indices, paths, copies, strict=True):
            if copy is None:
                flags.append(f"Frame {index + 1} of {scan.path.name} is empty, and was left out.")
            else:
                found.append((weights[index], run, path, copy))
    if not found:
        raise ScanError(f"{scans[0].path.name} is empty in {weighting.describe()}. Convert it again.")
    (weight, first_run, path, fixed), *others = sorted(found, key=lambda frame: -frame[0])

    frames = [Frame(path, weight, np.eye(4))]
    head = fixed.data > fixed.data.mean()
    bright = apply_affine(fixed.affine, np.argwhere(fixed.data > 0.4 * np.percentile(fixed.data[head], 99)))
    moved = [0.0]
    for weight, run, path, copy in others:
        fit = register(fixed, copy, mask=head, initial=Transform() if run == first_run else None)
        frames.append(Frame(path, weight, fit.transform.matrix))
        if fit.flags:
            flags.append(f"A frame with {weight:.0%} of the weight may not be aligned to the others.")
        if run == first_run:
            moved.append(float(np.linalg.norm(fit.transform.apply(bright) - bright, axis=1).mean()))
    if max(moved) > _MUCH_MOTION:
        flags.append(
            f"The head moved {max(moved):.0f} mm between frames, which biases attenuation correction."
        )

    facts = {
        "Frames": f"{len(frames)} of {sum(map(len, weighting.weights))}, weighted by duration",
        "Window": " ".join([f"{weighting.describe()}.", *weighting.notes]),
    }
    metrics = {"pet_motion_mm": max(moved)} if len(moved) > 1 else {}
    if weighting.window:
        metrics["pet_window_middle_min"] = sum(weighting.window) / 120
    return tuple(frames), Product(flags=tuple(flags), facts=facts, metrics=metrics)


def average(frames: Sequence[Frame], onto: Image, to_first: Array) -> Array:
    """Average the frames on a grid, interpolating each once, with NaN where most of them saw nothing.

    ``to_first`` maps the grid's points to the first frame's.
    """
    total, seen = np.zeros((2, *onto.shape), np.float32)
    for frame in frames:
        values = resample(load_image(frame.path), onto, Transform(frame.motion @ to_first)).data
        total += np.float32(frame.weight) * values
        # Scanners and converters pad with zeros; no reconstruction gives them inside a head.
        seen += np.float32(frame.weight) * (values != 0)
    enough = seen > sum(frame.weight for frame in frames) / 2
    return np.asarray(np.divide(total, seen, out=np.full_like(total, np.nan), where=enough))


def _set_aside(frame: Image, path: Path) -> Image | None:
    """Store a frame, and return a small and smooth copy to align; None if it is empty."""
    if np.ptp(frame.data) == 0:
        return None
    frame.save(path)
    return smooth(shrink(frame, 3), 2.5)


def _read_frames(path: Path, indices: Sequence[int]) -> Iterator[Image]:
    """Read frames one by one: a whole dynamic scan can fill gigabytes."""
    header = read_header(path)
    if len(header.shape) == 3:
        yield from (load_image(path) for _ in indices)
        return
    with reading(path):
        stored = nib.load(path, keep_file_open=True).dataobj
        for index in indices:
            data = np.asarray(stored[:, :, :, index], np.float32).reshape(header.shape[:3])
            yield Image(np.where(np.isfinite(data), data, 0), header.affine)
