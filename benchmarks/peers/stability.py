"""Stability selection beside R glmnet and skglm: the same subsamples, the same penalties, one thread each."""

import argparse
import shutil
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from brainbraid.models.stability import LAMBDA_RATIOS, draw_halves, standardise
from brainbraid.models.stability_solver import lasso_supports

RATIOS = np.array(LAMBDA_RATIOS, np.float32)
Supports = set[tuple[int, ...]]  # of (subsample, step, feature)

GLMNET = """
if (!suppressMessages(require(glmnet, quietly = TRUE))) quit(status = 3)
read <- function(name, columns) matrix(readBin(name, "double", file.size(name) / 8), ncol = columns)
y <- read("y", 1)[, 1]
x <- t(matrix(read("x", 1), ncol = length(y)))
halves <- matrix(read("halves", 1), nrow = length(y)) > 0
penalties <- read("penalties", ncol(halves))
seconds <- 0
for (half in c(1, seq_len(ncol(halves)))) {
  rows <- halves[, half]
  subset <- x[rows, ]
  start <- proc.time()[["elapsed"]]
  fit <- glmnet(subset, y[rows], family = "binomial", lambda = penalties[, half], standardize = FALSE)
  seconds[half] <- proc.time()[["elapsed"]] - start  # the first is run twice, to warm up
  found <- which(as.matrix(fit$beta) != 0, arr.ind = TRUE) - 1
  write.table(cbind(half - 1, found[, 2:1, drop = FALSE]), "found", append = TRUE, FALSE, col.names = FALSE,
              row.names = FALSE)
}
cat(sum(seconds))
"""


def connectomes(n_people: int) -> tuple[np.ndarray, np.ndarray]:
    """6,328 standardised edges that correlate through their regions, 20 of them weaker in patients."""
    rng = np.random.default_rng(0)
    y = np.arange(n_people) % 2
    regions = 0.4 * rng.standard_normal((113, n_people))
    first, second = np.triu_indices(113, 1)
    edges = regions[first] + regions[second] + rng.standard_normal((len(first), n_people))
    edges[rng.choice(len(first), 20, replace=False)] -= 0.5 * y
    return standardise(edges)[0], y


def ours(values: np.ndarray, y: np.ndarray, halves: np.ndarray) -> tuple[float, Supports]:
    positive = np.tile(y == 1, (len(halves), 1))
    lasso_supports(values, halves[:1], positive[:1], RATIOS)
    start = time.perf_counter()
    found = lasso_supports(values, halves, positive, RATIOS)
    return time.perf_counter() - start, set(map(tuple, found.tolist()))


def glmnet(
    x: np.ndarray, y: np.ndarray, halves: np.ndarray, penalties: np.ndarray
) -> tuple[float, Supports] | None:
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, array in {"x": x, "y": y, "halves": halves, "penalties": penalties}.items():
            array.astype(np.float64).tofile(folder / file)
        (folder / "path.R").write_text(GLMNET)
        command = ["env", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1", "Rscript", "path.R"]
        run = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
        if run.returncode == 3:
            return None
        run.check_returncode()
        return float(run.stdout), set(map(tuple, np.loadtxt(folder / "found", dtype=int).tolist()))


def skglm(
    x: np.ndarray, y: np.ndarray, halves: np.ndarray, penalties: np.ndarray
) -> tuple[float, Supports] | None:
    if not find_spec("skglm"):
        return None
    from skglm import SparseLogisticRegression

    seconds, found = np.zeros(len(halves)), set()
    for half in [0, *range(len(halves))]:  # the first is run twice, to compile
        subset, labels = np.asfortranarray(x[halves[half]]), y[halves[half]]
        model = SparseLogisticRegression(warm_start=True)
        start = time.perf_counter()
        path = [model.set_params(alpha=alpha).fit(subset, labels).coef_.copy() for alpha in penalties[half]]
        seconds[half] = time.perf_counter() - start
        found |= {(half, step, feature) for step, feature in np.argwhere(np.vstack(path)).tolist()}
    return seconds.sum(), found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="not needed: the cohorts are simulated")
    parser.add_argument("--quick", action="store_true")
    n_subsamples = 10 if parser.parse_args().quick else 125
    print(f"Stability selection: {n_subsamples} halves, {len(RATIOS)} penalties, one thread, compiled\n")
    print("| People x edges | Solver | ms per path | Times ours | Jaccard index with ours |")
    print("| --- | --- | --- | --- | --- |")
    for n_people in (548, 124):
        values, y = connectomes(n_people)
        halves = draw_halves(y, np.arange(n_people), n_subsamples, seed=0)
        x = values.T.astype(np.float64)
        penalties = np.outer([np.abs((y[h] - y[h].mean()) @ x[h]).max() / h.sum() for h in halves], RATIOS)
        with threadpool_limits(1):
            seconds, supports = ours(values, y, halves)
            peers = {peer.__name__: peer(x, y, halves, penalties) for peer in (glmnet, skglm)}
        size = f"{n_people} x {len(values):,}"
        print(f"| {size} | brainbraid | {1e3 * seconds / n_subsamples:.2f} | | |")
        for name, result in peers.items():
            if result is None:
                print(f"| {size} | {name} | not installed | | |")
                continue
            time_taken, theirs = result
            print(
                f"| {size} | {name} | {1e3 * time_taken / n_subsamples:.1f} | {time_taken / seconds:.0f} "
                f"| {len(supports & theirs) / len(supports | theirs):.3f} |"
            )


if __name__ == "__main__":
    main()
