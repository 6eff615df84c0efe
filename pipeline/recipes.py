"""Making a new cohort's features as a study's were made."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from brainbraid.pipeline.errors import NoInputError, UsageError
from brainbraid.pipeline.formats import read_versioned
from brainbraid.pipeline.kinds import KINDS, plain_setting
from brainbraid.workflows.diffusion.tracking.settings import TRACKERS

MODEL_DESCRIPTION = "study.json"


def model_folder(study: Path) -> Path:
    """Return a study's ``model`` folder, given that, the study, or the output folder that holds it."""
    for folder in (study / "model", study, study / "study" / "model"):
        if (folder / MODEL_DESCRIPTION).is_file():
            return folder
    raise NoInputError(f"{study} holds no saved model. STUDY is what `fit` or `group --target` wrote.")


def options_like(study: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Add to a run's options the settings of a study's features. A contrary option is an error."""
    recipes = read_versioned(model_folder(study) / MODEL_DESCRIPTION, "model")["recipes"]
    if not recipes:
        raise UsageError(
            f"The features of {study} were not made by brainbraid, so it cannot make them again."
        )
    merged = dict(options)
    for modality, recipe in recipes.items():
        settings = dict(recipe)
        name, method = settings.pop("kind"), settings.pop("method")
        if name not in KINDS:
            continue
        if method != KINDS[name].method:
            raise UsageError(f"{modality} of {study} was made by another release's method. Use that release.")
        if settings.pop("source", None) and "derivatives" not in options:
            raise UsageError(
                f"{modality} of {study} was made from QSIPrep's output. Give yours with --derivatives."
            )
        for option, value in settings.items():
            if name == "pet":  # lists of TRACER=VALUE
                if f"pet_{option}" in options:
                    raise UsageError(f"--like sets --pet-{option}. Leave it out.")
                merged[f"pet_{option}"] = [*merged.get(f"pet_{option}", ()), *value]
                continue
            needs_file = option == "atlas" and value is not None
            if option not in options and not needs_file:
                merged |= {} if value is None else {option: value}
            elif plain_setting(options.get(option)) != value:
                raise UsageError(
                    f"--{option.replace('_', '-')} must be as in {study}, whose {modality} was made with "
                    + (
                        "an atlas of its own: give the same file."
                        if needs_file
                        else f"{value}. Leave it out."
                    )
                )
    used = [tracker for tracker in TRACKERS if any(name.split("_")[1:2] == [tracker] for name in recipes)]
    return ({"trackers": used} if used else {}) | merged
