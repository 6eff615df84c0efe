import pytest

from brainbraid.pipeline.discovery.freesurfer import find_subjects, recon_dir, strangers, subjects_dirs
from brainbraid.pipeline.errors import NoInputError


def finished(folder):
    (folder / "stats").mkdir(parents=True)
    for name in ("aseg", "lh.aparc", "rh.aparc"):
        (folder / "stats" / f"{name}.stats").touch()
    return folder


@pytest.mark.parametrize(
    ("name", "session"),
    [
        ("sub-01", None),
        ("01", None),
        ("sub-01_T1w", None),
        ("sub-01_ses-a", "a"),
        ("sub-01_ses-a_acq-mprage_run-1_T1w", "a"),
        ("sub-01_ses-a.long.sub-01", "a"),
        ("sub-01/ses-a", "a"),
        ("sub-01/ses-a/sub-01_ses-a", "a"),
        ("sub-01/sub-01_ses-a", "a"),
        ("ses-a/sub-01", "a"),
    ],
)
def test_the_usual_names(tmp_path, name, session):
    folder = finished(tmp_path / name)
    finished(tmp_path / "fsaverage")
    assert find_subjects([tmp_path]) == find_subjects([tmp_path], ["01"]) == {("01", session): folder}
    assert find_subjects([tmp_path], ["1"]) == {}
    assert (strangers([tmp_path], ["01"]), strangers([tmp_path], ["1"])) == ([], ["01"])


@pytest.mark.parametrize(
    "place",
    [
        "bids",
        "bids/derivatives/freesurfer",
        "bids/derivatives/freesurfer-7.4.1",
        "bids/derivatives/fmriprep/sourcedata/freesurfer",
        "bids/sourcedata/freesurfer",
        "out/sourcedata/freesurfer",
    ],
)
def test_the_usual_places(tmp_path, place):
    folder = finished(tmp_path / place / "sub-01")
    assert find_subjects(subjects_dirs(tmp_path / "bids", tmp_path / "out")) == {("01", None): folder}


def test_a_named_directory_goes_before_the_usual_places(tmp_path):
    finished(tmp_path / "derivatives" / "freesurfer" / "sub-02")
    folder = finished(tmp_path / "mine" / "sub-01")
    assert find_subjects(subjects_dirs(tmp_path, named=folder.parent)) == {("01", None): folder}
    with pytest.raises(NoInputError):
        subjects_dirs(tmp_path, named=tmp_path / "absent")


def test_finished_cross_sectional_runs_are_preferred(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for name in ("sub-01", "sub-01_ses-a.long.sub-01"):
        finished(first / name)
    (first / "sub-01_ses-b" / "mri").mkdir(parents=True)
    expected = {("01", session): finished(second / f"sub-01_ses-{session}") for session in "ab"}
    assert find_subjects([first, second]) == expected


def test_recon_all_never_writes_into_the_input(tmp_path):
    bids, out = tmp_path / "bids", tmp_path / "out"
    assert recon_dir(bids, out, bids / "derivatives" / "freesurfer") == out / "sourcedata" / "freesurfer"
    assert recon_dir(bids, out, tmp_path / "subjects") == tmp_path / "subjects"
