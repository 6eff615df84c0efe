"""The choices of the diffusion workflow. Light to import."""

from dataclasses import dataclass
from pathlib import Path

from brainbraid.workflows.diffusion.tracking.settings import TRACKERS, TrackingSettings

__all__ = ["TRACKERS", "DiffusionSettings"]


@dataclass(frozen=True)
class DiffusionSettings(TrackingSettings):
    """How to track, and what else to make of a diffusion scan."""

    atlas: Path | None = None
    """A label image in the template's space, whose connectomes are made beside those of the 113 regions."""
    save_tractograms: bool = False
    correct: bool = True
    """Denoise, and correct motion, eddy currents and susceptibility distortion."""
