"""A group-lasso grid of five folds and ten penalties, beside skglm.

Each solver is timed, after compilation, at its loosest tolerance that is accurate in every fit.
"""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec

import numpy as np
from sklearn.model_selection import StratifiedKFold

from benchmarks.accuracy.cohorts import read_cohort
from benchmarks.timing import Bench, Cost, Versus, timed
from brainbraid.models import BiLevelSelection, Split, make_model
from brainbraid.models.folds import Training
from brainbraid.models.planted import planted_sources
from brainbraid.models.proximal.batch import Batch
from brainbraid.models.proximal.solver import Stopping
from brainbraid.models.search import encode_split

FRACTIONS = BiLevelSelection().default_grid()["penalty"][:10]
ACCURACY = 1e-4  # of the objective
Grid = list[list[np.ndarray]]  # per fold and penalty: the weights, then the intercept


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


def accurate(solve: Callable[..., Grid], trains: Sequence[Training], best: np.ndarray) -> tuple[Cost, float]:
    """The cost, and the most by which an objective exceeds the best."""
    solve(trains[:1], 1.0)
    for tol in np.geomspace(0.1, 1e-4, 7):
        cost, grid = timed(solve, trains, tol)
        if (excess := (objectives(trains, grid) / best - 1).max()) <= ACCURACY:
            break
    return cost, excess


def rows(bench: Bench) -> Iterator[Versus]:
    cohorts = [
        read_cohort(bench.data, "ad_csf"),
        planted_sources(500, n_signal=3, n_noise=6, n_features=200),
    ]
    for X, y in cohorts[: 1 if bench.quick else None]:
        splits = [Split(X.iloc[a], y[a], X.iloc[b], y[b]) for a, b in StratifiedKFold(5).split(X, y)]
        trains = [
            encode_split(make_model("ridge", device="cpu"), split, np.unique(y)).train for split in splits
        ]
        best = objectives(trains, ours(trains, 1e-5))
        cost, excess = accurate(ours, trains, best)
        theirs, their_excess = accurate(skglm, trains, best) if find_spec("skglm") else (None, np.nan)
        job = f"Group lasso, 5 folds x {len(FRACTIONS)} penalties, {len(X)} x {X.shape[1]:,}"
        yield Versus(job, cost, "skglm", theirs, f"Within {excess:.0e} and {their_excess:.0e} of the optimum")
