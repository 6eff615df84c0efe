"""Whole studies: that noise scores chance, what missing modalities cost, and new sites."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.feature_folders import EDGES, write_cohort
from benchmarks.timing import brainbraid
from brainbraid.models import make_model
from brainbraid.models.blocks import modality_columns
from brainbraid.models.folds import deal_people
from brainbraid.pipeline.features import read_features
from brainbraid.pipeline.table_writing import write_table

Rows = Iterator[tuple[str, str]]
DRAWS = 20
PLAIN = ("--target", "diagnosis", "--confounds", "none")


def shuffles(cohorts: Path, work: Path) -> Rows:
    """Shuffled labels, with selection made to cut the proteins to 30."""
    for model in ("auto", "ridge", "lasso", "late"):
        options = ("--models", model, "--max-features", 30, "--subsamples", 100, "--inner-folds", 3)
        brainbraid("fit", cohorts / "ad_csf", work / model, *PLAIN, *options, "--permutations", DRAWS)
        yield (
            f"`{model}`, ad_csf with shuffled labels",
            _mean(_read(work / model / "tables/permutations.tsv").auc),
        )


def noise(cohorts: Path, work: Path) -> Rows:
    """6,328 features of pure noise, alone and beside ad_csf's modalities."""
    aucs = []
    for draw in range(DRAWS):
        write_cohort(work / "noise", 200, {"noise": EDGES}, effect=0, seed=draw)
        brainbraid("fit", work / "noise", work / "study", *PLAIN, "--subsamples", 100, "--inner-folds", 3)
        aucs.append(_read(work / "study/scores.tsv").set_index("model").auc)
    for model, values in pd.DataFrame(aucs)[["auto", "ridge"]].items():
        yield f"`{model}`, 200 people of pure noise", _mean(values)
    X, y = _ad_csf(cohorts)
    costs = []
    for draw in range(5):
        extra = pd.DataFrame(np.random.default_rng(draw).normal(size=(len(X), len(EDGES))), X.index)
        both = X.join(extra.add_prefix("noise:"))
        costs.append(_held_out("auto", X, y, draw) - _held_out("auto", both, y, draw))
    yield "What the noise costs `auto` beside ad_csf", _mean(costs)


def missing(cohorts: Path, work: Path) -> Rows:
    """Half of ad_csf's people lose one modality, at random. Everyone is scored."""
    whole, y = _ad_csf(cohorts)
    blocks, results = list(modality_columns(whole.columns).values()), []
    for draw in range(DRAWS):
        rng, X = np.random.default_rng(draw), whole.copy()
        lost = np.where(rng.permutation(len(X)) % 2, rng.integers(len(blocks), size=len(X)), -1)
        for index, columns in enumerate(blocks):
            X.loc[lost == index, columns] = np.nan
        results.append(
            [
                _held_out("auto", X, y, draw),
                _held_out("ridge", X, y, draw, lost < 0),
                _held_out("ridge", X, y, draw),
            ]
        )
    auto, complete, everyone = np.array(results).T
    yield "`auto`, half of ad_csf incomplete", _mean(auto)
    yield "Its gain over `ridge` trained on the complete people", _mean(auto - complete)
    yield "Its gain over `ridge` trained on everyone", _mean(auto - everyone)


def sites(cohorts: Path, work: Path) -> Rows:
    """Fit on every other ABIDE site, and score the rest through ``predict``."""
    source = cohorts / "abide1_freesurfer"
    people = _read(source / "participants.tsv")
    first = people["site"].isin(sorted(people["site"].unique())[::2])
    for name, rows in (("old", first), ("new", ~first)):
        write_table(work / name / "participants.tsv", people[rows])
        for path in source.glob("a*.tsv"):
            table = _read(path)
            write_table(
                work / name / path.name, table[table["participant_id"].isin(people["participant_id"][rows])]
            )
    brainbraid("fit", work / "old", work / "study", "--target", "diagnosis")
    shutil.copytree(work / "study/model", work / "moved")
    brainbraid("predict", work / "moved", work / "new", work / "scored")
    for name, folder in (
        ("cross-validated on half of ABIDE's sites", "study"),
        ("on the other sites", "scored"),
    ):
        row = _read(work / folder / "scores.tsv").iloc[0]
        yield f"`auto`, {name}", f"{row.auc:.3f} ({row.auc_low:.3f} to {row.auc_high:.3f}; {row.n} people)"


def _ad_csf(cohorts: Path) -> tuple[pd.DataFrame, np.ndarray]:
    data = read_features(cohorts / "ad_csf")
    return data.X, (data.people["diagnosis"] != "control").to_numpy(int)


def _held_out(
    name: str, X: pd.DataFrame, y: np.ndarray, seed: int, trainable: np.ndarray | bool = True
) -> float:
    fold, aucs = deal_people(y, np.arange(len(y)), 5, seed), []
    for test in (fold == k for k in range(5)):
        model = make_model(name, random_state=seed).fit(X[~test & trainable], y[~test & trainable])
        aucs.append(roc_auc_score(y[test], model.predict_proba(X[test])[:, 1]))
    return float(np.mean(aucs))


def _read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t")


def _mean(values: object) -> str:
    numbers = np.asarray(values, float)
    return f"{numbers.mean():.3f} ± {numbers.std(ddof=1) / np.sqrt(len(numbers)):.3f}"


def main() -> None:
    parts = {part.__name__: part for part in (shuffles, noise, missing, sites)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print("| Study | Result |\n| --- | --- |")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as work:
            for label, result in parts[name](arguments.data / "cohorts", Path(work)):
                print(f"| {label} | {result} |", flush=True)


if __name__ == "__main__":
    main()
