"""Choosing the SNPs of all of a study's training sets."""

import logging
from collections.abc import Iterable

import numpy as np
import pandas as pd

from brainbraid.models.genetics.association import Leaders, Sample, associate
from brainbraid.models.genetics.calls import LEAST_FREQUENCY, MISSING, MOST_MISSING_PEOPLE, swap
from brainbraid.pipeline.atomic import replacing
from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.features import Genotyped
from brainbraid.pipeline.study.covariates import Covariate, encode_all
from brainbraid.pipeline.study.design import Design
from brainbraid.pipeline.study.plan import Plan, TrainingSet
from brainbraid.workflows.cohort.snps import ChosenSnps
from brainbraid.workflows.messages import some

log = logging.getLogger(__name__)


def choose_snps(plan: Plan, sets: Iterable[TrainingSet], threads: int) -> None:
    """Run quality control and association for the training sets that have no result yet, all at once."""
    design, genotyped = plan.design, plan.design.genotyped
    if genotyped is None or plan.snps is None:
        return
    files = {own.snps.file(own.cohort, own.train, own.adjustment): own for own in sets if own.snps}
    waiting = {path: training for path, training in files.items() if not path.exists()}
    if not waiting:
        return
    calls = genotyped.calls
    log.info("Association of %s SNPs in %d training sets", f"{calls.shape[0]:,}", len(waiting))
    covariates = encode_all(association_covariates(design), design.people).to_numpy(np.float64)
    samples = [_sample(training, genotyped, covariates) for training in waiting.values()]
    found = associate(calls, samples, n_classes=len(design.classes), n_snps=plan.snps.n_snps, threads=threads)
    for path, sample, leaders in zip(waiting, samples, found, strict=True):
        if sample.keep_scores and not len(leaders.variants):
            raise DataError(
                f"No SNP of {some(calls.paths)} can be tested. Among the {len(sample.people)} people studied "
                f"who have genotypes it takes two classes, a minor allele frequency of {LEAST_FREQUENCY:.0%} "
                f"and at most {MOST_MISSING_PEOPLE:.0%} missing calls."
            )
        with replacing(path) as draft:
            _chosen(leaders, genotyped).save(draft)


def association_covariates(design: Design) -> list[Covariate]:
    """The confounds, less the measures of head size that are removed from volumes only."""
    return [covariate for covariate in design.confounds if covariate.name not in design.only]


def _sample(training: TrainingSet, genotyped: Genotyped, covariates: np.ndarray) -> Sample:
    """A person's genes count once, with the label and covariates of their first visit."""
    rows = training.train[genotyped.columns[training.train] >= 0]
    people, first = np.unique(genotyped.columns[rows], return_index=True)
    return Sample(
        people,
        training.cohort.y[rows[first]],
        covariates[rows[first], : None if training.adjustment else 0],
        training.snps.ancestry if training.snps else 0,
        keep_scores=not len(training.test),
    )


def _chosen(leaders: Leaders, genotyped: Genotyped) -> ChosenSnps:
    """Put each SNP's alleles in alphabetical order, so that nothing depends on a file's reference allele."""
    table = genotyped.calls.describe(leaders.variants)
    swapped = (table["first"] > table["second"]).to_numpy()
    table.loc[swapped, ["first", "second"]] = table.loc[swapped, ["second", "first"]].to_numpy()
    table = table.assign(statistic=leaders.statistics, effect=np.where(swapped, -1, 1) * leaders.effects)
    codes = swap(genotyped.calls[leaders.variants], swapped)[:, genotyped.columns]
    codes[:, genotyped.columns < 0] = MISSING
    once = ~table.duplicated(["chromosome", "position", "first", "second"]).to_numpy()
    table = table[once]
    scores = np.empty(0, np.float32) if leaders.scores is None else leaders.scores
    return ChosenSnps(table.assign(name=snp_names(table)), codes[once], scores)


def snp_names(table: pd.DataFrame) -> list[str]:
    """Name each SNP by its id, or by its place and alleles if it has no id of its own."""
    shared = table["id"].duplicated(keep=False) | (table["id"] == ".")
    return [
        ":".join(map(str, (row.chromosome, row.position, *sorted([row.first, row.second]))))
        if own
        else row.id
        for row, own in zip(table.itertuples(), shared, strict=True)
    ]
