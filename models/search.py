"""Choosing a model's settings on ready-made inner splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.utils import check_consistent_length

from brainbraid.models.base import FusionClassifier, Settings, encode_labels, probabilities
from brainbraid.models.blocks import BlockEncoder, Floats
from brainbraid.models.devices import resolve_device
from brainbraid.models.folds import Fold, Training


@dataclass(frozen=True)
class Split:
    """One inner split. Its columns may differ from another's, as selection is refitted in each."""

    X_train: pd.DataFrame
    y_train: NDArray[Any]
    X_test: pd.DataFrame
    y_test: NDArray[Any]
    groups: NDArray[Any] | None = None  # the person of each training row
    # For a model that `selects_features`: the columns that selection kept. By default it selects them.
    stable: Sequence[str] | None = None


@dataclass(frozen=True)
class Tuned:
    """The outcome of a search."""

    model: FusionClassifier  # an unfitted clone with the chosen settings
    settings: Settings
    probabilities: list[Floats]  # per split, (held-out rows, classes) at the chosen settings
    classes: NDArray[Any]  # the sorted labels of all splits: the columns of `probabilities`


def encode_split(model: FusionClassifier, split: Split, classes: NDArray[Any]) -> Fold:
    """A split in the form that the model computes on, scaled by its training rows."""
    check_consistent_length(split.X_train, split.y_train, split.groups)
    check_consistent_length(split.X_test, split.y_test)
    y_train, y_test = np.searchsorted(classes, split.y_train), np.searchsorted(classes, split.y_test)
    encoder = BlockEncoder()
    blocks = encoder.fit_encode(split.X_train)
    train = Training.of(
        blocks, y_train, len(classes), split.groups, resolve_device(model.device), model._seed()
    )
    return replace(Fold.of(train, encoder.encode(split.X_test), y_test), stable=split.stable)


def tune(model: FusionClassifier, splits: Iterable[Split], classes: NDArray[Any] | None = None) -> Tuned:
    """Choose the settings that were left at None, by the lowest held-out log loss.

    Given the sorted `classes`, splits are taken one at a time, so a generator holds only one in memory.
    """
    model._check_settings()
    if classes is None:
        splits = list(splits)
        if not splits:
            raise ValueError("tune needs at least one split, and was given none.")
        classes, _ = encode_labels(np.concatenate([y for s in splits for y in (s.y_train, s.y_test)]))
    finishers = []

    def encode(split: Split) -> Fold:
        fold = encode_split(model, split, classes)
        shift = model._class_shift(classes, fold.train.y)
        finishers.append(
            partial(probabilities, scored=fold.scored, log_prior=fold.train.log_prior, shift=shift)
        )
        return fold

    settings, logits = model._tune(map(encode, splits))
    held_out = [finish(own) for finish, own in zip(finishers, logits, strict=True)]
    return Tuned(clone(model).set_params(**settings), settings, held_out, classes)
