"""Regional uptake as a ratio to a reference region (Zhou et al. 2018, section 3.1).

The paper takes the plain mean of each region. We weigh cortex and cerebellum by their grey-matter
fraction, so that the mean depends less on how much fluid and white matter a label takes in.
No partial-volume correction is made.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from brainbraid.workflows import atlas
from brainbraid.workflows.figures import mosaic
from brainbraid.workflows.images import Array, Image, load_image
from brainbraid.workflows.pet.frames import Frame, average
from brainbraid.workflows.pet.settings import REFERENCES
from brainbraid.workflows.products import Derivative, Figure, Product
from brainbraid.workflows.registration import register, register_to_template
from brainbraid.workflows.scans import Anatomy, ScanError
from brainbraid.workflows.tables import write_table

_DEEP = range(atlas.REGIONS.index("Left_Thalamus") + 1, atlas.CEREBELLUM[0])
"""The labels of the nuclei and the brainstem, much of which looks like white matter on a T1w."""
_WHITE_MATTER_MARGIN = 4.0
"""Millimetres kept between a white-matter reference and the cortex, whose signal spills over."""


@dataclass(frozen=True)
class _Brain:
    """An anatomy, cut to the brain."""

    t1w: Image
    mask: Array
    grey: Array
    white: Array
    regions: Array
    structures: Array


def align_to_anatomy(frames: tuple[Frame, ...], anatomy: Anatomy | None) -> tuple[Array, Product]:
    """Find the map from the T1w's points, or without one the template's, to the first frame's."""
    mean = load_image(frames[0].path)
    if len(frames) > 1:
        mean = mean.like(np.nan_to_num(average(frames, mean, np.eye(4))))
    flags: tuple[str, ...] = ()
    if anatomy:
        fit = register(load_image(anatomy.t1w), mean, mask=load_image(anatomy.mask, None).data > 0)
    else:
        fit = register_to_template(mean, contrast="pet")
        flags = ("There is no usable T1w, so the regions are the template's and fit only roughly.",)
    return fit.transform.matrix, Product(
        flags=flags + fit.flags,
        facts={"Alignment": "rigid, to the T1w" if anatomy else "affine, to the template"},
        metrics={"pet_registration_quality": fit.quality},
    )


def measure_uptake(
    frames: tuple[Frame, ...],
    to_pet: Array,
    anatomy: Anatomy | None,
    tracer: str,
    reference: str,
    timing: Product,
    folder: Path,
) -> Product:
    """Average the frames on the anatomy's grid, and take each region's ratio to the reference."""
    brain = _load_brain(anatomy)
    uptake = average(frames, brain.t1w, to_pet)
    weights = np.where(np.isin(brain.regions, _DEEP), brain.grey + brain.white, brain.grey)
    region = _reference_weights(brain, weights, reference)
    levels, shares = regional_means(uptake, (region > 0).astype(np.uint8), region, 1)
    if not levels[0] > 0:
        raise ScanError(
            f"The reference region {reference} has no uptake to divide by: {shares[0]:.0%} of it lies in the "
            "scan. If the scan does show it, registration failed; otherwise choose another reference."
        )
    ratio = uptake / np.float32(levels[0])
    means, _ = regional_means(ratio, brain.regions, weights, len(atlas.REGIONS))

    flags = []
    if shares[0] < 0.9:
        flags.append(f"Only {shares[0]:.0%} of the reference region lies in the scan.")
    if missed := [name for name, mean in zip(atlas.REGIONS, means, strict=True) if np.isnan(mean)]:
        flags.append(f"{len(missed)} regions lie mostly outside the scan and are n/a, such as {missed[0]}.")

    table = write_table(
        folder / "suvr.tsv", ("region", "suvr"), zip(atlas.REGIONS, means, strict=True), ".6g"
    )
    image = brain.t1w.like(np.nan_to_num(ratio))
    stated = {"Units": "ratio", "Tracer": tracer, "ReferenceRegion": reference, **timing.facts}
    return Product(
        derivatives=(
            Derivative(
                "atlas-HO113_desc-suvr_pet.tsv",
                table,
                {"Description": "Mean uptake of each region over that of the reference region.", **stated},
                modality=f"pet_{tracer}",
            ),
            Derivative(
                f"space-{'T1w' if anatomy else 'MNI152NLin2009aSym'}_desc-suvr_pet.nii.gz",
                image.save(folder / "suvr.nii.gz", np.int16),
                {
                    "Description": "The averaged frames over the reference region's mean.",
                    "SkullStripped": False,
                    **stated,
                }
                | ({"SpatialReference": anatomy.t1w.name} if anatomy else {}),
            ),
        ),
        figures=_figures(brain, image, region, "T1w" if anatomy else "template", folder),
        flags=tuple(flags),
        facts={"Reference region": reference},
    )


