"""Scores of held-out probabilities, with intervals that resample people rather than rows.

An AUC compares two people only if the same fitted model scored both: ``folds`` gives, for each repeat, the
fold of each row. Pooling the folds would bias it down, most of all for a weak or coarse predictor such as
the site, because a training set is short of whatever its test fold has more of. That flatters a model
against its baselines.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.stats import rankdata

from brainbraid.models.blocks import Bools, Floats, Ints

RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 200


def scores(y: Ints, probabilities: Floats, folds: Ints | None = None) -> dict[str, float]:
    """Score (repeats, rows, classes) probabilities, over all repeats.

    Of two classes, the second is positive. With more, AUC, sensitivity and specificity are means over each
    class against the rest, and the Brier score is half the squared distance to the truth.
    """
    truth = np.eye(probabilities.shape[-1], dtype=bool)[y]
    called = probabilities.argmax(axis=-1)[..., None] == np.arange(truth.shape[1])
    seen = truth.any(axis=0)
    recall = _share((called & truth).sum(axis=1).mean(axis=0), truth.sum(axis=0))
    rejected = _share((~called & ~truth).sum(axis=1).mean(axis=0), (~truth).sum(axis=0))
    counted = [1] if truth.shape[1] == 2 else seen
    return {
        "auc": float(weighted_auc(y, probabilities, np.ones((1, len(y))), folds)[0]),
        "accuracy": float((called & truth).any(axis=-1).mean()),
        "balanced_accuracy": float(recall[seen].mean()),
        "sensitivity": float(recall[counted].mean()),
        "specificity": float(rejected[counted].mean()),
        "brier": float(((probabilities - truth) ** 2).sum(axis=-1).mean() / 2),
    }


def resampled_auc(y: Ints, models: Sequence[Floats], groups: Ints, folds: Ints | None = None) -> Floats:
    """The (models, samples) AUCs of each model's probabilities on the same bootstrap samples of people."""
    _, first_row, person = np.unique(groups, return_index=True, return_inverse=True)
    rng = np.random.default_rng(0)
    aucs = []
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        counts = np.zeros((_RESAMPLES_AT_ONCE, len(first_row)))
        for label in np.unique(y[first_row]):
            members = np.flatnonzero(y[first_row] == label)
            chances = np.full(len(members), 1 / len(members))
            counts[:, members] = rng.multinomial(len(members), chances, _RESAMPLES_AT_ONCE)
        weights = np.asfortranarray(counts[:, person])
        aucs.append([weighted_auc(y, probabilities, weights, folds) for probabilities in models])
    return np.hstack(aucs)


def interval(samples: Floats) -> tuple[float, float]:
    """The central 95% of bootstrap samples."""
    finite = samples[np.isfinite(samples)]
    low, high = np.quantile(finite, [0.025, 0.975]) if len(finite) else (np.nan, np.nan)
    return float(low), float(high)


def most_provable_auc(y: Ints, groups: Ints) -> float:
    """The lower 95% limit of the AUC if these people were separated without error, which no bootstrap sees.

    Each person of the smallest class can be paired with another, and a model of AUC a gets k independent
    pairs right with probability a to the k.
    """
    fewest = min(len(np.unique(groups[y == label])) for label in np.unique(y))
    return float(0.025 ** (1 / fewest))


def weighted_auc(y: Ints, probabilities: Floats, weights: Floats, folds: Ints | None = None) -> Floats:
    """One AUC for each row of (samples, rows) weights; NaN where there is only one class."""
    present = np.unique(y)
    classes = present[1:] if probabilities.shape[-1] == 2 else present
    folds = np.zeros(probabilities.shape[:2], np.intp) if folds is None else folds
    total = np.zeros(len(weights))
    for label in classes:
        outranked, pairs = np.zeros((2, len(weights)))
        for repeat, fold in zip(probabilities, folds, strict=True):
            for rows in (np.flatnonzero(fold == number) for number in np.unique(fold)):
                cases, others = rows[y[rows] == label], rows[y[rows] != label]
                others = others[np.argsort(repeat[others, label])]
                below = np.zeros((len(others) + 1, len(weights)))
                np.cumsum(weights.T[others], axis=0, out=below[1:])
                own = weights.T[cases]
                for side in ("left", "right"):  # a tie counts half
                    passed = np.searchsorted(repeat[others, label], repeat[cases, label], side)
                    outranked += np.einsum("ij,ij->j", own, below[passed]) / 2
                pairs += own.sum(axis=0) * below[-1]
        total += _share(outranked, pairs)
    return _share(total, np.asarray(len(classes)))


def separation(values: Floats, y: Ints, least: float = 0.5, needed: float = 0) -> Floats:
    """How well each column alone tells each pair of classes apart: (pairs, columns), from 0.5 to 1.

    It is the AUC in the better direction, on the rows that have a value. An AUC under `least`, or with a
    z-score under `needed`, counts as 0.5.
    """
    by_class = [np.sort(values.T[:, y == label], axis=1) for label in np.unique(y)]
    pairs = list(combinations(by_class, 2))
    auc = np.full((len(pairs), values.shape[1]), 0.5)
    for own, (first, second) in zip(auc, pairs, strict=True):
        close = _may_lie_below(first, second, least) | _may_lie_below(second, first, least)
        both = np.hstack([first[close], second[close]])
        known, start = ~np.isnan(both), first.shape[1]
        ranks = rankdata(np.where(known, both, np.inf), axis=1) * known
        m, n = known[:, start:].sum(axis=1), known[:, :start].sum(axis=1)
        excess = np.abs(np.nan_to_num(_share(ranks[:, start:].sum(axis=1) - m * (m + 1) / 2, m * n) - 0.5))
        own[close] += excess * (excess * np.sqrt(12 * m * n / (m + n + 1)) >= needed)
    return np.where(auc >= least, auc, 0.5)


def _may_lie_below(low: Floats, high: Floats, auc: float) -> Bools:
    """Whether an AUC is within reach, from one quantile of each sorted row, which is cheaper than ranking.

    If the top share s of one class reaches the bottom share s of the other, the AUC is under 1 - s^2 / 2.
    """
    share, every = np.sqrt(2 * (1 - auc)), np.arange(len(low))
    n_low, n_high = (np.count_nonzero(own == own, axis=1) for own in (low, high))
    top, bottom = n_low - 1 - (share * n_low).astype(int), (share * n_high).astype(int)
    below = low[every, top.clip(0)] < high[every, bottom.clip(max=high.shape[1] - 1)]
    return np.asarray(below | (top < 0) | (bottom >= n_high))


def permute_labels(y: Ints, groups: Ints, rng: np.random.Generator) -> Ints:
    """Swap labels between people with equally many rows, keeping each person's course intact."""
    order = np.argsort(groups, kind="stable")
    _, starts, visits = np.unique(groups[order], return_index=True, return_counts=True)
    shuffled = y.copy()
    for count in np.unique(visits):
        rows = order[starts[visits == count, None] + np.arange(count)]
        shuffled[rows] = y[rng.permutation(rows)]
    return shuffled


def _share(part: Floats, whole: Floats) -> Floats:
    share: Floats = np.divide(
        part, whole, out=np.full(np.broadcast(part, whole).shape, np.nan), where=whole > 0
    )
    return share
