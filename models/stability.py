"""Stability selection: keep the features that a sparse model picks in most halves of the cohort."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import check_consistent_length, check_random_state
from threadpoolctl import threadpool_limits

from brainbraid.models.base import encode_labels
from brainbraid.models.blocks import CLIP, CONFOUND, Bools, Floats, Ints, modality_columns, same_featured
from brainbraid.models.transformer import FrameTransformer, read_columns

LAMBDA_RATIOS = tuple(round(0.2 ** (step / 10), 4) for step in range(1, 11))
INNER_SUBSAMPLES = 50  # in an inner fold, where selection only serves tuning
# Problems to a matrix product. It is fixed, so that rounding cannot depend on the number of threads.
_BATCH, _BATCH_CELLS = 125, 2**22
_LONGEST_PATH = 400  # features


class StabilitySelection(FrameTransformer):
    """Select features by how often the logistic lasso picks them in random halves of the people.

    Each modality is standardised and scored on the rows that have it. For each half and each penalty,
    the lasso minimises the logistic loss plus the penalty times the L1 norm of the weights. A feature's
    score is its highest selection frequency over the penalties (Meinshausen and Buehlmann 2010, as used in
    Wang 2020, section 5.2.3.1).

    Departures: halves are stratified by class and keep a person's rows together; penalties are relative
    to each half; with more than two classes a feature is picked if any class against the rest picks it.
    Equal scores are ranked by the mean frequency along the path, then by the feature's own association
    with the label. Modalities with the same features are ranked together, by their mean, and keep the
    same features. ``confound:`` columns pass through. With `n_features`, a half's path ends once it has
    picked over 400 features and over twice that number. That takes thousands of people, where the rest of
    the path would take most of the time and pick mostly noise.

    Parameters
    ----------
    n_subsamples : int
        The number of halves.
    lambda_ratios : sequence of float
        Penalties, as fractions of the smallest one that selects nothing.
    n_features : int or None
        The most features kept in each modality.
    threshold : float or None
        Keep only features whose score reaches this, in at least one of the modalities ranked together.
    score_all : bool
        If false, modalities that are kept whole anyway are not scored.
    exempt : sequence of str
        Modalities that are kept whole and never scored, such as SNPs that were selected already.

    Attributes
    ----------
    scores_ : ndarray
        One score per input column, from 0 to 1; NaN for confounds and for modalities that were not scored.
    ranking_ : ndarray
        Each column's place in its modality, from 1 for the best; 0 where there is no score.
    support_ : ndarray
        Whether each column is kept.
    """

    def __init__(
        self,
        n_subsamples: int = 1000,
        lambda_ratios: Sequence[float] = LAMBDA_RATIOS,
        n_features: int | None = 200,
        threshold: float | None = None,
        score_all: bool = True,
        random_state: int | None = 0,
        exempt: Sequence[str] = (),
    ) -> None:
        self.n_subsamples = n_subsamples
        self.lambda_ratios = lambda_ratios
        self.n_features = n_features
        self.threshold = threshold
        self.score_all = score_all
        self.random_state = random_state
        self.exempt = exempt

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Score the features. `groups` names the person of each row."""
        self._check_settings()
        frame = self._learn_columns(X)
        codes = encode_labels(y)[1]
        check_consistent_length(frame, codes, groups)
        people = np.arange(len(codes)) if groups is None else np.unique(groups, return_inverse=True)[1]
        columns = modality_columns(frame.columns.tolist())
        columns = {modality: names for modality, names in columns.items() if modality not in self.exempt}
        limit = self.n_features or frame.shape[1]
        if not self.score_all and self.threshold is None:
            columns = {modality: names for modality, names in columns.items() if len(names) > limit}
        evidence = self._gather_evidence(frame, columns, codes, people) if columns else {}

        self.scores_ = np.full(frame.shape[1], np.nan)
        self.ranking_ = np.zeros(frame.shape[1], np.intp)
        self.support_ = np.ones(frame.shape[1], bool)
        for family in same_featured(columns):
            keys = np.array([evidence[modality] for modality in family])
            order = np.lexsort(-keys.mean(axis=0).round(12)[::-1])  # what is still tied goes by name
            passing = order[keys[:, 0].max(axis=0)[order] >= (self.threshold or 0)]
            for modality in family:
                where = frame.columns.get_indexer(columns[modality])
                self.scores_[where] = evidence[modality][0]
                self.ranking_[where[order]] = np.arange(1, len(order) + 1)
                self.support_[where] = False
                self.support_[where[passing[:limit]]] = True
        return self

    def fit_transform(self, X: Any, y: Any = None, groups: Any = None) -> pd.DataFrame:
        return self.fit(X, y, groups).transform(X)

    def transform(self, X: Any) -> pd.DataFrame:
        """The kept columns and the confounds. A modality that X lacks comes out as NaN."""
        kept = self._columns()[self.support_]
        frame = self._match(X, kept)
        prefix = f"{CONFOUND}:"
        kept = kept[~kept.str.startswith(prefix) | (frame.columns.get_indexer(kept) >= 0)]
        confounds = frame.columns[frame.columns.str.startswith(prefix)]
        return frame.reindex(columns=kept.union(confounds, sort=False))

    def get_support(self, indices: bool = False) -> NDArray[Any]:
        """Which input columns are kept, as a mask or as positions."""
        return np.flatnonzero(self.support_) if indices else self.support_

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        return np.asarray(self._columns()[self.support_], dtype=object)

    def summary(self) -> pd.DataFrame:
        """The `score`, `rank` and `kept` of each scored column, best first."""
        table = pd.DataFrame(
            {"score": self.scores_, "rank": self.ranking_, "kept": self.support_}, index=self._columns()
        )
        return table.dropna().sort_index().sort_values(["score", "rank"], ascending=[False, True])

    def _check_settings(self) -> None:
        ratios = np.asarray(self.lambda_ratios, dtype=np.float64)
        rules = {
            "n_subsamples": (isinstance(self.n_subsamples, Integral) and self.n_subsamples > 0, "1 or more"),
            "lambda_ratios": (ratios.size and ((ratios > 0) & (ratios <= 1)).all(), "above 0 and at most 1"),
            "n_features": (
                self.n_features is None or (isinstance(self.n_features, Integral) and self.n_features > 0),
                "None, or a whole number from 1",
            ),
            "threshold": (self.threshold is None or 0 <= self.threshold <= 1, "None, or from 0 to 1"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {expected}; found {getattr(self, name)!r}.")

    def _gather_evidence(
        self, frame: pd.DataFrame, columns: dict[str, list[str]], y: Ints, people: Ints
    ) -> dict[str, Floats]:
        """Per modality, three rows that rank its features: score, mean frequency and association."""
        from numba import config

        ratios = np.unique(np.asarray(self.lambda_ratios, np.float32))[::-1]
        ratios = ratios[ratios < 1]
        seed = check_random_state(self.random_state).randint(2**31)
        most = max(_LONGEST_PATH, 2 * (self.n_features or frame.shape[1]))
        evidence = {modality: np.zeros((3, len(names))) for modality, names in columns.items()}
        counts: dict[str, list[Future[Ints]]] = {}
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(config.NUMBA_NUM_THREADS) as pool:
            for modality, names in columns.items():
                # Only as many modalities are held in memory as can keep the threads busy.
                wait([own[-1] for own in counts.values()][: -config.NUMBA_NUM_THREADS])
                values, rows = standardise(read_columns(frame, names))
                classes = np.unique(y[rows])
                if len(classes) < 2:
                    continue
                targets = y[rows] == classes[:, None]
                sums = values @ targets.T.astype(np.float32)
                evidence[modality][2] = (sums**2 / targets.sum(axis=1)).mean(axis=1)
                targets = targets[1:] if len(classes) == 2 else targets
                halves = draw_halves(y[rows], people[rows], self.n_subsamples, seed)
                size = max(1, min(_BATCH, _BATCH_CELLS // len(names)) // len(targets))
                if len(ratios):
                    counts[modality] = [
                        pool.submit(_count_selections, values, own, targets, ratios, most)
                        for own in np.split(halves, range(size, len(halves), size))
                    ]
            for modality, batches in counts.items():
                frequency = np.sum([batch.result() for batch in batches], axis=0) / self.n_subsamples
                evidence[modality][:2] = frequency.max(axis=0), frequency.mean(axis=0)
        return evidence

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def standardise(values: NDArray[np.floating[Any]]) -> tuple[NDArray[np.float32], Bools]:
    """Z-scores of a (features, rows) block on the rows that have it, and which those are.

    Stray missing cells and constant features become 0. The argument is overwritten.
    """
    missing = np.isnan(values)
    rows = ~missing.all(axis=0)
    if not rows.all():
        values, missing = values.compress(rows, axis=1), missing.compress(rows, axis=1)
    if not rows.any():
        return values.astype(np.float32), rows
    values -= np.fmax.reduce(values, axis=1, keepdims=True)  # a constant becomes exactly 0
    counts = np.maximum(values.shape[1] - np.count_nonzero(missing, axis=1), 1)
    values[missing] = 0
    values -= (values.sum(axis=1) / counts).astype(values.dtype)[:, None]
    values[missing] = 0
    spread = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64) / counts)
    values /= np.where(spread > 0, spread, 1).astype(values.dtype)[:, None]
    return np.clip(values, -CLIP, CLIP, out=values).astype(np.float32, copy=False), rows


def draw_halves(y: Ints, people: Ints, n_subsamples: int, seed: int) -> Bools:
    """A (subsamples, rows) mask of half the people of each class, and at least one."""
    _, first_row, person = np.unique(people, return_index=True, return_inverse=True)
    rng = np.random.default_rng(seed)
    chosen = np.zeros((n_subsamples, len(first_row)), bool)
    for label in np.unique(y[first_row]):
        members = np.flatnonzero(y[first_row] == label)
        half = np.arange(len(members)) < max(1, len(members) // 2)
        chosen[:, members] = rng.permuted(np.tile(half, (n_subsamples, 1)), axis=1)
    return np.ascontiguousarray(chosen[:, person])


def _count_selections(
    values: NDArray[np.float32], halves: Bools, targets: Bools, ratios: NDArray[np.float32], most: int
) -> Ints:
    """In how many of the halves each feature is selected, for any of the targets: (ratios, features)."""
    from brainbraid.models.stability_solver import lasso_supports

    members, positive = np.repeat(halves, len(targets), axis=0), np.tile(targets, (len(halves), 1))
    problem, step, feature = lasso_supports(values, members, positive, ratios, most).T.astype(np.intp)
    size = len(ratios) * len(values)
    cells = step * len(values) + feature
    if len(targets) > 1:
        cells = np.unique(problem // len(targets) * size + cells) % size
    return np.bincount(cells, minlength=size).reshape(len(ratios), -1)
