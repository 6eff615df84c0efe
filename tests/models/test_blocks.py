import numpy as np
import pandas as pd
import pytest

from brainbraid.models import Ridge
from brainbraid.models.blocks import CLIP, BlockEncoder, modality_columns, same_featured
from brainbraid.models.folds import deal_people

NAN = np.nan
TRAIN = pd.DataFrame(
    {
        "pet:b": [1.0, 3.0, NAN, NAN],
        "confound:site": ["x", "y", "x", "y"],
        "pet:a": [NAN, 2.0, 4.0, NAN],
        "snp:chr1:5": [0.1, 0.1, 0.1, 0.1],
        "empty:a": NAN,
    }
)


def test_scaling_and_imputation_come_from_the_training_rows():
    encoder = BlockEncoder()
    blocks = encoder.fit_encode(TRAIN)
    assert blocks.columns == {"pet": ["pet:a", "pet:b"], "snp": ["snp:chr1:5"]}
    np.testing.assert_array_equal(blocks.matrix, [[0, -1, 0], [-1, 1, 0], [1, 0, 0], [0, 0, 0]])
    assert blocks.present[:, 0].tolist() == [True, True, True, False]
    new = encoder.encode(pd.DataFrame({"other:z": [1, 1], "pet:b": [NAN, 1e9], "pet:a": [5, 3]}))
    np.testing.assert_array_equal(new.matrix, [[2, 0, 0], [0, CLIP, 0]])
    assert new.present.tolist() == [[True, False]] * 2


def test_the_users_frame_is_left_alone_and_nullable_types_are_read():
    frame = pd.DataFrame({"a:x": [1.0, NAN, 3.0], "a:y": [1.0, 0.0, 1.0]})
    before = frame.copy()
    nullable = frame.astype({"a:x": "Int64", "a:y": "boolean"})
    np.testing.assert_array_equal(*(BlockEncoder().fit_encode(X).matrix for X in (frame, nullable)))
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (TRAIN.drop(columns="pet:a"), "'pet' lacks 1 of the 2 columns.*'pet:a'"),
        (TRAIN.add_prefix("x"), "none of the model's modalities: expected 'pet', 'snp'"),
        (TRAIN.assign(**{"pet:a": ">1700"}), "must be numbers.*'pet:a'"),
        (TRAIN.assign(**{"pet:b": [0, np.inf, 0, 0]}), "'pet:b' is infinite in row 1"),
        (TRAIN[["pet:a", "pet:a", "pet:b"]], "repeated: 'pet:a'"),
        (TRAIN.rename(columns={"empty:a": 7}), "not text: 7"),
        (np.zeros((2, 3)), "fitted on named columns but was given a plain array"),
    ],
)
def test_what_cannot_be_matched_is_named(new, message):
    with pytest.raises(ValueError, match=message):
        BlockEncoder().fit(TRAIN).encode(new)


@pytest.mark.parametrize("columns", [["confound:site"], ["empty:a"]])
def test_a_frame_without_features_is_refused(columns):
    with pytest.raises(ValueError, match="no feature has a value"):
        BlockEncoder().fit(TRAIN[columns])


def test_families_share_all_their_features():
    columns = modality_columns(["b:y", "b:x", "a:x", "a:y", "c:x", "confound:x"])
    assert same_featured(columns) == [["a", "b"], ["c"]]


def test_folds_keep_people_whole_and_classes_even():
    people = np.repeat(np.arange(50), 2)
    y = (people < 10).astype(int)
    fold = deal_people(y, people, 5, seed=0)
    np.testing.assert_array_equal(fold[::2], fold[1::2])
    assert np.bincount(fold[y == 1]).tolist() == [4] * 5
    assert np.bincount(fold).tolist() == [20] * 5


def test_repeat_visits_do_not_tempt_the_search_to_overfit():
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(40), 3)
    X, y = rng.standard_normal((40, 100))[people], people % 2
    assert (
        Ridge().fit(X, y, groups=people).settings_["penalty"] > 0.1 > Ridge().fit(X, y).settings_["penalty"]
    )


def test_coefficients_follow_the_users_column_order():
    X = pd.DataFrame(np.random.default_rng(0).standard_normal((80, 3)), columns=["z:a", "confound:c", "b:a"])
    coef = Ridge(1.0).fit(X, X["z:a"] < 0).coef_
    assert coef.columns.tolist() == ["z:a", "b:a"]
    assert coef["z:a"][0] < -5 * abs(coef["b:a"][0])


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"penalty": -1}, [0, 1, 0, 1], "penalty of Ridge must be a number above 0; found -1"),
        ({"class_weight": {2: 1}}, [0, 1, 0, 1], r"positive weights of \[0, 1\]"),
        ({}, ["a", None, "b", "a"], "missing in 1 rows"),
        ({}, [1, 1, 1, 1], "only one class"),
    ],
)
def test_bad_settings_and_labels_are_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        Ridge(**settings).fit(TRAIN, y)
