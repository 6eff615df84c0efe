"""The probabilistic trackers draw from distributions of the right width."""

import numpy as np
import pytest

from brainbraid.workflows.diffusion.tracking.sticks import DECAY_RANGE, MIN_FRACTION, sample_sticks
from brainbraid.workflows.diffusion.tracking.trackers import ballstick, pico

X, Y = np.eye(3)[:2]


def stick_signal(directions, decay, fractions, axes):
    """The model's (..., volumes) attenuation; a zero direction is a reference."""
    sticks = np.exp(-decay[..., None, None] * (axes @ directions.T) ** 2)
    ball = np.exp(-decay[..., None] * directions.any(axis=1))
    return (1 - fractions.sum(axis=-1, keepdims=True)) * ball + (fractions[..., None] * sticks).sum(axis=-2)


def plain_metropolis(directions, measured, rng, chains=48, sweeps=2000):
    """Textbook sampling of two sticks, one parameter at a time, with S0 and the noise as parameters."""
    state = {
        "s0": np.full(chains, 100.0),
        "log_decay": np.full(chains, 0.5),
        "first": np.full(chains, 0.4),
        "log_second": np.full(chains, -2.0),
        "u": np.tile(X, (chains, 1)),
        "v": np.tile(Y, (chains, 1)),
    }
    widths = {"s0": 2, "log_decay": 0.05, "first": 0.03, "log_second": 0.5, "u": 0.06, "v": 0.3}

    def sticks(s):
        return np.stack([s["first"], np.exp(s["log_second"])], 1), np.stack([s["u"], s["v"]], 1)

    def misfit(s):
        (fractions, axes), decay = sticks(s), np.exp(s["log_decay"])
        allowed = (fractions >= MIN_FRACTION).all(axis=1) & (fractions.sum(axis=1) <= 1)
        allowed &= (decay >= DECAY_RANGE[0]) & (decay <= DECAY_RANGE[1])
        predicted = s["s0"][:, None] * stick_signal(directions, np.minimum(decay, 50), fractions, axes)
        return np.where(allowed, ((measured - predicted) ** 2).sum(axis=1), np.inf)

    present, kept = misfit(state), []
    for sweep in range(sweeps):
        variance = present / rng.chisquare(len(measured), chains)
        for name, width in widths.items():
            value = state[name] + width * (0.3, 1, 6)[sweep % 3] * rng.standard_normal(state[name].shape)
            if value.ndim == 2:
                value /= np.linalg.norm(value, axis=1, keepdims=True)
            tried = misfit({**state, name: value})
            accept = rng.exponential(size=chains) > (tried - present) / (2 * variance)
            state[name][accept], present[accept] = value[accept], tried[accept]
        if sweep > sweeps // 3 and sweep % 10 == 0:
            fractions, axes = sticks(state)
            kept.append(np.concatenate([axes, fractions[..., None]], axis=2))
    return np.concatenate(kept)


def summary(samples):
    """The share of samples with two supported sticks, their total fraction, and the scatter along x."""
    supported = samples[..., 3] > ballstick.SUPPORTED
    nearest = samples[np.arange(len(samples)), (np.abs(samples[..., 0]) * supported).argmax(axis=1), :3]
    nearest = nearest * np.sign(nearest[:, :1])
    total = samples[..., 3].sum(axis=1)
    return (
        supported.all(axis=1).mean(),
        total.mean(),
        total.std(),
        nearest.mean(axis=0),
        nearest[:, 1:].std(axis=0),
    )


