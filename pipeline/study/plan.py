"""What a study fits: its arms (models and baselines) and its partitions of people."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Bools
from brainbraid.models.evaluation import permute_labels
from brainbraid.models.folds import deal_people
from brainbraid.models.genetics import SNP
from brainbraid.models.registry import make_model
from brainbraid.models.stability import INNER_SUBSAMPLES
from brainbraid.pipeline.errors import UsageError
from brainbraid.pipeline.people import levels
from brainbraid.pipeline.study.covariates import encode_all
from brainbraid.pipeline.study.design import Design
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.workflows.cohort.data import Cohort, Rows
from brainbraid.workflows.cohort.snps import SnpChoice
from brainbraid.workflows.cohort.workflow import Adjustment, Selection
from brainbraid.workflows.fingerprint import code_version, fingerprint

CONFOUNDS_ALONE = "only:confounds"
PATTERN_ALONE = "only:missingness"
UNADJUSTED = "unadjusted:"
CONCATENATION = "ridge"


@dataclass(frozen=True)
class Arm:
    """One row of the scores: a model, and what it gets to see."""

    name: str
    model: str
    modality: str | None = None
    """The only one that it sees."""
    adjusted: bool = True
    from_context: bool = False
    """It sees covariates or the pattern of modalities in place of features."""


@dataclass(frozen=True)
class TrainingSet:
    """The arguments of the cohort workflow."""

    cohort: Cohort
    train: Rows
    test: Rows
    adjustment: Adjustment | None
    selection: Selection
    snps: SnpChoice | None = None

    @property
    def key(self) -> str:
        return fingerprint(self)


@dataclass(frozen=True)
class Partition:
    """A training set, the rows held out from it, and how its inner folds are drawn."""

    outer: TrainingSet
    context: Cohort
    inner_folds: int
    seed: int

    def sets(self, arm: Arm) -> list[TrainingSet]:
        """Return the outer training set of an arm, then the inner ones."""
        outer = self.outer
        if not arm.adjusted:
            outer = replace(outer, adjustment=None, snps=outer.snps and replace(outer.snps, ancestry=0))
        if arm.from_context:
            outer = replace(outer, cohort=self.context, adjustment=None, snps=None)
        rows, cohort = outer.train, outer.cohort
        fold = deal_people(cohort.y[rows], cohort.groups[rows], self.inner_folds, self.seed)
        subsamples = min(INNER_SUBSAMPLES, outer.selection.n_subsamples)
        selection = replace(outer.selection, n_subsamples=subsamples, score_all=False)
        inner = [replace(outer, train=rows[fold != k], test=rows[fold == k]) for k in np.unique(fold)]
        return [outer, *(replace(training, selection=selection) for training in inner)]


class Plan:
    """Draws the partitions of a study. The same settings draw the same ones, whatever the models."""

    def __init__(self, design: Design, settings: StudySettings, work: Path) -> None:
        self.settings = settings
        X = pd.concat([design.X, encode_all(design.confounds, design.people)], axis=1)
        self.cohort = Cohort.write(work / "cohort", X, design.y, design.groups)
        self.design = replace(design, X=self.cohort.mapped().iloc[:, : design.X.shape[1]].set_axis(X.index))
        context = [
            encode_all(design.covariates, design.people, "confounds"),
            design.present.add_prefix("missingness:"),
        ]
        self.context = Cohort.write(work / "context", pd.concat(context, axis=1), design.y, design.groups)
        controls = 0 if settings.confounds_from == "controls" else None
        combat = design.roles["site"] if settings.combat else None
        self.adjustment = Adjustment(design.only, controls, combat) if design.confounds else None
        self.snps = None
        if genotyped := design.genotyped:
            key = fingerprint(genotyped.calls.digest(), genotyped.columns, code_version(Cohort.__module__))
            self.snps = SnpChoice(work / "snps" / key, settings.max_snps, settings.ancestry_components)

    @cached_property
    def models(self) -> list[Arm]:
        """The models that were asked for."""
        row = self.design.X.iloc[:1].assign(**{f"{SNP}:any": 0.0} if self.snps else {})
        reasons = {name: make_model(name).applies_to(row) for name in self.settings.models}
        if refused := [f"{name} cannot be used here: {why}" for name, why in reasons.items() if why]:
            raise UsageError(" ".join(refused))
        return [Arm(name, name) for name in self.settings.models]

    @cached_property
    def baselines(self) -> list[Arm]:
        design, lead = self.design, self.models[0]
        arms = [] if CONCATENATION in self.settings.models else [Arm(CONCATENATION, "ridge")]
        if design.present.shape[1] > 1:
            arms += [Arm(f"only:{name}", "ridge", name) for name in design.present]
        if design.covariates:
            arms.append(Arm(CONFOUNDS_ALONE, "ridge", "confounds", from_context=True))
        if not design.present.all(axis=None):
            arms.append(Arm(PATTERN_ALONE, "ridge", "missingness", from_context=True))
        if design.confounds:
            arms.append(Arm(UNADJUSTED + lead.name, lead.model, adjusted=False))
        return arms

    def folds(self, repeat: int, permutation: int | None = None) -> list[Partition]:
        """Return one round of cross-validation, on the true labels or on a shuffle of them."""
        cohort, seed = self.cohort, self._seed(0, repeat)
        if permutation is not None:
            rng = np.random.default_rng(self._seed(1, permutation))
            cohort = replace(cohort, y=permute_labels(cohort.y, cohort.groups, rng))
        fold = deal_people(cohort.y, cohort.groups, self.settings.folds, seed)
        return [self._partition(cohort, fold != k, fold == k, seed) for k in range(self.settings.folds)]

    def sites(self) -> dict[str, Partition]:
        """Hold out each site, with every visit of the people who were scanned there."""
        design, partitions = self.design, {}
        site = levels(design.people[design.roles["site"]])
        for name in sorted(site.dropna().unique()):
            test = (site == name).to_numpy()
            train = ~np.isin(design.groups, design.groups[test])
            if np.bincount(design.y[train], minlength=len(design.classes)).min() >= 2:
                partitions[name] = self._partition(self.cohort, train, test, self._seed(2, 0))
            else:
                design.notes.append(f"Site {name} cannot be held out: the other sites lack a class.")
        return partitions

    def final(self) -> Partition:
        """Return the training set of the saved model: everyone, with every feature scored for the report."""
        everyone = np.ones(len(self.design.y), bool)
        return self._partition(self.cohort, everyone, ~everyone, self._seed(3, 0), score_all=True)

    def _partition(
        self, cohort: Cohort, train: Bools, test: Bools, seed: int, score_all: bool = False
    ) -> Partition:
        exempt = (SNP,) if self.snps else ()
        selection = Selection(self.settings.subsamples, self.settings.max_features, seed, score_all, exempt)
        outer = TrainingSet(
            cohort, np.flatnonzero(train), np.flatnonzero(test), self.adjustment, selection, self.snps
        )
        return Partition(outer, self.context, self.settings.inner_folds, seed)

    def _seed(self, purpose: int, number: int) -> int:
        return int(
            np.random.SeedSequence([self.settings.random_seed, purpose, number]).generate_state(1)[0] >> 1
        )
