"""Quality measures and pictures of a segmented T1w."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from brainbraid.workflows.anatomical.labels import VENTRICLES, WHITE, Segmentation
from brainbraid.workflows.figures import mosaic
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.products import Figure, Product
from brainbraid.workflows.registration import smooth

_COARSEST = 3.0
"""In mm. A longer voxel spans the cortex."""
_LEAST_CONTRAST = 1.5
_MOST_BARE = 4.0
"""In cm2. Cortex covers the cerebral white matter nearly everywhere."""


def review(corrected: Image, mask: Array, found: Segmentation, folder: Path) -> Product:
    """Measure contrast, noise and tissue shares, and draw the mask, tissues and atlases on the T1w."""
    white = np.isin(found.labels, WHITE)
    in_white, in_cortex = corrected.data[white], corrected.data[found.labels > 1000]
    noise = 1.4826 * np.median(np.abs(np.diff(corrected.data, axis=1)[white[:, 1:] & white[:, :-1]])) / 2**0.5
    noise = max(noise, 1e-3 * np.median(in_white))
    shares = found.tissues[mask].mean(axis=0, dtype=float)
    solid = smooth(corrected.like(white), 2).data > 0.6 * smooth(corrected.like(mask), 2).data
    bare = white & solid & ndimage.binary_dilation(~mask)
    metrics = {
        "white_matter_snr": float(np.median(in_white) / noise),
        "grey_white_cnr": float((np.median(in_white) - np.median(in_cortex)) / noise),
        "csf_share": float(shares[0]),
        "grey_matter_share": float(shares[1]),
        "ventricle_share": float(np.isin(found.labels, VENTRICLES).sum() / mask.sum()),
        "bare_white_matter": float(bare.sum() * corrected.voxel_volume ** (2 / 3) / 100),
    }
    flags = []
    if metrics["bare_white_matter"] > _MOST_BARE:
        flags.append(
            f"{metrics['bare_white_matter']:.0f} cm2 of white matter lie bare at the edge of the brain mask: "
            "the mask, defacing or skull stripping has cut into the brain."
        )
    if corrected.spacing.max() > _COARSEST:
        flags.append(
            f"The T1w's voxels are {corrected.spacing.max():.1f} mm long, more than the cortex is thick; "
            "its volumes and thicknesses are rough."
        )
    if metrics["grey_white_cnr"] < _LEAST_CONTRAST:
        flags.append(
            f"Grey and white matter differ by only {metrics['grey_white_cnr']:.1f} times the noise; "
            "the tissue classes are unreliable."
        )
    outlines = [mask, found.tissues[..., 2] > 0.5]
    figures = (
        Figure(
            "Brain mask and white matter",
            mosaic(folder / "tissues.jpg", corrected, mask=mask, outlines=outlines),
            "On the bias-corrected T1w, red should enclose the brain and blue follow the white matter.",
        ),
        Figure(
            "Harvard-Oxford regions",
            mosaic(folder / "regions.jpg", corrected, mask=mask, labels=found.regions),
            "Regions should cover the grey matter and stay out of the ventricles.",
        ),
        Figure(
            "Desikan-Killiany and subcortical labels",
            mosaic(folder / "labels.jpg", corrected, mask=mask, labels=found.labels * ~white),
            "Labels should follow the cortical ribbon, the nuclei and the ventricles.",
        ),
    )
    return Product(figures=figures, flags=tuple(flags), metrics=metrics)
