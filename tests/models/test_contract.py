"""What every model promises. The models are found in the registry, so a new one is tested at once."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

import brainbraid.models
from brainbraid.models import MODELS, Split, load_model, make_model, save_model, tune
from brainbraid.models.base import FusionClassifier, expand
from brainbraid.models.registry import ESTIMATORS

# Settings that make a fit cheap, for whichever models have them.
CHEAP = {"n_members": 2, "max_epochs": 6, "input_noise": 0.2, "n_subsamples": 10, "penalty": 0.2}
LESS_CHEAP = {"cmf": {"max_epochs": 30}}
ONE_NAME_PER_CLASS = sorted({entry.estimator: name for name, entry in reversed(MODELS.items())}.values())
MODALITIES = {"net one": 5, "net two": 5, "<b>csf": 3}

every_model = pytest.mark.parametrize("name", MODELS)


def cheap(name, **settings):
    model = make_model(name, device="cpu")
    shared = {key: CHEAP[key] for key in CHEAP.keys() & model.get_params()}
    return model.set_params(**shared | LESS_CHEAP.get(name, {}) | settings)


def cohort(n_people, n_classes, seed):
    """Imbalanced, with missing modalities, stray cells and a confound. The signal is in e:0 and e:1."""
    rng = np.random.default_rng(seed)
    shares = np.arange(n_classes, 0, -1) + 0.5
    codes = rng.choice(n_classes, n_people, p=shares / shares.sum())
    columns = {}
    for modality, width in MODALITIES.items():
        block = rng.standard_normal((width, n_people))
        block[:2] += 2.0 * np.eye(3)[1:, codes]
        block[rng.random(block.shape) < 0.02] = np.nan
        block[:, rng.random(n_people) < 0.2] = np.nan
        columns |= {f"{modality}:e:{j}": 100 + 10.0**j * values for j, values in enumerate(block)}
    frame = pd.DataFrame(columns | {"confound:label": codes.astype(float)})
    return frame, np.array(["patient", "control", "mci"])[codes]


@cache
def fitted(name, n_classes=2):
    return cheap(name).fit(*cohort(150, n_classes, 0))


NEW, _ = cohort(40, 2, 1)


def test_every_exported_classifier_has_a_command_line_name():
    exported = {name: getattr(brainbraid.models, name) for name in ESTIMATORS}
    classifiers = {name for name, cls in exported.items() if is_classifier(cls())}
    assert all(issubclass(exported[name], FusionClassifier) for name in classifiers)
    parts_of_other_models = {"DualRidge"}
    assert classifiers - parts_of_other_models == {entry.estimator for entry in MODELS.values()}


@pytest.mark.parametrize("name", ONE_NAME_PER_CLASS)
def test_scikit_learn_checks(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the checks provoke these on purpose
        results = check_estimator(cheap(name), on_fail=None, on_skip=None)
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 40
    assert not failures


@every_model
@pytest.mark.parametrize("n_classes", [2, 3])
def test_learns_usable_probabilities(name, n_classes):
    model, (X, y) = fitted(name, n_classes), cohort(300, n_classes, 2)
    p = model.predict_proba(X)
    assert model.classes_.tolist() == sorted(set(y))
    np.testing.assert_allclose(p.sum(axis=1), 1)
    np.testing.assert_array_equal(model.predict(X), model.classes_[p.argmax(axis=1)])
    prior = np.tile(np.exp(model.log_prior_), (len(y), 1))
    assert log_loss(y, p) < 0.75 * log_loss(y, prior)


@every_model
def test_scores_every_pattern_even_if_nobody_was_complete(name):
    X, y = cohort(150, 2, 0)
    for index, modality in enumerate(MODALITIES):
        X.loc[index::3, X.columns.str.startswith(modality)] = np.nan
    model = cheap(name).fit(X.assign(**{"never:x": np.nan}), y)
    X, y = cohort(200, 2, 2)
    for pattern in range(1, 8):
        kept = tuple(modality for bit, modality in enumerate(MODALITIES) if pattern >> bit & 1)
        shown = X.columns.str.startswith(kept)
        p = model.predict_proba(X.loc[:, shown])
        np.testing.assert_allclose(p, model.predict_proba(X * np.where(shown, 1, np.nan)))
        assert np.isfinite(p).all()
    assert model.score(X, y) > 0.8
    np.testing.assert_allclose(model.predict_proba(X[:1] * np.nan)[0], np.exp(model.log_prior_))


def given_by_diagnosis(n_people, shares, signal, seed):
    """Everyone has the first modality, with this much signal. The others are noise, and follow the label."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_people) % 2
    columns = [f"{modality}:e:{j}" for modality, width in MODALITIES.items() for j in range(width)]
    X = pd.DataFrame(rng.standard_normal((n_people, len(columns))), columns=columns)
    X["net one:e:0"] += signal * y
    X.loc[rng.random(n_people) >= np.take(shares, y), ~X.columns.str.startswith("net one")] = np.nan
    return X, y


