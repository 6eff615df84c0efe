"""The stages of a study, from the feature folder to its files."""

import logging
import math
import shlex
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from brainbraid.models.blocks import modality_columns
from brainbraid.models.devices import resolve_device
from brainbraid.pipeline.atomic import remove_drafts
from brainbraid.pipeline.errors import UsageError
from brainbraid.pipeline.formats import write_versioned
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.needs import PROCESS_GB, fit_gigabytes
from brainbraid.pipeline.study import checks, prose
from brainbraid.pipeline.study.crossval import cross_validate, fit_share
from brainbraid.pipeline.study.design import Design, make_design
from brainbraid.pipeline.study.plan import Plan
from brainbraid.pipeline.study.report import SETTINGS, gather_findings, write_report
from brainbraid.pipeline.study.saved import SavedStudy, save_study
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.pipeline.workers import Workers
from brainbraid.workflows.messages import some

log = logging.getLogger(__name__)

_SMALL_GB = 2  # under this, the estimate is mostly that of the libraries, and too rough to stop for


def conduct(
    features: Path,
    study: Path,
    settings: StudySettings,
    workers: Workers,
    cores: int,
    memory: float,
    share: tuple[int, int] | None,
) -> None:
    """Do the work of `run_study`, in a folder that is claimed already."""
    work = study / "work"
    design = make_design(features, settings, work)
    _announce(design)
    aucs = checks.covariate_aucs(design)
    if settings.confounds is None:
        checks.refuse_to_erase(design, aucs)
    try:
        device = resolve_device(settings.device)
    except ValueError as error:
        raise UsageError(str(error)) from None
    workers.keep(_room_for_workers(design, cores, memory))

    with ExitStack() as whole_run, ExitStack() as part:
        # Shares run beside each other, but never beside a whole run, which tidies the work folder.
        whole_run.enter_context(locked(work / ".lock", study))
        if share:
            part.enter_context(locked(work / f".share-{share[0]}.lock", study))
        else:
            _wait_for_shares(work)
        plan = Plan(design, settings, work)
        del design  # The plan's maps its features from disk.
        if share:
            whole_run.close()
            fit_share(plan, workers, work, device, cores, share)
            log.info("Share %d of %d is done. The same command without --share writes the report.", *share)
            return
        remove_drafts(study, ".*")
        outcome = cross_validate(plan, workers, work, device, cores)
        workers.close()
        findings = gather_findings(plan, outcome, aucs, device)
        auc = findings.tables["scores"].set_index("model")["auc"][list(settings.models)].to_dict()
        (study / SETTINGS).unlink(missing_ok=True)
        save_study(study / "model", SavedStudy.of(plan.design, outcome.final, auc), outcome.pipelines)
        write_report(study, plan, findings)
        write_versioned(
            study / SETTINGS, "study", asdict(settings) | _resolved(plan.design, features, device)
        )
    for caution in findings.cautions:
        log.warning("Caution: %s", caution)
    log.info("%s\nReport: %s", " ".join(findings.verdict), study / "report.html")
    named = shlex.quote(str(study))
    made = f", having run its scans with `--like {named}`" * bool(plan.design.recipes)
    log.info("To score a new cohort%s: brainbraid predict %s NEW_FEATURES PREDICTIONS", made, named)


def _room_for_workers(design: Design, cores: int, memory: float) -> int:
    """Return how many workers fit in memory, and stop if a large study leaves room for none."""
    each = fit_gigabytes(design.X.size)
    count = min(cores, (memory - PROCESS_GB) / each)
    if count < 1 and each > _SMALL_GB:
        widths = {name: len(own) for name, own in modality_columns(design.X.columns.tolist()).items()}
        widest = (f"{name} ({widths[name]:,})" for name in sorted(widths, key=lambda name: -widths[name]))
        raise UsageError(
            f"{len(design.X):,} rows of {design.X.shape[1]:,} features need about "
            f"{math.ceil(PROCESS_GB + each)} GB of memory, and there are {memory:.3g}. Use a larger machine, "
            f"or fewer --modalities; the widest are {some(widest, 3)}. A larger --mem tries all the same."
        )
    if count < cores and each > _SMALL_GB:
        log.info("A worker needs about %.1f GB, so memory allows %d of %d cores.", each, count, cores)
    return max(1, int(count))


def _wait_for_shares(work: Path) -> None:
    for running in work.glob(".share-*.lock"):
        with locked(running, work.parent):
            pass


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
    counts = prose.class_counts(design.y, design.classes)
    positive = f"; {design.classes[1]} is positive" if len(design.classes) == 2 else ""
    log.info("%s: %s%s. %d rows left out.", design.target, counts, positive, len(design.left_out))
    removed = [own.name + " (from volumes)" * (own.name in design.only) for own in design.confounds]
    log.info("Confounds removed: %s.", ", ".join(removed) or "none")
