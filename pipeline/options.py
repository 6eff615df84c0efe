"""The commands and their options. Nothing heavy is imported, so that ``--help`` answers at once."""

import argparse
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from brainbraid.models.devices import DEVICES
from brainbraid.models.registry import MODELS
from brainbraid.pipeline.cluster.settings import ClusterSettings
from brainbraid.pipeline.errors import UnknownLevelError, UsageError, did_you_mean
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.workflows.diffusion.tracking.settings import EDGES, TRACKERS, TrackingSettings

LEVELS = ("participant", "group")


def command_arguments(command: str) -> list[argparse.Action]:
    """Return the positional arguments and the options of a command."""
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    COMMANDS[command][0](parser)
    return parser._actions


def option_names(command: str) -> set[str]:
    return {action.dest for action in command_arguments(command) if action.option_strings}


def option_words(command: str, options: Mapping[str, Any]) -> list[list[str]]:
    """Spell out those of some parsed options that a command takes, so that it reads the same values."""
    spelt = []
    for action in command_arguments(command):
        if action.option_strings and action.dest in options:
            flag, value = action.option_strings[0], options[action.dest]
            values = [] if action.nargs == 0 else list(map(str, value if action.nargs else [value]))
            joined = len(values) == 1 and values[0].startswith("-")
            spelt.append([f"{flag}={values[0]}"] if joined else [flag, *values])
    return spelt


def command_line(*words: object, options: Mapping[str, Any] | None = None) -> str:
    """Write a command for the user to copy, with the given options of ``run``."""
    kept = {name: value for name, value in (options or {}).items() if name not in ("nprocs", "config")}
    spelt = [word for own in option_words("run", kept) for word in own]
    return shlex.join(["brainbraid", *map(str, words), *spelt])


def _run(command: argparse.ArgumentParser) -> None:
    _bids(command)
    command.add_argument("out", type=Path, metavar="OUT", help="the output folder")
    command.add_argument(
        "level",
        type=_level,
        choices=LEVELS,
        metavar="participant|group",
        help="process the scans, or gather the results",
    )
    command.add_argument(
        "--skip-bids-validator", action="store_true", help="taken as by other BIDS Apps; no validator is run"
    )
    _processing(command)


def _submit(command: argparse.ArgumentParser) -> None:
    _bids(command)
    command.add_argument("out", type=Path, metavar="OUT", help="the output folder")
    group = command.add_argument_group("Slurm", "--nprocs (default: 1) and --mem are for each person's task.")
    add, usual = group.add_argument, ClusterSettings
    add("--dry-run", action="store_true", help="print the scripts, and send and write nothing")
    add("--container", type=Path, metavar="IMAGE.sif", help="run this image, not the installed package")
    add("--partition", metavar="NAME", help="for every job")
    add("--account", metavar="NAME", help="for every job")
    add("--sbatch", action="append", metavar="OPTION", help="for every job, such as --qos=long; repeatable")
    add("--time", type=_time_limit, metavar="H:MM:SS", help="for each person's task (default: an estimate)")
    add("--max-running", type=_positive, metavar="N", help=f"tasks at once (default: {usual.max_running})")
    add("--people-per-task", type=_positive, metavar="N", help="where jobs are rationed (default: 1)")
    add("--max-array-size", type=_positive, metavar="N", help="default: the cluster's limit")
    add("--gpu", action="store_true", help="ask for a GPU for the study")
    add("--study-tasks", type=_positive, metavar="N", help="spread the study's fits over an array")
    add("--study-sbatch", action="append", metavar="OPTION", help="for the study's jobs only; repeatable")
    _processing(command)


def _status(command: argparse.ArgumentParser) -> None:
    command.add_argument("out", type=Path, metavar="OUT", help="the output folder")
    command.add_argument("--all", action="store_true", help="list everyone, with their logs")


