"""A quadratic stand-in for the loss of a linear model, whose cost does not depend on the number of rows."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from brainbraid.models.proximal.designs import Parts, Pullback, apply


@dataclass(frozen=True)
class Quadratic:
    """slope . move + scale / 2 * move' gram move, where move is (weights, intercept) less `centre`.

    It is both the design and the loss of a problem. Its scores are the move beside gram @ move.
    """

    gram: Tensor  # (sets, features + 1, features + 1)
    centre: Tensor  # (sets, settings, outputs, features + 1), as is `slope`
    slope: Tensor
    scale: Tensor  # (sets, settings, 1, 1)
    relative: bool  # only differences between outputs count, so what they share is not curved
    linear: ClassVar[bool] = True

    def forward(self, parts: Parts) -> tuple[Tensor, Pullback]:
        move = torch.cat(list(parts), 3) - self.centre
        bent = apply(move - move.mean(2, keepdim=True) if self.relative else move, self.gram)
        return torch.cat([move, bent], 3), lambda gradient: gradient.tensor_split([-1], 3)

    def value(self, scores: Tensor) -> Tensor:
        move, bent = scores.chunk(2, 3)
        return (move * torch.addcmul(self.slope, self.scale, bent, value=0.5)).sum((2, 3))

    def gradient(self, scores: Tensor) -> Tensor:
        return torch.addcmul(self.slope, self.scale, scores.chunk(2, 3)[1])
