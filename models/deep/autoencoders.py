"""The unsupervised baselines: deep CCA, its autoencoder, and the stacked autoencoder."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.blocks import Bools
from brainbraid.models.deep.estimator import Ensemble, State, Task, is_amount, run, train_ensembles
from brainbraid.models.deep.network import (
    Batch,
    Layout,
    Network,
    Output,
    Targets,
    Weights,
    affine,
    branch_layers,
    branches,
    by_branch,
    layer,
    side_by_side,
)
from brainbraid.models.deep.two_stage import TwoStageClassifier

_RIDGE = 1e-3  # on the covariance of each modality's codes


class CorrelatedEncoders(Network):
    """An encoder per modality, whose codes should correlate and, with a weight above 0, reconstruct it."""

    def __init__(self, widths: Sequence[int], width: int, size: int, reconstruction: float) -> None:
        layout = branch_layers(widths, width, size)
        if reconstruction:
            layout |= layer("decoder", size, width, each=(len(widths),)) | _reconstruction_layers(
                widths, width
            )
        super().__init__(widths, layout)
        self.reconstruction = reconstruction

    def forward(self, w: Weights, batch: Batch) -> Output:
        joint = side_by_side(branches(w, batch.x, self.widths) * by_branch(batch.present))
        return Output(joint, joint[..., :0])

    def loss(self, w: Weights, batch: Batch, targets: Targets) -> Tensor:
        codes = branches(w, batch.x, self.widths)
        loss = -squared_correlation(codes, by_branch(batch.present * targets.share[..., None]))
        if self.reconstruction:
            hidden = affine(w, "decoder", codes).relu().unbind(dim=1)
            loss = loss + self.reconstruction * _reconstruction_error(w, hidden, batch, targets, self.widths)
        return loss


class JointAutoencoder(Network):
    """One code for all modalities, from which those that are present are reconstructed."""

    def __init__(self, widths: Sequence[int], width: int, size: int) -> None:
        layout = (
            layer("encoder", sum(widths), width) | layer("code", width, size) | layer("decoder", size, width)
        )
        super().__init__(widths, layout | _reconstruction_layers(widths, width))

    def forward(self, w: Weights, batch: Batch) -> Output:
        code = affine(w, "code", affine(w, "encoder", batch.x).relu())
        return Output(code, code[..., :0])

    def loss(self, w: Weights, batch: Batch, targets: Targets) -> Tensor:
        hidden = affine(w, "decoder", self.forward(w, batch).joint).relu()
        return _reconstruction_error(w, [hidden] * len(self.widths), batch, targets, self.widths)


def squared_correlation(codes: Tensor, share: Tensor) -> Tensor:
    """The mean squared canonical correlation, over components and pairs of modalities, for each member.

    `codes` is (members, modalities, rows, components), and `share` weighs its rows, with 0 for the absent.
    """
    _, modalities, _, size = codes.shape
    share = share / share.sum(dim=2, keepdim=True).clamp(min=1e-12)
    # Only the rows that have a modality get a root weight, so each pair is correlated on those it shares.
    centred = (codes - (share * codes).sum(dim=2, keepdim=True)) * share.sqrt()
    covariance = (centred.mT @ centred).double()
    identity = torch.eye(size, dtype=covariance.dtype, device=codes.device)
    floor = _RIDGE + 1e-5 * covariance.detach().amax(dim=(2, 3), keepdim=True)  # above float32 rounding
    root = torch.linalg.cholesky_ex(covariance + floor * identity).L
    whitening = torch.linalg.solve_triangular(root, identity, upper=False).to(codes.dtype)
    white = side_by_side(centred @ whitening.mT)
    pairs = (white.mT @ white).square().view(-1, modalities, size, modalities, size).sum(dim=(2, 4))
    return pairs.triu(diagonal=1).sum(dim=(1, 2)) / (size * max(1, modalities * (modalities - 1) // 2))


def _reconstruction_layers(widths: Sequence[int], hidden: int) -> Layout:
    return {
        k: slot for m, d in enumerate(widths) for k, slot in layer(f"copy{m}", hidden, d, gain=0.3).items()
    }


def _reconstruction_error(
    w: Weights, hidden: Sequence[Tensor], batch: Batch, targets: Targets, widths: list[int]
) -> Tensor:
    """Mean squared error, in which each modality that is present counts the same."""
    errors = [
        (affine(w, f"copy{m}", units) - block).square().mean(dim=2)
        for m, (units, block) in enumerate(zip(hidden, targets.clean.split(widths, dim=2), strict=True))
    ]
    return targets.mean((torch.stack(errors, dim=2) * batch.present).mean(dim=2))


@dataclass(kw_only=True, eq=False, repr=False)
class _UnsupervisedCodes(TwoStageClassifier):
    """Logistic regression on codes that were learned without the labels."""

    n_components: int = 10

    _batch_factor: ClassVar[int] = 1

    @abstractmethod
    def _encoder(self, widths: list[int]) -> Network: ...

    def _train_encoders(self, ensembles: list[Ensemble], task: Task) -> list[State]:
        schedule = replace(task.schedule, batch_size=self._batch_factor * self.batch_size)
        return [{"encoder": w} for w in train_ensembles(self._encoder(task.widths), ensembles, schedule)]

    def _encode(self, state: State, x: Tensor, present: Bools) -> Tensor:
        return run(self._encoder(state["widths"]), state["encoder"], x, present).joint

    def _check_settings(self) -> None:
        super()._check_settings()
        self._require_counts("n_components")


@dataclass(kw_only=True, eq=False, repr=False)
class DeepCCA(_UnsupervisedCodes):
    """Logistic regression on codes that correlate across modalities (Andrew et al. 2013; Wang et al. 2015).

    Each modality's encoder is trained to maximise the squared canonical correlations of its codes with those
    of the others. With `reconstruction` above 0, that times the mean squared error of a decoder is
    subtracted, which makes the deep canonically correlated autoencoder.

    Departures: any number of modalities, by pairs on the people who have both; the classifier sees all the
    codes, not only the first modality's; encoders take batches of twice `batch_size`, for steadier
    covariances. A single modality has nothing to correlate with, and is autoencoded.

    `n_components` is the size of each modality's code. The other parameters are those of `DeepClassifier`.
    """

    reconstruction: float = 0.0

    _batch_factor: ClassVar[int] = 2

    def _encoder(self, widths: list[int]) -> Network:
        reconstruction = self.reconstruction if len(widths) > 1 else 1.0
        return CorrelatedEncoders(widths, self.width, self.n_components, reconstruction)

    def _obstacle(self, columns: Mapping[str, Sequence[str]]) -> str | None:
        return "canonical correlation needs two or more modalities" if len(columns) < 2 else None

    def _check_settings(self) -> None:
        super()._check_settings()
        self._require("reconstruction", is_amount, "a number from 0")


@dataclass(kw_only=True, eq=False, repr=False)
class StackedAutoencoder(_UnsupervisedCodes):
    """Logistic regression on the code of an autoencoder of all modalities: SAE, as compared in Zhou 2018.

    It minimises the squared error of reconstructing the modalities that a person has from noisy copies.
    Its layers are trained together, not one at a time.

    `n_components` is the size of the code. The other parameters are those of `DeepClassifier`.
    """

    n_components: int = 24

    def _encoder(self, widths: list[int]) -> Network:
        return JointAutoencoder(widths, self.width, self.n_components)

    def _known(self, present: Bools, units: int) -> Bools:
        return np.ones((len(present), units), bool)
