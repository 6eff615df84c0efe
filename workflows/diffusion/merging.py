"""From the runs of a protocol to one clean scan."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation

from brainbraid.workflows.diffusion.gradients import Gradients, join_gradients
from brainbraid.workflows.diffusion.masking import brain_mask, grow
from brainbraid.workflows.diffusion.motion import Motion, estimate_motion
from brainbraid.workflows.diffusion.resampling import Placement, correct_volumes
from brainbraid.workflows.diffusion.runs import Run, anatomical_volumes
from brainbraid.workflows.diffusion.series import map_series, mean_of, store_series
from brainbraid.workflows.diffusion.susceptibility import Echo, estimate_distortion
from brainbraid.workflows.images import Array, Image, load_image, read_header
from brainbraid.workflows.products import Product
from brainbraid.workflows.scans import Anatomy, FieldMap, ScanError
from brainbraid.workflows.threads import each, one_blas_thread


@dataclass(frozen=True, eq=False)
class CleanScan:
    """A corrected, merged scan on the grid of its first run. Its images are on disk."""

    dwi: Path
    gradients: Gradients
    mask: Path
    covered: Path
    """The voxels in the field of view of every run."""
    b0: Path
    """The mean reference."""
    noise: float | None
    """The standard deviation of the noise before denoising, where that was estimated."""

    def image(self) -> Image:
        """The 4D image, mapped from its file."""
        grid = read_header(self.b0)
        return Image(map_series(self.dwi, grid.shape), grid.affine)

    def brain(self) -> Array:
        """The brain mask."""
        return np.asarray(load_image(self.mask, None).data > 0)


@one_blas_thread()
def track_motion(runs: tuple[Run, ...], correct: bool) -> tuple[Motion, ...]:
    """Estimate the motion and eddy currents within each run."""
    return tuple(
        estimate_motion(run.image(), run.gradients, run.mask(), run.phase.axis if run.phase else None)
        if correct
        else Motion.none(len(run.gradients))
        for run in runs
    )


@one_blas_thread()
def place_runs(
    runs: tuple[Run, ...],
    motions: tuple[Motion, ...],
    fieldmaps: tuple[FieldMap, ...],
    anatomy: Anatomy | None,
    correct: bool,
    folder: Path,
) -> tuple[Path, tuple[Placement, ...], Product]:
    """Estimate the off-resonance field, and where each run lies relative to the first."""
    echoes = [Echo.of(run, motion) for run, motion in zip(runs, motions, strict=True)]
    found = estimate_distortion(echoes, runs[0].mask(), fieldmaps, anatomy, correct=correct)
    return found.field.save(folder / "field.nii"), found.placements, found.product


@one_blas_thread()
def merge_runs(
    runs: tuple[Run, ...],
    motions: tuple[Motion, ...],
    field: Path,
    placements: tuple[Placement, ...],
    folder: Path,
) -> tuple[CleanScan, Product]:
    """Resample every volume once, turn its gradient with the head, and put the runs on one scale.

    A run of references alone has served its purpose by now, unless the others have none.
    """
    first = runs[0]
    grid = Image(load_image(field).data, first.affine)
    region = grow(first.mask(), grid.spacing, 14.0 if grid.data.any() else 8.0)
    blocks, tables, covered = list[Array](), list[Gradients](), np.ones(region.sum(), bool)
    for run, motion, placement in zip(runs, motions, placements, strict=True):
        if not run.gradients.directed.any() and any(table.reference.any() for table in tables):
            continue
        values, seen = correct_volumes(run.image(), motion, placement, grid, region)
        turned = np.einsum("nji,nj->ni", (motion.head @ placement.matrix)[:, :3, :3], run.gradients.bvecs)
        table = Gradients(run.gradients.bvals, turned, run.gradients.lengths)
        covered &= seen
        if tables:
            both = covered & first.mask()[region]
            if both.sum() < 0.25 * first.mask().sum():
                raise ScanError(
                    f"{run.name} and {first.name} hardly overlap, so they cannot be merged. Leave one out."
                )
            values *= _gain(blocks[0], tables[0], values, table, both)
        blocks.append(values)
        tables.append(table)
    gradients = join_gradients(tables)
    inside = np.zeros(grid.shape, bool)
    inside[region] = covered

    def unpack(values: Array) -> Array:
        volume = np.zeros(grid.shape, np.float32)
        volume[region] = values * covered
        return volume

    dwi = store_series(folder / "dwi", each(unpack, (values for block in blocks for values in block)))
    data = map_series(dwi, grid.shape)
    mask = brain_mask(grid.like(mean_of(data, anatomical_volumes(gradients)))) & inside
    # Away from the brain nothing was resampled, but the scanner did look there.
    clean = CleanScan(
        dwi,
        gradients,
        grid.like(mask).save(folder / "mask.nii.gz"),
        grid.like(inside | ~region).save(folder / "covered.nii.gz"),
        grid.like(mean_of(data, np.flatnonzero(gradients.reference))).save(folder / "b0.nii"),
        first.noise,
    )
    shells = ", ".join(f"{len(rows)} at b = {b}" for b, rows in gradients.shells().items())
    facts = {
        "Volumes used": f"{len(gradients)}: {gradients.reference.sum()} b0, {shells}",
        "Distinct directions": str(join_gradients([run.gradients for run in runs]).count_directions()),
        "Voxel size": " x ".join(f"{side:.3g}" for side in grid.spacing) + " mm",
    }
    flags = []
    if (share := covered[first.mask()[region]].mean()) < 0.9:
        flags.append(f"The runs share only {share:.0%} of the brain in {first.name}; the rest was left out.")
    return clean, Product(facts=facts, flags=tuple(flags))


def motion_table(runs: tuple[Run, ...], motions: tuple[Motion, ...]) -> pd.DataFrame:
    """Each volume's motion from the first of its run: mm at the brain's centre, degrees, and per cent.

    Framewise displacement sums the changes from the volume before, with rotations on a 50 mm sphere.
    """
    frames = []
    for run, motion in zip(runs, motions, strict=True):
        centre = apply_affine(run.affine, np.argwhere(run.mask()).mean(axis=0))
        moved = motion.head @ np.linalg.inv(motion.head[0])
        shifts = moved[:, :3, :3] @ centre + moved[:, :3, 3] - centre
        turns = Rotation.from_matrix(moved[:, :3, :3]).as_rotvec()
        frame = pd.DataFrame({"run": run.name, "bval": run.gradients.bvals})
        frame[["trans_x", "trans_y", "trans_z"]] = shifts
        frame[["rot_x", "rot_y", "rot_z"]] = np.degrees(turns)
        frame["eddy"] = 100 * np.linalg.norm(motion.eddy - np.eye(4), axis=1)[:, :3].max(axis=1)
        steps = np.abs(np.diff(np.hstack([shifts, 50 * turns]), axis=0)).sum(axis=1)
        frames.append(frame.assign(framewise_displacement=[np.nan, *steps]))
    return pd.concat(frames, ignore_index=True)


def _gain(first: Array, first_table: Gradients, values: Array, table: Gradients, voxels: Array) -> float:
    """The factor that gives a run the first's brightness, judged at the lowest b-value that they share."""
    for b in np.unique(table.bvals):
        mine, theirs = np.abs(table.bvals - b) <= 0.03 * b, np.abs(first_table.bvals - b) <= 0.03 * b
        if theirs.any():
            target, own = (np.median(some.mean(axis=0)[voxels]) for some in (first[theirs], values[mine]))
            return float(target / own)
    return 1.0
