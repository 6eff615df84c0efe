import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from threadpoolctl import threadpool_limits

from brainbraid.workflows import atlas
from brainbraid.workflows.anatomical.extraction import brain_mask
from brainbraid.workflows.images import Image, load_image
from brainbraid.workflows.registration import (
    Transform,
    coverage,
    register,
    register_to_template,
    regrid,
    resample,
    smooth,
)
from brainbraid.workflows.registration.grids import reimage
from brainbraid.workflows.registration.linear import Match


@pytest.fixture(scope="module")
def t1w():
    return regrid(atlas.template(), 2)


@pytest.fixture(scope="module")
def points(t1w):
    return apply_affine(t1w.affine, np.argwhere(t1w.data > 0.5)[::100])


def painted(levels, spacing=3):
    """The template in another contrast, noisy and shaded from back to front."""
    priors = atlas.tissue_priors()
    image = regrid(priors.like(priors.data @ np.float32(levels)), spacing)
    shading = np.exp(np.linspace(-0.5, 0.5, image.shape[1]))[:, None]
    return image.like(np.abs(image.data * shading + np.random.default_rng(0).normal(0, 0.02, image.shape)))


def pose(angles, offset):
    return from_matvec(Rotation.from_euler("xyz", angles, degrees=True).as_matrix(), offset)


def distance(a, b):
    return np.linalg.norm(a - b, axis=-1).mean()


def waves(grid, size):
    world = apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    return grid.like((size * np.sin(world[..., [1, 2, 0]] / 20)).astype(np.float32))


def test_smoothing_and_resampling_equal_scipys():
    image = Image(np.random.default_rng(0).random((9, 12, 15, 2), np.float32), np.diag([1, 2, 1.5, 1]))
    expected = ndimage.gaussian_filter(image.data, (2, 1, 4 / 3, 0), mode="nearest", truncate=2.5)
    assert np.allclose(smooth(image, 2).data, expected, atol=1e-5)
    transform = Transform(pose((5, 10, -20), (1, 2, -1)), waves(image, 2))
    world = apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    voxels = apply_affine(np.linalg.inv(image.affine) @ transform.matrix, world + transform.warp.data)
    expected = ndimage.map_coordinates(
        image.data[..., 1], np.moveaxis(voxels, -1, 0), order=1, mode="nearest"
    )
    assert np.allclose(resample(image, image, transform, extend=True).data[..., 1], expected, atol=1e-4)


def test_resampling_on_the_same_lattice_changes_nothing():
    image = Image(
        np.random.default_rng(0).random((70, 70, 70)), from_matvec(np.eye(3) * 1.84, [-90.16, 3.3, 7])
    )
    part = image.crop(np.s_[8:, 8:, 1:])
    assert np.allclose(resample(part, image).data[8:, 8:, 1:], part.data, atol=1e-5)


@pytest.mark.parametrize("spacing", [0.7, 2])
def test_other_voxels_show_the_same_wave_in_the_same_place(spacing):
    def wave(grid):
        x = apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))[..., 0]
        return grid.like(np.cos(np.pi * (x + 0.5) / 4))

    found = reimage(wave(Image(np.zeros((28, 6, 6)), np.eye(4))), np.full(3, spacing))
    assert found.spacing[0] == pytest.approx(spacing)
    assert np.allclose(found.data, wave(found).data, atol=1e-6)


def test_a_saved_warp_is_undone_by_its_inverse(t1w, points, tmp_path):
    matrix = pose((10, 0, 20), (5, 50, 0)) @ np.diag([1.1, 0.9, 1, 1])
    transform = Transform.load(Transform(matrix, waves(regrid(t1w, 4), 5)).save(tmp_path / "t.npz"))
    assert distance(transform.inverse().apply(transform.apply(points)), points) < 0.1


@pytest.mark.parametrize("view", [np.s_[:, :, :], np.s_[:, :, 35:55]], ids=["whole", "slab"])
def test_the_gradient_of_mutual_information_is_its_slope(t1w, view):
    match = Match.between(t1w, smooth(t1w, 3).crop(view), t1w.like(t1w.data > 0.5), 5000, 24)
    matrix = pose((2, -3, 1), (1, 2, 0))
    step = np.zeros((4, 4))
    step[:3] = np.random.default_rng(0).normal(0, [1e-5, 1e-5, 1e-5, 1e-3], (3, 4))
    (above, _, _), (below, _, _), (_, _, gradient) = (
        match.information(matrix + side * step, slope=True) for side in (1, -1, 0)
    )
    assert above - below == pytest.approx(2 * (gradient * step[:3]).sum(), rel=0.02)


@pytest.mark.parametrize(
    ("levels", "box"),
    [((1, 0.45, 0.3), np.s_[:, :, :]), ((1, 0.45, 0.3), np.s_[:, :, 28:]), ((0, 1, 0.3), np.s_[:, :, ::2])],
    ids=["b0", "slab", "thick PET"],
)
def test_a_far_and_turned_scan_of_another_contrast_is_found(t1w, points, levels, box):
    scan, truth = painted(levels).crop(box), pose((28, -15, 20), (300, -200, 90))
    found = register(t1w, Image(scan.data, truth @ scan.affine), mask=t1w.data > 0.1)
    assert not found.flags
    assert distance(found.transform.apply(points), apply_affine(truth, points)) < 0.6


@pytest.mark.parametrize(
    "spoil", [lambda d: d[:, :, ::-1], lambda d: np.random.default_rng(0).random(d.shape)]
)
def test_a_failed_registration_is_flagged(t1w, spoil):
    scan = painted((1, 0.45, 0.3))
    assert "failed" in register(t1w, scan.like(spoil(scan.data)), mask=t1w.data > 0.1).flags[0]


def test_a_planted_warp_is_found_alike_on_any_thread_count(points, monkeypatch):
    scan = painted((0.03, 0.12, 0.5), 2.5)
    to_template = Transform(pose((10, 0, 5), (0, 5, 0)) @ np.diag([1.1, 1.05, 1.1, 1]), waves(scan, 3))
    scan = resample(scan, scan, to_template)
    results = []
    for threads in (1, 2):
        monkeypatch.setattr("numba.get_num_threads", lambda count=threads: count)
        with threadpool_limits(threads):
            results.append(register_to_template(scan, contrast="fa").transform.apply(points))
    assert np.array_equal(*results)
    assert distance(to_template.apply(results[0]), points) < 1.2


def test_coverage_is_the_share_in_view():
    labels = Image(np.repeat([1, 2, 3], 16).reshape(12, 2, 2), np.eye(4))
    assert coverage(labels, labels.crop(np.s_[:7, :, :])).tolist() == [0, 1, 0.75, 0]


def test_a_real_shaded_b0_lands_in_one_place_from_any_header(shared):
    person = shared / "scans" / "sub-xa30"
    t1w = load_image(person / "anat" / "sub-xa30_T1w.nii.gz").canonical()
    dwi = load_image(sorted(person.glob("dwi/*.nii.gz"))[0])
    corners = apply_affine(dwi.affine, np.indices((2, 2, 2)).reshape(3, -1).T * 20 + 15)
    moved = pose((-20, 15, 15), (30, -30, 200))
    b0, mask = dwi.like(dwi.data[..., 0]), brain_mask(t1w)
    near, far = (register(t1w, Image(b0.data, m @ b0.affine), mask=mask) for m in (np.eye(4), moved))
    for found in (near, register(t1w, b0)):
        assert not found.flags
        assert distance(found.transform.apply(corners), corners) < 5
    assert distance(apply_affine(moved, near.transform.apply(corners)), far.transform.apply(corners)) < 0.1
