"""Tasks for the models that treat each pattern of modalities apart, and the rules that drop nobody."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.blocks import Bools, Floats, Ints
from brainbraid.models.folds import Training
from brainbraid.models.proximal.batch import Batch
from brainbraid.models.proximal.losses import Logistic

MAX_TASKS = 16
MIN_PEOPLE = 10
MIN_PER_CLASS = 2


def find_tasks(data: Training, *, overlap: bool) -> tuple[Bools, Bools]:
    """Return each task's sources, (tasks, modalities), and the rows that it learns from, (tasks, rows).

    A pattern is a task if it has MIN_PEOPLE people, with MIN_PER_CLASS of each class; with `overlap`,
    everyone who has its sources counts towards it. Only the MAX_TASKS commonest are kept. Everyone left
    over joins the nearest task, which takes on any source that no task would otherwise have. If no
    pattern qualifies, everyone forms one task.
    """
    present = data.blocks.present
    patterns, counts = np.unique(present, axis=0, return_counts=True)
    sources: list[Bools] = []
    for pattern in patterns[np.argsort(-counts, kind="stable")]:
        rows = (present >= pattern if overlap else present == pattern).all(axis=1)
        if len(sources) < MAX_TASKS and _is_enough(data, rows):
            sources.append(pattern)
    tasks = np.array(sources if sources else present.any(axis=0, keepdims=True))
    members = nearest_task(present, tasks) == np.arange(len(tasks))[:, None]
    if overlap:
        members |= (present >= tasks[:, None]).all(axis=2)
    return tasks | (members @ present & ~tasks.any(axis=0)), members


def nearest_task(present: Bools, tasks: Bools) -> Ints:
    """For each row, the task that ignores the fewest of its sources, and then needs the fewest others.

    Sources that the task has and the row lacks stand at their training mean. Ties go to the commoner task.
    """
    ignored = (present[:, None] & ~tasks).sum(axis=2)
    needed = (~present[:, None] & tasks).sum(axis=2)
    nearest: Ints = np.argmin(ignored * (tasks.shape[1] + 1) + needed, axis=1)
    return nearest


def task_loss(batch: Batch, members: Sequence[Bools]) -> tuple[Logistic, Tensor]:
    """The mean over tasks of each task's mean log loss, on all rows' scores under each task in turn.

    `members` are those of `find_tasks` for each set. The intercepts that are best without features come too.
    """
    shares = batch.stack([rows / rows.sum(axis=1, keepdims=True) / len(rows) for rows in members])
    targets, n_tasks = batch.labels[0], shares.shape[1]
    intercepts = Logistic(targets, torch.ones_like(targets[:, :, :1])).best_constant(shares.mT[:, None])
    return Logistic(targets.repeat(1, 1, 1, n_tasks), shares.flatten(1)[:, None, None]), intercepts


def prior_shifts(data: Training, members: Bools) -> Floats:
    """(tasks, classes) logits that swap each task's class shares for those of the whole cohort.

    Who was given a test often follows from their diagnosis, and a task's intercept would learn that.
    """
    own = [replace(data, y=data.y[rows]).log_prior for rows in members]
    shifts: Floats = data.log_prior - np.array(own)
    return shifts


def _is_enough(data: Training, rows: Bools) -> bool:
    people = [len(np.unique(data.groups[rows & (data.y == code)])) for code in np.unique(data.y)]
    return sum(people) >= MIN_PEOPLE and min(people) >= MIN_PER_CLASS
