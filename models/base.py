"""What every fusion classifier shares, so that a model is its mathematics and little else."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from brainbraid.models.blocks import (
    BlockEncoder,
    Blocks,
    Bools,
    Floats,
    Ints,
    as_frame,
    has_names,
    modality_columns,
)
from brainbraid.models.devices import resolve_device
from brainbraid.models.folds import Fold, Training, deal_people, held_out_loss

Settings = dict[str, Any]
Grid = dict[str, list[Any]]
ClassWeight = str | Mapping[Any, float] | None

INNER_FOLDS = 5


class FusionClassifier(ClassifierMixin, BaseEstimator, ABC):
    """Base of the classifiers on frames of ``modality:feature`` columns.

    A subclass takes `class_weight`, `device` and `random_state` besides its own parameters, and writes
    `_fit`, `_logits` and `_importances`. Its fitted state is numpy arrays, numbers, text, and lists or
    dicts of those, under names that end in an underscore; it is then saved and loaded without more code.

    Settings named in `default_grid` and left at None are chosen by cross-validation inside `fit`.

    Models are fitted to the classes as they occur, so that their outputs are probabilities.
    `class_weight` ("balanced", or a weight per class) multiplies those by the weights and renormalises,
    which is the answer that a weighted loss aims at. Someone with no modality gets the class shares.

    Attributes
    ----------
    feature_importances_, modality_importances_ : pandas.Series
        Non-negative shares under the user's names. They sum to 1, or to 0 if the model uses nothing.
    settings_ : dict
        The value used for each tunable setting.
    """

    selects_features: ClassVar[bool] = False
    """Whether it should see every column, and be told what selection kept through its setting `stable`."""

    class_weight: ClassWeight
    device: str
    random_state: int | None
    settings_: Settings

    @abstractmethod
    def _fit(self, data: Training) -> None:
        """Learn the fitted state. Tunable settings are in `self.settings_`."""

    @abstractmethod
    def _logits(self, blocks: Blocks) -> Floats:
        """(rows, classes) log probabilities up to a constant per row. Every row has a modality."""

    @abstractmethod
    def _importances(self, data: Training) -> Floats:
        """One non-negative number, on any scale, per column of `data.blocks.matrix`."""

    def _modality_importances(self, data: Training, importances: Floats) -> Floats:
        """One non-negative number per modality; by default the sum over its features."""
        return np.array([block.sum() for block in data.blocks.split(importances)])

    def _obstacle(self, columns: Mapping[str, Sequence[str]]) -> str | None:
        """Why the model makes no sense on these modalities, if it does not."""
        return None

    def _check_settings(self) -> None:
        """Raise ValueError for a parameter that cannot be right."""

    def default_grid(self) -> Grid:
        """Candidate values of each tunable setting, the most cautious first."""
        return {}

    def _tunable(self) -> list[str]:
        """The parameters that `_search` chooses."""
        return list(self.default_grid())

    def _calibrate(self, logits: Floats) -> Floats:
        """A last correction of `_logits`, for models whose scores are not log probabilities."""
        return logits

    def _fit_at(self, settings: Settings, data: Training) -> Self:
        """Fit as a step of a search or of another model: at these settings, on rows already scaled."""
        self.settings_ = settings
        self._fit(data)
        return self

    def _grid_logits(self, candidates: Sequence[Settings], folds: Sequence[Fold]) -> list[Floats]:
        """Per fold, the (candidates, rows, classes) logits of `fold.test`. Override to solve as one batch.

        A candidate that was not worth solving may be left NaN.
        """
        logits = [np.empty((len(candidates), len(fold.test), fold.train.n_classes)) for fold in folds]
        for fold, out in zip(folds, logits, strict=True):
            for index, settings in enumerate(candidates if len(fold.test) else ()):
                model = clone(self).set_params(**settings)._fit_at(settings, fold.train)
                out[index] = model._logits(fold.test)
        return logits

    def _held_out_losses(self, logits: Sequence[Floats], folds: Sequence[Fold]) -> Floats:
        """The log loss of each candidate in the result of `_grid_logits`."""
        return held_out_loss(logits, [fold.y_test for fold in folds])

    def _search(self, grid: Grid, folds: Sequence[Fold]) -> tuple[Settings, list[Floats]]:
        """The settings with the lowest held-out log loss, and their (rows, classes) logits per fold."""
        candidates = expand(grid)
        logits = self._grid_logits(candidates, folds)
        best = int(np.argmin(self._held_out_losses(logits, folds)))
        return candidates[best], [per_fold[best] for per_fold in logits]

    def _tune(self, folds: Iterable[Fold]) -> tuple[Settings, list[Floats]]:
        """`_search` over the settings that were left at None. Override to take the folds one at a time."""
        grid = {
            name: values if getattr(self, name) is None else [getattr(self, name)]
            for name, values in self.default_grid().items()
        }
        return self._search(grid, list(folds))

    def applies_to(self, X: Any) -> str | None:
        """The reason why this model has nothing of its own to offer on these columns, or None.

        `fit` still works in that case, as the simpler model that is left.
        """
        return self._obstacle(modality_columns(as_frame(X).columns.tolist()))

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to a frame of ``modality:feature`` columns. `groups` names the person of each row."""
        self._check_settings()
        encoder = BlockEncoder()
        blocks = encoder.fit_encode(X)
        classes, codes = encode_labels(y)
        check_consistent_length(blocks.matrix, codes, groups)
        self.class_shift_ = self._class_shift(classes, codes)
        data = Training.of(blocks, codes, len(classes), groups, resolve_device(self.device), self._seed())
        self.encoder_, self.classes_, self.log_prior_ = encoder, classes, data.log_prior

        frame = as_frame(X)
        self.n_features_in_ = frame.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if has_names(X):
            self.feature_names_in_ = frame.columns.to_numpy(dtype=object)

        self.settings_ = {name: getattr(self, name) for name in self._tunable()}
        if any(value is None for value in self.settings_.values()):
            self.settings_ = self._tune(_inner_folds(frame[blocks.has_any], data))[0]
        self._fit(data)
        self._name_importances(data, frame.columns.tolist())
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Class probabilities, in the order of `classes_`. A row's do not depend on the other rows."""
        check_is_fitted(self)
        if not has_names(X) and not self.encoder_.named_:
            self._check_width(as_frame(X))
        blocks = self.encoder_.encode(X)
        scored = blocks.has_any
        logits = self._logits(blocks.take(scored)) if scored.any() else np.empty((0, len(self.classes_)))
        return probabilities(self._calibrate(logits), scored, self.log_prior_, self.class_shift_)

    def predict(self, X: Any) -> NDArray[Any]:
        """The most probable class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        labels: NDArray[Any] = self.classes_[best]
        return labels

    def _check_width(self, frame: pd.DataFrame) -> None:
        if frame.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _class_shift(self, classes: NDArray[Any], codes: Ints) -> Floats:
        """What `class_weight` adds to the logits."""
        weight = self.class_weight
        if weight is None:
            return np.zeros(len(classes))
        if weight == "balanced":
            shift: Floats = np.log(len(codes) / np.maximum(np.bincount(codes, minlength=len(classes)), 1))
            return shift
        labels = classes.tolist()
        if not isinstance(weight, Mapping) or weight.keys() - labels or min(weight.values(), default=1) <= 0:
            raise ValueError(
                f"class_weight must be None, 'balanced' or positive weights of {labels}; found {weight!r}."
            )
        return np.log(np.array([weight.get(label, 1.0) for label in labels], dtype=np.float64))

    def _name_importances(self, data: Training, given: list[str]) -> None:
        importances = self._importances(data)
        by_modality = self._modality_importances(data, importances)
        offered = modality_columns(given)
        features = {name for names in offered.values() for name in names}
        used = [name for names in data.blocks.columns.values() for name in names]
        self.feature_importances_ = _shares(importances, used, [name for name in given if name in features])
        self.modality_importances_ = _shares(by_modality, data.blocks.modalities, list(offered))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "modality_importances_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def expand(grid: Grid) -> list[Settings]:
    """Every combination of a grid's values, the last setting varying fastest."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def check_positive(model: BaseEstimator, *names: str, whole: bool = False) -> None:
    """Raise ValueError unless each of these parameters is None or a finite number above zero."""
    kind, expected = (Integral, "a whole number") if whole else (Real, "a number")
    for name in names:
        value = getattr(model, name)
        if value is not None and not (isinstance(value, kind) and 0 < float(value) < np.inf):
            raise ValueError(f"{name} of {type(model).__name__} must be {expected} above 0; found {value!r}.")


