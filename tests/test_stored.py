"""What a release stored must open whole in every later one. The files are of invented numbers.

Never regenerate a folder of ``stored``: add one for each new format.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from brainbraid.pipeline.features import read_features
from brainbraid.pipeline.group import build_group
from brainbraid.pipeline.study.predict import predict_cohort

pytestmark = pytest.mark.parametrize("stored", sorted(Path(__file__).with_name("stored").iterdir()))


def test_a_stored_model_gives_its_stored_answers(stored, tmp_path):
    for model, expected in pd.read_csv(stored / "expected.tsv", sep="\t").items():
        found = predict_cohort(stored / "model", stored / "features", tmp_path / model, model=model)
        np.testing.assert_allclose(found["p_AD"], expected, atol=1e-4)


def test_stored_derivatives_give_their_stored_features(stored, tmp_path):
    out = shutil.copytree(stored / "derivatives", tmp_path / "out")
    (tmp_path / "bids" / "sub-04").mkdir(parents=True)
    found = read_features(build_group(tmp_path / "bids", out)).X
    pd.testing.assert_frame_equal(found, read_features(stored / "features").X.loc[found.index])
