"""Networks as functions of batched weights. The first axis of every tensor runs over a stack's members."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.blocks import Floats

Weights = Mapping[str, Tensor]


class Slot(NamedTuple):
    """One named array of a member's weights."""

    shape: tuple[int, ...]
    spread: float  # of its random start


Layout = dict[str, Slot]


class Noise:
    """The randomness of training.

    One draw serves every member, so a member is trained the same whatever else shares its stack. Draws are
    made on the CPU, so they are the same on any device.
    """

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape[1:], generator=self._generator).to(like)

    def keep(self, like: Tensor, dropped: float) -> Tensor:
        """Ones, with a share of zeros."""
        return (torch.rand(like.shape[1:], generator=self._generator) >= dropped).to(like)


@dataclass(frozen=True)
class Batch:
    """Each member's own rows."""

    x: Tensor  # (members, rows, features), 0 where missing
    present: Tensor  # (members, rows, modalities), 0 or 1
    pattern: Tensor  # (members, rows): a number that rows with the same modalities share
    noise: Noise | None = None  # only while training


@dataclass(frozen=True)
class Targets:
    """What a batch is judged against."""

    y: Tensor  # (members, rows) class codes
    share: Tensor  # (members, rows): each row's weight in the mean, 0 for padding
    offset: Tensor  # (members, rows, classes): what the pattern of modalities says of the label
    soft: Tensor | None  # (members, rows, classes) probabilities from teachers
    clean: Tensor  # the batch's `x` before noise was added

    def mean(self, per_row: Tensor) -> Tensor:
        return (per_row * self.share).sum(dim=1)


class Output(NamedTuple):
    """What a network makes of a batch."""

    joint: Tensor  # (members, rows, units): the representation
    logits: Tensor  # (members, rows, classes)
    penalty: Tensor | float = 0.0  # (members, rows), added to the training loss


class Network(ABC):
    """An architecture and its loss. A member's weights are one flat vector, cut up by `layout`."""

    def __init__(self, widths: Sequence[int], layout: Layout) -> None:
        self.widths, self.layout = list(widths), layout
        self._sizes = [math.prod(slot.shape) for slot in layout.values()]
        self.size = sum(self._sizes)

    @abstractmethod
    def forward(self, w: Weights, batch: Batch) -> Output: ...

    def loss(self, w: Weights, batch: Batch, targets: Targets) -> Tensor:
        """One number per member: the objective while training, else the criterion for stopping."""
        output = self.forward(w, batch)
        losses = cross_entropy(output.logits, targets)
        return targets.mean(losses if batch.noise is None else losses + output.penalty)

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        """Named views of (members, size) weights."""
        parts = zip(self.layout.items(), flat.split_with_sizes(self._sizes, dim=1), strict=True)
        return {name: part.view(-1, *slot.shape) for (name, slot), part in parts}

    def initial(self, rng: np.random.Generator, given: Mapping[str, Floats]) -> Floats:
        """One member's starting weights: random, but for those that are given."""
        parts = [
            np.broadcast_to(given[name], shape) if name in given else spread * rng.standard_normal(shape)
            for name, (shape, spread) in self.layout.items()
        ]
        return np.concatenate([part.ravel() for part in parts])


def layer(name: str, inputs: int, outputs: int, *, each: tuple[int, ...] = (), gain: float = 1.0) -> Layout:
    """The weights of an affine layer; with `each`, of that many side by side."""
    return {
        name: Slot((*each, inputs, outputs), gain / math.sqrt(inputs)),
        f"{name}.bias": Slot((*each, 1, outputs), 0.0),
    }


def affine(w: Weights, name: str, x: Tensor) -> Tensor:
    if x.ndim == 3:
        return torch.baddbmm(w[f"{name}.bias"], x, w[name])
    return x @ w[name] + w[f"{name}.bias"]


def branch_layers(widths: Sequence[int], hidden: int, outputs: int) -> Layout:
    """The weights of `branches`. The first layer starts small, so that features count only once learned."""
    layout: Layout = {}
    for modality, width in enumerate(widths):
        layout |= layer(f"input{modality}", width, hidden, gain=0.3)
    return layout | layer("branch", hidden, outputs, each=(len(widths),))


def branches(w: Weights, x: Tensor, widths: Sequence[int]) -> Tensor:
    """Two layers for each modality, the second left linear: (members, modalities, rows, outputs)."""
    first = [affine(w, f"input{m}", block) for m, block in enumerate(x.split(list(widths), dim=2))]
    return affine(w, "branch", torch.stack(first, dim=1).relu())


def by_branch(present: Tensor) -> Tensor:
    """`Batch.present`, shaped to multiply the output of `branches`."""
    return present.mT.unsqueeze(-1)


def side_by_side(per_modality: Tensor) -> Tensor:
    """From (members, modalities, rows, units) to (members, rows, modalities x units)."""
    return per_modality.transpose(1, 2).flatten(2)


def log_probabilities(logits: Tensor) -> Tensor:
    """(members, classes, rows). With few classes this order is several times as fast on a CPU."""
    return logits.mT.log_softmax(dim=1)


def cross_entropy(logits: Tensor, targets: Targets) -> Tensor:
    return -log_probabilities(logits + targets.offset).gather(1, targets.y.unsqueeze(1)).squeeze(1)
