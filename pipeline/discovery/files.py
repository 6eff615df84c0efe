"""The files of one participant in a BIDS tree, with what they inherit.

The folders are listed here, one participant at a time, because the libraries' indexes pass over dangling
links and broken sidecars, which we must report. Importing one only to split names took longer than the rest.
"""

import json
import os
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from brainbraid.workflows.scans import Scan, ScanError

_Listing = tuple[tuple[Path, str, dict[str, str]], ...]
"""Files by their folder, name and entities."""


@dataclass(frozen=True, eq=False)
class BidsImage:
    """A NIfTI file, and the sidecars and gradient files of the folders that lead to it."""

    path: Path
    participant: str
    session: str | None
    datatype: str
    suffix: str
    entities: dict[str, str]
    companions: _Listing
    """From the dataset's root down."""

    def inherited(self, extension: str) -> list[Path]:
        """List the files that apply to this image, the most specific last."""
        own = (self.entities | {"suffix": self.suffix, "ext": extension}).items()
        return [folder / name for folder, name, entities in self.companions if entities.items() <= own]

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
    try:
        raw = path.read_bytes()
        try:
            content = json.loads(raw)
        except UnicodeDecodeError:
            content = json.loads(raw.decode("latin-1"))
    except FileNotFoundError:
        raise ScanError(_dangling(path)) from None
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


def list_images(root: Path, participant: str, datatypes: Collection[str]) -> list[BidsImage]:
    """List a participant's images in the given datatype folders of every visit."""

    def walk(folder: Path, session: str | None, above: _Listing) -> Iterator[BidsImage]:
        files, folders = list_folder(folder)
        inherited = above + _companions(folder, files)
        for own in (folder / name for name in folders if name in datatypes):
            names, _ = list_folder(own)
            companions = inherited + _companions(own, names)
            for name in (name for name in names if name.endswith((".nii", ".nii.gz"))):
                entities = parse_name(name)
                suffix, _ = entities.pop("suffix", ""), entities.pop("ext")
                yield BidsImage(own / name, participant, session, own.name, suffix, entities, companions)
        for name in (name for name in folders if name.startswith("ses-") and session is None):
            yield from walk(folder / name, name.removeprefix("ses-"), inherited)

    person = root / f"sub-{participant}"
    return list(walk(person, None, _root_companions(root))) if person.is_dir() else []


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the files, dangling links included, and of the folders. None is hidden."""
    with os.scandir(folder) as entries:
        found = sorted((entry.name, entry.is_dir()) for entry in entries if entry.name[0] != ".")
    return [name for name, is_dir in found if not is_dir], [name for name, is_dir in found if is_dir]


def parse_name(name: str) -> dict[str, str]:
    """Split a file's name into its entities, ``suffix`` and ``ext``.

    >>> parse_name("sub-01_acq-0.8mm_T1w.nii.gz")
    {'sub': '01', 'acq': '0.8mm', 'suffix': 'T1w', 'ext': '.nii.gz'}
    """
    *words, last = name.split("_")
    last, dot, extension = last.partition(".")
    entities = dict(word.split("-", 1) for word in (*words, last) if "-" in word)
    return entities | ({} if "-" in last else {"suffix": last}) | {"ext": dot + extension}


def _dangling(path: Path) -> str:
    return f"{path.name} is a link to content that is not here. Fetch it, as with `datalad get {path}`."


def _companions(folder: Path, names: Iterable[str]) -> _Listing:
    found = [
        (folder, name, entities)
        for name in names
        if name.endswith((".json", ".bval", ".bvec"))
        # One entry to each word of the name, and the extension: "old_dwi.json" applies to nothing.
        if "suffix" in (entities := parse_name(name)) and len(entities) == name.count("_") + 2
    ]
    return tuple(sorted(found, key=lambda item: len(item[2])))


def stamp(path: Path) -> float:
    """Return what to remember a file or folder by: its date, unless that is too recent to show a change."""
    changed, now = path.stat().st_mtime, time.time()
    return now if abs(now - changed) < 2 else changed


def _root_companions(root: Path) -> _Listing:
    return _remembered(root, stamp(root))


@lru_cache(maxsize=16)
def _remembered(root: Path, changed: float) -> _Listing:
    """List the root once for all participants."""
    return _companions(root, list_folder(root)[0])
