"""The sparse models: a nested dfuse study, the group-lasso grid beside skglm, and growth with the cohort."""

import argparse
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from brainbraid.models import BiLevelSelection, DiscriminativeFusion, Split, make_model
from brainbraid.models.folds import Training
from brainbraid.models.planted import planted_networks, planted_sources
from brainbraid.models.proximal.batch import Batch
from brainbraid.models.proximal.solver import Stopping
from brainbraid.models.search import encode_split

COHORTS = {"ad_csf": "diagnosis", "aomic_piop2": "sex"}
FRACTIONS = BiLevelSelection().default_grid()["penalty"][:10]
SCALED = "ridge lasso late dfuse bilevel group-lasso imsf alpha-beta latent-ensemble mkl cca".split()  # noqa: SIM905
ACCURACY = 1e-4  # of the objective
Grid = list[list[np.ndarray]]  # per fold and penalty: the weights, then the intercept


def timed(function: Callable, *arguments: object) -> tuple[float, object]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def dfuse_study(n_edges: int) -> None:
    X, y = planted_networks(124, n_edges=n_edges)
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    seconds, p = timed(
        lambda: cross_val_predict(DiscriminativeFusion(), X, y, cv=folds, method="predict_proba")
    )
    print("| Nested study, 10 x 5 folds, no selection | Seconds | AUC |\n| --- | --- | --- |")
    print(f"| dfuse, 124 x 9 networks x {n_edges} | {seconds:.1f} | {roc_auc_score(y, p[:, 1]):.3f} |")


def read_cohort(folder: Path, target: str) -> tuple[pd.DataFrame, np.ndarray]:
    tables = {path.stem: pd.read_csv(path, sep="\t", index_col=0) for path in sorted(folder.glob("*.tsv"))}
    y = tables.pop("participants")[target].dropna()
    X = pd.concat([table.add_prefix(f"{name}:") for name, table in tables.items()], axis=1)
    people = X.index.intersection(y.index)
    return X.loc[people], y[people].to_numpy()


def strengths(train: Training) -> np.ndarray:
    pulls = train.blocks.split((train.y - train.y.mean()) @ train.blocks.matrix / len(train.y))
    return np.multiply(FRACTIONS, max(np.linalg.norm(pull) / np.sqrt(len(pull)) for pull in pulls))


def objectives(trains: Sequence[Training], grid: Grid) -> np.ndarray:
    values = []
    for train, path in zip(trains, grid, strict=True):
        for strength, w in zip(strengths(train), path, strict=True):
            scores = train.blocks.matrix @ w[:-1] + w[-1]
            penalty = sum(np.sqrt(len(part)) * np.linalg.norm(part) for part in train.blocks.split(w[:-1]))
            values.append((np.logaddexp(0, scores) - train.y * scores).mean() + strength * penalty)
    return np.array(values)


def ours(trains: Sequence[Training], tol: float) -> Grid:
    fits = BiLevelSelection(p=2, q=2)._path(Batch(trains), FRACTIONS, Stopping(tol, 100_000))
    return [[np.append(s["weights_"], s["intercept_"]) for s in path] for path in zip(*fits, strict=True)]


def skglm(trains: Sequence[Training], tol: float) -> Grid:
    """Warm-started proximal Newton. skglm 0.5's other group solver, GroupBCD, diverges on this loss."""
    from skglm.datafits import LogisticGroup
    from skglm.penalties import WeightedGroupL2
    from skglm.solvers import GroupProxNewton

    grid = []
    for train in trains:
        X, y, widths = np.asfortranarray(train.blocks.matrix), 2.0 * train.y - 1, train.blocks.widths
        groups = np.cumsum([0, *widths], dtype=np.int32), np.arange(sum(widths), dtype=np.int32)
        w, scores, path = np.zeros(X.shape[1] + 1), np.zeros(len(y)), []
        for strength in strengths(train):
            solver = GroupProxNewton(tol=tol * strength, fit_intercept=True)
            datafit, penalty = LogisticGroup(*groups), WeightedGroupL2(strength, np.sqrt(widths), *groups)
            w = solver.solve(X, y, datafit, penalty, w.copy(), scores)[0]
            scores = X @ w[:-1] + w[-1]
            path.append(w)
        grid.append(path)
    return grid


def group_lasso_grid(cohorts: dict[str, tuple[pd.DataFrame, np.ndarray]]) -> None:
    """Each solver is timed, after compilation, at its loosest tolerance that is accurate in every fit."""
    contenders = {"brainbraid": ours}
    if find_spec("skglm"):
        contenders["skglm"] = skglm
    else:
        print("\nskglm is absent.")
    print(
        f"\n| Group lasso, 5 folds x {len(FRACTIONS)} penalties | Solver | Seconds | Ratio | Worst excess |"
    )
    print("| --- | --- | --- | --- | --- |")
    for label, (X, y) in cohorts.items():
        splits = [Split(X.iloc[a], y[a], X.iloc[b], y[b]) for a, b in StratifiedKFold(5).split(X, y)]
        trains = [
            encode_split(make_model("ridge", device="cpu"), split, np.unique(y)).train for split in splits
        ]
        best, our_seconds = objectives(trains, ours(trains, 1e-5)), None
        for name, solve in contenders.items():
            solve(trains[:1], 1.0)
            for tol in np.geomspace(0.1, 1e-4, 7):
                seconds, grid = timed(solve, trains, tol)
                if (excess := (objectives(trains, grid) / best - 1).max()) <= ACCURACY:
                    break
            our_seconds = our_seconds or seconds
            shape = f"{label}, {X.shape[0]} x {X.shape[1]}"
            print(
                f"| {shape} | {name} | {seconds:.2f} | {seconds / our_seconds:.1f}x | {excess:.0e} |",
                flush=True,
            )


def growth(names: Sequence[str], n_people: int) -> None:
    print(f"\n| Fit with its own search | {n_people} people, seconds | {10 * n_people} people | Ratio |")
    print("| --- | --- | --- | --- |")
    cohorts = [planted_sources(n, n_features=100, complete=0.7) for n in (n_people, 10 * n_people)]
    for name in names:
        make_model(name).fit(*planted_sources(30))
        few, many = (timed(make_model(name, device="cpu").fit, *cohort)[0] for cohort in cohorts)
        print(f"| {name} | {few:.2f} | {many:.2f} | {many / few:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    folders = {name: arguments.data / "cohorts" / name for name in COHORTS}
    cohorts = {name: read_cohort(path, COHORTS[name]) for name, path in folders.items() if path.is_dir()}
    cohorts["simulated"] = planted_sources(500, n_signal=3, n_noise=6, n_features=200)
    dfuse_study(100 if arguments.quick else 6328)
    group_lasso_grid(dict([next(iter(cohorts.items()))]) if arguments.quick else cohorts)
    growth(SCALED[:2] if arguments.quick else SCALED, 300)


if __name__ == "__main__":
    main()
