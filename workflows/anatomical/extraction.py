"""Finding the brain in a T1w, with the deepbet networks (Fisch et al. 2024)."""

import numpy as np
from scipy import ndimage

from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.scans import ScanError

_SMALLEST_BRAIN = 3e5
_LARGEST_BRAIN = 2.3e6
"""In mm3. A head is at least half as large again."""


def is_stripped(image: Image) -> bool:
    """Tell whether the skull is gone already: no more than a brain is left on a background of zeros."""
    filled = image.data != 0
    if filled.mean() > 0.7 or filled.sum() * image.voxel_volume > _LARGEST_BRAIN:
        return False
    # A slab of a head is as small, but its scalp is among the brightest and lies outermost.
    rim = filled & ~ndimage.binary_erosion(
        filled, iterations=max(int(4 / image.spacing.min()), 1), border_value=1
    )
    bright = image.data > np.percentile(image.data[filled], 95)
    return bool(bright[rim].mean() < 0.05)


def brain_mask(image: Image, *, stripped: bool) -> Array:
    """Mark the brain and the CSF around it, in an image whose axes are the nearest to RAS."""
    mask = np.asarray(ndimage.binary_fill_holes(image.data != 0)) if stripped else _deepbet(image.data)
    volume = mask.sum() * image.voxel_volume
    if volume < _SMALLEST_BRAIN:
        raise ScanError(
            f"Only {volume / 1000:.0f} ml of brain were found. Check that it is an upright T1w of a head."
        )
    return mask


def _deepbet(values: Array) -> Array:
    import torch
    from deepbet.bet import BrainExtraction

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the last bit of a sum, and so a voxel of the mask, could vary with the count
    try:
        network = BrainExtraction(no_gpu=True)
        return np.asarray(network.postprocess(network.run_model(values) > 0.5), bool)
    except (AssertionError, ValueError):  # how deepbet meets an empty mask
        return np.zeros(values.shape, bool)
    finally:
        torch.set_num_threads(threads)
