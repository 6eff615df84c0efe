"""Late fusion: one model per modality, and the mean of their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from brainbraid.models.base import ClassWeight, Grid, Settings
from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.calibration import CalibratedClassifier, best_calibrated
from brainbraid.models.coefficients import LinearClassifier
from brainbraid.models.folds import Fold, Training, evidence_of
from brainbraid.models.linear import Ridge, fit_ridge
from brainbraid.models.proximal.batch import class_logits
from brainbraid.models.subsets import restrict


@dataclass(eq=False, repr=False)
class LateFusion(CalibratedClassifier, LinearClassifier):
    """The mean logit, over the modalities that a person has, of one ridge model per modality.

    This is our reading of B-ENS, which Wang (2020, table 3.1) does not define. Each model is fitted to, and
    tuned on, the people who have its modality, and gives its logit less that of their class shares.
    The mean is then calibrated, since a modality with nothing to say would drag it towards the prior.

    Parameters
    ----------
    penalty : float or dict, optional
        That of `Ridge`: one for all, or one per modality. By default each is chosen by cross-validation.
    """

    penalty: float | Mapping[str, float] | None = None
    _: KW_ONLY
    calibration: Sequence[float] | None = None
    class_weight: ClassWeight = None
    device: str = "auto"
    random_state: int | None = 0

    def default_grid(self) -> Grid:
        return Ridge().default_grid()

    def _check_settings(self) -> None:
        for penalty in self.penalty.values() if isinstance(self.penalty, Mapping) else [self.penalty]:
            Ridge(penalty)._check_settings()

    def _fit(self, data: Training) -> None:
        weights, intercepts = [], []
        for name in data.blocks.modalities:
            alone = _alone(data, name)
            ridge = fit_ridge(alone, _penalty_of(self.settings_["penalty"], name))
            weights.append(ridge.weights_)
            intercepts.append(evidence_of(class_logits(ridge.intercept_), alone.known_log_prior))
        self.weights_, self.intercept_ = np.hstack(weights), np.array(intercepts)

    def _logits(self, blocks: Blocks) -> Floats:
        return _mean(class_logits(blocks.matrix @ self.weights_.T) + blocks.present @ self.intercept_, blocks)

    def _search(self, grid: Grid, folds: Sequence[Fold]) -> tuple[Settings, list[Floats]]:
        totals = [np.zeros((len(fold.test), fold.train.n_classes)) for fold in folds]
        chosen = {}
        for name in sorted({name for fold in folds for name in fold.train.blocks.columns}):
            having = [index for index, fold in enumerate(folds) if name in fold.train.blocks.columns]
            alone = [_fold_alone(folds[index], name) for index in having]
            penalties = [_penalty_of(penalty, name) for penalty in grid["penalty"]]
            settings, logits = Ridge()._search({"penalty": penalties}, alone)
            chosen[name] = settings["penalty"]
            for index, fold, own in zip(having, alone, logits, strict=True):
                totals[index][fold.scored] += evidence_of(own, fold.train.known_log_prior)
        scores = [_mean(total, fold.test)[None] for total, fold in zip(totals, folds, strict=True)]
        return best_calibrated([{"penalty": chosen}], scores, folds)


def _penalty_of(penalty: float | Mapping[str, float], name: str) -> float:
    """A modality that no inner fold had gets a cautious penalty."""
    return penalty.get(name, 1.0) if isinstance(penalty, Mapping) else penalty


def _mean(total: Floats, blocks: Blocks) -> Floats:
    mean: Floats = (total - total.mean(axis=1, keepdims=True)) / blocks.present.sum(axis=1, keepdims=True)
    return mean


def _only(blocks: Blocks, name: str) -> Blocks:
    return restrict(blocks, {name: blocks.columns[name]})


def _alone(data: Training, name: str) -> Training:
    """One modality, and the rows that have it."""
    return Training.of(_only(data.blocks, name), data.y, data.n_classes, data.groups, data.device, data.seed)


def _fold_alone(fold: Fold, name: str) -> Fold:
    return Fold.of(_alone(fold.train, name), _only(fold.test, name), fold.y_test)
