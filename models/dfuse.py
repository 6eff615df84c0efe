"""Discriminative fusion of several networks on the same edges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.base import Grid
from brainbraid.models.blocks import Floats
from brainbraid.models.networks import NetworkClassifier, Networks
from brainbraid.models.penalised import Fits, State, fitted_states, geometric, null_model
from brainbraid.models.proximal.batch import Batch
from brainbraid.models.proximal.designs import Parts, Pullback, apply, correlate, take_columns
from brainbraid.models.proximal.losses import Logistic
from brainbraid.models.proximal.penalties import L1, TINY, Free, Simplex
from brainbraid.models.proximal.solver import Problem, Stopping, follow_bilinear_path


@dataclass(frozen=True)
class Mixture:
    """Scores of the mixed network, for the parts (edge weights, other weights, intercept, tau)."""

    networks: Tensor  # (sets, networks x rows, edges)
    present: Tensor  # (sets, 1, networks, rows)
    floor: Tensor  # (sets, 1, 1, rows)
    beside: Tensor  # (sets, rows, other features)
    linear: ClassVar[bool] = False

    def forward(self, parts: Parts) -> tuple[Tensor, Pullback]:
        weights, others, intercept, tau = parts
        # Momentum may carry tau just outside the simplex, where a row's total could vanish.
        raw = self.present * (tau.mT.relu() + self.floor)
        total = raw.sum(2, keepdim=True).clamp_min(TINY)
        shares = (raw / total)[:, :, None]
        each = apply(weights, self.networks).unflatten(3, self.present.shape[2:])
        mixed = (each * shares).sum(3)

        def pullback(residual: Tensor) -> Parts:
            pulls = ((each - mixed[:, :, :, None]) * residual[:, :, :, None]).sum(2)
            return (
                correlate((shares * residual[:, :, :, None]).flatten(3), self.networks),
                correlate(residual, self.beside),
                residual.sum(3, keepdim=True),
                (pulls * self.present / total).sum(3)[:, :, None],
            )

        return mixed + apply(others, self.beside) + intercept, pullback

    def keep(self, columns: Tensor) -> "Mixture":
        return replace(self, networks=take_columns(self.networks, columns))


class DiscriminativeFusion(NetworkClassifier):
    """DFUSE (Wang 2020, section 3.1): learn a convex mix of networks together with a sparse classifier.

    Minimises mean log loss of (sum_m tau_m x_m) . w + c, plus lambda |w|_1, over w, c and tau in the simplex.

    Departures: each edge of each network is standardised before mixing; tau is renormalised over the
    networks that a person has; other modalities enter beside the mix, under the same penalty; and several
    classes share one tau. The problem is convex in w and in tau but not in both, so the start matters.
    Ours weighs each network by its strongest associations, and each step then moves w and tau together,
    which ends where neither block alone can improve. `penalty` is relative to that start.
    """

    def default_grid(self) -> Grid:
        return {"penalty": geometric(0.8, 0.01, 12)}

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        names = [self._choose_networks(train.blocks) for train in batch.trains]
        sets = [Networks.of(train.blocks, own) for train, own in zip(batch.trains, names, strict=True)]
        design, loss = _mixture(batch, sets), Logistic(*batch.labels)

        def problem_at(strength: Tensor) -> Problem:
            return Problem(design, loss, [L1(strength), L1(strength), Free(), Simplex()])

        def state_of(index: int, weights: Floats, others: Floats, intercept: Floats, tau: Floats) -> State:
            own = sets[index]
            mix = tau[0, : len(own.values)]
            return {
                "networks_": names[index],
                "mix_": mix / mix.sum() if mix.any() else np.full_like(mix, 1 / len(mix)),
                "weights_": weights[:, : own.values[0].shape[1]],
                "beside_weights_": others[:, : own.beside.shape[1]],
                "intercept_": intercept[:, 0],
            }

        weights, intercept = null_model(loss, design.networks.shape[2])
        others = null_model(loss, design.beside.shape[2])[0]
        start = [
            weights,
            others,
            intercept,
            _first_tau(design, loss.gradient(intercept.expand_as(loss.targets))),
        ]
        gradient = torch.cat(list(problem_at(batch.per_setting([1])).gradient(start)[:2]), 3)
        critical = gradient.abs().amax((2, 3), keepdim=True).clamp_min(1e-8)
        strengths = critical * batch.per_setting(penalties)
        for solution in follow_bilinear_path(problem_at, start, strengths, stopping):
            yield from fitted_states(solution, state_of)


def _mixture(batch: Batch, sets: Sequence[Networks]) -> Mixture:
    present = batch.stack([own.present.T for own in sets])
    networks = np.zeros((*present.shape, max(own.values[0].shape[1] for own in sets)))
    for targets, own in zip(networks, sets, strict=True):
        for target, values in zip(targets, own.values, strict=False):
            target[: len(values), : values.shape[1]] = values
    floor = batch.stack([own.floor.T for own in sets])
    beside = batch.stack([own.beside for own in sets])
    return Mixture(batch.tensor(networks).flatten(1, 2), present[:, None], floor[:, None], beside)


def _first_tau(design: Mixture, residual: Tensor) -> Tensor:
    """Weigh each network by how far its edges' associations with the label stand out.

    From an even mix, the noise of the other networks hides the edges that a few informative ones carry.
    """
    associations = residual @ design.networks.unflatten(1, design.present.shape[2:])
    evidence = associations.square().square().sum((2, 3)) + TINY * design.present[:, 0].amax(2)
    evidence = (evidence / evidence.amax(1, keepdim=True)) ** 4
    tau: Tensor = (evidence / evidence.sum(1, keepdim=True))[:, None, None]
    return tau
