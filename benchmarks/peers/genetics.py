"""Quality control and association for ten folds, beside ten runs of plink2, from the same bed file."""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from brainbraid.models.genetics.association import Sample, associate
from brainbraid.pipeline.genotypes.cohort import Genotypes

PEOPLE, FOLDS, TOP = 659, 10, 200
NAMES = [f"{number:03d}" for number in range(PEOPLE)]


def traits() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    age, sex = rng.normal(73, 7, PEOPLE), rng.integers(2, size=PEOPLE)
    ill = 0.05 * (age - 73) + 0.3 * sex + rng.logistic(size=PEOPLE) > 0
    columns = {"#FID": NAMES, "IID": NAMES, "trait": ill + 1, "age": age, "sex": sex}
    return pd.DataFrame(columns | {"fold": np.arange(PEOPLE) % FOLDS})


def ours(bed: Path, threads: int) -> None:
    """What a study does between opening the files and having each fold's SNPs. It has a process to itself."""
    people = traits()
    calls = Genotypes(
        [bed], people[[]].set_axis(pd.MultiIndex.from_product([[f"sub-{n}" for n in NAMES], [""]]))
    )
    calls.digest()
    good = calls.well_called().to_numpy()
    y, covariates = people["trait"].to_numpy() - 1, people[["age", "sex"]].to_numpy()
    folds = [np.flatnonzero(good & (people["fold"] != fold)) for fold in range(FOLDS)]
    found = associate(calls, [Sample(rows, y[rows], covariates[rows]) for rows in folds], threads=threads)
    pd.concat(
        pd.DataFrame({"fold": fold, "ID": calls.ids(own.variants), "P": stats.chi2.sf(own.statistics, 1)})
        for fold, own in enumerate(found)
    ).to_csv(bed.with_suffix(".leaders"), index=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


def time_ours(bed: Path, threads: int) -> tuple[float, float]:
    """Return the seconds, with Python's start and imports, and the peak GB."""
    command = [sys.executable, "-m", __spec__.name, "--ours", str(bed), "--nprocs", str(threads)]
    start = time.perf_counter()
    gigabytes = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - start, gigabytes


def time_plink2(bed: Path, threads: int) -> tuple[float, list[int]]:
    """Return the seconds, and how many of each fold's leaders are also ours."""
    people, table, out = traits(), bed.with_suffix(".traits"), bed.with_name("plink")
    leaders = pd.read_csv(bed.with_suffix(".leaders"))
    options = "--pheno-name trait --covar-name age sex --covar-variance-standardize --glm hide-covar"
    options += f" --mind 0.1 --geno 0.05 --maf 0.05 --threads {threads} --memory 4000 --silent"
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
        start = time.perf_counter()
        subprocess.run(
            ["plink2", *options.split(), *(word for pair in files.items() for word in pair)], check=True
        )
        seconds += time.perf_counter() - start
        theirs = pd.read_csv(f"{out}.trait.glm.logistic.hybrid", sep="\t", usecols=["ID", "P"])
        shared.append(theirs.nsmallest(TOP, "P")["ID"].isin(leaders["ID"][leaders["fold"] == fold]).sum())
    return seconds, shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="not needed: the genotypes are simulated")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--whole-genome", action="store_true", help="also 6.5 million SNPs (1.3 GB on disk)")
    parser.add_argument("--nprocs", type=int, default=2)
    parser.add_argument("--ours", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ours:
        return ours(options.ours, options.nprocs)
    from brainbraid.pipeline.simulate.genotypes import write_genotypes

    sizes = [10_000 if options.quick else 500_000, *[6_500_000] * options.whole_genome]
    print(f"Association in {FOLDS} folds of {PEOPLE} people, two covariates, {options.nprocs} threads\n")
    print(f"| SNPs | Tool | Seconds | Times ours | Peak GB | Shared of each fold's top {TOP} |")
    print("| --- | --- | --- | --- | --- | --- |")
    for n_snps in sizes:
        with tempfile.TemporaryDirectory() as name:
            bed = Path(name) / "genotypes.bed"
            write_genotypes(bed, NAMES, n_snps, 0)
            seconds, gigabytes = time_ours(bed, options.nprocs)
            print(f"| {n_snps:,} | brainbraid | {seconds:.1f} | | {gigabytes:.2f} | |", flush=True)
            if n_snps == sizes[0] and shutil.which("plink2"):
                theirs, shared = time_plink2(bed, options.nprocs)
                agreement = f"{min(shared)} to {max(shared)}"
                print(f"| {n_snps:,} | plink2 | {theirs:.1f} | {theirs / seconds:.1f} | | {agreement} |")
            elif n_snps == sizes[0]:
                print(f"| {n_snps:,} | plink2 | not installed | | | |")
    return None


if __name__ == "__main__":
    main()
