"""The alpha-beta model: one classifier per source, mixed anew for each pattern of modalities."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.blocks import Blocks, Bools, Floats
from brainbraid.models.folds import Training
from brainbraid.models.patterns import find_tasks, nearest_task, prior_shifts, task_loss
from brainbraid.models.penalised import Fits, PenalisedClassifier, State, fitted_states
from brainbraid.models.proximal.batch import Batch, class_logits
from brainbraid.models.proximal.designs import Parts, Pullback, apply, correlate
from brainbraid.models.proximal.penalties import Free, L1Ball
from brainbraid.models.proximal.solver import Problem, Stopping, critical_strength, follow_bilinear_path
from brainbraid.models.source_penalties import SOURCE_PENALTIES


@dataclass(frozen=True)
class MixedSources:
    """Scores of every row under every task, for the parts (beta, intercepts, alpha).

    Intercepts are (sets, settings, outputs, tasks) and alpha is (sets, settings, tasks, sources).
    """

    features: Sequence[Tensor]  # per source, (sets, rows, features)
    gains: Tensor  # (sets, 1, tasks, sources): the task's number of sources, or 0 for one that it lacks
    linear: ClassVar[bool] = False

    def forward(self, parts: Parts) -> tuple[Tensor, Pullback]:
        beta, intercepts, alpha = parts
        betas = beta.split([features.shape[2] for features in self.features], 3)
        each = torch.stack(list(map(apply, betas, self.features)), 3)
        mixing = (alpha * self.gains)[:, :, None]

        def pullback(residual: Tensor) -> Parts:
            residual = residual.unflatten(3, (alpha.shape[2], -1))
            return (
                torch.cat(list(map(correlate, (mixing.mT @ residual).unbind(3), self.features)), 3),
                residual.sum(4),
                (residual @ each.mT).sum(2) * self.gains,
            )

        return (mixing @ each + intercepts[..., None]).flatten(3), pullback


@dataclass(eq=False, repr=False)
class AlphaBeta(PenalisedClassifier):
    """The alpha-beta model (Ye, "Multi-Source Visual Analytics").

    Source s has one weight vector beta_s. Task t, a pattern of m_t modalities, scores a person as
    m_t sum_s alpha_ts x_s . beta_s + b_t, and learns from everyone who has its sources. Minimises the mean
    over tasks of each task's mean log loss, plus lambda times a penalty on beta, with |alpha_t|_1 <= 1.

    Departures: the factor m_t lets evidence add up; without it, a person with three sources can be scored
    no more firmly than a person with one. `patterns.find_tasks` and `patterns.nearest_task` place people
    whose pattern is rare, has one class or is new. After solving beta at an even alpha, each step moves
    both; like solving them in turn, that never raises the objective and ends where neither can improve.
    A task's class shares are taken out of its scores, so having a modality is no evidence in itself.

    Parameters
    ----------
    beta_penalty : {"lasso", "group", "max", "sparse-group"}
        A key of `source_penalties.SOURCE_PENALTIES`.

    Attributes
    ----------
    tasks_, alpha_ : arrays of (tasks, modalities)
        The sources of each task and their weights, modalities in sorted order.
    coef_ : pandas.DataFrame
        The betas, side by side.
    """

    _: KW_ONLY
    beta_penalty: str = "lasso"

    tasks_: Bools = field(init=False)
    shifts_: Floats = field(init=False)
    alpha_: Floats = field(init=False)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.beta_penalty not in SOURCE_PENALTIES:
            raise ValueError(
                f"beta_penalty must be one of {list(SOURCE_PENALTIES)}; found {self.beta_penalty!r}."
            )

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        found = [find_tasks(train, overlap=True) for train in batch.trains]
        tasks = batch.spread([sources for sources, _ in found])[:, None]
        loss, intercepts = task_loss(batch, [members for _, members in found])
        counts = tasks.sum(3, keepdim=True).clamp_min(1)
        design = MixedSources(
            [block.contiguous() for block in batch.features.split(batch.widths, 2)], tasks * counts
        )
        penalty_at = SOURCE_PENALTIES[self.beta_penalty](batch)

        def problem_at(strength: Tensor) -> Problem:
            return Problem(design, loss, [penalty_at(strength), Free(), L1Ball()])

        def state_of(index: int, beta: Floats, intercepts: Floats, alpha: Floats) -> State:
            own, members = found[index]
            return {
                "tasks_": own,
                "shifts_": prior_shifts(batch.trains[index], members),
                "alpha_": alpha[: len(own), batch.sources[index]],
                "weights_": beta[:, batch.columns[index]],
                "intercept_": intercepts.T[: len(own)],
            }

        beta = intercepts.new_zeros(*intercepts.shape[:3], sum(batch.widths))
        null = [beta, intercepts, tasks / counts]
        strengths = critical_strength(problem_at, null) * batch.per_setting(penalties)
        for solution in follow_bilinear_path(problem_at, null, strengths, stopping):
            yield from fitted_states(solution, state_of)

    def _by_source(self, blocks: Blocks) -> Floats:
        """(rows, sources, outputs): each source's part in each row's score."""
        each = [
            block @ beta.T for block, beta in zip(blocks.values, blocks.split(self.weights_), strict=True)
        ]
        mixing = self.alpha_ * self.tasks_.sum(axis=1, keepdims=True)
        parts: Floats = np.stack(each, axis=1) * mixing[nearest_task(blocks.present, self.tasks_), :, None]
        return parts

    def _logits(self, blocks: Blocks) -> Floats:
        task = nearest_task(blocks.present, self.tasks_)
        return class_logits(self._by_source(blocks).sum(axis=1) + self.intercept_[task]) + self.shifts_[task]

    def _importances(self, data: Training) -> Floats:
        alpha = np.abs(self.alpha_[nearest_task(data.blocks.present, self.tasks_)]) * data.blocks.present
        importances: Floats = super()._importances(data) * np.repeat(alpha.mean(axis=0), data.blocks.widths)
        return importances

    def _modality_importances(self, data: Training, importances: Floats) -> Floats:
        norms: Floats = np.sqrt(np.square(self._by_source(data.blocks)).sum(axis=(0, 2)))
        return norms
