"""The regional tables of the built-in path: volumes on both atlases, and cortical thickness."""

from pathlib import Path

import numpy as np

from brainbraid.workflows import atlas
from brainbraid.workflows.anatomical.labels import Segmentation
from brainbraid.workflows.anatomical.thickness import mean_thickness
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.messages import some
from brainbraid.workflows.products import Derivative, Product
from brainbraid.workflows.registration import Transform, coverage
from brainbraid.workflows.tables import write_table

_WHOLE = 0.95
"""A region with a smaller share in the field of view is not measured: its volume would pass for atrophy."""


def measure(found: Segmentation, grid: Image, scan: Image, to_template: Transform, folder: Path) -> Product:
    """Write the three tables. ``found`` lies on ``grid``, and ``scan`` gives the field of view."""
    regions, size = dict(enumerate(atlas.REGIONS, start=1)), max(atlas.DK_REGIONS) + 1
    grey = found.tissues[..., 1].ravel()
    grey_volumes = np.bincount(found.regions.ravel(), grey, len(regions) + 1) * grid.voxel_volume
    volumes = np.bincount(found.labels.ravel(), minlength=size) * grid.voxel_volume
    cortex = list(atlas.DK_CORTEX)
    volumes[cortex] = np.bincount(found.parcels.ravel(), grey, size)[cortex] * grid.voxel_volume
    thickness = mean_thickness(grid.like(found.tissues), found.parcels, size)

    to_scan = to_template.thinned(5).inverse()
    every_other = (slice(None, None, 2),) * 3
    cut, cut_dk = (
        coverage(atlas.template_labels(name).crop(every_other), scan, to_scan) < _WHOLE
        for name in ("HO113", "DK")
    )
    grey_volumes[cut] = volumes[cut_dk] = thickness[cut_dk] = np.nan
    missing = [name for label, name in regions.items() if cut[label]]
    missing = missing or [name for label, name in atlas.DK_REGIONS.items() if cut_dk[label]]
    flags = []
    if missing:
        flags.append(f"The T1w cuts through {some(missing, 6)}; regions not wholly in view are n/a.")

    def table(
        name: str, modality: str, what: str, units: str, names: dict[int, str], values: Array
    ) -> Derivative:
        rows = ((region, values[label]) for label, region in names.items())
        write_table(folder / name, ("region", "thickness" if units == "mm" else "volume"), rows, ".3f")
        return Derivative(name, folder / name, {"Description": what, "Units": units}, modality)

    tables = (
        table(
            "atlas-HO113_desc-volume_morph.tsv",
            "t1_volume",
            "Grey-matter volume",
            "mm^3",
            regions,
            grey_volumes,
        ),
        table("atlas-DK_desc-volume_morph.tsv", "t1_volume_dk", "Volume", "mm^3", atlas.DK_REGIONS, volumes),
        table(
            "atlas-DK_desc-thickness_morph.tsv",
            "t1_thickness",
            "Mean cortical thickness",
            "mm",
            atlas.DK_CORTEX,
            thickness,
        ),
    )
    measured = thickness[cortex][np.isfinite(thickness[cortex])]
    metrics = {"cortical_thickness": float(measured.mean())} if measured.size else {}
    return Product(tables, flags=tuple(flags), metrics=metrics)
