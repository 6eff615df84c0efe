"""The sparse models against cvxpy and scikit-learn. Objectives are written here from the papers' formulas."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.cross_decomposition import CCA
from sklearn.metrics.pairwise import rbf_kernel

from brainbraid.models import CanonicalCorrelation, KernelCanonicalCorrelation, make_model, margins
from brainbraid.models.latent import LAMBDA
from brainbraid.models.planted import planted_sources

N, WIDTHS = 90, (8, 8, 3)
SOURCES = [slice(0, 8), slice(8, 16), slice(16, 19)]
both_class_counts = pytest.mark.parametrize("n_classes", [2, 3])


def fit(name, n_classes=2, complete=1.0, **settings):
    """The fitted model, its standardised blocks and (rows, outputs) class indicators."""
    X, y = planted_sources(N, n_signal=3, n_noise=0, n_features=8, effect=0.8, complete=complete)
    X = X.iloc[:, : sum(WIDTHS)]
    X = X + 0.5 * np.random.default_rng(1).standard_normal((N, 1))  # correlated features
    if n_classes == 3:
        y = np.where(np.arange(N) % 5 == 0, 2, y)
    model = make_model(name).set_params(**settings).fit(X, y)
    return model, model.encoder_.encode(X), np.eye(n_classes)[y][:, n_classes == 2 :]


def log_losses(scores, Y):
    total = cp.logistic(scores[:, 0]) if Y.shape[1] == 1 else cp.log_sum_exp(scores, axis=1)
    return total - cp.sum(cp.multiply(Y, scores), axis=1)


def squared_hinges(scores, Y):
    return cp.sum(cp.square(cp.pos(1 - cp.multiply(2 * Y - 1, scores))), axis=1)


def plus(scores, intercept):
    return scores + np.ones((scores.shape[0], 1)) @ cp.reshape(intercept, (1, -1), order="C")


def assert_optimal(objective, *ours, constraints=lambda *variables: [], tolerance=1e-4):
    variables = [cp.Variable(np.shape(value)) for value in ours]
    best = cp.Problem(cp.Minimize(objective(*variables)), constraints(*variables)).solve(cp.CLARABEL)
    assert objective(*map(cp.Constant, ours)).value == pytest.approx(best, rel=tolerance)


def critical(penalty, gradient):
    """The dual norm of the gradient at zero, by its definition."""
    w = cp.Variable(gradient.shape)
    return cp.Problem(cp.Maximize(cp.sum(cp.multiply(gradient, w))), [penalty(w) <= 1]).solve(cp.CLARABEL)


def lasso(w):
    return cp.sum(cp.abs(w))


def group(w):
    return sum(np.sqrt(d) * cp.norm(w[:, s], "fro") for d, s in zip(WIDTHS, SOURCES, strict=True))


def group_max(w):
    return sum(d * cp.max(cp.abs(w[:, s])) for d, s in zip(WIDTHS, SOURCES, strict=True))


@both_class_counts
@pytest.mark.parametrize("fraction", [0.4, 0.02])
@pytest.mark.parametrize(
    ("name", "penalty"),
    [
        ("lasso", lasso),
        ("group-lasso", group),
        ("group-max", group_max),
        ("sparse-group-lasso", lambda w: (lasso(w) + group(w)) / 2),
        ("mkl", group),
    ],
)
def test_convex_linear_models(name, penalty, fraction, n_classes):
    model, blocks, Y = fit(name, n_classes, 0.7, penalty=fraction)
    losses, slope = (squared_hinges, 4) if name == "mkl" else (log_losses, 1)
    strength = fraction * critical(penalty, slope * (Y - Y.mean(axis=0)).T @ blocks.matrix / N)
    assert_optimal(
        lambda w, b: cp.mean(losses(plus(blocks.matrix @ w.T, b), Y)) + strength * penalty(w),
        model.weights_,
        model.intercept_,
    )


@both_class_counts
@pytest.mark.parametrize("shape", [(60, 10), (20, 50)])
def test_ridge(shape, n_classes):
    X, y = np.random.default_rng(0).standard_normal(shape), np.arange(shape[0]) % n_classes
    model = make_model("ridge").set_params(penalty=0.02).fit(X, y)
    X, Y = (X - X.mean(axis=0)) / X.std(axis=0), np.eye(n_classes)[y][:, n_classes == 2 :]
    strength = 0.02 * shape[1] / shape[0]
    assert_optimal(
        lambda w, b: cp.mean(log_losses(plus(X @ w.T, b), Y)) + strength / 2 * cp.sum_squares(w),
        model.coef_.to_numpy(),
        model.intercept_,
    )


@both_class_counts
@pytest.mark.parametrize(("many_rows", "tolerance"), [(margins.MANY_ROWS, 1e-4), (0, 1e-2)])
def test_svm(many_rows, tolerance, n_classes, monkeypatch):
    monkeypatch.setattr(margins, "MANY_ROWS", many_rows)
    model, blocks, Y = fit("svm", n_classes, penalty=0.1)

    def objective(w, b):
        signed = cp.multiply(2 * Y - 1, plus(blocks.matrix @ w.T, b))
        return cp.sum(cp.pos(1 - signed)) / N + 0.1 / 2 * cp.sum_squares(w)

    assert_optimal(objective, model.weights_, model.intercept_, tolerance=tolerance)


def test_network_mean():
    model, blocks, Y = fit("network-mean", complete=0.6, penalty=0.1)
    first, second, beside = blocks.values
    X = np.hstack(
        [(first + second) / np.maximum(blocks.present[:, :2].sum(axis=1, keepdims=True), 1), beside]
    )
    strength = 0.1 * np.abs((Y - Y.mean()).T @ X / N).max()
    assert_optimal(
        lambda w, b: cp.mean(log_losses(plus(X @ w.T, b), Y)) + strength * lasso(w),
        np.hstack([model.weights_, model.beside_weights_]),
        model.intercept_,
    )


@both_class_counts
@pytest.mark.parametrize("overlap", [False, True])
def test_imsf(overlap, n_classes):
    X, y = planted_sources(N, n_noise=0, n_features=6, complete=0.4)
    y = np.where(np.arange(N) % 3 == 0, n_classes - 1, y)
    model = make_model("imsf").set_params(penalty=0.1, overlap=overlap).fit(X, y)
    blocks, Y = model.encoder_.encode(X), np.eye(n_classes)[y][:, n_classes == 2 :]
    assert len(model.tasks_) == 3
    tasks, k = [], Y.shape[1]
    for sources in model.tasks_:
        rows = (blocks.present >= sources if overlap else blocks.present == sources).all(axis=1)
        tasks.append((blocks.matrix[rows] * np.repeat(sources, 6), Y[rows]))
    gradient = np.vstack([(Y - Y.mean(axis=0)).T @ X / len(X) / 3 for X, Y in tasks])
    strength = 0.1 * np.linalg.norm(gradient, axis=0).max()

    def objective(w, b):
        losses = [log_losses(plus(X @ w[t * k : t * k + k].T, b[t]), Y) for t, (X, Y) in enumerate(tasks)]
        return sum(map(cp.mean, losses)) / 3 + strength * cp.sum(cp.norm(w, axis=0))

    assert_optimal(objective, model.weights_.reshape(3 * k, -1), model.intercept_)


def assert_descends(model):
    assert len(model.objective_) > 2
    assert model.objective_[-1] < model.objective_[0]
    assert np.diff(model.objective_).max() <= 1e-12


@both_class_counts
def test_dfuse_descends_to_where_neither_block_can_improve(n_classes):
    model, blocks, Y = fit("dfuse", n_classes, penalty=0.15)
    assert_descends(model)
    first, second, beside = blocks.values

    def loss(tau, w, others, b):
        return cp.mean(log_losses(plus((tau[0] * first + tau[1] * second) @ w.T + beside @ others.T, b), Y))

    tau, rest = model.tau_.to_numpy(), (model.weights_, model.beside_weights_, model.intercept_)
    strength = (model.objective_[-1] - loss(tau, *rest).value) / (lasso(rest[0]) + lasso(rest[1])).value
    assert_optimal(
        lambda w, others, b: loss(tau, w, others, b) + strength * (lasso(w) + lasso(others)), *rest
    )
    assert_optimal(lambda t: loss(t, *rest), tau, constraints=lambda t: [t >= 0, cp.sum(t) == 1])


def test_dfuse_descends_with_missing_networks():
    model, blocks, _ = fit("dfuse", complete=0.4, penalty=0.15)
    assert_descends(model)
    alone = blocks.take((blocks.present == [False, True, False]).all(axis=1))
    scores = np.diff(model._logits(alone))
    np.testing.assert_allclose(scores, alone.values[1] @ model.weights_.T + model.intercept_)


@both_class_counts
@pytest.mark.parametrize(("beta_penalty", "penalty"), [("lasso", lasso), ("group", group)])
def test_alpha_beta_descends_to_where_neither_block_can_improve(beta_penalty, penalty, n_classes):
    model, blocks, Y = fit("alpha-beta", n_classes, 0.5, penalty=0.2, beta_penalty=beta_penalty)
    assert_descends(model)
    assert len(model.tasks_) == len(np.unique(blocks.present, axis=0))

    def loss(alpha, beta, b):
        total = 0
        for t, sources in enumerate(model.tasks_):
            rows = (blocks.present >= sources).all(axis=1)
            own = [
                alpha[t, s] * (blocks.values[s][rows] @ beta[:, SOURCES[s]].T)
                for s in np.flatnonzero(sources)
            ]
            total += cp.mean(log_losses(plus(len(own) * sum(own), b[t]), Y[rows]))
        return total / len(model.tasks_)

    alpha, beta, b = model.alpha_, model.weights_, model.intercept_
    strength = (model.objective_[-1] - loss(alpha, beta, b).value) / penalty(beta).value
    assert_optimal(lambda beta, b: loss(alpha, beta, b) + strength * penalty(beta), beta, b)
    assert_optimal(lambda a: loss(a, beta, b), alpha, constraints=lambda a: [cp.sum(cp.abs(a), axis=1) <= 1])


@both_class_counts
def test_bilevel_descends_to_a_stationary_point(n_classes):
    model, blocks, Y = fit("bilevel", n_classes, penalty=0.1)
    assert_descends(model)
    strength = 0.1 * np.abs((Y - Y.mean(axis=0)).T @ blocks.matrix / N).max()
    norms = np.array([np.abs(model.weights_[:, source]).sum() for source in SOURCES])

    def loss(w, b):
        return cp.mean(log_losses(plus(blocks.matrix @ w.T, b), Y))

    ours = model.weights_, model.intercept_
    assert model.objective_[-1] == pytest.approx(loss(*ours).value + strength * (norms ** (2 / 3)).sum())
    slopes = 2 / 3 * np.repeat(np.maximum(norms, 1e-9) ** (-1 / 3), WIDTHS)
    assert_optimal(lambda w, b: loss(w, b) + strength * cp.sum(cp.abs(w) @ slopes), *ours)


@both_class_counts
def test_latent_residuals_vanish_near_the_best_projection_for_its_classifiers(n_classes):
    model, blocks, Y = fit("latent-ensemble", n_classes, 0.7, penalty=0.2, n_components=3)
    assert model.residuals_[-1] < 1e-4 < model.residuals_[0] / 100
    assert model.diversity_ < 0.05
    codes = Y.argmax(axis=1) if n_classes == 3 else Y[:, 0].astype(int)
    rows = 1 / np.bincount(codes)[codes] / n_classes
    error_cost = model.agreement * rows[:, None] * blocks.present / blocks.present.sum(axis=1, keepdims=True)

    def selection(v):
        tied = cp.norm(cp.vstack([v[:, SOURCES[0]], v[:, SOURCES[1]]]), axis=0)
        return np.sqrt(2) * cp.sum(tied) + cp.sum(cp.norm(v[:, SOURCES[2]], axis=0))

    pulls = [(error_cost[:, [m]] * (2 * Y - 1)).T @ block for m, block in enumerate(blocks.values)]
    gamma, w = 0.2 * critical(selection, np.hstack(pulls)), model.classifiers_.mean(axis=0)

    def best_given(v):
        h, b = cp.Variable((N, 3)), cp.Variable(Y.shape[1])
        errors = [
            cp.sum(cp.abs(h - X @ v[:, s].T), axis=1) for X, s in zip(blocks.values, SOURCES, strict=True)
        ]
        objective = rows @ squared_hinges(plus(h @ w.T, b), Y) + cp.sum(
            cp.multiply(error_cost.T, cp.vstack(errors))
        )
        return (
            cp.Problem(cp.Minimize(objective + gamma * selection(v))).solve(cp.CLARABEL)
            + LAMBDA / 2 * (w**2).sum()
        )

    assert best_given(model.projection_) == pytest.approx(best_given(cp.Variable((3, 19))), rel=2e-3)


def test_cca_finds_the_classical_variates():
    X, y = planted_sources(200, n_noise=0, n_features=5, effect=1.5)
    X.iloc[:, 9] += X.iloc[:, 4]
    model = CanonicalCorrelation(2, 1.0, shrinkage=0).fit(X, y)
    blocks = model.encoder_.encode(X)
    first, second = CCA(2, tol=1e-14, max_iter=5000).fit_transform(*blocks.values)
    expected = first / first.std(axis=0) + second / second.std(axis=0)
    assert subspace_angles(blocks.matrix @ model.projection_, expected).max() < 1e-4


def test_kcca_approximates_its_kernel_and_finds_a_non_linear_link():
    rng = np.random.default_rng(0)
    X, _ = planted_sources(400, n_noise=0, n_features=2, effect=0)
    X.iloc[:, 2] = X.iloc[:, 0] ** 2 + 0.1 * rng.standard_normal(400)
    X.iloc[:, 3] = X.iloc[:, 1] ** 2 + 0.1 * rng.standard_normal(400)
    y = X.iloc[:, 0] * X.iloc[:, 1] > 0
    kernel, linear = (
        cls().fit(X[:250], y[:250]) for cls in (KernelCanonicalCorrelation, CanonicalCorrelation)
    )
    assert kernel.score(X[250:], y[250:]) > 0.85 > 0.7 > linear.score(X[250:], y[250:])
    blocks = kernel.encoder_.encode(X)
    features = np.cos(kernel._angles(blocks)[0])
    approximate = 2 * features @ features.T / features.shape[1]
    assert np.abs(approximate - rbf_kernel(blocks.values[0], gamma=1 / 4)).mean() < 0.05
