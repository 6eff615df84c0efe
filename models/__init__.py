"""Everything learned across participants, as scikit-learn estimators. Each is imported on first use."""

from importlib import import_module
from typing import Any

from brainbraid.models.registry import ESTIMATORS

_EXPORTS = ESTIMATORS | {
    "MODELS": "registry",
    "make_model": "registry",
    "Split": "search",
    "tune": "search",
    "load_model": "persistence",
    "save_model": "persistence",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
