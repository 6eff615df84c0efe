import shutil
import subprocess

import numpy as np
import pytest

from brainbraid.workflows.diffusion.gradients import (
    Gradients,
    identify_volumes,
    read_gradients,
    require_tensor,
)
from brainbraid.workflows.images import read_header
from brainbraid.workflows.scans import ScanError

LAS = np.diag([-2.0, 2, 2, 1])
VECTORS = np.array([[0, 0, 0], [0.6, 0.8, 0], [0, 0.6, -0.8], [1, 0, 0]])


def read(folder, bval, bvec, affine=LAS, n=4, **options):
    (folder / "a.bval").write_bytes(bval.encode())
    (folder / "a.bvec").write_bytes(bvec.encode())
    return read_gradients(folder / "a.bval", folder / "a.bvec", affine, n, image="a.nii", **options)


def text(rows, between=" ", end="\n"):
    return end.join(between.join(f"{value:g}" for value in row) for row in rows) + end


@pytest.mark.parametrize(
    ("bval", "bvec"),
    [
        ("0 1000 1000 1000", text(VECTORS.T)),
        ("0\n1000\n1000\n1000\n", text(VECTORS)),
        ("0,1000,1000,1000", text(VECTORS.T, ",")),
        ("0, 1000, 1000, 1000,", text(VECTORS, ", ")),
        ("0,0;1000,0;1000,0;1000,0", text(VECTORS.T, ";").replace(".", ",")),
        ("\ufeff0\t1e3\t1e3\t1e3\r\n\r\n", text(VECTORS.T, "\t", "\r\n")),
        ("1.25 1000 1000 1000", text(VECTORS.T * [1, 2, 0.5, 7])),
        ("5 1000 1000 1000", text(VECTORS.T * [np.nan, 1, 1, 1])),
        ("60 1000 1000 1000", text(VECTORS.T + np.array([0.577, 0, 0, 0]))),
    ],
)
def test_tables_are_read_as_meant(tmp_path, bval, bvec):
    table = read(tmp_path, bval, bvec)
    np.testing.assert_array_equal(table.bvals, [0, 1000, 1000, 1000])
    np.testing.assert_allclose(table.bvecs, VECTORS * [-1, 1, 1], atol=1e-12)


def test_bids_negates_x_for_a_positive_determinant_and_qsiprep_does_not(tmp_path):
    files = "0 1000 1000 1000", text(VECTORS.T)
    np.testing.assert_allclose(read(tmp_path, *files, np.eye(4)).bvecs, VECTORS * [-1, 1, 1])
    lps = np.diag([-1.0, -1, 1, 1])
    np.testing.assert_allclose(read(tmp_path, *files, lps).bvecs, VECTORS * [1, -1, 1])
    np.testing.assert_allclose(read(tmp_path, *files, lps, convention="axes").bvecs, VECTORS * [-1, -1, 1])


@pytest.mark.skipif(not shutil.which("mrinfo"), reason="needs MRtrix3")
@pytest.mark.parametrize("pattern", ["*twoaxis*", "*sagittal*", "*thick*"])
def test_world_directions_agree_with_mrtrix(real, pattern):
    (scan,) = real(pattern)
    header = read_header(scan.path)
    command = ["mrinfo", scan.path, "-fslgrad", scan.bvec, scan.bval, "-dwgrad"]
    theirs = np.loadtxt(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    )
    ours = read_gradients(scan.bval, scan.bvec, header.affine, header.shape[3])
    np.testing.assert_allclose(ours.bvecs[1:], theirs[1:, :3], atol=1e-3)


@pytest.mark.parametrize(
    ("bval", "bvec", "n", "cause"),
    [
        ("0 1000 1000 1000", text(VECTORS.T), 5, "a.nii has 5 volumes, but a.bval has 4"),
        ("0 1000 1000", text(VECTORS.T), 4, "a.bval has 3 b-values"),
        ("", text(VECTORS.T), 4, "an empty file"),
        ("0 1000 1000 1000", text(VECTORS.T)[:-4], 4, r"rows of \[3, 4\] values"),
        ("0 1000 1000 1000", text(VECTORS.T[:2]), 4, "three rows or three columns"),
        ("0 1000 b 1000", text(VECTORS.T), 4, "expected only numbers"),
        ("0 1e9 1e9 1e9", text(VECTORS.T), 4, "s/mm2"),
    ],
)
def test_a_broken_table_names_its_cause(tmp_path, bval, bvec, n, cause):
    with pytest.raises(ScanError, match=cause):
        read(tmp_path, bval, bvec, n=n)


def test_a_table_that_determines_no_tensor_is_refused(head):
    flat = head.table().bvecs * [1, 1, 0]
    flat[1:] /= np.linalg.norm(flat[1:], axis=1, keepdims=True)
    for table, cause in (
        (head.table(references=0), "no b0"),
        (head.table(5, (1000, 2000)), "5 diffusion directions"),
        (Gradients(head.table().bvals, flat, np.ones(21)), "one plane"),
    ):
        with pytest.raises(ScanError, match=cause):
            require_tensor(table, "a.nii")
    require_tensor(head.table(6), "a.nii")


def test_shells_gather_jittered_b_values(head):
    table = head.table(6, (995, 1010, 2000, 2950, 3050))
    assert {b: len(rows) for b, rows in table.shells().items()} == {1002: 12, 2000: 6, 3000: 12}


@pytest.mark.parametrize("first", [0, 1])
def test_a_trace_and_a_mislabelled_b0_are_told_apart(head, still, first):
    table = head.table()
    data = np.concatenate(
        [still.data, still.data[..., 1:].mean(axis=3, keepdims=True), still.data[..., :1]], axis=3
    )
    table = Gradients(
        np.r_[table.bvals, 1000, 1000], np.vstack([table.bvecs, np.zeros((2, 3))]), np.r_[table.lengths, 0, 0]
    )
    settled, keep = identify_volumes(table[first:], data[..., first:])
    assert list(keep[-3:]) == [True, False, True]
    assert list(settled.reference[-3:]) == [False, False, True]


def test_vector_lengths_scale_b_values_only_if_the_signal_says_so(head, still):
    true = head.table(10, (500, 1000))
    stated = Gradients(1000.0 * true.directed, true.bvecs, np.sqrt(true.bvals / 1000))
    np.testing.assert_allclose(identify_volumes(stated, head.scan(true).data)[0].bvals, true.bvals)
    np.testing.assert_array_equal(identify_volumes(stated, still.data)[0].bvals, stated.bvals)
