"""The kinds of scan that ``participant`` processes. A new kind is a workflow and one entry of ``KINDS``."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainbraid.workflows.atlas import names_file
from brainbraid.workflows.fingerprint import fingerprint

if TYPE_CHECKING:
    from brainbraid.pipeline.discovery import Acquisition


@dataclass(frozen=True)
class Kind:
    """How to find and process one kind of scan."""

    datatype: str
    """The BIDS folder of its scans and derivatives."""
    builder: str
    """``module:function`` under ``workflows``. The function takes ``scans``, and ``anatomy`` (None without a
    T1w) if it is needed, and returns a workflow whose ``outputnode`` has a ``product``."""
    method: int = 1
    """Raised whenever a release changes the measures so that old and new ones cannot be mixed."""
    arguments: Callable[[Acquisition], dict[str, Any]] = lambda acquisition: {}
    """What the builder takes from the acquisition, beside its scans."""
    narrow: Callable[[Any, Acquisition], Any] = lambda settings, acquisition: settings
    """Leaves of the settings what bears on this acquisition."""
    needs_anatomy: bool = True
    neutral: tuple[str, ...] = ()
    """Settings that do not change what a feature means."""
    coarsest: float = 4.0
    """The voxel size in mm over which ``check`` warns."""
    seconds: tuple[float, float] = (60, 3.0)
    """For any scan, and for each million of its values; rounded up from runs on one core."""
    gigabytes: tuple[float, float] = (1, 0.05)
    """Likewise."""

    @property
    def module(self) -> str:
        return f"brainbraid.workflows.{self.builder.partition(':')[0]}"

    def build(self, **arguments: Any) -> Any:
        return getattr(import_module(self.module), self.builder.partition(":")[2])(**arguments)

    def recipe(self, settings: Any, acquisition: Acquisition) -> dict[str, Any]:
        """Return what must be equal for two scans' features to be comparable."""
        chosen = {name: value for name, value in describe(settings).items() if name not in self.neutral}
        return {"method": self.method, **chosen} | ({"source": "qsiprep"} if acquisition.preprocessed else {})


KINDS = {
    "T1w": Kind(
        "anat",
        "anatomical.workflow:init_anatomical_wf",
        method=1,
        needs_anatomy=False,
        coarsest=2.5,
        seconds=(10, 1.5),
        gigabytes=(0.8, 0.05),
    ),
    "dwi": Kind(
        "dwi",
        "diffusion.workflow:init_diffusion_wf",
        method=1,
        arguments=lambda found: {"fieldmaps": found.fieldmaps, "preprocessed": found.preprocessed},
        neutral=("trackers", "random_seed", "save_tractograms"),
        seconds=(15, 3.0),
        gigabytes=(0.4, 0.03),
    ),
    "pet": Kind(
        "pet",
        "pet.workflow:init_pet_wf",
        method=1,
        arguments=lambda found: {"tracer": found.tracer},
        narrow=lambda settings, found: settings and settings.only_for(found.tracer),
        coarsest=6.0,
        seconds=(5, 0.3),
        gigabytes=(0.6, 0.02),
    ),
}
"""By the BIDS suffix of their files, in the order in which a person's scans are processed."""


def describe(settings: Any) -> dict[str, Any]:
    """Return a settings dataclass, or None, as JSON data."""
    return {name: plain_setting(value) for name, value in vars(settings).items()} if settings else {}


def plain_setting(value: Any) -> Any:
    """Return a setting as JSON data, with a file's fingerprint in place of its path."""
    if isinstance(value, Path):
        names = names_file(value)
        return f"file {fingerprint(value, names if names.exists() else None)}"
    return list(value) if isinstance(value, tuple) else value


def modality_recipe(recipe: dict[str, Any], modality: str) -> dict[str, Any]:
    """Leave a user's atlas out of the recipe of the built-in networks, which it does not touch."""
    return {name: value for name, value in recipe.items() if name != "atlas" or modality.count("_") > 1}


def recipe_difference(one: dict[str, Any], other: dict[str, Any]) -> str:
    """Name what differs between two recipes."""
    names = [name for name in one | other if one.get(name) != other.get(name)]
    return "; ".join(f"{name} {one.get(name)} against {other.get(name)}" for name in names)
