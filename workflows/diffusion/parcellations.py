"""Reading a user's label image, and naming its regions."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.workflows.atlas import REGIONS, names_file
from brainbraid.workflows.diffusion.tracking.edges import Parcellation
from brainbraid.workflows.images import load_image
from brainbraid.workflows.scans import ScanError

MAX_REGIONS = 5000


def read_parcellation(path: Path) -> Parcellation:
    """Read a label image and name its regions.

    The names come from the columns ``index`` and ``name`` of a ``.tsv`` file of the same stem, as in
    BIDS. Without one, an ``atlas-HO113`` image gets our 113 names. Any other gets its label numbers: all
    from 1 to the highest, so that a region without voxels keeps its place, or only those that occur if
    most are unused, as in FreeSurfer's numbering.
    """
    image = load_image(path, np.float64)
    if image.data.ndim != 3:
        raise ScanError(f"{path.name}: expected a 3D image of labels, found the shape {image.data.shape}.")
    whole = np.rint(image.data)
    if (wrong := (np.abs(image.data - whole) > 0.01) | (whole < 0) | (whole >= 2**31)).any():
        raise ScanError(
            f"{path.name}: expected whole labels of 0 or more, found {image.data[wrong][0]:g}. "
            "Resample label images with nearest-neighbour interpolation."
        )
    present = [int(label) for label in np.unique(whole) if label]
    if not 2 <= len(present) <= MAX_REGIONS:
        raise ScanError(
            f"{path.name}: expected 2 to {MAX_REGIONS} regions, found {len(present)}. Is it a label image?"
        )
    table = names_file(path)
    names: Mapping[int, str | int]
    if table.exists():
        names = _read_names(table)
        if unnamed := sorted(set(present) - set(names)):
            raise ScanError(f"{table.name} has no row for label {unnamed[0]} of {path.name}. Add one.")
    elif "atlas-HO113_" in path.name and present[-1] <= len(REGIONS):
        names = dict(enumerate(REGIONS, 1))
    else:
        dense = present[-1] <= 2 * len(present)
        names = {label: label for label in (range(1, present[-1] + 1) if dense else present)}
    return Parcellation(image.like(whole.astype(np.int32)), names)


def _read_names(path: Path) -> dict[int, str]:
    try:
        table = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False, encoding="utf-8-sig")
        table.columns = table.columns.str.strip().str.lower()
        rows = [(int(label), name.strip()) for label, name in zip(table["index"], table["name"], strict=True)]
    except (KeyError, ValueError, OSError) as error:
        raise ScanError(
            f"{path.name}: expected the tab-separated columns 'index', of whole numbers, and 'name' "
            f"({type(error).__name__}: {error}). Correct the file."
        ) from error
    names = {label: name for label, name in rows if label}
    listed = [name for label, name in rows if label]
    if len(set(names.values()) - {""}) < len(listed) or len(listed) > MAX_REGIONS:
        raise ScanError(
            f"{path.name}: expected up to {MAX_REGIONS} rows, each with an index and a name of its own; "
            f"found {len(names)} indices and {len(set(listed) - {''})} names in {len(listed)}."
        )
    return names
