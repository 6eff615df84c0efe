"""The work of a study: a Nipype workflow for each training set, then a cached Pydra task for each fit."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydra.compose import python
from pydra.engine.submitter import Submitter
from sklearn.pipeline import Pipeline

from brainbraid.models.blocks import Floats, split_column
from brainbraid.models.registry import make_model
from brainbraid.models.search import Split, tune
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.study.plan import Arm, Partition, TrainingSet
from brainbraid.workflows.cohort.data import Cohort, Matrices, unstash
from brainbraid.workflows.cohort.workflow import init_cohort_wf
from brainbraid.workflows.fingerprint import code_version, fingerprint
from brainbraid.workflows.nodes import run_workflow


@dataclass(frozen=True)
class Fit:
    """One model on one partition."""

    arm: Arm
    partition: Partition
    device: str
    seed: int

    @property
    def sets(self) -> list[TrainingSet]:
        return self.partition.sets(self.arm)


@dataclass(frozen=True)
class Fitted:
    probabilities: Floats
    """(held-out rows, classes)."""
    modality_importances: pd.Series
    pipeline: Pipeline | None
    """Every fitted step, where nothing was held out."""


def make_matrices(training: TrainingSet, work: Path) -> Path:
    workflow = init_cohort_wf(**vars(training))
    matrices: Path = run_workflow(workflow, work / "matrices" / training.key)["matrices"]
    return matrices


def cached_fit(job: tuple[Fit, list[Path] | None], work: Path) -> Fitted:
    """Run a fit, or return the stored result of the same one. Without matrices it makes its own."""
    fit, matrices = job
    key = fingerprint(fit, code_version("brainbraid.workflows.cohort"), code_version(__name__))
    task = _FitTask(key=key, job=_Unhashed(fit, matrices))
    folder = work / "fits" / key
    with locked(folder.with_suffix(".lock"), "this fit"):
        for stale in folder.glob("*.lock"):  # Pydra's own never expire if another machine left them.
            stale.unlink()
        for failed in folder.glob("*/_error.pklz"):  # Pydra would redo it, and then return the old failure.
            shutil.rmtree(failed.parent)
        with Submitter(worker="debug", cache_root=folder) as submitter:
            fitted: Fitted = submitter(task, raise_errors=True).outputs.out
    return fitted


@dataclass(frozen=True)
class _Unhashed:
    """What a task's key stands for. Pydra would hash a file's name, where the key has its content."""

    fit: Fit
    matrices: list[Path] | None

    def __bytes_repr__(self, cache: object) -> Iterator[bytes]:
        yield b"job"


def _fit_task(key: str, job: Any) -> Any:
    if job.matrices is not None:
        return _fit(job.fit, job.matrices)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as work:
        return _fit(job.fit, [make_matrices(training, Path(work)) for training in job.fit.sets])


_FitTask = python.define(_fit_task)


def _fit(fit: Fit, paths: list[Path]) -> Fitted:
    cohort = fit.sets[0].cohort
    outer, *inner = (_view(unstash(path), fit.arm) for path in paths)
    model = make_model(fit.arm.model, device=fit.device, random_state=fit.seed)
    inner = [matrices for matrices in inner if _learnable(matrices, cohort)]
    n_classes = cohort.y.max() + 1
    y, groups = cohort.y[outer.train.index], cohort.groups[outer.train.index]
    if not inner or not _learnable(outer, cohort):  # a rare modality that these people lack
        shares = np.bincount(y, minlength=n_classes) / len(y)
        return Fitted(np.tile(shares, (len(outer.test), 1)), pd.Series(dtype=float), None)

    steps = [("confounds", outer.adjuster)] if outer.adjuster else []
    split = partial(_split, cohort, every_column=model.selects_features)
    model, whole = tune(model, map(split, inner), np.unique(y)).model, split(outer)
    if model.selects_features:
        model.set_params(stable=whole.stable)
    else:
        steps.append(("selection", outer.selector))
    model.fit(whole.X_train, y, groups)
    probabilities = np.zeros((len(outer.test), n_classes))
    if len(outer.test):
        probabilities[:, model.classes_] = model.predict_proba(whole.X_test)
    return Fitted(
        probabilities,
        model.modality_importances_,
        None if len(outer.test) else Pipeline([*steps, ("model", model)]),
    )


def _view(matrices: Matrices, arm: Arm) -> Matrices:
    if arm.modality is None:
        return matrices
    own = [name for name in matrices.train.columns if split_column(name)[0] == arm.modality]
    return replace(matrices, train=matrices.train[own], test=matrices.test[own])


def _learnable(matrices: Matrices, cohort: Cohort) -> bool:
    rows = matrices.train.index[matrices.train.notna().any(axis=1)]
    return len(np.unique(cohort.y[rows])) > 1


def _split(cohort: Cohort, matrices: Matrices, every_column: bool) -> Split:
    train, test = matrices.unselected(cohort) if every_column else (matrices.train, matrices.test)
    y, stable = cohort.y, matrices.train.columns.tolist()
    return Split(train, y[train.index], test, y[test.index], cohort.groups[train.index], stable)
