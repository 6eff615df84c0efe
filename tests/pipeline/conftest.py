import numpy as np
import pandas as pd
import pytest

from brainbraid.pipeline.cli import main
from brainbraid.pipeline.study import run


@pytest.fixture
def brainbraid(capsys):
    """Run the command line in this process; return its exit status and all that it printed."""

    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return call


class InlineWorkers:
    """Does a study's jobs in this process, which spares each test the start of new ones."""

    def __init__(self, *arguments, **options):
        pass

    def __enter__(self):
        return self

    def close(self, *details):
        pass

    __exit__ = keep = close

    def map(self, function, jobs):
        return ((job, function(job)) for job in jobs)


@pytest.fixture
def fit(brainbraid, monkeypatch):
    """Run a small study of `diagnosis`, and return its folder."""
    monkeypatch.setattr(run, "Workers", InlineWorkers)

    def call(features, *options, status=0):
        study = features.with_name(features.name + "_study")
        small = ["--folds", 3, "--inner-folds", 2, "--subsamples", 20, "--models", "ridge"]
        found, said = brainbraid("fit", features, study, "--target", "diagnosis", *small, *options)
        assert found == status, said
        return said if status else study

    return call


@pytest.fixture
def feature_folder(tmp_path):
    """Write a feature folder from columns about people and an array per modality; NaN rows are left out."""

    def write(people, name="features", **modalities):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        people = pd.DataFrame(people)
        if "participant_id" not in people:
            people.insert(0, "participant_id", [f"sub-{number:03d}" for number in range(len(people))])
        people.to_csv(folder / "participants.tsv", sep="\t", index=False, na_rep="n/a")
        keys = people.filter(["participant_id", "session_id"])
        for modality, values in modalities.items():
            table = values if isinstance(values, pd.DataFrame) else pd.DataFrame(values).add_prefix("f")
            table = keys.join(table)[np.isfinite(table).any(axis=1)]
            table.to_csv(folder / f"{modality}.tsv", sep="\t", index=False, na_rep="n/a")
        return folder

    return write
