import gzip
import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from brainbraid.pipeline.check import check
from brainbraid.pipeline.errors import NothingMatchedError

AFFINE = np.diag([4.0, 4, 4, 1])
VECTORS = np.random.default_rng(0).normal(size=(21, 3))
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)
BVALS = np.r_[0, np.full(20, 1000)]
T1W, DWI, PET = "sub-01/anat/sub-01_T1w", "sub-01/dwi/sub-01_dwi", "sub-01/pet/sub-01_trc-FDG_pet"


def write(root, stem, image, **sidecar):
    (root / stem).parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(root / f"{stem}.nii.gz")
    (root / f"{stem}.json").write_text(json.dumps(sidecar))


def blank(*shape, affine=AFFINE):
    return nib.Nifti1Image(np.zeros(shape, np.uint8), affine)


def t1w():
    return blank(70, 80, 70, affine=np.diag([2.0, 2, 2, 1]))


def write_dwi(root, bvals=BVALS, vectors=VECTORS, volumes=None, slices=40):
    image = blank(40, 40, slices, volumes or len(bvals))
    write(root, DWI, image, PhaseEncodingDirection="j", TotalReadoutTime=0.05)
    np.savetxt(root / f"{DWI}.bval", bvals[None])
    np.savetxt(root / f"{DWI}.bvec", vectors.T)


def write_pet(root, stem=PET, start=1800, frames=2):
    write(
        root, stem, blank(40, 40, 40, frames), FrameTimesStart=[start, start + 300], FrameDuration=[300, 300]
    )


@pytest.fixture
def bids(tmp_path):
    write(tmp_path, T1W, t1w())
    write_dwi(tmp_path)
    write_pet(tmp_path)
    (tmp_path / "dataset_description.json").write_text("{}")
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-01\t70\n")
    return tmp_path


def test_a_clean_cohort_has_no_problems(bids):
    findings = check(bids)
    assert findings.problems == []
    assert findings.counts == {"participants": 1, "visits": 1, "T1w": 1, "dwi": 1, "pet_fdg": 1}
    with pytest.raises(NothingMatchedError, match="02"):
        check(bids, ["sub-02"])


def truncate(root):
    path = root / f"{T1W}.nii.gz"
    noise = np.random.default_rng(0).integers(0, 255, (70, 80, 70), np.uint8)
    nib.Nifti1Image(noise, AFFINE).to_filename(path)
    path.write_bytes(path.read_bytes()[:-1000])


def orient(root, qform, sform_code):
    image = t1w()
    image.set_qform(qform, int(qform is not None))
    image.set_sform(t1w().affine, sform_code)
    write(root, T1W, image)


def table(text):
    return lambda root: (root / "participants.tsv").write_text(f"participant_id\tage\n{text}")


def later_pet(root):
    for label, start in (("02", 1800), ("03", 5400)):
        write(root, T1W.replace("01", label), t1w())
        write_pet(root, PET.replace("01", label), start)
    table("01\t70\n02\t70\n03\t70\n")(root)


FAULTS = {
    "truncated": ("error", truncate),
    "a T1w is 3D": ("error", lambda root: write(root, T1W, blank(70, 80, 70, 2, affine=t1w().affine))),
    "left and right are unknown": ("error", lambda root: orient(root, None, 0)),
    "disagree on left and right": ("warning", lambda root: orient(root, np.diag([-2, 2, 2, 1]), 1)),
    "22 volumes": ("error", lambda root: write_dwi(root, volumes=22)),
    "no b0": ("error", lambda root: write_dwi(root, np.full(21, 1000))),
    "at least six": ("error", lambda root: write_dwi(root, BVALS[:6], VECTORS[:6])),
    "12 directions": ("warning", lambda root: write_dwi(root, BVALS[:13], VECTORS[:13])),
    "trace image": ("warning", lambda root: write_dwi(root, vectors=np.r_[VECTORS[:20], np.zeros((1, 3))])),
    "normalised": ("warning", lambda root: write_dwi(root, vectors=VECTORS / 2)),
    "part of the brain": ("warning", lambda root: write_dwi(root, slices=15)),
    "PhaseEncodingDirection": ("warning", lambda root: (root / f"{DWI}.json").unlink()),
    "no .bvec": ("error", lambda root: (root / f"{DWI}.bvec").unlink()),
    "3 frames": ("error", lambda root: write_pet(root, frames=3)),
    "minute 95": ("warning", later_pet),
    "seem one tracer": ("warning", lambda root: write_pet(root, PET.replace("FDG", "18FFDG"))),
    "template": ("warning", lambda root: shutil.rmtree(root / "sub-01/anat")),
    "sub-01_T1.nii.gz is not used": ("warning", lambda root: write(root, T1W[:-1], t1w())),
    "sub-02 is listed": ("warning", table("sub-01\t70\nsub-02\t71\n")),
    "not in the participants": ("warning", lambda root: write(root, T1W.replace("01", "02"), t1w())),
    "appears twice": ("error", table("sub-01\t70\n01\t71\n")),
    "89+": ("warning", lambda root: (later_pet(root), table("01\t89+\n02\t70\n03\t70\n")(root))),
}


@pytest.mark.parametrize("words", FAULTS)
def test_each_fault_is_named(bids, words):
    severity, damage = FAULTS[words]
    damage(bids)
    problems = check(bids).problems
    assert {problem.severity for problem in problems if words in problem.message} == {severity}
    assert {problem.severity for problem in problems} == {severity}


def test_an_image_gzipped_in_pieces_is_not_truncated(bids):
    content = t1w().to_bytes()
    (bids / f"{T1W}.nii.gz").write_bytes(gzip.compress(content[:1000]) + gzip.compress(content[1000:]))
    assert check(bids).problems == []


def test_freesurfer_versions_and_unfinished_runs(bids, shared):
    subjects = bids / "derivatives" / "freesurfer"
    for label, source in (("01", "v5.3/sub-01"), ("02", "v7.4.1/sub-001")):
        shutil.copytree(shared / "freesurfer" / source, subjects / f"sub-{label}")
    (subjects / "sub-03" / "mri").mkdir(parents=True)
    table("01\t70\n02\t70\n03\t70\n")(bids)
    unfinished, mixed = check(bids).problems
    assert (unfinished.participant, unfinished.severity) == ("03", "error")
    assert "5.3 (1), 7.4.1 (1)" in mixed.message
    shutil.copytree(subjects / "sub-02", subjects / "sub-2")
    assert [problem.participant for problem in check(bids).problems if problem.topic == "not listed"] == ["2"]


def test_the_counts_of_a_full_size_cohort(shared, tmp_path):
    listings = shared / "layouts" / "_full_listings"
    for name in gzip.decompress((listings / "ds004856.txt.gz").read_bytes()).decode().splitlines():
        if name.endswith(("_T1w.nii.gz", "_dwi.nii.gz", "_pet.nii.gz")) and name.startswith("sub-"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
    visits = (pd.read_csv(listings / "ds004856_scan_counts.tsv", sep="\t").iloc[:, 2:] > 0).sum()
    counts = check(tmp_path).counts
    assert [counts[kind] for kind in ("T1w", "dwi", "pet_18fav45", "pet_18fav1451")] == visits.tolist()