def regional_means(values: Array, labels: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """Return the weighted mean of labels 1 to ``count``, and the share of each that has values.

    The mean is NaN where that share is too small to stand for the region.
    """
    inside = labels > 0
    values, labels, weights = values[inside], labels[inside].astype(np.intp), weights[inside]
    seen = np.isfinite(values)
    whole, covered, total = (
        np.bincount(labels, terms, count + 1)[1:]
        for terms in (weights, weights * seen, weights * np.nan_to_num(values))
    )
    shares = np.divide(covered, whole, out=np.zeros(count), where=whole > 0)
    return np.divide(total, covered, out=np.full(count, np.nan), where=shares >= atlas.MIN_COVERAGE), shares


def _load_brain(anatomy: Anatomy | None) -> _Brain:
    if anatomy:
        t1w, tissues = load_image(anatomy.t1w), load_image(anatomy.tissues)
        mask, regions, structures = (
            load_image(path, None).data for path in (anatomy.mask, anatomy.atlas, anatomy.atlas_dk)
        )
        box = t1w.box_around(mask > 0, 8)
    else:
        t1w, tissues = atlas.template(), atlas.tissue_priors()
        mask, regions, structures = (
            t1w.data,
            atlas.template_labels("HO113").data,
            atlas.template_labels("DK").data,
        )
        box = (slice(None, None, 2),) * 3
    _, grey, white = np.moveaxis(tissues.data[box], 3, 0)
    return _Brain(t1w.crop(box), mask[box] > 0, grey, white, regions[box], structures[box])


def _reference_weights(brain: _Brain, weights: Array, reference: str) -> Array:
    if reference not in REFERENCES:
        labels = [atlas.REGIONS.index(name) + 1 for name in reference.split("+")]
        return np.asarray(weights * np.isin(brain.regions, labels))
    inside = np.isin(brain.structures, REFERENCES[reference])
    if reference == "white-matter":
        inside = ndimage.distance_transform_edt(inside, brain.t1w.spacing) > _WHITE_MATTER_MARGIN
    return np.asarray(inside * (brain.grey if reference == "cerebellar-grey" else brain.grey + brain.white))


def _figures(brain: _Brain, ratio: Image, reference: Array, space: str, folder: Path) -> tuple[Figure, ...]:
    outlines = (brain.mask, reference > 0.5, np.isin(brain.structures, REFERENCES["white-matter"]))
    return (
        Figure(
            f"PET on the {space}",
            mosaic(folder / "overlay.jpg", brain.t1w, mask=brain.mask, heat=ratio.data),
            "Uptake should follow the anatomy, with no shift at the brain's edge or at the ventricles.",
        ),
        Figure(
            "Reference region on the PET",
            mosaic(folder / "reference.jpg", ratio, mask=brain.mask, outlines=outlines),
            f"Red: the brain of the {space}. Blue: the reference region. Yellow: the cerebral white matter, "
            "whose edge the uptake should follow.",
        ),
    )
