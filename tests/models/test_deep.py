"""What is particular to the deep models. They meet the common contract in test_contract.py."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import subspace_angles
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold

from brainbraid.models import MODELS, Split, load_model, make_model, save_model, tune
from brainbraid.models.deep import generators, stack
from brainbraid.models.deep.autoencoders import squared_correlation
from brainbraid.models.deep.bottleneck import divergence_from_prior
from brainbraid.models.deep.distillation import StudentNetwork
from brainbraid.models.deep.factorization import svd_start
from brainbraid.models.deep.mdnn import BranchedNetwork
from brainbraid.models.deep.network import Batch, Noise, Targets
from brainbraid.models.deep.presence import presence_offsets
from brainbraid.models.deep.stack import Member, Schedule, train
from brainbraid.models.folds import Training
from brainbraid.models.registry import ESTIMATORS

DEEP = [name for name, entry in MODELS.items() if ESTIMATORS[entry.estimator].startswith("deep.")]


def model(name, **settings):
    return make_model(name, device="cpu").set_params(**{"input_noise": 0.2} | settings)


def gappy(n=120, widths=(8, 10)):
    X, y = generators.factor_cohort(n=n, widths=widths, curved=False)
    return generators.hide_modalities(X, 0.5, [["m1"], ["m2"]]), y


@pytest.fixture
def small_problem():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 7))
    y = (x[:, 0] + rng.standard_normal(60) > 0).astype(np.intp)
    member = Member(
        x, np.ones((60, 2), bool), y, np.arange(40), np.arange(40, 60), (0,), np.zeros(2), np.zeros((60, 2))
    )
    return BranchedNetwork([3, 4], 2, 6), member, Schedule(0.01, 0.1, 64, 1, 2, None, "float64", "cpu", 0)


def test_an_epoch_is_averaged_adamw(small_problem):
    network, member, schedule = small_problem
    flat = torch.tensor(network.initial(np.random.default_rng(member.seed), {}))[None].requires_grad_()
    optimiser = torch.optim.AdamW([flat], lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)
    batch = Batch(torch.tensor(member.x[None, :40]), torch.ones(1, 40, 2), torch.zeros(1, 40))
    path = []
    for _ in range(5):
        optimiser.zero_grad()
        logits = network.forward(network.unpack(flat), batch).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(member.y[:40])).backward()
        optimiser.step()
        path.append(flat.detach().numpy()[0].copy())
    expected = np.average(path, axis=0, weights=0.9 ** np.arange(5)[::-1])
    np.testing.assert_allclose(train(network, [member], schedule)[0], expected, atol=2e-4)  # eps differs


def test_members_that_stop_at_different_times_get_the_weights_they_would_alone(small_problem):
    network, member, schedule = small_problem
    members = [replace(member, seed=(i,), input_noise=0.3 * i, held=member.held[i:]) for i in range(4)]
    members.append(replace(member, x=member.x[::-1].copy()))
    schedule = replace(schedule, max_epochs=40, batch_size=16)
    together = train(network, members, schedule)
    np.testing.assert_allclose(together, train(network, members, replace(schedule, max_stack=1)), atol=1e-9)
    short = train(network, members, replace(schedule, max_epochs=3))
    stopped = [np.array_equal(a, b) for a, b in zip(short, together, strict=True)]
    assert any(stopped)
    assert not all(stopped)


@pytest.mark.parametrize("name", DEEP)
def test_a_stacked_search_equals_its_fits_one_by_one(name):
    X, y = gappy()
    sets = []
    for rows in (slice(100), slice(10, None)):
        fitted = model(name, max_epochs=1, n_members=1).fit(X[rows], y[rows])
        sets.append(Training.of(fitted.encoder_.encode(X[rows]), y[rows], 2, None, "cpu", 0))
    logits = []
    for size in (None, 1):
        search = model(name, precision="float64", max_epochs=2, n_members=2, max_stack=size)
        states = search._train_all(sets, [{"input_noise": 0.1}, {"input_noise": 1.0}])
        logits.append([search._mean_logits(state, sets[0].blocks) for row in states for state in row])
    np.testing.assert_allclose(*logits, atol=1e-8)
    assert np.abs(logits[0][0] - logits[0][1]).max() > 1e-3


def test_results_do_not_depend_on_threads(monkeypatch):
    monkeypatch.setattr(stack, "_CPU_BYTES", 2**19)  # several stacks
    X, y = gappy(widths=(8, 100))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(model("cdmf", max_epochs=3).fit(X, y).predict_proba(X))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(*results)


def test_members_hold_out_whole_people_and_between_them_everyone():
    X, y = gappy()
    people = np.arange(120) // 3
    fitted = model("mdnn", max_epochs=1).fit(X, y[people], people)
    members = fitted._members(
        Training.of(fitted.encoder_.encode(X), y[people], 2, people, "cpu", 0), [None] * 2
    )
    assert not any(set(people[member.train]) & set(people[member.held]) for member in members)
    assert sorted(np.concatenate([member.held for member in members])) == list(range(120))


@pytest.mark.parametrize("name", DEEP)
def test_transform_represents_each_row_alone(name):
    X, y = gappy()
    X.index += 500
    fitted = model(name, max_epochs=2, n_members=2).fit(X, y)
    X.iloc[0] = np.nan
    joint = fitted.transform(X)
    assert np.isfinite(joint).all(axis=None)
    assert len(joint.drop_duplicates()) == len(X)
    pd.testing.assert_frame_equal(fitted.transform(X[3:4]), joint[3:4])


@pytest.mark.parametrize("name", DEEP)
def test_four_people_and_a_constant_modality(name):
    X = pd.DataFrame({"a:x": [0.0, 1, 0.1, 1.1], "b:x": 3.0, "c:x": [1, np.nan, np.nan, np.nan]})
    fitted = make_model(name, device="cpu").set_params(max_epochs=2, n_members=2).fit(X, [0, 1, 0, 1])
    assert np.isfinite(fitted.predict_proba(X)).all()
    assert fitted.feature_importances_["b:x"] == 0


def test_a_block_wider_than_the_cohort_is_learned_in_its_span(tmp_path):
    X, y = generators.factor_cohort(n=300, widths=(8, 900), curved=False)
    X = X.filter(like="m2:")
    save_model(model("mdnn").fit(X[:100], y[:100]), tmp_path)
    fitted = load_model(tmp_path)
    assert fitted.state_["widths"] == [128]
    assert fitted.score(X[100:], y[100:]) > 0.8
    assert fitted.feature_importances_[7::2].mean() > 1.3 * fitted.feature_importances_[6::2].mean()


def test_offsets_are_the_class_shares_of_each_common_pattern():
    present = np.repeat([[1, 1], [1, 0], [0, 1]], 100, axis=0).astype(bool)
    counts = np.array([[70, 20, 10], [10, 30, 60], [50, 50, 0]])
    y = np.concatenate([np.repeat(np.arange(3), row) for row in counts])
    log_prior = np.log([0.5, 0.3, 0.2])
    shares = np.exp(presence_offsets(present, y, np.ones(300, bool), log_prior) + log_prior)[::100]
    np.testing.assert_allclose(shares, counts / 100, atol=1e-3)
    assert shares[2, 2] < 1e-15


def test_a_search_tames_the_confidence_of_features_that_were_selected_by_chance():
    rng = np.random.default_rng(0)
    X, y = generators.as_modalities([rng.standard_normal((440, 2000))]), np.arange(440) % 2

    def selected(rows):
        return X.iloc[:, np.argsort(-np.abs((y[rows] - 0.5) @ X.to_numpy()[rows]))[:20]]

    splits = []
    for kept, held in StratifiedKFold(5).split(X[:40], y[:40]):
        splits.append(Split(selected(kept).iloc[kept], y[kept], selected(kept).iloc[held], y[held]))
    own = selected(np.arange(40))
    raw, tuned = (m.fit(own[:40], y[:40]) for m in (model("mdnn"), tune(model("mdnn"), splits).model))
    assert brier_score_loss(y[40:], raw.predict_proba(own[40:])[:, 1]) > 0.35
    assert brier_score_loss(y[40:], tuned.predict_proba(own[40:])[:, 1]) < 0.28


def test_bottleneck_divergence_matches_torch():
    mean, log_variance = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    code = torch.distributions.Normal(mean, (log_variance / 2).exp())
    expected = torch.distributions.kl_divergence(code, torch.distributions.Normal(0.0, 1.0)).sum(dim=1)
    torch.testing.assert_close(divergence_from_prior(mean, log_variance), expected)


def test_bottleneck_learns_the_papers_task_until_information_costs_too_much():
    X, y = generators.bottleneck_cohort(per_class=1000, noise=0.6)
    usual, dear = (model("deep-ib", beta=beta).fit(X[:800], y[:800]) for beta in (0.003, 10))
    assert 1 - usual.score(X[800:], y[800:]) < 0.122
    assert dear.predict_proba(X[800:])[:, 1].std() < 0.3 * usual.predict_proba(X[800:])[:, 1].std()


def test_student_loss_has_the_gradient_of_hintons():
    rng, network = np.random.default_rng(0), StudentNetwork([4], 3, 5, imitation=0.7, temperature=3.0)
    flat = torch.tensor(network.initial(rng, {}))[None].requires_grad_()
    x, y = torch.tensor(rng.standard_normal((1, 9, 4))), torch.arange(9)[None] % 3
    teachers = torch.tensor(rng.dirichlet(np.ones(3), (2, 9)))
    batch = Batch(x, torch.ones(1, 9, 1), y * 0, Noise(0))
    ours = network.loss(
        network.unpack(flat),
        batch,
        Targets(y, torch.tensor(1 / 9), torch.zeros(3), teachers.mean(0)[None], x),
    )
    logits, functional = network.forward(network.unpack(flat), batch).logits[0], torch.nn.functional
    divergences = [functional.kl_div((logits / 3).log_softmax(1), t, reduction="batchmean") for t in teachers]
    theirs = functional.cross_entropy(logits, y[0]) + 0.7 * 9 * sum(divergences) / 2
    torch.testing.assert_close(torch.autograd.grad(ours, flat), torch.autograd.grad(theirs, flat))


def test_distill_gains_from_incomplete_people():
    X, y = generators.distillation_cohort(per_class=700, n_classes=3)
    hidden = generators.hide_modalities(X[:900], 0.2, [["m1"], ["m2"]])
    complete = hidden.dropna().index
    student, plain = model("distill").fit(hidden, y[:900]), model("mdnn").fit(X.loc[complete], y[complete])
    assert student.score(X[900:], y[900:]) > plain.score(X[900:], y[900:]) + 0.02


def test_distill_prunes_weak_teachers_but_still_scores_people_who_have_only_those():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 2
    X = generators.as_modalities([rng.standard_normal((400, 3)) + d * y[:, None] for d in (1, 1, 0.4, 0)])
    fitted = model("distill").fit(X, y)
    assert fitted.teachers_.groupby("role").modalities.agg(set).to_dict() == {
        "teacher": {"m1", "m2", "m1+m2"},
        "pruned": {"m3", "m4"},
        "student": {"m1+m2+m3+m4"},
    }
    assert roc_auc_score(y, fitted.predict_proba(X.filter(like="m3:"))[:, 1]) > 0.62


def test_factors_are_the_ridge_solution_on_the_observed_blocks():
    X, y = gappy()
    fitted = model("cdmf", n_members=1, max_epochs=2, n_components=4, layers=(7, 5), alpha={"m2": 3.0}).fit(
        X, y
    )
    network, blocks = fitted._fitted_network(fitted.state_), fitted.encoder_.encode(X)
    w = network.unpack(torch.tensor(fitted.state_["weights"]).double())
    loadings = np.hstack([network.loadings(w, m)[0].numpy() for m in range(2)])
    for x, present, factors in zip(
        blocks.matrix, blocks.present, fitted.transform(X).to_numpy(), strict=True
    ):
        weighted = loadings * np.repeat(present * [1 / 8, 3 / 10], [8, 10])
        expected = np.linalg.solve(weighted @ loadings.T + fitted.ridge * np.eye(4), weighted @ x)
        np.testing.assert_allclose(factors, expected, atol=1e-9)


@pytest.mark.parametrize("layers", [(), (6,), (8, 6)])
def test_the_svd_start_factorises_low_rank_data(layers):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((50, 3))
    X = generators.as_modalities([factors @ rng.standard_normal((3, width)) for width in (5, 30)])
    fitted = model("cmf", layers=layers, n_components=4, max_epochs=1, n_members=1).fit(X, factors[:, 0] > 0)
    network, blocks = fitted._fitted_network(fitted.state_), fitted.encoder_.encode(X)
    w = {name: torch.tensor(a) for name, a in svd_start(blocks, [1, 1], [*layers, 4]).items()}
    loadings = np.hstack([network.loadings(w, m).numpy() for m in range(2)])
    np.testing.assert_allclose(loadings.T @ loadings, np.corrcoef(blocks.matrix.T), atol=1e-6)


def test_cdmf_follows_a_quadratic_link_and_finds_the_planted_pairs():
    X, y = generators.factor_cohort(n=1200)
    deep, shallow = (make_model(name, device="cpu").fit(X[:600], y[:600]) for name in ("cdmf", "cmf"))
    assert deep.score(X[600:], y[600:]) > shallow.score(X[600:], y[600:]) + 0.05
    leading = deep.association("m1", "m2").stack().nlargest(6).index
    assert set(leading) == {(f"m1:f{j}", f"m2:f{j}") for j in range(6)}


def test_correlation_matches_principal_angles_and_ignores_absent_rows():
    rng = np.random.default_rng(0)
    codes = 10 * (rng.standard_normal((2, 50, 3)) + rng.standard_normal((50, 1)))
    share = torch.tensor(np.arange(50) < 40).double().expand(1, 2, 50)[..., None]
    angles = subspace_angles(*(codes[:, :40] - codes[:, :40].mean(axis=1, keepdims=True)))
    ours = squared_correlation(torch.tensor(codes[None]), share).item()
    assert ours == pytest.approx(np.mean(np.cos(angles) ** 2), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mdnn", {"width": 0}),
        ("mdnn", {"precision": "half"}),
        ("mdnn", {"learning_rate": 1e30}),
        ("deep-ib", {"beta": -1}),
        ("distill", {"temperature": 0}),
        ("cdmf", {"activation": "relu"}),
        ("cdmf", {"alpha": {"mri": 1.0}}),
    ],
)
def test_bad_settings_are_named(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        model(name, **settings).fit(*gappy())
