"""``brainbraid submit``: find who is missing, and send them and the group level to Slurm."""

import logging
import math
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from brainbraid.pipeline.batch import start_output
from brainbraid.pipeline.check import check
from brainbraid.pipeline.cluster import launchers, slurm
from brainbraid.pipeline.cluster.history import JOBS, OUT_OF_MEMORY, OUT_OF_TIME, History, read_history
from brainbraid.pipeline.cluster.scripts import Job, clock, write_submission
from brainbraid.pipeline.cluster.settings import ClusterSettings
from brainbraid.pipeline.discovery.freesurfer import find_subjects
from brainbraid.pipeline.errors import DataError, NothingMatchedError, UsageError
from brainbraid.pipeline.features import recorded_genotypes
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.needs import Need, group_need, person_need, study_need
from brainbraid.pipeline.options import option_names, option_words
from brainbraid.pipeline.participant import ParticipantRun
from brainbraid.pipeline.people import read_people, some
from brainbraid.pipeline.receipts import ReceiptChecker
from brainbraid.pipeline.records import read_records
from brainbraid.pipeline.study.covariates import find_column
from brainbraid.pipeline.study.settings import StudySettings

log = logging.getLogger(__name__)

_SPARE_TIME = 3
"""A slow node or a busy file system must not cost a job its work."""
_SPARE_MEMORY = 1.25
_STUDY_CORES = 4
_NETWORK_FEATURES, _REGIONAL_FEATURES = 6328, 500
_ERRORS_SHOWN = 20


@dataclass(frozen=True)
class _Cohort:
    """What a look at every person showed."""

    missing: dict[str, Need]
    busy: list[str]
    done: int
    visits: int
    has_diffusion: bool
    files: list[Path]


def submit(
    run: ParticipantRun,
    labels: Sequence[str],
    options: Mapping[str, Any],
    study: StudySettings | None,
    settings: ClusterSettings,
) -> None:
    """Send what is missing, or print the script that would. ``options`` are handed on to the jobs."""
    if not settings.dry_run and not slurm.is_installed():
        raise slurm.SlurmError(
            "sbatch is not on the PATH. Use a login node, or read the scripts with --dry-run."
        )
    if not study and (settings.gpu or settings.study_tasks > 1 or settings.study_sbatch):
        raise UsageError("--gpu, --study-tasks and --study-sbatch are for a study. Name its --target.")
    if study:
        _check_columns(run, study)
    with nullcontext() if settings.dry_run else locked(run.out / JOBS / ".lock", run.out / JOBS):
        history = read_history(run.out)
        cohort = _survey(run, labels, options, settings, history)
        _check_cohort(run, list(cohort.missing))
        log.info(
            "%d up to date, %d in the queue already, %d to send%s",
            *(cohort.done, len(cohort.busy), len(cohort.missing)),
            f": {some(cohort.missing)}." if cohort.missing else ".",
        )
        script = _Planner(run, options, settings, cohort, history).script(study)
        if script is None:
            log.info("The group job is in the queue too. Nothing was sent.")
        elif settings.dry_run:
            print(script, end="")
        else:
            start_output(run.out)
            _send(script)
            log.info("Follow them with: brainbraid status %s", shlex.quote(str(run.out)))


def _survey(
    run: ParticipantRun,
    labels: Sequence[str],
    options: Mapping[str, Any],
    settings: ClusterSettings,
    history: History,
) -> _Cohort:
    image = launchers.image_name(settings.container) if settings.container else None
    receipts, recon_all = ReceiptChecker(run.out), "run_freesurfer" in options
    missing, busy, visits, kinds = {}, [], set(), set()
    files: list[Path] = []
    done = 0
    for label in labels:
        found, t1ws = run.find(label)
        request = run.request(found, t1ws, image, recon_all)
        visits |= {(label, acquisition.session) for acquisition in found}
        kinds |= {acquisition.kind for acquisition in found}
        files += request.files.values()
        if history.in_queue(label):
            busy.append(label)
            continue
        records = [record for record in read_records(run.out, label) if record.scan.kind != "freesurfer"]
        if not found and not any(record.usable for record in records):
            continue
        if records and receipts.holds(label, request) and all(own.is_whole(run.out) for own in records):
            done += 1
            continue
        need = person_need(found, run.settings["dwi"], recon_all)
        causes = [attempt.stopped_by() for attempt in history.people.get(label, ())]
        missing[label] = Need(
            need.seconds * 2 ** causes.count(OUT_OF_TIME), need.gigabytes * 2 ** causes.count(OUT_OF_MEMORY)
        )
    return _Cohort(missing, busy, done, len(visits) or len(labels), "dwi" in kinds, files)


