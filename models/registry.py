"""The names of the estimators and models. Importing this module loads none of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brainbraid.models.base import FusionClassifier

# Class name -> its module in brainbraid.models. These are exported, and only these are saved and loaded.
ESTIMATORS = {
    "BlockEncoder": "blocks",
    "ConfoundRegression": "confounds",
    "StabilitySelection": "stability",
    "Ridge": "linear",
    "Lasso": "linear",
    "LateFusion": "late",
    "NetworkMean": "networks",
    "DiscriminativeFusion": "dfuse",
}


@dataclass(frozen=True)
class Model:
    """What a name in ``--models`` stands for."""

    estimator: str  # a key of ESTIMATORS
    summary: str
    settings: Mapping[str, Any] = field(default_factory=dict)


MODELS: dict[str, Model] = {
    "ridge": Model("Ridge", "ridge logistic regression on all features"),
    "lasso": Model("Lasso", "sparse logistic regression on all features"),
    "late": Model("LateFusion", "the mean logit of one ridge model per modality"),
    "network-mean": Model("NetworkMean", "sparse logistic regression on the mean network"),
    "dfuse": Model("DiscriminativeFusion", "sparse logistic regression on a learned mix of networks"),
}


def estimator_class(name: str) -> Any:
    """Import the class that ESTIMATORS lists under this name."""
    return getattr(import_module(f"brainbraid.models.{ESTIMATORS[name]}"), name)


def make_model(name: str, *, device: str = "auto", random_state: int | None = 0) -> "FusionClassifier":
    """Build the unfitted model that has this command-line name."""
    if name not in MODELS:
        raise ValueError(f"There is no model named {name!r}. Choose from: {', '.join(MODELS)}.")
    entry = MODELS[name]
    model: FusionClassifier = estimator_class(entry.estimator)(
        **entry.settings, device=device, random_state=random_state
    )
    return model
