"""Canonical correlation analysis, linear and kernel, followed by a classifier."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np
import torch
from sklearn.kernel_approximation import RBFSampler

from brainbraid.models.base import ClassWeight, Grid, Settings, check_positive
from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.coefficients import LinearClassifier, contributions
from brainbraid.models.folds import Fold, Training
from brainbraid.models.linear import Ridge, fit_ridge, principal_axes
from brainbraid.models.penalised import geometric
from brainbraid.models.proximal.batch import class_logits, to_numpy, to_tensor

# Each modality is first cut to its strongest principal axes.
MAX_AXES = 128
FOURIER_FEATURES = 512


@dataclass(eq=False, repr=False)
class CanonicalCorrelation(LinearClassifier):
    """Ridge logistic regression on the leading canonical variates (Wang 2020, section 2.2.1).

    Each modality is whitened, and the variates are the principal components of all of them side by side
    (Kettenring's MAXVAR). For two modalities and no shrinkage each is the sum of a pair of classical
    canonical variates. scikit-learn's CCA takes only two complete, narrow modalities; here there may be
    any number, and one that a person lacks adds nothing to their variates.

    Parameters
    ----------
    n_components, penalty : optional
        The number of variates and the penalty of `Ridge`. By default they are chosen by cross-validation.
    shrinkage : float
        From 0 to 1: how far each modality's covariance is moved towards a sphere before whitening.

    Attributes
    ----------
    projection_ : array of (features, components)
    """

    n_components: int | None = None
    penalty: float | None = None
    _: KW_ONLY
    shrinkage: float = 0.5
    class_weight: ClassWeight = None
    device: str = "auto"
    random_state: int | None = 0

    projection_: Floats = field(init=False)

    def default_grid(self) -> Grid:
        return {"n_components": [4, 16, 64], "penalty": geometric(100, 0.001, 11)}

    def _check_settings(self) -> None:
        check_positive(self, "penalty")
        check_positive(self, "n_components", whole=True)
        if not 0 <= self.shrinkage <= 1:
            raise ValueError(f"shrinkage must lie between 0 and 1; found {self.shrinkage!r}.")

    def _obstacle(self, columns: Mapping[str, Sequence[str]]) -> str | None:
        return "it needs two or more modalities to correlate" if len(columns) < 2 else None

    def _fit_views(self, data: Training) -> list[Floats]:
        return self._views(data.blocks)

    def _views(self, blocks: Blocks) -> list[Floats]:
        """The centred features of each modality in the space where it is correlated with the others."""
        return blocks.values

    def _fit(self, data: Training) -> None:
        views = self._fit_views(data)
        self.projection_ = _canonical_axes(views, data, self.settings_["n_components"], self.shrinkage)
        ridge = fit_ridge(data.with_features(np.hstack(views) @ self.projection_), self.settings_["penalty"])
        self.weights_, self.intercept_ = ridge.weights_ @ self.projection_.T, ridge.intercept_

    def _logits(self, blocks: Blocks) -> Floats:
        return class_logits(np.hstack(self._views(blocks)) @ self.weights_.T + self.intercept_)

    def _modality_importances(self, data: Training, importances: Floats) -> Floats:
        return contributions(self._views(data.blocks), self.weights_)

    def _grid_logits(self, candidates: Sequence[Settings], folds: Sequence[Fold]) -> list[Floats]:
        """The variates are nested, so each fold's are found once."""
        sizes = np.array([settings["n_components"] for settings in candidates])
        variates = []
        for fold in folds:
            model = copy(self)
            views = model._fit_views(fold.train)
            axes = _canonical_axes(views, fold.train, sizes.max(), self.shrinkage)
            variates.append([np.hstack(own) @ axes for own in (views, model._views(fold.test))])
        logits = [np.empty((len(candidates), len(fold.test), fold.train.n_classes)) for fold in folds]
        for size in np.unique(sizes):
            chosen = np.flatnonzero(sizes == size)
            reduced = [
                replace(
                    fold, train=fold.train.with_features(train[:, :size]), test=Blocks.plain(test[:, :size])
                )
                for fold, (train, test) in zip(folds, variates, strict=True)
            ]
            found = Ridge()._grid_logits([candidates[int(index)] for index in chosen], reduced)
            for out, own in zip(logits, found, strict=True):
                out[chosen] = own
        return logits


class KernelCanonicalCorrelation(CanonicalCorrelation):
    """`CanonicalCorrelation` with a Gaussian kernel on each modality (Wang 2020, section 2.3.1).

    The kernel is exp(-|x - x'|^2 / (2 * features)). It is approximated by random Fourier features (Rahimi
    and Recht 2007), so that the cost is linear in the people and a saved model holds nobody's data.
    """

    def _fit_views(self, data: Training) -> list[Floats]:
        seeds = np.random.SeedSequence(data.seed).generate_state(len(data.blocks.widths))
        samplers = [
            RBFSampler(gamma=0.5 / block.shape[1], n_components=FOURIER_FEATURES, random_state=seed).fit(
                block
            )
            for block, seed in zip(data.blocks.values, seeds, strict=True)
        ]
        self.frequencies_ = [sampler.random_weights_.astype(np.float32) for sampler in samplers]
        self.phases_ = [sampler.random_offset_ for sampler in samplers]
        waves = self._waves(data.blocks)
        self.centres_ = [
            own[rows].mean(axis=0) for own, rows in zip(waves, data.blocks.present.T, strict=True)
        ]
        return self._centred(waves, data.blocks)

    def _column_weights(self) -> Floats:
        raise AttributeError("A kernel model has no weight per feature; see feature_importances_.")

    def _angles(self, blocks: Blocks) -> list[Floats]:
        maps = zip(blocks.values, self.frequencies_, self.phases_, strict=True)
        return [block @ frequencies + phases for block, frequencies, phases in maps]

    def _waves(self, blocks: Blocks) -> list[Floats]:
        # torch's cosine is vectorised in double precision, and numpy's mostly is not.
        return [to_numpy(to_tensor(angles, "cpu").cos_()) for angles in self._angles(blocks)]

    def _centred(self, waves: list[Floats], blocks: Blocks) -> list[Floats]:
        for own, centre, rows in zip(waves, self.centres_, blocks.present.T, strict=True):
            own -= centre
            own[~rows] = 0
        return waves

    def _views(self, blocks: Blocks) -> list[Floats]:
        return self._centred(self._waves(blocks), blocks)

    def _importances(self, data: Training) -> Floats:
        """The size of the score's derivative in each feature, over the training rows."""
        coefs = np.split(self.weights_, len(self.frequencies_), axis=1)
        parts = zip(self._angles(data.blocks), self.frequencies_, coefs, data.blocks.present.T, strict=True)
        squares = []
        for angles, frequencies, coef, rows in parts:
            slopes = np.sin(angles[rows])
            squares.append((frequencies @ (slopes.T @ slopes * (coef.T @ coef)) * frequencies).sum(axis=1))
        importances: Floats = np.sqrt(np.maximum(np.concatenate(squares), 0))
        return importances


def _canonical_axes(views: Sequence[Floats], data: Training, n_components: int, shrinkage: float) -> Floats:
    """(features, components), the strongest first; a variate's variance is near 1 or above."""
    whiteners, whitened = [], []
    for view, rows in zip(views, data.blocks.present.T, strict=True):
        features = to_tensor(view, data.device)
        axes = principal_axes(features, MAX_AXES)
        rotated = features @ axes
        variances = rotated.square().sum(0) / int(rows.sum())
        shrunk = (1 - shrinkage) * variances + shrinkage * variances.mean()
        scales = torch.where(variances > 1e-10 * variances.max(), shrunk.rsqrt(), 0)
        whiteners.append(axes * scales)
        whitened.append(rotated * scales)
    shared = principal_axes(torch.cat(whitened, 1), n_components).flip(1)
    pieces = shared.split([whitener.shape[1] for whitener in whiteners])
    return to_numpy(torch.cat(list(map(torch.matmul, whiteners, pieces))))
