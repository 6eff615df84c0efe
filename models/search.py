"""Choosing a model's settings on ready-made inner splits."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    return Fold.of(train, encoder, split.X_test, y_test)


def tune(model: FusionClassifier, splits: Sequence[Split]) -> Tuned:
    """Search the model's default grid for the settings with the lowest held-out log loss."""
    if not splits:
        raise ValueError("tune needs at least one split, and was given none.")
    model._check_settings()
    classes, _ = encode_labels(np.concatenate([y for split in splits for y in (split.y_train, split.y_test)]))
    folds = [encode_split(model, split, classes) for split in splits]
    settings, logits = model._search(model.default_grid(), folds)
    held_out = [
        probabilities(scores, fold.scored, fold.train.log_prior, model._class_shift(classes, fold.train.y))
        for scores, fold in zip(logits, folds, strict=True)
    ]
    return Tuned(clone(model).set_params(**settings), settings, held_out, classes)
