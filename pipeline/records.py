"""Storing what became of each scan: its derivatives, and a record that vouches for them.

A record is removed before its files are replaced and written after them, so files without a record are
never trusted. A failure is noted beside the record, so earlier results are neither used nor lost.
"""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from brainbraid.pipeline.atomic import copy_file, write_json
from brainbraid.pipeline.errors import DamagedError
from brainbraid.pipeline.formats import read_versioned, version, write_versioned
from brainbraid.workflows.products import Product

UNFINISHED = "Not finished: still running, or stopped by an interruption, a full disk or lack of memory."
RAW = "raw"
"""The input dataset's name in the BIDS URIs of the sidecars."""
DAMAGED = "Its record is damaged. Run the participant level again."
_LIBRARIES = ("brainbraid", "nipype", "nibabel", "nilearn", "dipy", "numba", "numpy", "scipy", "torch")


@dataclass(frozen=True)
class ScanId:
    """Which scan: labels without their prefixes."""

    participant: str
    session: str | None
    kind: str
    acq: str | None = None
    tracer: str | None = None

    @property
    def prefix(self) -> str:
        entities = {"sub": self.participant, "ses": self.session, "acq": self.acq, "trc": self.tracer}
        return "_".join(f"{key}-{label}" for key, label in entities.items() if label)

    @property
    def name(self) -> str:
        return f"{self.prefix}_{self.kind}"

    @property
    def visit(self) -> tuple[str, str]:
        return f"sub-{self.participant}", f"ses-{self.session}" if self.session else ""


@dataclass(frozen=True)
class Record:
    """The outcome of one scan. Paths are relative to the output folder."""

    scan: ScanId
    status: str
    """``done``, ``flagged``, ``failed`` or ``absent``."""
    reasons: list[str] = field(default_factory=list)
    key: str = ""
    """The fingerprint of the inputs, settings and code."""
    settings: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    """What must be equal for two people's features to be comparable."""
    files: dict[str, str] = field(default_factory=dict)
    tables: dict[str, str] = field(default_factory=dict)
    """The file that feeds each modality."""
    figures: list[dict[str, str]] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    covariates: dict[str, float] = field(default_factory=dict)

    @property
    def usable(self) -> bool:
        return self.status in ("done", "flagged")

    def is_whole(self, out: Path) -> bool:
        return all(os.access(f"{out}/{path}", os.F_OK) for path in self.paths())

    def paths(self) -> set[str]:
        """Return every file that belongs to this record."""
        own = [path for file in self.files.values() for path in (file, _sidecar(file))]
        return {*own, *(figure["path"] for figure in self.figures)}


def lock_path(out: Path, participant: str) -> Path:
    return out / f"sub-{participant}" / ".lock"


def receipt_path(out: Path, participant: str) -> Path:
    return out / f"sub-{participant}" / "records" / "receipt"


def read_records(out: Path, participant: str) -> list[Record]:
    """Return the present outcome of each of a person's scans."""
    folder = out / f"sub-{participant}" / "records"
    names = [name for name in os.listdir(folder) if name.startswith("sub-")] if folder.is_dir() else []  # noqa: PTH208
    latest = {
        name.removesuffix(end): name for end in (".json", ".failure") for name in names if name.endswith(end)
    }
    try:
        return [_read(folder / name) for _, name in sorted(latest.items())]
    except FileNotFoundError as error:
        if Path(error.filename).is_symlink():
            raise
        return read_records(out, participant)  # A run has just replaced one.


def last_success(out: Path, scan: ScanId) -> Record | None:
    path = _path(out, scan, ".json")
    return record if path.exists() and (record := _read(path)).usable else None


def note_failure(out: Path, scan: ScanId, reason: str, status: str = "failed") -> Record:
    record = Record(scan, status, [reason])
    write_versioned(_path(out, scan, ".failure"), "derivatives", asdict(record))
    return record


def clear_failure(out: Path, scan: ScanId) -> None:
    _path(out, scan, ".failure").unlink(missing_ok=True)


def store(
    out: Path,
    scan: ScanId,
    product: Product,
    *,
    datatype: str,
    key: str,
    settings: dict[str, Any],
    recipe: dict[str, Any],
    sources: list[str],
) -> Record:
    """Copy a workflow's product into the output folder under BIDS names, and record it."""
    earlier = last_success(out, scan)
    _path(out, scan, ".json").unlink(missing_ok=True)
    provenance = {
        "Sources": sources,
        "Settings": settings,
        "SoftwareVersions": {name: version(name) for name in _LIBRARIES},
    }
    files, figures = {}, []
    for derivative in product.derivatives:
        file = Path(*scan.visit, datatype, f"{scan.prefix}_{derivative.name}").as_posix()
        copy_file(derivative.path, out / file)
        write_json(out / _sidecar(file), derivative.metadata | provenance)
        files[derivative.name] = file
    for number, figure in enumerate(product.figures, 1):
        file = f"{scan.visit[0]}/figures/{scan.name}_{number}{figure.path.suffix}"
        copy_file(figure.path, out / file)
        figures.append({"title": figure.title, "caption": figure.caption, "path": file})
    record = Record(
        scan,
        "flagged" if product.flags else "done",
        list(dict.fromkeys(product.flags)),
        key,
        settings,
        recipe,
        files,
        {item.modality: files[item.name] for item in product.derivatives if item.modality},
        figures,
        product.facts,
        product.metrics,
        product.covariates,
    )
    for outdated in (earlier.paths() if earlier else set()) - record.paths():
        (out / outdated).unlink(missing_ok=True)
    write_versioned(_path(out, scan, ".json"), "derivatives", asdict(record))
    clear_failure(out, scan)
    return record


def _path(out: Path, scan: ScanId, ending: str) -> Path:
    return out / scan.visit[0] / "records" / f"{scan.name}{ending}"


def _read(path: Path) -> Record:
    """Read a record. A damaged one stands for a failure of the scan that its name gives."""
    try:
        content = read_versioned(path, "derivatives")
        return Record(ScanId(**content.pop("scan")), **content)
    except DamagedError, KeyError, TypeError:
        person = path.parents[1].name
        *words, kind = path.stem.removeprefix(f"{person}_").split("_")
        session, acq, tracer = map(
            dict(word.partition("-")[::2] for word in words).get, ("ses", "acq", "trc")
        )
        return Record(ScanId(person.removeprefix("sub-"), session, kind, acq, tracer), "failed", [DAMAGED])


def _sidecar(file: str) -> str:
    return file.removesuffix(".gz").rpartition(".")[0] + ".json"
