"""Finding one person's scans and sidecars among 10,000 people, as each task of an array does.

Each figure is of a fresh process, imports included. pybids, told to index that person alone, is slower still.
"""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.timing import Bench, Cost, Versus, measure

_OURS = """
from brainbraid.pipeline.discovery import find_acquisitions
found = [scan.metadata for own in find_acquisitions(root, "1") for scan in own.scans]
"""
_THEIRS = """
from bids2table import index_dataset, load_bids_metadata
paths = index_dataset(root, include_subjects="sub-1")["path"].to_pylist()
found = [load_bids_metadata(root / path) for path in paths]
"""


def write_crowd(root: Path, people: int) -> None:
    for label in range(people):
        folder = root / f"sub-{label}" / "anat"
        folder.mkdir(parents=True)
        (folder / f"sub-{label}_T1w.nii.gz").touch()
    (root / "T1w.json").write_text('{"EchoTime": 0.003}')
    (root / "dataset_description.json").write_text('{"Name": "Crowd", "BIDSVersion": "1.10.0"}')


def time_search(code: str, root: Path) -> Cost:
    script = (
        f"import pathlib, sys; root = pathlib.Path(sys.argv[1]){code}assert found == [{{'EchoTime': 0.003}}]"
    )
    return Cost(median(measure(sys.executable, "-c", script, root).seconds for _ in range(5)))


def rows(bench: Bench) -> Iterator[Versus]:
    people = 100 if bench.quick else 10_000
    write_crowd(bench.scratch, people)
    ours = time_search(_OURS, bench.scratch)
    theirs = time_search(_THEIRS, bench.scratch) if find_spec("bids2table") else None
    yield Versus(
        f"Find one person's scans among {people:,}", ours, "bids2table", theirs, "The same sidecar fields"
    )
