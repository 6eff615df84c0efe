"""Time finding scans and checking a cohort, beside the indexes of pybids and bids2table.

Each figure is the wall time of a fresh process, imports included.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import nibabel as nib
import numpy as np

_ONE_PERSON = {
    "brainbraid": "from brainbraid.pipeline.discovery import find_acquisitions\n"
    "assert find_acquisitions(root, '1')",
    "bids2table": "from bids2table import index_dataset, load_bids_metadata\n"
    "paths = index_dataset(root, include_subjects='sub-1')['path'].to_pylist()\n"
    "assert [load_bids_metadata(root / path) for path in paths]",
    "bids": "import re\nfrom bids.layout import BIDSLayout, BIDSLayoutIndexer\n"
    "indexer = BIDSLayoutIndexer(validate=False, ignore=[re.compile(r'^/sub-(?!1(/|$))')])\n"
    "assert BIDSLayout(root, indexer=indexer).get(subject='1')",
}
_CHECK = "from brainbraid.pipeline.check import check\nprint(check(root).counts, file=sys.stderr)"


def rebuild(layouts: Path, name: str, root: Path, people: int | None = None) -> None:
    """Rebuild a dataset from its list of paths, with small but valid images, gradients and sidecars."""
    vectors = np.random.default_rng(0).normal(size=(3, 31))

    def image(*shape: int) -> bytes:
        return gzip.compress(nib.Nifti1Image(np.zeros(shape, np.uint8), np.diag([50, 50, 50, 1])).to_bytes())

    contents = {
        "_dwi.nii.gz": image(4, 4, 4, 31),
        ".nii.gz": image(4, 4, 4),
        ".bval": b"0" + b" 1000" * 30,
        ".bvec": "\n".join(
            " ".join(map(str, row)) for row in vectors / np.linalg.norm(vectors, axis=0)
        ).encode(),
        "_pet.json": json.dumps({"FrameTimesStart": [3000], "FrameDuration": [600]}).encode(),
        ".json": b"{}",
        "": b"",
    }
    paths = gzip.decompress((layouts / "_full_listings" / f"{name}.txt.gz").read_bytes()).decode().split("\n")
    paths = [path for path in paths if path.startswith("sub-")]
    kept = set(sorted({path.split("/")[0] for path in paths})[:people])
    for path in paths:
        if path.split("/")[0] in kept:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(next(data for end, data in contents.items() if path.endswith(end)))
    for own in ("participants.tsv", "dataset_description.json"):
        (root / own).write_bytes((layouts / name / own).read_bytes())


def _crowd(root: Path, people: int) -> None:
    for label in range(people):
        folder = root / f"sub-{label}" / "anat"
        folder.mkdir(parents=True)
        (folder / f"sub-{label}_T1w.nii.gz").touch()
    (root / "T1w.json").write_text('{"EchoTime": 0.003}')
    (root / "dataset_description.json").write_text('{"Name": "Crowd", "BIDSVersion": "1.10.0"}')


def _seconds(code: str, root: Path) -> float:
    start = time.perf_counter()
    preamble = "import sys, pathlib\nroot = pathlib.Path(sys.argv[1])\n"
    subprocess.run([sys.executable, "-c", preamble + code, str(root)], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    people = 200 if options.quick else 5000
    print("| Task | Tool | Seconds |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        crowd, cohort = Path(folder, "crowd"), Path(folder, "ds004856")
        _crowd(crowd, people)
        for module, code in _ONE_PERSON.items():
            seconds = f"{_seconds(code, crowd):.2f}" if find_spec(module) else "not installed"
            print(f"| One person of {people:,} | {'pybids' if module == 'bids' else module} | {seconds} |")
        rebuild(options.data / "layouts", "ds004856", cohort, 20 if options.quick else None)
        count = len(list(cohort.glob("sub-*")))
        print(f"| `check` of ds004856, {count} people | brainbraid | {_seconds(_CHECK, cohort):.2f} |")


if __name__ == "__main__":
    main()