def _check_columns(run: ParticipantRun, study: StudySettings) -> None:
    """Refuse a misspelt target now, and not after the last person's job."""
    features = run.out / "features"
    people = read_people(run.bids)
    if (features / "participants.tsv").exists():
        people = people.reindex(columns=people.columns.union(read_people(features).columns))
    find_column(people, study.target, "--target")
    if study.site:
        find_column(people, study.site, "--site")


def _check_cohort(run: ParticipantRun, labels: Sequence[str]) -> None:
    """Report the problems of whoever is to be sent. Only one that concerns everyone stops the submission."""
    if not labels:
        return
    problems = check(
        run.bids,
        labels,
        sessions=run.sessions,
        filters=run.filters,
        derivatives=run.derivatives,
        pet=run.settings["pet"],
    ).problems
    errors = [problem for problem in problems if problem.severity == "error"]
    if general := [problem.message for problem in errors if problem.topic == "table"]:
        raise DataError(f"{general[0]} Nothing was sent.")
    for problem in errors[:_ERRORS_SHOWN]:
        log.warning("Will fail: %s", problem.message)
    if problems:
        counts = len(errors), len(problems) - len(errors)
        log.info("%d error(s) and %d warning(s); `brainbraid check` lists them.", *counts)


def _send(script: str) -> None:
    done = subprocess.run(["bash", "-s"], input=os.fsencode(script), stderr=subprocess.PIPE)
    lines = done.stderr.decode(errors="replace").splitlines()
    for line in lines:
        log.info(line) if line.startswith("Sent ") else log.warning(line)
    if done.returncode:
        raise slurm.SlurmError(
            "Not every job was accepted. Those that were go on, and submitting again sends the rest. "
            "Where the cluster limits the jobs of a user, raise --people-per-task."
        )


