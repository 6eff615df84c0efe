"""Modalities that have the same features, such as the connectomes of several trackers."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Blocks, Bools, Floats, same_featured, split_column
from brainbraid.models.coefficients import contributions
from brainbraid.models.folds import Training
from brainbraid.models.penalised import (
    Fits,
    PenalisedClassifier,
    State,
    linear_states,
    sparse_path,
)
from brainbraid.models.proximal.batch import Batch, class_logits
from brainbraid.models.proximal.penalties import L1
from brainbraid.models.proximal.solver import Stopping

# Added to tau for someone who lacks a network, so that theirs still count if all of those have tau = 0.
FLOOR = 0.01


@dataclass(frozen=True)
class Networks:
    """A set of rows, split into the networks and the modalities beside them."""

    values: list[Floats]  # (rows, edges) for each network
    present: Bools  # (rows, networks)
    beside: Floats  # (rows, other features)

    @classmethod
    def of(cls, blocks: Blocks, names: Sequence[str]) -> "Networks":
        chosen = np.isin(blocks.modalities, names)
        values = [block for block, is_network in zip(blocks.values, chosen, strict=True) if is_network]
        return cls(values, blocks.present[:, chosen], blocks.matrix[:, ~np.repeat(chosen, blocks.widths)])

    @property
    def floor(self) -> Floats:
        return np.where(self.present.all(axis=1, keepdims=True), 0.0, FLOOR)

    def shares(self, tau: Floats) -> Floats:
        """(rows, networks): tau, renormalised over the networks that each row has."""
        raw = self.present * (tau + self.floor)
        shares: Floats = raw / np.maximum(raw.sum(axis=1, keepdims=True), 1e-300)
        return shares


@dataclass(eq=False, repr=False)
class NetworkClassifier(PenalisedClassifier):
    """A sparse logistic model on a convex mix of standardised networks, and on other modalities beside it.

    Parameters
    ----------
    networks : list of str, optional
        The modalities to mix. By default, the family with the same features that has the most columns.

    Attributes
    ----------
    tau_ : pandas.Series
        The weight of each network in the mix.
    """

    _: KW_ONLY
    networks: Sequence[str] | None = None

    networks_: list[str] = field(init=False)
    mix_: Floats = field(init=False)
    beside_weights_: Floats = field(init=False)

    @property
    def tau_(self) -> pd.Series:
        return pd.Series(self.mix_, index=self.networks_, name="tau")

    def ranked_edges(self) -> pd.Series:
        """The edges in use, the strongest first: signed weights for two classes, else their norm."""
        edges = [split_column(name)[1] for name in self.encoder_.columns_[self.networks_[0]]]
        weights = self.weights_[0] if len(self.weights_) == 1 else np.linalg.norm(self.weights_, axis=0)
        ranked = pd.Series(weights, index=edges, name="weight")[weights != 0]
        return ranked.sort_values(key=np.abs, ascending=False, kind="stable")

    def _obstacle(self, columns: Mapping[str, Sequence[str]]) -> str | None:
        if self.networks is not None and (absent := sorted(set(self.networks) - set(columns))):
            return f"it was told to mix {', '.join(absent)}, and the modalities are {', '.join(columns)}"
        families = same_featured({name: columns[name] for name in self.networks or columns})
        if self.networks is not None and len(families) > 1:
            return f"the networks to mix must have the same features, but they fall into {families}"
        if max(map(len, families), default=0) < 2:
            return "it needs two or more modalities with the same features, such as two connectomes"
        return None

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        if self.networks is not None and (reason := self.applies_to(X)):
            raise ValueError(f"{type(self).__name__} cannot be fitted: {reason}.")
        return super().fit(X, y, groups)

    def _choose_networks(self, blocks: Blocks) -> list[str]:
        columns = blocks.columns
        named = {name: columns[name] for name in columns if name in (self.networks or ())}
        families = same_featured(named or columns)
        return max(families, key=lambda family: (len(family) > 1, len(family) * len(columns[family[0]])))

    def _logits(self, blocks: Blocks) -> Floats:
        networks = Networks.of(blocks, self.networks_)
        each = np.stack([network @ self.weights_.T for network in networks.values], axis=1)
        mixed = np.einsum("nm,nmk->nk", networks.shares(self.mix_), each)
        return class_logits(mixed + networks.beside @ self.beside_weights_.T + self.intercept_)

    def _column_weights(self) -> Floats:
        return self._spread(self.encoder_.columns_)

    def _spread(self, columns: Mapping[str, Sequence[str]]) -> Floats:
        """The weight on every column, for someone who has all networks."""
        in_network = np.repeat(np.isin(list(columns), self.networks_), list(map(len, columns.values())))
        coef = np.empty((len(self.weights_), len(in_network)))
        coef[:, in_network], coef[:, ~in_network] = np.kron(self.mix_, self.weights_), self.beside_weights_
        return coef

    def _importances(self, data: Training) -> Floats:
        importances: Floats = np.linalg.norm(self._spread(data.blocks.columns), axis=0)
        return importances

    def _modality_importances(self, data: Training, importances: Floats) -> Floats:
        return contributions(data.blocks.values, self._spread(data.blocks.columns))


class NetworkMean(NetworkClassifier):
    """The lasso on the mean of a person's networks (B-AVG in Wang 2020, section 3.2.3).

    Unlike there, each network is standardised first, so that none dominates by its units.
    """

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        names = [self._choose_networks(train.blocks) for train in batch.trains]
        averaged = Batch(list(map(_average, batch.trains, names)))
        for _, solution in sparse_path(averaged, L1, penalties, stopping):
            for states in linear_states(averaged, solution):
                yield list(map(_split_state, states, batch.trains, names))


def _average(train: Training, names: Sequence[str]) -> Training:
    """One nameless block: the mean network, then the other features."""
    networks = Networks.of(train.blocks, names)
    mean = sum(networks.values) / np.maximum(networks.present.sum(axis=1, keepdims=True), 1)
    return train.with_features(np.hstack([mean, networks.beside]))


def _split_state(state: State, train: Training, names: list[str]) -> State:
    coef, beside = np.split(state["weights_"], [len(train.blocks.columns[names[0]])], axis=1)
    mix = np.full(len(names), 1 / len(names))
    return state | {"weights_": coef, "beside_weights_": beside, "networks_": names, "mix_": mix}
