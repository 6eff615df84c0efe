"""Starting a study: its folder and its worker processes. Light to import."""

import math
import shutil
from pathlib import Path

from brainbraid.pipeline.atomic import claim
from brainbraid.pipeline.errors import BrainbraidError
from brainbraid.pipeline.needs import PROCESS_GB
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.pipeline.workers import Workers


def run_study(
    features: Path,
    study: Path,
    settings: StudySettings,
    *,
    cores: int = 1,
    memory: float = math.inf,
    share: tuple[int, int] | None = None,
) -> None:
    """Cross-validate the models and baselines, and write the scores, the report and the saved model.

    ``share``, as (2, 8), does only that part of the fits and keeps them for a later whole run.
    """
    study, new = study.absolute(), not study.exists()
    claim(study, "study")
    processes = max(1, int(min(cores, memory / PROCESS_GB - 1)))
    try:
        with Workers(processes, 1, warm="brainbraid.pipeline.study.tasks") as workers:
            # This takes seconds, in which the workers load their libraries too.
            from brainbraid.pipeline.study.stages import conduct

            conduct(features, study, settings, workers, cores, memory, share)
    except BrainbraidError:
        if new and not any(study.glob("[!.]*")):
            shutil.rmtree(study, ignore_errors=True)
        raise
