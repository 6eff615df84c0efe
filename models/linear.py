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
from brainbraid.models.proximal.designs import Affine, apply
from brainbraid.models.proximal.losses import Logistic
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
        axes = principal_axes(batch.features)
        design, loss = Affine(batch.features @ axes), Logistic(*batch.labels)
        variances = loss.weights @ design.features[:, None].square()

        def problem_at(strength: Tensor) -> Problem:
            curvature = [TYPICAL * variances + strength, torch.full_like(strength, TYPICAL)]
            return Problem(design, loss, [SquaredL2(strength), Free()], curvature)

        unit = batch.per_set([train.blocks.matrix.shape[1] / len(train.y) for train in batch.trains])
        strengths = unit * batch.per_setting(penalties)
        for _, solution in follow_path(problem_at, null_model(loss, axes.shape[2]), strengths, stopping):
            weights, intercept = solution.parts
            yield from linear_states(batch, Solution([apply(weights, axes), intercept], solution.history))


class Lasso(PenalisedClassifier):
    """Sparse logistic regression: mean log loss + lambda * |w|_1 (B-CON in Wang 2020, section 3.2.3)."""

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        for _, solution in sparse_path(batch, L1, penalties, stopping):
            yield from linear_states(batch, solution)


def fit_ridge(data: Training, penalty: float) -> Ridge:
    """A ridge model as a step of another, on blocks that are already scaled."""
    return Ridge(penalty)._fit_at({"penalty": penalty}, data)


def principal_axes(features: Tensor) -> Tensor:
    """Orthonormal (..., features, axes) directions that span the rows, the weakest first; spares are zero.

    The eigenvectors of the smaller Gram matrix cost a fraction of a singular value decomposition.
    """
    if features.shape[-1] <= features.shape[-2]:
        axes: Tensor = torch.linalg.eigh(features.mT @ features).eigenvectors
        return axes
    squares, vectors = torch.linalg.eigh(features @ features.mT)
    inverse = torch.where(squares > 1e-10 * squares[..., -1:], squares.rsqrt(), 0)
    return torch.matmul(features.mT, vectors * inverse[..., None, :])
