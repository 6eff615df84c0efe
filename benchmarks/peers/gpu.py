"""A full search of each deep model on the GPU and on the CPU. It needs only `brainbraid.models`."""

import argparse
import time

import numpy as np
import torch
from sklearn.metrics import log_loss
from sklearn.model_selection import RepeatedStratifiedKFold

from brainbraid.models import Split, make_model, tune
from brainbraid.models.deep.generators import factor_cohort, hide_modalities

MODELS = ("mdnn", "deep-ib", "distill", "cdmf", "dccae")


def search(name: str, device: str, splits: list[Split], **settings: object) -> tuple[float, float]:
    """Seconds, and the held-out log loss. Results come back to the CPU, so the GPU has finished."""
    model = make_model(name, device=device).set_params(**settings)
    start = time.perf_counter()
    tuned = tune(model, splits)
    seconds = time.perf_counter() - start
    return seconds, log_loss(
        np.concatenate([split.y_test for split in splits]), np.vstack(tuned.probabilities)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed: the cohort is simulated")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("GPU benchmark not run: torch sees no CUDA device.")
        return

    n_people, repeats, width = (200, 1, 32) if arguments.quick else (1000, 2, 128)
    X, y = factor_cohort(n=n_people, widths=(333, 200, 113))
    X = hide_modalities(X, 0.6, [["m2"], ["m3"]])
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0).split(X, y)
    splits = [Split(X.iloc[train], y[train], X.iloc[test], y[test]) for train, test in folds]
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "the CPU again"
    print(f"{n_people} people, {len(splits)} folds; {torch.get_num_threads()} threads; {card}\n")
    print("| Model | CPU, s | Device, s | Ratio | CPU log loss | Device log loss |\n" + "| --- " * 6 + "|")
    for name in MODELS[:1] if arguments.quick else MODELS:
        search(name, arguments.device, splits[:1], width=width, max_epochs=1)  # loads the kernels
        (cpu, cpu_loss), (gpu, gpu_loss) = (
            search(name, d, splits, width=width) for d in ("cpu", arguments.device)
        )
        print(
            f"| {name} | {cpu:.1f} | {gpu:.1f} | {cpu / gpu:.1f} | {cpu_loss:.3f} | {gpu_loss:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
