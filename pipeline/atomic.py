"""Writing files so that an interruption never leaves one that passes for complete."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from brainbraid.pipeline.errors import UsageError


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at; it becomes ``target`` when all went well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    old = draft.with_suffix(".old")
    try:
        yield draft
        for path in filter(Path.is_file, [draft, *(draft.rglob("*") if draft.is_dir() else ())]):
            with path.open("rb") as stream:
                os.fsync(stream.fileno())  # A network file system may report a full disk only now.
        if draft.is_dir() and target.exists():
            target.rename(old)
        draft.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        _remove(draft)
        _remove(old)


def remove_drafts(folder: Path, pattern: str = "**/.*") -> None:
    """Remove what killed runs left half written. The caller holds the lock on these files."""
    for path in list(folder.glob(f"{pattern}.{'[0-9a-f]' * 8}.*")):
        if path.suffix in (".part", ".old"):
            _remove(path)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(target: Path, content: object) -> None:
    write_text(target, json.dumps(content, indent=2, default=_plain) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        shutil.copyfile(source, draft)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def claim(folder: Path, purpose: str) -> None:
    """Mark a new or empty folder as ours to rewrite, and refuse one that holds anything else."""
    marker = folder / f".brainbraid-{purpose}"
    # The marker is looked for last, because another run may be claiming the folder just now.
    if any(folder.glob("[!.]*")) and not marker.exists():
        raise UsageError(f"{folder} holds other files. Choose a new or empty folder for the {purpose}.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
