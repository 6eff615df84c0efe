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
from brainbraid.models.patterns import find_tasks, nearest_task, prior_shifts, task_shares
from brainbraid.models.penalised import Fits, PenalisedClassifier, State, fitted_states
from brainbraid.models.proximal.batch import Batch, class_logits
from brainbraid.models.proximal.designs import Parts, Pullback, apply, correlate
from brainbraid.models.proximal.losses import Logistic
from brainbraid.models.proximal.penalties import FeatureL2, Free
from brainbraid.models.proximal.solver import Problem, Stopping, critical_strength, follow_path


@dataclass(frozen=True)
class PerTask:
    """Scores of each task's rows in turn, for the parts (weights, intercepts).

    Weights are (sets, settings, tasks x outputs, features) and intercepts (sets, settings, outputs, tasks).
    """

    features: Sequence[Tensor]  # per task, (sets, rows, features)
    members: Tensor  # (sets, 1, the rows of all tasks, tasks)
    linear: ClassVar[bool] = True

    def forward(self, parts: Parts) -> tuple[Tensor, Pullback]:
        weights, intercepts = parts
        scores = list(map(apply, weights.chunk(len(self.features), 2), self.features))
        return torch.cat(scores, 3) + apply(intercepts, self.members[:, 0]), self._pullback

    def _pullback(self, residual: Tensor) -> Parts:
        pieces = residual.split([features.shape[1] for features in self.features], 3)
        return torch.cat(list(map(correlate, pieces, self.features)), 2), correlate(
            residual, self.members[:, 0]
        )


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
        design, loss = _per_task(batch, found)
        n_tasks = len(design.features)

        def problem_at(strength: Tensor) -> Problem:
            return Problem(design, loss, [FeatureL2(strength), Free()])

        def state_of(index: int, weights: Floats, intercepts: Floats) -> State:
            tasks, members = found[index]
            coef = weights.reshape(n_tasks, -1, weights.shape[1])[: len(tasks), :, batch.columns[index]]
            return {
                "tasks_": tasks,
                "shifts_": prior_shifts(batch.trains[index], members),
                "weights_": coef,
                "intercept_": intercepts.T[: len(tasks)],
            }

        intercepts = loss.best_constant(design.members)
        sets, _, outputs, _ = intercepts.shape
        null = [intercepts.new_zeros(sets, 1, n_tasks * outputs, sum(batch.widths)), intercepts]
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


def _per_task(batch: Batch, found: Sequence[tuple[Bools, Bools]]) -> tuple[PerTask, Logistic]:
    """Gather each task's rows, and hide from it the sources that are not its own."""
    all_targets = batch.labels[0]
    sources = batch.spread([tasks for tasks, _ in found]) @ batch.members.T
    shares = batch.stack([task_shares(rows) for _, rows in found])
    features, targets, weights = [], [], []
    for own, share in zip(sources.unbind(1), shares.unbind(1), strict=True):
        rows = share.argsort(dim=1, descending=True, stable=True)[:, : int((share > 0).sum(1).max())]
        features.append(batch.features.take_along_dim(rows[:, :, None], 1) * own[:, None])
        targets.append(all_targets.take_along_dim(rows[:, None, None], 3))
        weights.append(share.take_along_dim(rows, 1)[:, None, None])
    task_of_row = np.repeat(np.eye(len(features)), [rows.shape[1] for rows in features], axis=0)
    design = PerTask(features, batch.tensor(task_of_row).expand(len(found), 1, -1, -1))
    return design, Logistic(torch.cat(targets, 3), torch.cat(weights, 3))