@dataclass(frozen=True)
class _Planner:
    run: ParticipantRun
    options: Mapping[str, Any]
    settings: ClusterSettings
    cohort: _Cohort
    history: History

    def script(self, study: StudySettings | None) -> str | None:
        """Return the submission, or None if the queue holds all of it."""
        cohort, history = self.cohort, self.history
        if not (cohort.missing or cohort.busy or cohort.done or find_subjects(self.run.subjects_dirs)):
            raise NothingMatchedError(f"No scan in {self.run.bids} matches the labels and filters.")
        binds = self._binds() if self.settings.container else {}
        arrays = self._arrays(binds)
        later = self._later_jobs(study, binds, [job.name for job in arrays])
        if not arrays and self._are_queued(later):
            return None
        replaced = {own.job for own in history.queued if own.pending and "-participants-" not in own.name}
        made = [
            self.run.out / JOBS,
            *(path for path, writable in binds.items() if writable and path != self.run.out),
        ]
        return write_submission(history.next_folder, [*arrays, *later], made, sorted(replaced))

    def _arrays(self, binds: dict[Path, bool]) -> list[Job]:
        """Deal the people into arrays, the like with the like, since an array's tasks share one request."""
        settings, missing = self.settings, self.cohort.missing
        if not missing:
            return []
        labels = sorted(
            missing, key=lambda label: (math.ceil(missing[label].gigabytes), missing[label].seconds)
        )
        tasks = _chunks(labels, settings.people_per_task)
        count = math.ceil(len(tasks) / (settings.max_array_size or slurm.array_limit()))
        # The arrays share the throttle. Any that would be left no share wait for an earlier one.
        lanes = min(count, settings.max_running)
        command = [*self._run_level(binds, "participant"), '--participant-label "${people[@]}"']
        jobs = []
        for number, own in enumerate(_chunks(tasks, math.ceil(len(tasks) / count)), 1):
            needs = [sum((missing[label] for label in task), Need()) for task in own]
            side_by_side = min(settings.nprocs, settings.people_per_task)
            jobs.append(
                Job(
                    f"participants-{number}",
                    "Each task processes the people on its line of the list.",
                    command,
                    settings.nprocs,
                    settings.mem or _SPARE_MEMORY * side_by_side * max(need.gigabytes for need in needs),
                    settings.time or clock(_SPARE_TIME * max(need.seconds for need in needs)),
                    self._extras(),
                    tasks=len(own),
                    throttle=settings.max_running // lanes,
                    people=own,
                    after_any=[f"participants-{number - lanes}"] if number > lanes else [],
                )
            )
        return jobs

    def _later_jobs(
        self, study: StudySettings | None, binds: dict[Path, bool], arrays: list[str]
    ) -> list[Job]:
        settings, cohort, out = self.settings, self.cohort, self.run.out
        need = group_need(cohort.visits)
        group = Job(
            "group",
            "Builds the feature tables from whoever has finished, however the jobs before it ended.",
            self._run_level(binds, "group"),
            1,
            _SPARE_MEMORY * need.gigabytes,
            clock(_SPARE_TIME * need.seconds),
            self._extras(),
            after_any=[*arrays, *sorted({own.job for own in self.history.queued})],
        )
        if not study:
            return [group]

        gpu = settings.gpu or study.device == "cuda"
        options = {**self.options, "device": "cuda"} if gpu else self.options
        command = [
            *self._launcher(binds, gpu),
            shlex.join(["fit", str(out / "features"), str(out / "study")]),
            *map(shlex.join, option_words("fit", _handed_on(options))),
        ]
        networks = len(self.run.settings["dwi"].trackers) if cohort.has_diffusion else 0
        rounds = (len(study.models) + 2) * study.repeats + study.permutations + 2 * bool(study.site)
        need = study_need(
            cohort.visits, _REGIONAL_FEATURES + networks * _NETWORK_FEATURES, rounds * study.folds
        )
        cores = 1 if gpu else _STUDY_CORES
        whole = Job(
            "study-report" if settings.study_tasks > 1 else "study",
            "Fits whatever is not fitted yet, and writes the scores, the report and the model.",
            command,
            cores,
            _SPARE_MEMORY * need.gigabytes * (1 + cores) / 2,
            clock(_SPARE_TIME * need.seconds / cores / settings.study_tasks + 600),
            [*self._extras(), *(["--gres=gpu:1"] if gpu else []), *settings.study_sbatch],
            after_ok=["group"],
        )
        if settings.study_tasks == 1:
            return [group, whole]
        if settings.study_tasks > (limit := settings.max_array_size or slurm.array_limit()):
            raise UsageError(f"--study-tasks is {settings.study_tasks}, but an array may have {limit} tasks.")
        shares = replace(
            whole,
            name="study-fits",
            purpose="Each task does its share of the study's fits.",
            command=[*command, f'--share "$((SLURM_ARRAY_TASK_ID + 1))/{settings.study_tasks}"'],
            tasks=settings.study_tasks,
            throttle=settings.max_running,
        )
        return [group, shares, replace(whole, after_any=[shares.name])]

    def _are_queued(self, jobs: Sequence[Job]) -> bool:
        """Tell whether the last submission ends with these very commands, and is still at work on them."""
        others = self.history.others
        scripts = {own.job: os.fsdecode((own.submission / f"{own.job}.sh").read_bytes()) for own in others}
        return (
            bool(others and others[-1].queued)
            and list(scripts) == [job.name for job in jobs]
            and all(" \\\n    ".join([*job.command, "--nprocs"]) in scripts[job.name] for job in jobs)
        )

    def _run_level(self, binds: dict[Path, bool], level: str) -> list[str]:
        for_study = option_names("fit") - {"random_seed"}
        options = {name: value for name, value in _handed_on(self.options).items() if name not in for_study}
        return [
            *self._launcher(binds, gpu=False),
            shlex.join(["run", str(self.run.bids), str(self.run.out), level]),
            *map(shlex.join, option_words("run", options)),
        ]

    def _launcher(self, binds: dict[Path, bool], gpu: bool) -> list[str]:
        if not self.settings.container:
            return launchers.installed()
        return launchers.contained(self.settings.container, binds, self.run.out / JOBS / "cache", gpu)

    def _binds(self) -> dict[Path, bool]:
        values = [value for name, value in _handed_on(self.options).items() if name != "container"]
        named = [own for value in values for own in (value if isinstance(value, list) else [value])]
        named += recorded_genotypes(self.run.out / "features")
        written = [self.run.out, self.run.work_dir]
        if "run_freesurfer" in self.options and (subjects := self.options.get("fs_subjects_dir")):
            written.append(None if subjects.is_relative_to(self.run.bids) else subjects)
        return launchers.work_out_binds(
            self.run.bids,
            [
                *(path for path in named if isinstance(path, Path)),
                *(p.resolve() for p in self.run.subjects_dirs),
            ],
            filter(None, written),
            [*self.cohort.files, self.run.bids / "participants.tsv"],
        )

    def _extras(self) -> list[str]:
        named = {"partition": self.settings.partition, "account": self.settings.account}
        return [
            *(f"--{name}={shlex.quote(value)}" for name, value in named.items() if value),
            *self.settings.sbatch,
        ]


def _handed_on(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what a script sets itself. The tables take in everyone who is done, not only these labels."""
    own = ("nprocs", "mem", "config", "participant_label")
    return {name: value for name, value in options.items() if name not in own}


def _chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
