"""Incomplete multi-source feature learning: one linear model per pattern of modalities."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.blocks import Blocks, Bools, Floats
from brainbraid.models.coefficients import contributions
from brainbraid.models.folds import Training
from brainbraid.models.patterns import find_tasks, nearest_task, prior_shifts, task_loss
from brainbraid.models.penalised import Fits, PenalisedClassifier, State, fitted_states
from brainbraid.models.proximal.batch import Batch, class_logits
from brainbraid.models.proximal.designs import Parts, Pullback, apply, correlate
from brainbraid.models.proximal.penalties import FeatureL2, Free
from brainbraid.models.proximal.solver import Problem, Stopping, critical_strength, follow_path


@dataclass(frozen=True)
class PerTask:
    """Scores of every row under every task, for the parts (weights, intercepts).

    Weights are (sets, settings, outputs x tasks, features) and intercepts (sets, settings, outputs, tasks).
    The tasks share most of their rows, so one product for all of them costs less than one for each.
    """

    features: Tensor  # (sets, rows, features)
    own: Tensor  # (sets, 1, outputs x tasks, features): 1 for the features of the task's sources
    linear: ClassVar[bool] = True

    def forward(self, parts: Parts) -> tuple[Tensor, Pullback]:
        weights, intercepts = parts
        scores = apply(weights * self.own, self.features).unflatten(2, intercepts.shape[2:])

        def pullback(residual: Tensor) -> Parts:
            residual = residual.view_as(scores)
            return correlate(residual.flatten(2, 3), self.features) * self.own, residual.sum(4)

        return scores.add_(intercepts[..., None]).flatten(3), pullback


@dataclass(eq=False, repr=False)
class IncompleteMultiSource(PenalisedClassifier):
    """iMSF (Yuan et al. 2012, as given in Ye, "Multi-Source Visual Analytics").

    Each pattern of modalities is a task with its own weights. Minimises the mean over tasks of each
    task's mean log loss, plus lambda times the sum over features of the Euclidean norm of that feature's
    weights across tasks, so that all tasks select the same features. Nothing is imputed.

    Departures: a task learns from everyone who has its sources, not only from those who have no others;
    `overlap=False` gives the original partition, whose tasks are too small in cohorts of hundreds.
    `patterns.find_tasks` and `patterns.nearest_task` place people whose pattern is rare, has
    one class or is new. With several classes, a feature's norm runs over classes too.
    A task's class shares are taken out of its scores, so having a modality is no evidence in itself.

    Attributes
    ----------
    tasks_ : array of (tasks, modalities)
        The sources of each task, modalities in sorted order.
    coef_ : pandas.DataFrame
        The rows of one task after those of another.
    """

    _: KW_ONLY
    overlap: bool = True

    tasks_: Bools = field(init=False)
    shifts_: Floats = field(init=False)

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        found = [find_tasks(train, overlap=self.overlap) for train in batch.trains]
        loss, intercepts = task_loss(batch, [members for _, members in found])
        outputs, n_tasks = intercepts.shape[2:]
        own = batch.spread([tasks for tasks, _ in found]) @ batch.members.T
        design = PerTask(batch.features, own.repeat(1, outputs, 1)[:, None])

        def problem_at(strength: Tensor) -> Problem:
            return Problem(design, loss, [FeatureL2(strength), Free()])

        def state_of(index: int, weights: Floats, intercepts: Floats) -> State:
            tasks, members = found[index]
            coef = weights.reshape(outputs, n_tasks, -1).swapaxes(0, 1)[: len(tasks), :, batch.columns[index]]
            return {
                "tasks_": tasks,
                "shifts_": prior_shifts(batch.trains[index], members),
                "weights_": coef,
                "intercept_": intercepts.T[: len(tasks)],
            }

        null = [torch.zeros_like(design.own), intercepts]
        strengths = critical_strength(problem_at, null) * batch.per_setting(penalties)
        for _, solution in follow_path(problem_at, null, strengths, stopping):
            yield from fitted_states(solution, state_of)

    def _column_weights(self) -> Floats:
        return self.weights_.reshape(-1, self.weights_.shape[2])

    def _logits(self, blocks: Blocks) -> Floats:
        task = nearest_task(blocks.present, self.tasks_)
        scores = np.empty((len(blocks), self.weights_.shape[1]))
        for index in np.unique(task):
            scores[task == index] = (
                blocks.matrix[task == index] @ self.weights_[index].T + self.intercept_[index]
            )
        return class_logits(scores) + self.shifts_[task]

    def _importances(self, data: Training) -> Floats:
        importances: Floats = np.sqrt(np.square(self.weights_).sum(axis=(0, 1)))
        return importances

    def _modality_importances(self, data: Training, importances: Floats) -> Floats:
        task = nearest_task(data.blocks.present, self.tasks_)
        squares = [
            contributions(data.blocks.take(task == index).values, self.weights_[index]) ** 2
            for index in np.unique(task)
        ]
        sizes: Floats = np.sqrt(np.sum(squares, axis=0))
        return sizes
