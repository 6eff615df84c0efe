"""Features on the brain: the leading regions on a glass brain, the leading edges as a connectome."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Literal

import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import ndimage

from brainbraid.models.blocks import Floats
from brainbraid.pipeline.features import EDGE
from brainbraid.pipeline.study.charts import GREY, STYLE, picture
from brainbraid.workflows.atlas import DK_REGIONS, REGIONS, template_labels

Atlas = Literal["HO113", "DK"]

_LABELS = {name: label for label, name in enumerate(REGIONS, 1)}
_SIDES = {"lh": "left", "l": "left", "rh": "right", "r": "right"}
_NOT_PLACE = {"ctx", "volume", "thickness", "area", "meancurv", "thickavg", "surfavg", "proper"}
_STRIDE = 2  # mm; a glass brain shows no more


def draw(values: Mapping[str, float], *, floor: float | None = None) -> str | None:
    """Draw values of features, if their names are regions or connections of a known atlas.

    The colours run from -1 to 1, or for regions from ``floor`` to 1.
    """
    ends = {tuple(name.split(EDGE)): value for name, value in values.items() if value}
    if edges := {
        pair: value for pair, value in ends.items() if len(pair) == 2 and set(pair) <= _LABELS.keys()
    }:
        return _connectome(edges)
    atlas: Atlas = "HO113" if all(name in _LABELS for name in values) else "DK"
    labels = {name: _LABELS[name] if atlas == "HO113" else _dk_labels().get(_place(name)) for name in values}
    by_size = sorted(values, key=lambda name: abs(values[name]))
    regions = {label: values[name] for name in by_size if (label := labels[name]) and values[name]}
    return _glass_brain(atlas, regions, floor) if regions else None


def signed(top: pd.DataFrame) -> dict[str, float]:
    """Return each feature's stability, negative where the positive class has lower values."""
    signs = np.where(top["effect"] < 0, -1, 1) if "effect" in top else 1
    return dict(zip(top["feature"], signs * top["stability"], strict=True))


@STYLE
def _glass_brain(atlas: Atlas, regions: Mapping[int, float], floor: float | None) -> str:
    from nilearn.plotting import plot_glass_brain

    labels, affine = _coarse(atlas)
    lookup = np.zeros(labels.max() + 1, np.float32)
    lookup[list(regions)] = list(regions.values())
    figure = Figure((9.5, 2.7))
    display = plot_glass_brain(
        nib.Nifti1Image(lookup[labels], affine),
        figure=figure,
        display_mode="lyrz",
        plot_abs=False,
        threshold=1e-6,
        cmap="RdBu_r" if floor is None else "Reds",
        vmin=-np.abs(lookup).max() if floor is None else floor,
        vmax=np.abs(lookup).max() if floor is None else 1,
        symmetric_cbar=floor is None,
        resampling_interpolation="nearest",
    )
    return picture(display.frame_axes.figure)


@STYLE
def _connectome(edges: Mapping[tuple[str, str], float]) -> str:
    from nilearn.plotting import plot_connectome

    nodes = sorted({name for pair in edges for name in pair})
    matrix = np.zeros((len(nodes), len(nodes)))
    for (one, other), value in edges.items():
        matrix[nodes.index(one), nodes.index(other)] = value
    display = plot_connectome(
        matrix + matrix.T,
        _centres()[[_LABELS[name] - 1 for name in nodes]],
        figure=Figure((9.5, 2.7)),
        display_mode="lyrz",
        node_color=GREY,
        node_size=25,
        edge_cmap="RdBu_r",
        edge_vmin=-np.abs(matrix).max(),
        edge_vmax=np.abs(matrix).max(),
        colorbar=True,
    )
    return picture(display.frame_axes.figure)


@cache
def _coarse(atlas: Atlas) -> tuple[np.ndarray, Floats]:
    image = template_labels(atlas)
    return image.data[::_STRIDE, ::_STRIDE, ::_STRIDE], image.affine @ np.diag([_STRIDE] * 3 + [1])


@cache
def _centres() -> Floats:
    labels, affine = _coarse("HO113")
    return np.asarray(
        nib.affines.apply_affine(affine, ndimage.center_of_mass(labels > 0, labels, list(_LABELS.values())))
    )


@cache
def _dk_labels() -> dict[tuple[str, ...], int]:
    return {_place(name): label for label, name in DK_REGIONS.items()}


def _place(feature: str) -> tuple[str, ...]:
    """Reduce ``lh_cuneus_thickness``, ``L_cuneus_thickavg`` and ``ctx-lh-cuneus`` to one name."""
    return tuple(
        _SIDES.get(word, word) for word in re.split(r"[\W_]+", feature.lower()) if word not in _NOT_PLACE
    )
