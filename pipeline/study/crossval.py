"""Running a study's plan in worker processes, and gathering the held-out predictions."""

import logging
import shutil
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from brainbraid.models.blocks import Floats, Ints
from brainbraid.models.evaluation import scores
from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.study.plan import Arm, Partition, Plan
from brainbraid.pipeline.study.snps import choose_snps
from brainbraid.pipeline.study.tasks import Fit, Fitted, cached_fit, make_matrices
from brainbraid.pipeline.workers import Workers
from brainbraid.workflows.cohort.data import Matrices, unstash

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_MESSAGES = 15


@dataclass(frozen=True)
class Outcome:
    probabilities: dict[str, Floats]
    """Per arm, (repeats, rows, classes), all out of fold."""
    folds: Ints
    """(repeats, rows): the fold that held each row out."""
    lead_fits: list[Fitted]
    """The first model on each outer fold."""
    site_out: Floats | None
    """(rows, classes) from the first model without the row's site; NaN where it could not be held out."""
    permuted_aucs: list[float]
    pipelines: dict[str, Pipeline]
    """Each model, fitted on everyone."""
    final: Matrices


@dataclass(frozen=True)
class _Schedule:
    """A study's partitions, and the fits on them by name."""

    rounds: list[list[Partition]]
    sites: dict[str, Partition]
    shuffles: list[list[Partition]]
    fits: dict[Any, Fit]
    shuffled_fits: dict[Any, Fit]


def _schedule(plan: Plan, device: str) -> _Schedule:
    settings, lead = plan.settings, plan.models[0]

    def fit(arm: Arm, partition: Partition) -> Fit:
        return Fit(arm, partition, device, settings.random_seed)

    rounds = [plan.folds(repeat) for repeat in range(settings.repeats)]
    sites = plan.sites() if settings.site else {}
    final = plan.final()
    fits: dict[Any, Fit] = {(arm.name, "final"): fit(arm, final) for arm in plan.models}
    fits |= {(lead.name, "site", name): fit(lead, partition) for name, partition in sites.items()}
    slow_first = sorted([*plan.models, *plan.baselines], key=lambda arm: arm.model == "ridge")
    for arm in slow_first:
        for repeat, partitions in enumerate(rounds):
            fits |= {(arm.name, repeat, k): fit(arm, partition) for k, partition in enumerate(partitions)}
    shuffles = [plan.folds(0, number) for number in range(settings.permutations)]
    shuffled = {(n, k): fit(lead, part) for n, own in enumerate(shuffles) for k, part in enumerate(own)}
    return _Schedule(rounds, sites, shuffles, fits, shuffled)


def _fit_all(
    plan: Plan, schedule: _Schedule, workers: Workers, work: Path, cores: int
) -> tuple[dict[str, Path], dict[Any, Fitted], dict[Any, Fitted]]:
    """Return the matrices of each training set, the fits, and the fits on shuffled labels."""
    fits = schedule.fits
    every = [*fits.values(), *schedule.shuffled_fits.values()]
    choose_snps(plan, (training for job in every for training in job.sets), cores)
    needs = {name: {training.key: training for training in job.sets} for name, job in fits.items()}
    sets = {key: training for own in needs.values() for key, training in own.items()}
    sets = dict(sorted(sets.items(), key=lambda item: -item[1].selection.n_subsamples))
    paths = _run(workers, partial(make_matrices, work=work), sets, "training sets")
    jobs = {name: (job, [paths[key] for key in needs[name]]) for name, job in fits.items()}
    done = _run(workers, partial(cached_fit, work=work), jobs, "fits")
    shuffled = {name: (job, None) for name, job in schedule.shuffled_fits.items()}
    return paths, done, _run(workers, partial(cached_fit, work=work), shuffled, "fits on shuffled labels")


