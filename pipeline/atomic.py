"""Writing files so that an interruption never leaves one that passes for complete."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at; it becomes ``target`` when all went well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    old = draft.with_suffix(".old")
    try:
        yield draft
        if draft.is_file():
            with draft.open("rb") as stream:
                os.fsync(stream.fileno())
        elif target.exists():
            target.rename(old)
        draft.replace(target)
    finally:
        for leftover in (draft, old):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(target: Path, content: object) -> None:
    write_text(target, json.dumps(content, indent=2, default=_plain) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        shutil.copyfile(source, draft)


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
