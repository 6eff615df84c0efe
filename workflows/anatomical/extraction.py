"""Finding the brain in a T1w, with the deepbet networks (Fisch et al. 2024)."""

from functools import cache
from typing import Any

import numpy as np

from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.scans import ScanError

_SMALLEST_BRAIN = 3e5
"""In mm3."""


def brain_mask(image: Image) -> Array:
    """Mark the brain and the CSF around it, with or without a skull. The axes must be the nearest to RAS."""
    mask = _deepbet(image.data)
    volume = mask.sum() * image.voxel_volume
    if volume < _SMALLEST_BRAIN:
        raise ScanError(
            f"Only {volume / 1000:.0f} ml of brain were found. Check that it is an upright T1w of a head."
        )
    return mask


def _deepbet(values: Array) -> Array:
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the last bit of a sum, and so a voxel of the mask, could vary with the count
    try:
        network = _network()
        return np.asarray(network.postprocess(network.run_model(values) > 0.5), bool)
    except AssertionError, ValueError:  # how deepbet meets an empty mask
        return np.zeros(values.shape, bool)
    finally:
        torch.set_num_threads(threads)


@cache
def _network() -> Any:
    from brainbraid.workflows.anatomical.linknet import Deepbet

    return Deepbet()
