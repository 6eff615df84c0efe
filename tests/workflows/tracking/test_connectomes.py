import itertools
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from brainbraid.workflows.atlas import REGIONS
from brainbraid.workflows.diffusion import build_connectomes
from brainbraid.workflows.diffusion.gradients import write_gradients
from brainbraid.workflows.diffusion.parcellations import read_parcellation
from brainbraid.workflows.diffusion.tracking.edges import Parcellation
from brainbraid.workflows.images import Image
from brainbraid.workflows.scans import ScanError

QUICK = {"trackers": ["tensorline"], "seeds": 500}


def save(scan, folder):
    files = {name: folder / f"{name}.nii.gz" for name in ("dwi", "labels", "mask")}
    files |= {name: folder / f"dwi.{name}" for name in ("bval", "bvec")}
    scan.dwi.save(files["dwi"])
    scan.regions.labels.save(files["labels"])
    scan.dwi.like(scan.mask).save(files["mask"])
    write_gradients(scan.gradients, scan.dwi.affine, files["bval"], files["bvec"])
    return files


@pytest.fixture
def scan(sim):
    return sim.cross()


@pytest.fixture
def files(scan, tmp_path):
    return save(scan, tmp_path)


@pytest.fixture
def speckled(sim, scan):
    """The crossing, with twelve scattered regions on a grid of their own."""
    affine, points = sim.grid(spacing=(1.5, 2.5, 3), extent=(70, 70, 30))
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 13, points.shape[:3]) * (rng.random(points.shape[:3]) < 0.08)
    scan.regions = Parcellation(Image(labels, affine), {label: label for label in range(1, 13)})
    return scan


def test_through_edges_equal_a_plain_count_of_the_tractogram(sim, speckled, tmp_path):
    network = sim.track(speckled, tmp_path, trackers=("pico",), seeds=3000).networks["pico"]
    lines = nib.streamlines.load(tmp_path / "pico.tck").streamlines
    labels, expected = speckled.regions.labels, np.zeros((13, 13))
    for line in lines:
        voxels = np.rint(nib.affines.apply_affine(np.linalg.inv(labels.affine), line)).astype(int)
        for a, b in itertools.permutations(set(labels.data[tuple(voxels.T)]), 2):
            expected[a, b] += 1
    assert len(lines) == network.streamlines
    assert expected[1:, 1:].sum() > 1000
    np.testing.assert_allclose(network.matrices[""], expected[1:, 1:] / len(lines))


@pytest.mark.skipif(not shutil.which("tck2connectome"), reason="needs MRtrix3")
@pytest.mark.parametrize(
    ("radius", "rule"), [(4, "-assignment_radial_search 4"), (0, "-assignment_end_voxels")]
)
def test_end_edges_equal_tck2connectome(sim, speckled, tmp_path, radius, rule):
    settings = {"trackers": ("pico",), "seeds": 5000, "edges": "ends", "end_radius": radius}
    network = sim.track(speckled, tmp_path, **settings).networks["pico"]
    speckled.regions.labels.save(tmp_path / "labels.nii")
    command = f"tck2connectome -quiet pico.tck labels.nii counts.csv -symmetric -zero_diagonal {rule}"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    expected = np.loadtxt(tmp_path / "counts.csv", delimiter=",")
    assert expected.sum() > 20
    np.testing.assert_array_equal(np.rint(network.matrices[""] * network.streamlines), expected)


def test_a_region_outside_the_scan_is_nan_and_an_unreached_one_is_zero(sim, scan, tmp_path):
    labels = np.pad(scan.regions.labels.data, [(0, 4), (0, 0), (0, 0)])
    labels[-1, 0, 0], labels[0, 0, 0] = 6, 7
    scan.regions = Parcellation(scan.dwi.like(labels), {})
    matrix = build_connectomes(**save(scan, tmp_path), **QUICK)["tensorline"]
    assert list(matrix.index) == list(matrix.columns) == [1, 2, 3, 4, 5, 6, 7]
    assert matrix.loc[[5, 6]].isna().all(axis=None)
    measured = matrix.drop(index=[5, 6], columns=[5, 6])
    np.testing.assert_array_equal(measured, measured.T)
    assert measured.notna().all(axis=None)
    assert not np.diag(measured).any()
    assert not measured[7].any()
    assert measured.loc[1, 2] > 0.1


def test_regions_that_only_border_on_the_mask_are_reached(scan, tmp_path):
    scan.mask &= scan.regions.labels.data == 0
    assert build_connectomes(**save(scan, tmp_path), **QUICK)["tensorline"].loc[1, 2] > 0.1


