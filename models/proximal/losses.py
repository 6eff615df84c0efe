"""Smooth losses of the scores."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import softplus


class Loss(ABC):
    """A weighted sum over rows.

    `targets` is (sets, 1, outputs, rows), 1 for a row's class and else 0. `weights` is (sets, 1, 1, rows)
    and is 0 where a set is padded.
    """

    def __init__(self, targets: Tensor, weights: Tensor) -> None:
        self.targets, self.weights = targets, weights

    @abstractmethod
    def value(self, scores: Tensor) -> Tensor:
        """The loss of each member, (sets, settings)."""

    @abstractmethod
    def gradient(self, scores: Tensor) -> Tensor:
        """The derivative with respect to the scores."""

    @abstractmethod
    def _score_of(self, share: Tensor) -> Tensor:
        """The constant score that is best for classes with these shares."""

    def best_constant(self, members: Tensor | None = None) -> Tensor:
        """The intercepts of a model without features, (sets, 1, outputs, 1).

        Given `members`, (sets, 1, rows, tasks), the last axis has one intercept per task.
        """
        if members is None:
            members = torch.ones_like(self.weights).mT
        share = (self.targets * self.weights) @ members / (self.weights @ members).clamp_min(1e-300)
        return self._score_of(share.clamp(1e-9, 1 - 1e-9))


class Logistic(Loss):
    """Negative log likelihood: binomial for one output, multinomial for several."""

    def value(self, scores: Tensor) -> Tensor:
        if scores.shape[2] == 1:
            rows = torch.addcmul(softplus(scores, threshold=40), self.targets, scores, value=-1)
            return (rows * self.weights).sum((2, 3))
        return -((scores.log_softmax(2) * self.targets).sum(2, keepdim=True) * self.weights).sum((2, 3))

    def gradient(self, scores: Tensor) -> Tensor:
        expected = scores.sigmoid() if scores.shape[2] == 1 else scores.softmax(2)
        return expected.sub_(self.targets).mul_(self.weights)

    def _score_of(self, share: Tensor) -> Tensor:
        return share.logit() if share.shape[2] == 1 else share.log()


class SquaredHinge(Loss):
    """max(0, 1 - y score)^2 with y = -1 or 1, each class against the rest."""

    def __init__(self, targets: Tensor, weights: Tensor) -> None:
        super().__init__(targets, weights)
        self.signs = 2 * targets - 1

    def value(self, scores: Tensor) -> Tensor:
        return ((1 - self.signs * scores).relu().square() * self.weights).sum((2, 3))

    def gradient(self, scores: Tensor) -> Tensor:
        return (1 - self.signs * scores).relu_().mul_(-2 * self.signs * self.weights)

    def _score_of(self, share: Tensor) -> Tensor:
        return 2 * share - 1


class RoundedHinge(SquaredHinge):
    """max(0, 1 - y score), with a parabola in place of the corner where that is within WIDTH / 2 of zero."""

    WIDTH = 0.1

    def _shortfall(self, scores: Tensor) -> Tensor:
        return (1 + self.WIDTH / 2 - self.signs * scores).relu()

    def value(self, scores: Tensor) -> Tensor:
        shortfall = self._shortfall(scores)
        curved = shortfall.clamp_max(self.WIDTH)
        return (curved * (shortfall - curved / 2) * self.weights).sum((2, 3)) / self.WIDTH

    def gradient(self, scores: Tensor) -> Tensor:
        return self._shortfall(scores).clamp_max(self.WIDTH) * (self.signs * self.weights / -self.WIDTH)
