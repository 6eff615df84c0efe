"""The files of one participant in a BIDS tree, with what they inherit.

Names are parsed by bids2table. The folders are listed here, one participant at a time, because
the libraries' own indexes pass over dangling links and broken sidecars, which we must report.
"""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from bids2table import parse_bids_entities

from brainbraid.workflows.scans import Scan, ScanError

_Listing = tuple[tuple[Path, dict[str, str]], ...]


@dataclass(frozen=True, eq=False)
class BidsImage:
    """A NIfTI file, and the sidecars and gradient files of the folders that lead to it."""

    path: Path
    participant: str
    session: str | None
    suffix: str
    entities: dict[str, str]
    companions: _Listing
    """From the dataset's root down."""

    def inherited(self, extension: str) -> list[Path]:
        """List the files that apply to this image, the most specific last."""
        own = (self.entities | {"suffix": self.suffix, "ext": extension}).items()
        return [path for path, entities in self.companions if entities.items() <= own]

    @cached_property
    def _sidecars(self) -> tuple[dict[str, Any], str | None]:
        metadata: dict[str, Any] = {}
        try:
            for path in self.inherited(".json"):
                metadata |= read_json(path)
        except ScanError as error:
            return metadata, str(error)
        return metadata, None

    @cached_property
    def scan(self) -> Scan:
        bvals, bvecs = self.inherited(".bval"), self.inherited(".bvec")
        return Scan(self.path, self._sidecars[0], bvals[-1] if bvals else None, bvecs[-1] if bvecs else None)

    @cached_property
    def problem(self) -> str | None:
        """Why this image cannot be used, as far as names and sidecars show."""
        named = self.entities.get("ses", self.session)
        if not self.path.name.startswith(f"sub-{self.participant}_") or named != self.session:
            folder = f"sub-{self.participant}" + (f"/ses-{self.session}" if self.session else "")
            return f"{self.path.name} lies in {folder} but is named otherwise. Move or rename it."
        for path in (self.path, self.scan.bval, self.scan.bvec):
            if path and not path.exists():
                return _dangling(path)
        return self._sidecars[1]

    @cached_property
    def geometry(self) -> tuple[tuple[float, ...], int] | None:
        """The sorted voxel sizes and the number of volumes, where the header can be read."""
        import nibabel as nib

        try:
            image = nib.load(self.path)
        except Exception:  # The workflow reports the cause.
            return None
        sizes = tuple(sorted(float(size) for size in image.header.get_zooms()[:3]))
        return sizes, image.shape[3] if image.ndim > 3 else 1


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, with or without a byte-order mark."""
    if not path.exists():
        raise ScanError(_dangling(path))
    try:
        raw = path.read_bytes()
        try:
            content = json.loads(raw)
        except UnicodeDecodeError:
            content = json.loads(raw.decode("latin-1"))
    except (OSError, ValueError) as error:
        raise ScanError(f"{path.name} cannot be read as JSON ({error}). Mend or remove it.") from error
    if not isinstance(content, dict):
        raise ScanError(f"{path.name} should hold a JSON object but holds a {type(content).__name__}.")
    return content


def labelled_folders(parent: Path, key: str) -> list[str]:
    """List the labels of the ``key-<label>`` folders in ``parent``."""
    with os.scandir(parent) as entries:
        names = [entry.name for entry in entries if entry.name.startswith(f"{key}-") and entry.is_dir()]
    return sorted(name.removeprefix(f"{key}-") for name in names)


def list_images(root: Path, participant: str, datatypes: Iterable[str]) -> list[BidsImage]:
    """List a participant's images in the given datatype folders of every visit."""
    person = root / f"sub-{participant}"
    if not person.is_dir():
        return []
    above = _root_companions(root) + _companions(person)
    images = []
    for session in (None, *labelled_folders(person, "ses")):
        visit = person / f"ses-{session}" if session else person
        inherited = above + _companions(visit) if session else above
        for datatype in datatypes:
            folder = visit / datatype
            if not folder.is_dir():
                continue
            companions = inherited + _companions(folder)
            for path, entities in _parsed(folder, (".nii", ".nii.gz")):
                suffix = entities.pop("suffix", "")
                entities.pop("ext", None)
                images.append(BidsImage(path, participant, session, suffix, entities, companions))
    return images


def _dangling(path: Path) -> str:
    return f"{path.name} is a link to content that is not here. Fetch it, as with `datalad get {path}`."


def _parsed(folder: Path, extensions: tuple[str, ...]) -> _Listing:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.name.endswith(extensions)]
    return tuple((folder / name, parse_bids_entities(name)) for name in sorted(names) if name[0] != ".")


def _companions(folder: Path) -> _Listing:
    found = [
        (path, entities)
        for path, entities in _parsed(folder, (".json", ".bval", ".bvec"))
        # One entry to each word of the name, and the extension: "old_dwi.json" applies to nothing.
        if "suffix" in entities and len(entities) == path.name.count("_") + 2
    ]
    return tuple(sorted(found, key=lambda item: len(item[1])))


def _root_companions(root: Path) -> _Listing:
    """List the root once for all participants, unless it changed too lately for its date to tell."""
    changed = root.stat().st_mtime
    return _companions(root) if time.time() - changed < 2 else _remembered(root, changed)


@lru_cache(maxsize=16)
def _remembered(root: Path, changed: float) -> _Listing:
    return _companions(root)
