"""Base classes of the models that the batched proximal solver fits."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from brainbraid.models.base import ClassWeight, Grid, Settings, check_positive
from brainbraid.models.blocks import Floats
from brainbraid.models.calibration import CalibratedClassifier
from brainbraid.models.coefficients import LinearClassifier
from brainbraid.models.folds import Fold, Training, held_out_loss
from brainbraid.models.proximal.batch import Batch, to_numpy
from brainbraid.models.proximal.designs import Affine, Parts
from brainbraid.models.proximal.losses import Logistic, Loss
from brainbraid.models.proximal.penalties import Free, Penalty
from brainbraid.models.proximal.solver import Problem, Solution, Stopping, critical_strength, follow_path

State = dict[str, Any]  # fitted attributes by name
Fits = Iterator[list[State]]  # for one setting after another, the state fitted to each training set

# Ranking settings needs less precision than the final fit.
SEARCH_SLACK = 10


@dataclass(eq=False, repr=False)
class PenalisedClassifier(LinearClassifier):
    """A model that is fitted to several training sets and a falling run of penalties at once.

    Parameters
    ----------
    penalty : float, optional
        A fraction of the smallest penalty that selects nothing, unless the model says otherwise.
        By default it is chosen by cross-validation.
    tol, max_iter
        See `proximal.solver.Stopping`.
    """

    penalty: float | None = None
    _: KW_ONLY
    tol: float = 1e-3
    max_iter: int = 10_000
    class_weight: ClassWeight = None
    device: str = "auto"
    random_state: int | None = 0

    @abstractmethod
    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        """Fit the penalties in order, lazily: a search stops asking once they have become too weak."""

    def default_grid(self) -> Grid:
        return {"penalty": geometric(0.8, 0.003, 12)}

    def _check_settings(self) -> None:
        check_positive(self, "penalty", "tol")
        check_positive(self, "max_iter", whole=True)

    def _fit(self, data: Training) -> None:
        fits = self._path(Batch([data]), [self.settings_["penalty"]], Stopping(self.tol, self.max_iter))
        self.__dict__.update(next(fits)[0])

    def _grid_logits(self, candidates: Sequence[Settings], folds: Sequence[Fold]) -> list[Floats]:
        logits = [np.full((len(candidates), len(fold.test), fold.train.n_classes), np.nan) for fold in folds]
        penalties = [settings["penalty"] for settings in candidates]
        stopping = Stopping(self.tol * SEARCH_SLACK, self.max_iter)
        model, labels, losses = copy(self), [fold.y_test for fold in folds], []
        for index, states in enumerate(
            self._path(Batch([fold.train for fold in folds]), penalties, stopping)
        ):
            for fold, state, out in zip(folds, states, logits, strict=True):
                model.__dict__.update(state)
                out[index] = model._logits(fold.test)
            newest = [out[index : index + 1] for out in logits]
            # Calibration can hide overfitting, so the loss without it is watched too.
            losses.append([self._held_out_losses(newest, folds)[0], held_out_loss(newest, labels)[0]])
            if any(_past_best(run, sum(map(len, labels))) for run in zip(*losses, strict=True)):
                break
        return logits


@dataclass(eq=False, repr=False)
class CalibratedPenalised(CalibratedClassifier, PenalisedClassifier):
    """A penalised model whose scores are calibrated on held-out people."""

    _: KW_ONLY
    calibration: Sequence[float] | None = None


def _past_best(losses: Sequence[float], n_rows: int) -> bool:
    """Whether the held-out loss has risen three times running, to 5% or 8 nats in all above its lowest."""
    rising = len(losses) > 3 and bool((np.diff(losses[-4:]) > 0).all())
    return rising and losses[-1] - min(losses) > min(0.05 * min(losses), 8 / n_rows)


def geometric(first: float, last: float, count: int) -> list[float]:
    """Evenly spaced on a log scale, to three digits.

    >>> geometric(10, 0.1, 5)
    [10.0, 3.16, 1.0, 0.316, 0.1]
    """
    return [float(f"{value:.3g}") for value in np.geomspace(first, last, count)]


def fitted_states(
    solution: Solution, state_of: Callable[..., State], history_name: str = "objective_"
) -> Fits:
    """Unpack a solution. `state_of` takes a set's number and that member's parts as numpy arrays."""
    parts, histories = [to_numpy(part) for part in solution.parts], to_numpy(solution.history)
    for setting in range(histories.shape[1]):
        yield [
            state_of(index, *(part[index, setting].copy() for part in parts))
            | {history_name: history[setting].copy(), "n_iter_": max(history.shape[1] - 1, 1)}
            for index, history in enumerate(histories)
        ]


def linear_states(batch: Batch, solution: Solution) -> Fits:
    """Unpack a solution whose parts are weights on the batch's columns and an intercept."""
    return fitted_states(
        solution, lambda index, w, b: {"weights_": w[:, batch.columns[index]], "intercept_": b[:, 0]}
    )


def null_model(loss: Loss, n_features: int) -> Parts:
    """Zero weights, and the intercept that is best for them."""
    intercept = loss.best_constant()
    return intercept.new_zeros(*intercept.shape[:3], n_features), intercept


def sparse_path(
    batch: Batch,
    penalty_at: Callable[[Tensor], Penalty],
    fractions: Sequence[float],
    stopping: Stopping,
    loss_type: type[Loss] = Logistic,
) -> Iterator[tuple[Tensor, Solution]]:
    """The stages of a linear model whose penalty falls from where it selects nothing."""
    design, loss = Affine(batch.features), loss_type(*batch.labels)

    def problem_at(strength: Tensor) -> Problem:
        return Problem(design, loss, [penalty_at(strength), Free()])

    null = null_model(loss, sum(batch.widths))
    strengths = critical_strength(problem_at, null) * batch.per_setting(fractions)
    return follow_path(problem_at, null, strengths, stopping)