def encode_labels(y: Any) -> tuple[NDArray[Any], Ints]:
    """The sorted classes, and each row's position among them."""
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    if (unlabelled := pd.isna(y)).any():
        raise ValueError(f"y is NaN or missing in {unlabelled.sum()} rows. Leave those rows out.")
    check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y needs two or more classes, but has only one class: {classes.tolist()}.")
    return classes, codes


def probabilities(logits: Floats, scored: Bools, log_prior: Floats, shift: Floats) -> Floats:
    """Probabilities of all rows, from the logits of those that were scored and the prior for the others."""
    every = np.tile(log_prior, (len(scored), 1))
    every[scored] = logits
    result: Floats = softmax(every + shift, axis=1)
    return result


def _inner_folds(frame: pd.DataFrame, data: Training) -> Iterator[Fold]:
    number = deal_people(data.y, data.groups, INNER_FOLDS, data.seed)
    if number.max() == 0:
        raise ValueError("Choosing settings takes two or more people, but all rows belong to one.")
    for held_out in number == np.unique(number)[:, None]:
        encoder, kept = BlockEncoder(), ~held_out
        blocks = encoder.fit_encode(frame[kept])
        train = Training.of(blocks, data.y[kept], data.n_classes, data.groups[kept], data.device, data.seed)
        yield Fold.of(train, encoder.encode(frame[held_out]), data.y[held_out])


def _shares(values: Floats, names: Sequence[str], order: Sequence[str]) -> pd.Series:
    shares = pd.Series(values / (values.sum() or 1.0), index=names, dtype=np.float64, name="importance")
    return shares.reindex(order, fill_value=0.0)
