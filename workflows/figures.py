"""Slice mosaics for the quality-control pages."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from PIL import Image as Picture
from PIL import ImageDraw, ImageFont
from scipy import ndimage

from brainbraid.workflows.images import Array, Image

_TILE = 220
"""Pixels along a slice's edge."""
_MARGIN = 4.0
"""Millimetres shown around the mask."""
_VIEWS = (
    (2, (0.15, 0.32, 0.48, 0.62, 0.8), "LR"),
    (1, (0.25, 0.5, 0.65), "LR"),
    (0, (0.32, 0.54), "PA"),
)
"""The axis that is cut, where along the mask, and what lies to the picture's left and right."""
_OUTLINE_COLOURS = ((255, 60, 60), (60, 170, 255), (255, 220, 40), (80, 230, 120))
_HEAT_COLOURS = np.array([(0, 0, 90), (130, 20, 130), (235, 70, 30), (255, 200, 30), (255, 255, 220)])


def mosaic(
    path: Path,
    background: Image,
    *,
    mask: Array,
    labels: Array | None = None,
    outlines: Sequence[Array] = (),
    heat: Array | None = None,
) -> Path:
    """Draw five axial, three coronal and two sagittal slices, with the person's left on the left.

    All arrays lie on the grid of ``background``, which is 3D, or 4D with red, green and blue. Nothing
    further than 4 mm from the brain ``mask`` is drawn, so no face shows. ``labels`` are tinted,
    ``outlines`` (masks or labels) are traced in red, blue, yellow and green, and ``heat`` is laid over.
    """
    mask = mask > 0
    voxels = np.argwhere(mask[::2, ::2, ::2]) * 2 if mask[::2, ::2, ::2].any() else np.zeros((1, 3))
    world = voxels @ background.affine[:3, :3].T + background.affine[:3, 3]
    low, high = world.min(axis=0), world.max(axis=0)
    pixel = ((high - low).max() + 5 * _MARGIN) / _TILE
    white = _ceiling(background.data, mask)
    hottest = 1.0 if heat is None else _ceiling(heat, mask)
    sheet = Picture.new("RGB", (5 * _TILE, 2 * _TILE))
    cuts = [(axis, place, sides) for axis, places, sides in _VIEWS for place in places]
    for number, (axis, place, sides) in enumerate(cuts):
        across, up = np.delete(np.eye(3), axis, axis=0) * pixel
        corner = (low + high) / 2 + (up - across) * _TILE / 2
        corner[axis] = low[axis] + place * (high - low)[axis]
        plane = np.linalg.inv(background.affine) @ from_matvec(np.c_[-up, across, np.zeros(3)], corner)
        channels = np.moveaxis(background.data.reshape(*background.shape, -1), 3, 0)
        tile = np.stack([_cut(channel, plane, 1) for channel in channels], axis=-1) / white
        tile = np.clip(tile, 0, 1) * np.full(3, 255.0)
        if heat is not None:
            level = np.clip(_cut(heat, plane, 1) / hottest, 0, 1) * (len(_HEAT_COLOURS) - 1)
            colours = [np.interp(level, range(len(ramp)), ramp) for ramp in _HEAT_COLOURS.T]
            tile = 0.45 * tile + 0.55 * np.stack(colours, axis=-1)
        if labels is not None:
            numbers = _cut(labels, plane, 0)
            present, which = np.unique(numbers[numbers > 0], return_inverse=True)
            tints = [colorsys.hsv_to_rgb(n * 0.618034 % 1, 0.9 - n % 3 * 0.15, 255) for n in present]
            tile[numbers > 0] = 0.55 * tile[numbers > 0] + 0.45 * np.reshape(tints, (-1, 3))[which]
        for outline, ink in zip(outlines, _OUTLINE_COLOURS, strict=False):
            numbers = _cut(outline, plane, 0)
            tile[(numbers != np.roll(numbers, 1, 0)) | (numbers != np.roll(numbers, 1, 1))] = ink
        tile[~ndimage.binary_dilation(_cut(mask, plane, 0), iterations=max(int(_MARGIN / pixel), 1))] = 0
        picture = Picture.fromarray(tile.astype(np.uint8))
        for letter, x in zip(sides, (4, _TILE - 13), strict=True):
            ImageDraw.Draw(picture).text((x, _TILE - 20), letter, "white", ImageFont.load_default(13))
        sheet.paste(picture, (number % 5 * _TILE, number // 5 * _TILE))
    sheet.save(path, quality=80, subsampling=0)
    return path


def _cut(volume: Array, plane: Array, order: int) -> Array:
    cut = ndimage.affine_transform(
        volume, plane, output_shape=(_TILE, _TILE, 1), output=np.float32, order=order, mode="grid-constant"
    )
    return np.asarray(cut[..., 0])


def _ceiling(values: Array, mask: Array) -> float:
    inside = values[::2, ::2, ::2][mask[::2, ::2, ::2]]
    return max(float(np.percentile(inside, 99.5)), 1e-20) if inside.size else 1.0
