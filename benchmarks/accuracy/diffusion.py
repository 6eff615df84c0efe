"""Measure the corrections of diffusion scans, and how far connectomes repeat, on the real scans."""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainbraid.pipeline.discovery import find_acquisitions
from brainbraid.workflows.anatomical.workflow import init_anatomical_wf
from brainbraid.workflows.diffusion.coherence import SUSPECT, judge_gradients
from brainbraid.workflows.diffusion.denoising import denoise_runs
from brainbraid.workflows.diffusion.gradients import read_gradients, write_gradients
from brainbraid.workflows.diffusion.merging import track_motion
from brainbraid.workflows.diffusion.resampling import undistort
from brainbraid.workflows.diffusion.runs import Run, load_runs
from brainbraid.workflows.diffusion.susceptibility import Echo, estimate_distortion
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.scans import ANATOMY_FILES, Anatomy, Scan

PEOPLE = ("philips32", "oblique", "sagittal", "thick", "uih1", "xa30")


def scans_of(bids: Path, person: str, kind: str = "dwi") -> list[Scan]:
    return [scan for found in find_acquisitions(bids, person) if found.kind == kind for scan in found.scans]


def fresh(folder: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=folder))


def denoised(runs: tuple[Run, ...], folder: Path) -> tuple[Run, ...]:
    return denoise_runs(runs, True, fresh(folder))[0]


