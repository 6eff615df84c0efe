"""Stability selection beside R glmnet: the same subsamples, the same penalties, one thread each.

skglm, warm-started, is as fast as glmnet on 548 people and half as fast on 124.
"""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import Bench, Cost, Versus, timed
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


def rows(bench: Bench) -> Iterator[Versus]:
    n_subsamples = 4 if bench.quick else 125
    for n_people in (548, 124):
        values, y = connectomes(n_people)
        halves = draw_halves(y, np.arange(n_people), n_subsamples, seed=0)
        cost, supports = ours(values, y, halves)
        theirs, agreement = None, ""
        if peer := glmnet(values.T.astype(np.float64), y, halves, bench.scratch):
            theirs, found = peer
            agreement = f"Jaccard index of the supports {len(supports & found) / len(supports | found):.3f}"
        job = f"Stability selection, one thread: {n_subsamples} halves of {n_people} x {len(values):,}"
        yield Versus(job, cost, "R glmnet", theirs, agreement)


def connectomes(n_people: int) -> tuple[np.ndarray, np.ndarray]:
    """6,328 standardised edges that correlate through their regions, 20 of them weaker in patients."""
    rng = np.random.default_rng(0)
    y = np.arange(n_people) % 2
    regions = 0.4 * rng.standard_normal((113, n_people))
    first, second = np.triu_indices(113, 1)
    edges = regions[first] + regions[second] + rng.standard_normal((len(first), n_people))
    edges[rng.choice(len(first), 20, replace=False)] -= 0.5 * y
    return standardise(edges)[0], y


def ours(values: np.ndarray, y: np.ndarray, halves: np.ndarray) -> tuple[Cost, Supports]:
    positive = np.tile(y == 1, (len(halves), 1))
    lasso_supports(values, halves[:1], positive[:1], RATIOS)  # compiles
    with threadpool_limits(1):
        cost, found = timed(lasso_supports, values, halves, positive, RATIOS)
    return cost, set(map(tuple, found.tolist()))


def glmnet(x: np.ndarray, y: np.ndarray, halves: np.ndarray, folder: Path) -> tuple[Cost, Supports] | None:
    """R times only the fits, so that its start and the files do not count against it."""
    if not shutil.which("Rscript"):
        return None
    penalties = np.outer([np.abs((y[h] - y[h].mean()) @ x[h]).max() / h.sum() for h in halves], RATIOS)
    for file, array in {"x": x, "y": y, "halves": halves, "penalties": penalties}.items():
        array.astype(np.float64).tofile(folder / file)
    (folder / "path.R").write_text(GLMNET)
    (folder / "found").unlink(missing_ok=True)
    command = ["env", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1", "Rscript", "path.R"]
    run = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    if run.returncode == 3:
        return None
    run.check_returncode()
    return Cost(float(run.stdout)), set(map(tuple, np.loadtxt(folder / "found", dtype=int).tolist()))
