"""Nested scores of models on real cohorts, through ``brainbraid fit`` with no confounds removed.

Options that this script does not know, such as ``--folds 3``, go to ``fit``.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import brainbraid
from brainbraid.models import MODELS
from brainbraid.pipeline.features import read_features

TARGETS = {
    "abide1_freesurfer": "diagnosis",
    "ad_csf": "diagnosis",
    "als_tractometry": "diagnosis",
    "aomic_piop2": "sex",
    "mice_connectomes": "sex",
    "oasis1_dementia": "diagnosis",
    "pearl_apoe": "apoe4",
    "tcga_brca": "subtype",
    "uci_mfeat": "digit",
}
# These mix modalities that have the same features, which most cohorts lack.
NETWORK_MODELS = {"dfuse", "network-mean"}
WITH_NETWORKS = {"abide1_freesurfer", "als_tractometry", "aomic_piop2", "mice_connectomes", "oasis1_dementia"}


def read_cohort(data: Path, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """The features and labels of a cohort of ``TARGETS``."""
    cohort = read_features(data / "cohorts" / name)
    return cohort.X, cohort.people[TARGETS[name]].to_numpy()


def fit(features: Path, study: Path, models: Sequence[str], options: Sequence[str]) -> pd.DataFrame:
    models = [name for name in models if features.name in WITH_NETWORKS or name not in NETWORK_MODELS]
    plain = "--target", TARGETS[features.name], "--confounds", "none"
    brainbraid("fit", features, study, "--models", *models, *plain, *options)
    return pd.read_csv(study / "scores.tsv", sep="\t", index_col="model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=["ridge", "lasso", "late"], metavar="MODEL"
    )
    parser.add_argument(
        "--cohorts", nargs="+", choices=TARGETS, default=["ad_csf", "tcga_brca", "pearl_apoe"]
    )
    parser.add_argument("--out", type=Path, help="keep the studies here; a rerun then reuses their fits")
    parser.add_argument("--quick", action="store_true", help="the first cohort only")
    arguments, options = parser.parse_known_args()
    cohorts = arguments.cohorts[: 1 if arguments.quick else None]
    models = list(dict.fromkeys(["ridge", *arguments.models]))
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        scores = [fit(arguments.data / "cohorts" / name, out / name, models, options) for name in cohorts]
    print(f"| AUC (Brier score) | {' | '.join(cohorts)} |\n|{' --- |' * (len(cohorts) + 1)}")
    for model in models:
        cells = [f"{s.auc[model]:.3f} ({s.brier[model]:.3f})" if model in s.index else "n/a" for s in scores]
        print(f"| `{model}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
