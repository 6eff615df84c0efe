"""Aligning images and moving them between grids.

A :class:`Transform` maps points of the fixed image to points of the moving one, which is the direction
that pulls the moving image onto the fixed grid. No sum is split between threads and every sample is
seeded, so results do not depend on the run or on the number of threads.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brainbraid.workflows.registration.align import Registration, register, register_to_template
    from brainbraid.workflows.registration.grids import regrid, smooth
    from brainbraid.workflows.registration.transform import Transform, coverage, resample, resample_labels

__all__ = [
    "Registration",
    "Transform",
    "coverage",
    "register",
    "register_to_template",
    "regrid",
    "resample",
    "resample_labels",
    "smooth",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("grids", "transform", "align"):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
