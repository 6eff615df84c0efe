"""A full search of each deep model on the GPU beside the CPU. It needs only `brainbraid.models`."""

import sys
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.metrics import log_loss
from sklearn.model_selection import RepeatedStratifiedKFold

from benchmarks.timing import Bench, Cost, Versus, timed
from brainbraid.models import Split, make_model, tune
from brainbraid.models.deep.generators import factor_cohort, hide_modalities

MODELS = ("mdnn", "deep-ib", "distill", "cdmf", "dccae")


def search(name: str, device: str, splits: list[Split], **settings: object) -> tuple[Cost, float]:
    """The cost, and the held-out log loss. Results come back to the CPU, so the GPU has finished."""
    cost, tuned = timed(tune, make_model(name, device=device).set_params(**settings), splits)
    return cost, log_loss(np.concatenate([split.y_test for split in splits]), np.vstack(tuned.probabilities))


def rows(bench: Bench) -> Iterator[Versus]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not bench.quick:
        print("The GPU part was not run: torch sees no CUDA device.", file=sys.stderr)
        return
    n_people, repeats, width = (200, 1, 32) if bench.quick else (1000, 2, 128)
    X, y = factor_cohort(n=n_people, widths=(333, 200, 113))
    X = hide_modalities(X, 0.6, [["m2"], ["m3"]])
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0).split(X, y)
    splits = [Split(X.iloc[train], y[train], X.iloc[test], y[test]) for train, test in folds]
    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU, for want of a GPU"
    for name in MODELS[: 1 if bench.quick else None]:
        search(name, device, splits[:1], width=width, max_epochs=1)  # loads the kernels
        (ours, loss), (cpu, cpu_loss) = (search(name, own, splits, width=width) for own in (device, "cpu"))
        yield Versus(
            f"`{name}` search, {n_people:,} people, {len(splits)} folds, on {card}",
            ours,
            f"The CPU, {torch.get_num_threads()} threads",
            cpu,
            f"Log loss {loss:.3f} and {cpu_loss:.3f}",
        )
