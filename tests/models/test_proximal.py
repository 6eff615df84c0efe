import warnings

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from torch.overrides import TorchFunctionMode

from brainbraid.models import MODELS, Lasso, make_model, margins
from brainbraid.models.alpha_beta import MixedSources
from brainbraid.models.dfuse import Mixture
from brainbraid.models.imsf import PerTask
from brainbraid.models.planted import planted_sources
from brainbraid.models.proximal import solver
from brainbraid.models.proximal.designs import Affine
from brainbraid.models.proximal.losses import Logistic, RoundedHinge, SquaredHinge
from brainbraid.models.proximal.penalties import (
    L1,
    Exclusive,
    FeatureL2,
    Free,
    GroupL2,
    GroupMax,
    L1Ball,
    Simplex,
    SparseGroup,
    SquaredL2,
    TiedL2,
)

SHAPE = (2, 3, 4, 6)  # sets, settings, outputs, features
MEMBERS = torch.tensor(np.repeat(np.eye(3), [1, 2, 3], axis=0))
PARTNERS = torch.tensor([[0, 1, 0, 1, 4, 5], [2, 3, 2, 3, 6, 6]]).expand(2, 1, -1, -1)
BY_GROUP = torch.tensor([1.0, 0.5, 2.0])
PENALTIES = {
    "ridge": SquaredL2,
    "lasso": L1,
    "feature": FeatureL2,
    "exclusive": Exclusive,
    "tied": lambda s: TiedL2(s, PARTNERS),
    "group": lambda s: GroupL2(s * BY_GROUP, MEMBERS),
    "max": lambda s: GroupMax(s * BY_GROUP, [1, 2, 3]),
    "sparse group": lambda s: SparseGroup(L1(s / 2), GroupL2(s * BY_GROUP, MEMBERS)),
}


def normal(seed):
    rng = np.random.default_rng(seed)
    return lambda *shape: torch.tensor(rng.standard_normal(shape))


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize("seed", range(5))
def test_prox_satisfies_the_subgradient_inequality(name, seed):
    """z = prox(x) exactly when step * (g(u) - g(z)) >= <x - z, u - z> for every u."""
    draw = normal(seed)
    penalty, step = PENALTIES[name](draw(2, 3, 1, 1).exp()), draw(2, 3, 1, 1).exp()
    x = (2 * draw(*SHAPE)).round(decimals=seed % 2)  # whole numbers bring ties and zeros
    z = penalty.prox(x, step)
    nearby = [z + scale * draw(*SHAPE) * (draw(*SHAPE) > 1) for scale in [1e-3, 1] * 30]
    for u in [0 * z, 2 * z, x, *nearby]:
        gain = step[..., 0, 0] * (penalty.value(u) - penalty.value(z))
        assert (gain >= ((x - z) * (u - z)).sum((2, 3)) - 1e-9).all()


@pytest.mark.parametrize("seed", range(5))
def test_projections_are_feasible_and_nearest(seed):
    x, corners = normal(seed)(*SHAPE) * 10.0 ** (seed - 2), torch.eye(6, dtype=torch.float64)
    on_simplex, in_ball = Simplex().prox(x, x), L1Ball().prox(x, x)
    assert on_simplex.min() >= 0
    np.testing.assert_allclose(on_simplex.sum(3), 1)
    assert in_ball.abs().sum(3).max() <= 1 + 1e-12
    for z, vertices in (on_simplex, corners), (in_ball, torch.cat([corners, -corners])):
        assert max(((x - z) * (vertex - z)).sum(3).max() for vertex in vertices) < 1e-9


def designs(outputs):
    draw = normal(0)
    present = (draw(2, 1, 3, 8) > -0.5).double()
    weights, intercept = draw(2, 3, outputs, 6), draw(2, 3, outputs, 1)
    return {
        "affine": (Affine(draw(2, 8, 6)), [weights, intercept]),
        "dfuse": (
            Mixture(draw(2, 24, 6), present, 0.01 * (1 - present.amin(2, keepdim=True)), draw(2, 8, 2)),
            [weights, draw(2, 3, outputs, 2), intercept, draw(2, 3, 1, 3).softmax(3)],
        ),
        "imsf": (
            PerTask(draw(2, 4, 6), (draw(2, 1, 2 * outputs, 6) > 0).double()),
            [draw(2, 3, 2 * outputs, 6), draw(2, 3, outputs, 2)],
        ),
        "alpha-beta": (
            MixedSources([draw(2, 4, 1), draw(2, 4, 5)], torch.tensor([[1.0, 1], [0, 1]])),
            [weights, draw(2, 3, outputs, 2), draw(2, 3, 2, 2)],
        ),
    }


@pytest.mark.parametrize("name", designs(1))
@pytest.mark.parametrize("loss_type", [Logistic, SquaredHinge, RoundedHinge])
@pytest.mark.parametrize("outputs", [1, 3])
def test_gradients_match_autograd(name, loss_type, outputs):
    design, parts = designs(outputs)[name]
    targets = torch.tensor(np.eye(3)[:outputs, np.arange(8) % 3]).expand(2, 1, -1, -1)
    loss = loss_type(targets, normal(1)(2, 1, 1, 8).abs())
    ours = solver.Problem(design, loss, []).gradient(parts)
    parts = [part.requires_grad_() for part in parts]
    expected = torch.autograd.grad(loss.value(design.forward(parts)[0]).sum(), parts)
    torch.testing.assert_close(list(ours), list(expected))


