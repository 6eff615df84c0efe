"""Fitting the template to one person's brain."""

import numpy as np

from brainbraid.workflows import atlas
from brainbraid.workflows.anatomical.tissues import fit_bias, template_scale, tissue_scale
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.products import Product
from brainbraid.workflows.registration import Transform, coverage, register, regrid, resample, smooth
from brainbraid.workflows.registration.grids import shrink
from brainbraid.workflows.registration.nonlinear import Level, deform, local_correlation
from brainbraid.workflows.scans import ScanError

_LEVELS = (Level(6, 30), Level(3.5, 40), Level(2, 30))
_FINE = Level(1.3, 12, 2.2, 0.6)
_FAILED_MATCH, _DOUBTFUL_MATCH = 0.65, 0.75
_ADVICE = "Check that it is a T1w of a brain and that its header's orientation is right."


def fit_template(image: Image, mask: Array) -> tuple[Transform, Product]:
    """Map the person's points to the template's: by an affine, then by a warp on the tissue scale.

    The product holds the verdict and the head size: the mask's volume, made up for any part out of view.
    A scan that plainly does not fit raises ``ScanError``.
    """
    template = shrink(atlas.template(), 2)
    affine = register(template, image.like(image.data * mask), model="affine", mask=template.data > 0.2)
    if affine.flags:
        raise ScanError(f"It does not fit the template. {affine.flags[0]} {_ADVICE}")
    transform = affine.transform.inverse()
    bias, levels = fit_bias(image, mask, transform)
    scale = image.like(tissue_scale(image.data / resample(bias, image, extend=True).data, levels) * mask)
    schedule = (*_LEVELS, _FINE) if image.voxel_volume < _FINE.spacing**3 else _LEVELS
    transform = deform(scale, template_scale(), transform, mask, schedule)

    match = _match(scale, mask, transform)
    finding = f"Its local correlation with the warped template is {match:.2f}, where a good fit has over 0.8."
    if match < _FAILED_MATCH:
        raise ScanError(f"It does not fit the template. {finding} {_ADVICE}")
    flags = (f"The T1w may be badly registered. {finding}",) if match < _DOUBTFUL_MATCH else ()
    brain = template.like((template.data > 0.2).astype(np.uint8))
    head_size = mask.sum() * image.voxel_volume / coverage(brain, image, affine.transform)[1]
    return transform, Product(
        flags=flags,
        metrics={"affine_quality": affine.quality, "template_match": match},
        covariates={"head_size": float(round(head_size))},
    )


def _match(scale: Image, mask: Array, transform: Transform) -> float:
    """Judge well inside the brain, as any blob's outline can be warped to the template's."""
    own = regrid(scale, 2.5)
    warped = resample(shrink(template_scale(), 2.5), own, transform).data
    depth = smooth(resample(scale.like(mask), own), 5).data
    return float(np.mean(local_correlation(own.data, warped)[depth >= 0.95 * depth.max()]))
