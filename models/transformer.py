"""What the steps before a model share: reading frames by column name, one modality at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from brainbraid.models.blocks import CONFOUND, as_frame, few, has_names, split_column

_CELLS = 2**20  # copied at a time, so that no second large array is made


class FrameTransformer(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Base of the transformers that take and return frames of ``modality:feature`` columns."""

    def _learn_columns(self, X: Any) -> pd.DataFrame:
        frame = as_frame(X)
        if frame.empty:
            raise ValueError(f"X has {len(frame)} rows and {frame.shape[1]} columns, but needs one of each.")
        self.n_features_in_ = frame.shape[1]
        if has_names(X):
            self.feature_names_in_ = frame.columns.to_numpy(dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return frame

    def _columns(self) -> pd.Index:
        """The columns that were fitted on."""
        check_is_fitted(self)
        if hasattr(self, "feature_names_in_"):
            return pd.Index(self.feature_names_in_)
        return pd.Index([f"x{j}" for j in range(self.n_features_in_)])

    def _match(self, X: Any, needed: pd.Index) -> pd.DataFrame:
        """X as a frame in which each modality has all of its `needed` columns, or no column at all."""
        frame, named = as_frame(X), hasattr(self, "feature_names_in_")
        if named != has_names(X):
            fitted, given = ("named columns", "a plain array")[:: 1 if named else -1]
            raise ValueError(f"{type(self).__name__} was fitted on {fitted} but was given {given}.")
        if not named and frame.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        absent = needed[frame.columns.get_indexer(needed) < 0].tolist()
        if absent:
            offered = {split_column(name)[0] for name in frame.columns.tolist()} - {CONFOUND}
            if not any(split_column(name)[0] in offered for name in self._columns().tolist()):
                raise ValueError(f"X has none of the modalities that {type(self).__name__} was fitted on.")
            if lacking := [name for name in absent if split_column(name)[0] in offered]:
                raise ValueError(
                    f"X lacks columns that {type(self).__name__} was fitted on: {few(lacking)}. "
                    "Add them (as NaN to have them imputed), or leave the whole modality out."
                )
        return frame

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = []  # a frame has no one dtype
        return tags


def read_columns(frame: pd.DataFrame, names: Sequence[str] | pd.Index) -> NDArray[np.floating[Any]]:
    """A fresh (columns, rows) array, float32 if those columns are. An absent column is NaN."""
    positions = frame.columns.get_indexer(names)
    found, step = np.flatnonzero(positions >= 0), 1 + _CELLS // max(len(frame), 1)
    single = set(frame.dtypes.to_numpy()[positions[found]]) == {np.dtype(np.float32)}
    values = np.empty((len(positions), len(frame)), np.float32 if single else np.float64)
    values[positions < 0] = np.nan
    for where in np.split(found, range(step, len(found), step)):
        chosen = frame.take(positions[where], axis=1)
        try:
            values[where] = numbers = chosen.to_numpy(dtype=values.dtype, na_value=np.nan).T
        except (TypeError, ValueError) as error:
            text = chosen.select_dtypes(exclude=["number", "bool"]).columns.tolist()
            raise ValueError(f"Columns must hold numbers, but these do not: {few(text)}.") from error
        if (infinite := np.isinf(numbers).any(axis=1)).any():
            names = chosen.columns[infinite].tolist()
            raise ValueError(f"Values must be finite or NaN, but these hold inf: {few(names)}.")
    return values
