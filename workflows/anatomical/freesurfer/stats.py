"""The measures in a recon-all folder's stats files, under the same names for versions 5.3 to 8."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from brainbraid.workflows.atlas import DK_CORTEX
from brainbraid.workflows.messages import some
from brainbraid.workflows.products import Derivative, Product
from brainbraid.workflows.scans import ScanError
from brainbraid.workflows.tables import write_table

INTRACRANIAL_VOLUME = "EstimatedTotalIntraCranialVol"
VERSION_FACT, FOLDER_FACT = "FreeSurfer version", "Folder"

_REGIONS = [name.removeprefix("ctx-").replace("-", "_") for name in DK_CORTEX.values()]
_CORTICAL_COLUMNS = {"volume": "GrayVol", "thickness": "ThickAvg", "area": "SurfArea"}
_PAIRED = (
    *("Lateral-Ventricle", "Inf-Lat-Vent", "Cerebellum-White-Matter", "Cerebellum-Cortex", "Thalamus"),
    *("Caudate", "Putamen", "Pallidum", "Hippocampus", "Amygdala", "Accumbens-area", "VentralDC"),
    *("vessel", "choroid-plexus"),
)
_SEGMENTS = (
    *(f"{side}-{name}" for side in ("Left", "Right") for name in _PAIRED),
    *("3rd-Ventricle", "4th-Ventricle", "5th-Ventricle", "Brain-Stem", "CSF", "Optic-Chiasm"),
    *("WM-hypointensities", "non-WM-hypointensities"),
    *(f"CC_{part}" for part in ("Posterior", "Mid_Posterior", "Central", "Mid_Anterior", "Anterior")),
)
_WHITE_MATTER = (
    *(name.replace("ctx-", "wm-") for name in DK_CORTEX.values()),
    *(f"{side}-UnsegmentedWhiteMatter" for side in ("Left", "Right")),
)
_TOTALS = (
    *(f"{side}{name}Vol" for name in ("Cortex", "CerebralWhiteMatter") for side in ("lh", "rh", "")),
    *("SubCortGrayVol", "TotalGrayVol", "SupraTentorialVol", "BrainSegVolNotVent", INTRACRANIAL_VOLUME),
)
_CORTICAL = tuple(f"{region}_{measure}" for measure in _CORTICAL_COLUMNS for region in _REGIONS)

MEASURES: dict[str, tuple[str, ...]] = {
    "all": (*_CORTICAL, *_SEGMENTS, *_WHITE_MATTER, *_TOTALS),
    "dk136": tuple(name for name in _CORTICAL if not name.endswith("_area")),
}
"""The columns of each subset. ``dk136`` is volume and thickness of the 68 Desikan-Killiany regions."""

_REQUIRED = ("aseg.stats", "lh.aparc.stats", "rh.aparc.stats")
_RENAMED = {
    "Thalamus-Proper": "Thalamus",
    "CorticalWhiteMatter": "CerebralWhiteMatter",
    r"^(eTIV|ICV|IntraCranialVol)$": INTRACRANIAL_VOLUME,
}
_RELEASES = {"1.75.2.9": "5.3", "1.121": "6.0"}
"""Before version 7 a stats file gives only the revision of ``mri_segstats.c``."""


@dataclass(frozen=True, eq=False)
class Stats:
    """What recon-all measured at one visit."""

    measures: dict[str, float]
    """In mm, mm2 or mm3, with NaN for what the files lack."""
    intracranial_volume: float
    version: str
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _File:
    header: dict[str, str]
    totals: dict[str, float]
    rows: dict[str, dict[str, str]]


def unfinished(subject: Path) -> str | None:
    """Say why a recon-all folder cannot be trusted as complete, or return None."""
    if (subject / "scripts" / "recon-all.error").exists():
        return f"recon-all ended with an error in {subject}. See scripts/recon-all.log there, and rerun it."
    if running := next(subject.glob("scripts/IsRunning.*"), None):
        return f"recon-all is still running, or was interrupted: {running} exists. Let it finish or rerun it."
    if missing := [name for name in _REQUIRED if not (subject / "stats" / name).is_file()]:
        return f"recon-all has not finished in {subject}: stats/ lacks {', '.join(missing)}. Rerun it."
    return None


def read_stats(subject: Path) -> Stats:
    """Read one recon-all folder. Raises :class:`ScanError` if it is unfinished or damaged."""
    if reason := unfinished(subject):
        raise ScanError(reason)
    folder = subject / "stats"
    aseg = _read(folder / "aseg.stats", ("Volume_mm3",))
    segments = dict(aseg.rows)
    has_white_matter = (folder / "wmparc.stats").is_file()
    if has_white_matter:
        segments = _read(folder / "wmparc.stats", ("Volume_mm3",)).rows | segments
    values = aseg.totals | {name: float(row["Volume_mm3"]) for name, row in segments.items()}
    for side in ("lh", "rh"):
        cortex = _read(folder / f"{side}.aparc.stats", ("NumVert", *_CORTICAL_COLUMNS.values()))
        for region, row in cortex.rows.items():
            if float(row["NumVert"]):
                values |= {
                    f"{side}_{region}_{name}": float(row[key]) for name, key in _CORTICAL_COLUMNS.items()
                }

    names = MEASURES["all"]
    absent = [name for name in names if name not in values]
    notes = []
    if not has_white_matter:
        notes.append("There is no wmparc.stats, so the regional white-matter volumes are n/a.")
        absent = [name for name in absent if name not in _WHITE_MATTER]
    if absent:
        notes.append(f"{len(absent)} measures are not in the stats files, and are n/a: {some(absent, 6)}")
    measures = {name: values.get(name, math.nan) for name in names}
    return Stats(measures, values.get(INTRACRANIAL_VOLUME, math.nan), _version(aseg), tuple(notes))


def tabulate(subject: Path, folder: Path) -> Product:
    """Write the measures of a finished recon-all folder."""
    stats = read_stats(subject)
    path = write_table(folder / "measures.tsv", ("name", "value"), stats.measures.items())
    metadata = {
        "Description": "Cortical area, thickness and volume, and other volumes, as recon-all measured them.",
        "Units": "mm (thickness), mm2 (area), mm3 (all others)",
        "FreeSurferVersion": stats.version,
    }
    return Product(
        derivatives=(Derivative("desc-freesurfer_morph.tsv", path, metadata, modality="freesurfer"),),
        flags=stats.notes,
        facts={VERSION_FACT: stats.version, FOLDER_FACT: str(subject)},
        covariates={"etiv": stats.intracranial_volume},
    )


def _version(aseg: _File) -> str:
    text = aseg.header.get("cvs_version", "unknown")
    if revision := re.search(r"\.c,v (\S+)", text):
        return _RELEASES.get(revision[1], f"unknown (mri_segstats {revision[1]})")
    return text


def _current(name: str) -> str:
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    return name


def _read(path: Path, numeric: tuple[str, ...]) -> _File:
    file = _File({}, {}, {})
    columns: list[str] = []
    number = 0
    try:
        for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1):  # noqa: B007
            if line.startswith("# Measure"):
                fields = [field.strip() for field in line.split(",")]
                file.totals[_current(fields[1])] = float(fields[-2])
            elif line.startswith("# ColHeaders"):
                columns = line.split()[2:]
            elif line.startswith("#"):
                key, _, value = line[1:].strip().partition(" ")
                file.header[key] = value.strip()
            elif line.strip():
                row = dict(zip(columns, line.split(), strict=True))
                for column in numeric:
                    float(row[column])
                file.rows[_current(row["StructName"])] = row
    except OSError as error:
        raise ScanError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, IndexError) as error:
        raise ScanError(f"{path} is cut short or damaged at line {number}. Copy or make it again.") from error
    if not file.rows:
        raise ScanError(f"{path} has no rows of measures. Copy or make it again.")
    return file
