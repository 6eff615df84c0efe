import numpy as np
from dipy.denoise.localpca import mppca

from brainbraid.workflows.diffusion.denoising import denoise


def test_with_every_patch_it_is_dipys_mppca(still):
    data = still.data[14:26, 20:32, 18:29]
    ours, noise = denoise(data, np.ones(data.shape[:3], bool), stride=1)
    theirs, sigma = mppca(data, patch_radius=2, return_sigma=True)
    np.testing.assert_allclose(ours, theirs, atol=0.2)
    np.testing.assert_allclose(noise, sigma, rtol=0.01)


def test_the_default_stride_removes_nearly_as_much_noise(head):
    box = np.s_[10:34, 14:40, 16:32]
    truth, noisy = (head.scan(head.table(30), noise=noise).data[box] for noise in (0, 25))
    mask = head.mask[box]
    (fast, noise), (full, _) = denoise(noisy, mask), denoise(noisy, mask, stride=1)
    before, ours, best = (np.std((data - truth)[mask]) for data in (noisy, fast, full))
    assert ours < 0.5 * before
    assert ours < 1.1 * best
    assert abs(np.median(noise[mask]) / 25 - 1) < 0.1


def test_more_volumes_than_a_small_patch_has_voxels_in_any_units(head):
    box = np.s_[14:28, 20:34, 18:29]
    truth = head.scan(head.table(43, (1000, 2000, 3000)), noise=0).data[box]
    noisy = truth + np.random.default_rng(0).normal(0, 20, truth.shape).astype(np.float32)
    for unit in (1e-9, 1e9):
        cleaned, noise = denoise(unit * noisy, np.ones(truth.shape[:3], bool))
        assert np.std(cleaned / unit - truth) < 0.35 * 20
        assert abs(np.median(noise) / unit / 20 - 1) < 0.1


def test_thin_slabs_and_empty_voxels_stay_finite(still):
    data = np.pad(still.data[10:20, 20:30, 20:23], [(8, 0), (0, 0), (0, 0), (0, 0)])
    cleaned, noise = denoise(data, np.ones(data.shape[:3], bool))
    assert np.isfinite(noise).all()
    assert np.abs(cleaned - data).max() < 60
