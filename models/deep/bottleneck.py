"""The deep multimodal information bottleneck."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from brainbraid.models.deep.estimator import DeepClassifier, is_amount
from brainbraid.models.deep.network import (
    Batch,
    Network,
    Noise,
    Output,
    Weights,
    affine,
    branch_layers,
    branches,
    by_branch,
    layer,
    side_by_side,
)

_START = -3.0  # added to the log variances, so that codes begin informative rather than drowned


class BottleneckNetwork(Network):
    """A Gaussian code per modality, a Gaussian joint code of those, and a linear classifier."""

    def __init__(
        self, widths: Sequence[int], n_classes: int, width: int, size: int, beta: float, dropout: float
    ) -> None:
        layout = branch_layers(widths, width, 2 * size) | layer("fusion", len(widths) * size, width)
        super().__init__(widths, layout | layer("joint", width, 2 * size) | layer("output", size, n_classes))
        self.beta, self.dropout = beta, dropout

    def forward(self, w: Weights, batch: Batch) -> Output:
        present = batch.present
        if batch.noise is not None:
            kept = present * batch.noise.keep(present, self.dropout)
            present = torch.where(kept.any(dim=2, keepdim=True), kept, present)
        # A zero mean and a zero log variance are the prior, which is all that a missing modality says.
        mean, log_variance = (
            side_by_side(part * by_branch(present)) for part in _gaussian(branches(w, batch.x, self.widths))
        )
        fused = affine(w, "fusion", _draw(mean, log_variance, batch.noise)).relu()
        joint = _draw(*_gaussian(affine(w, "joint", fused)), batch.noise)
        return Output(
            joint, affine(w, "output", joint), self.beta * divergence_from_prior(mean, log_variance)
        )


def divergence_from_prior(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) || N(0, I)), summed over the last axis."""
    return 0.5 * (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=-1)


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_variance = outputs.chunk(2, dim=-1)
    return mean, (log_variance + _START).clamp(-12, 4)


def _draw(mean: Tensor, log_variance: Tensor, noise: Noise | None) -> Tensor:
    return mean if noise is None else torch.addcmul(mean, (0.5 * log_variance).exp(), noise.normal(mean))


@dataclass(kw_only=True, eq=False, repr=False)
class InformationBottleneck(DeepClassifier):
    """Codes that keep what the modalities say about the label, and as little else as they can.

    Maximises I(Y, Z) - beta * sum_i I(X_i, Z_i) with Z = f(Z_1, ..., Z_v), through its variational bound:
    the cross-entropy plus beta times each code's KL divergence from N(0, I) (Wang 2020, section 5.1,
    Eq. 5.12). It takes any number of modalities, one included.

    Departures: the noise is scaled by the standard deviation, where the paper prints the variance; the KL
    terms are in closed form; one beta serves all modalities; a missing modality's code is its prior; and
    predictions use the codes' means.

    Parameters
    ----------
    n_components : int
        The size of each code.
    beta : float
        The price of information.
    modality_dropout : float
        How often training hides a modality, which prepares the model for people who lack one.

    The others are those of `DeepClassifier`.
    """

    n_components: int = 8
    beta: float = 0.003
    modality_dropout: float = 0.1

    def _network(self, widths: list[int], n_classes: int) -> Network:
        return BottleneckNetwork(
            widths, n_classes, self.width, self.n_components, self.beta, self.modality_dropout
        )

    def _check_settings(self) -> None:
        super()._check_settings()
        self._require_counts("n_components")
        self._require("beta", is_amount, "a number from 0")
        self._require("modality_dropout", lambda v: is_amount(v) and v < 1, "from 0 to below 1")
