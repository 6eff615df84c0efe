"""Quality control and association for ten folds, beside ten runs of plink2, from the same bed file."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import Bench, Cost, Versus, measure
from brainbraid.models.genetics.association import Sample, associate
from brainbraid.pipeline.genotypes.cohort import Genotypes
from brainbraid.pipeline.resources import granted_cores

PEOPLE, FOLDS, TOP = 659, 10, 200
NAMES = [f"{number:03d}" for number in range(PEOPLE)]


def rows(bench: Bench) -> Iterator[Versus]:
    bed, n_snps = bench.scratch / "genotypes.bed", 5000 if bench.quick else 500_000
    cost, theirs, agreement = time_ours(bed, n_snps), None, ""
    if shutil.which("plink2"):
        theirs, shared = time_plink2(bed)
        agreement = f"Each fold's top {TOP} share {shared} or more"
    job = f"Association in {FOLDS} folds: {PEOPLE} people, {n_snps:,} SNPs, two covariates"
    yield Versus(job, cost, "`plink2 --glm`, once a fold", theirs, agreement)


def traits() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    age, sex = rng.normal(73, 7, PEOPLE), rng.integers(2, size=PEOPLE)
    ill = 0.05 * (age - 73) + 0.3 * sex + rng.logistic(size=PEOPLE) > 0
    columns = {"#FID": NAMES, "IID": NAMES, "trait": ill + 1, "age": age, "sex": sex}
    return pd.DataFrame(columns | {"fold": np.arange(PEOPLE) % FOLDS})


def ours(bed: Path) -> None:
    """What a study does between opening the files and having each fold's SNPs. It has a process to itself."""
    people = traits()
    calls = Genotypes(
        [bed], people[[]].set_axis(pd.MultiIndex.from_product([[f"sub-{n}" for n in NAMES], [""]]))
    )
    calls.digest()
    good = calls.well_called().to_numpy()
    y, covariates = people["trait"].to_numpy() - 1, people[["age", "sex"]].to_numpy()
    folds = [np.flatnonzero(good & (people["fold"] != fold)) for fold in range(FOLDS)]
    found = associate(
        calls, [Sample(rows, y[rows], covariates[rows]) for rows in folds], threads=granted_cores()
    )
    pd.concat(
        pd.DataFrame({"fold": fold, "ID": calls.ids(own.variants)}) for fold, own in enumerate(found)
    ).to_csv(bed.with_suffix(".leaders"), index=False)


def time_ours(bed: Path, n_snps: int) -> Cost:
    """Simulate the file, and time a process that reads it, with Python's start and imports."""
    from brainbraid.pipeline.simulate.genotypes import write_genotypes

    write_genotypes(bed, NAMES, n_snps, 0)
    return measure(sys.executable, "-c", f"from {__name__} import Path, ours; ours(Path({str(bed)!r}))")


def time_plink2(bed: Path) -> tuple[Cost, int]:
    """Return the cost of all folds, and the fewest of a fold's leaders that are also ours."""
    people, table, out = traits(), bed.with_suffix(".traits"), bed.with_name("plink")
    leaders = pd.read_csv(bed.with_suffix(".leaders"))
    options = "--pheno-name trait --covar-name age sex --covar-variance-standardize --glm hide-covar"
    options += f" --mind 0.1 --geno 0.05 --maf 0.05 --threads {granted_cores()} --memory 4000 --silent"
    files = {
        "--bfile": bed.with_suffix(""),
        "--keep": table,
        "--pheno": table,
        "--covar": table,
        "--out": out,
    }
    seconds, shared = 0.0, []
    for fold in range(FOLDS):
        people[people["fold"] != fold].to_csv(table, sep="\t", index=False)
        words = (word for pair in files.items() for word in pair)
        seconds += measure("plink2", *options.split(), *words).seconds
        theirs = pd.read_csv(f"{out}.trait.glm.logistic.hybrid", sep="\t", usecols=["ID", "P"])
        shared.append(theirs.nsmallest(TOP, "P")["ID"].isin(leaders["ID"][leaders["fold"] == fold]).sum())
    return Cost(seconds), min(shared)
