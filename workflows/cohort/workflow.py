"""The workflow that makes one training set's matrices. Nothing is learned from the held-out rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nipype import Workflow

from brainbraid.models.confounds import ConfoundRegression
from brainbraid.models.stability import StabilitySelection
from brainbraid.workflows.cohort.data import Cohort, Matrices, Rows, adjust, stash, unstash
from brainbraid.workflows.cohort.snps import SnpChoice
from brainbraid.workflows.nodes import ports, step


@dataclass(frozen=True)
class Adjustment:
    """The parameters of ``ConfoundRegression``."""

    only: dict[str, list[str]]
    controls: int | None = None
    combat: str | None = None


@dataclass(frozen=True)
class Selection:
    """The parameters of ``StabilitySelection``."""

    n_subsamples: int
    n_features: int
    random_state: int
    score_all: bool = False
    exempt: tuple[str, ...] = ()


def init_cohort_wf(
    *,
    cohort: Cohort,
    train: Rows,
    test: Rows,
    adjustment: Adjustment | None,
    selection: Selection,
    snps: SnpChoice | None = None,
) -> Workflow:
    """Build the workflow whose ``matrices`` output is a stashed :class:`Matrices`."""
    if snps:
        cohort = replace(cohort, snps=snps.file(cohort, train, adjustment))
    # Nipype gzips a node's inputs at the highest level, which takes twenty times as long on 64-bit numbers.
    cohort = replace(
        cohort, y=cohort.y.astype(np.min_scalar_type(cohort.y.max())), groups=cohort.groups.astype(np.int32)
    )
    train, test = train.astype(np.int32), test.astype(np.int32)
    inputnode = ports("inputnode", ["cohort", "train", "test"], cohort=cohort, train=train, test=test)
    confounds = step(fit_confounds, settings=adjustment)
    selected = step(select_features, settings=selection)
    outputnode = ports("outputnode", ["matrices"])
    workflow = Workflow("cohort_wf")
    workflow.connect(
        [
            (inputnode, confounds, [("cohort", "cohort"), ("train", "train")]),
            (inputnode, selected, [("cohort", "cohort"), ("train", "train"), ("test", "test")]),
            (confounds, selected, [("out", "fitted")]),
            (selected, outputnode, [("out", "matrices")]),
        ]
    )
    return workflow


def fit_confounds(cohort: Cohort, train: Rows, settings: Adjustment | None, folder: Path) -> Path:
    adjuster = settings and ConfoundRegression(**vars(settings)).fit(cohort.frame(train), cohort.y[train])
    return stash(folder / "adjuster.pickle", adjuster)


def select_features(
    cohort: Cohort, train: Rows, test: Rows, fitted: Path, settings: Selection, folder: Path
) -> Path:
    adjuster = unstash(fitted)
    selector = StabilitySelection(**vars(settings))
    kept = selector.fit_transform(adjust(cohort, adjuster, train), cohort.y[train], cohort.groups[train])
    held_out = adjust(cohort, adjuster, test)[kept.columns]
    return stash(folder / "matrices.pickle", Matrices(kept, held_out, adjuster, selector, cohort.snps))
