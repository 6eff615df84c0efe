"""The versions of what brainbraid stores, and the JSON files that carry them."""

import json
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from brainbraid.pipeline.atomic import write_json
from brainbraid.pipeline.errors import DamagedError, DataError

FORMATS = {"derivatives": 1, "features": 1, "study": 1, "model": 1}

version = cache(metadata.version)
"""A package's version. Each look-up reads its metadata, and every sidecar names nine."""


def write_versioned(path: Path, kind: str, content: dict[str, Any]) -> None:
    stamp = {"format": kind, "format_version": FORMATS[kind], "brainbraid": version("brainbraid")}
    write_json(path, stamp | content)


def read_versioned(path: Path, kind: str) -> dict[str, Any]:
    """Return what :func:`write_versioned` was given."""
    try:
        content = dict(json.loads(path.read_bytes()))
        found, number, writer = (content.pop(key) for key in ("format", "format_version", "brainbraid"))
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(
            f"{path} is damaged, or was not written by brainbraid ({error}). Delete it and run again."
        ) from None
    if found != kind or number != FORMATS[kind]:
        raise DataError(
            f"{path} has {found} format {number}, from brainbraid {writer}; this release reads "
            f"{kind} format {FORMATS[kind]}. Upgrade brainbraid."
        )
    return content
