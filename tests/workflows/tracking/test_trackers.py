"""Each tracker does what sets it apart, and none depends on storage or threads."""

import os
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numba
import numpy as np
import pandas as pd
import pytest
from nibabel import orientations
from scipy.spatial.transform import Rotation

from brainbraid.workflows.diffusion.tracking.edges import Parcellation
from brainbraid.workflows.diffusion.tracking.settings import TRACKERS
from brainbraid.workflows.images import Image

CROSSERS = ["odffact", "odfrk2", "pico", "ballstick", "hough"]


@pytest.fixture(scope="module")
def crossing(sim):
    scan = sim.cross()
    return scan, sim.track(scan)


def one_bundle(sim, axes, weights, affine, mask, snr=None):
    gradients = sim.table((1000, 32))
    dwi = Image(sim.signal(gradients, axes[..., None, :], weights[..., None], snr), affine)
    return SimpleNamespace(
        dwi=dwi, gradients=gradients, mask=mask, regions=Parcellation(dwi.like(mask * 1), {1: 1})
    )


def ring(sim):
    """Three quarters of a ring, with fibres along its circles."""
    affine, points = sim.grid(extent=(56, 56, 6))
    radius = np.hypot(points[..., 0], points[..., 1])
    mask = (radius > 10) & (radius < 26) & ((points[..., 0] < 0) | (points[..., 1] < 0))
    return one_bundle(sim, np.cross([0, 0, 1], points) / radius[..., None], mask * 1.0, affine, mask)


@pytest.mark.parametrize("name", CROSSERS)
def test_crossing_is_passed(crossing, name):
    matrix = crossing[1].networks[name].matrices[""]
    assert min(matrix.loc["A", "B"], matrix.loc["C", "D"]) > 0.25
    assert matrix.loc[["A", "B"], ["C", "D"]].to_numpy().sum() < 0.05


def test_tensorline_holds_its_course_where_the_eigenvector_fails(crossing):
    passed = {name: net.matrices[""].loc["A", "B"] for name, net in crossing[1].networks.items()}
    assert passed["tensorline"] > 0.1
    assert passed["tensorline"] > 3 * max(passed["tensorsl"], passed["tensorfact"])


def test_no_two_trackers_are_the_same(crossing):
    assert len({net.steps for net in crossing[1].networks.values()}) == len(TRACKERS)


@pytest.mark.parametrize("name", TRACKERS)
def test_streamlines_keep_to_step_and_length(crossing, name):
    lines = crossing[1].networks[name].sample
    steps = np.concatenate([np.linalg.norm(np.diff(line, axis=0), axis=1) for line in lines])
    assert steps.max() < 1.001
    assert np.median(steps) > 0.99
    assert min(map(len, lines)) >= 11


def test_runge_kutta_stays_on_a_circle_that_euler_leaves(sim):
    networks = sim.track(ring(sim), trackers=("tensorrk2", "odfrk2", "tensorsl"), seeds=300).networks
    drift = {
        name: np.median([np.ptp(np.hypot(*line[2:-2, :2].T)) for line in network.sample])
        for name, network in networks.items()
    }
    assert max(drift["tensorrk2"], drift["odfrk2"]) < 0.25
    assert drift["tensorsl"] > 1
    assert min(network.mean_length for network in networks.values()) > 70


def test_fact_runs_along_each_voxels_own_eigenvector(sim):
    scan = ring(sim)
    result = sim.track(scan, trackers=("tensorfact",), seeds=100, step=0.2)
    inverse = np.linalg.inv(scan.dwi.affine)
    for line in result.networks["tensorfact"].sample:
        voxels = line @ inverse[:3, :3].T + inverse[:3, 3]
        whole = np.rint(voxels).astype(int)
        clear = np.abs(voxels - whole).max(axis=1) < 0.48
        within = (whole[1:] == whole[:-1]).all(axis=1) & clear[1:] & clear[:-1]
        along = (np.diff(line, axis=0)[within] * result.principal[tuple(whole[1:][within].T)]).sum(axis=1)
        np.testing.assert_allclose(np.abs(along), 0.2, atol=1e-4)


def test_hough_follows_a_curve_and_bridges_a_gap_that_stops_stepwise_trackers(sim):
    network = sim.track(ring(sim), trackers=("hough",), hough_seeds=60).networks["hough"]
    assert network.seeds == 60
    assert network.mean_length > 70

    affine, points = sim.grid(extent=(80, 10, 10))
    weights = (np.abs(points[..., 0]) > 2) * 1.0
    scan = one_bundle(sim, np.broadcast_to([1.0, 0, 0], points.shape), weights, affine, weights >= 0, snr=60)
    networks = sim.track(scan, trackers=("hough", "odffact", "tensorrk2"), seeds=1000).networks
    assert networks["hough"].seeds == 50
    assert networks["hough"].mean_length > 75
    assert max(networks["odffact"].mean_length, networks["tensorrk2"].mean_length) < 42


