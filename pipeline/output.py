"""The output folder as a BIDS derivatives dataset: of one cohort, and apart from every input."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from brainbraid.pipeline.atomic import write_text
from brainbraid.pipeline.discovery.files import labelled_folders, read_json
from brainbraid.pipeline.errors import InvalidBidsError, UsageError
from brainbraid.pipeline.formats import version
from brainbraid.pipeline.receipts import compare_files
from brainbraid.pipeline.records import RAW
from brainbraid.workflows.scans import ScanError

_DESCRIPTION = "dataset_description.json"
_NOT_BIDS = ("*.html", "status.tsv", "features/", "study/", "figures/", "records/", "jobs/")
_NOT_YET_BIDS = ("*_morph.*", "*_relmat.*", "*_xfm.*", "*.tck")
_PEOPLE_COMPARED = 20


def check_input(bids: Path) -> None:
    """Refuse an output folder as the input, whose processed T1ws would pass for raw ones."""
    if _is_ours(bids):
        raise InvalidBidsError(f"{bids} is an output folder of brainbraid. Give the BIDS directory first.")


def check_output(bids: Path, out: Path, work_dir: Path | None = None, *, whole: bool = True) -> None:
    """Refuse folders whose use would overwrite the input, another dataset or another cohort's results.

    ``whole`` says that ``bids`` is meant as the whole cohort, and not perhaps as one job's copy of a part.
    """
    for folder in filter(None, (out, work_dir)):
        inside = folder.resolve().is_relative_to(bids.resolve())
        if inside and folder.resolve().relative_to(bids.resolve()).parts[:-1][:1] != ("derivatives",):
            raise UsageError(
                f"{folder} lies in the input. Choose one outside it, or {bids / 'derivatives/brainbraid'}."
            )
    # Looked for first, since a job that starts beside this one may be describing the folder just now.
    taken = (out / _DESCRIPTION).exists() or (
        any(out.glob("sub-*/*/")) and not any(out.glob("sub-*/records"))
    )
    if _is_ours(out):
        _require_same_cohort(bids, out, whole)
    elif taken:
        raise UsageError(f"{out} holds another dataset. BIDS comes first, and then a new folder as OUT.")


def start_output(bids: Path, out: Path) -> None:
    """Make ``out`` a derivatives dataset. Of thousands of tasks, only the first few write anything."""
    described = _described(out) | _description(bids)
    if described != _described(out):
        write_text(out / _DESCRIPTION, json.dumps(described, indent=2) + "\n")
    if not (out / ".bidsignore").exists():
        write_text(out / ".bidsignore", "\n".join([*_NOT_BIDS, *_NOT_YET_BIDS, ""]))


def _description(bids: Path) -> dict[str, Any]:
    return {
        "Name": f"brainbraid derivatives of {_described(bids).get('Name', 'a dataset with no name')}",
        "BIDSVersion": "1.11.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "brainbraid", "Version": version("brainbraid")}],
        "DatasetLinks": {RAW: bids.resolve().as_uri()},
    }


def _described(folder: Path) -> dict[str, Any]:
    with suppress(ScanError):
        return read_json(folder / _DESCRIPTION)
    return {}


def _is_ours(folder: Path) -> bool:
    described = _described(folder)
    return described.get("DatasetType") == "derivative" and "brainbraid" in str(described.get("GeneratedBy"))


def _require_same_cohort(bids: Path, out: Path, whole: bool) -> None:
    """A dataset that has moved or been renamed is known by its scans."""
    earlier, now = _described(out), _description(bids)
    if "DatasetLinks" not in earlier or all(earlier.get(key) == now[key] for key in ("Name", "DatasetLinks")):
        return

    shared = set(labelled_folders(bids, "sub")).intersection(labelled_folders(out, "sub"))
    compared = False
    for label in sorted(shared)[:_PEOPLE_COMPARED]:
        for same in compare_files(bids, out, label):
            if same:
                return
            compared = True
    part_of_it = not whole and earlier.get("Name") == now["Name"]
    if compared or (any(out.glob("sub-*/records/receipt")) and not part_of_it):
        raise UsageError(
            f"{out} holds the results of another cohort than {bids}. Give each cohort its own OUT. "
            f"(If it is the same one with new scans, remove DatasetLinks from {out / _DESCRIPTION}.)"
        )
