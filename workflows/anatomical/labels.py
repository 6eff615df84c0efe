"""Redrawing the warped atlases along the person's own tissue borders."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from brainbraid.workflows import atlas
from brainbraid.workflows.anatomical.tissues import fractions
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.registration import Transform, resample, resample_labels, smooth

WHITE = (2, 41)
VENTRICLES = (4, 43, 5, 44, 14, 15)
_STEM = (16, 28, 60)
_CEREBELLUM = {8: 7, 47: 46}
"""Each side's cortex and white matter."""
_CORTEX = 3
_KNOWN_LEVELS = {
    0: 0.0,
    _CORTEX: 1.0,
    **dict.fromkeys(VENTRICLES, 0.0),
    **dict.fromkeys((*WHITE, 7, 46), 2.0),
}

_SLACK = 1.3
"""The sigma, in mm, of the error expected of the registration."""
_SPREAD = 0.35
"""The standard deviation of a structure on the tissue scale."""
_OUTLIERS = 0.2
"""A floor under the likelihood: white matter holds the claustrum and lesions, a nucleus holds fibres."""
_REACH = 5.0
"""The furthest that cortex lies from white matter, in mm. Grey voxels beyond are dura or vessels."""
_SMALLEST_CORTEX = 500.0
"""In mm3. A smaller island of grey is a lesion or noise."""
_TEMPLATE_X = Image(2.0 * np.indices((2, 2, 2))[0] - 1, from_matvec(2 * np.eye(3), [-1, 0, 0]))
"""An image whose sign, extended, is that of the template's x coordinate."""


@dataclass(frozen=True)
class Segmentation:
    """Arrays on one grid."""

    labels: Array
    """Desikan-Killiany and subcortical."""
    regions: Array
    """The 113 regions."""
    tissues: Array
    """Shares of CSF, grey and white matter. The nuclei count as grey however bright they are."""
    parcels: Array
    """The cortical label of each voxel that holds any cortex."""


def segment(scale: Image, mask: Array, to_template: Transform) -> Segmentation:
    """Label a brain that is on the tissue scale."""
    if to_template.warp is not None:
        to_template = Transform(to_template.matrix, resample(to_template.warp, scale, extend=True))
    warped, parcels, regions, wide_regions = (
        resample_labels(atlas.template_labels(name, wide), scale, to_template).data
        for name in ("DK", "HO113")
        for wide in (False, True)
    )
    right = resample(_TEMPLATE_X, scale, to_template, extend=True).data > 0
    value = scale.data
    labels = _likeliest(scale, np.where(warped > 1000, _CORTEX, warped)) * mask
    labels = _fill_ventricles(scale, labels, right)

    # In the cerebrum the template's gyri are no guide, and intensity alone decides.
    cerebrum = mask & _among(labels, (0, _CORTEX, *WHITE))
    zone = cerebrum & (parcels > 0)
    white = (zone & (value >= 1.5)) | (_among(labels, WHITE) & ~zone & (value >= 0.5))
    seeds = ~(white | (zone & (value >= 1.25)))
    cortex = zone & ~white & (value >= 0.5) & (ndimage.distance_transform_edt(seeds, scale.spacing) <= _REACH)
    pieces = ndimage.label(cortex)[0]
    islands = (np.bincount(pieces.ravel()) * scale.voxel_volume < _SMALLEST_CORTEX)[pieces]
    white |= islands & _among(labels, WHITE)
    cortex &= ~islands
    labels[cerebrum] = 0
    labels[white] = np.where(right[white], 41, 2)
    labels[cortex] = parcels[cortex]
    for grey, inner in _CEREBELLUM.items():
        labels[(labels == inner) & (value < 1.5)] = grey
    labels[(value < 0.5) & ~_among(labels, VENTRICLES)] = 0

    ribbon = zone & _grow(cortex)
    tissues = _tissues(value, labels, ribbon) * mask[..., None]
    regions = np.where(ribbon & (wide_regions > 0), wide_regions, regions)
    return Segmentation(labels, _tidy_regions(regions, labels) * mask, tissues, parcels * ribbon)


def _likeliest(scale: Image, warped: Array) -> Array:
    """Give each voxel the structure with the highest product of blurred atlas and Gaussian likelihood."""
    best, labels = np.zeros(scale.shape, np.float32), np.zeros(scale.shape, np.int16)
    pads = np.ceil(3 * _SLACK / scale.spacing).astype(int)
    for label, extent in enumerate(ndimage.find_objects(warped + 1)):
        if extent is None:
            continue
        box = tuple(slice(max(s.start - pad, 0), s.stop + pad) for s, pad in zip(extent, pads, strict=True))
        here, value = warped[box] == label, scale.data[box]
        level = _KNOWN_LEVELS.get(label)
        if level is None:
            level = max(float(np.median(value[here])), 0.9)
        score = smooth(scale.like(here), _SLACK).data
        score *= np.exp(-0.5 * ((np.minimum(value, 2) - level) / _SPREAD) ** 2) + _OUTLIERS
        labels[box][score > best[box]] = label
        best[box] = np.maximum(best[box], score)
    return labels


def _fill_ventricles(scale: Image, labels: Array, right: Array) -> Array:
    """Let the ventricles flood the CSF that the atlas, stretched too little, gives to their walls."""
    for pair, walls, reach in (((5, 44), (17, 53, 18, 54), 6), ((4, 43), (10, 49, 11, 50), 40)):
        dark = (scale.data < 0.5) & _among(labels, (*WHITE, *walls))
        steps = int(np.ceil(reach / scale.spacing.min()))
        flooded = ndimage.binary_dilation(_among(labels, pair), iterations=steps, mask=dark) & dark
        labels[flooded] = np.where(right[flooded], pair[1], pair[0])
    return labels


def _tissues(value: Array, labels: Array, ribbon: Array) -> Array:
    """Read a voxel as a mixture only of tissues that can meet there, so that noise makes no grey matter."""
    ventricles = _among(labels, VENTRICLES)
    mixed = ribbon | _among(labels, _STEM) | _grow(_among(labels, _CEREBELLUM))
    pure = np.where(_among(labels, (*WHITE, 7, 46)), np.float32(2), np.float32(0))
    tissues = fractions(
        np.where(_among(labels, atlas.NUCLEI), np.minimum(value, 1), np.where(mixed, value, pure))
    )
    wall = _grow(ventricles) & _grow(pure > 0) & (ventricles | (pure > 0)) & ~ribbon
    white = np.minimum(value[wall] / 2, 1)
    tissues[wall] = np.column_stack([1 - white, 0 * white, white])
    return tissues


def _tidy_regions(regions: Array, labels: Array) -> Array:
    """Keep the 113 regions out of the ventricles, and give the cerebellum and nuclei their refined voxels."""
    numbers = np.zeros(max(atlas.DK_REGIONS) + 1, np.uint8)
    numbers[list(atlas.NUCLEI)] = list(atlas.NUCLEI.values())
    for region, pair in zip(atlas.CEREBELLUM, _CEREBELLUM.items(), strict=True):
        numbers[list(pair)] = region
    refined = numbers[labels]
    return np.where(refined > 0, refined, regions * ~_among(labels, VENTRICLES))


def _among(labels: Array, numbers: Iterable[int]) -> Array:
    return np.asarray(np.isin(np.arange(max(atlas.DK_REGIONS) + 1), list(numbers))[labels])


def _grow(mask: Array) -> Array:
    return np.asarray(ndimage.binary_dilation(mask))
