"""Studies with genotypes whose truth is known: no signal, a real modality, and a planted variant."""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.models.evaluation import scores
from brainbraid.pipeline.simulate.cohort import ATROPHIED, draw_cohort
from brainbraid.pipeline.simulate.genotypes import RISK_VARIANT, write_genotypes
from brainbraid.pipeline.study.design import make_design
from brainbraid.pipeline.study.plan import Plan
from brainbraid.pipeline.study.run import run_study
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.pipeline.study.snps import choose_snps
from brainbraid.pipeline.study.tasks import Fit, cached_fit
from brainbraid.pipeline.table_writing import write_table
from brainbraid.workflows.atlas import REGIONS

COHORT, MODALITY = "ad_csf", "csf_proteomics"


def auto_auc(features: Path, cores: int, **options: object) -> float:
    """The cross-validation of a study's first model, without its baselines and its report."""
    settings = StudySettings("diagnosis", subsamples=50, **options)
    with tempfile.TemporaryDirectory() as name:
        plan = Plan(make_design(features, settings), settings, Path(name))
        fits = [Fit(plan.models[0], partition, "cpu", settings.random_seed) for partition in plan.folds(0)]
        choose_snps(plan, [training for fit in fits for training in fit.sets], cores)
        held_out, folds = np.zeros((len(plan.design.y), 2)), np.zeros(len(plan.design.y), np.intp)
        for number, fit in enumerate(fits):
            rows = fit.partition.outer.test
            held_out[rows], folds[rows] = cached_fit((fit, None), Path(name)).probabilities, number
    return scores(plan.design.y, held_out[None], folds[None])["auc"]


def random_labels(root: Path, n_snps: int, draws: int, cores: int) -> None:
    """Genotypes alone, and labels that are drawn anew each time."""
    names = [f"{number:03d}" for number in range(333)]
    write_genotypes(root / "null.bed", names, n_snps, 0)
    found = []
    for draw in range(draws):
        labels = np.random.default_rng(draw).integers(2, size=len(names))
        people = pd.DataFrame({"participant_id": names, "diagnosis": labels})
        write_table(root / "null" / "participants.tsv", people)
        found.append(auto_auc(root / "null", cores, genotypes=(root / "null.bed",), random_seed=draw))
        print(f"draw {draw}: {found[-1]:.3f}", file=sys.stderr, flush=True)
    print(
        f"| random labels, {len(names)} people | auto | {np.mean(found):.3f} over {draws} draws "
        f"({min(found):.3f} to {max(found):.3f}) |",
        flush=True,
    )


def beside_a_real_modality(root: Path, cohort: Path, n_snps: int, draws: int, cores: int) -> None:
    """The same folds without genotypes, and with genotypes that are drawn anew each time."""
    names = pd.read_csv(cohort / "participants.tsv", sep="\t")["participant_id"].tolist()
    found = []
    for draw in range(draws):
        write_genotypes(root / "noise.bed", names, n_snps, draw)
        options = {"modalities": (MODALITY,), "confounds": (), "random_seed": draw}
        found.append(
            [auto_auc(cohort, cores, genotypes=own, **options) for own in ((), (root / "noise.bed",))]
        )
    without, beside = np.array(found).T
    print(
        f"| {cohort.name} {MODALITY}, {len(names)} people | auto | {without.mean():.3f} alone, "
        f"{beside.mean():.3f} with the SNPs, over {draws} draws (the largest loss: "
        f"{(without - beside).max():.3f}) |",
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
    settings = StudySettings(
        "diagnosis", genotypes=(genotypes,), models=("cdmf",), folds=3, inner_folds=2, subsamples=50
    )
    run_study(root / "planted", root / "study", settings, cores=cores)
    tables = root / "study" / "tables"
    first, second = pd.read_csv(tables / "manhattan.tsv", sep="\t").head(2).itertuples()
    regions = pd.read_csv(tables / "snp_regions.tsv", sep="\t")
    tied = regions["feature"][regions["snp"] == RISK_VARIANT]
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
    print(f"{n_snps:,} simulated SNPs\n\n| Study | Model | AUC |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        if options.only in (None, "null"):
            random_labels(root, n_snps, draws, options.nprocs)
        if options.only in (None, "beside"):
            cohort = options.data / "cohorts" / COHORT
            beside_a_real_modality(root, cohort, n_snps, max(1, draws // 2), options.nprocs)
        if options.only in (None, "planted"):
            planted(root, n_snps, options.nprocs)


if __name__ == "__main__":
    main()
