"""The commands that look at a whole cohort, on 1,000 and on 10,000 people, each as a fresh process.

Everyone has a T1w, a DWI and a PET scan with true headers and tiny images. Their results are made up: dense
networks of nine trackers, and regional tables. These are hard links to a few files, which therefore come from
the page cache; the feature tables, 6 GB for 10,000 people, are really written.
"""

import gzip
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from benchmarks.timing import Bench, Cost, Growth, brainbraid
from brainbraid.pipeline.participant import ParticipantRun
from brainbraid.pipeline.receipts import draft_receipt, write_receipt
from brainbraid.pipeline.records import ScanId, store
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
        product = Product(tuple(table(*item) for item in tables.items()))
        scan = ScanId(PATTERN, None, kind, tracer="fdg" if kind == "pet" else None)
        store(out, scan, product, datatype=datatype, key="", settings={}, recipe={}, sources=[])


def multiply(root: Path, labels: list[str]) -> None:
    """Put copies of the pattern in its place. Their quality varies, and one scan in twenty is flagged."""
    rng, pattern = np.random.default_rng(0), root / f"sub-{PATTERN}"
    folders = {path.name: [file.name for file in path.iterdir()] for path in pattern.iterdir()}
    for label in labels:
        for folder, names in folders.items():
            own = root / f"sub-{label}" / folder
            own.mkdir(parents=True)
            for name in names:
                source, copy = f"{pattern}/{folder}/{name}", f"{own}/{name.replace(PATTERN, label)}"
                if folder != "records":
                    os.link(source, copy)
                    continue
                record = json.loads(Path(source).read_text().replace(PATTERN, label))
                record["metrics"] = {f"measure_{k}": value for k, value in enumerate(rng.standard_t(9, 8))}
                if rng.random() < 0.05:
                    record |= {"status": "flagged", "reasons": ["The head moved by more than a voxel."]}
                Path(copy).write_text(json.dumps(record))
    shutil.rmtree(pattern)


def write_cohort(bids: Path, people: int) -> list[str]:
    labels = [f"{number:05d}" for number in range(people)]
    write_scans(bids)
    multiply(bids, labels)
    (bids / "dataset_description.json").write_text('{"Name": "Scale", "BIDSVersion": "1.10.0"}')
    table = [f"sub-{label}\t{number % 20}\t{number % 2}\n" for number, label in enumerate(labels)]
    (bids / "participants.tsv").write_text("participant_id\tsite\tdiagnosis\n" + "".join(table))
    return labels


def finish_cohort(bids: Path, out: Path, labels: list[str]) -> None:
    write_results(out, out.parent)
    multiply(out, labels)
    run = ParticipantRun(bids, out, {"dwi": DiffusionSettings(), "pet": PetSettings()})
    for label in labels:
        write_receipt(out, label, draft_receipt(run.request(*run.find(label), None, False)), failed=False)


def quietly(*words: object) -> Cost:
    return brainbraid(*words, "--quiet", stdout=subprocess.DEVNULL)


def time_cohort(folder: Path, people: int, real_scan: Path, real_results: Path) -> dict[str, Cost]:
    bids, out = folder / "bids", folder / "out"
    labels = write_cohort(bids, people)
    dry_run = ("submit", bids, out, "--dry-run", "--max-array-size", 1001)
    costs = {"`check`": quietly("check", bids), "`submit --dry-run`, nobody done": quietly(*dry_run)}
    finish_cohort(bids, out, labels)
    costs["`submit --dry-run`, everyone done"] = quietly(*dry_run)
    costs["`status`"] = quietly("status", out)
    costs["`group` with nine networks and its page"] = quietly(bids, out, "group")
    shutil.copytree(real_scan, bids / real_scan.name)
    shutil.copytree(real_results, out / real_results.name)
    costs["One person's task, done already"] = quietly(bids, out, "participant", "--participant-label", "01")
    shutil.rmtree(folder)
    return costs


def rows(bench: Bench) -> Iterator[Growth]:
    few, many = (1, 2) if bench.quick else (2, 20)
    costs = [quietly("simulate", bench.scratch / str(size), "--participants", size) for size in (few, many)]
    yield Growth(f"`simulate`, {few} and {many} people", "command", costs[0], costs[1], many / few)

    scan, results = bench.scratch / "real" / "sub-01", bench.scratch / "results" / "sub-01"
    shutil.copytree(bench.scratch / str(few) / "sub-01" / "anat", scan / "anat")
    quietly(scan.parent, results.parent, "participant")
    few, many = (10, 100) if bench.quick else (1000, 10_000)
    small, large = (time_cohort(bench.scratch / "cohort", size, scan, results) for size in (few, many))
    for job in small:
        work = 1 if job.startswith("One") else many / few
        yield Growth(f"{job}, {few:,} and {many:,} people", "command", small[job], large[job], work)