def motion_errors(run: Run, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Move each volume by up to 3 mm and 3 degrees per axis, and give the errors of what is found.

    The motion that the scan already had is estimated first, and allowed for.
    """
    image, n = run.image(), len(run.gradients)
    centre = apply_affine(run.affine, np.argwhere(run.mask()).mean(axis=0))
    draws = np.random.default_rng(0).uniform(-3, 3, (2, n, 3))
    poses = np.tile(np.eye(4), (n, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(draws[0], degrees=True).as_matrix()
    poses[:, :3, 3] = draws[1] + centre - poses[:, :3, :3] @ centre
    volumes = [
        ndimage.affine_transform(
            image.data[..., row], np.linalg.inv(pose @ run.affine) @ run.affine, mode="nearest"
        )
        for row, pose in enumerate(poses)
    ]
    moved = run.with_data(np.stack(volumes, axis=-1), folder / "moved")
    before, after = (motion.head for motion in track_motion(denoised((run, moved), folder), True))
    expected = poses @ before
    errors = np.linalg.inv(expected @ np.linalg.inv(expected[0])) @ after @ np.linalg.inv(after[0])
    shifts = np.linalg.norm(errors[:, :3, :3] @ centre + errors[:, :3, 3] - centre, axis=1)
    return shifts[1:], np.degrees(Rotation.from_matrix(errors[1:, :3, :3]).magnitude())


def flip_evidence(run: Run) -> list[str]:
    """The verdict on the table as it is, and with each of its axes flipped."""
    cells, axes = [], run.stored_axes
    for change in (np.eye(3), *(np.diag(1 - 2 * row) for row in np.eye(3))):
        table = replace(run.gradients, bvecs=run.gradients.bvecs @ axes @ change @ axes.T)
        verdict = judge_gradients(run.image(), table, run.mask(), axes)
        if verdict is None or verdict.evidence < SUSPECT:
            cells.append("none")
        else:
            right = verdict.clear and np.array_equal(verdict.change, change)
            cells.append(f"{'undone' if right else 'wrong'}, t = {verdict.evidence:.0f}")
    return cells


def motion_and_flips(bids: Path, people: tuple[str, ...], folder: Path) -> None:
    print("| Scan | Error in mm: mean (worst) | In degrees | Untouched | x flipped | y flipped | z flipped |")
    print("| --- " * 7 + "|")
    for scan in (scan for person in people for scan in scans_of(bids, person)):
        runs, _ = load_runs((scan,), False, fresh(folder))
        cells = [f"{errors.mean():.2f} ({errors.max():.2f})" for errors in motion_errors(runs[0], folder)]
        cells += flip_evidence(denoised(runs, folder)[0])
        print(f"| {scan.path.name.removesuffix('_dwi.nii.gz')} | {' | '.join(cells)} |", flush=True)


def distortion(bids: Path, folder: Path) -> None:
    """Compare the AP and PA images, and hold the field from the T1w against the one from the pair."""
    runs = denoised(load_runs(tuple(scans_of(bids, "xa30")), False, fresh(folder))[0], folder)
    echoes = [Echo.of(run, motion) for run, motion in zip(runs, track_motion(runs, True), strict=True)]
    print(
        "\n| sub-xa30, correlation of AP with PA | b0 | Mean weighted image, unseen by the fit |\n"
        + "| --- " * 3
        + "|"
    )
    for label, correct in (("Aligned rigidly", False), ("Corrected", True)):
        found, cells = estimate_distortion(echoes, runs[0].mask(), (), None, correct=correct), []
        for images in zip(*((echo.b0, echo.weighted) for echo in echoes), strict=True):
            pairs = zip(images, found.placements, strict=True)
            values = np.array([undistort(*pair, found.field).data[runs[0].mask()] for pair in pairs])
            cells.append(f"{np.corrcoef(values[:, values.all(axis=0)])[0, 1]:.3f}")
        print(f"| {label} | {' | '.join(cells)} |")

    product = run_workflow(init_anatomical_wf(scans=tuple(scans_of(bids, "xa30", "T1w"))), fresh(folder))[
        "product"
    ]
    paths = {derivative.name: derivative.path for derivative in product.derivatives}
    anatomy = Anatomy(**{field: paths[name] for field, name in ANATOMY_FILES.items()})
    print(
        "\n| Displacement left, SD in mm | Uncorrected | Corrected against the T1w alone |\n"
        + "| --- " * 3
        + "|"
    )
    for run, ordered in zip(runs, (echoes, echoes[::-1]), strict=True):
        pair, alone = (
            estimate_distortion(some, run.mask(), (), anatomy, correct=True).field.data[run.mask()]
            * np.linalg.norm(ordered[0].shift)
            for some in (ordered, ordered[:1])
        )
        print(f"| {run.name.removesuffix('_dwi.nii.gz')} | {pair.std():.1f} | {(alone - pair).std():.1f} |")


def store(scan: Scan, axes: str, bids: Path, person: str) -> None:
    """Copy a scan into a dataset with its voxel axes in another order."""
    image = nib.load(scan.path)
    order = nib.orientations.ornt_transform(
        nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(axes)
    )
    stored, stem = image.as_reoriented(order), bids / f"sub-{person}" / "dwi" / f"sub-{person}_dwi"
    stem.parent.mkdir(parents=True)
    stored.to_filename(stem.with_suffix(".nii"))
    table = read_gradients(scan.bval, scan.bvec, image.affine, image.shape[3])
    write_gradients(table, stored.affine, stem.with_suffix(".bval"), stem.with_suffix(".bvec"))
    axis, flip = order["ijk".index(scan.metadata["PhaseEncodingDirection"][0])].astype(int)
    negative = scan.metadata["PhaseEncodingDirection"].endswith("-") != (flip < 0)
    stem.with_suffix(".json").write_text(
        f'{{"PhaseEncodingDirection": "{"ijk"[axis]}{"-" * int(negative)}"}}'
    )


def repeats(bids: Path, seeds: int, folder: Path) -> None:
    """Run the command on sub-oblique's two acquisitions, on a reordered copy, and on one thread."""
    copies, (straight, tilted) = fresh(folder), scans_of(bids, "oblique")
    (copies / "dataset_description.json").write_text('{"Name": "Copies", "BIDSVersion": "1.9.0"}')
    results = {}
    for person, scan, axes, threads in (
        ("first", straight, "LAS", 2),
        ("reordered", straight, "PSR", 2),
        ("tilted", tilted, "LAS", 2),
        ("serial", straight, "LAS", 1),
    ):
        store(scan, axes, copies, person)
        command = [
            Path(sys.executable).with_name("brainbraid"),
            copies,
            folder / "out",
            "participant",
            "--quiet",
        ]
        options = f"--participant-label {person} --seeds {seeds} --nprocs {threads}"
        subprocess.run([*command, *options.split()], check=True, stdout=sys.stderr)
        results[person] = {
            path.name.split("desc-")[1].split("_")[0]: pd.read_csv(path, sep="\t", index_col=0).to_numpy()
            for path in sorted((folder / "out" / f"sub-{person}").rglob("*_relmat.tsv"))
        }
    print(f"\n| Correlation, {seeds:,} seeds | Other axis order | Second scan | Equal on one thread |")
    print("| --- " * 4 + "|")
    for tracker, first in results["first"].items():
        upper = np.triu_indices(len(first), 1)
        cells = [
            pd.Series(first[upper]).corr(pd.Series(results[other][tracker][upper]))
            for other in ("reordered", "tilted")
        ]
        same = np.array_equal(first, results["serial"][tracker], equal_nan=True)
        print(f"| {tracker} | {cells[0]:.3f} | {cells[1]:.3f} | {'yes' if same else 'no'} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true", help="one scan for motion, and few seeds")
    parser.add_argument("--only", choices=("motion", "distortion", "repeats"))
    options = parser.parse_args()
    bids = options.data.resolve() / "scans"
    with tempfile.TemporaryDirectory() as name:
        if options.only in (None, "motion"):
            motion_and_flips(bids, ("uih1",) if options.quick else PEOPLE, Path(name))
        if options.only in (None, "distortion"):
            distortion(bids, Path(name))
        if options.only in (None, "repeats"):
            repeats(bids, 5_000 if options.quick else 50_000, Path(name))


if __name__ == "__main__":
    main()