def _processing(command: argparse.ArgumentParser) -> None:
    _selection(command)
    add = command.add_argument_group("processing").add_argument
    add("--work-dir", type=Path, metavar="DIR", help="keep intermediate results here, and reuse them")
    add("--like", type=Path, metavar="STUDY", help="make the features as they were made for this study")
    add = command.add_argument_group("diffusion").add_argument
    add(
        "--trackers",
        nargs="+",
        type=_one_of("tracker", TRACKERS),
        choices=TRACKERS,
        metavar="NAME",
        help=f"default: all of {' '.join(TRACKERS)}",
    )
    add("--seeds", type=int, metavar="N", help=f"per tracker (default: {TrackingSettings.seeds})")
    add("--hough-seeds", type=int, metavar="N", help="default: a twentieth of --seeds")
    add(
        "--edges",
        choices=EDGES,
        help="link the regions that a streamline passes through (default) or ends in",
    )
    add("--atlas", type=Path, metavar="FILE", help="a second atlas, in the template's space")
    add("--save-tractograms", action="store_true", help="keep the streamlines, as .tck files")
    add("--no-correction", action="store_false", dest="correct", help="for scans that are corrected already")
    add = command.add_argument_group("PET").add_argument
    add("--pet-reference", nargs="+", metavar="[TRACER=]REGION", help="default: cerebellar-grey")
    add("--pet-window", nargs="+", metavar="[TRACER=]FROM-TO", help="minutes (default: the last 30)")
    add = command.add_argument_group("FreeSurfer").add_argument
    add("--fs-subjects-dir", type=Path, metavar="DIR", help="recon-all output (default: the usual places)")
    add("--fs-measures", choices=("all", "dk136"), help="dk136: cortical volumes and thicknesses only")
    add("--run-freesurfer", action="store_true", help="run recon-all for whoever lacks it")
    add("--fs-license-file", type=Path, metavar="FILE", help="for --run-freesurfer (default: $FS_LICENSE)")
    _study(command, "study (group level)")


def _check(command: argparse.ArgumentParser) -> None:
    _bids(command)
    _selection(command)
    command.add_argument("--fs-subjects-dir", type=Path, metavar="DIR", help="recon-all output to check too")
    command.add_argument("--all", action="store_true", help="list every warning, not five of each kind")


def _fit(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "features", type=Path, metavar="FEATURES", help="a feature folder, such as OUT/features"
    )
    command.add_argument(
        "study", type=Path, metavar="STUDY", help="a new folder, for the report and the model"
    )
    _study(command, "study")
    command.add_argument(
        "--share", type=_share, metavar="K/N", help="do only this part of the fits; no report"
    )


