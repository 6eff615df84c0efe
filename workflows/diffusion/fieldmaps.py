"""The off-resonance field, in Hz, that a BIDS gradient-echo field map measured."""

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from brainbraid.workflows.diffusion.masking import brain_mask, local_mean, shrink
from brainbraid.workflows.diffusion.runs import in_ras_order, positive_field
from brainbraid.workflows.images import Array, Image, load_image
from brainbraid.workflows.scans import FieldMap, Scan, ScanError

_HZ_PER_UNIT = {"hz": 1.0, "rad/s": 1 / (2 * np.pi), "t": 42.577e6}


def measured_field(fieldmap: FieldMap) -> tuple[Image, Image]:
    """Read a phase difference, two phases or a direct map. Returns the field and the magnitude image.

    The field is smoothed, continued beyond the brain, and has a median of zero in it: a constant only moves
    the whole scan, which registration undoes.
    """
    scans = dict(fieldmap.images)
    name = fieldmap.images[0][1].path.name
    if not (found := [scans[key] for key in ("magnitude", "magnitude1", "magnitude2") if key in scans]):
        raise ScanError(f"{name} has no magnitude image, which is needed to align it with the scan.")
    magnitude = _volume(found[0])
    mask = brain_mask(magnitude)
    # The outermost voxels hold little signal, and so mostly noise in their phase.
    mask = shrink(mask, magnitude.spacing, 1.01 * magnitude.spacing.min())
    if not mask.any():
        raise ScanError(f"{found[0].path.name} shows no brain.")

    def values(key: str) -> Array:
        image = _volume(scans[key])
        if image.shape != magnitude.shape:
            raise ScanError(f"{scans[key].path.name} and its magnitude image differ in shape.")
        return image.data

    def radians(key: str) -> Array:
        return values(key) if scans[key].metadata.get("Units") == "rad" else _radians(values(key))

    if "fieldmap" in scans:
        units = scans["fieldmap"].metadata.get("Units")
        if str(units).lower() not in _HZ_PER_UNIT:
            raise ScanError(f"{name}: expected Units of Hz, rad/s or T in its sidecar, found {units}.")
        field = values("fieldmap") * _HZ_PER_UNIT[str(units).lower()]
    else:
        if "phasediff" in scans:
            phase = radians("phasediff")
            first, second = (positive_field(scans["phasediff"], f"EchoTime{echo}") for echo in (1, 2))
        elif "phase1" in scans and "phase2" in scans:
            phase = radians("phase2") - radians("phase1")
            first, second = (positive_field(scans[f"phase{echo}"], "EchoTime") for echo in (1, 2))
        else:
            raise ScanError(f"{name} comes with no phasediff, pair of phases or fieldmap image.")
        if first is None or second is None or not 0 < abs(second - first) < 0.05:
            raise ScanError(f"{name}: expected two echo times in seconds, found {first} and {second}.")
        field = unwrap(phase, mask) / (2 * np.pi * (second - first))
    field = local_mean(magnitude.like((field - np.median(field[mask])).astype(np.float32)), mask, 2.0)
    nearest = ndimage.distance_transform_edt(~mask, magnitude.spacing, False, return_indices=True)
    continued = field[tuple(nearest)]
    outside = ndimage.gaussian_filter(continued, 3.0 / magnitude.spacing)
    return magnitude.like(np.where(mask, field, outside)), magnitude


def unwrap(phase: Array, mask: Array) -> Array:
    """Unwrap a phase inside a mask, along the spanning tree of the smallest steps between neighbours.

    Pieces of the mask that are cut off from the largest take the turn nearest to its median.
    """
    number = np.full(mask.shape, -1)
    number[mask] = np.arange(count := int(mask.sum()))
    values = phase[mask].astype(float)
    pairs = np.hstack(
        [np.stack([np.delete(number, end, axis).ravel() for end in (0, -1)]) for axis in range(3)]
    )
    pairs = pairs[:, (pairs >= 0).all(axis=0)]
    steps = np.abs(_wrapped(values[pairs[0]] - values[pairs[1]])) + 1e-6
    tree = csgraph.minimum_spanning_tree(sparse.csr_array((steps, pairs.astype(np.int32)), (count, count)))
    pieces = csgraph.connected_components(tree, directed=False)[1]
    main = pieces == np.bincount(pieces).argmax()
    parents = csgraph.breadth_first_order(tree, main.argmax(), directed=False)[1]
    parents = np.where(parents < 0, np.arange(count), parents)
    rise = _wrapped(values - values[parents])
    # Doubling the reach of each voxel's pointer sums its whole path to the root in few passes.
    while (parents != parents[parents]).any():
        rise, parents = rise + rise[parents], parents[parents]
    unwrapped = values[parents] + rise
    middle = np.median(unwrapped[main])
    result = np.zeros(mask.shape)
    result[mask] = np.where(main, unwrapped, middle + _wrapped(values - middle))
    return result


def _wrapped(angles: Array) -> Array:
    return np.asarray((angles + np.pi) % (2 * np.pi) - np.pi)


def _radians(phase: Array) -> Array:
    """Scanners store a turn as any range of numbers, which the noise around the head fills."""
    span = float(np.ptp(phase))
    return phase if span < 2 * np.pi + 0.1 else (phase - phase.min()) * (2 * np.pi / span) - np.pi


def _volume(scan: Scan) -> Image:
    image = load_image(scan.path)
    return in_ras_order(image.like(image.data.reshape(*image.shape, -1)[..., 0]))
