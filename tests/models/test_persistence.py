import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from brainbraid.models import (
    ConfoundRegression,
    DiscriminativeFusion,
    Ridge,
    StabilitySelection,
    load_model,
    save_model,
)
from brainbraid.models.persistence import ARRAYS, DESCRIPTION, ModelFileError, _checksum
from brainbraid.models.planted import planted_sources

X, Y = planted_sources(60, complete=0.7)


@pytest.fixture
def folder(tmp_path):
    save_model(Ridge(1.0).fit(X, Y), tmp_path)
    return tmp_path


def rewrite(folder, change):
    """Edit the description and mend its checksum."""
    description = json.loads((folder / DESCRIPTION).read_text())
    change(description)
    description["sha256"] = _checksum(description["model"], (folder / ARRAYS).read_bytes())
    (folder / DESCRIPTION).write_text(json.dumps(description))


def test_a_pipeline_survives(tmp_path):
    frame = X.assign(**{"confound:age": np.linspace(50, 80, len(X))})
    steps = (
        ConfoundRegression(),
        StabilitySelection(n_subsamples=10, n_features=10),
        DiscriminativeFusion(0.2),
    )
    pipeline = make_pipeline(*steps).fit(frame, Y)
    save_model(pipeline, tmp_path / "model")
    assert {path.name for path in (tmp_path / "model").iterdir()} == {ARRAYS, DESCRIPTION}
    loaded = load_model(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(frame), pipeline.predict_proba(frame))


def test_every_kind_of_value_survives_in_strict_json(tmp_path):
    model = Ridge()
    model.plain_ = {("a", 1): [None, True, 2, -np.inf, "é\n"], "type": ()}
    model.arrays_ = [
        np.eye(2, dtype=np.float32).T,
        np.array(["a", "bc"]),
        np.array(3),
        np.zeros((0, 2), bool),
    ]
    model.table_ = pd.DataFrame({"n": [1, 2], "name": ["x", "y"]}, index=pd.Index(["p", "q"], name="id"))
    save_model(model, tmp_path)
    json.loads((tmp_path / DESCRIPTION).read_text(), parse_constant=pytest.fail)
    loaded = load_model(tmp_path)
    assert loaded.plain_ == model.plain_
    for found, expected in zip(loaded.arrays_, model.arrays_, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    pd.testing.assert_frame_equal(loaded.table_, model.table_)


def test_a_foreign_estimator_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match=r"Pipeline\.steps, which holds a StandardScaler"):
        save_model(make_pipeline(StandardScaler(), Ridge()), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [ARRAYS, DESCRIPTION])
def test_a_truncated_or_absent_file_is_a_clear_error(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ModelFileError, match="is damaged"):
        load_model(folder)
    (folder / name).unlink()
    with pytest.raises(ModelFileError, match=f"Cannot read .*{name}"):
        load_model(folder)


def test_a_changed_value_is_noticed(folder):
    text = (folder / DESCRIPTION).read_text()
    (folder / DESCRIPTION).write_text(text.replace("signal0:f0001", "signal0:f0002"))
    with pytest.raises(ModelFileError, match="do not match their checksum"):
        load_model(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(format_version=99), "format 99.*Upgrade brainbraid"),
        (lambda d: d.update(format="other"), "does not describe a brainbraid model"),
        (lambda d: d.update(model=[1]), "holds no estimator"),
        (lambda d: d["model"].update(name="StandardScaler"), "'StandardScaler', which is no estimator"),
        (lambda d: d["model"]["state"].update(predict=1), "'predict' is no fitted attribute"),
        (lambda d: d["model"]["state"].update(x_={"type": "pickle"}), "unknown type 'pickle'"),
    ],
)
def test_only_known_formats_classes_and_values_load(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(ModelFileError, match=message):
        load_model(folder)


def test_the_registry_imports_nothing_heavy():
    code = "import sys; from brainbraid.models import MODELS; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "sklearn", "numpy"} & set(modules.split())
