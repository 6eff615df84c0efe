"""Hashes that decide what a rerun redoes: of file contents, settings and the code itself."""

import dataclasses
import hashlib
import json
import re
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import numpy as np

_BUILDER = re.compile(r"\ndef init_\w+_wf\(")
"""Marks a module or subpackage as a workflow, on which no other depends."""


def fingerprint(*values: object) -> str:
    """Hash settings and inputs. A file counts by its name and content, not by its place or date."""
    text = json.dumps(values, default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def code_version(module: str) -> str:
    """Hash the source that a module of brainbraid may run: its layer, less the other workflows."""
    _, layer, *inner = module.split(".")
    root = Path(str(files(f"brainbraid.{layer}")))
    parts = {
        path: path.relative_to(root).parts[0].removesuffix(".py")
        for path in sorted([*root.rglob("*.py"), *root.rglob("resources/*")])
        if path.is_file()
    }
    workflows = {
        part
        for path, part in parts.items()
        if path.suffix == ".py" and _BUILDER.search(path.read_text("utf-8"))
    }
    sources = [path for path, part in parts.items() if part not in workflows - set(inner[:1])]
    return fingerprint(sources, code_version("brainbraid.models") if inner[:1] == ["cohort"] else None)


def _plain(value: object) -> object:
    if isinstance(value, Path):
        if not value.is_file():
            return str(value)
        stat = value.stat()
        return value.name, _file_digest(value, stat.st_size, stat.st_ctime_ns)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"Cannot fingerprint a {type(value).__name__}: pass a file, a dataclass or plain data.")


@lru_cache(maxsize=4096)
def _file_digest(path: Path, *stamp: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
