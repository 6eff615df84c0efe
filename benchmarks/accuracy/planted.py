"""How well the sparse models, at their default settings, recover a planted truth."""

import argparse

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from brainbraid.models import make_model
from brainbraid.models.base import FusionClassifier
from brainbraid.models.planted import INFORMATIVE_NETWORKS, planted_networks, planted_sources

Figures = dict[str, float]
TEST_SEED = 10_000


def auc(model: FusionClassifier, X: pd.DataFrame, y: np.ndarray) -> float:
    return float(roc_auc_score(y, model.predict_proba(X)[:, 1]))


def networks(seed: int) -> Figures:
    """124 people, nine networks of 6,328 edges; ten edges differ in two of them."""
    train, test = planted_networks(124, seed=seed), planted_networks(300, seed=TEST_SEED + seed)
    models = {name: make_model(name).fit(*train) for name in ("dfuse", "lasso", "network-mean")}
    tau = models["dfuse"].tau_[list(INFORMATIVE_NETWORKS)]
    figures = {"dfuse: tau on the informative networks": tau.sum(), "dfuse: tau on the lesser one": tau.min()}
    return figures | {f"{name}: AUC": auc(model, *test) for name, model in models.items()}


def noise_source(seed: int, **signal: float) -> Figures:
    """300 people, one source of noise, and two in which 4 of 30 features differ."""
    train, figures = planted_sources(300, seed=seed, **signal), {}
    for name in "bilevel", "alpha-beta", "sparse-group-lasso", "group-lasso", "group-max", "mkl":
        shares = make_model(name).fit(*train).modality_importances_
        figures[f"{name}: the noise, and only the noise, is zero"] = list(shares.index[shares == 0]) == [
            "noise0"
        ]
        figures[f"{name}: the noise's importance"] = shares["noise0"]
    return figures


def diffuse_signal(seed: int) -> Figures:
    """300 people, one source of noise, and two in which all 30 features differ a little."""
    return noise_source(seed, n_planted=30, effect=0.25)


def regions(seed: int) -> Figures:
    """300 people, two modalities on 113 regions; the same six differ in both."""
    train, test = (
        planted_sources(n, n_noise=0, n_features=113, n_planted=6, seed=own)
        for n, own in ((300, seed), (2000, TEST_SEED + seed))
    )
    ensemble, single = (make_model(name).fit(*train) for name in ("latent-ensemble", "latent-single"))
    selected = ensemble.coef_.to_numpy().reshape(2, 113) != 0
    return {
        "planted regions selected in both modalities, of 6": selected[:, :6].all(axis=0).sum(),
        "planted regions among the first 6": (ensemble.ranked_regions().index[:6] < "f0006").sum(),
        "other regions selected, of 107": selected[:, 6:].any(axis=0).sum(),
        "diversity of the classifiers": ensemble.diversity_,
        "AUC of the ensemble less that of one classifier": auc(ensemble, *test) - auc(single, *test),
    }


def incomplete(seed: int) -> Figures:
    """300 people, three informative sources; 30% have all three, in training and in testing."""
    (X, y), test = (
        planted_sources(n, n_signal=3, n_noise=0, complete=0.3, seed=own)
        for n, own in ((300, seed), (2000, TEST_SEED + seed))
    )
    complete = X.notna().all(axis=1)
    baseline = auc(make_model("lasso").fit(X[complete], y[complete]), *test)
    models = {name: make_model(name) for name in ("imsf", "alpha-beta", "lasso")}
    models["imsf, overlap=False"] = make_model("imsf").set_params(overlap=False)
    gains = {f"{name}: gain in AUC": auc(model.fit(X, y), *test) - baseline for name, model in models.items()}
    return {"lasso on the complete people: AUC": baseline} | gains


def main() -> None:
    experiments = {
        experiment.__name__: experiment
        for experiment in (networks, noise_source, diffuse_signal, regions, incomplete)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", nargs="+", choices=experiments, default=list(experiments))
    parser.add_argument("--data", help="not used: the data are simulated")
    parser.add_argument("--quick", action="store_true", help="two draws instead of ten")
    arguments = parser.parse_args()
    for name in arguments.experiments:
        draws = pd.DataFrame(map(experiments[name], range(2 if arguments.quick else 10)), dtype=float)
        print(f"\n{experiments[name].__doc__} {len(draws)} draws.\n")
        print("| | Mean | Lowest | Highest |\n| --- | --- | --- | --- |")
        for figure, values in draws.items():
            print(f"| {figure} | {values.mean():.3f} | {values.min():.3f} | {values.max():.3f} |", flush=True)


if __name__ == "__main__":
    main()