def assert_same(result, expected):
    assert list(result.networks) == list(TRACKERS)
    for name, network in result.networks.items():
        pd.testing.assert_frame_equal(
            network.matrices[""], expected.networks[name].matrices[""], check_exact=True
        )
        assert network.steps == expected.networks[name].steps


def test_storage_order_does_not_matter(sim, crossing):
    scan, expected = crossing
    turn = np.array([[2, -1], [0, 1], [1, -1]])
    affine = scan.dwi.affine @ orientations.inv_ornt_aff(turn, scan.dwi.shape)
    dwi, mask, labels, fa = (
        orientations.apply_orientation(values, turn)
        for values in (scan.dwi.data, scan.mask, scan.regions.labels.data, expected.fa)
    )
    regions = Parcellation(Image(labels, affine), scan.regions.names)
    result = sim.track(
        SimpleNamespace(dwi=Image(dwi, affine), gradients=scan.gradients, mask=mask, regions=regions)
    )
    assert_same(result, expected)
    np.testing.assert_array_equal(result.fa, fa)


def test_uneven_voxels_on_a_tilted_grid_bend_nothing(sim):
    tilt = Rotation.from_euler("xz", [12, 35], degrees=True).as_matrix()
    scan = sim.cross(angle=0, spacing=(1.3, 3, 2), extent=(64, 64, 26), rotation=tilt)
    axis = [np.cos(np.radians(20)), np.sin(np.radians(20)), 0]
    for name, network in sim.track(scan).networks.items():
        chords = np.array([line[-1] - line[0] for line in network.sample])
        lengths = np.linalg.norm(chords, axis=1)
        assert np.median(np.abs(chords @ axis) / lengths) > np.cos(
            np.radians(10 if name == "hough" else 2)
        ), name
        assert np.percentile(lengths, 75) == pytest.approx(53, abs=3), name


def test_thread_count_does_not_matter_and_the_random_seed_does(sim, monkeypatch):
    scan, results = sim.cross(), []
    for threads in (1, 3):
        monkeypatch.setattr(numba, "get_num_threads", lambda threads=threads: threads)
        results.append(sim.track(scan, seeds=5000))
    assert_same(*results)
    other = sim.track(scan, seeds=5000, random_seed=1, trackers=("pico",))
    assert other.networks["pico"].steps != results[0].networks["pico"].steps


def test_a_tracker_gives_the_same_alone_as_in_company(sim, crossing):
    alone = sim.track(crossing[0], trackers=("ballstick",))
    assert alone.networks["ballstick"].steps == crossing[1].networks["ballstick"].steps


def test_memory_does_not_grow_with_seeds(sim, crossing, monkeypatch):
    monkeypatch.setattr(numba, "get_num_threads", lambda: 1)
    peaks = []
    for seeds in (20_000, 200_000):
        tracemalloc.start()
        sim.track(crossing[0], trackers=("tensorfact",), seeds=seeds)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0]


def test_too_few_directions_stop_only_the_trackers_that_need_more(sim):
    result = sim.track(sim.cross(sim.table((1000, 12))))
    assert list(result.skipped) == ["odffact", "odfrk2", "pico", "hough"]
    assert "too few directions" in result.skipped["pico"]
    assert "has 12 at b = 1000" in result.skipped["pico"]
    assert list(result.networks) == ["tensorfact", "tensorrk2", "tensorsl", "tensorline", "ballstick"]


def test_another_process_compiles_nothing(crossing):
    script = (
        f"import runpy; sim = runpy.run_path({__file__.replace('test_trackers', 'conftest')!r}); "
        "sim['track'](sim['cross']())"
    )
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1"}
    log = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert "data loaded" in log.stdout
    assert "data saved" not in log.stdout


def test_settings_import_no_numerical_library():
    script = "import sys, brainbraid.workflows.diffusion.tracking.settings; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"numba", "dipy", "numpy"} & set(loaded.stdout.split())


def test_empty_dark_and_negative_voxels_in_the_mask_do_no_harm(sim):
    scan = sim.cross()
    scan.mask[:] = True
    scan.dwi.data[:3], scan.dwi.data[15, 15, 5, 3], scan.dwi.data[14, 15, 5, 0] = 0, -50, 1e-20
    networks = sim.track(scan).networks
    assert list(networks) == list(TRACKERS)
    assert min(networks[name].matrices[""].loc["A", "B"] for name in CROSSERS) > 0.2
