"""What a person's last finished run was given, so that ``submit`` can tell who is up to date.

The runner decides what to redo from the content of the scans. Reading them all is too much for a login
node, so a receipt also keeps each file's size and date, and only a file whose date changed is read.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brainbraid.pipeline.discovery import Acquisition
from brainbraid.pipeline.errors import DamagedError
from brainbraid.pipeline.formats import read_versioned, write_versioned
from brainbraid.pipeline.kinds import KINDS, describe
from brainbraid.pipeline.records import receipt_path
from brainbraid.workflows.fingerprint import code_version, fingerprint

IMAGE_VARIABLE = "BRAINBRAID_IMAGE"
"""Names the image that a job runs in. It stands for the code, which ``submit`` cannot see from outside."""


@dataclass(frozen=True)
class Request:
    """What is asked for one person."""

    key: str
    """The fingerprint of the files' names, their sidecars, the settings and the software."""
    files: dict[str, Path]


def make_request(
    bids: Path, found: Sequence[Acquisition], settings: Mapping[str, Any], image: str | None, *others: object
) -> Request:
    files: dict[str, Path] = {}

    def plain(value: Any) -> object:
        if dataclasses.is_dataclass(value):
            return vars(value)
        name = str(value).removeprefix(f"{bids}/")
        files[name] = value
        return name

    kinds = sorted({acquisition.kind for acquisition in found})
    software = image or [code_version(KINDS[kind].module) for kind in kinds]
    chosen = [describe(settings.get(kind)) for kind in kinds]
    return Request(fingerprint(json.dumps([found, others], default=plain), chosen, software), files)


def draft_receipt(request: Request) -> dict[str, Any]:
    """Describe the inputs before the work, so that a file changed meanwhile is not vouched for."""
    files = {}
    for name, path in request.files.items():
        try:
            files[name] = [*_stamp(path), fingerprint(path)]
        except OSError:
            continue  # The scan will fail, with the cause.
    return {"key": request.key, "files": files}


def write_receipt(out: Path, label: str, draft: dict[str, Any], *, failed: bool) -> None:
    write_versioned(receipt_path(out, label), "derivatives", draft | {"failed": failed})


def compare_files(bids: Path, out: Path, label: str) -> Iterator[bool]:
    """Say, of each image that a person's last run was given and that ``bids`` has, whether it is the same."""
    with suppress(OSError, DamagedError):
        for name, (size, _, digest) in read_versioned(receipt_path(out, label), "derivatives")[
            "files"
        ].items():
            if name.startswith("sub-") and ".nii" in name and (path := bids / name).exists():
                yield path.stat().st_size == size and fingerprint(path) == digest


@dataclass
class ReceiptChecker:
    """Compares requests with receipts. Once it has read ``bytes_left``, a new date counts as a change."""

    out: Path
    bytes_left: int = 2**31

    def holds(self, label: str, request: Request) -> bool:
        try:
            receipt = read_versioned(receipt_path(self.out, label), "derivatives")
            return (receipt["key"], receipt["failed"]) == (request.key, False) and all(
                name in receipt["files"] and self._unchanged(path, *receipt["files"][name])
                for name, path in request.files.items()
            )
        except OSError, DamagedError:
            return False

    def _unchanged(self, path: Path, size: int, changed: int, digest: str) -> bool:
        now = _stamp(path)
        if now == (size, changed):
            return True
        if now[0] != size or size > self.bytes_left:
            return False
        self.bytes_left -= size
        return fingerprint(path) == digest


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_ctime_ns