@every_model
@pytest.mark.parametrize("shares", [(0.15, 0.85), (0, 1)])
def test_learns_from_the_features_and_not_from_who_has_them(name, shares):
    model = cheap(name, **{"max_epochs": 30} if "max_epochs" in cheap(name).get_params() else {})
    model.fit(*given_by_diagnosis(400, shares, 1.5, 0))
    X, y = given_by_diagnosis(1000, (1, 1), 1.5, 1)
    tested, untested = (model.predict_proba(rows)[:, 1] for rows in (X, X.filter(like="net one")))
    assert abs(tested.mean() - untested.mean()) < 0.12  # to learn from the pattern would make it over 0.5
    assert roc_auc_score(y, untested) > 0.65


@every_model
def test_a_row_is_scored_alone(name):
    together = fitted(name).predict_proba(NEW)
    alone = np.vstack([fitted(name).predict_proba(NEW[row : row + 1]) for row in range(12)])
    np.testing.assert_allclose(alone, together[:12], atol=1e-9)


@every_model
def test_same_seed_gives_the_same_model_whatever_the_column_order_and_confounds(name):
    X, y = cohort(150, 2, 0)
    shuffled = np.random.default_rng(0).permutation(X.columns.drop("confound:label"))
    again = cheap(name).fit(X[shuffled], y)
    np.testing.assert_array_equal(again.predict_proba(NEW), fitted(name).predict_proba(NEW[shuffled[::-1]]))
    pd.testing.assert_series_equal(again.feature_importances_, fitted(name).feature_importances_[shuffled])


@every_model
def test_importances_carry_the_users_names(name):
    features, modalities = fitted(name).feature_importances_, fitted(name).modality_importances_
    assert features.index.tolist() == NEW.columns.drop("confound:label").tolist()
    assert set(modalities.index) == set(MODALITIES)
    for shares in features, modalities:
        assert shares.min() >= 0
        assert shares.sum() == pytest.approx(1)
    assert features.idxmax().endswith(":e:0")


@every_model
def test_balanced_weights_favour_the_small_class(name):
    X, y = cohort(150, 2, 0)
    balanced = cheap(name, class_weight="balanced").fit(X, y)
    assert (y == "control").mean() < 0.5
    assert balanced.predict_proba(NEW)[:, 0].mean() > fitted(name).predict_proba(NEW)[:, 0].mean()


@every_model
@pytest.mark.parametrize("n_classes", [2, 3])
def test_survives_saving(name, n_classes, tmp_path):
    model = fitted(name, n_classes)
    save_model(model, tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.predict_proba(NEW), model.predict_proba(NEW))
    pd.testing.assert_series_equal(loaded.feature_importances_, model.feature_importances_)


@every_model
def test_tunes_on_splits_with_different_columns(name):
    X, y = cohort(150, 3, 0)
    splits = []
    for fold, dropped in enumerate([":e:4", ":e:2", "csf:"]):
        own, test = X.loc[:, ~X.columns.str.contains(dropped)], np.arange(len(y)) % 3 == fold
        splits.append(Split(own[~test], y[~test], own[test], y[test], np.arange((~test).sum()) // 2))
    model = cheap(name)
    tuned = tune(model, splits)
    grid = model.default_grid()
    assert grid.keys() <= tuned.settings.keys() <= model.get_params().keys()
    assert all(clone(model).set_params(**settings) for settings in expand(grid))
    assert not hasattr(tuned.model, "classes_")
    for split, p in zip(splits, tuned.probabilities, strict=True):
        assert p.shape == (len(split.y_test), 3)
        assert (tuned.classes[p.argmax(axis=1)] == split.y_test).mean() > 0.6
    assert tuned.model.fit(X, y).score(*cohort(200, 3, 2)) > 0.7


@every_model
def test_a_bad_device_is_a_clear_error(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=r"'cuda' was asked for.*Choose device 'cpu'"):
        cheap(name, device="cuda").fit(*cohort(30, 2, 0))
    with pytest.raises(ValueError, match="device must be one of auto, cpu, cuda; found 'gpu'"):
        cheap(name, device="gpu").fit(*cohort(30, 2, 0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@every_model
def test_cuda_agrees_with_the_cpu(name, tmp_path):
    exact = {"precision": "float64"} if "precision" in cheap(name).get_params() else {}
    cpu, cuda = (cheap(name, device=device, **exact).fit(*cohort(150, 3, 0)) for device in ("cpu", "cuda"))
    save_model(cuda, tmp_path)
    np.testing.assert_allclose(load_model(tmp_path).predict_proba(NEW), cpu.predict_proba(NEW), atol=0.01)
