import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_estimator

from brainbraid.models import StabilitySelection, load_model, save_model
from brainbraid.models.stability import draw_halves, standardise
from brainbraid.models.stability_solver import lasso_supports


def planted(n=80, width=300, modalities=("a",), effect=1.5, classes=2):
    rng = np.random.default_rng(0)
    y = np.arange(n) % classes
    values = rng.normal(size=(n, len(modalities), width))
    values[:, 0, -3:] += effect * (y[:, None] == np.arange(3) % classes)
    names = [f"{modality}:e{j:03}" for modality in modalities for j in range(width)]
    return pd.DataFrame(values.reshape(n, -1), columns=names), y


@pytest.mark.parametrize(("effect", "ratios"), [(0.8, [0.8, 0.5, 0.2]), (6, [0.01])])
def test_supports_match_scikit_learn(effect, ratios):
    X, y = planted(effect=effect)
    values = standardise(X.add(X.iloc[:, 0], axis=0).to_numpy().T.copy())[0]
    halves = draw_halves(y, np.arange(len(y)), 20, 0)
    found = lasso_supports(values, halves, np.tile(y == 1, (20, 1)), np.array(ratios, np.float32))
    expected = set()
    for problem, half in enumerate(halves):
        x = values.T[half].astype(float)
        largest = np.abs((y[half] - y[half].mean()) @ x).max()
        for step, ratio in enumerate(ratios):
            lasso = LogisticRegression(alpha=ratio * largest, l1_ratio=1, solver="newton-cd", tol=1e-8)
            expected |= {(problem, step, j) for j in np.flatnonzero(lasso.fit(x, y[half]).coef_)}
    ours = set(map(tuple, found))
    assert len(ours & expected) >= 0.95 * len(ours | expected)


def test_a_path_ends_at_the_first_step_that_selects_too_many():
    X, y = planted(effect=0)
    problem = (standardise(X.to_numpy().T.copy())[0], np.ones((1, len(y)), bool), y[None] == 1)
    ratios = np.geomspace(0.9, 0.2, 8, dtype=np.float32)
    whole = lasso_supports(*problem, ratios)
    last = np.argmax(np.bincount(whole[:, 1]) > 15)
    assert 0 < last < 7
    np.testing.assert_array_equal(lasso_supports(*problem, ratios, 15), whole[whole[:, 1] <= last])


@pytest.mark.parametrize("classes", [2, 3])
def test_finds_planted_features_despite_gaps(classes):
    X, y = planted(n=120, classes=classes, effect=2)
    X.iloc[30:35, -1] = np.nan
    X["a:constant"], X["a:empty"], X["b:absent"] = 0.1, np.nan, np.nan
    X.iloc[:20] = np.nan
    selection = StabilitySelection(n_subsamples=50, n_features=3).fit(X, y)
    assert list(selection.transform(X)) == ["a:e297", "a:e298", "a:e299", "b:absent"]
    assert selection.scores_[-3:].tolist() == [0, 0, 0]
    assert 0.9 < selection.scores_.max() <= 1
    without = StabilitySelection(n_subsamples=50).fit(X[20:], y[20:])
    np.testing.assert_array_equal(without.scores_, selection.scores_)


def test_connectomes_keep_the_same_edges_and_confounds_pass(tmp_path):
    X, y = planted(modalities=("a", "b"))
    X["confound:age"], X["t1:volume"] = y * 1.0, 2.0
    save_model(StabilitySelection(n_subsamples=50, n_features=10, score_all=False).fit(X, y), tmp_path)
    selection = load_model(tmp_path)
    kept = selection.transform(X.drop(columns="t1:volume"))
    assert [name[2:] for name in kept.filter(regex="^a:")] == [name[2:] for name in kept.filter(regex="^b:")]
    assert kept.shape[1] == 22
    assert "b:e299" in kept
    assert kept["confound:age"].equals(X["confound:age"])
    assert kept["t1:volume"].isna().all()
    assert np.isnan(selection.scores_[-2:]).all()
    assert selection.summary().index[0].startswith("a:e29")


def test_threshold():
    X, y = planted()
    selection = StabilitySelection(n_subsamples=50, threshold=0.8).fit(X, y)
    np.testing.assert_array_equal(selection.get_support(), selection.scores_ >= 0.8)
    assert selection.get_support().sum() == 3
    assert not StabilitySelection(n_subsamples=5, lambda_ratios=[1.0]).fit(X, y).scores_.any()


def test_ties_go_to_the_stronger_feature_and_copies_score_alike():
    X, y = planted(n=24, effect=1.5)
    X["a:dominant"] = X["a:copy"] = y + X["a:e000"] / 100
    selection = StabilitySelection(n_subsamples=20, n_features=30).fit(X, y)
    table = selection.summary()
    assert table.score[["a:dominant", "a:copy"]].tolist() == [1, 1]
    tied = table[table.score == 0]
    assert tied.kept.any()
    assert X[tied.index].corrwith(pd.Series(y)).abs().is_monotonic_decreasing
    reverse = StabilitySelection(n_subsamples=20, n_features=30).fit(X[X.columns[::-1]], y)
    pd.testing.assert_frame_equal(reverse.summary(), table)


def test_halves_are_of_people_and_of_each_class():
    people = np.repeat(np.arange(21), 3)
    y = np.searchsorted([1, 7], people, side="right")
    halves = draw_halves(y, people, 30, 0).reshape(30, 21, 3)
    assert (halves == halves[:, :, :1]).all()
    assert (halves[:, :, 0] @ np.eye(3)[y[::3]] == [1, 3, 7]).all()


def test_scores_do_not_depend_on_threads(monkeypatch):
    X, y = planted()
    scores = []
    for threads in (1, 3):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", threads)
        scores.append(StabilitySelection(n_subsamples=300).fit(X, y).scores_)
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize(
    "settings", [{"n_subsamples": 0}, {"lambda_ratios": [2]}, {"n_features": 0.5}, {"threshold": 60}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        StabilitySelection(**settings).fit(*planted())


def test_is_a_scikit_learn_estimator():
    check_estimator(StabilitySelection(n_subsamples=4), on_skip=None)


def test_preprocessing_does_not_load_torch():
    code = "import sys; from brainbraid.models import confounds, stability; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
