"""The jobs of a submission: what each runs, what it asks for and what it waits for."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from brainbraid.pipeline.cluster import launchers, slurm
from brainbraid.pipeline.cluster.history import JOBS, History
from brainbraid.pipeline.cluster.scripts import Job, clock, write_submission
from brainbraid.pipeline.cluster.settings import ClusterSettings
from brainbraid.pipeline.cluster.survey import Survey
from brainbraid.pipeline.discovery.freesurfer import find_subjects
from brainbraid.pipeline.errors import NothingMatchedError, UsageError
from brainbraid.pipeline.features import recorded_genotypes
from brainbraid.pipeline.needs import Need, group_need, study_need
from brainbraid.pipeline.options import option_names, option_words
from brainbraid.pipeline.participant import ParticipantRun
from brainbraid.pipeline.study.settings import StudySettings

_SPARE_TIME = 3
"""A slow node or a busy file system must not cost a job its work."""
_SPARE_MEMORY = 1.25
_STUDY_CORES = 4
_NETWORK_FEATURES, _REGIONAL_FEATURES = 6328, 500


@dataclass(frozen=True)
class Planner:
    """Turns a survey into the script that sends its jobs."""

    run: ParticipantRun
    options: Mapping[str, Any]
    settings: ClusterSettings
    cohort: Survey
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
            self.run.out / JOBS / (launchers.TEMPORARY if binds else ""),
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
        cores = 1 if gpu else min(_STUDY_CORES, slurm.node_cores(settings.partition) or _STUDY_CORES)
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
        return launchers.contained(self.settings.container, binds, self.run.out / JOBS, gpu)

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
