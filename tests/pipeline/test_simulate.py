import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from nibabel.affines import apply_affine

from brainbraid.pipeline.check import check
from brainbraid.pipeline.errors import CannotWriteError
from brainbraid.pipeline.simulate import simulate
from brainbraid.pipeline.simulate.cohort import ATROPHIED, draw_cohort
from brainbraid.pipeline.simulate.head import grid, make_head
from brainbraid.workflows.atlas import REGIONS
from brainbraid.workflows.images import load_image


@pytest.fixture(scope="module")
def bids(tmp_path_factory):
    root = tmp_path_factory.mktemp("simulated") / "bids"
    simulate(root, participants=2)
    return root


def test_the_cohort_passes_check_and_states_its_truth(bids):
    findings = check(bids)
    assert findings.problems == []
    assert findings.counts == {"participants": 2, "visits": 2, "T1w": 2, "dwi": 2, "pet_fdg": 2}
    truth = json.loads((bids / "derivatives/simulation/truth.json").read_text())
    assert {*truth["regions"], *truth["pet_regions"], *np.ravel(truth["edges"])} <= set(REGIONS)


def test_a_seed_fixes_every_byte_and_nothing_is_overwritten(bids, tmp_path):
    simulate(tmp_path, participants=1)
    images = list(tmp_path.rglob("*.nii.gz"))
    assert len(images) == 3
    assert all(path.read_bytes() == (bids / path.relative_to(tmp_path)).read_bytes() for path in images)
    with pytest.raises(CannotWriteError):
        simulate(tmp_path, participants=1)


def test_the_diagnosis_is_not_confounded():
    people = pd.DataFrame(draw_cohort(24, 0))
    people["site"] = [site["name"] for site in people["site"]]
    ill = people["severity"] > 0
    for column in ("sex", "site", "has_dwi", "pet_frames"):
        counts = pd.crosstab(people[column], ill)
        assert len(counts) > 1
        assert counts[True].equals(counts[False])
    assert abs(people["age"].corr(ill)) < 0.15


def test_disease_and_age_take_grey_matter():
    def volumes(**changes):
        head = make_head(replace(draw_cohort(1, 0)[0], **{"age": 60, **changes}))
        return pd.Series(np.bincount(head.labels.data.ravel(), head.grey.ravel())[1:], REGIONS)

    left = volumes(severity=1) / volumes()
    assert left[list(ATROPHIED)].between(0.45, 0.6).all()
    assert (left.drop(list(ATROPHIED)) == 1).all()
    assert 0.9 < volumes(age=80).sum() / volumes().sum() < 0.96


def test_dipy_finds_an_oblique_bundle_along_its_course(bids):
    dwi = load_image(bids / "sub-01/dwi/sub-01_dwi.nii.gz")
    bvals, bvecs = (np.loadtxt(bids / f"sub-01/dwi/sub-01_dwi.{end}") for end in ("bval", "bvec"))
    bvecs[0] *= -1  # The affine's determinant is positive.
    voxels = grid(2.0).data[:, 55:].reshape(-1, 3)
    in_template = make_head(draw_cohort(1, 0)[0]).to_template(voxels)
    # The left arm of the frontal commissure runs forwards and to the left.
    point = voxels[np.linalg.norm(in_template - (-14, 31, 5), axis=1).argmin()]
    index = np.rint(apply_affine(np.linalg.inv(dwi.affine), point)).astype(int)
    fit = TensorModel(gradient_table(bvals, bvecs=bvecs)).fit(dwi.data[tuple(index)])
    assert fit.fa > 0.4
    assert abs(fit.evecs[:, 0] @ np.array([-1, 1, 0]) / 2**0.5) > 0.9
