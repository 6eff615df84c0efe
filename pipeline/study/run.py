"""A whole study, from the feature folder to its files."""

import logging
import math
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from brainbraid.models.devices import resolve_device
from brainbraid.pipeline.atomic import claim, remove_drafts
from brainbraid.pipeline.errors import UsageError
from brainbraid.pipeline.formats import write_versioned
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.needs import PROCESS_GB, fit_gigabytes
from brainbraid.pipeline.study import checks
from brainbraid.pipeline.study.crossval import cross_validate, fit_share
from brainbraid.pipeline.study.design import Design, make_design
from brainbraid.pipeline.study.plan import Plan
from brainbraid.pipeline.study.report import SETTINGS, gather_findings, write_report
from brainbraid.pipeline.study.saved import SavedStudy, save_study
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.pipeline.workers import Workers

log = logging.getLogger(__name__)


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
    study = study.absolute()
    work = study / "work"
    claim(study, "study")
    processes = max(1, int(min(cores, memory / PROCESS_GB - 1)))
    with Workers(processes, 1, warm="brainbraid.pipeline.study.tasks") as workers:
        design = make_design(features, settings, work)
        _announce(design)
        aucs = checks.covariate_aucs(design)
        if settings.confounds is None:
            checks.refuse_to_erase(design, aucs)
        try:
            device = resolve_device(settings.device)
        except ValueError as error:
            raise UsageError(str(error)) from None
        room = memory - fit_gigabytes(design.X.size) / 2  # less what this process holds
        workers.keep(max(1, int(min(processes, room / fit_gigabytes(design.X.size)))))
        if share:
            _do_share(design, settings, work, workers, device, cores, share)
            return
        with locked(work / ".lock", study):
            for running in work.glob(".share-*.lock"):
                with locked(running, study):
                    pass
            remove_drafts(study, ".*")
            plan = Plan(design, settings, work)
            outcome = cross_validate(plan, workers, work, device, cores)
            workers.close()
            findings = gather_findings(plan, outcome, aucs, device)
            auc = findings.tables["scores"].set_index("model")["auc"][list(settings.models)].to_dict()
            (study / SETTINGS).unlink(missing_ok=True)
            save_study(
                study / "model",
                SavedStudy.of(design, outcome.final, auc),
                outcome.pipelines,
            )
            write_report(study, plan, findings)
            write_versioned(study / SETTINGS, "study", asdict(settings) | _resolved(design, features, device))
    for caution in findings.cautions:
        log.warning("Caution: %s", caution)
    log.info("%s\nReport: %s", " ".join(findings.verdict), study / "report.html")


def _do_share(
    design: Design,
    settings: StudySettings,
    work: Path,
    workers: Workers,
    device: str,
    cores: int,
    share: tuple[int, int],
) -> None:
    """Shares run beside each other, but never beside a whole run, which tidies the work folder."""
    with ExitStack() as stack:
        with locked(work / ".lock", work.parent):
            stack.enter_context(locked(work / f".share-{share[0]}.lock", work.parent))
            plan = Plan(design, settings, work)
        fit_share(plan, workers, work, device, cores, share)
    log.info("Share %d of %d is done. The same command without --share writes the report.", *share)


def _resolved(design: Design, features: Path, device: str) -> dict[str, object]:
    """Return what the settings that were left open came to."""
    return {
        "features": features.absolute(),
        "classes": design.classes,
        "confounds": [covariate.name for covariate in design.confounds],
        "modalities": design.present.columns.tolist(),
        "device": device,
    }


def _announce(design: Design) -> None:
    counts = ", ".join(f"{(design.y == code).sum()} {name}" for code, name in enumerate(design.classes))
    positive = f"; {design.classes[1]} is positive" if len(design.classes) == 2 else ""
    log.info("%s: %s%s. %d rows left out.", design.target, counts, positive, len(design.left_out))
    removed = [own.name + " (from volumes)" * (own.name in design.only) for own in design.confounds]
    log.info("Confounds removed: %s.", ", ".join(removed) or "none")
