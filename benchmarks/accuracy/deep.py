"""The synthetic experiments of Wang 2020, chapters 4 to 6, with default settings, beside its figures."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks.accuracy.cohorts import read_cohort
from brainbraid.models import make_model
from brainbraid.models.deep import generators

# Mean errors of deep IB in Tables 5.1 and 5.3, by noise level and number of extra features.
PAPER_ERRORS = {(0.2, 5): 0.059, (0.6, 5): 0.122, (1.0, 5): 0.158, (1.0, 55): 0.175}


def show(title: str, rows: list[dict[str, object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(rows[0])} |\n|{' --- |' * len(rows[0])}")
    for row in rows:
        print("|", " | ".join(f"{v:.3f}" if isinstance(v, float) else str(v) for v in row.values()), "|")


def interval(differences: Sequence[float]) -> str:
    """The mean of paired differences, with its 95% t interval."""
    half = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    mean = np.mean(differences)
    return f"{mean:+.3f} ({mean - half:+.3f} to {mean + half:+.3f})"


def fit(name: str, X: pd.DataFrame, y: np.ndarray, seed: int, **settings: object):
    return make_model(name, device="cpu", random_state=seed).set_params(**settings).fit(X, y)


def split(X: pd.DataFrame, y: np.ndarray, seed: int) -> list:
    return train_test_split(X, y, test_size=0.2, stratify=y, random_state=seed)


def bottleneck(draws: range, data: Path) -> None:
    rows = []
    for extra in (5, 55):
        for noise in (0.2, 0.6, 1.0):
            errors = []
            for seed in draws:
                X, X_test, y, y_test = split(
                    *generators.bottleneck_cohort(extra=extra, noise=noise, seed=seed), seed
                )
                errors.append({m: 1 - fit(m, X, y, seed).score(X_test, y_test) for m in ("deep-ib", "ridge")})
            table = pd.DataFrame(errors)
            rows.append(
                {"Extra features": extra, "Noise": f"{noise}", "Paper": PAPER_ERRORS.get((noise, extra), "")}
                | table.mean().to_dict()
                | {"deep-ib less ridge": interval(table["deep-ib"] - table["ridge"])}
            )
    show(f"Information bottleneck: test error, {len(draws)} draws", rows)


def against_complete(name: str, cohort: Callable[[int], tuple], draws: range) -> dict[str, object]:
    """Train with 20% of people complete, the others lacking one half of the modalities; test on complete."""
    scores = []
    for seed in draws:
        X, X_test, y, y_test = split(*cohort(seed), seed)
        names = sorted({column.partition(":")[0] for column in X})
        X = generators.hide_modalities(X, 0.2, [names[::2], names[1::2]], seed)
        complete = X.notna().all(axis=1).to_numpy()
        models = {
            "distill": fit("distill", X, y, seed),
            "distill, imitation=0": fit("distill", X, y, seed, imitation=0.0),
            "mdnn, complete people": fit("mdnn", X[complete], y[complete], seed),
            "mdnn, everyone": fit("mdnn", X, y, seed),
        }
        scores.append({key: model.score(X_test, y_test) for key, model in models.items()})
    table = pd.DataFrame(scores)
    gain = interval(table["distill"] - table["mdnn, complete people"])
    return (
        {"Data": name, "Draws": len(draws)} | table.mean().to_dict() | {"distill less mdnn, complete": gain}
    )


def distillation(draws: range, data: Path) -> None:
    rows = [
        against_complete(
            f"Section 6.2.1, {k} classes",
            lambda seed, k=k: generators.distillation_cohort(n_classes=k, seed=seed),
            some,
        )
        for k, some in ((2, draws), (5, draws[: max(2, len(draws) // 2)]))
    ]
    if (data / "cohorts" / "uci_mfeat").is_dir():
        cohort = read_cohort(data, "uci_mfeat")
        rows.append(against_complete("uci_mfeat", lambda _: cohort, draws[: max(2, len(draws) // 4)]))
    else:
        print(f"\nuci_mfeat is not in {data}")
    show("Teacher and student: test accuracy, with 20% of the training people complete", rows)


def pruning(draws: range, data: Path) -> None:
    rows: list[dict[str, object]] = []
    for seed in draws[: max(1, len(draws) // 4)]:
        X, X_test, y, y_test = split(*generators.five_modality_cohort(seed=seed), seed)
        X = generators.hide_modalities(X, 0.4, [["m1", "m3"], ["m2", "m4"], ["m5"]], seed)
        model = fit("distill", X, y, seed)
        roles = model.teachers_.sort_values("modalities").groupby("role").modalities.agg(", ".join)
        rows.append(
            {"Draw": seed, "Kept": roles["teacher"], "Pruned": roles.get("pruned", "")}
            | {"Accuracy": model.score(X_test, y_test)}
        )
    rows.append(
        {"Draw": "Paper", "Kept": "m1, m1+m2, m2, m2+m3, m3", "Pruned": "m1+m3, m4, m5", "Accuracy": ""}
    )
    show("Pruning with five modalities", rows)


def factorization(draws: range, data: Path) -> None:
    results = []
    for seed in draws:
        X, y = generators.factor_cohort(n=1600, seed=seed)
        X, X_test, y, y_test = X[:600], X[600:], y[:600], y[600:]
        gappy = generators.hide_modalities(X, 0.25, [["m1"], ["m2"]], seed)
        complete = gappy.notna().all(axis=1).to_numpy()
        models = {
            "cdmf": fit("cdmf", X, y, seed),
            "cmf": fit("cmf", X, y, seed),
            "shallow": fit("cdmf", X, y, seed, layers=()),
            "everyone": fit("cdmf", gappy, y, seed),
            "complete": fit("cdmf", X[complete], y[complete], seed),
        }
        leading = models["cdmf"].association("m1", "m2").abs().stack().nlargest(6).index
        results.append(
            {key: roc_auc_score(y_test, model.predict_proba(X_test)[:, 1]) for key, model in models.items()}
            | {"pairs": sum((f"m1:f{j}", f"m2:f{j}") in leading for j in range(6))}
        )
    table = pd.DataFrame(results)
    comparisons = {
        "cdmf, against cmf": ("cdmf", "cmf"),
        "cdmf, against itself with layers=()": ("cdmf", "shallow"),
        "cdmf on everyone, against the complete 25%": ("everyone", "complete"),
    }
    show(
        f"Factorization: test AUC with a quadratic link, {len(draws)} draws",
        [
            {"Comparison": name, "First": table[a].mean(), "Second": table[b].mean()}
            | {"Difference": interval(table[a] - table[b])}
            for name, (a, b) in comparisons.items()
        ],
    )
    print(
        f"\nOf 2,400 cross-modal pairs, the top 6 hold on average {table.pairs.mean():.2f} of the 6 planted."
    )


def main() -> None:
    experiments = {run.__name__: run for run in (bottleneck, distillation, pruning, factorization)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true", help="2 draws, not 20")
    parser.add_argument("--only", nargs="+", choices=experiments, default=list(experiments))
    arguments = parser.parse_args()
    for name in arguments.only:
        experiments[name](range(2 if arguments.quick else 20), arguments.data)


if __name__ == "__main__":
    main()
