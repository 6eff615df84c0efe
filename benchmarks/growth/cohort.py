"""Time `submit`, `status`, one task and `group` on a cohort of 5,000, each as a fresh process.

Everyone has a T1w, a DWI and a PET scan with true headers and tiny images. Their results are made up: dense
nine-tracker networks and regional tables. These are hard links to a few files, which therefore come from
the page cache; the feature tables, about 3 GB, are really written. No peer does this job.
"""

import argparse
import gzip
import json
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from benchmarks.timing import measure
from brainbraid.pipeline.participant import ParticipantRun
from brainbraid.pipeline.receipts import draft_receipt, write_receipt
from brainbraid.pipeline.records import ScanId, store
from brainbraid.pipeline.simulate import simulate
from brainbraid.workflows.atlas import REGIONS
from brainbraid.workflows.diffusion.settings import TRACKERS, DiffusionSettings
from brainbraid.workflows.pet.settings import PetSettings
from brainbraid.workflows.products import Derivative, Product

PATTERN = "pattern"
"""The label of the person whom all others copy."""


def write_scans(bids: Path) -> None:
    def write(name: str, *shape: int, **sidecar: object) -> Path:
        path = bids / f"sub-{PATTERN}" / name.format(f"sub-{PATTERN}")
        path.parent.mkdir(parents=True)
        image = nib.Nifti1Image(np.zeros(shape, np.uint8), np.diag([50, 50, 50, 1]))
        path.with_suffix(".nii.gz").write_bytes(gzip.compress(image.to_bytes()))
        path.with_suffix(".json").write_text(json.dumps(sidecar))
        return path

    write("anat/{}_T1w", 4, 4, 4, RepetitionTime=2.3)
    write("pet/{}_trc-fdg_pet", 4, 4, 4, FrameTimesStart=[1800], FrameDuration=[1800])
    dwi = write("dwi/{}_dwi", 4, 4, 4, 31, PhaseEncodingDirection="j", TotalReadoutTime=0.05)
    vectors = np.random.default_rng(0).normal(size=(3, 31))
    np.savetxt(dwi.with_suffix(".bvec"), vectors / np.linalg.norm(vectors, axis=0), "%.6f")
    np.savetxt(dwi.with_suffix(".bval"), [[0] + [1000] * 30], "%d")


def write_results(out: Path, scratch: Path) -> None:
    rng = np.random.default_rng(0)

    def table(name: str, modality: str) -> Derivative:
        columns = REGIONS if name.endswith("relmat.tsv") else ["value"]
        frame = pd.DataFrame(rng.lognormal(-7, 2, (len(REGIONS), len(columns))), REGIONS, columns)
        frame.to_csv(scratch / name, sep="\t", float_format="%.6g", index_label="region")
        return Derivative(name, scratch / name, modality=modality)

    for kind, datatype, tables in (
        (
            "T1w",
            "anat",
            {f"desc-{own}_morph.tsv": f"t1_{own}" for own in ("volume", "volume_dk", "thickness")},
        ),
        ("dwi", "dwi", {f"atlas-HO113_desc-{own}_relmat.tsv": f"connectome_{own}" for own in TRACKERS}),
        ("pet", "pet", {"desc-suvr_pet.tsv": "pet_fdg"}),
    ):
        metrics = {f"measure_{number}": 1.0 for number in range(8)}
        product = Product(tuple(table(*item) for item in tables.items()), metrics=metrics)
        scan = ScanId(PATTERN, None, kind, tracer="fdg" if kind == "pet" else None)
        store(out, scan, product, datatype=datatype, key="", settings={}, recipe={}, sources=[])


def multiply(root: Path, labels: list[str]) -> None:
    """Put copies of the pattern in its place."""
    pattern = root / f"sub-{PATTERN}"
    files = [str(path.relative_to(root)) for path in pattern.glob("*/*")]
    for label in labels:
        for file in files:
            copy = root / file.replace(PATTERN, label)
            if not copy.parent.exists():
                copy.parent.mkdir(parents=True)
            if copy.parent.name == "records":
                copy.write_text((root / file).read_text().replace(PATTERN, label))
            else:
                os.link(root / file, copy)
    shutil.rmtree(pattern)


def report(what: str, limit: str, *words: object) -> None:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    quiet = ["bash", "-c", 'exec "$@" --quiet >/dev/null', "-", sys.executable, "-m", "brainbraid.pipeline"]
    cost = measure(*quiet, *words)
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    print(f"| {what} | {cost.seconds:.1f} | {used:.1f} | {cost.gigabytes:.2f} | {limit} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="not used")
    parser.add_argument("--quick", action="store_true", help="250 people")
    labels = [f"{number:04d}" for number in range(1, 1 + (250 if parser.parse_args().quick else 5000))]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        bids, out = scratch / "bids", scratch / "out"
        write_scans(bids)
        multiply(bids, labels)
        (bids / "dataset_description.json").write_text('{"Name": "Scale", "BIDSVersion": "1.10.0"}')
        rows = [f"sub-{label}\t{number % 20}\t{number % 2}\n" for number, label in enumerate(labels)]
        (bids / "participants.tsv").write_text("participant_id\tsite\tdiagnosis\n" + "".join(rows))

        print(f"| {len(labels):,} people | Seconds | CPU seconds | Peak GB | Aim |\n|---|---|---|---|---|")
        dry_run = ("submit", bids, out, "--dry-run", "--max-array-size", 1001)
        report("`submit --dry-run`, nobody done", "30 s", *dry_run)
        write_results(out, scratch)
        multiply(out, labels)
        run = ParticipantRun(bids, out, {"dwi": DiffusionSettings(), "pet": PetSettings()})
        for label in labels:
            write_receipt(out, label, draft_receipt(run.request(*run.find(label), None, False)), failed=False)
        report("`submit --dry-run`, everyone done", "30 s", *dry_run)
        report("`status`", "", "status", out)
        report("`group`, nine networks", "120 s, 4 GB", bids, out, "group", "--nprocs", 1)

        simulate(scratch / "one", participants=1)
        shutil.copytree(scratch / "one" / "sub-01" / "anat", bids / "sub-01" / "anat")
        task = (bids, out, "participant", "--participant-label", "01", "--nprocs", 1)
        measure(sys.executable, "-m", "brainbraid.pipeline", *task, "--quiet")
        report("A whole task that finds its scans, and that they are done", "2 s", *task)


if __name__ == "__main__":
    main()
