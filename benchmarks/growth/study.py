"""Whole studies with their defaults, and the steps before the models, on larger cohorts and networks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.feature_folders import EDGES, edges, labels, write_cohort
from benchmarks.timing import Bench, Cost, Growth, brainbraid, timed
from brainbraid.models import ConfoundRegression, StabilitySelection
from brainbraid.pipeline.simulate.genotypes import write_genotypes
from brainbraid.workflows.atlas import REGIONS

TABLES = {"freesurfer": [f"measure_{number}" for number in range(333)], "pet": REGIONS, "connectome": EDGES}
SHARES = {"pet": 0.4, "connectome": 0.5}
EFFECT = 0.3
SNPS = 100_000
QUICK = ("--folds", 2, "--inner-folds", 2, "--subsamples", 4, "--models", "ridge")


def rows(bench: Bench) -> Iterator[Growth]:
    sizes = (40, 80) if bench.quick else (1000, 10_000)
    people, work = f"{sizes[0]:,} and {sizes[1]:,} people", sizes[1] / sizes[0]
    steps = [_steps(n, 4 if bench.quick else 250) for n in (40, *sizes)]  # the first compiles
    for name in steps[0]:
        yield Growth(f"{name}: {people}, 6,328 edges", "Python", steps[1][name], steps[2][name], work)

    cohorts = [write_cohort(bench.scratch / str(n), n, TABLES, effect=EFFECT, shares=SHARES) for n in sizes]
    small, large = (_fit(bench, folder) for folder in cohorts)
    job = f"`fit`: {people} at 4 sites; 333 measures, PET for 40%, a 6,328-edge network for half"
    yield Growth(job, "command", small, large, work)
    small, large = (
        brainbraid("predict", _study(folder), folder, folder.with_suffix(".scored")) for folder in cohorts
    )
    yield Growth("`predict`, with its validation report: the same", "command", small, large, work)

    n_snps, costs = 500 if bench.quick else SNPS, []
    for n, folder in zip(sizes, cohorts, strict=True):
        write_genotypes(bed := folder.with_suffix(".bed"), labels(n), n_snps, 0)
        costs.append(_fit(bench, folder, "--genotypes", bed, "--modalities", "snp", "--models", "ridge"))
    yield Growth(f"`fit --models ridge`: {people}, {n_snps:,} SNPs", "command", costs[0], costs[1], work)

    n, wide = (40, edges(_numbered(130))) if bench.quick else (200, edges(_numbered(400)))
    small, large = (
        _fit(bench, write_cohort(bench.scratch / name, n, {"connectome": columns}, effect=0.8))
        for name, columns in (("narrow", EDGES), ("wide", wide))
    )
    job = f"`fit`: {n} people, a network of {len(EDGES):,} and of {len(wide):,} edges"
    yield Growth(job, "command", small, large, len(wide) / len(EDGES))


def _fit(bench: Bench, features: Path, *options: object) -> Cost:
    study = _study(features).with_suffix(".snps") if options else _study(features)
    return brainbraid("fit", features, study, "--target", "diagnosis", *QUICK * bench.quick, *options)


def _study(features: Path) -> Path:
    return features.with_suffix(".study")


def _numbered(regions: int) -> list[str]:
    return [f"region_{number}" for number in range(regions)]


def _steps(n: int, subsamples: int) -> dict[str, Cost]:
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    values = rng.standard_normal((len(EDGES), n), np.float32)
    values[:10] += EFFECT * y
    about = pd.DataFrame({"age": rng.normal(70, 6, n), "site": rng.choice(list("ABCD"), n)})
    confounds = pd.get_dummies(about, prefix_sep="=", dtype=np.float32).add_prefix("confound:")
    X: Any = pd.DataFrame(values.T, columns=EDGES).add_prefix("connectome:").join(confounds)
    costs = {}
    costs["`ConfoundRegression`"], X = timed(ConfoundRegression().fit_transform, X)
    costs[f"`StabilitySelection({subsamples})`"], _ = timed(StabilitySelection(subsamples).fit, X, y)
    return costs
