"""Training sets of different sizes and columns as one padded batch on a device."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainbraid.models.blocks import Floats, Ints, stack_padded
from brainbraid.models.folds import Training


def to_tensor(array: Any, device: str) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float64, device=device)


def to_numpy(tensor: Tensor) -> Floats:
    return tensor.cpu().numpy()


def output_targets(y: Ints, n_classes: int) -> Floats:
    """(outputs, rows) indicators of each row's class; two classes need only the second's."""
    return np.eye(n_classes)[1 if n_classes == 2 else 0 :, y]


def class_logits(scores: Floats) -> Floats:
    """(..., classes) logits from (..., outputs) scores."""
    return np.concatenate([-scores, scores], axis=-1) / 2 if scores.shape[-1] == 1 else scores


class Batch:
    """Each modality has the same run of columns in every set, as wide as its widest; padding is zero.

    A padded column has no gradient, so its weight stays zero, and a padded row has no weight in the loss.
    """

    def __init__(self, trains: Sequence[Training]) -> None:
        self.trains, self.device = trains, trains[0].device
        self.modalities = sorted({name for train in trains for name in train.blocks.columns})
        # (sets, modalities): the features that each set really has.
        self.sizes = np.array(
            [[len(t.blocks.columns.get(name, ())) for name in self.modalities] for t in trains]
        )
        self.widths: list[int] = self.sizes.max(axis=0).tolist()
        starts = np.cumsum([0, *self.widths])[:-1]
        # Where each set's own columns, and its own modalities, stand in the batch.
        self.columns = [np.concatenate(list(map(np.arange, starts, starts + sizes))) for sizes in self.sizes]
        self.sources = [np.flatnonzero(sizes) for sizes in self.sizes]
        self.n_rows = max(len(train.y) for train in trains)

    def tensor(self, array: Any) -> Tensor:
        return to_tensor(array, self.device)

    def stack(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        return self.tensor(stack_padded(arrays))

    @cached_property
    def features(self) -> Tensor:
        """(sets, rows, features)."""
        features = np.zeros((len(self.trains), self.n_rows, sum(self.widths)))
        for target, train, sources in zip(features, self.trains, self.sources, strict=True):
            runs = np.split(target, np.cumsum(self.widths)[:-1], axis=1)
            for source, block in zip(sources, train.blocks.values, strict=True):
                runs[source][: len(block), : block.shape[1]] = block
        return self.tensor(features)

    @cached_property
    def members(self) -> Tensor:
        """(features, modalities): 1 where a feature belongs to a modality."""
        return self.tensor(np.repeat(np.eye(len(self.widths)), self.widths, axis=0))

    @cached_property
    def labels(self) -> tuple[Tensor, Tensor]:
        """The targets and row weights of a mean loss."""
        targets = self.stack([output_targets(train.y, train.n_classes) for train in self.trains])
        weights = self.stack([np.full(len(train.y), 1 / len(train.y)) for train in self.trains])
        return targets[:, None], weights[:, None, None]

    def spread(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        """Stack one (anything, own modalities) array per set, on the modalities of the batch."""
        place = np.eye(len(self.modalities))
        return self.stack([array @ place[own] for array, own in zip(arrays, self.sources, strict=True)])

    def per_set(self, values: Any) -> Tensor:
        """One value, or one per modality, for each set, as (sets, 1, 1, values)."""
        return self.tensor(values).reshape(len(self.trains), 1, 1, -1)

    def per_setting(self, values: Sequence[float]) -> Tensor:
        """One value for each setting, as (sets, settings, 1, 1)."""
        return self.tensor(values).reshape(1, -1, 1, 1).expand(len(self.trains), -1, -1, -1)
