"""The kinds of scan that ``participant`` processes. A new kind is a workflow and one entry of ``KINDS``."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainbraid.workflows.fingerprint import fingerprint

if TYPE_CHECKING:
    from brainbraid.pipeline.discovery import Acquisition


@dataclass(frozen=True)
class Kind:
    datatype: str
    """The BIDS folder of its derivatives."""
    package: str
    """The subpackage of ``workflows`` whose ``workflow`` module has ``init_<package>_wf``."""
    method: int
    """Raised whenever a release changes the measures so that old and new ones cannot be mixed."""
    arguments: Callable[["Acquisition"], dict[str, Any]] = lambda acquisition: {}
    """What the builder takes from the acquisition, beside its scans."""
    narrow: Callable[[Any, "Acquisition"], Any] = lambda settings, acquisition: settings
    """Leaves of the settings what bears on this acquisition."""
    needs_anatomy: bool = True
    neutral: tuple[str, ...] = ()
    """Settings that do not change what a feature means."""

    @property
    def module(self) -> str:
        return f"brainbraid.workflows.{self.package}.workflow"

    def build(self, **arguments: Any) -> Any:
        return getattr(import_module(self.module), f"init_{self.package}_wf")(**arguments)

    def recipe(self, settings: Any, acquisition: "Acquisition") -> dict[str, Any]:
        """Return what must be equal for two scans' features to be comparable."""
        chosen = {name: value for name, value in describe(settings).items() if name not in self.neutral}
        return {"method": self.method, **chosen} | ({"source": "qsiprep"} if acquisition.preprocessed else {})


KINDS = {
    "T1w": Kind("anat", "anatomical", method=1, needs_anatomy=False),
    "dwi": Kind(
        "dwi",
        "diffusion",
        method=1,
        arguments=lambda found: {"fieldmaps": found.fieldmaps, "preprocessed": found.preprocessed},
        neutral=("trackers", "random_seed", "save_tractograms"),
    ),
    "pet": Kind(
        "pet",
        "pet",
        method=1,
        arguments=lambda found: {"tracer": found.tracer},
        narrow=lambda settings, found: settings and settings.only_for(found.tracer),
    ),
}


def describe(settings: Any) -> dict[str, Any]:
    """Return a settings dataclass, or None, as JSON data."""
    return {name: plain_setting(value) for name, value in vars(settings).items()} if settings else {}


def plain_setting(value: Any) -> Any:
    """Return a setting as JSON data, with a file's fingerprint in place of its path."""
    if isinstance(value, Path):
        names = value.with_name(value.name.removesuffix(".gz")).with_suffix(".tsv")  # of an atlas's regions
        return f"file {fingerprint(value, names if names.exists() else None)}"
    return list(value) if isinstance(value, tuple) else value


def modality_recipe(recipe: dict[str, Any], modality: str) -> dict[str, Any]:
    """Leave a user's atlas out of the recipe of the built-in networks, which it does not touch."""
    return {name: value for name, value in recipe.items() if name != "atlas" or modality.count("_") > 1}


def recipe_difference(one: dict[str, Any], other: dict[str, Any]) -> str:
    """Name what differs between two recipes."""
    names = [name for name in one | other if one.get(name) != other.get(name)]
    return "; ".join(f"{name} {one.get(name)} against {other.get(name)}" for name in names)
