"""Every model on 1,000 people and on 10,000, with three modalities of 100 features.

From Python, a model is fitted with its default search and then scores as many new people. The command adds it
to a study of two outer and two inner folds. A first study, whose row comes first, has made the matrices and
the baselines that all models share, so a model's row is start-up, reading, three tuned fits and the report.
"""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.sources import correlated_sources
from benchmarks.timing import Bench, Cost, Growth, brainbraid, timed
from brainbraid.models import MODELS, make_model
from brainbraid.models.blocks import modality_columns, split_column

FIRST = "ridge"


def through_python(name: str, n_people: int) -> Cost:
    (X, y), (new, _) = (correlated_sources(n_people, seed=seed) for seed in (0, 1))
    return timed(lambda: make_model(name, device="cpu").fit(X, y).predict_proba(new))[0]


def write_features(folder: Path, n_people: int) -> None:
    X, y = correlated_sources(n_people)
    X.index = pd.Index([f"sub-{row:05d}" for row in X.index], name="participant_id")
    tables = {name: X[columns].dropna() for name, columns in modality_columns(X.columns).items()}
    folder.mkdir(parents=True)
    for name, table in (tables | {"participants": pd.DataFrame({"diagnosis": y}, X.index)}).items():
        table = table.rename(columns=lambda column: split_column(column)[1])
        table.to_csv(folder / f"{name}.tsv", sep="\t", float_format="%.5g")


def through_command(name: str, folder: Path) -> Cost:
    options = "--target", "diagnosis", "--folds", 2, "--inner-folds", 2, "--device", "cpu", "--quiet"
    return brainbraid("fit", folder / "features", folder / "study", "--models", name, *options)


def rows(bench: Bench) -> Iterator[Growth]:
    sizes = (60, 120) if bench.quick else (1000, 10_000)
    people, work = "{:,} and {:,} people".format(*sizes), sizes[1] / sizes[0]
    folders = [bench.scratch / str(size) for size in sizes]
    for folder, size in zip(folders, sizes, strict=True):
        write_features(folder / "features", size)
    through_python(FIRST, 50)  # the first fit loads torch
    for name in [FIRST, "lasso"] if bench.quick else dict.fromkeys([FIRST, *MODELS]):
        small, large = (through_python(name, size) for size in sizes)
        yield Growth(f"`{name}`, {people}", "Python", small, large, work)
        small, large = (through_command(name, folder) for folder in folders)
        job = "a new study of" if name == FIRST else "a study gains"
        yield Growth(f"{job} `{name}`, {people}", "command", small, large, work)
