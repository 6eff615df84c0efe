"""The choices of the PET workflow."""

import re
from dataclasses import dataclass

from brainbraid.workflows.atlas import REGIONS

REFERENCES = {
    "cerebellar-grey": (8, 47),
    "whole-cerebellum": (7, 8, 46, 47),
    "brainstem": (16,),
    "white-matter": (2, 41),
}
"""The usual reference regions, by FreeSurfer's label numbers."""

_WINDOW = re.compile(r"(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)")


@dataclass(frozen=True)
class PetSettings:
    """Each entry holds for every tracer, or, written ``TRACER=VALUE``, for that one alone."""

    reference: tuple[str, ...] = ()
    """One of :data:`REFERENCES`, or atlas regions joined by ``+``. By default ``cerebellar-grey``."""
    window: tuple[str, ...] = ()
    """Minutes after injection, as ``50-70``. By default the scan's last 30 minutes."""

    def __post_init__(self) -> None:
        for reference in _by_tracer(self.reference).values():
            if reference not in REFERENCES and not set(reference.split("+")) <= set(REGIONS):
                raise ValueError(
                    f"Unknown PET reference region {reference!r}. Use one of {', '.join(REFERENCES)}, "
                    "or atlas regions joined by +, such as Left_Occipital_Pole+Right_Occipital_Pole."
                )
        for window in _by_tracer(self.window).values():
            _seconds(window)

    def reference_for(self, tracer: str) -> str:
        """Name a tracer's reference region."""
        chosen = _by_tracer(self.reference)
        return chosen.get(bare_tracer(tracer)) or chosen.get("", "cerebellar-grey")

    def window_for(self, tracer: str) -> tuple[float, float] | None:
        """Return a tracer's window in seconds after injection, if one was set."""
        chosen = _by_tracer(self.window)
        window = chosen.get(bare_tracer(tracer)) or chosen.get("")
        return _seconds(window) if window else None

    def only_for(self, tracer: str) -> PetSettings:
        """Spell out what holds for one tracer, so that settings with the same effect on it are equal."""
        name, window = bare_tracer(tracer), self.window_for(tracer)
        minutes = (f"{name}={window[0] / 60:g}-{window[1] / 60:g}",) if window else ()
        return PetSettings((f"{name}={self.reference_for(tracer)}",), minutes)

    def named_tracers(self) -> set[str]:
        """List the tracers that have a setting of their own."""
        return {*_by_tracer(self.reference), *_by_tracer(self.window)} - {""}


def bare_tracer(name: str) -> str:
    """Reduce a tracer's name to letters and digits, without its isotope.

    >>> bare_tracer("[18F]AV-45"), bare_tracer("av45")
    ('av45', 'av45')
    """
    return re.sub(r"^(18f|f18|11c|c11)(?=.)", "", re.sub(r"[^a-z0-9]", "", name.lower()))


def _by_tracer(entries: tuple[str, ...]) -> dict[str, str]:
    if isinstance(entries, str):
        entries = (entries,)
    parts = (entry.rpartition("=") for entry in entries)
    return {bare_tracer(tracer): value for tracer, _, value in parts}


def _seconds(window: str) -> tuple[float, float]:
    match = _WINDOW.fullmatch(window)
    if not match or float(match[1]) >= float(match[2]):
        raise ValueError(f"Expected a PET window in minutes after injection, such as 50-70, not {window!r}.")
    return 60 * float(match[1]), 60 * float(match[2])
