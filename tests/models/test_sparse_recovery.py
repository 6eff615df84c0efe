"""The sparse models on planted truths, at their default settings, and on real data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from brainbraid.models import DiscriminativeFusion, LateFusion, Ridge, Split, make_model, tune
from brainbraid.models.blocks import BlockEncoder
from brainbraid.models.folds import Training
from brainbraid.models.patterns import MAX_TASKS, find_tasks, nearest_task
from brainbraid.models.planted import INFORMATIVE_NETWORKS, planted_networks, planted_sources


def auc(model, X, y):
    return roc_auc_score(y, model.predict_proba(X)[:, 1])


def test_dfuse_finds_the_informative_networks_and_edges():
    train, test = planted_networks(124, n_edges=1000), planted_networks(400, n_edges=1000, seed=1)
    dfuse, lasso, mean = (make_model(name).fit(*train) for name in ("dfuse", "lasso", "network-mean"))
    assert dfuse.tau_[list(INFORMATIVE_NETWORKS)].sum() >= 0.8
    assert dfuse.tau_.sum() == pytest.approx(1)
    assert (dfuse.ranked_edges().index[:5] < "f0010").all()
    assert auc(dfuse, *test) > auc(lasso, *test) > auc(mean, *test)


def test_dfuse_scores_someone_who_has_only_a_network_that_it_dropped():
    X, y = planted_networks(124, n_edges=50)
    model = DiscriminativeFusion(0.5).fit(X, y)
    dropped = model.tau_.idxmin()
    alone = X.filter(like="net2").rename(columns=lambda name: name.replace("net2", dropped))
    alone = alone / 100 * X.filter(like=dropped).to_numpy().std()
    assert model.tau_[dropped] == 0
    assert auc(model, alone, y) > 0.8


def test_dfuse_says_when_it_has_nothing_to_mix():
    X, y = planted_sources(40)
    assert DiscriminativeFusion().applies_to(X) is None
    assert "two or more modalities with the same features" in DiscriminativeFusion().applies_to(
        X.iloc[:, 1:61]
    )
    assert DiscriminativeFusion(0.5, networks=["noise0", "signal1"]).fit(X, y).networks_ == [
        "noise0",
        "signal1",
    ]
    with pytest.raises(ValueError, match="told to mix pico"):
        DiscriminativeFusion(networks=["pico", "signal1"]).fit(X, y)


@pytest.mark.parametrize(
    "name", ["bilevel", "alpha-beta", "group-lasso", "sparse-group-lasso", "group-max", "mkl"]
)
def test_a_noise_source_is_zeroed(name):
    # The maximum norm suits sources whose features all carry a little signal.
    signal = {"n_planted": 30, "effect": 0.25} if name == "group-max" else {}
    model = make_model(name).fit(*planted_sources(400, **signal))
    assert model.modality_importances_["noise0"] == 0
    assert model.modality_importances_[["signal0", "signal1"]].min() > 0.2


def test_latent_ensemble_selects_the_planted_regions_in_both_modalities():
    X, y = planted_sources(300, n_noise=0, n_features=113, n_planted=6)
    model = make_model("latent-ensemble").fit(X, y)
    assert set(model.ranked_regions().index[:6]) == {f"f{j:04d}" for j in range(6)}
    first, second = model.coef_.to_numpy().reshape(2, 113) != 0
    np.testing.assert_array_equal(first, second)
    assert first[:6].all()
    assert first.mean() < 0.5


@pytest.mark.parametrize("name", ["imsf", "alpha-beta"])
def test_incomplete_people_help(name):
    gains = []
    for seed in range(3):
        X, y = planted_sources(300, n_signal=3, n_noise=0, complete=0.3, seed=seed)
        test = planted_sources(1000, n_signal=3, n_noise=0, complete=0.3, seed=100 + seed)
        complete = X.notna().all(axis=1)
        lasso = make_model("lasso").fit(X[complete], y[complete])
        gains.append(auc(make_model(name).fit(X, y), *test) - auc(lasso, *test))
    assert np.mean(gains) > 0.02


@pytest.mark.parametrize("name", ["late", "imsf", "alpha-beta"])
def test_having_a_modality_is_no_evidence(name):
    X, y = planted_sources(300, n_noise=0, effect=0)
    tested = np.random.default_rng(0).random(300) < 0.2 + 0.6 * y
    X.loc[~tested, X.columns.str.startswith("signal1")] = np.nan
    p = make_model(name).fit(X, y).predict_proba(X)[:, 1]
    assert abs(p[tested].mean() - p[~tested].mean()) < 0.1


@pytest.mark.parametrize("name", ["auto", "late", "imsf", "alpha-beta", "ridge"])
def test_a_class_that_was_spared_a_modality_is_not_ruled_out_by_it(name):
    X, _ = planted_sources(240, n_noise=0, n_features=4, effect=0)
    y = np.arange(240) % 3
    X.loc[y == 2, X.columns.str.startswith("signal1")] = np.nan
    p = make_model(name).fit(X, y).predict_proba(X)
    np.testing.assert_allclose([p[y < 2].mean(axis=0), p[y == 2].mean(axis=0)], 1 / 3, atol=0.06)


def tasks_of(patterns, y, overlap=False):
    X = pd.DataFrame(np.where(patterns, np.arange(len(y))[:, None], np.nan)).rename(columns="m{}:x".format)
    data = Training.of(BlockEncoder().fit_encode(X), np.asarray(y), 2, None, "cpu", 0)
    return find_tasks(data, overlap=overlap)


def test_rare_and_one_class_patterns_join_the_nearest_task():
    patterns = np.repeat([[1, 1, 0], [1, 0, 0], [0, 1, 0], [1, 0, 1]], [20, 12, 12, 2], axis=0)
    y = np.arange(46) % 2
    y[32:44] = 1
    tasks, members = tasks_of(patterns, y)
    assert tasks.tolist() == [[True, True, False], [True, False, True]]
    assert members.argmax(axis=0).tolist() == [0] * 20 + [1] * 12 + [0] * 12 + [1] * 2
    assert (members.sum(axis=0) == 1).all()
    assert nearest_task(np.array([[False, False, True]]), tasks).tolist() == [1]


@pytest.mark.parametrize("overlap", [False, True])
def test_nobody_is_dropped_among_many_patterns(overlap):
    patterns = np.random.default_rng(0).random((200, 9)) < 0.6
    patterns[:, 0] = True
    tasks, members = tasks_of(patterns, np.arange(200) % 2, overlap)
    assert 1 <= len(tasks) <= MAX_TASKS
    assert members.any(axis=0).all()
    assert tasks.any(axis=0).all()


def test_late_fusion_tunes_each_modality_and_stays_calibrated_beside_noise():
    X, y = planted_sources(300, n_signal=1, n_noise=6, effect=1.0)
    test, truth = planted_sources(1000, n_signal=1, n_noise=6, effect=1.0, seed=1)
    late, oracle = LateFusion().fit(X, y), Ridge().fit(X.filter(like="signal"), y)
    penalties = late.settings_["penalty"]
    assert penalties.pop("signal0") < min(penalties.values())
    assert log_loss(truth, late.predict_proba(test)) < 1.15 * log_loss(truth, oracle.predict_proba(test))


@pytest.mark.parametrize(
    "name",
    [
        "ridge",
        "lasso",
        "late",
        "dfuse",
        "bilevel",
        "imsf",
        "alpha-beta",
        "latent-single",
        "svm",
        "mkl",
        "kcca",
    ],
)
def test_the_batched_search_agrees_with_separate_fits(name):
    X, y = planted_sources(150, n_features=12, complete=0.6)
    splits = []
    for size, dropped in (30, "f0011"), (45, "signal1:f0007"), (60, "noise"):
        own = X.loc[:, ~X.columns.str.contains(dropped)]
        splits.append(Split(own[size:], y[size:], own[:size], y[:size]))
    tuned = tune(make_model(name), splits)
    for split, batched in zip(splits, tuned.probabilities, strict=True):
        separate = tuned.model.fit(split.X_train, split.y_train).predict_proba(split.X_test)
        np.testing.assert_allclose(batched, separate, atol=0.02)


def test_tune_keeps_the_settings_that_were_given():
    X, y = planted_sources(60)
    model = make_model("cca").set_params(n_components=3)
    tuned = tune(model, iter([Split(X[20:], y[20:], X[:20], y[:20])]))
    assert tuned.settings["n_components"] == 3
    assert tuned.settings["penalty"] in model.default_grid()["penalty"]


def test_ridge_on_real_csf(shared):
    folder = shared / "cohorts" / "ad_csf"
    tables = {path.stem: pd.read_csv(path, sep="\t", index_col=0) for path in folder.glob("*.tsv")}
    y = tables.pop("participants")["diagnosis"]
    X = pd.concat([table.add_prefix(f"{name}:") for name, table in tables.items()], axis=1).loc[y.index]
    p = cross_val_predict(
        Ridge(), X, y, cv=StratifiedKFold(5, shuffle=True, random_state=0), method="predict_proba"
    )
    assert roc_auc_score(y, p[:, 1]) >= 0.86
