"""The choices of the diffusion workflow. Light to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

TRACKERS = (
    "tensorfact",
    "tensorrk2",
    "tensorsl",
    "tensorline",
    "odffact",
    "odfrk2",
    "pico",
    "ballstick",
    "hough",
)


@dataclass(frozen=True)
class DiffusionSettings:
    """What to make of a diffusion scan."""

    trackers: tuple[str, ...] = TRACKERS
    seeds: int = 200_000
    """Seeds for each tracker but ``hough``."""
    hough_seeds: int | None = None
    """Seeds for ``hough``, which scores many curves at each; ``None`` is the tracker's default."""
    edges: Literal["through", "ends"] = "through"
    """Whether a streamline links all regions that it passes through, or the two at its ends."""
    random_seed: int = 0
    atlas: Path | None = None
    """A label image in the template's space, to use in place of the 113 regions."""
    save_tractograms: bool = False
    correct: bool = True
    """Denoise, and correct motion, eddy currents and susceptibility distortion."""

    def __post_init__(self) -> None:
        if not self.trackers or not set(self.trackers) <= set(TRACKERS):
            raise ValueError(f"Expected trackers among {', '.join(TRACKERS)}; found {list(self.trackers)}.")
        if self.edges not in ("through", "ends"):
            raise ValueError(f"Expected edges 'through' or 'ends'; found {self.edges!r}.")
        for count in (self.seeds, self.hough_seeds):
            if count is not None and count < 1:
                raise ValueError(f"Expected at least one seed; found {count}.")