def lasso_problem(n_features, strengths, sets=slice(None)):
    features = normal(0)(2, 40, n_features)[sets]
    targets = (features[:, None, None, :, 0] > 0).double()
    loss = Logistic(targets, torch.full_like(targets, 1 / 40))
    strength = torch.tensor(strengths, dtype=torch.float64).reshape(1, -1, 1, 1)
    start = [features.new_zeros(len(features), len(strengths), 1, width) for width in (n_features, 1)]
    return solver.Problem(Affine(features), loss, [L1(strength), Free()]), start


def test_a_member_does_not_depend_on_the_rest_of_its_batch():
    stopping = solver.Stopping(1e-3, 1000)
    together = solver.solve(*lasso_problem(20, [0.2, 0.05, 0.01]), stopping)
    alone = solver.solve(*lasso_problem(20, [0.05], slice(1, 2)), stopping)
    torch.testing.assert_close(together.parts[0][1, 1], alone.parts[0][0, 0])


def test_the_working_set_finds_the_optimum_of_the_full_problem(monkeypatch):
    problem, start = lasso_problem(1500, [0.2, 0.02])
    narrow = solver.solve(problem, start, solver.Stopping(1e-4, 5000))
    monkeypatch.setattr(solver, "WIDE", 10_000)
    full = solver.solve(problem, start, solver.Stopping(1e-4, 5000))
    torch.testing.assert_close(narrow.history[..., -1], full.history[..., -1], rtol=1e-6, atol=0)
    assert (narrow.history.diff(dim=2) <= 1e-14).all()


@pytest.mark.parametrize("name", ["lasso", "group-max", "bilevel", "mkl"])
@pytest.mark.parametrize(("effect", "n_classes"), [(0.2, 2), (0.2, 3), (2.0, 2)])
def test_the_gram_matrix_leads_to_the_optimum_of_plain_descent(name, effect, n_classes, monkeypatch):
    X, y = planted_sources(300, n_features=6, effect=effect, complete=0.7)
    X, y = (
        X + np.random.default_rng(1).standard_normal((300, 1)),
        y + (np.arange(300) % 4 == 3) * (n_classes - 2),
    )
    model = make_model(name).set_params(penalty=0.05)
    plain = model.fit(X, y).objective_
    monkeypatch.setattr(solver, "TALL", 0)
    on_gram = model.fit(X, y).objective_
    assert on_gram[-1] == pytest.approx(plain[-1], rel=1e-5)
    assert np.diff(on_gram).max() <= 1e-12
    if effect < 1 and name != "bilevel":  # whose history is that of its reweightings
        assert len(on_gram) < len(plain) / 3


@pytest.mark.parametrize("name", ["lasso", "group-lasso", "sparse-group-lasso", "group-max", "imsf", "mkl"])
def test_a_penalty_of_one_is_the_least_that_selects_nothing(name):
    X, y = planted_sources(120, complete=0.5)
    assert not make_model(name).set_params(penalty=1.001).fit(X, y).weights_.any()
    assert make_model(name).set_params(penalty=0.98).fit(X, y).weights_.any()


@pytest.mark.parametrize("name", ["lasso", "latent-single"])
def test_stopping_early_warns(name):
    with pytest.warns(ConvergenceWarning, match="had not converged after 3 iterations"):
        make_model(name).set_params(penalty=0.01, max_iter=3).fit(*planted_sources(60))


def test_constant_features_converge_to_the_prior():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = Lasso().fit(np.ones((20, 3)), np.arange(20) < 5)
    np.testing.assert_allclose(model.predict_proba(np.full((1, 3), 7.0)), [[0.75, 0.25]])


class StrictDevice(TorchFunctionMode):
    """Stands in for a GPU: refuses a tensor made without a device, and numpy() without cpu() before it."""

    FACTORIES = frozenset(
        getattr(torch, name)
        for name in "tensor as_tensor zeros ones empty full eye arange linspace rand randn".split()  # noqa: SIM905
    )

    def __init__(self):
        super().__init__()
        self.fetched = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert function not in self.FACTORIES or "device" in kwargs, f"{function.__name__} without a device"
        assert function is not torch.Tensor.__array__, "a tensor was used as a numpy array"
        assert function is not torch.Tensor.numpy or args[0] is self.fetched, "numpy() without cpu()"
        if function is not torch.as_tensor:
            assert not any(isinstance(arg, np.ndarray) for arg in args), "a numpy array met a tensor"
        if function is torch.Tensor.cpu:
            self.fetched = args[0]
        return function(*args, **kwargs)


ON_THIS_SOLVER = [name for name, entry in MODELS.items() if not entry.path.startswith(("deep.", "auto."))]


@pytest.mark.parametrize("name", ON_THIS_SOLVER)
@pytest.mark.parametrize("n_features", [150, 5])
def test_every_tensor_is_made_on_the_chosen_device(name, n_features, monkeypatch):
    monkeypatch.setattr(solver, "TALL", 0)
    monkeypatch.setattr(margins, "MANY_ROWS", 0)
    X, y = planted_sources(60, n_features=n_features, complete=0.5)
    model = make_model(name, device="cpu")
    with StrictDevice():
        model.set_params(**{"penalty": 0.5} if "penalty" in model.get_params() else {}).fit(
            X, y
        ).predict_proba(X)


def test_the_stand_in_for_a_gpu_notices():
    with StrictDevice(), pytest.raises(AssertionError, match="zeros without a device"):
        torch.zeros(1)