def fit_share(
    plan: Plan, workers: Workers, work: Path, device: str, cores: int, share: tuple[int, int]
) -> None:
    """Fill the cache with one part of the fits. Those on one partition share matrices, and stay together."""
    schedule = _schedule(plan, device)
    every = [*schedule.fits.values(), *schedule.shuffled_fits.values()]
    own = set(list(dict.fromkeys(id(job.partition) for job in every))[share[0] - 1 :: share[1]])
    fits, shuffled = (
        {name: job for name, job in jobs.items() if id(job.partition) in own}
        for jobs in (schedule.fits, schedule.shuffled_fits)
    )
    _fit_all(plan, replace(schedule, fits=fits, shuffled_fits=shuffled), workers, work, cores)


def cross_validate(plan: Plan, workers: Workers, work: Path, device: str, cores: int) -> Outcome:
    settings, design, lead = plan.settings, plan.design, plan.models[0]
    shape = (len(design.y), len(design.classes))
    schedule = _schedule(plan, device)
    rounds, sites, shuffles = schedule.rounds, schedule.sites, schedule.shuffles
    _tidy(plan, work, {training.key for job in schedule.fits.values() for training in job.sets})
    paths, done, permuted = _fit_all(plan, schedule, workers, work, cores)

    def pool(
        results: Mapping[Any, Fitted], prefix: tuple[Any, ...], partitions: Mapping[Any, Partition]
    ) -> Floats:
        pooled = np.full(shape, np.nan)
        for name, partition in partitions.items():
            pooled[partition.outer.test] = results[(*prefix, name)].probabilities
        return pooled

    def numbered(partitions: list[Partition]) -> Ints:
        fold = np.zeros(shape[0], np.intp)
        for k, partition in enumerate(partitions):
            fold[partition.outer.test] = k
        return fold

    return Outcome(
        {
            arm.name: np.stack(
                [pool(done, (arm.name, r), dict(enumerate(own))) for r, own in enumerate(rounds)]
            )
            for arm in [*plan.models, *plan.baselines]
        },
        np.stack([numbered(partitions) for partitions in rounds]),
        [done[lead.name, repeat, k] for repeat in range(settings.repeats) for k in range(settings.folds)],
        pool(done, (lead.name, "site"), sites) if sites else None,
        [
            scores(
                own[0].outer.cohort.y, pool(permuted, (n,), dict(enumerate(own)))[None], numbered(own)[None]
            )["auc"]
            for n, own in enumerate(shuffles)
        ],
        {arm.name: done[arm.name, "final"].pipeline for arm in plan.models},
        unstash(paths[plan.final().outer.key]),
    )


def _run(
    workers: Workers, function: Callable[[Any], Any], jobs: Mapping[Any, Any], what: str
) -> dict[Any, Any]:
    names: dict[int, Hashable] = {id(job): name for name, job in jobs.items()}
    results: dict[Any, Any] = {}
    said = time.monotonic()
    if jobs:
        log.info("%d %s", len(jobs), what)
    for job, result in workers.map(function, jobs.values()):
        if isinstance(result, ValueError) and isinstance(job, tuple):
            raise DataError(f"{job[0].arm.name} cannot be fitted: {result}") from result
        if isinstance(result, BaseException):
            raise result
        results[names[id(job)]] = result
        if time.monotonic() - said > _SECONDS_BETWEEN_MESSAGES:
            said = time.monotonic()
            log.info("  %d of %d %s done", len(results), len(jobs), what)
    return results


def _tidy(plan: Plan, work: Path, needed: set[str]) -> None:
    """Remove what earlier settings and files left, and a killed run's locks; the caller owns the folder."""
    kept = {work / "matrices" / key for key in needed}
    if plan.snps and plan.design.genotyped:
        kept |= {plan.snps.folder, *plan.design.genotyped.calls.copies}
    for kind in ("matrices", "snps", "genotypes"):
        for folder in set(work.glob(f"{kind}/[!.]*/")) - kept:
            shutil.rmtree(folder)
    for lock in work.glob("fits/*.lock"):
        lock.unlink()
