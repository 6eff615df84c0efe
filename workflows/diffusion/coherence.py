"""Finding gradient axes that an earlier tool flipped or swapped."""

from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from nibabel.affines import apply_affine

from brainbraid.workflows.diffusion.gradients import Gradients
from brainbraid.workflows.diffusion.masking import shrink
from brainbraid.workflows.diffusion.runs import Run
from brainbraid.workflows.diffusion.tracking.tensors import fit_tensors
from brainbraid.workflows.images import Array, Image
from brainbraid.workflows.products import Product
from brainbraid.workflows.registration.grids import sample
from brainbraid.workflows.threads import one_blas_thread

CLEAR, SUSPECT = 5.0, 2.5
"""The t statistics at which a better table replaces the given one, and at which it is only reported."""
MIN_GAIN = 1.1
"""How many times as coherent another reading must be to count. Undoing a real flip gains a third or more."""

_CANDIDATES = [
    np.eye(3)[list(order)] * np.array(signs)[:, None]
    for order in permutations(range(3))
    for signs in ((1, 1, 1), (-1, 1, 1), (1, -1, 1), (1, 1, -1))
]
"""Every reordering and flip of three axes, less the flip of all three, which changes nothing."""


@dataclass(frozen=True, eq=False)
class Verdict:
    """The reading of a gradient table under which fibres are most coherent."""

    change: Array
    """The signed permutation of the stored axes; the identity if the table is best as it is."""
    evidence: float
    """The t statistic of its gain over the table as it is, across blocks of the brain."""
    lead: float
    """The same over the second-best reading. Where several are about as good, none is to be trusted."""

    @property
    def clear(self) -> bool:
        """Whether the change should be made."""
        return min(self.evidence, self.lead) >= CLEAR

    def __str__(self) -> str:
        terms = (f"{'-' * int(row.sum() < 0)}{'xyz'[np.abs(row).argmax()]}" for row in self.change)
        return f"({', '.join(terms)})"


def judge_gradients(image: Image, gradients: Gradients, mask: Array, axes: Array) -> Verdict | None:
    """Score all 24 readings of a table by fibre coherence, or return ``None`` if there are too few fibres.

    A fibre's direction should lead to voxels with the same direction (Schilling et al. 2019). One tensor
    fit serves all readings, since each only turns the eigenvectors. ``axes`` has the world directions of
    the stored axes as columns.
    """
    inner = shrink(mask, image.spacing, 4.0)
    if inner.sum() < 1000:
        return None
    tensors = fit_tensors(image.data, inner.nonzero(), gradients)
    anisotropy = np.where(tensors.fa < 0.95, tensors.fa, 0)
    dyads = (tensors.principal[:, :, None] * tensors.principal[:, None, :]).reshape(-1, 9)
    field = np.zeros((*image.shape, 9), np.float32)
    field[inner] = anisotropy[:, None] * (dyads - np.eye(3).ravel() / 3)
    chosen = np.flatnonzero(anisotropy > 0.25)
    chosen = chosen[:: 1 + len(chosen) // 15_000]
    points = apply_affine(image.affine, np.argwhere(inner)[chosen])
    _, blocks, sizes = np.unique(points // 16, axis=0, return_inverse=True, return_counts=True)
    if len(sizes) < 20:
        return None
    reach = max(5.0, 1.5 * image.voxel_volume ** (1 / 3))
    scores = []
    for candidate in _CANDIDATES:
        step = reach * tensors.principal[chosen] @ (axes @ candidate @ axes.T).T
        ahead = sum(sample(image.like(field), points + length * step) for length in (-2, -1, 1, 2))
        scores.append(np.bincount(blocks, anisotropy[chosen] * (ahead * dyads[chosen]).sum(axis=1)))
    best, second = np.argsort(-np.sum(scores, axis=1), kind="stable")[:2]
    if scores[best].sum() < MIN_GAIN * scores[0].sum():
        best = second = 0
    gains = scores[best] - np.array([scores[0], scores[second]])
    evidence, lead = gains.mean(axis=1) * np.sqrt(len(sizes)) / (gains.std(axis=1) + 1e-12)
    return Verdict(_CANDIDATES[best], float(evidence), float(lead))


@one_blas_thread()
def check_gradients(runs: tuple[Run, ...]) -> tuple[tuple[Run, ...], Product]:
    """Judge each run's table, and correct it where the evidence is clear."""
    checked, flags, outcomes = [], [], []
    for run in runs:
        table, axes = run.gradients, run.stored_axes
        fits = table.reference.any() and table.count_directions() >= 6
        verdict = judge_gradients(run.image(), table, run.mask(), axes) if fits else None
        if verdict is None:
            outcomes.append("too little data to check")
        elif verdict.evidence < SUSPECT:
            outcomes.append("no flip or swap found")
        else:
            clear = verdict.clear
            outcomes.append(f"corrected to {verdict}" if clear else f"{verdict} suspected")
            flags.append(
                f"The gradients of {run.name} seem flipped or swapped: fibres are more coherent with the "
                f"axes read as {verdict} (t = {verdict.evidence:.1f}). "
                + (
                    "They were corrected."
                    if clear
                    else "That is not clear enough to change them; check the bvecs."
                )
            )
            if clear:
                turned = table.bvecs @ (axes @ verdict.change @ axes.T).T
                run = replace(run, gradients=replace(table, bvecs=turned))
        checked.append(run)
    return tuple(checked), Product(flags=tuple(flags), facts={"Gradient check": "; ".join(outcomes)})