@pytest.mark.parametrize("fractions", [(0.5, 0.0), (0.4, 0.3), (0.45, 0.11)], ids=["one", "two", "doubtful"])
def test_posterior_agrees_with_plain_mcmc(sim, fractions):
    rng = np.random.default_rng(1)
    gradients = sim.table((1000, 32))
    clean = stick_signal(gradients.bvecs, np.array(1.5), np.array(fractions), np.array([X, Y]))
    measured = 100 * clean + 4 * rng.standard_normal(33)
    shell = sim.models(gradients, np.tile(measured, (256, 1)).astype(np.float32)).shell
    start = np.tile([[*X, 0.7], [*Y, 0.3]], (256, 1, 1))
    ours = summary(sample_sticks(shell, 1, start, 0.0, 0).reshape(-1, 2, 4) / 127)
    theirs = summary(plain_metropolis(gradients.bvecs, measured, rng))
    assert ours[0] == pytest.approx(theirs[0], abs=0.06)
    assert ours[1] == pytest.approx(theirs[1], abs=0.015)
    assert ours[2] == pytest.approx(theirs[2], rel=0.15)
    np.testing.assert_allclose(ours[3], theirs[3], atol=0.01)
    np.testing.assert_allclose(ours[4], theirs[4], rtol=0.12)


@pytest.mark.parametrize(("directions", "fractions"), [(12, (0.5, 0)), (32, (0.5, 0)), (64, (0.35, 0.3))])
def test_only_supported_sticks_are_kept_and_their_cones_cover_the_truth(sim, directions, fractions):
    gradients, axes = sim.table((1500, directions)), sim.pairs(500, 70)
    clean = stick_signal(gradients.bvecs, np.full(500, 2.0), np.array(fractions), axes)
    voxels = 100 * clean + 3 * np.random.default_rng(0).standard_normal(clean.shape)
    samples = ballstick.prepare(sim.models(gradients, voxels.astype(np.float32))).model.astype(float)
    counts = (samples[..., 3] > 0).sum(axis=2)
    assert (counts == np.count_nonzero(fractions)).mean() > 0.85

    sticks = samples[..., :3] / np.maximum(np.linalg.norm(samples[..., :3], axis=3, keepdims=True), 1)
    cosines = np.einsum("vski,vi->vsk", sticks, axes[:, 0])
    signed = sticks * np.sign(cosines)[..., None]
    draws = np.take_along_axis(signed, np.abs(cosines).argmax(axis=2)[..., None, None], axis=2)[:, :, 0]
    centre = draws.mean(axis=1, keepdims=True)
    cone = np.percentile(np.linalg.norm(draws - centre, axis=2), 80, axis=1)
    assert (np.linalg.norm(axes[:, 0] - centre[:, 0], axis=1) < cone).mean() == pytest.approx(0.8, abs=0.09)


def test_noise_that_denoising_hid_widens_the_posterior(sim):
    gradients = sim.table((1000, 32))
    clean = 100 * stick_signal(gradients.bvecs, np.full(128, 1.5), np.array([0.5]), X[None])
    noise = np.random.default_rng(0).standard_normal(clean.shape)

    def width(voxels, noise):
        samples = ballstick.prepare(sim.models(gradients, voxels.astype(np.float32), noise)).model
        return np.median(samples[:, :, 0, 2].std(axis=1))

    assert width(clean + 0.5 * noise, 4) == pytest.approx(width(clean + 4 * noise, None), rel=0.2)
    assert width(clean + 0.5 * noise, None) < 0.3 * width(clean + 4 * noise, None)


@pytest.mark.parametrize("snr", [15, 40])
def test_pico_spread_is_the_error_that_noise_causes(sim, snr):
    gradients, axes = sim.table((1500, 32)), sim.pairs(1800, 90)
    weights = np.repeat([[1, 0], [0.5, 0], [0.5, 0.5]], 600, axis=0)
    fibres, spreads, _ = pico.prepare(sim.models(gradients, sim.signal(gradients, axes, weights, snr))).model
    nearest = np.abs(np.einsum("vpi,vi->vp", fibres[..., :3], axes[:, 0])).argmax(axis=1)
    claimed = np.degrees(spreads[np.arange(1800), nearest, 3]).reshape(3, 600)
    actual = sim.errors(axes[:, :1], fibres).reshape(3, 600) / np.sqrt(2 * np.log(2))
    np.testing.assert_allclose(np.median(claimed, axis=1), np.median(actual, axis=1), rtol=0.25)
