"""Ridge and lasso with their five-fold search, beside the faster of scikit-learn and R's glmnet.

The peers are handed the standardised matrix, and only those of our penalties that our search cannot stop
short of: down to the third past the best. Log losses are on 5,000 new people.
"""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss

from benchmarks.sources import correlated_sources
from benchmarks.timing import Bench, Cost, Versus, timed
from brainbraid.models import make_model
from brainbraid.models.blocks import Floats, Ints

GLMNET = """
suppressMessages(library(glmnet))
read <- function(name) readBin(name, "double", file.size(name) / 8)
y <- read("y")
x <- t(matrix(read("x"), ncol = length(y)))
search <- function(rows) cv.glmnet(x[rows, ], y[rows], family = "binomial", alpha = read("l1_ratio"),
  lambda = read("strengths"), foldid = rep_len(rep(1:5, each = 2), length(rows)), standardize = FALSE)
warm <- search(1:50)
seconds <- system.time(fit <- search(seq_along(y)))[["elapsed"]]
cat(seconds, as.numeric(coef(fit, s = "lambda.min")))
"""
Outcome = tuple[Cost, Floats]  # with the intercept, then the weights


def scikit_learn(x: Floats, y: Ints, l1_ratio: float, strengths: Floats) -> Outcome:
    search = LogisticRegressionCV(
        alphas=strengths * len(y),
        l1_ratios=[l1_ratio],
        solver="auto",
        scoring="neg_log_loss",
        max_iter=1000,
        random_state=0,
        use_legacy_attributes=False,
    )
    cost, _ = timed(search.fit, x, y)
    return cost, np.append(search.intercept_, search.coef_)


def glmnet(x: Floats, y: Ints, l1_ratio: float, strengths: Floats, folder: Path) -> Outcome | None:
    if not shutil.which("Rscript") or subprocess.call(["Rscript", "-e", "quit(status = !require(glmnet))"]):
        return None
    for name, array in {"x": x, "y": y, "l1_ratio": l1_ratio, "strengths": strengths}.items():
        np.asarray(array, np.float64).tofile(folder / name)
    (folder / "search.R").write_text(GLMNET)
    seconds, *coef = map(float, subprocess.check_output(["Rscript", "search.R"], cwd=folder).split())
    return Cost(seconds), np.array(coef)


def compare(name: str, n_people: int, n_features: int, scratch: Path) -> Versus:
    X, y = correlated_sources(n_people, n_features=n_features)
    new, truth = correlated_sources(5000, n_features=n_features, seed=1)
    cost, model = timed(make_model(name, device="cpu").fit, X, y)
    x, x_new = (model.encoder_.encode(frame).matrix for frame in (X, new))
    grid, l1_ratio = model.default_grid()["penalty"], float(name == "lasso")
    unit = np.abs((y - y.mean()) @ x).max() if l1_ratio else x.shape[1]
    strengths = np.array(grid[: grid.index(model.settings_["penalty"]) + 4]) * unit / n_people
    job, ours = f"`{name}` with its search, {n_people:,} x {x.shape[1]:,}", model.predict_proba(new)
    peers = {"scikit-learn": scikit_learn(x, y, l1_ratio, strengths)}
    if outcome := glmnet(x, y, l1_ratio, strengths, scratch):
        peers["R glmnet"] = outcome
    peer, (theirs, coef) = min(peers.items(), key=lambda item: item[1][0].seconds)
    losses = log_loss(truth, ours), log_loss(truth, expit(coef[0] + x_new @ coef[1:]))
    return Versus(job, cost, peer, theirs, "Log loss {:.3f} and {:.3f}".format(*losses))


def rows(bench: Bench) -> Iterator[Versus]:
    for name in "ridge", "lasso":
        make_model(name, device="cpu").fit(*correlated_sources(50))  # the first fit loads torch
        for shape in [(200, 20)] if bench.quick else [(500, 100), (500, 2000), (10_000, 100)]:
            yield compare(name, *shape, bench.scratch)
