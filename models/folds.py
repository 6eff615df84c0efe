"""Training sets and folds in the form that the models compute on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from brainbraid.models.blocks import Blocks, Bools, Floats, Ints


@dataclass(frozen=True)
class Training:
    """What a model learns from. Every row has at least one modality."""

    blocks: Blocks
    y: Ints  # class codes below n_classes; an inner fold may lack a rare class
    n_classes: int
    groups: Ints  # the person of each row, as codes
    device: str  # "cpu" or "cuda"
    seed: int

    @classmethod
    def of(
        cls, blocks: Blocks, y: Ints, n_classes: int, groups: NDArray[Any] | None, device: str, seed: int
    ) -> "Training":
        people = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
        rows = blocks.has_any
        return cls(blocks.take(rows), y[rows], n_classes, people[rows], device, seed)

    def with_features(self, matrix: Floats) -> "Training":
        """The same rows with derived features in place of their own."""
        return replace(self, blocks=Blocks.plain(matrix))

    @property
    def log_prior(self) -> Floats:
        """Log class shares, with half a person for a class that is absent."""
        counts = np.maximum(np.bincount(self.y, minlength=self.n_classes), 0.5)
        log_prior: Floats = np.log(counts / counts.sum())
        return log_prior

    @property
    def known_log_prior(self) -> Floats:
        """`log_prior` for `evidence_of`: minus infinity for a class that is absent."""
        return np.where(np.isin(np.arange(self.n_classes), self.y), self.log_prior, -np.inf)


@dataclass(frozen=True)
class Fold:
    """A training set, and held-out rows scaled as it is. Folds of one search may differ in their columns."""

    train: Training
    test: Blocks  # the held-out rows that have a modality
    y_test: Ints  # their class codes
    scored: Bools  # which of all the held-out rows those are
    stable: Sequence[str] | None = None  # see `search.Split`

    @classmethod
    def of(cls, train: Training, test: Blocks, y_test: Ints) -> "Fold":
        scored = test.has_any
        return cls(train, test.take(scored), y_test[scored], scored)


def deal_people(y: Ints, groups: Ints, n_folds: int, seed: int) -> Ints:
    """Give each row a fold number, keeping a person's rows together and spreading each class evenly."""
    _, first_row, person = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).permutation(len(first_row)), y[first_row]))
    fold: Ints = np.argsort(order)[person] % n_folds
    return fold


def evidence_of(logits: Floats, known_log_prior: Floats) -> Floats:
    """What a model's (..., classes) logits add to the class shares that it was trained on, centred.

    It says nothing of a class that it never saw: that class may only have been spared the model's modality.
    """
    seen = np.isfinite(known_log_prior)
    gain = logits - np.where(seen, known_log_prior, 0)
    return np.where(seen, gain - gain[..., seen].mean(axis=-1, keepdims=True), 0)


def held_out_loss(logits: Sequence[Floats], labels: Sequence[Ints]) -> Floats:
    """Mean log loss of each setting, from one (settings, rows, classes) array of logits per fold."""
    y = np.concatenate(labels)
    log_p = log_softmax(np.concatenate(logits, axis=1), axis=-1)[:, np.arange(len(y)), y]
    # The floor keeps one confidently wrong person from deciding the search alone.
    losses: Floats = -np.maximum(log_p, np.log(1e-4)).sum(axis=1) / max(len(y), 1)
    return np.where(np.isnan(losses), np.inf, losses)
