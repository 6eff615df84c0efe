"""Probabilities for models whose scores are margins or averages."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from brainbraid.models.base import FusionClassifier, Grid, Settings, expand
from brainbraid.models.blocks import Floats, Ints
from brainbraid.models.folds import Fold, held_out_loss


class CalibratedClassifier(FusionClassifier):
    """A model whose logits are gain * scores + an offset per class (Platt 1999).

    `calibration` is [gain, *offsets]. It is a setting like any other: a search learns it from held-out
    scores, since the scores of training rows are overconfident.
    """

    calibration: Sequence[float] | None

    def _tunable(self) -> list[str]:
        return [*self.default_grid(), "calibration"]

    def _calibrate(self, logits: Floats) -> Floats:
        return _rescale(logits, self.settings_["calibration"])

    def _held_out_losses(self, logits: Sequence[Floats], folds: Sequence[Fold]) -> Floats:
        return calibrated_losses(logits, folds)[1]

    def _search(self, grid: Grid, folds: Sequence[Fold]) -> tuple[Settings, list[Floats]]:
        candidates = expand(grid)
        return best_calibrated(candidates, self._grid_logits(candidates, folds), folds)


def best_calibrated(
    candidates: Sequence[Settings], scores: Sequence[Floats], folds: Sequence[Fold]
) -> tuple[Settings, list[Floats]]:
    """Calibrate each candidate's held-out scores; return the best one's settings and logits per fold."""
    calibrations, losses = calibrated_losses(scores, folds)
    best = int(np.argmin(losses))
    logits = [_rescale(per_fold[best], calibrations[best]) for per_fold in scores]
    return candidates[best] | {"calibration": calibrations[best]}, logits


def calibrated_losses(scores: Sequence[Floats], folds: Sequence[Fold]) -> tuple[list[list[float]], Floats]:
    """Each candidate's calibration and the log loss with it, from (candidates, rows, classes) per fold."""
    y, pooled = np.concatenate([fold.y_test for fold in folds]), np.concatenate(scores, axis=1)
    calibrations = [fit_calibration(candidate, y) for candidate in pooled]
    logits = np.stack(list(map(_rescale, pooled, calibrations)))
    return calibrations, held_out_loss([logits], [y])


def fit_calibration(scores: Floats, y: Ints) -> list[float]:
    """The most probable [gain, *offsets] for (rows, classes) scores.

    A wide log-normal prior keeps the gain positive and finite, so that calibration never reverses or
    flattens a ranking, and never claims certainty from a few well-separated people.
    """
    n_classes = scores.shape[1]
    if not len(y) or np.isnan(scores).any():
        return [1.0] + [0.0] * n_classes
    mean = scores.mean(axis=0)
    spread = max(2 * float((scores - mean).std()), 1e-6)
    standard, targets = (scores - mean) / spread, np.eye(n_classes)[y]

    def cost(parameters: Floats) -> tuple[float, Floats]:
        gain = np.exp(parameters[0])
        log_p = log_softmax(gain * standard + parameters[1:], axis=1)
        residual = np.exp(log_p) - targets
        gradient = np.append(gain * (residual * standard).sum(), residual.sum(axis=0))
        precision = np.append(0.5, np.full(n_classes, 0.05))
        return precision @ parameters**2 / 2 - (log_p * targets).sum(), gradient + precision * parameters

    bounds = [(-10, 10)] * (n_classes + 1)
    best = minimize(cost, np.zeros(n_classes + 1), jac=True, method="L-BFGS-B", bounds=bounds).x
    gain = float(np.exp(best[0]) / spread)
    return [gain, *(best[1:] - gain * mean).tolist()]


def _rescale(scores: Floats, calibration: Sequence[float]) -> Floats:
    if len(calibration) != scores.shape[1] + 1:
        raise ValueError(
            f"calibration must be a gain and {scores.shape[1]} offsets, one per class; found {calibration}. "
            "Leave it at None to have it learned."
        )
    logits: Floats = calibration[0] * scores + np.asarray(calibration[1:])
    return logits
