"""``brainbraid submit``: find who is missing, and send them and the group level to Slurm."""

import logging
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from brainbraid.pipeline.check import check_tables
from brainbraid.pipeline.cluster import slurm
from brainbraid.pipeline.cluster.history import (
    JOBS,
    job_name,
    read_history,
)
from brainbraid.pipeline.cluster.plan import Planner
from brainbraid.pipeline.cluster.settings import ClusterSettings
from brainbraid.pipeline.cluster.survey import survey
from brainbraid.pipeline.errors import DataError, UsageError
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.options import command_line
from brainbraid.pipeline.output import start_output
from brainbraid.pipeline.participant import ParticipantRun
from brainbraid.pipeline.preflight import check_columns
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.workflows.messages import some

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 20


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
            "sbatch is not on the PATH. Use a login node, read the scripts with --dry-run, "
            f"or run here: {command_line(run.bids, run.out, 'participant')}"
        )
    if not study and (settings.gpu or settings.study_tasks > 1 or settings.study_sbatch):
        raise UsageError("--gpu, --study-tasks and --study-sbatch are for a study. Name its --target.")
    if errors := [problem.message for problem in check_tables(run.bids)[1] if problem.severity == "error"]:
        raise DataError(f"{errors[0]} Nothing was sent.")
    if study:
        check_columns(run, study)
    with nullcontext() if settings.dry_run else locked(run.out / JOBS / ".lock", run.out / JOBS):
        history = read_history(run.out)
        cohort = survey(run, labels, options, settings, history)
        for error in cohort.errors[:_ERRORS_SHOWN]:
            log.warning("Will fail: %s", error)
        if len(cohort.errors) > _ERRORS_SHOWN:
            log.warning("`brainbraid check` lists all %d errors.", len(cohort.errors))
        log.info(
            "%d up to date, %d in the queue already, %d to send%s",
            *(cohort.done, len(cohort.busy), len(cohort.missing)),
            f": {some(cohort.missing)}." if cohort.missing else ".",
        )
        script = Planner(run, options, settings, cohort, history).script(study)
        if script is None:
            log.info("The group job is in the queue too. Nothing was sent.")
        elif settings.dry_run:
            print(script, end="")
        else:
            start_output(run.bids, run.out)
            _send(script, history.next_folder)
            log.info("They will write %s.", run.out / ("study/report.html" if study else "features"))
            log.info("Follow them with: %s", command_line("status", run.out))


def _send(script: str, folder: Path) -> None:
    done = subprocess.run(["bash", "-s"], input=os.fsencode(script), stderr=subprocess.PIPE)
    lines = done.stderr.decode(errors="replace").splitlines()
    for line in lines:
        log.info(line) if line.startswith("Sent ") else log.warning(line)
    if done.returncode and not any(line.startswith("Sent ") for line in lines):
        # A job may be in the queue though sbatch timed out, and then needs its folder.
        if not slurm.queue([job_name(folder, path.stem) for path in folder.glob("*.sh")]):
            shutil.rmtree(folder, ignore_errors=True)
        raise slurm.SlurmError(
            "Slurm refused the first job; it says why above. `sinfo` lists the partitions, "
            "and --people-per-task makes fewer jobs."
        )
    if done.returncode:
        raise slurm.SlurmError(
            "Not every job was accepted. Those that were go on, and submitting again sends the rest. "
            "Where the cluster limits the jobs of a user, raise --people-per-task."
        )