def _predict(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("study", type=Path, metavar="STUDY", help="the output folder of `fit`, or OUT/study")
    add("features", type=Path, metavar="FEATURES", help="the new cohort's feature folder")
    add("out", type=Path, metavar="OUT", help="a new folder, for the predictions")
    add("--model", metavar="NAME", help="one of the study's models (default: its first)")
    add("--modalities", nargs="+", metavar="NAME", help="use only these (default: all that the model knows)")
    _genotypes(add)


def _simulate(command: argparse.ArgumentParser) -> None:
    command.add_argument("bids", type=Path, metavar="BIDS", help="a new or empty folder")
    command.add_argument("--participants", type=int, metavar="N", help="default: 24")
    command.add_argument("--random-seed", type=int, metavar="N", help="default: 0")


def _bids(command: argparse.ArgumentParser) -> None:
    command.add_argument("bids", type=Path, metavar="BIDS", help="the input directory, which is only read")


def _selection(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("which scans").add_argument
    add(
        "--participant-label",
        "--subject-label",
        nargs="+",
        metavar="LABEL",
        help="or a file with one on each line (default: everyone)",
    )
    add("--session-id", "--session-label", nargs="+", metavar="LABEL", help="default: every visit")
    add(
        "--bids-filter-file",
        type=Path,
        metavar="FILE",
        help="JSON: the entities that each kind of scan must have",
    )
    add("--derivatives", nargs="+", type=Path, metavar="DIR", help="QSIPrep or FreeSurfer output to use")


def _study(command: argparse.ArgumentParser, title: str) -> None:
    add, usual = command.add_argument_group(title).add_argument, StudySettings
    add("--target", metavar="COLUMN", help="the column of the participants table to predict")
    add("--classes", nargs="+", metavar="CLASS", help="the rows to keep; of two, the last is positive")
    add("--confounds", nargs="+", metavar="COLUMN", help="or none (default: age, sex, site, and head size)")
    add("--confounds-from", choices=("everyone", "controls"), help="whom to estimate their effects on")
    add("--combat", action="store_true", help="harmonise the sites' variances too, by ComBat")
    add("--modalities", nargs="+", metavar="NAME", help="default: every table")
    add(
        "--models",
        nargs="+",
        type=_one_of("model", MODELS),
        metavar="NAME",
        help=f"any of {' '.join(MODELS)} (default: auto)",
    )
    add("--folds", type=int, metavar="N", help=f"default: {usual.folds}")
    add("--inner-folds", type=int, metavar="N", help=f"for tuning (default: {usual.inner_folds})")
    add("--repeats", type=int, metavar="N", help=f"of the cross-validation (default: {usual.repeats})")
    add("--permutations", type=int, metavar="N", help="refit everything on this many shuffles of the labels")
    add("--site", metavar="COLUMN", help="also score each site with a model that never saw it")
    add("--exclude", type=Path, metavar="FILE", help="a table of people, visits or modalities to leave out")
    add("--subsamples", type=int, metavar="N", help=f"of stability selection (default: {usual.subsamples})")
    add("--max-features", type=int, metavar="N", help=f"kept per modality (default: {usual.max_features})")
    _genotypes(add)
    add("--max-snps", type=int, metavar="N", help=f"kept by association (default: {usual.max_snps})")
    add("--ancestry-components", type=int, metavar="N", help="adjust the association for these (default: 0)")
    add("--device", choices=DEVICES, help="default: auto, a GPU if there is one")
    add = command.add_argument
    add("--nprocs", "--n-cpus", type=_positive, metavar="N", help="cores to use (default: those granted)")
    add("--mem", "--mem-gb", type=_gigabytes, metavar="SIZE", help="such as 16G (default: what is granted)")
    add("--random-seed", type=int, metavar="N", help="default: 0")
    add("--config", type=Path, metavar="FILE.toml", help="options as TOML; the command line overrides it")


def _genotypes(add: Any) -> None:
    add(
        "--genotypes",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="bed, pgen or VCF; one, or one per chromosome",
    )


def _level(text: str) -> str:
    if text not in LEVELS:
        raise UnknownLevelError(
            f"The level is participant or group, not {text!r}.{did_you_mean(text, LEVELS)}"
        )
    return text


def _one_of(what: str, choices: Collection[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in choices:
            advice = did_you_mean(text, choices) or f" Choose from: {', '.join(choices)}."
            raise UsageError(f"There is no {what} {text!r}.{advice}")
        return text

    return check


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, found {text!r}")
    return int(text)


def _share(text: str) -> tuple[int, int]:
    part, _, parts = text.partition("/")
    if not (part.isdigit() and parts.isdigit() and 1 <= int(part) <= int(parts)):
        raise argparse.ArgumentTypeError(f"expected a part of a whole, such as 2/8, found {text!r}")
    return int(part), int(parts)


def _time_limit(text: str) -> str:
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise argparse.ArgumentTypeError(f"expected minutes, H:MM:SS or DAYS-HOURS, found {text!r}")
    return text


def _gigabytes(text: str) -> float:
    """Read a size. A bare number of 1,000 or more can only be MB, as other BIDS Apps take it."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([MGT])?i?B?", text, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 16G or 8000M, found {text!r}")
    unit = (match[2] or ("M" if float(match[1]) >= 1000 else "G")).upper()
    return float(match[1]) * {"M": 1 / 1024, "G": 1, "T": 1024}[unit]


COMMANDS = {
    "run": (_run, "process the scans (participant), or build the feature folder and fit (group)"),
    "check": (_check, "list every problem of a BIDS directory, in seconds"),
    "fit": (_fit, "cross-validate models on a feature folder, and save them"),
    "predict": (_predict, "apply a study's model to a new cohort"),
    "submit": (_submit, "send whoever is missing to Slurm, and after them the group level and the study"),
    "status": (_status, "show who is done, running, pending or failed, and why"),
    "simulate": (_simulate, "write a simulated BIDS cohort with known effects"),
}
