"""Taking some modalities and columns of encoded data, for the members of an ensemble."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Blocks, Bools
from brainbraid.models.folds import Fold, Training

Columns = Mapping[str, Sequence[str]]


def presence(blocks: Blocks, modalities: Sequence[str]) -> Bools:
    known = dict(zip(blocks.modalities, blocks.present.T, strict=True))
    return np.column_stack([known.get(name, np.zeros(len(blocks), bool)) for name in modalities])


def positions(columns: Columns) -> dict[str, int]:
    return {name: place for place, name in enumerate(name for names in columns.values() for name in names)}


def among(columns: Columns, wanted: Iterable[str]) -> dict[str, list[str]]:
    """The wanted columns of each modality, or all of them if it has none that is wanted."""
    kept = set(wanted)
    return {
        modality: [name for name in names if name in kept] or list(names)
        for modality, names in columns.items()
    }


def restrict(blocks: Blocks, columns: Columns) -> Blocks:
    """Some columns of some modalities, in the order given."""
    values = dict(zip(blocks.modalities, blocks.values, strict=True))
    parts = [
        values[name]
        if len(names) == len(blocks.columns[name])
        else values[name][:, pd.Index(blocks.columns[name]).get_indexer(names)]
        for name, names in columns.items()
    ]
    return Blocks(columns, np.hstack(parts) if len(parts) > 1 else parts[0], presence(blocks, list(columns)))


def restrict_training(data: Training, columns: Columns) -> Training | None:
    """These columns on the rows that have any of them, or None if those do not hold two classes."""
    if not columns:
        return None
    own = Training.of(
        restrict(data.blocks, columns), data.y, data.n_classes, data.groups, data.device, data.seed
    )
    return own if len(np.unique(own.y)) > 1 else None


def restrict_fold(fold: Fold, columns: Columns) -> Fold | None:
    train = restrict_training(fold.train, columns)
    return None if train is None else Fold.of(train, restrict(fold.test, columns), fold.y_test)
