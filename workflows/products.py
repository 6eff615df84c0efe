"""What an imaging workflow hands back. The pipeline names, stores and shows it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Derivative:
    """A result file.

    A file that feeds the feature folder is a TSV whose first column holds names, with ``n/a``
    for what was not measured. A ``relmat`` is a square matrix, and its upper triangle becomes
    the features; in any other table the second column does.
    """

    name: str
    """The BIDS name after the scan's own entities, such as ``atlas-HO113_dseg.nii.gz``."""
    path: Path
    metadata: dict[str, Any] = field(default_factory=dict)
    """For the JSON sidecar: ``Description``, ``Units`` and the like."""
    modality: str | None = None
    """The feature table that this file feeds, such as ``t1_volume``."""


@dataclass(frozen=True)
class Figure:
    """A PNG or JPEG picture for the participant's page."""

    title: str
    path: Path
    caption: str = ""


@dataclass(frozen=True)
class Product:
    """Everything that a workflow, or one step of it, made of a scan."""

    derivatives: tuple[Derivative, ...] = ()
    figures: tuple[Figure, ...] = ()
    flags: tuple[str, ...] = ()
    """Reasons for a person to look at this scan. Any flag makes its status ``flagged``."""
    facts: dict[str, str] = field(default_factory=dict)
    """What was found and done, for the participant's page."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Quality measures, which the group page compares within each site."""
    covariates: dict[str, float] = field(default_factory=dict)
    """Columns for the feature folder's participants table, such as ``head_size``."""

    def __add__(self, other: Product) -> Product:
        return Product(
            self.derivatives + other.derivatives,
            self.figures + other.figures,
            self.flags + other.flags,
            self.facts | other.facts,
            self.metrics | other.metrics,
            self.covariates | other.covariates,
        )
