"""Association against one-at-a-time fits, and allele matching against cases worked by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit, log_expit

from brainbraid.models.genetics import alleles, association
from brainbraid.models.genetics.association import Sample, associate
from brainbraid.models.genetics.calls import missing_shares, one_hot, swap
from brainbraid.models.genetics.logistic import NullModel, wald_tests

N = 240


def draw(n_snps, seed=0, n=N, missing=0.02):
    rng = np.random.default_rng(seed)
    calls = rng.binomial(2, rng.uniform(0.02, 0.98, (n_snps, 1)), (n_snps, n)).astype(np.int8)
    calls[rng.random(calls.shape) < missing] = -9
    covariates = np.column_stack([rng.normal(70, 8, n), rng.integers(2, size=n)])
    return calls, (rng.logistic(size=n) + 0.1 * (covariates[:, 0] - 70) > 0).astype(np.intp), covariates


def information(X, beta):
    p = expit(X @ beta)
    return X.T * (p * (1 - p)) @ X


def plain_fit(X, y):
    beta = np.zeros(X.shape[1])
    for _ in range(12):
        beta += np.linalg.solve(information(X, beta), X.T @ (y - expit(X @ beta)))
    return beta


def test_each_training_set_gets_the_leaders_of_its_own_plain_fits():
    calls, y, covariates = draw(300)
    samples = [
        Sample(rows, y[rows], covariates[rows], keep_scores=True) for rows in np.split(np.arange(N), 2)
    ]
    for sample, leaders in zip(samples, associate(calls, samples, n_snps=20), strict=True):
        base = np.column_stack([np.ones(N // 2), sample.covariates])
        null = np.append(plain_fit(base, sample.y), 0)
        wald, score = np.full((2, len(calls)), np.nan)
        for j, g in enumerate(calls[:, sample.people]):
            called, mean = g >= 0, g[g >= 0].mean()
            if 0.1 <= mean <= 1.9 and called.mean() >= 0.95:
                X = np.column_stack([base, np.where(called, g, mean)])
                gradient = X.T @ (sample.y - expit(X @ null))
                score[j] = gradient @ np.linalg.solve(information(X, null), gradient)
                beta = plain_fit(X[called], sample.y[called])
                wald[j] = beta[-1] ** 2 / np.linalg.inv(information(X[called], beta))[-1, -1]
        assert 10 < np.isnan(score).sum() < 100
        np.testing.assert_allclose(leaders.scores, score, rtol=1e-3, atol=1e-4)
        np.testing.assert_array_equal(leaders.variants, np.argsort(-wald)[:20])
        np.testing.assert_allclose(leaders.statistics, wald[leaders.variants], rtol=2e-4)


def test_leaders_depend_on_no_outsider_no_thread_count_and_no_allele_order(monkeypatch):
    calls, y, covariates = draw(3000)
    rows = np.arange(160)
    samples = [Sample(rows, y[rows], covariates[rows], ancestry=k) for k in (0, 3, 0)]
    first = list(associate(calls, samples, n_snps=50))
    monkeypatch.setattr(association, "_STRETCH", 700)
    monkeypatch.setattr(association, "_SETS_AT_ONCE", 2)
    changed = swap(calls, np.arange(3000) % 2 == 0)
    changed[:, 160:] = draw(3000, 1, N - 160, missing=0.5)[0]
    for one, other in zip(first, associate(changed, samples, n_snps=50, threads=2), strict=True):
        np.testing.assert_array_equal(one.variants, other.variants)
        np.testing.assert_allclose(one.statistics, other.statistics, rtol=1e-5)


def inflation(leaders, freedom=1):
    return np.nanmedian(leaders.scores) / stats.chi2.median(freedom)


def test_ancestry_components_remove_the_inflation_of_two_populations():
    rng = np.random.default_rng(0)
    population = np.arange(N) % 2
    frequencies = rng.uniform(0.3, 0.7, (4000, 1)) + rng.normal(0, 0.05, (4000, 2))
    calls = rng.binomial(2, frequencies[:, population]).astype(np.int8)
    y = np.where(rng.random(N) < 0.85, population, 1 - population)
    samples = [Sample(np.arange(N), y, np.empty((N, 0)), k, True) for k in (0, 2)]
    plain, adjusted = map(inflation, associate(calls, samples))
    assert plain > 1.8
    assert adjusted == pytest.approx(1, abs=0.1)


def test_three_classes_are_calibrated_and_a_snp_of_any_one_is_found():
    calls, _, covariates = draw(4000)
    y, rng = np.arange(N) % 3, np.random.default_rng(1)
    for code in range(3):
        calls[code] = rng.binomial(2, np.where(y == code, 0.7, 0.25))
    (leaders,) = associate(calls, [Sample(np.arange(N), y, covariates, keep_scores=True)], n_classes=3)
    assert set(leaders.variants[:3]) == {0, 1, 2}
    assert inflation(leaders, 2) == pytest.approx(1, abs=0.08)


def test_a_snp_that_separates_the_classes_gets_firths_estimate():
    y, rng = np.arange(40) % 2, np.random.default_rng(0)
    g, age = y * rng.integers(1, 3, 40) - 1.0, rng.normal(size=(40, 1))
    X = np.column_stack([np.ones(40), age, g])

    def cost(beta):
        return -log_expit((2 * y - 1) * (X @ beta)).sum() - np.linalg.slogdet(information(X, beta))[1] / 2

    effect, error = wald_tests(NullModel.fit(age, y == 1), g[None], np.ones((1, 40), bool))
    assert effect[0] == pytest.approx(optimize.minimize(cost, np.zeros(3)).x[-1], rel=2e-3)
    assert effect[0] / error[0] > 3


def test_awkward_covariates_and_samples_do_no_harm():
    calls, y, covariates = draw(500)
    site = np.where((np.arange(N) < 30) & (y == 1), 2, np.arange(N) % 2)  # the third has only patients
    calls[0] = np.where(y, np.arange(N) % 3, np.arange(N) % 7 == 0)
    calls[1] = 2 * covariates[:, 1]
    awkward = np.column_stack([covariates, np.eye(3)[site], np.full(N, 0.1), np.full(N, np.nan)])
    awkward[:5, 0] = np.nan
    patients, nobody = np.flatnonzero(y), np.arange(0)
    samples = [Sample(rows, y[rows], awkward[rows], 2, True) for rows in (np.arange(N), patients, nobody)]
    good, one_class, empty = associate(calls, samples, n_snps=20)
    assert good.variants[0] == 0
    assert good.scores[1] == 0
    assert np.isfinite(good.statistics).all()
    assert len(one_class.variants) == len(empty.variants) == 0


def test_calls_are_counted_and_coded():
    codes = np.array([[0, 1, -9], [2, -9, -9]], np.int8)
    assert missing_shares(codes).tolist() == [0, 0.5, 1]
    frame = one_hot(codes, pd.DataFrame({"name": ["a", "b"], "first": ["A", "C"], "second": ["G", "T"]}))
    assert frame.columns[frame.iloc[0] == 1].tolist() == ["snp:a=A/A", "snp:b=T/T"]
    assert frame.iloc[1].fillna(-1).tolist() == [0, 1, 0, -1, -1, -1]


def variants(*pairs):
    rows = [(1, position, *pair.split()) for position, pair in enumerate(pairs) if pair]
    return pd.DataFrame(rows, columns=["chromosome", "position", "first", "second"])


def test_alleles_are_matched_on_either_strand_and_in_either_order():
    found = alleles.match_alleles(
        variants(*["A G"] * 7, "A T", "A AG", "A AG"),
        variants("A G", "G A", "T C", "C T", "A C", "", "G 0", "A T", "AG A", "T TC"),
    )
    assert found["status"].tolist() == [
        *("same", "swapped", "strand flipped", "strand flipped, swapped", "other alleles", "absent"),
        *("swapped", "ambiguous, left out", "swapped", "other alleles"),
    ]
    assert np.flatnonzero(found["swap"]).tolist() == [1, 3, 6, 8]
    assert np.flatnonzero(found["variant"] < 0).tolist() == [4, 5, 7, 9]


@pytest.mark.parametrize(("others", "swapped"), [("G A", False), ("T C", True)])
def test_an_ambiguous_snp_follows_the_strand_that_all_others_are_on(others, swapped):
    found = alleles.match_alleles(variants("C G", *["A G"] * 25), variants("C G", *[others] * 25))
    assert found.iloc[0].tolist() == [alleles.ASSUMED, 0, swapped]
