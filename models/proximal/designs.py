"""Maps from a model's parameters to its scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol, Self, runtime_checkable

from torch import Tensor
from torch.nn.functional import pad

Parts = Sequence[Tensor]
Pullback = Callable[[Tensor], Parts]


class Design(Protocol):
    linear: ClassVar[bool]

    def forward(self, parts: Parts) -> tuple[Tensor, Pullback]:
        """The scores, and the function that turns a gradient in the scores into one in each part."""


@runtime_checkable
class Narrowable(Design, Protocol):
    def keep(self, columns: Tensor) -> Self:
        """The same design with only these (sets, k) features in its first part."""


def apply(weights: Tensor, features: Tensor) -> Tensor:
    """Scores of (sets, rows, features): one matrix product per set serves all settings and outputs."""
    return (weights.flatten(1, 2) @ features.mT).view(*weights.shape[:3], features.shape[1])


def correlate(residual: Tensor, features: Tensor) -> Tensor:
    """The adjoint of `apply`."""
    return (residual.flatten(1, 2) @ features).view(*residual.shape[:3], features.shape[2])


def take_columns(features: Tensor, columns: Tensor) -> Tensor:
    return features.gather(2, columns[:, None].expand(-1, features.shape[1], -1))


@dataclass(frozen=True)
class Affine:
    """features @ weights + intercept, for the parts (weights, intercept)."""

    features: Tensor  # (sets, rows, features)
    linear: ClassVar[bool] = True

    def forward(self, parts: Parts) -> tuple[Tensor, Pullback]:
        weights, intercept = parts
        return apply(weights, self.features).add_(intercept), self._pullback

    def _pullback(self, residual: Tensor) -> Parts:
        return correlate(residual, self.features), residual.sum(3, keepdim=True)

    @cached_property
    def gram(self) -> Tensor:
        """The mean products of the features and then the intercept, taking the features to be centred."""
        gram = pad(self.features.mT @ self.features / self.features.shape[1], (0, 1, 0, 1))
        gram[:, -1, -1] = 1
        return gram

    def keep(self, columns: Tensor) -> "Affine":
        return Affine(take_columns(self.features, columns))
