"""Deep CCA beside cca-zoo's, and each deep model's stacked search beside the same fits one by one."""

import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import torch
from sklearn.cross_decomposition import CCA

from benchmarks.accuracy.cohorts import read_cohort
from benchmarks.accuracy.deep import fit, split
from benchmarks.timing import Bench, Cost, Versus, timed
from brainbraid.models import make_model
from brainbraid.models.deep.stack import one_thread

VIEWS = ("fou", "kar")  # Fourier and Karhunen-Loeve coefficients
SEARCHED = ("mdnn", "deep-ib", "distill", "teacher-features", "dcca", "dccae", "sae")


def rows(bench: Bench) -> Iterator[Versus]:
    with one_thread():
        yield from canonical(bench)
        yield stacking(bench)


def stacking(bench: Bench) -> Versus:
    X, y = read_cohort(bench.data, "ad_csf")
    seconds, difference = [], 0.0
    for name in SEARCHED[: 1 if bench.quick else None]:
        short = {"precision": "float64", "max_epochs": 3}
        together, alone = (fit(name, X, y, 0, max_stack=size, **short).predict_proba(X) for size in (None, 1))
        difference = max(difference, np.abs(together - alone).max())
        seconds.append([timed(fit, name, X, y, 0, max_stack=size)[0].seconds for size in (None, 1)])
    stacked, single = np.transpose(seconds)
    return Versus(
        f"Default searches of {len(seconds)} deep models, {len(y)} people, one thread",
        Cost(stacked.sum()),
        "The same fits one by one",
        Cost(single.sum()),
        f"In float64 they differ by {difference:.1g}; the least gain is {min(single / stacked):.1f}",
    )


def held_out_correlation(train: list[np.ndarray], test: list[np.ndarray]) -> float:
    """The sum of the test correlations of a linear CCA that was fitted to the training codes."""
    left, right = CCA(train[0].shape[1], max_iter=5000).fit(*train).transform(*test)
    return float(sum(np.corrcoef(a, b)[0, 1] for a, b in zip(left.T, right.T, strict=True)))


def our_dcca(
    X: pd.DataFrame, y: np.ndarray, X_test: pd.DataFrame, seed: int, **settings: int
) -> tuple[float, float]:
    """The whole fit is timed, with the classifier on the codes, which the peer does not have."""
    cost, model = timed(fit, "dcca", X, y, seed, n_members=1, input_noise=0.2, **settings)
    codes = (np.hsplit(model.transform(rows).to_numpy(), 2) for rows in (X, X_test))
    return cost.seconds, held_out_correlation(*codes)


def zoo_dcca(
    X: pd.DataFrame, y: np.ndarray, X_test: pd.DataFrame, seed: int, rate: float
) -> tuple[float, float]:
    """The same encoders, batch size, held-out share and patience as ours."""
    from cca_zoo.deep import DCCA, MultiviewDataset
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import EarlyStopping
    from torch.utils.data import DataLoader

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    ours = make_model("dcca")
    train, test = (
        [
            ((rows - X.mean()) / X.std()).filter(like=f"{view}:").to_numpy(np.float32, copy=True)
            for view in VIEWS
        ]
        for rows in (X, X_test)
    )
    torch.manual_seed(seed)
    encoders = [
        torch.nn.Sequential(
            torch.nn.Linear(view.shape[1], ours.width),
            torch.nn.ReLU(),
            torch.nn.Linear(ours.width, ours.n_components),
        )
        for view in train
    ]
    model, held = DCCA(ours.n_components, encoders, learning_rate=rate), len(X) // 5
    batches = DataLoader(MultiviewDataset([view[held:] for view in train]), 2 * ours.batch_size, shuffle=True)
    held_out = DataLoader(MultiviewDataset([view[:held] for view in train]), held)
    trainer = partial(
        Trainer,
        accelerator="cpu",
        max_epochs=200,
        callbacks=[
            EarlyStopping("val/objective", min_delta=1e-3 * ours.n_components, patience=ours.patience)
        ],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(action="ignore"):
        seconds = timed(trainer().fit, model, batches, held_out)[0].seconds
    codes = ([z.detach().numpy() for z in model(list(map(torch.tensor, views)))] for views in (train, test))
    return seconds, held_out_correlation(*codes)


def canonical(bench: Bench) -> Iterator[Versus]:
    """Ours until it stops by itself, and for the fewest epochs that reach the peer's correlation."""
    X, y = read_cohort(bench.data, "uci_mfeat")
    X = X.loc[:, X.columns.str.startswith(VIEWS)]
    draws = [(seed, *split(X, y, seed)) for seed in range(1 if bench.quick else 5)]

    def score(runner: Callable[..., tuple[float, float]]) -> tuple[float, Cost]:
        results = [runner(train, labels, test, seed) for seed, train, test, labels, _ in draws]
        seconds, correlations = np.transpose(results)
        return correlations.mean(), Cost(np.median(seconds))

    job = f"One `dcca` network, two views of {len(y):,} digits, one thread"
    ours, cost = score(our_dcca)
    if not (find_spec("cca_zoo") and find_spec("lightning")):
        yield Versus(job, cost, "cca-zoo", None)
        return
    theirs, their_cost = max((score(partial(zoo_dcca, rate=r)) for r in (0.001, 0.01)), key=lambda s: s[0])
    results = "Held-out sum of ten correlations {:.2f} and {:.2f}".format
    yield Versus(job, cost, "cca-zoo", their_cost, results(ours, theirs))
    for epochs in range(2, 62, 2):
        ours, cost = score(partial(our_dcca, max_epochs=epochs))
        if ours >= theirs:
            break
    job = f"The same, until it reaches the peer's correlation: {epochs} epochs"
    yield Versus(job, cost, "cca-zoo", their_cost, results(ours, theirs))
