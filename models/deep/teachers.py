"""Networks on subsets of the modalities, each trained on everyone who has its subset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import entr, log_softmax
from torch import Tensor

from brainbraid.models.blocks import Bools, Floats
from brainbraid.models.deep.estimator import Ensemble, Task, restrict, run, train_ensembles
from brainbraid.models.deep.network import Network, Output
from brainbraid.models.deep.presence import presence_offsets
from brainbraid.models.deep.stack import FlatWeights

Subset = tuple[int, ...]  # of the modalities, in order


@dataclass(frozen=True)
class Teacher:
    """A trained ensemble, and how it did on the people that its members held out."""

    weights: FlatWeights
    logits: Floats  # (members, rows, classes), meaningful for the rows that have the subset
    gain: float  # log likelihood per row, above that of the class shares
    held_out: Floats  # each row's log likelihood under the members that held it out; NaN if none did


def have_subset(present: Bools, subset: Subset) -> Bools:
    return np.asarray(present[:, subset].all(axis=1))


def subset_widths(widths: Sequence[int], subset: Subset) -> list[int]:
    return [widths[modality] for modality in subset]


def subset_columns(x: Tensor, widths: list[int], subset: Subset) -> Tensor:
    blocks = x.split(widths, dim=1)
    return torch.cat([blocks[modality] for modality in subset], dim=1)


def run_subset(
    network: Network, weights: FlatWeights, x: Tensor, present: Bools, widths: list[int], subset: Subset
) -> Output:
    return run(network, weights, subset_columns(x, widths, subset), present[:, subset])


def train_teachers(network: Network, subset: Subset, ensembles: list[Ensemble], task: Task) -> list[Teacher]:
    """Train `network`, whose inputs are the modalities of `subset`, for each of the ensembles."""
    sources = {id(ensemble[0].x): ensemble[0].x for ensemble in ensembles}
    x = {key: subset_columns(torch.from_numpy(a), task.widths, subset).numpy() for key, a in sources.items()}
    narrowed = [_narrow(ensemble, x[id(ensemble[0].x)], subset) for ensemble in ensembles]
    teachers = []
    for ensemble, weights in zip(narrowed, train_ensembles(network, narrowed, task.schedule), strict=True):
        logits = run(network, weights, torch.from_numpy(ensemble[0].x), ensemble[0].present).logits.numpy()
        teachers.append(Teacher(weights, logits, *_held_out_gain(logits, ensemble)))
    return teachers


def _narrow(ensemble: Ensemble, x: Floats, subset: Subset) -> Ensemble:
    """The members with the columns `x` of a subset, on the people who have it."""
    first = ensemble[0]
    present, usable = first.present[:, subset], have_subset(first.present, subset)
    offset = presence_offsets(present, first.y, usable, first.log_prior)
    return [restrict(replace(member, x=x, present=present, offset=offset), usable) for member in ensemble]


def _held_out_gain(logits: Floats, ensemble: Ensemble) -> tuple[float, Floats]:
    """The gain is over the class shares of the teacher's own people, who may be an easier group."""
    y = ensemble[0].y
    total, count = np.zeros((2, len(y)))
    for log_p, member in zip(log_softmax(logits + ensemble[0].offset, axis=2), ensemble, strict=True):
        total[member.held] += log_p[member.held, y[member.held]]
        count[member.held] += 1
    held_out = total / np.where(count > 0, count, np.nan)
    rows = ensemble[0].present.all(axis=1)
    return float(np.nanmean(held_out) + entr(np.bincount(y[rows]) / rows.sum()).sum()), held_out
