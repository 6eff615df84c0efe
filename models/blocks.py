"""The one data type, and its conversion to per-modality arrays.

Estimators take a frame with a row per observation and columns named ``modality:feature``, split at the
first colon. A modality that a person lacks is a block of NaN. Columns named ``confound:<name>`` are never
features. A plain array, or columns without a colon, make up one modality named ``features``.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]

CONFOUND = "confound"
PLAIN = "features"
# An edge that is zero in nearly everyone can lie hundreds of deviations out in a new person.
CLIP = 10.0
CHUNK = 256  # columns


def split_column(column: str) -> tuple[str, str]:
    """Return the modality and the feature that a column name stands for.

    >>> split_column("snp:chr1:752566"), split_column("age")
    (('snp', 'chr1:752566'), ('features', 'age'))
    """
    modality, colon, feature = column.partition(":")
    return (modality, feature) if colon else (PLAIN, column)


def modality_columns(columns: Iterable[str]) -> dict[str, list[str]]:
    """Group column names by modality, both in sorted order, leaving out the confounds."""
    grouped: dict[str, list[str]] = {}
    for column in sorted(columns):
        grouped.setdefault(split_column(column)[0], []).append(column)
    grouped.pop(CONFOUND, None)
    return dict(sorted(grouped.items()))


def same_featured(columns: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Partition the modalities of `modality_columns` into families that have the same features."""
    families: dict[tuple[str, ...], list[str]] = {}
    for modality, names in columns.items():
        families.setdefault(tuple(split_column(name)[1] for name in names), []).append(modality)
    return list(families.values())


def has_names(X: Any) -> bool:
    """Whether X is a frame with text column names, as opposed to a plain array."""
    return isinstance(X, pd.DataFrame) and X.columns.inferred_type in ("string", "mixed", "mixed-integer")


def as_frame(X: Any) -> pd.DataFrame:
    """Return X as a frame with unique text column names; those of a plain array are x0, x1 and so on."""
    if not has_names(X):
        values = check_array(X, dtype=np.float64, ensure_all_finite="allow-nan")
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(values, index=index, columns=[f"x{j}" for j in range(values.shape[1])])
    if X.columns.inferred_type != "string":
        odd = [column for column in X.columns if not isinstance(column, str)]
        raise ValueError(f"Columns must be named 'modality:feature', but these are not text: {few(odd)}.")
    if not X.columns.is_unique:
        repeated = X.columns[X.columns.duplicated()].tolist()
        raise ValueError(f"Each column needs its own name, but these are repeated: {few(repeated)}.")
    return X


@dataclass(frozen=True)
class Blocks:
    """Standardised features, one block per modality. Whatever is missing is 0, the training mean."""

    columns: Mapping[str, Sequence[str]]  # the user's column names by modality, in the order of `matrix`
    matrix: Floats  # (rows, features): the blocks side by side
    present: Bools  # (rows, modalities)

    @classmethod
    def plain(cls, matrix: Floats) -> "Blocks":
        """One nameless modality that every row has."""
        return cls({PLAIN: [""] * matrix.shape[1]}, matrix, np.ones((len(matrix), 1), dtype=bool))

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def modalities(self) -> list[str]:
        return list(self.columns)

    @property
    def widths(self) -> list[int]:
        return [len(names) for names in self.columns.values()]

    @property
    def values(self) -> list[Floats]:
        """A (rows, features) view of `matrix` for each modality."""
        return self.split(self.matrix)

    @property
    def has_any(self) -> Bools:
        """The rows that have at least one modality."""
        return np.asarray(self.present.any(axis=1))

    def split(self, array: Floats) -> list[Floats]:
        """Cut an array whose last axis runs over all features into one view per modality."""
        return np.split(array, np.cumsum(self.widths)[:-1], axis=-1)

    def take(self, rows: Ints | Bools) -> "Blocks":
        if rows.dtype == bool and rows.all():
            return self
        return Blocks(self.columns, self.matrix[rows], self.present[rows])