def test_regions_get_their_names(scan, files, tmp_path):
    (tmp_path / "labels.tsv").write_text(
        "\ufeffindex\tname\r\n0\tnone\r\n2\tNA\r\n1\t007\r\n3\tc\r\n4\td\r\n9\te\r\n"
    )
    matrix = build_connectomes(**files, **QUICK)["tensorline"]
    assert list(matrix.index) == ["NA", "007", "c", "d", "e"]
    assert matrix.loc["007", "NA"] > 0.1
    labels = scan.regions.labels
    ours = read_parcellation(labels.save(tmp_path / "sub-1_atlas-HO113_dseg.nii.gz"))
    assert tuple(ours.names.values()) == REGIONS
    sparse = read_parcellation(labels.like(labels.data * 1000).save(tmp_path / "aparc.nii"))
    assert list(sparse.names) == [1000, 2000, 3000, 4000]


def test_a_trace_image_is_left_out(sim, scan, files, tmp_path):
    expected = build_connectomes(**files, **QUICK)["tensorline"]
    scan.dwi = scan.dwi.like(
        np.concatenate([scan.dwi.data, scan.dwi.data[..., 1:].mean(-1, keepdims=True)], -1)
    )
    scan.gradients = scan.gradients[np.r_[:33, 0]]
    scan.gradients.bvals[-1] = 1500
    assert build_connectomes(**save(scan, tmp_path), **QUICK)["tensorline"].equals(expected)


def test_a_tracker_that_cannot_run_is_reported(sim, tmp_path):
    files = save(sim.cross(sim.table((1000, 12))), tmp_path)
    with pytest.warns(UserWarning, match="pico did not run: too few directions"):
        assert list(build_connectomes(**files, trackers=["pico", "tensorfact"], seeds=200)) == ["tensorfact"]
    with pytest.raises(ScanError, match="pico did not run"):
        build_connectomes(**files, trackers="pico")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"trackers": ["fact"]}, "tensorfact, .*got .*'fact'"),
        ({"trackers": []}, "trackers must be"),
        ({"edges": "end"}, "'through' or 'ends'"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 2.5}, "seeds must be"),
        ({"step": float("nan")}, "step must lie"),
        ({"min_length": 200}, "none of its 500 seeds"),
        ({"min_fa": 0.99}, "nowhere to seed"),
    ],
)
def test_bad_settings_are_named(files, setting, message):
    with pytest.raises(ValueError, match=message):
        build_connectomes(**files, **QUICK | setting)


def shifted(image):
    return Image(image.data, image.affine + np.outer([500, 0, 0, 0], [0, 0, 0, 1]))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("dwi", lambda image: image.like(image.data[..., 0]), "dwi.nii.gz: expected a 4D"),
        ("dwi", lambda image: image.like(image.data[..., 1:]), "32 volumes"),
        ("dwi", lambda image: image.like(image.data * 0), "dwi.nii.gz holds only zeros"),
        ("mask", lambda image: image.like(image.data[1:]), "mask.nii.gz is not on the grid"),
        ("mask", shifted, "mask.nii.gz is not on the grid"),
        ("mask", lambda image: image.like(image.data * 0), "mask.nii.gz is empty"),
        ("labels", lambda image: image.like(image.data * 0.7), "labels.nii.gz: expected whole labels"),
        ("labels", lambda image: image.like(image.data > 0), "labels.nii.gz: expected 2 to"),
        ("labels", shifted, "No region of labels.nii.gz overlaps"),
    ],
)
def test_bad_images_are_named(files, name, spoil, message):
    image = nib.load(files[name])
    spoil(Image(image.get_fdata(), image.affine)).save(files[name])
    with pytest.raises(ScanError, match=message):
        build_connectomes(**files, **QUICK)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n1,a\n", "expected the tab-separated columns"),
        ("index\tname\n1\ta\n2\tb\n", "no row for label 3"),
        ("index\tname\n1\ta\n2\ta\n3\tc\n4\td\n", "a name of its own"),
    ],
)
def test_bad_names_are_named(files, tmp_path, text, message):
    (tmp_path / "labels.tsv").write_text(text)
    with pytest.raises(ScanError, match=message):
        build_connectomes(**files, **QUICK)


def test_phantom_connections_are_found(shared):
    names = "dwi.nii.gz", "dwi.bval", "dwi.bvec", "rois.nii.gz", "wm_mask.nii.gz"
    least = {"odfrk2": 0.92, "pico": 0.75, "ballstick": 0.75}
    paths = (shared / "phantom" / name for name in names)
    matrices = build_connectomes(*paths, trackers=list(least), seeds=30_000, edges="ends")
    upper = np.triu_indices(53, 1)
    truth = np.loadtxt(shared / "phantom" / "connectivity.csv", delimiter=",")[upper] > 0
    assert (matrices["odfrk2"].to_numpy()[upper][truth] > 0).all()
    for name, matrix in matrices.items():
        assert average_precision_score(truth, matrix.to_numpy()[upper]) >= least[name], name
