import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainbraid.workflows.diffusion.merging import merge_runs, motion_table, place_runs, track_motion
from brainbraid.workflows.diffusion.motion import Motion, estimate_motion
from brainbraid.workflows.diffusion.resampling import Placement, correct_volumes
from brainbraid.workflows.diffusion.runs import load_runs
from brainbraid.workflows.diffusion.tracking.tensors import fit_tensors
from brainbraid.workflows.registration import regrid


def poses_of(parameters, centre):
    poses = np.tile(np.eye(4), (len(parameters), 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(parameters[:, 3:], degrees=True).as_matrix()
    poses[:, :3, 3] = parameters[:, :3] + centre - poses[:, :3, :3] @ centre
    return poses


def clean(scans, folder):
    runs, _ = load_runs(scans, False, folder)
    motions = track_motion(runs, True)
    field, placements, _ = place_runs(runs, motions, (), None, True, folder)
    return runs, motions, *merge_runs(runs, motions, field, placements, folder)


def fibre_error(head, scan, pose):
    """The median angle, in pure white matter, between the fitted fibres and those of a head in this pose."""
    dwi = scan.image()
    points = apply_affine(np.linalg.inv(pose) @ dwi.affine, np.argwhere(scan.brain()))
    white = head.tissues_at(points)[:, 2] > 0.9
    fitted = fit_tensors(dwi.data, scan.brain().nonzero(), scan.gradients).principal[white]
    cosines = np.abs((fitted * (head.fibres(points[white]) @ pose[:3, :3].T)).sum(axis=1))
    return np.degrees(np.arccos(np.median(cosines)))


# At b = 2500 the phantom's anisotropy, which is coherent across the whole brain, partly passes for motion.
@pytest.mark.parametrize(("n", "shells", "mm"), [(20, (1000,), 0.5), (12, (1000, 2500), 0.7)])
def test_planted_motion_and_eddy_currents_are_recovered(head, tmp_path, n, shells, mm):
    table = head.table(n, shells, references=2)
    planted = np.random.default_rng(0).uniform(-3, 3, (len(table), 6))
    poses = poses_of(planted, head.centre)
    eddy = np.tile(np.eye(4), (len(table), 1, 1))
    eddy[:, 1, :3] += 0.02 * table.bvecs
    eddy[:, 1, 3] = -0.02 * table.bvecs @ head.centre
    scan = head.save(tmp_path / "a.nii", head.scan(table, poses, eddy), table, PhaseEncodingDirection="j")
    runs, (motion,), merged, _ = clean((scan,), tmp_path)

    error = np.linalg.inv(poses @ np.linalg.inv(poses[0])) @ motion.head @ np.linalg.inv(motion.head[0])
    assert np.linalg.norm(error[:, :3, :3] @ head.centre + error[:, :3, 3] - head.centre, axis=1).max() < mm
    assert np.degrees(Rotation.from_matrix(error[:, :3, :3]).magnitude()).max() < 0.5
    assert np.abs(motion.eddy - eddy)[:, :3, :3].max() < 0.01
    assert fibre_error(head, merged, np.linalg.inv(motion.head[0]) @ poses[0]) < 2
    reported = motion_table(runs, (motion,))[["rot_x", "rot_y", "rot_z"]]
    np.testing.assert_allclose(reported, planted[:, 3:] - planted[0, 3:], atol=0.6)


def test_a_fine_scan_is_thinned_and_gives_the_same_motion(head):
    table = head.table(6)
    poses = poses_of(np.random.default_rng(1).uniform(-2, 2, (7, 6)), head.centre)
    coarse = head.scan(table, poses)
    fine, mask = (regrid(image, 1.5) for image in (coarse, coarse.like(head.mask)))
    expected = estimate_motion(coarse, table, head.mask, None).head
    found = estimate_motion(fine, table, mask.data > 0.5, None).head
    points = apply_affine(head.affine, np.argwhere(head.mask)[::50])
    gaps = [apply_affine(a, points) - apply_affine(b, points) for a, b in zip(expected, found, strict=True)]
    assert np.linalg.norm(gaps, axis=2).mean(axis=1).max() < 0.4


def test_resampling_is_scipys_cubic_spline_up_to_the_edges(head, still):
    image = still.like(still.data[..., :2]).crop(np.s_[8:30, 10:35, 15:24])
    pose = poses_of(np.array([[1.0, -2, 3, 4, -2, 3]] * 2), head.centre)
    field, everywhere = image.like(np.zeros(image.shape, np.float32)), np.ones(image.shape, bool)
    motion, placement = Motion(pose, Motion.none(2).eddy), Placement(np.eye(4), np.zeros(3))
    values, covered = correct_volumes(image, motion, placement, field, everywhere)
    voxels = apply_affine(np.linalg.solve(image.affine, pose[1] @ image.affine), np.argwhere(everywhere))
    inside = voxels.clip(0, np.array(image.shape) - 1)
    expected = ndimage.map_coordinates(image.data[..., 1], inside.T, mode="mirror")
    np.testing.assert_allclose(values[1], np.maximum(expected, 0), atol=0.01)
    np.testing.assert_array_equal(covered, (np.abs(voxels - inside) < 0.6).all(axis=1))


def test_runs_of_different_pose_gain_and_field_of_view_merge_with_turned_gradients(head, still, tmp_path):
    table = head.table()
    pose = poses_of(np.array([[4.0, -3, 2, 5, -4, 15]]), head.centre)
    moved = head.scan(table, pose.repeat(21, axis=0), seed=1).crop(np.s_[:, :, 10:])
    scans = (
        head.save(tmp_path / "b0.nii", still.like(still.data[..., 0]), table[:1]),
        head.save(tmp_path / "a.nii", still, table),
        head.save(tmp_path / "b.nii", moved.like(3 * moved.data), table, "PSL"),
    )
    _, _, merged, product = clean(scans, tmp_path)
    assert product.facts["Volumes used"] == "42: 2 b0, 40 at b = 1000"
    np.testing.assert_allclose(merged.gradients.bvecs[21:], table.bvecs @ pose[0, :3, :3], atol=0.01)
    assert fibre_error(head, merged, np.eye(4)) < 2
    dwi = merged.image()
    assert dwi.data[merged.brain()][:, 21:].mean() == pytest.approx(
        dwi.data[merged.brain()][:, :21].mean(), rel=0.02
    )
    assert apply_affine(dwi.affine, np.argwhere(merged.brain()))[:, 2].min() > -52


@pytest.mark.parametrize("pattern", ["*xa30*AP*", "*ortho*"])
def test_a_real_b0_is_found_after_a_large_movement(real, tmp_path, pattern):
    (run,), _ = load_runs(real(pattern), False, tmp_path)
    centre = apply_affine(run.affine, np.argwhere(run.mask()).mean(axis=0))
    (pose,) = poses_of(np.array([[4.0, -4, 3, -4, 3, 4]]), centre)
    data = np.array(run.image().data)
    data[..., 0] = ndimage.affine_transform(
        data[..., 0], np.linalg.inv(pose @ run.affine) @ run.affine, mode="nearest"
    )
    (motion,) = track_motion((run.with_data(data, tmp_path / "moved"),), True)
    # Seconds lay between the b0 and the next volume, in which the head hardly moved.
    error = np.linalg.inv(pose) @ motion.head[0] @ np.linalg.inv(motion.head[1])
    assert np.abs(apply_affine(error, centre) - centre).max() < 0.5
    assert np.degrees(Rotation.from_matrix(error[:3, :3]).magnitude()) < 0.5
