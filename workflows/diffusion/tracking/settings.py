"""The names of the trackers and their settings. Nothing here imports a numerical library."""

from dataclasses import dataclass
from numbers import Integral

TRACKERS = {
    "tensorfact": "the voxel's own principal eigenvector (FACT, Mori 1999)",
    "tensorrk2": "midpoint Runge-Kutta steps on the interpolated tensor (Basser 2000)",
    "tensorsl": "Euler steps on the interpolated tensor (Conturo 1999)",
    "tensorline": "the eigenvector blended with tensor deflection (Lazar 2003)",
    "odffact": "FACT on the nearest peak of an order-4 fibre ODF",
    "odfrk2": "midpoint Runge-Kutta steps on the nearest peaks of an order-4 fibre ODF",
    "pico": "draws around ODF peaks, calibrated to the scan's noise (PICo, Parker 2003)",
    "ballstick": "draws from the posterior of a ball-and-sticks model (Behrens 2007)",
    "hough": "the best-scoring polynomial curve through each seed (Aganj 2011)",
}
"""What each tracker follows. Its code is the function ``prepare`` in ``trackers/<name>.py``."""

EDGES = ("through", "ends")


@dataclass(frozen=True)
class TrackingSettings:
    """How streamlines are seeded, traced and counted. Lengths are in mm and angles in degrees."""

    trackers: tuple[str, ...] = tuple(TRACKERS)
    seeds: int = 200_000
    hough_seeds: int | None = None
    """``hough`` scores thousands of curves per seed, so by default it gets a twentieth of ``seeds``."""
    edges: str = "through"
    """A streamline links all regions that it passes ``through``, or the two at its ``ends``."""
    random_seed: int = 0
    step: float = 1.0
    max_angle: float = 30.0
    """The sharpest turn of a deterministic tracker, in one step or at one voxel border."""
    max_drawn_angle: float = 45.0
    """The same for ``pico`` and ``ballstick``, whose successive draws differ by their noise too."""
    min_fa: float = 0.2
    """Seeds lie, and tensor trackers stay, where FA is at least this."""
    min_length: float = 10.0
    max_length: float = 250.0
    end_radius: float = 4.0
    """An end point outside all regions belongs to the nearest one within this distance."""

    def __post_init__(self) -> None:
        if not self.trackers or any(name not in TRACKERS for name in self.trackers):
            raise ValueError(f"trackers must be some of {', '.join(TRACKERS)}; got {self.trackers!r}.")
        if self.edges not in EDGES:
            raise ValueError(f"edges must be 'through' or 'ends'; got {self.edges!r}.")
        for name, least in {"seeds": 1, "hough_seeds": 1, "random_seed": 0}.items():
            value = getattr(self, name)
            if name == "hough_seeds" and value is None:
                continue
            if not isinstance(value, Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number of {least} or more; got {value!r}.")
        ranges = {
            "step": (0.01, 5),
            "max_angle": (1, 89),
            "max_drawn_angle": (1, 89),
            "min_fa": (0, 1),
            "max_length": (2 * self.step, 1000),
            "min_length": (0, self.max_length),
            "end_radius": (0, 20),
        }
        for name, (low, high) in ranges.items():
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must lie between {low} and {high}; got {getattr(self, name)!r}.")
