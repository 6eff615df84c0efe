import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from brainbraid.models import ConfoundRegression, load_model, save_model

SITES = ["confound:site=a", "confound:site=b", "confound:site=c"]


@pytest.fixture
def cohort():
    rng = np.random.default_rng(0)
    site, age = rng.integers(3, size=90), rng.uniform(50, 90, 90)
    noise = rng.normal(size=(90, 12)) * rng.uniform(0.5, 2, (3, 12))[site]
    values = 20 + age[:, None] * rng.normal(size=12) / 10 + rng.normal(size=(3, 12))[site] + noise
    X = pd.DataFrame(values, columns=[f"t1:r{j}" for j in range(12)])
    X["confound:age"] = age
    X[SITES] = np.eye(3)[site]
    return X


def naive(train, test, column, confounds=("confound:age", *SITES)):
    confounds = list(confounds)
    seen = train[train[column].notna()]
    coef = np.linalg.lstsq(np.c_[np.ones(len(seen)), seen[confounds]], seen[column])[0][1:]
    centre = train.loc[train.filter(like="t1:").notna().any(axis=1), confounds].mean()
    return test[column] - (test[confounds] - centre) @ coef


def test_matches_least_squares_on_the_rows_that_have_each_feature(cohort):
    cohort.iloc[:15, :12] = np.nan
    cohort.iloc[[20, 31, 80], 3] = np.nan
    train, test = cohort[:70], cohort[5:]
    out = ConfoundRegression().fit(train).transform(test[test.columns[::-1]])
    assert list(out) == list(cohort)[:12]
    for column in out:
        np.testing.assert_allclose(out[column], naive(train, test, column), atol=1e-6)


def test_controls_and_only(cohort):
    y = np.tile(["cn", "ad"], 45)
    out = ConfoundRegression(only={"age": ["t1:r0"]}, controls="cn").fit_transform(cohort, y)
    np.testing.assert_allclose(out["t1:r0"], naive(cohort[::2], cohort, "t1:r0"), atol=1e-6)
    np.testing.assert_allclose(out["t1:r1"], naive(cohort[::2], cohort, "t1:r1", SITES), atol=1e-6)


@pytest.mark.parametrize("combat", [None, "site"])
def test_what_is_unknown_gets_the_average_effect(cohort, combat):
    cohort.loc[cohort[SITES[2]] == 1, list(cohort)[:12]] = np.nan  # this modality never saw site c
    cohort["confound:twice"] = 2 * cohort["confound:age"]
    model = ConfoundRegression(combat=combat).fit(cohort)
    new = cohort.dropna()[:3].copy()
    new[["confound:age", "confound:twice"]] = np.nan
    new[SITES] = [[0, 0, 0], [np.nan] * 3, [0, 0, 1]]
    pd.testing.assert_frame_equal(model.transform(new), new.filter(like="t1:"))
    at_b = cohort[cohort[SITES[1]] == 1]
    pd.testing.assert_frame_equal(model.transform(at_b.drop(columns=SITES[0])), model.transform(at_b))


@pytest.mark.parametrize("combat", [None, "site"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nothing_but_a_constant_is_left_of_a_confound(cohort, dtype, combat):
    cohort["t1:constant"] = 0.1
    cohort["t1:age"] = 1000 + 0.3 * cohort["confound:age"] + cohort[SITES[0]]
    cohort["t1:empty"] = np.nan
    cohort["snp:rs1"] = cohort[SITES[1]]
    cohort = cohort.astype({name: dtype for name in cohort if not name.startswith("confound")})
    out = ConfoundRegression(combat=combat).fit(cohort[:60]).transform(cohort)
    assert set(out.dtypes) == {np.dtype(dtype)}
    assert out["t1:age"].nunique() == 1
    untouched = ["t1:constant", "t1:empty", "snp:rs1"]
    pd.testing.assert_frame_equal(out[untouched], cohort[untouched], check_exact=True)


def test_combat_matches_neurocombat(cohort, tmp_path):
    from neuroCombat import neuroCombat

    values = cohort.filter(like="t1:")
    covariates = pd.DataFrame({"site": cohort[SITES].to_numpy().argmax(1), "age": cohort["confound:age"]})
    theirs = neuroCombat(values.T, covariates, "site", continuous_cols=["age"])
    age_effect = theirs["estimates"]["mod.mean"].T
    save_model(ConfoundRegression(combat="site").fit(cohort), tmp_path)
    expected = theirs["data"].T - (age_effect - age_effect.mean(axis=0))
    np.testing.assert_allclose(load_model(tmp_path).transform(cohort), expected, atol=1e-3)


def test_combat_survives_a_site_of_one_and_a_single_feature(cohort):
    cohort = cohort.drop(cohort.index[cohort[SITES[2]] == 1][1:])
    cohort["pet:global"] = cohort["t1:r0"] ** 2
    out = ConfoundRegression(combat="site").fit_transform(cohort)
    assert np.isfinite(out).all(axis=None)
    assert (out.std() < 1.2 * cohort[out.columns].std()).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"only": {"size": []}}, "size"),
        ({"combat": "age"}, "categorical"),
        ({"controls": "cn"}, "holds only"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(cohort, settings, message):
    with pytest.raises(ValueError, match=message):
        ConfoundRegression(**settings).fit(cohort, np.zeros(90))


def test_absent_columns_are_named(cohort):
    model = ConfoundRegression().fit(cohort)
    for column in ("confound:age", "t1:r3"):
        with pytest.raises(ValueError, match=column):
            model.transform(cohort.drop(columns=column))


def test_is_a_scikit_learn_estimator():
    check_estimator(ConfoundRegression(), on_skip=None)
