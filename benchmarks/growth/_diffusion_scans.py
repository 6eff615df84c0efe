"""Simulated diffusion scans of one head at any size, with planted motion and distortion."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy.spatial import KDTree

from brainbraid.pipeline.atomic import write_json
from brainbraid.pipeline.simulate.cohort import draw_cohort
from brainbraid.pipeline.simulate.diffusion import ScannedHead, gradient_table
from brainbraid.pipeline.simulate.head import grid, make_head, random_pose, rician, simulate_t1w
from brainbraid.workflows.atlas import template_labels
from brainbraid.workflows.diffusion.gradients import Gradients, write_gradients
from brainbraid.workflows.diffusion.series import write_series
from brainbraid.workflows.images import Array
from brainbraid.workflows.registration.grids import pull

PERSON = draw_cohort(1, 0)[0]
EXTENT = (181.25, 217.5, 181.25)
DISTORTION = 5.0
"""The largest displacement, in mm."""
NOISE = 0.019
"""A twentieth of the white matter's unweighted signal."""


@dataclass(frozen=True)
class Protocol:
    name: str
    spacing: float
    gradients: Gradients

    @property
    def samples(self) -> float:
        """In proportion to the voxels of all volumes."""
        return len(self.gradients) / self.spacing**3

    def poses(self) -> list[Array]:
        """For each volume, the map from its world to the head's first position: a drift with jitter."""
        rng = np.random.default_rng(0)
        steps = [random_pose(rng, 0.2, 0.2) for _ in self.gradients.bvals]
        poses = [np.eye(4)]
        for step in steps[1:]:
            poses.append(step @ poses[-1])
        return poses


TINY = Protocol("tiny", 4.0, gradient_table(16, references=1))
USUAL = Protocol("usual", 2.0, gradient_table(32, references=1))
LARGE = Protocol("large", 1.25, gradient_table(64, (1000, 2000, 3000), references=8))


def write_t1w(bids: Path) -> None:
    """Start a dataset with the person's T1w."""
    write_json(bids / "dataset_description.json", {"Name": "One simulated head", "BIDSVersion": "1.10.0"})
    (bids / "sub-01/anat").mkdir(parents=True)
    simulate_t1w(PERSON, make_head(PERSON)).save(bids / "sub-01/anat/sub-01_T1w.nii.gz")


def write_dwi(bids: Path, protocol: Protocol) -> None:
    """Add a scan, and a b0 of the opposite phase encoding."""
    _write_run(bids, protocol, protocol.gradients, "PA")
    _write_run(bids, protocol, protocol.gradients[:1], "AP")


def _write_run(bids: Path, protocol: Protocol, table: Gradients, label: str) -> None:
    voxels, poses, sign = grid(protocol.spacing, EXTENT), protocol.poses(), {"PA": 1, "AP": -1}[label]
    scanned = ScannedHead(PERSON, make_head(PERSON), voxels, np.eye(4), sign * DISTORTION)

    def volume(row: int) -> Array:
        still = scanned.volume(table.bvals[row], poses[row][:3, :3] @ table.bvecs[row])
        moved = pull(still, voxels.shape, np.linalg.solve(voxels.affine, poses[row] @ voxels.affine))
        return 4000 * rician(moved, NOISE, PERSON.random(f"{label} {row}"))

    path = bids / f"sub-01/dwi/sub-01_acq-{protocol.name}_dir-{label}_dwi.json"
    write_json(path, {"PhaseEncodingDirection": "j" if sign > 0 else "j-", "TotalReadoutTime": 0.05})
    write_gradients(table, voxels.affine, path.with_suffix(".bval"), path.with_suffix(".bvec"))
    write_series(path.with_suffix(".nii.gz"), voxels, len(table), volume, top=32767)


def write_atlas(path: Path, regions: int) -> Path:
    """Divide the template's grey matter into this many compact regions."""
    labels = template_labels("HO113")
    points = apply_affine(labels.affine, np.argwhere(labels.data))
    centres = np.random.default_rng(0).choice(points, regions, replace=False)
    divided = np.zeros(labels.shape, np.int16)
    divided[labels.data > 0] = KDTree(centres).query(points)[1] + 1
    return labels.like(divided).save(path)
