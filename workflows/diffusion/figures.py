"""The quality-control pictures of a diffusion scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure as Chart
from PIL import Image as Picture
from PIL import ImageDraw, ImageFont
from scipy import ndimage

from brainbraid.workflows.images import Array

_TILE = 275
_PROJECTIONS = ((0, 1, 2, "LR"), (0, 2, 1, "LR"), (1, 2, 0, "PA"))
"""The world axes across, up and in depth, and what lies to the picture's left and right."""


def plot_motion(path: Path, table: pd.DataFrame) -> Path:
    """Plot each volume's b-value, translation, rotation and eddy distortion."""
    chart = Chart(figsize=(11, 2.6))
    panels = chart.subplots(1, 4, gridspec_kw={"left": 0.05, "right": 0.99, "bottom": 0.19, "wspace": 0.25})
    volumes = np.arange(1, len(table) + 1)
    panels[0].plot(volumes, table["bval"], ".", color="0.2")
    panels[3].plot(volumes, table["eddy"], color="0.2")
    for panel, kind in zip(panels[1:3], ("trans", "rot"), strict=True):
        for axis, colour in zip("xyz", ("#d55e00", "#009e73", "#0072b2"), strict=True):
            panel.plot(volumes, table[f"{kind}_{axis}"], color=colour, label=axis)
    panels[1].legend(ncols=3, fontsize=8, frameon=False, loc="upper left")
    titles = ("b-value (s/mm²)", "Translation (mm)", "Rotation (degrees)", "Eddy distortion (%)")
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, fontsize=10, y=1)
        panel.set_xlabel("Volume")
        for start in np.flatnonzero(table["framewise_displacement"].isna())[1:]:
            panel.axvline(start + 0.5, color="0.7", linewidth=1)
    chart.savefig(path, dpi=100)
    return path


def draw_network(path: Path, streamlines: Sequence[Array], brain: Array, matrix: pd.DataFrame) -> Path:
    """Draw streamlines over the (v, 3) world points of the brain from three sides, and their matrix."""
    sheet = Picture.new("RGB", (4 * _TILE, _TILE))
    centre = (brain.min(axis=0) + brain.max(axis=0)) / 2
    scale = 0.94 * _TILE / np.ptp(brain, axis=0).max()
    starts = np.concatenate([np.zeros((0, 3)), *(line[:-1] for line in streamlines)])
    steps = np.concatenate([np.zeros((0, 3)), *(line[1:] for line in streamlines)]) - starts
    lengths = np.maximum(np.linalg.norm(steps, axis=1), 1e-6)
    dots = np.ceil(lengths * scale).astype(int)
    segment = np.repeat(np.arange(len(steps)), dots)
    along = (np.arange(len(segment)) - (np.cumsum(dots) - dots)[segment]) / dots[segment]
    points = starts[segment] + along[:, None] * steps[segment]
    colours = 255 * np.abs(steps / lengths[:, None])[segment]
    pixels, shadow = (
        np.clip((world - centre) * scale + _TILE / 2, 0, _TILE - 1).astype(int) for world in (points, brain)
    )
    for number, (across, up, depth, sides) in enumerate(_PROJECTIONS):
        tile = np.zeros((_TILE, _TILE, 3), np.uint8)
        tile[shadow[:, up], shadow[:, across]] = 55
        tile = ndimage.grey_closing(tile, (9, 9, 1))
        order = np.argsort(points[:, depth], kind="stable")
        tile[pixels[order, up], pixels[order, across]] = colours[order]
        picture = Picture.fromarray(tile[::-1])
        for letter, x in zip(sides, (4, _TILE - 13), strict=True):
            ImageDraw.Draw(picture).text((x, _TILE - 20), letter, "white", ImageFont.load_default(13))
        sheet.paste(picture, (number * _TILE, 0))
    sheet.paste(_matrix_picture(matrix), (3 * _TILE, 0))
    sheet.save(path, quality=85, subsampling=0)
    return path


def _matrix_picture(matrix: pd.DataFrame) -> Picture.Image:
    """Four decades of weight, with the left regions first and the right ones last."""
    sides = [name.startswith("Right") - name.startswith("Left") for name in matrix.index]
    order = np.argsort(sides, kind="stable")
    values = matrix.to_numpy(float)[np.ix_(order, order)]
    top = max(np.nan_to_num(values).max(), 1e-12)
    levels = np.log10(np.maximum(values / top, 1e-4)) / 4 + 1
    coloured = colormaps["magma"].with_extremes(bad="0.5")(levels, bytes=True)[..., :3]
    return Picture.fromarray(coloured).resize((_TILE, _TILE), Picture.Resampling.NEAREST)
