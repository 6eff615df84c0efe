import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from brainbraid.models.evaluation import (
    interval,
    most_provable_auc,
    permute_labels,
    resampled_auc,
    scores,
    separation,
    weighted_auc,
)


def guesses(n, n_classes, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n)
    odds = rng.integers(1, 6, (n, n_classes)) + 2.5 * np.eye(n_classes)[y]  # with many ties
    return y, odds / odds.sum(axis=1, keepdims=True)


def test_binary_scores_equal_scikit_learns():
    y, p = guesses(200, 2)
    called = p.argmax(axis=1)
    assert scores(y, p[None]) == pytest.approx(
        {
            "auc": metrics.roc_auc_score(y, p[:, 1]),
            "accuracy": metrics.accuracy_score(y, called),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, called),
            "sensitivity": metrics.recall_score(y, called),
            "specificity": metrics.recall_score(y, called, pos_label=0),
            "brier": metrics.brier_score_loss(y, p[:, 1]),
        }
    )


def test_more_classes_give_macro_averages_and_weights_count():
    y, p = guesses(200, 4)
    assert scores(y, p[None])["sensitivity"] == pytest.approx(
        metrics.recall_score(y, p.argmax(1), average="macro")
    )
    weights = np.random.default_rng(1).poisson(1, (3, 200)).astype(float)
    expected = [metrics.roc_auc_score(y, p, multi_class="ovr", sample_weight=own) for own in weights]
    np.testing.assert_allclose(weighted_auc(y, p[None], weights), expected)


def test_repeating_everyones_visit_does_not_narrow_the_interval():
    y, p = guesses(80, 2)
    once = interval(resampled_auc(y, [p[None]], np.arange(80)))
    assert interval(
        resampled_auc(np.tile(y, 5), [np.tile(p, (1, 5, 1))], np.tile(np.arange(80), 5))
    ) == pytest.approx(once)


def test_the_interval_is_as_wide_as_the_auc_varies():
    spread = np.std([scores(y, p[None])["auc"] for y, p in (guesses(150, 2, seed) for seed in range(200))])
    y, p = guesses(150, 2)
    low, high = interval(resampled_auc(y, [p[None]], np.arange(150)))
    assert high - low == pytest.approx(2 * 1.96 * spread, rel=0.25)


def test_separation_ignores_direction_and_missing_cells():
    y, p = guesses(100, 2)
    values = np.column_stack([p, np.where(np.arange(100) < 60, p[:, 1], np.nan), np.full(100, np.nan)])
    whole, part = metrics.roc_auc_score(y, p[:, 1]), metrics.roc_auc_score(y[:60], p[:60, 1])
    np.testing.assert_allclose(separation(values, y), [[whole, whole, part, 0.5]], atol=0.003)


@pytest.mark.parametrize("n", [6, 15, 120])
def test_skipping_columns_that_cannot_reach_an_auc_loses_none_that_do(n):
    rng, y = np.random.default_rng(n), np.arange(n) % 3
    values = (rng.normal(size=(n, 2000)) + np.outer(y, rng.normal(0, 2, 2000))).round()
    values[rng.random(values.shape) < 0.2] = np.nan
    every = separation(values, y)
    assert 0.1 < (every >= 0.98).mean() < 0.9
    np.testing.assert_array_equal(separation(values, y, 0.98), np.where(every >= 0.98, every, 0.5))


def test_permuting_moves_whole_courses_between_people():
    groups = np.array([0, 1, 0, 1, 2, 3, 4, 4])
    y = np.array([0, 2, 1, 2, 3, 4, 5, 5])
    seen = {tuple(permute_labels(y, groups, np.random.default_rng(seed))[groups == 0]) for seed in range(40)}
    assert seen == {(0, 1), (2, 2), (5, 5)}


def test_a_model_that_only_knows_its_training_prevalence_scores_exactly_chance():
    y, folds = np.array([1, 1, 0, 1, 0, 0]), np.array([[0, 0, 0, 1, 1, 1]])
    p = np.repeat([1 / 3, 2 / 3], 3)
    assert scores(y, np.column_stack([1 - p, p])[None], folds)["auc"] == 0.5


def test_a_faultless_few_do_not_prove_a_faultless_model():
    y = np.arange(24) % 2
    limit = most_provable_auc(y, np.arange(24))
    assert limit == pytest.approx(binomtest(12, 12).proportion_ci().low)
