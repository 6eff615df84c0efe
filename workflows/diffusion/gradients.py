"""Gradient tables: read as they were meant, and turned into world coordinates once.

Only numpy is needed, so that a whole cohort can be checked from its headers in seconds.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from brainbraid.workflows.scans import ScanError

Array = NDArray[Any]

REFERENCE_B = 100.0
"""Volumes at or under this b-value (s/mm2) count as unweighted."""

_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?(e[-+]?\d+)?|nan", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Gradients:
    """The diffusion weighting of each volume."""

    bvals: Array
    """(n,), in s/mm2; exactly 0 for a reference volume."""
    bvecs: Array
    """(n, 3) unit vectors in world (RAS+) coordinates; zero where a volume has no direction."""
    lengths: Array
    """(n,) lengths of the vectors as they were stored."""

    def __len__(self) -> int:
        return len(self.bvals)

    def __getitem__(self, rows: Array | slice) -> Gradients:
        return Gradients(self.bvals[rows], self.bvecs[rows], self.lengths[rows])

    @property
    def reference(self) -> Array:
        """Which volumes are unweighted."""
        return np.asarray(self.bvals == 0)

    @property
    def directed(self) -> Array:
        """Which volumes are weighted along a direction."""
        return np.asarray(self.bvecs.any(axis=1))

    @property
    def ambiguous(self) -> Array:
        """Which volumes have a b-value but no direction. :func:`identify_volumes` settles them."""
        return ~self.reference & ~self.directed

    def shells(self) -> dict[int, Array]:
        """The indices of the directed volumes, by the mean b-value of their shell, lowest first."""
        order = np.flatnonzero(self.directed)
        order = order[np.argsort(self.bvals[order], kind="stable")]
        b = self.bvals[order]
        groups = np.split(order, np.flatnonzero(np.diff(b) > np.maximum(80, 0.05 * b[:-1])) + 1)
        return {round(float(self.bvals[group].mean())): np.sort(group) for group in groups if len(group)}

    def count_directions(self) -> int:
        """The number of distinct axes: repeats and opposites within 5 degrees count once."""
        vectors = self.bvecs[self.directed]
        repeats = np.triu(np.abs(vectors @ vectors.T) > np.cos(np.radians(5)), k=1).any(axis=0)
        return int((~repeats).sum())


def axes_of(affine: Array) -> Array:
    """The orthogonal matrix whose columns are the world directions of the voxel axes."""
    left, _, right = np.linalg.svd(affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))
    return np.asarray(left @ right)


def read_gradients(
    bval: Path | str | None,
    bvec: Path | str | None,
    affine: Array,
    n_volumes: int,
    *,
    image: Path | str = "the image",
    convention: Literal["bids", "axes"] = "bids",
) -> Gradients:
    """Read a pair of bval and bvec files for an image of ``n_volumes`` with this affine.

    In BIDS the vectors lie along the voxel axes, with the first negated when the affine's determinant
    is positive. The ``"axes"`` convention, which QSIPrep writes, leaves out that negation.
    """
    name = Path(image).name
    if bval is None or bvec is None:
        absent = "bval" if bval is None else "bvec"
        raise ScanError(f"{name} has no .{absent} file. Put the one from its conversion beside it.")
    bvals, vectors = _read_numbers(Path(bval)).ravel(), _read_numbers(Path(bvec))
    if 3 not in vectors.shape:
        raise ScanError(
            f"{Path(bvec).name}: expected three rows or three columns, found {vectors.shape[0]} by "
            f"{vectors.shape[1]}. Convert the scan again."
        )
    vectors = vectors.T if len(vectors) == 3 else vectors
    if not len(bvals) == len(vectors) == n_volumes:
        raise ScanError(
            f"{name} has {n_volumes} volumes, but {Path(bval).name} has {len(bvals)} b-values and "
            f"{Path(bvec).name} {len(vectors)} vectors. They must agree: convert the scan again."
        )
    vectors = np.where(np.isfinite(vectors).all(axis=1, keepdims=True), vectors, 0.0)
    lengths = np.linalg.norm(vectors, axis=1)
    bvals = np.where(np.isnan(bvals) & (lengths == 0), 0.0, bvals)
    if len(bad := np.flatnonzero(~((bvals >= 0) & (bvals < 1e5)))):
        raise ScanError(
            f"{Path(bval).name}: expected b-values in s/mm2, found {bvals[bad[0]]:g} for volume "
            f"{bad[0] + 1}. Correct the file."
        )
    bvals = np.where(bvals <= REFERENCE_B, 0.0, bvals)
    directed = (bvals > 0) & (lengths > 1e-3)
    vectors = vectors * (directed / np.maximum(lengths, 1e-3))[:, None]
    axes = _bids_axes(affine) if convention == "bids" else axes_of(affine)
    return Gradients(bvals, vectors @ axes.T, lengths)


def write_gradients(gradients: Gradients, affine: Array, bval: Path, bvec: Path) -> None:
    """Write the BIDS bval and bvec files of an image with this affine."""
    np.savetxt(bval, gradients.bvals[None], fmt="%g")
    np.savetxt(bvec, (gradients.bvecs @ _bids_axes(affine)).T + 0.0, fmt="%.8f")


def join_gradients(tables: Sequence[Gradients]) -> Gradients:
    """The table of several runs, one after the other."""
    return Gradients(
        np.concatenate([table.bvals for table in tables]),
        np.concatenate([table.bvecs for table in tables]),
        np.concatenate([table.lengths for table in tables]),
    )


def require_tensor(gradients: Gradients, image: Path | str) -> None:
    """Refuse a table, of all merged runs, to which no tensor can be fitted.

    An ambiguous volume may yet prove to be a reference, and is given the benefit of the doubt.
    """
    name = Path(image).name
    if gradients.directed.all():
        raise ScanError(
            f"{name} has no b0: expected a volume at b <= {REFERENCE_B:g}, found none under "
            f"b = {gradients.bvals.min():g}. Add the scan's reference volumes."
        )
    if (count := gradients.count_directions()) < 6:
        raise ScanError(
            f"{name} has {count} diffusion directions, and a tensor needs at least six. "
            "Leave this scan out, or add its other runs."
        )
    vectors = gradients.bvecs[gradients.directed]
    spread = np.linalg.svd((vectors[:, :, None] * vectors[:, None, :]).reshape(-1, 9), compute_uv=False)
    if spread[5] < 0.01 * spread[0]:
        raise ScanError(
            f"The {count} directions of {name} lie on one plane or cone, so they determine no tensor. "
            "Check the bvec file."
        )


def identify_volumes(gradients: Gradients, data: Array) -> tuple[Gradients, Array]:
    """Settle from the signal of a 4D scan what its table leaves open.

    A volume with a b-value and no direction is a reference if it is nearer in brightness to one than to
    the weighted volumes, and otherwise a trace image. Vectors of unequal length scale their b-values by
    the square, as on scanners that encode shells that way, only if the signal follows the lengths.

    Returns the settled table of every volume, and which volumes to keep.
    """
    bvals, directed = gradients.bvals.copy(), gradients.directed
    lengths = gradients.lengths[directed]
    uneven = directed.sum() > 2 and lengths.min() < 0.9 * lengths.max()
    if directed.any() and (uneven or gradients.ambiguous.any()):
        sample = np.nan_to_num(np.asarray(data[::2, ::2, ::2], dtype=np.float64))
        mean = sample[..., directed].mean(axis=-1)
        levels = np.log(np.maximum(sample[mean >= mean.mean()].mean(axis=0), 1e-12))
        if uneven:
            scaled = bvals[directed] * (lengths / lengths.max()) ** 2
            if _unexplained(levels[directed], scaled) < 0.3 * _unexplained(levels[directed], bvals[directed]):
                bvals[directed] = scaled
        for volume in np.flatnonzero(gradients.ambiguous):
            gap = np.abs(bvals[directed] - bvals[volume])
            weighted = np.median(levels[directed][gap <= gap.min() + 80])
            if gradients.reference.any():
                unweighted = np.median(levels[gradients.reference])
            else:
                unweighted = weighted + 0.7e-3 * bvals[directed][gap.argmin()]  # tissue's diffusivity
            if levels[volume] > (weighted + unweighted) / 2:
                bvals[volume] = 0
    bvals[bvals <= REFERENCE_B] = 0
    settled = Gradients(bvals, gradients.bvecs * (bvals > 0)[:, None], np.ones(len(bvals)))
    return settled, ~settled.ambiguous


def _unexplained(levels: Array, bvals: Array) -> float:
    design = np.column_stack([np.ones(len(bvals)), bvals / bvals.max()])
    return float(np.var(levels - design @ np.linalg.lstsq(design, levels)[0]))


def _bids_axes(affine: Array) -> Array:
    axes = axes_of(affine)
    return axes * [-1, 1, 1] if np.linalg.det(axes) > 0 else axes


def _read_numbers(path: Path) -> Array:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ScanError(
            f"{path.name} cannot be read as text ({error}). Fetch or convert it again."
        ) from error
    lines = [line for raw in text.splitlines() if (line := raw.split("#")[0].strip())]
    words = [re.split(r"[\s;]+", line.strip(";")) for line in lines]
    if not all(len(row) > 1 and all(map(_DECIMAL_COMMA.fullmatch, row)) for row in words):
        words = [re.split(r"[\s;,]+", line.strip(";,")) for line in lines]
    if len({len(row) for row in words}) != 1:
        found = f"rows of {sorted({len(row) for row in words})} values" if words else "an empty file"
        raise ScanError(f"{path.name}: expected a table of numbers, found {found}. Convert the scan again.")
    try:
        return np.array([[float(w.replace(",", ".").replace("n/a", "nan")) for w in row] for row in words])
    except ValueError as error:
        raise ScanError(f"{path.name}: expected only numbers, but {error}. Correct the file.") from error
