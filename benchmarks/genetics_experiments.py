"""Studies with genotypes whose truth is known: no signal, a real modality, and a planted variant."""

import argparse
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.pipeline.simulate.cohort import ATROPHIED, draw_cohort
from brainbraid.pipeline.simulate.genotypes import write_genotypes
from brainbraid.pipeline.study.run import run_study
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.pipeline.tables import write_table
from brainbraid.workflows.atlas import REGIONS

REAL = {"ad_csf": "csf_proteomics", "oasis1_dementia": "thickness_ants"}


def study(features: Path, cores: int, **options: object) -> Path:
    folder = features.with_name("study")
    shutil.rmtree(folder, ignore_errors=True)
    run_study(features, folder, StudySettings("diagnosis", subsamples=50, **options), cores=cores)
    return folder


def aucs(folder: Path) -> pd.Series:
    return pd.read_csv(folder / "scores.tsv", sep="\t", index_col="model")["auc"]


def random_labels(root: Path, n_snps: int, draws: int, cores: int) -> None:
    """Genotypes alone, and labels that are drawn anew each time."""
    names = [f"{number:03d}" for number in range(659)]
    write_genotypes(root / "null.bed", names, n_snps, 0)
    found = []
    for draw in range(draws):
        labels = np.random.default_rng(draw).integers(2, size=len(names))
        people = pd.DataFrame({"participant_id": names, "diagnosis": labels})
        write_table(root / "null" / "participants.tsv", people)
        found.append(aucs(study(root / "null", cores, genotypes=(root / "null.bed",), random_seed=draw)))
    for model, own in pd.DataFrame(found).items():
        spread = f"{own.min():.3f} to {own.max():.3f}"
        print(f"| random labels, 659 people | {model} | {own.mean():.3f} ({spread}) |", flush=True)


def beside_a_real_modality(root: Path, cohort: Path, n_snps: int, draws: int, cores: int, name: str) -> None:
    """The same folds without genotypes, and with genotypes that are drawn anew each time."""
    features = Path(shutil.copytree(cohort, root / cohort.name, copy_function=shutil.copyfile))
    features.chmod(0o755)
    names = pd.read_csv(cohort / "participants.tsv", sep="\t")["participant_id"].tolist()
    found = []
    for draw in range(draws):
        write_genotypes(root / "noise.bed", names, n_snps, draw)
        options = {"modalities": (name,), "confounds": (), "random_seed": draw}
        found.append(
            [
                aucs(study(features, cores, genotypes=own, **options))["auto"]
                for own in ((), (root / "noise.bed",))
            ]
        )
    without, beside = np.array(found).T
    print(
        f"| {cohort.name} {name}, {len(names)} people | auto | {without.mean():.3f} alone, "
        f"{beside.mean():.3f} with the SNPs (the largest loss: {(without - beside).max():.3f}) |",
        flush=True,
    )


def write_planted(folder: Path, n_people: int, n_snps: int, random_seed: int = 0) -> Path:
    """Write the volumes that the simulated cohort's scans stand for, and return its genotypes."""
    people, rng = draw_cohort(n_people, random_seed), np.random.default_rng(random_seed)
    names = [person.label for person in people]
    columns = {
        "participant_id": names,
        "diagnosis": ["patient" if person.severity else "control" for person in people],
        "age": [person.age for person in people],
        "sex": [person.sex for person in people],
    }
    loss = np.array([person.atrophy()[1:] + 0.003 * (person.age - 35) for person in people])
    # People differ so much that the volumes do not settle the diagnosis.
    volumes = pd.DataFrame(1 - loss + rng.normal(0, 0.35, loss.shape), columns=REGIONS)
    write_table(folder / "participants.tsv", pd.DataFrame(columns))
    write_table(folder / "t1_volume.tsv", pd.DataFrame({"participant_id": names}).join(volumes))
    copies = np.array([person.risk_alleles for person in people])
    write_genotypes(folder / "genotypes.bed", names, n_snps, random_seed, copies)
    return folder / "genotypes.bed"


def planted(root: Path, n_snps: int, cores: int) -> None:
    genotypes = write_planted(root / "planted", 600, n_snps)
    tables = study(root / "planted", cores, genotypes=(genotypes,), models=("cdmf",)) / "tables"
    first, second = pd.read_csv(tables / "manhattan.tsv", sep="\t").head(2).itertuples()
    regions = pd.read_csv(tables / "snp_regions.tsv", sep="\t")
    tied = regions.query("snp == @RISK_VARIANT")["feature"]
    print(
        f"| planted variant, 600 people | cdmf | {first.snp} heads the plot "
        f"(-log10 p {first.minus_log10_p:.1f}, next {second.minus_log10_p:.1f}); it is the strongest SNP of "
        f"{tied.isin(ATROPHIED).sum()} of its "
        f"{len(ATROPHIED)} regions, and of {(~tied.isin(ATROPHIED)).sum()} others; its regions rank "
        f"{(np.flatnonzero(regions['feature'].isin(ATROPHIED)) + 1).tolist()} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--nprocs", type=int, default=1)
    parser.add_argument("--only", choices=("null", "beside", "planted"))
    options = parser.parse_args()
    n_snps, draws = (20_000, 1) if options.quick else (500_000, 8)
    logging.getLogger("brainbraid").setLevel(logging.ERROR)
    print(f"{n_snps:,} simulated SNPs, {draws} draws\n\n| Study | Model | AUC |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        if options.only in (None, "null"):
            random_labels(root, n_snps, draws, options.nprocs)
        if options.only in (None, "beside"):
            for cohort, modality in REAL.items():
                folder = options.data / "cohorts" / cohort
                beside_a_real_modality(root, folder, n_snps, max(1, draws // 2), options.nprocs, modality)
        if options.only in (None, "planted"):
            planted(root, n_snps, options.nprocs)


if __name__ == "__main__":
    main()
