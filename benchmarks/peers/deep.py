"""Speed of the deep models: stacked against one by one, CDMF at the paper's size, and DCCA beside cca-zoo."""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.cross_decomposition import CCA

from benchmarks.accuracy.deep import fit, read_cohort, show, split
from brainbraid.models import make_model
from brainbraid.models.deep.generators import factor_cohort
from brainbraid.models.deep.stack import one_thread

VIEWS = ("fou", "kar")  # Fourier and Karhunen-Loeve coefficients


def timed(work: Callable[[], object]) -> tuple[float, object]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def stacking(data: Path, quick: bool) -> None:
    X, y = read_cohort(data, "ad_csf", "diagnosis")
    rows = []
    for name in (
        ("mdnn",) if quick else ("mdnn", "deep-ib", "distill", "teacher-features", "dcca", "dccae", "sae")
    ):
        fit(name, X, y, 0, max_epochs=1)
        with one_thread():
            stacked, single = (timed(partial(fit, name, X, y, 0, max_stack=size))[0] for size in (None, 1))
        short = {"precision": "float64", "max_epochs": 3}
        together, alone = (fit(name, X, y, 0, max_stack=size, **short).predict_proba(X) for size in (None, 1))
        rows.append(
            {
                "Model": name,
                "Stacked, s": stacked,
                "One by one, s": single,
                "Ratio": f"{single / stacked:.1f}",
            }
            | {"Difference in probability, float64": f"{np.abs(together - alone).max():.0e}"}
        )
    show("A default search and fit on ad_csf (3 settings x 5 folds x 5 members), one thread", rows)


def factorization(quick: bool) -> None:
    X, y = factor_cohort(n=770, widths=(333, 6328, 600))
    sizes = {"default (24 factors)": {}, "the paper's (162, then 90)": {"layers": (162,), "n_components": 90}}
    show(
        f"cdmf, 5 members: 770 people x (333 + 6,328 + 600) features, {torch.get_num_threads()} threads",
        [
            {"Size": name, "Seconds": timed(partial(fit, "cdmf", X, y, 0, **settings))[0]}
            for name, settings in list(sizes.items())[: 1 if quick else 2]
        ],
    )


def held_out_correlation(train: list[np.ndarray], test: list[np.ndarray]) -> float:
    """The sum of the test correlations of a linear CCA that was fitted to the training codes."""
    left, right = CCA(train[0].shape[1], max_iter=5000).fit(*train).transform(*test)
    return float(sum(np.corrcoef(a, b)[0, 1] for a, b in zip(left.T, right.T, strict=True)))


def our_dcca(
    X: pd.DataFrame, y: np.ndarray, X_test: pd.DataFrame, seed: int, members: int
) -> tuple[float, float]:
    seconds, model = timed(partial(fit, "dcca", X, y, seed, n_members=members, input_noise=0.2))
    first_member = (model.transform(rows).to_numpy()[:, : 2 * model.n_components] for rows in (X, X_test))
    return seconds, held_out_correlation(*(np.hsplit(codes, 2) for codes in first_member))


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
    trainer = Trainer(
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
        seconds = timed(partial(trainer.fit, model, batches, held_out))[0]
    codes = ([z.detach().numpy() for z in model(list(map(torch.tensor, views)))] for views in (train, test))
    return seconds, held_out_correlation(*codes)


def canonical(data: Path, quick: bool) -> None:
    X, y = read_cohort(data, "uci_mfeat", "digit")
    X = X.loc[:, X.columns.str.startswith(VIEWS)]
    runners = {
        "dcca, one network and its classifier": partial(our_dcca, members=1),
        "dcca, the default five (correlation of the first)": partial(our_dcca, members=5),
    }
    if find_spec("cca_zoo") and find_spec("lightning"):
        runners |= {f"cca-zoo, learning rate {rate}": partial(zoo_dcca, rate=rate) for rate in (0.001, 0.01)}
    else:
        print("\ncca-zoo[deep] is not installed")
    rows, draws = [], range(1 if quick else 5)
    with one_thread():
        for name, runner in runners.items():
            results = []
            for seed in draws:
                X_train, X_test, y_train, _ = split(X, y, seed)
                results.append(runner(X_train, y_train, X_test, seed))
            seconds, correlations = np.transpose(results)
            rows.append({"": name, "Median seconds": np.median(seconds), "Correlation": correlations.mean()})
    show(
        f"Held-out sum of 10 canonical correlations, two views of uci_mfeat, {len(draws)} splits, one thread",
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    factorization(arguments.quick)
    if not (arguments.data / "cohorts").is_dir():
        print(f"\nThe other comparisons need the cohorts, which are not in {arguments.data}")
        return
    stacking(arguments.data, arguments.quick)
    canonical(arguments.data, arguments.quick)


if __name__ == "__main__":
    main()