class BlockEncoder(BaseEstimator):
    """Learns the columns, means and scales of a training frame, and turns frames into `Blocks`.

    Modalities and features are put in sorted order, so nothing downstream depends on the order of columns.
    A modality that no training row has is left out, and a constant column becomes 0.
    """

    columns_: dict[str, list[str]]

    def fit(self, X: Any, y: None = None) -> Self:
        self.fit_encode(X)
        return self

    def fit_encode(self, X: Any) -> Blocks:
        frame = as_frame(X)
        self.named_ = has_names(X)
        self.columns_ = modality_columns(frame.columns.tolist())
        values, missing = self._read(frame)
        seen = np.asarray(self._presence(missing).any(axis=0))
        if not seen.any():
            raise ValueError(
                f"X has {len(frame)} rows and {frame.shape[1]} columns, but no feature has a value. "
                f"Name features 'modality:feature'; '{CONFOUND}:' columns are not features."
            )
        if not seen.all():
            self.columns_ = dict(item for item, kept in zip(self.columns_.items(), seen, strict=True) if kept)
            values, missing = self._read(frame)
        counts = np.maximum(len(values) - missing.sum(axis=0), 1)
        np.copyto(values, 0, where=missing)
        self.mean_ = values.sum(axis=0) / counts
        values -= self.mean_
        np.copyto(values, 0, where=missing)
        spread = np.sqrt(np.einsum("ij,ij->j", values, values) / counts)
        varies = spread > 1e-12 * np.abs(self.mean_)
        self.inverse_scale_ = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
        return self._scale(values, missing)

    def encode(self, X: Any) -> Blocks:
        """Match columns by name. Extra ones are ignored, and an absent modality is missing for everyone."""
        frame = as_frame(X)
        expected = len(self.mean_)
        if self.named_ != has_names(X):
            fitted, given = ("named columns", "a plain array")[:: 1 if self.named_ else -1]
            raise ValueError(f"The model was fitted on {fitted} but was given {given}. Pass the same kind.")
        if not self.named_ and frame.shape[1] != expected:
            raise ValueError(
                f"X has {frame.shape[1]} features, but the model is expecting {expected} features as input."
            )
        values, missing = self._read(frame)
        values -= self.mean_
        np.copyto(values, 0, where=missing)
        return self._scale(values, missing)

    def _read(self, frame: pd.DataFrame) -> tuple[Floats, Bools]:
        """A fresh array of the known columns, and where it is NaN."""
        names = [name for block in self.columns_.values() for name in block]
        position = dict(zip(frame.columns.tolist(), range(frame.shape[1]), strict=True))
        where = np.array([position.get(name, -1) for name in names], dtype=np.intp)
        if (where < 0).any():
            self._check_absent(position)
        values = np.empty((len(frame), len(names)))
        _fill(values, frame, where)
        return values, np.isnan(values)

    def _check_absent(self, given: Mapping[str, int]) -> None:
        offered = modality_columns(given)
        if not offered.keys() & self.columns_.keys():
            raise ValueError(
                f"X has none of the model's modalities: expected {few(list(self.columns_))}, "
                f"found {few(list(offered))}."
            )
        for modality, names in self.columns_.items():
            if modality in offered and (absent := [name for name in names if name not in given]):
                raise ValueError(
                    f"Modality {modality!r} lacks {len(absent)} of the {len(names)} columns that the model "
                    f"was fitted on: {few(absent)}. Add them (as NaN to have them imputed), or leave the "
                    "whole modality out."
                )

    def _presence(self, missing: Bools) -> Bools:
        widths = [len(names) for names in self.columns_.values()]
        starts = np.cumsum([0, *widths], dtype=np.intp)[:-1]
        present: Bools = ~np.logical_and.reduceat(missing, starts, axis=1)
        return present

    def _scale(self, centred: Floats, missing: Bools) -> Blocks:
        centred *= self.inverse_scale_
        return Blocks(self.columns_, np.clip(centred, -CLIP, CLIP, out=centred), self._presence(missing))


def _fill(values: Floats, frame: pd.DataFrame, where: Ints) -> None:
    """Copy the frame's columns at `where` into `values`, and NaN where that is -1.

    A few columns go at a time, so that transposing them stays in the cache and nothing large is copied.
    """
    for start in range(0, len(where), CHUNK):
        positions, target = where[start : start + CHUNK], values[:, start : start + CHUNK]
        found = positions >= 0
        chosen = frame.take(positions[found], axis=1)
        try:
            numbers = chosen.to_numpy(dtype=np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            text = chosen.select_dtypes(exclude=["number", "bool"]).columns.tolist()
            raise ValueError(f"Features must be numbers, but these columns are not: {few(text)}.") from error
        if np.isinf(numbers).any():
            row, column = np.argwhere(np.isinf(numbers))[0]
            raise ValueError(
                f"Column {chosen.columns[column]!r} is infinite in row {frame.index[row]!r}. "
                "Features must be finite, or NaN where missing."
            )
        if found.all():
            target[:] = numbers
        else:
            target[:, found], target[:, ~found] = numbers, np.nan


def stack_padded(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stack arrays, filling each axis with zeros up to the longest."""
    stacked = np.zeros((len(arrays), *np.max([array.shape for array in arrays], axis=0)), arrays[0].dtype)
    for target, array in zip(stacked, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return stacked


def few(names: Sequence[object], limit: int = 5) -> str:
    """Quote the first names for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(map(repr, names[:limit])) or "none") + more
