"""A ridge classifier for blocks that are far wider than the cohort is large."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, linalg

from brainbraid.models.base import ClassWeight, Grid, Settings
from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.calibration import CalibratedClassifier
from brainbraid.models.folds import Fold, Training
from brainbraid.models.penalised import geometric
from brainbraid.models.proximal.batch import to_numpy, to_tensor


class DualRidge(CalibratedClassifier):
    """Least squares on the class indicators: |Y - X w|^2 + penalty * features * |w|^2, then calibrated.

    With many more features than rows this ranks people much as ridge logistic regression does, and one
    eigendecomposition of the rows' inner products solves it for every penalty.
    """

    def __init__(
        self,
        penalty: float | None = None,
        *,
        calibration: Sequence[float] | None = None,
        class_weight: ClassWeight = None,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.penalty = penalty
        self.calibration = calibration
        self.class_weight = class_weight
        self.device = device
        self.random_state = random_state

    def default_grid(self) -> Grid:
        return {"penalty": geometric(100, 0.1, 7)}

    def _fit(self, data: Training) -> None:
        features, duals = _solve(data, [self.settings_["penalty"]])
        self.weights_ = to_numpy(duals[0].T @ features)

    def _logits(self, blocks: Blocks) -> Floats:
        logits: Floats = blocks.matrix @ self.weights_.T
        return logits

    def _importances(self, data: Training) -> Floats:
        importances: Floats = np.linalg.norm(self.weights_, axis=0)
        return importances

    def _grid_logits(self, candidates: Sequence[Settings], folds: Sequence[Fold]) -> list[Floats]:
        logits = []
        for fold in folds:
            features, duals = _solve(fold.train, [settings["penalty"] for settings in candidates])
            logits.append(to_numpy(to_tensor(fold.test.matrix, fold.train.device) @ features.T @ duals))
        return logits


def _solve(data: Training, penalties: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The features on the device, and the (penalties, rows, classes) weights of the rows."""
    features = to_tensor(data.blocks.matrix, data.device)
    targets = np.eye(data.n_classes)[data.y]
    squares, vectors = linalg.eigh(features @ features.T)
    ridge = to_tensor(np.array(penalties) * features.shape[1], data.device)[:, None, None]
    projected = vectors.T @ to_tensor(targets - targets.mean(axis=0), data.device)
    return features, vectors @ (projected / (squares[:, None] + ridge))
