from dataclasses import replace

import nibabel as nib
import numba
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import from_matvec

from brainbraid.workflows import atlas
from brainbraid.workflows.diffusion.settings import DiffusionSettings
from brainbraid.workflows.diffusion.workflow import init_diffusion_wf
from brainbraid.workflows.images import Image, load_image
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.registration import resample_labels
from brainbraid.workflows.scans import ScanError

SETTINGS = DiffusionSettings(trackers=("tensorfact",), seeds=5000)
RELMAT = "atlas-HO113_desc-tensorfact_relmat.tsv"


def run(scan, folder, anatomy=None, preprocessed=False, **settings):
    workflow = init_diffusion_wf(
        scans=(scan,),
        fieldmaps=(),
        anatomy=anatomy,
        settings=replace(SETTINGS, **settings),
        preprocessed=preprocessed,
    )
    product = run_workflow(workflow, folder)["product"]
    return product, {derivative.name: derivative for derivative in product.derivatives}


def matrix(derivative):
    return pd.read_csv(derivative.path, sep="\t", index_col=0)


def agreement(derivative, truth):
    """The share of labelled voxels with the right label."""
    found = load_image(derivative.path, None)
    expected = resample_labels(truth, found).data
    return np.mean(found.data[expected > 0] == expected[expected > 0])


def test_a_scan_with_a_t1w_gives_every_result(head, anatomy, tmp_path):
    table = head.table(16, (1000, 2500))
    scan = head.save(tmp_path / "dwi.nii", head.scan(table), table, PhaseEncodingDirection="j")
    labels = atlas.template_labels("HO113").crop(np.s_[::2, ::2, ::2])
    sides = labels.like(np.where((labels.data > 0) & (labels.data < 97), 2 - labels.data % 2, 0))
    (tmp_path / "atlas-Sides_dseg.tsv").write_text("index\tname\n1\tleft\n2\tright\n")
    own = sides.save(tmp_path / "atlas-Sides_dseg.nii.gz")
    product, files = run(scan, tmp_path, anatomy, atlas=own, save_tractograms=True)

    assert not product.flags
    assert product.facts["Volumes used"] == "33: 1 b0, 16 at b = 1000, 16 at b = 2500"
    assert product.metrics["distortion_mm"] < 1.5
    weights = matrix(files[RELMAT])
    assert list(weights.index) == list(weights.columns) == list(atlas.REGIONS)
    assert weights.notna().all(axis=None) and np.array_equal(weights, weights.T)
    assert files[RELMAT].modality == "connectome_tensorfact"
    assert files[RELMAT].metadata["Processing"]["Susceptibility correction"] == "against the T1w"
    assert matrix(files["atlas-Sides_desc-tensorfact_relmat.tsv"]).loc["left", "right"] > 0
    assert agreement(files["atlas-HO113_dseg.nii.gz"], labels) > 0.85
    assert agreement(files["atlas-Sides_dseg.nii.gz"], sides) > 0.9

    fa, md = (load_image(files[f"model-tensor_param-{name}_dwimap.nii.gz"].path) for name in ("fa", "md"))
    white = resample_labels(head.tissues.like(head.tissues.data[..., 2] > 0.97), fa).data
    assert np.median(fa.data[white]) == pytest.approx(0.746, abs=0.04)
    assert np.median(md.data[white]) == pytest.approx(0.767e-3, rel=0.05)
    points = nib.streamlines.load(files["desc-tensorfact_tractogram.tck"].path).streamlines.get_data()
    assert np.mean(head.tissues_at(points)[:, 2] > 0.2) > 0.9
    assert len(product.figures) == 7 and all(figure.path.stat().st_size > 5000 for figure in product.figures)


def test_a_slab_of_few_directions_without_a_t1w_runs_and_says_what_is_missing(head, tmp_path):
    slab = head.scan(head.table(12)).crop(np.s_[:, :, 17:])
    product, files = run(
        head.save(tmp_path / "dwi.nii", slab, head.table(12)), tmp_path, trackers=("pico", "tensorfact")
    )
    flags = " ".join(product.flags)
    assert "no T1w" in flags and "pico did not run" in flags and "n/a" in flags
    assert "no phase-encoding axis" in product.facts["Motion correction"]
    assert "atlas-HO113_desc-pico_relmat.tsv" not in files
    weights = matrix(files[RELMAT])
    assert weights.shape == (113, 113)
    assert weights[["Left_Cerebellum", "Right_Temporal_Pole"]].isna().all(axis=None)
    assert weights["Left_Precentral_Gyrus"].sum() > 0
    assert agreement(files["atlas-HO113_dseg.nii.gz"], atlas.template_labels("HO113")) > 0.7
    with pytest.raises(ScanError, match="None of the trackers"):
        run(head.save(tmp_path / "dwi.nii", slab, head.table(12)), tmp_path, trackers=("pico",))


def test_neither_storage_order_nor_thread_count_changes_the_connectome(head, still, anatomy, tmp_path):
    results, usual = [], numba.get_num_threads()
    for axes, direction, threads in (("LAS", "j", 1), ("PSR", "i-", min(2, numba.config.NUMBA_NUM_THREADS))):
        scan = head.save(
            tmp_path / f"{axes}.nii", still, head.table(), axes, PhaseEncodingDirection=direction
        )
        numba.set_num_threads(threads)
        try:
            results.append(matrix(run(scan, tmp_path / axes, anatomy)[1][RELMAT]))
        finally:
            numba.set_num_threads(usual)
    pd.testing.assert_frame_equal(*results, check_exact=True)


def test_qsiprep_output_is_read_in_its_own_convention_and_space(head, still, anatomy, tmp_path):
    table = head.table()
    _, raw = run(head.save(tmp_path / "raw.nii", still, table), tmp_path / "raw", anatomy, correct=False)
    moved = Image(still.data, from_matvec(np.eye(3), [10, 30, -20]) @ still.affine)
    scan = head.save(tmp_path / "preproc.nii", moved, table, "LPS")
    np.savetxt(scan.bvec, (table.bvecs * [-1, -1, 1]).T)
    product, files = run(scan, tmp_path / "qsiprep", anatomy, preprocessed=True)
    assert not product.flags
    assert product.facts["Denoising"] == "left to QSIPrep"
    assert np.corrcoef(*(matrix(one[RELMAT]).to_numpy().ravel() for one in (raw, files)))[0, 1] > 0.98
    saved = np.loadtxt(files["desc-preproc_dwi.bvec"].path)
    np.testing.assert_allclose(saved.T, table.bvecs * [-1, 1, 1], atol=1e-6)
