"""What each command does with its options. Each imports only what it needs."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainbraid.pipeline.errors import DataError, NoInputError, UsageError
from brainbraid.pipeline.options import command_line
from brainbraid.pipeline.resources import granted_memory
from brainbraid.pipeline.study.settings import StudySettings

if TYPE_CHECKING:
    from brainbraid.pipeline.participant import ParticipantRun

log = logging.getLogger(__name__)

Options = Mapping[str, Any]

_WARNINGS_SHOWN = 5


def run(options: Options) -> None:
    from brainbraid.pipeline.output import start_output
    from brainbraid.pipeline.preflight import check_columns

    job, labels = _prepare(options, needs_recon_all=options["level"] == "participant")
    study = _study_settings(options) if "target" in options else None
    if options["level"] == "group":
        _group(options, job, labels)
        return

    from brainbraid.pipeline.batch import run_participants

    if study:
        check_columns(job, study)
    start_output(job.bids, job.out)
    run_participants(job, labels, cores=options["nprocs"], memory=options.get("mem", granted_memory()))
    if study or "participant_label" not in options:  # An array's task has no next step.
        kept = options if study or "like" in options else {**options, "target": "COLUMN"}
        log.info("Next: %s", command_line(options["bids"], options["out"], "group", options=kept))


def _group(options: Options, job: ParticipantRun, labels: list[str]) -> None:
    from brainbraid.pipeline.discovery.freesurfer import find_subjects
    from brainbraid.pipeline.group import build_group, nothing_finished
    from brainbraid.pipeline.locks import locked
    from brainbraid.pipeline.output import start_output
    from brainbraid.workflows.anatomical.freesurfer.stats import MEASURES

    bids, out = options["bids"], options["out"]
    if not any(out.glob("sub-*/records")) and not find_subjects(job.subjects_dirs):
        raise nothing_finished(bids, out)
    start_output(bids, out)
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
    if "target" in options:
        fit({**options, "features": features, "study": out / "study"})
    else:
        study = options.get("like", "STUDY")
        log.info("To score it with a model: %s", command_line("predict", study, features, "PREDICTIONS"))
        if "like" not in options:
            log.info("To fit one, add --target COLUMN.")


def submit(options: Options) -> None:
    from brainbraid.pipeline.cluster.settings import ClusterSettings
    from brainbraid.pipeline.cluster.submit import submit as submit_cohort

    if "run_freesurfer" in options and os.environ.get("FS_LICENSE"):
        options = {"fs_license_file": Path(os.environ["FS_LICENSE"]), **options}
    options = {name: _anchored(value) for name, value in options.items()}
    # FreeSurfer is tried here only if the jobs will use this machine's.
    job, labels = _prepare(options, needs_recon_all="container" not in options)
    study = _study_settings(options) if "target" in options else None
    submit_cohort(job, labels, options, study, _settings(ClusterSettings, options))


def status(options: Options) -> None:
    from brainbraid.pipeline.cluster.progress import show_status

    show_status(options["out"], everyone="all" in options)


def check(options: Options) -> None:
    from brainbraid.pipeline.check import check as check_cohort
    from brainbraid.pipeline.output import check_input
    from brainbraid.pipeline.preflight import read_labels

    check_input(options["bids"])
    findings = check_cohort(
        options["bids"],
        read_labels(options["bids"], options.get("participant_label", ())),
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
    log.info("Next: %s", command_line(options["bids"], "OUT", "participant", options=options))


def fit(options: Options) -> None:
    settings = _study_settings(options)

    from brainbraid.pipeline.study.run import run_study

    run_study(
        _feature_folder(options["features"]),
        options["study"],
        settings,
        cores=options["nprocs"],
        memory=options.get("mem", granted_memory()),
        share=options.get("share"),
    )


def predict(options: Options) -> None:
    from brainbraid.pipeline.study.predict import predict_cohort

    features = _feature_folder(options["features"])
    predict_cohort(options["study"], features, **_given(options, "out", "model", "modalities", "genotypes"))


def simulate(options: Options) -> None:
    from brainbraid.pipeline.simulate import simulate as simulate_cohort

    simulate_cohort(**_given(options, "bids", "participants", "random_seed"))
    log.info("Wrote a simulated cohort to %s; its target is diagnosis.", options["bids"])
    log.info("Next: %s", command_line(options["bids"], "OUT", "participant"))


def _feature_folder(folder: Path) -> Path:
    """Take an output folder for the feature folder in it, and name what else was given by mistake."""
    if (folder / "features").is_dir() and (folder / "status.tsv").exists():
        return folder / "features"
    if (folder / "model").is_dir() and (folder / "scores.tsv").exists():
        raise UsageError(
            f"{folder} is a study. The order is `fit FEATURES STUDY`, `predict STUDY FEATURES OUT`."
        )
    if (folder / "dataset_description.json").exists() and any(folder.glob("sub-*")):
        raise NoInputError(f"{folder} holds scans. Give the features that `brainbraid BIDS OUT group` makes.")
    return folder


def _prepare(options: Options, *, needs_recon_all: bool) -> tuple[ParticipantRun, list[str]]:
    """Check the folders and options of ``run`` or ``submit``; return what to do, and for whom."""
    from brainbraid.pipeline.output import check_input, check_output
    from brainbraid.pipeline.preflight import check_tracers, choose_participants
    from brainbraid.pipeline.recipes import options_like

    bids, asked = options["bids"], options.get("participant_label", ())
    check_input(bids)
    labels = choose_participants(bids, asked)
    check_output(bids, options["out"], options.get("work_dir"), whole=not asked)
    if "like" in options:
        return _participant_run(options_like(options["like"], options), len(labels), needs_recon_all), labels
    job = _participant_run(options, len(labels), needs_recon_all)
    check_tracers(job)
    return job, labels


def _participant_run(options: Options, people: int, needs_recon_all: bool) -> ParticipantRun:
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
        if "run_freesurfer" in options and needs_recon_all:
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
    if len(classes := options.get("classes", ())) == 1:  # One class alone could not be meant.
        options = {**options, "classes": classes[0].split(",")}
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
