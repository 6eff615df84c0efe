"""A ridge classifier for blocks that are far wider than the cohort is large."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.base import ClassWeight, Grid, Settings, check_positive
from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.calibration import CalibratedClassifier
from brainbraid.models.folds import Fold, Training
from brainbraid.models.penalised import geometric
from brainbraid.models.proximal.batch import to_numpy, to_tensor
from brainbraid.models.proximal.penalties import TINY

TOLERANCE = 1e-5  # of the residual, relative to the targets


@dataclass(eq=False, repr=False)
class DualRidge(CalibratedClassifier):
    """Least squares on the class indicators: |Y - X w|^2 + penalty * features * |w|^2, then calibrated.

    With many more features than rows this ranks people much as ridge logistic regression does, and one run
    of conjugate gradients solves it for every penalty, in a few dozen passes over the features.
    """

    penalty: float | None = None
    _: KW_ONLY
    calibration: Sequence[float] | None = None
    class_weight: ClassWeight = None
    device: str = "auto"
    random_state: int | None = 0

    def default_grid(self) -> Grid:
        return {"penalty": geometric(100, 0.1, 7)}

    def _check_settings(self) -> None:
        check_positive(self, "penalty")

    def _fit(self, data: Training) -> None:
        self.weights_ = _solve(data, [self.settings_["penalty"]])[0]

    def _logits(self, blocks: Blocks) -> Floats:
        logits: Floats = blocks.matrix @ self.weights_.T
        return logits

    def _importances(self, data: Training) -> Floats:
        importances: Floats = np.linalg.norm(self.weights_, axis=0)
        return importances

    def _grid_logits(self, candidates: Sequence[Settings], folds: Sequence[Fold]) -> list[Floats]:
        penalties = [settings["penalty"] for settings in candidates]
        logits = (np.tensordot(_solve(fold.train, penalties), fold.test.matrix, (2, 1)) for fold in folds)
        return [np.asarray(own, np.float64).mT for own in logits]


def _solve(data: Training, penalties: Sequence[float]) -> Floats:
    """The (penalties, classes, features) weights, by way of those of the rows: (X X' + ridge)^-1 targets."""
    features = to_tensor(data.blocks.matrix, data.device)
    indicators = np.eye(data.n_classes)[data.y].T
    # The centred indicators sum to zero over the classes, and so do the weights: the last is left out.
    targets = to_tensor(indicators - indicators.mean(axis=1, keepdims=True), data.device)[:-1]
    ridge = to_tensor(np.array(penalties) * features.shape[1], data.device)[:, None, None]
    weights = _conjugate_gradients(features, targets, ridge) @ features
    return to_numpy(torch.cat([weights, -weights.sum(1, keepdim=True)], 1))


def _conjugate_gradients(features: Tensor, targets: Tensor, ridge: Tensor) -> Tensor:
    """Solve every ridge for the price of the weakest, as their residuals stay parallel (Jegerlehner 1996)."""
    weakest = ridge.min()
    residual, duals = targets, torch.zeros_like(targets * ridge)
    directions, direction = targets.expand_as(duals), targets
    # Each system's residual over the weakest's, now and a step ago.
    ratio = last_ratio = torch.ones_like(duals[..., :1])
    squared = residual.square().sum(1, keepdim=True)
    goal = TOLERANCE**2 * squared
    last_step, momentum = torch.ones_like(squared), torch.zeros_like(squared)
    while (squared > goal).any():
        image = direction @ features @ features.T + weakest * direction
        step = squared / (direction * image).sum(1, keepdim=True).clamp_min(TINY)
        change = 1 / (1 + step * (ridge - weakest) + step * momentum / last_step * (1 - ratio / last_ratio))
        duals = duals + step * change * directions
        residual = residual - step * image
        squared, last_squared = residual.square().sum(1, keepdim=True), squared
        momentum, last_step = squared / last_squared.clamp_min(TINY), step.clamp_min(TINY)
        ratio, last_ratio = (ratio * change).clamp_min(TINY), ratio
        direction = residual + momentum * direction
        directions = ratio * residual + momentum * change**2 * directions
    return duals
