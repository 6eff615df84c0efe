"""Logistic regression on all modalities side by side, with missing ones at their training mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from brainbraid.models.base import Grid
from brainbraid.models.folds import Training
from brainbraid.models.penalised import (
    Fits,
    PenalisedClassifier,
    geometric,
    linear_states,
    null_model,
    sparse_path,
)
from brainbraid.models.proximal.batch import Batch
from brainbraid.models.proximal.designs import Affine, apply, correlate
from brainbraid.models.proximal.losses import Logistic, Loss
from brainbraid.models.proximal.penalties import L1, Free, SquaredL2
from brainbraid.models.proximal.solver import Problem, Solution, Stopping, follow_path

# A middling value of p (1 - p), the curvature of the log loss. It only guides the step sizes.
TYPICAL = 0.1


class Ridge(PenalisedClassifier):
    """Ridge logistic regression: mean log loss + penalty * features / rows * |w|^2 / 2.

    On this scale `penalty` is one over the prior variance of a person's logit, so one grid suits any
    number of features and rows. The problem is solved on the principal axes of the features, where there
    are never more weights than rows and their curvatures are known.
    """

    def default_grid(self) -> Grid:
        return {"penalty": geometric(100, 0.001, 16)}

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        unit = batch.per_set([train.blocks.matrix.shape[1] / len(train.y) for train in batch.trains])
        return ridge_path(batch, Logistic(*batch.labels), unit * batch.per_setting(penalties), stopping)


class Lasso(PenalisedClassifier):
    """Sparse logistic regression: mean log loss + lambda * |w|_1 (B-CON in Wang 2020, section 3.2.3)."""

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        for _, solution in sparse_path(batch, L1, penalties, stopping):
            yield from linear_states(batch, solution)


def fit_ridge(data: Training, penalty: float) -> Ridge:
    """A ridge model as a step of another, on blocks that are already scaled."""
    return Ridge(penalty)._fit_at({"penalty": penalty}, data)


def ridge_path(batch: Batch, loss: Loss, strengths: Tensor, stopping: Stopping) -> Fits:
    """Minimise loss + strength * |w|^2 / 2 on the principal axes of the features."""
    features = batch.features
    squares, vectors = _spectrum(features)
    wide = _is_wide(features)
    design = Affine(vectors * squares[:, None] if wide else features @ vectors)
    variances = squares[:, None, None] * loss.weights[..., :1]

    def problem_at(strength: Tensor) -> Problem:
        curvature = [TYPICAL * variances + strength, torch.full_like(strength, TYPICAL)]
        return Problem(design, loss, [SquaredL2(strength), Free()], curvature)

    for _, solution in follow_path(problem_at, null_model(loss, squares.shape[1]), strengths, stopping):
        weights = apply(solution.parts[0], vectors)
        parts = [correlate(weights, features) if wide else weights, solution.parts[1]]
        yield from linear_states(batch, Solution(parts, solution.history))


def principal_axes(features: Tensor, n_axes: int | None = None) -> Tensor:
    """Orthonormal (..., features, axes) directions that span the rows, the weakest first; spares are zero."""
    vectors = _spectrum(features)[1][..., -(n_axes or 0) :]
    return features.mT @ vectors if _is_wide(features) else vectors


def _is_wide(features: Tensor) -> bool:
    return features.shape[-1] > features.shape[-2]


def _spectrum(features: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of squares along each principal axis, and the axes: of wide features, as weights of the rows.

    The eigenvectors of the smaller Gram matrix cost a fraction of a singular value decomposition.
    """
    if not _is_wide(features):
        squares, vectors = torch.linalg.eigh(features.mT @ features)
        return squares.relu(), vectors
    squares, vectors = torch.linalg.eigh(features @ features.mT)
    inverse = torch.where(squares > 1e-10 * squares[..., -1:], squares.rsqrt(), 0)
    return squares.relu(), vectors * inverse[..., None, :]
