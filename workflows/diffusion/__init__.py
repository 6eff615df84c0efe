"""From a raw diffusion scan to its connectomes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brainbraid.workflows.diffusion.connectomes import build_connectomes

__all__ = ["build_connectomes"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.connectomes"), name)
