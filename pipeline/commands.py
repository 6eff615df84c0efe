"""What each command does with its options. Each imports only what it needs."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainbraid.pipeline.errors import DataError, NoInputError, UsageError
from brainbraid.pipeline.resources import granted_memory
from brainbraid.pipeline.study.settings import StudySettings

if TYPE_CHECKING:
    from brainbraid.pipeline.participant import ParticipantRun

log = logging.getLogger(__name__)

Options = Mapping[str, Any]

_WARNINGS_SHOWN = 5


def run(options: Options) -> None:
    from brainbraid.pipeline.batch import (
        check_output,
        check_tracers,
        choose_participants,
        run_participants,
        start_output,
    )
    from brainbraid.pipeline.recipes import options_like

    if "like" in options:
        options = options_like(options["like"], options)
    bids, out = options["bids"], options["out"]
    labels = choose_participants(bids, options.get("participant_label", ()))
    job = _participant_run(options, len(labels))
    study = _study_settings(options) if "target" in options else None
    check_output(job)
    if "like" not in options:
        check_tracers(job)
    start_output(out)
    if options["level"] == "participant":
        run_participants(job, labels, cores=options["nprocs"], memory=options.get("mem", granted_memory()))
        return

    from brainbraid.pipeline.group import build_group
    from brainbraid.pipeline.locks import locked
    from brainbraid.workflows.anatomical.freesurfer.stats import MEASURES

    with locked(out / ".group.lock", out / "features"):
        features = build_group(
            bids,
            out,
            labels=labels if "participant_label" in options else (),
            sessions=job.sessions,
            filters=job.filters,
            subjects_dirs=job.subjects_dirs,
            freesurfer_measures=MEASURES[options.get("fs_measures", "all")],
            genotypes=options.get("genotypes", ()),
        )
    if study:
        fit({**options, "features": features, "study": out / "study"})


def submit(options: Options) -> None:
    from brainbraid.pipeline.batch import check_output, check_tracers, choose_participants
    from brainbraid.pipeline.cluster.settings import ClusterSettings
    from brainbraid.pipeline.cluster.submit import submit as submit_cohort
    from brainbraid.pipeline.recipes import options_like

    if "run_freesurfer" in options and os.environ.get("FS_LICENSE"):
        options = {"fs_license_file": Path(os.environ["FS_LICENSE"]), **options}
    options = {name: _anchored(value) for name, value in options.items()}
    own = options_like(options["like"], options) if "like" in options else options
    labels = choose_participants(options["bids"], options.get("participant_label", ()))
    # FreeSurfer is tried here only if the jobs will use this machine's.
    job = _participant_run(
        {**own, "level": "group" if "container" in options else "participant"}, len(labels)
    )
    check_output(job)
    if "like" not in options:
        check_tracers(job)
    study = _study_settings(options) if "target" in options else None
    submit_cohort(job, labels, options, study, _settings(ClusterSettings, options))


def status(options: Options) -> None:
    from brainbraid.pipeline.cluster.progress import show_status

    show_status(options["out"], everyone="all" in options)


def check(options: Options) -> None:
    from brainbraid.pipeline.check import check as check_cohort

    findings = check_cohort(
        options["bids"],
        options.get("participant_label", ()),
        fs_subjects_dir=options.get("fs_subjects_dir"),
        **_which_scans(options),
    )
    shown: Counter[tuple[str, str]] = Counter()
    for problem in findings.problems:
        shown[problem.severity, problem.topic] += 1
        if (
            problem.severity == "error"
            or "all" in options
            or shown["warning", problem.topic] <= _WARNINGS_SHOWN
        ):
            print(f"{problem.severity}: {problem.message}")
    for (severity, topic), count in shown.items():
        if severity != "error" and "all" not in options and count > _WARNINGS_SHOWN:
            print(f"warning: {count - _WARNINGS_SHOWN} more of the kind '{topic}'; --all lists them.")
    print("Found: " + ", ".join(f"{count} {name}" for name, count in findings.counts.items()) + ".")
    if errors := sum(problem.severity == "error" for problem in findings.problems):
        raise DataError(f"{errors} error(s): those scans or tables would fail. The rest can be processed.")
    print(f"No errors, {len(findings.problems)} warning(s).")


def fit(options: Options) -> None:
    settings = _study_settings(options)

    from brainbraid.pipeline.study.run import run_study

    run_study(
        options["features"],
        options["study"],
        settings,
        cores=options["nprocs"],
        memory=options.get("mem", granted_memory()),
        share=options.get("share"),
    )


def predict(options: Options) -> None:
    from brainbraid.pipeline.study.predict import predict_cohort

    predict_cohort(**_given(options, "study", "features", "out", "model", "modalities", "genotypes"))


def simulate(options: Options) -> None:
    from brainbraid.pipeline.simulate import simulate as simulate_cohort

    simulate_cohort(**_given(options, "bids", "participants", "random_seed"))
    log.info("Wrote a simulated cohort to %s", options["bids"])


def _participant_run(options: Options, people: int) -> "ParticipantRun":
    from brainbraid.pipeline.discovery.freesurfer import recon_dir, subjects_dirs
    from brainbraid.pipeline.participant import ParticipantRun
    from brainbraid.workflows.anatomical.freesurfer.settings import find_freesurfer
    from brainbraid.workflows.diffusion.settings import DiffusionSettings
    from brainbraid.workflows.pet.settings import PetSettings

    bids, out, named = options["bids"].absolute(), options["out"].absolute(), options.get("fs_subjects_dir")
    which = _which_scans(options)
    if "atlas" in options and not options["atlas"].is_file():
        raise NoInputError(f"The atlas {options['atlas']} does not exist.")
    pet = {name.removeprefix("pet_"): value for name, value in options.items() if name.startswith("pet_")}
    recon_all = None
    try:
        settings = {"dwi": _settings(DiffusionSettings, options), "pet": _settings(PetSettings, pet)}
        if "run_freesurfer" in options and options["level"] == "participant":
            threads = max(1, options.get("nprocs", 1) // max(1, people))
            recon_all = find_freesurfer(recon_dir(bids, out, named), options.get("fs_license_file"), threads)
        if "run_freesurfer" in options:
            named = named if named and named.exists() else None
    except ValueError as error:
        raise UsageError(str(error)) from None
    return ParticipantRun(
        bids,
        out,
        settings,
        **which,
        subjects_dirs=tuple(subjects_dirs(bids, out, named, which["derivatives"])),
        recon_all=recon_all,
        work_dir=options["work_dir"].absolute() if "work_dir" in options else None,
    )


def _which_scans(options: Options) -> dict[str, Any]:
    from brainbraid.pipeline.discovery.filters import read_filters

    derivatives = tuple(folder.absolute() for folder in options.get("derivatives", ()))
    if absent := [folder for folder in derivatives if not folder.is_dir()]:
        raise NoInputError(f"The derivatives folder {absent[0]} does not exist.")
    return {
        "sessions": tuple(label.removeprefix("ses-") for label in options.get("session_id", ())),
        "filters": read_filters(options["bids_filter_file"]) if "bids_filter_file" in options else None,
        "derivatives": derivatives,
    }


def _study_settings(options: Options) -> StudySettings:
    if "target" not in options:
        raise UsageError("Name the column to predict with --target.")
    if [name.lower() for name in options.get("confounds", ())] == ["none"]:
        options = {**options, "confounds": ()}
    settings: StudySettings = _settings(StudySettings, options)
    return settings


def _settings(kind: Any, options: Options) -> Any:
    """Fill a settings dataclass with the options of the same names."""
    given = _given(options, *(field.name for field in dataclasses.fields(kind)))
    lists = {name: tuple(dict.fromkeys(value)) for name, value in given.items() if isinstance(value, list)}
    paths = {name: value.absolute() for name, value in given.items() if hasattr(value, "absolute")}
    return kind(**given | lists | paths)


def _anchored(value: Any) -> Any:
    """Return an option with paths that hold in any job. A file keeps its name, by which its kin are found."""
    if isinstance(value, list):
        return list(map(_anchored, value))
    if isinstance(value, Path):
        return value.parent.resolve() / value.name if value.is_file() else value.resolve()
    return value


def _given(options: Options, *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
