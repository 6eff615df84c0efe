"""Penalties and constraints, each with its value and its proximal operator.

All act on (sets, settings, outputs, features). `strength` and `step` broadcast against that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

TINY = 1e-300


class Penalty(Protocol):
    def value(self, x: Tensor) -> Tensor | float:
        """The penalty of each member, (sets, settings). A constraint is taken to hold."""

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        """The z that minimises |z - x|^2 / 2 + step * penalty(z)."""


class Free:
    """No penalty."""

    def value(self, x: Tensor) -> float:
        return 0.0

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class SquaredL2:
    """strength / 2 * sum of squares."""

    strength: Tensor

    def value(self, x: Tensor) -> Tensor:
        return (x.square() * self.strength).sum((2, 3)) / 2

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return x / (1 + step * self.strength)


@dataclass(frozen=True)
class L1:
    """Sum of strength * |x|; the strength may differ between features."""

    strength: Tensor

    def value(self, x: Tensor) -> Tensor:
        return (x.abs() * self.strength).sum((2, 3))

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return soft_threshold(x, step * self.strength)


@dataclass(frozen=True)
class FeatureL2:
    """strength * sum over features of the Euclidean norm across outputs: the L2,1 norm."""

    strength: Tensor

    def value(self, x: Tensor) -> Tensor:
        return (x.square().sum(2, keepdim=True).sqrt() * self.strength).sum((2, 3))

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return x * _shrinkage(x.square().sum(2, keepdim=True).sqrt(), step * self.strength)


@dataclass(frozen=True)
class TiedL2:
    """strength * sum over sets of tied features of sqrt(their number) * their norm across all outputs.

    `partners` is (sets, 1, most ties, features): the features that each is tied to, itself included, padded
    with the number of features. Unlike GroupL2's matrix, it stays small when the groups are many.
    """

    strength: Tensor
    partners: Tensor

    @cached_property
    def group_sizes(self) -> Tensor:
        return (self.partners < self.partners.shape[3]).sum(2, keepdim=True, dtype=self.strength.dtype)

    def norms(self, x: Tensor) -> Tensor:
        """For each feature, the norm of its group."""
        squares = pad(x.square().sum(2), (0, 1))
        tied = squares.gather(2, self.partners.flatten(2).expand(-1, x.shape[1], -1))
        return tied.view(*x.shape[:2], -1, x.shape[3]).sum(2, keepdim=True).sqrt()

    def value(self, x: Tensor) -> Tensor:
        return (self.norms(x) * self.strength / self.group_sizes.sqrt()).sum((2, 3))

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return x * _shrinkage(self.norms(x), step * self.strength * self.group_sizes.sqrt())


@dataclass(frozen=True)
class GroupL2:
    """Sum over groups of strength * the Euclidean norm of the group's features and all outputs.

    `members` is (features, groups), 1 where a feature is in a group; `strength` ends in an axis of groups.
    """

    strength: Tensor
    members: Tensor

    def norms(self, x: Tensor) -> Tensor:
        return (x.square().sum(2, keepdim=True) @ self.members).sqrt()

    def value(self, x: Tensor) -> Tensor:
        return (self.norms(x) * self.strength).sum((2, 3))

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return x * (_shrinkage(self.norms(x), step * self.strength) @ self.members.T)


@dataclass(frozen=True)
class SparseGroup:
    """L1 plus GroupL2. Its operator is the one after the other (Simon et al. 2013)."""

    features: L1
    groups: GroupL2

    def value(self, x: Tensor) -> Tensor:
        return self.features.value(x) + self.groups.value(x)

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return self.groups.prox(self.features.prox(x, step), step)


@dataclass(frozen=True)
class GroupMax:
    """Sum over groups of strength * the largest |x| in the group; groups are runs of `widths` features."""

    strength: Tensor
    widths: Sequence[int]

    def value(self, x: Tensor) -> Tensor:
        largest = [group.amax((2, 3), keepdim=True) for group in x.abs().split(list(self.widths), 3)]
        return (torch.cat(largest, 3) * self.strength).sum((2, 3))

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        clipped = []
        for group, radius in zip(
            x.split(list(self.widths), 3), (step * self.strength).unbind(3), strict=True
        ):
            level = _water_level(group.abs().flatten(2), radius).relu()[..., None]
            clipped.append(group.clamp(-level, level))
        return torch.cat(clipped, 3)


@dataclass(frozen=True)
class Exclusive:
    """strength / 2 * sum over features of the squared L1 norm across outputs."""

    strength: Tensor

    def value(self, x: Tensor) -> Tensor:
        return (x.abs().sum(2, keepdim=True).square() * self.strength).sum((2, 3)) / 2

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        scale = step * self.strength
        totals = x.abs().sort(2, descending=True).values.cumsum(2)
        counts = torch.arange(1, x.shape[2] + 1, dtype=x.dtype, device=x.device)[:, None]
        return soft_threshold(x, (scale * totals / (1 + scale * counts)).amax(2, keepdim=True))


@dataclass(frozen=True)
class Held(Free):
    """The part stays at this point."""

    point: Tensor

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return self.point.expand_as(x)


class Simplex(Free):
    """The last axis is non-negative and sums to 1."""

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return (x - _water_level(x, 1.0)).relu()


class L1Ball(Free):
    """The absolute values along the last axis sum to at most 1."""

    def prox(self, x: Tensor, step: Tensor) -> Tensor:
        return soft_threshold(x, _water_level(x.abs(), 1.0).relu())


def soft_threshold(x: Tensor, level: Tensor) -> Tensor:
    return x - x.clamp(-level, level)


def _shrinkage(norms: Tensor, level: Tensor) -> Tensor:
    return (1 - level / norms.clamp_min(TINY)).relu()


def _water_level(x: Tensor, volume: Tensor | float) -> Tensor:
    """The level t at which max(x - t, 0) sums to `volume` along the last axis."""
    counts = torch.arange(1, x.shape[-1] + 1, dtype=x.dtype, device=x.device)
    return ((x.sort(-1, descending=True).values.cumsum(-1) - volume) / counts).amax(-1, keepdim=True)
