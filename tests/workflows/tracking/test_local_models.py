import numpy as np
import pytest
from dipy.data import default_sphere
from dipy.direction import peak_directions
from dipy.reconst.csdeconv import AxSymShResponse, ConstrainedSphericalDeconvModel
from dipy.reconst.dti import TensorModel

from brainbraid.workflows.diffusion.tracking import shells
from brainbraid.workflows.diffusion.tracking.odfs import Deconvolution
from brainbraid.workflows.diffusion.tracking.peaks import find_peaks
from brainbraid.workflows.diffusion.tracking.tensors import principal_axis

pytestmark = pytest.mark.filterwarnings("ignore:The legacy descoteaux07:PendingDeprecationWarning")


def mixed(sim, gradients, angle, snr, count=200):
    """Local models of single fibres in the first half of the rows and even crossings in the second."""
    axes = sim.pairs(2 * count, angle)
    return sim.models(
        gradients, sim.signal(gradients, axes, np.repeat([[1, 0], [0.5, 0.5]], count, 0), snr)
    ), axes


def test_tensors_agree_with_dipy(sim):
    models, _ = mixed(sim, sim.table((1000, 32)), 60, snr=15)
    theirs = TensorModel(shells.dipy_table(models.gradients), fit_method="WLS").fit(models.signal(range(33)))
    ours = models.tensors
    np.testing.assert_allclose(ours.components, theirs.lower_triangular(), atol=1e-8)
    np.testing.assert_allclose(ours.fa, theirs.fa, atol=1e-5)
    np.testing.assert_allclose(ours.md, theirs.md, rtol=1e-5)
    assert sim.errors(ours.principal[:, None], theirs.evecs[:, None, :, 0]).max() < 0.1


def test_tensors_of_empty_and_negative_voxels_are_finite(sim):
    voxels = np.array([[0] * 13, [100] + [0] * 12, [100] + [-5, 40] * 6, [1] + [90] * 12], np.float32)
    tensors = sim.models(sim.table((1000, 12)), voxels).tensors
    assert np.isfinite(tensors.components).all()
    assert ((tensors.fa >= 0) & (tensors.fa <= 1)).all()


def test_closed_form_eigenvector_agrees_with_lapack():
    rng = np.random.default_rng(0)
    for factor, heading in zip(rng.standard_normal((200, 3, 3)), rng.standard_normal((200, 3)), strict=True):
        values, vectors = np.linalg.eigh(1e-3 * factor @ factor.T)
        axis, linearity = principal_axis(1e-3 * factor @ factor.T, heading, 0.0)
        np.testing.assert_allclose(axis, vectors[:, 2] * np.sign(vectors[:, 2] @ heading), atol=5e-3)
        assert linearity == pytest.approx((values[2] - values[1]) / values.sum(), abs=2e-3)


@pytest.mark.parametrize(
    ("order", "shell"), [(4, (2500, 20)), (6, (1000, 32)), (8, (1000, 64)), (8, (3000, 64))]
)
def test_odfs_and_peaks_agree_with_dipy(sim, order, shell):
    models, _ = mixed(sim, sim.table(shell), 75, snr=30, count=60)
    response = AxSymShResponse(1.0, models.response(order))
    dipy_model = ConstrainedSphericalDeconvModel(
        shells.dipy_table(models.gradients), response, sh_order_max=order
    )
    fit = dipy_model.fit(np.column_stack([np.ones(120), models.shell.attenuation]))
    coefficients = models.odfs(order).coefficients
    ours = coefficients @ shells.harmonics(order, default_sphere.vertices).T
    assert np.percentile(np.abs(ours - fit.odf(default_sphere)).max(axis=1), 95) < 0.01 * ours.max()

    fine = default_sphere.subdivide(n=2)
    found = find_peaks(coefficients, order, 0.0).fibres
    ratios = []
    for odf, peaks in zip(fit.odf(fine), found, strict=True):
        directions, heights, _ = peak_directions(odf, fine, relative_peak_threshold=0.6)
        assert sim.errors(directions[:2], peaks).max() < 2
        ratios.append(peaks[0, 3] / heights[0])
    assert np.percentile(np.abs(np.log(ratios)), 95) < 0.02


def test_one_whole_fibre_integrates_to_one(sim):
    models, _ = mixed(sim, sim.table((2000, 64)), 90, snr=None)
    model = Deconvolution(models.shell.gradients.bvecs, models.response(8))
    assert np.median(model.fit(models.shell.attenuation)[:, 0]) * np.sqrt(4 * np.pi) == pytest.approx(
        1, abs=0.05
    )


def test_response_ignores_a_noisy_rim(sim):
    clean, _ = mixed(sim, sim.table((1000, 32)), 90, snr=30, count=1000)
    rim = sim.signal(clean.gradients, sim.pairs(60, 0), [1, 0]) * np.random.default_rng(0).lognormal(
        0, 1.2, (60, 33)
    )
    noisy = sim.models(clean.gradients, np.vstack([clean.signal(range(33)), rim]))
    assert (noisy.tensors.fa[-60:] > np.percentile(noisy.tensors.fa, 95)).sum() > 20
    np.testing.assert_allclose(noisy.response(4), clean.response(4), atol=0.05)


def test_separation_resolves_a_crossing_that_has_one_maximum(sim):
    models, axes = mixed(sim, sim.table((2500, 60)), 40, snr=40)
    counts = (models.separated_peaks[..., 3] > 0).sum(axis=1)
    assert (counts[:200] == 1).mean() > 0.95
    assert (counts[200:] == 2).mean() > 0.95
    assert np.median(sim.errors(axes, models.separated_peaks)[200:]) < 3
    assert np.median(sim.errors(axes, models.peaks(4).fibres)[200:]) > 15


def test_separation_agrees_with_the_maxima_of_a_wide_crossing(sim):
    models, _ = mixed(sim, sim.table((2000, 32)), 90, snr=40)
    assert np.median(sim.errors(models.peaks(4).fibres[200:, :2, :3], models.separated_peaks[200:])) < 2
    assert np.median(models.separated_peaks[200:, :2, 3]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("given", "tensor", "crossing"),
    [
        ([(1000, 30), (2000, 30), (3000, 30)], [1000], 3000),
        ([(300, 8), (1000, 30), (3000, 10)], [300, 1000], 1000),
        ([(200, 12), (2000, 30), (8000, 90)], [200, 2000], 2000),
        ([(1000, 3), (2500, 20)], [1000, 2500], 2500),
    ],
)
def test_each_model_gets_its_shells(sim, given, tensor, crossing):
    gradients = sim.table(*given)
    assert list(gradients[shells.tensor_volumes(gradients)].shells()) == tensor
    assert list(gradients[shells.crossing_volumes(gradients)].shells()) == [crossing]


@pytest.mark.parametrize("directions", [16, 20, 64])
def test_noise_is_read_from_the_residuals(sim, directions):
    gradients = sim.table((1000, directions))
    voxels = sim.signal(gradients, sim.pairs(2000, 90), [0.3, 0.2], snr=25)
    assert sim.models(gradients, voxels).noise == pytest.approx(4, rel=0.1)
    assert sim.models(gradients, voxels, noise=9).noise == 9
