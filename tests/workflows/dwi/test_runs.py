from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from brainbraid.workflows.diffusion.coherence import check_gradients, judge_gradients
from brainbraid.workflows.diffusion.gradients import Gradients
from brainbraid.workflows.diffusion.masking import brain_mask, grow
from brainbraid.workflows.diffusion.runs import PhaseEncoding, load_runs, phase_encoding
from brainbraid.workflows.scans import Scan, ScanError


@pytest.mark.parametrize(("axes", "direction"), [("LAS", "j-"), ("LPS", "j"), ("PSL", "i"), ("SRA", "k-")])
def test_a_run_does_not_depend_on_how_it_was_stored(head, still, tmp_path, axes, direction):
    scans = (
        head.save(tmp_path / "a.nii", still, head.table(), PhaseEncodingDirection="j-"),
        head.save(tmp_path / "b.nii", still, head.table(), axes, PhaseEncodingDirection=direction),
    )
    (one, other), _ = load_runs(scans, False, tmp_path)
    np.testing.assert_array_equal(one.image().data, other.image().data)
    np.testing.assert_allclose(one.affine, other.affine)
    np.testing.assert_allclose(other.gradients.bvecs, head.table().bvecs, atol=1e-6)
    assert one.phase == other.phase == PhaseEncoding(1, -1, None)


@pytest.mark.parametrize(
    ("name", "metadata", "expected"),
    [
        ("sub-1_dwi.nii", {}, None),
        ("sub-1_dwi.nii", {"PhaseEncodingAxis": "j", "TotalReadoutTime": "n/a"}, PhaseEncoding(1, 0, None)),
        ("sub-1_dir-AP_dwi.nii", {"PhaseEncodingAxis": "j"}, PhaseEncoding(1, -1, None)),
        (
            "sub-1_dir-AP_dwi.nii",
            {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.03},
            PhaseEncoding(1, 1, 0.03),
        ),
        ("sub-1_dir-LR_dwi.nii", {"EffectiveEchoSpacing": 2**-10}, PhaseEncoding(0, 1, 43 * 2**-10)),
        (
            "sub-1_dir-PA_dwi.nii",
            {"BandwidthPerPixelPhaseEncode": 16, "ReconMatrixPE": 128},
            PhaseEncoding(1, 1, 127 / 2048),
        ),
    ],
)
def test_phase_encoding_comes_from_what_the_scan_records(still, tmp_path, name, metadata, expected):
    assert phase_encoding(Scan(tmp_path / name, metadata), still) == expected


def test_a_trace_is_dropped_and_reported(head, still, tmp_path):
    table = head.table()
    table = Gradients(np.r_[table.bvals, 1000], np.vstack([table.bvecs, np.zeros(3)]), np.ones(22))
    data = np.concatenate([still.data, still.data[..., 1:].mean(axis=3, keepdims=True)], axis=3)
    (run,), product = load_runs((head.save(tmp_path / "a.nii", still.like(data), table),), False, tmp_path)
    assert run.image().data.shape[3] == len(run.gradients) == 21
    assert product.facts["Volumes found"] == "22"
    assert "Volume 22" in product.flags[0] and "dropped" in product.flags[0]


def test_unusable_scans_fail_with_their_cause(head, still, tmp_path):
    def fails(scan, cause):
        with pytest.raises(ScanError, match=cause):
            load_runs((scan,), False, tmp_path)

    table, path = head.table(), tmp_path / "a.nii"
    fails(head.save(path, still, table[:20]), "21 volumes")
    fails(head.save(path, still.like(still.data[..., 1:]), table[1:]), "no b0")
    fails(head.save(path, still.like(still.data[..., :5]), table[:5]), "4 diffusion directions")
    fails(head.save(path, still.like(0 * still.data), table), "no brain")
    scan = head.save(path, still, table)
    fails(replace(scan, bvec=None), "no .bvec")
    path.write_bytes(path.read_bytes()[:-5000])
    fails(scan, "truncated")
    nib.Nifti1Image(still.data, None).to_filename(path)
    fails(scan, "left and right")


def test_a_disagreeing_qform_is_flagged_and_the_sform_turns_the_gradients(head, still, tmp_path):
    scan = head.save(tmp_path / "a.nii", still, head.table())
    image = nib.Nifti1Image(still.data, still.affine)
    image.set_qform(still.affine @ np.diag([-1, 1, 1, 1]), 1, update_affine=False)
    image.to_filename(scan.path)
    (run,), product = load_runs((scan,), False, tmp_path)
    assert "disagree" in product.flags[0]
    np.testing.assert_allclose(run.gradients.bvecs, head.table().bvecs, atol=1e-6)


def test_growing_a_mask_agrees_with_scipys_distances():
    mask, spacing = np.random.default_rng(0).random((30, 25, 4)) < 0.004, np.array([1.25, 1.7, 2.0])
    for distance in (1.0, 4.0, 9.0):
        expected = ndimage.distance_transform_edt(~mask, spacing) <= distance
        np.testing.assert_array_equal(grow(mask, spacing, distance), expected)


def test_the_mask_survives_strong_shading(head, still):
    shading = 0.4 + (np.linalg.norm((head.points - head.centre) / 70, axis=-1) ** 2)
    mask = brain_mask(still.like(still.data[..., 1:].mean(axis=3) * shading.astype("f4")))
    assert 2 * (mask & head.mask).sum() / (mask.sum() + head.mask.sum()) > 0.95


@pytest.mark.parametrize("pattern", ["*uih1*", "*twoaxis*", "*sagittal*"])
def test_flips_and_swaps_planted_in_real_tables_are_undone(real, tmp_path, pattern):
    (scan,) = real(pattern)
    runs, _ = load_runs((scan,), False, tmp_path)
    assert not check_gradients(runs)[1].flags
    stored = np.loadtxt(scan.bvec)
    for planted in (stored * [[-1], [1], [1]], stored * [[1], [1], [-1]], stored[[1, 0, 2]]):
        np.savetxt(tmp_path / "a.bvec", planted)
        (run,), product = check_gradients(
            load_runs((replace(scan, bvec=tmp_path / "a.bvec"),), False, tmp_path)[0]
        )
        assert "were corrected" in product.flags[0]
        agreement = np.abs((run.gradients.bvecs * runs[0].gradients.bvecs).sum(axis=1))
        np.testing.assert_allclose(agreement[1:], 1, atol=1e-6)


def test_weak_evidence_is_flagged_and_changes_nothing(real, tmp_path, monkeypatch):
    (scan,) = real("*uih1*")
    np.savetxt(tmp_path / "a.bvec", np.loadtxt(scan.bvec) * [[1], [-1], [1]])
    runs, _ = load_runs((replace(scan, bvec=tmp_path / "a.bvec"),), False, tmp_path)
    assert check_gradients(runs)[1].facts["Gradient check"] == "corrected to (x, -y, z)"
    monkeypatch.setattr("brainbraid.workflows.diffusion.coherence.CLEAR", 1000)
    (run,), product = check_gradients(runs)
    assert "not clear enough" in product.flags[0]
    assert run.gradients is runs[0].gradients


def test_a_table_is_never_changed_where_several_readings_are_as_good(head, monkeypatch):
    """Arches that do not vary along y look more coherent under any reading that steps along y."""

    def arches(points):
        vectors = np.stack([points[..., 2] + 20, 0 * points[..., 1], -points[..., 0]], -1) + 1e-6
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    monkeypatch.setattr(head, "fibres", arches)
    assert not judge_gradients(head.scan(head.table()), head.table(), head.mask, np.eye(3)).clear
