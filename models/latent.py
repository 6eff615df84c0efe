"""A latent space shared by the modalities, learned together with an ensemble of classifiers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brainbraid.models.base import Grid, check_positive
from brainbraid.models.blocks import Blocks, Floats, same_featured, split_column
from brainbraid.models.folds import Training
from brainbraid.models.linear import principal_axes
from brainbraid.models.penalised import CalibratedPenalised, Fits, State, fitted_states, geometric
from brainbraid.models.proximal.batch import Batch, class_logits
from brainbraid.models.proximal.designs import Parts, apply, correlate
from brainbraid.models.proximal.losses import SquaredHinge
from brainbraid.models.proximal.penalties import Exclusive, TiedL2, soft_threshold
from brainbraid.models.proximal.solver import Solution, Stopping, warn_unconverged

# Rescaling H trades lambda against beta and gamma, so one of the paper's three weights can be fixed.
LAMBDA = 0.1
FIRST_MU, MU_GROWTH, LAST_MU = 0.5, 1.03, 1e8
COPY_WEIGHT = 0.3  # of the constraint V = Z, against that of a standardised feature's data


@dataclass(eq=False, repr=False)
class LatentSpaceEnsemble(CalibratedPenalised):
    """Latent space learning with diversified classifiers (Zhou et al. 2018, equation 8).

    With H = V_m' X_m + E_m for each modality m that a person has, minimises the squared hinge loss of C
    classifiers W on H, plus lambda / 2 |W'|_{1,2}^2 + beta sum_m |E_m|_1 + gamma |[V_1 ... V_M]|_{2,1}.
    A new person is scored by the mean classifier on the mean projection of the modalities that they have.

    The paper gives no updates; ours are in `_Lagrangian`. Departures: sums over people, modalities and
    classifiers are means, in which each class weighs the same (the L1 error would otherwise give up on a
    small class); modalities with the same features share their selection, and others have their own;
    several classes are fitted one against the rest; and scores are calibrated on held-out people.

    Given H, the objective is convex and symmetric in the classifiers, so identical ones are optimal: they
    start apart and converge. `diversity_` measures what is left.

    Parameters
    ----------
    penalty : float, optional
        gamma, as a fraction of the value at which no feature would be used to fit the labels themselves.
    agreement : float
        beta: how closely H must follow the projections rather than the labels.
    n_components : int
        The size of the latent space; it is raised to the number of classes.
    n_classifiers : int
        C. With 1 this is the paper's single-classifier variant.

    Attributes
    ----------
    projection_ : array of (components, features)
    classifiers_ : array of (classifiers, outputs, components)
    diversity_ : float
        The spread of the classifiers about their mean, relative to its size.
    residuals_ : array
        The largest violation of a constraint after each round.
    """

    _: KW_ONLY
    agreement: float = 0.5
    n_components: int = 4
    n_classifiers: int = 5
    tol: float = 1e-4

    projection_: Floats = field(init=False)
    classifiers_: Floats = field(init=False)

    def default_grid(self) -> Grid:
        return {"penalty": geometric(0.6, 0.006, 7)}

    def _check_settings(self) -> None:
        super()._check_settings()
        check_positive(self, "agreement")
        check_positive(self, "n_components", "n_classifiers", whole=True)

    def ranked_regions(self) -> pd.Series:
        """The selected features, the strongest first, by their weights in all modalities that have them.

        Where modalities differ in their features, names are prefixed with the modalities that share them.
        """
        columns = self.encoder_.columns_
        families = same_featured(columns)
        weights = pd.Series(
            np.square(self.weights_).sum(axis=0), [c for names in columns.values() for c in names]
        )
        ranked: dict[str, float] = {}
        for family in families:
            prefix = "+".join(family) + ":" if len(families) > 1 else ""
            norms = np.sqrt(sum(weights[columns[name]].to_numpy() for name in family))
            regions = [prefix + split_column(column)[1] for column in columns[family[0]]]
            ranked |= {region: norm for region, norm in zip(regions, norms, strict=True) if norm > 0}
        return pd.Series(ranked, dtype=float, name="weight").sort_values(ascending=False, kind="stable")

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        def state_of(index: int, projection: Floats, w: Floats, b: Floats) -> State:
            projection = projection[:, batch.columns[index]]
            mean = w.mean(axis=0)
            return {
                "projection_": projection,
                "classifiers_": w,
                "weights_": mean @ projection,
                "intercept_": b.mean(axis=0)[:, 0],
                "diversity_": float(np.sqrt(w.var(axis=0).sum()) / (np.linalg.norm(mean) or 1.0)),
            }

        lagrangian = _Lagrangian(batch, penalties, self.agreement, self.n_components, self.n_classifiers)
        return fitted_states(lagrangian.solve(stopping), state_of, "residuals_")

    def _logits(self, blocks: Blocks) -> Floats:
        # The intercept is left to the calibration, as it belongs to classes of equal weight.
        return class_logits(blocks.matrix @ self.weights_.T / blocks.present.sum(axis=1, keepdims=True))


class _Lagrangian:
    """The inexact augmented Lagrangian method (Lin et al. 2011) on a batch, with a copy Z of V.

    The objective is multiplied by the number of rows. With scaled multipliers U and Q, it gains
    mu / 2 (sum_m |V_m' X_m + E_m - H + U_m|^2 + rho |V - Z + Q|^2). V, Z and E then have exact updates;
    H and the classifiers take a step on a quadratic bound of the squared hinge; and mu grows each round.
    Modality-wise tensors are (sets, settings, modalities, components, rows).
    """

    def __init__(
        self,
        batch: Batch,
        fractions: Sequence[float],
        agreement: float,
        n_components: int,
        n_classifiers: int,
    ) -> None:
        self.widths = batch.widths
        self.n_rows = batch.per_set([len(train.y) for train in batch.trains])
        self.present = batch.spread([train.blocks.present for train in batch.trains]).mT[:, None, :, None]
        self.loss = SquaredHinge(
            batch.labels[0], batch.stack(list(map(_balanced, batch.trains)))[:, None, None]
        )
        n_present = self.present.sum(2).clamp_min(1)
        self.error_cost = (agreement * self.loss.weights / n_present)[:, :, None] * self.present
        self.rho = COPY_WEIGHT * self.n_rows
        self.features = [block.contiguous() for block in batch.features.split(self.widths, 2)]
        self.regressors = [_ridge_regressor(block, self.rho[:, 0]) for block in self.features]

        outputs = self.loss.targets.shape[2]
        size = max(n_components, outputs)
        noise = np.random.default_rng(batch.trains[0].seed).standard_normal((n_classifiers, outputs, size))
        first = batch.tensor(np.eye(outputs, size) + 0.2 * noise / np.sqrt(size))
        self.w = first.expand(len(batch.trains), len(fractions), -1, -1, -1)
        self.b = self.loss.best_constant()[:, :, None].expand(*self.w.shape[:4], 1)
        self.h = self.w.mean(2).mT @ (self.loss.signs - self.b[:, :, 0])

        pulls = self._correlate(self.error_cost * self.loss.signs[:, :, None], self.features)
        unit = TiedL2(torch.ones_like(self.n_rows), _partners(batch))
        critical = (unit.norms(pulls) / unit.group_sizes.sqrt()).amax(3, keepdim=True)
        self.selection = TiedL2(critical * batch.per_setting(fractions), unit.partners)
        self.diversity = Exclusive(LAMBDA * self.n_rows / n_classifiers**2)

    @torch.no_grad()
    def solve(self, stopping: Stopping) -> Solution:
        z = q = self.h.new_zeros(*self.h.shape[:3], sum(self.widths))
        e = u = torch.zeros_like(self._project(z))
        mu, history = FIRST_MU, []
        for _ in range(stopping.max_iter):
            target = self.h[:, :, None] - u
            v = z - q + self._correlate(target - e - self._project(z - q), self.regressors)
            z, last_z = self.selection.prox(v + q, 1 / (mu * self.rho)), z
            projected = self._project(v)
            e = soft_threshold(target - projected, self.error_cost / mu) * self.present
            self._step_latent(projected + e + u, mu)
            self._step_classifiers()

            gap = (projected + e - self.h[:, :, None]) * self.present
            residual = torch.maximum(gap.abs().amax((2, 3, 4)), (v - z).abs().amax((2, 3)))
            growth = MU_GROWTH if mu < LAST_MU else 1.0
            u, q, mu = (u + gap) / growth, (q + v - z) / growth, mu * growth
            history.append(residual)
            running = torch.maximum(residual, (z - last_z).abs().amax((2, 3))) > stopping.tol
            if not running.any():
                break
        else:
            warn_unconverged(running, stopping.max_iter)
        return Solution([z, self.w, self.b], torch.stack(history, 2))

    def _project(self, v: Tensor) -> Tensor:
        return torch.stack(list(map(apply, v.split(self.widths, 3), self.features)), 2)

    @staticmethod
    def _correlate(residuals: Tensor, blocks: Parts) -> Tensor:
        return torch.cat(list(map(correlate, residuals.unbind(2), blocks)), 3)

    def _score_gradient(self) -> Tensor:
        """(sets, settings, classifiers, outputs, rows), of the mean loss over classifiers."""
        scores = (self.w.flatten(2, 3) @ self.h).unflatten(2, self.w.shape[2:4]) + self.b
        return self.loss.gradient(scores.movedim(2, 0)).movedim(0, 2) / self.w.shape[2]

    def _step_latent(self, targets: Tensor, mu: float) -> None:
        w = self.w.flatten(2, 3)
        bound = 2 * self.loss.weights * _norm_bound(w.mT @ w) / self.w.shape[2]
        gradient = w.mT @ self._score_gradient().flatten(2, 3)
        pull = mu * (targets * self.present).sum(2)
        self.h = (bound * self.h - gradient + pull) / (bound + mu * self.present.sum(2)).clamp_min(1e-12)

    def _step_classifiers(self) -> None:
        inputs = torch.cat([self.h, torch.ones_like(self.h[:, :, :1])], 2)
        step = self.w.shape[2] / (2 * _norm_bound((inputs * self.loss.weights) @ inputs.mT))
        move = step * (self._score_gradient().flatten(2, 3) @ inputs.mT)
        move = move.unflatten(2, self.w.shape[2:4])
        self.w = self.diversity.prox((self.w - move[..., :-1]).flatten(3), step).view_as(self.w)
        self.b = self.b - move[..., -1:]


def _norm_bound(gram: Tensor) -> Tensor:
    """Gershgorin's bound on the largest eigenvalue, as (sets, settings, 1, 1)."""
    return gram.abs().sum(3, keepdim=True).amax(2, keepdim=True)


def _balanced(train: Training) -> Floats:
    """Row weights of mean 1 under which every class weighs the same."""
    weights = 1 / np.bincount(train.y)[train.y]
    balanced: Floats = weights / weights.mean()
    return balanced


def _ridge_regressor(features: Tensor, rho: Tensor) -> Tensor:
    """X (X'X + rho I)^-1, which turns targets on the rows into their ridge weights."""
    axes = principal_axes(features)
    rotated = features @ axes
    return (rotated / (rotated.square().sum(1, keepdim=True) + rho)) @ axes.mT


def _partners(batch: Batch) -> Tensor:
    """`TiedL2.partners` for the same feature in each modality of a family."""
    families = [same_featured(train.blocks.columns) for train in batch.trains]
    total = sum(batch.widths)
    starts = dict(zip(batch.modalities, np.cumsum([0, *batch.widths[:-1]]), strict=True))
    partners = np.full((len(families), max(len(family) for own in families for family in own), total), total)
    partners[:, 0] = np.arange(total)
    for own, train, out in zip(families, batch.trains, partners, strict=True):
        for family in own:
            runs = np.add.outer(
                [starts[name] for name in family], np.arange(len(train.blocks.columns[family[0]]))
            )
            out[: len(family), runs] = runs[:, None]
    return torch.as_tensor(partners[:, None], device=batch.device)
