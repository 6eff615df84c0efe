import numpy as np
import pandas as pd
import pytest
from scipy.special import logit, softmax
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss, roc_auc_score

from brainbraid.models import AutoFusion
from brainbraid.models.base import expand
from brainbraid.models.dual_ridge import DualRidge
from brainbraid.models.search import Split, encode_split
from brainbraid.models.stacking import stack


def cohort(n, seed, noise=0):
    """Three modalities that see one hidden score, each through its own noise."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    hidden = 1.6 * y + rng.normal(size=n)
    blocks = {name: rng.normal(size=(n, 6)) + 0.6 * hidden[:, None] for name in "abc"}
    blocks["noise"] = rng.normal(size=(n, noise))
    return pd.concat([pd.DataFrame(v).add_prefix(f"{name}:") for name, v in blocks.items()], axis=1), y


def test_stacking_finds_the_true_weights_of_a_large_cohort_and_stays_even_in_a_small_one():
    rng = np.random.default_rng(0)
    evidence, truth = rng.normal(size=(20_000, 3, 3)), np.array([1.5, 0.5, 0.0])
    y = (softmax(truth @ evidence, axis=1).cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1)
    np.testing.assert_allclose(stack(evidence, np.zeros(3), y, np.ones(20_000)), truth, atol=0.05)
    assert np.ptp(stack(evidence[:8], np.zeros(3), y[:8], np.ones(8))) < 0.3


@pytest.mark.parametrize("noise", [0, 100])
def test_dual_ridge_is_scikit_learns_ridge_classifier_at_every_penalty(noise):
    X, y = cohort(60, 0, noise)
    y[::4] = 2
    fold = encode_split(DualRidge(), Split(X[20:], y[20:], X[:20], y[:20]), np.arange(4))  # class 3 is absent
    candidates = expand(DualRidge().default_grid())
    for settings, ours in zip(candidates, DualRidge()._grid_logits(candidates, [fold])[0], strict=True):
        theirs = RidgeClassifier(settings["penalty"] * X.shape[1]).fit(fold.train.blocks.matrix, y[20:])
        expected = fold.test.matrix @ theirs.coef_.T / 2  # its targets are -1 and 1
        np.testing.assert_allclose(ours, np.pad(expected, [(0, 0), (0, 1)]), atol=1e-4 * expected.max())


def test_a_wide_block_of_noise_costs_little_and_gets_little_weight():
    (X, y), (new, truth) = cohort(150, 0, noise=3000), cohort(1000, 1, noise=3000)
    with_noise = AutoFusion(n_subsamples=50).fit(X, y)
    without = AutoFusion().fit(X.iloc[:, :18], y)
    aucs = [roc_auc_score(truth, model.predict_proba(new)[:, 1]) for model in (with_noise, without)]
    assert aucs[0] > aucs[1] - 0.02
    assert with_noise.modality_importances_["noise"] < 0.25


@pytest.mark.parametrize("kept", ["a", "bc", "abc"])
def test_a_pattern_that_nobody_had_is_calibrated(kept):
    (X, y), (new, truth) = cohort(600, 0), cohort(5000, 1)
    columns = [name for name in X if name[0] in kept]
    p = AutoFusion().fit(X, y).predict_proba(new[columns])[:, 1]
    # The mean of the features is sufficient here, so this is the best that the training set allows.
    ideal = LogisticRegression(alpha=0.01).fit(X[columns].mean(axis=1).to_frame(), y)
    best = ideal.predict_proba(new[columns].mean(axis=1).to_frame())[:, 1]
    assert log_loss(truth, p) < log_loss(truth, best) + 0.015
    assert np.polyfit(logit(best), logit(p), 1)[0] == pytest.approx(1, abs=0.1)


def test_the_absence_of_a_modality_is_no_evidence():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 2
    X = pd.DataFrame(rng.normal(size=(400, 4)), columns=["a:0", "a:1", "b:0", "b:1"])
    X.loc[rng.random(400) < np.where(y, 0.1, 0.8), ["b:0", "b:1"]] = np.nan
    assert roc_auc_score(y, AutoFusion().fit(X, y).predict_proba(X)[:, 1]) < 0.62
