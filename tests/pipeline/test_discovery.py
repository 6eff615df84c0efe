import json

import nibabel as nib
import numpy as np
import pytest

from brainbraid.pipeline.discovery import find_acquisitions, list_participants, nearest_t1w, read_filters
from brainbraid.pipeline.errors import InvalidBidsError, NoInputError, UsageError

AP, PA = {"PhaseEncodingDirection": "j-"}, {"PhaseEncodingDirection": "j"}
FULL = "0" + " 1000" * 12


@pytest.fixture
def add(tmp_path):
    """Add a file to sub-01, given the part of its name after the subject."""

    def add(name, sidecar=None, bvals=None, root=tmp_path):
        entities = dict(word.split("-") for word in name.split("_") if "-" in word)
        suffix = name.rpartition("_")[2]
        datatype = {
            "T1w": "anat",
            "UNIT1": "anat",
            "dwi": "dwi",
            "ADC": "dwi",
            "sbref": "dwi",
            "pet": "pet",
        }.get(suffix, "fmap")
        folder = root / "sub-01" / (f"ses-{entities['ses']}" if "ses" in entities else "") / datatype
        folder.mkdir(parents=True, exist_ok=True)
        stem = folder / f"sub-01_{name}"
        stem.with_suffix(".nii.gz").touch()
        if sidecar is not None:
            stem.with_suffix(".json").write_text(json.dumps(sidecar))
        if bvals:
            stem.with_suffix(".bval").write_text(bvals)
            stem.with_suffix(".bvec").touch()
        return stem.with_suffix(".nii.gz")

    return add


def paths(acquisition):
    return [scan.path for scan in acquisition.scans]


def fieldmap_paths(acquisition):
    return {scan.path for fieldmap in acquisition.fieldmaps for _, scan in fieldmap.images}


def test_participants_are_the_folders(tmp_path, add):
    with pytest.raises(NoInputError):
        list_participants(tmp_path / "absent")
    with pytest.raises(InvalidBidsError):
        list_participants(tmp_path)
    add("T1w")
    (tmp_path / "sub-02.html").touch()
    assert list_participants(tmp_path) == ["01"]


def test_sidecars_and_gradients_are_inherited(tmp_path, add):
    add("ses-a_acq-x_dwi", {"Own": 1, "Level": "file"})
    (tmp_path / "dwi.json").write_text('\ufeff{"Root": 1, "Level": "root", "Near": "root"}')
    (tmp_path / "acq-x_dwi.json").write_text('{"Near": "acq"}')
    for other in ("acq-y_dwi.json", "old_dwi.json", "T1w.json"):
        (tmp_path / other).write_text('{"Wrong": 1}')
    for name in ("dwi.bval", "dwi.bvec", "sub-01/sub-01_dwi.bvec"):
        (tmp_path / name).touch()
    (found,) = find_acquisitions(tmp_path, "01")
    (scan,) = found.scans
    assert scan.metadata == {"Root": 1, "Near": "acq", "Own": 1, "Level": "file"}
    assert (scan.bval, scan.bvec) == (tmp_path / "dwi.bval", tmp_path / "sub-01/sub-01_dwi.bvec")
    assert (found.session, found.acq, found.problem) == ("a", "x", None)


def test_runs_merge_but_protocols_do_not(tmp_path, add):
    runs = [add(f"acq-a_dir-{way}_run-{run}_dwi", bvals=FULL) for way in ("AP", "PA") for run in (2, 10)]
    other = add("acq-b_dwi", bvals=FULL)
    add("acq-a_ADC")
    (other.parent / f"._{other.name}").touch()
    assert [paths(found) for found in find_acquisitions(tmp_path, "01")] == [runs, [other]]


def test_runs_with_other_settings_are_not_merged(tmp_path, add):
    short = add("run-1_dwi", {"EchoTime": 0.06}, FULL)
    long = add("run-2_dwi", {"EchoTime": 0.1}, FULL + " 2000")
    fine, coarse = add("run-1_T1w"), add("run-2_T1w")
    for path, size in ((fine, 1), (coarse, 3)):
        nib.Nifti1Image(np.zeros((2, 2, 2), np.uint8), np.diag([1, 1, size, 1])).to_filename(path)
    t1w, dwi = find_acquisitions(tmp_path, "01")
    assert (paths(t1w), paths(dwi)) == ([fine], [long])
    assert coarse.name in t1w.notes[0]
    assert short.name in dwi.notes[0]


@pytest.mark.parametrize(
    ("kept", "ignored"),
    [
        ("T1w", "rec-norm_T1w"),
        ("part-mag_T1w", "part-phase_T1w"),
        ("echo-2_T1w", "echo-10_T1w"),
        ("rec-norm_T1w", "ce-gad_T1w"),
        ("trc-FDG_rec-osem_pet", "trc-FDG_rec-nacdyn_pet"),
        ("task-rest_trc-FDG_pet", "task-eyes_trc-FDG_pet"),
    ],
)
def test_one_version_of_a_scan_is_taken(tmp_path, add, kept, ignored):
    kept, ignored = add(kept), add(ignored)
    (found,) = find_acquisitions(tmp_path, "01")
    assert paths(found) == [kept]
    assert ignored.name in found.notes[0]


def test_each_bad_scan_carries_its_own_cause(tmp_path, add):
    link = add("acq-link_T1w")
    link.unlink()
    link.symlink_to(tmp_path / "annex" / "gone")
    add("acq-json_T1w").with_name("sub-01_acq-json_T1w.json").write_text('{"EchoTime": 1,}')
    stray = add("acq-stray_T1w")
    stray.rename(stray.with_name("sub-02_acq-stray_T1w.nii.gz"))
    add("acq-bare_dwi")
    add("acq-unnamed_pet")
    add("acq-good_T1w")
    problems = {found.acq: found.problem for found in find_acquisitions(tmp_path, "01")}
    assert problems.pop("good") is None
    causes = {"link": "datalad get", "json": "JSON", "stray": "named", "bare": ".bvec", "unnamed": "tracer"}
    assert problems.keys() == causes.keys()
    assert all(causes[acq] in problem for acq, problem in problems.items())


def test_an_annexed_scan_keeps_its_bids_name_and_sidecar(tmp_path, add):
    link = add("T1w", {"EchoTime": 1})
    link.rename(tmp_path / "MD5E-s0.nii.gz")
    link.symlink_to(tmp_path / "MD5E-s0.nii.gz")
    (found,) = find_acquisitions(tmp_path, "01")
    assert (paths(found), found.scans[0].metadata, found.problem) == ([link], {"EchoTime": 1}, None)


def test_tracers_come_from_the_name_or_the_sidecar(tmp_path, add):
    add("run-1_pet", {"TracerName": "AV-45"})
    add("run-2_pet", {"TracerName": "PiB"})
    add("trc-FDG_pet", {"TracerName": "fluorodeoxyglucose"})
    assert [found.tracer for found in find_acquisitions(tmp_path, "01")] == ["av45", "fdg", "pib"]


@pytest.mark.parametrize(
    "link",
    [
        {"IntendedFor": "ses-a/dwi/sub-01_ses-a_dwi.nii.gz"},
        {"IntendedFor": ["bids::sub-01/ses-a/dwi/sub-01_ses-a_dwi.nii.gz"]},
        {"B0FieldIdentifier": "b0"},
    ],
)
def test_field_maps_go_to_the_scan_that_they_name(tmp_path, add, link):
    for session in "ab":
        add(f"ses-{session}_dwi", {"B0FieldSource": ["b0"]}, FULL)
    meant = {add("ses-a_phasediff", link), add("ses-a_magnitude1")}
    add("ses-a_dir-PA_epi", {"IntendedFor": "ses-a/func/sub-01_ses-a_task-rest_bold.nii.gz"})
    first, second = find_acquisitions(tmp_path, "01")
    assert (fieldmap_paths(first), second.fieldmaps) == (meant, ())


def test_unlinked_and_incomplete_field_maps_are_reported(tmp_path, add):
    add("dwi", {"B0FieldSource": "b0"}, FULL)
    add("dir-PA_epi")
    add("phasediff", {"B0FieldIdentifier": "b0"})
    (found,) = find_acquisitions(tmp_path, "01")
    assert not found.fieldmaps
    assert "IntendedFor" in found.notes[0]
    assert "magnitude1" in found.notes[1]


def test_a_short_reversed_series_is_a_field_map(tmp_path, add):
    main, reverse = add("acq-main_dwi", AP, FULL), add("acq-rev_dwi", PA, "0 0 1000")
    (found,) = find_acquisitions(tmp_path, "01")
    assert (paths(found), fieldmap_paths(found)) == ([main], {reverse})


@pytest.mark.parametrize(("volumes", "usable"), [(3, True), (30, False)])
def test_a_reversed_run_needs_no_gradients_if_it_is_short(tmp_path, add, volumes, usable):
    add("dir-AP_dwi", AP, FULL)
    reverse = add("dir-PA_dwi", PA)
    nib.Nifti1Image(np.zeros((2, 2, 2, volumes), np.uint8), np.eye(4)).to_filename(reverse)
    (found,) = find_acquisitions(tmp_path, "01")
    assert (found.problem is None, fieldmap_paths(found) == {reverse}) == (usable, usable)


def test_qsiprep_replaces_the_raw_scans_that_it_covers(tmp_path, add):
    for name in ("ses-a_acq-x_dwi", "ses-a_acq-y_dwi"):
        add(name, bvals=FULL)
    raw = add("ses-b_dwi", bvals=FULL)
    root = tmp_path / "derivatives" / "qsiprep"
    done = add("ses-a_space-ACPC_desc-preproc_dwi", bvals=FULL, root=root)
    add("ses-a_space-MNI152NLin2009cAsym_desc-preproc_dwi", bvals=FULL, root=root)
    for folder in (root, root.parent):
        found = find_acquisitions(tmp_path, "01", derivatives=[folder])
        assert [(paths(item), item.preprocessed) for item in found] == [([done], True), ([raw], False)]
    with pytest.raises(NoInputError):
        find_acquisitions(tmp_path, "01", derivatives=[root / "absent"])


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"acquisition": "x", "datatype": "anat", "suffix": "T1w"}, [1, 2]),
        ({"acquisition": None}, [0]),
        ({"acquisition": "*", "run": 2}, [2]),
        ({"session": ["b", "c"]}, [1, 2]),
        ({"suffix": "UNIT1"}, [3]),
    ],
)
def test_filters(tmp_path, add, query, expected):
    names = ("ses-a_T1w", "ses-b_acq-x_run-01_T1w", "ses-b_acq-x_run-02_T1w", "ses-a_UNIT1")
    files = [add(name) for name in names]
    (tmp_path / "filter.txt").write_text(json.dumps({"t1w": query, "bold": {"task": "rest"}}))
    (found,) = find_acquisitions(tmp_path, "01", filters=read_filters(tmp_path / "filter.txt"))
    assert paths(found) == [files[index] for index in expected]


@pytest.mark.parametrize("text", ['{"t1w": {"aquisition": "x"}}', '{"t1": {}}', '{"t1w": "x"}', "[]", "{"])
def test_a_wrong_filter_file_is_refused(tmp_path, text):
    (tmp_path / "filter.json").write_text(text)
    with pytest.raises(UsageError, match=r"filter\.json"):
        read_filters(tmp_path / "filter.json")


@pytest.mark.parametrize(
    ("sessions", "table", "expected"),
    [
        (("a", "b", "c"), None, "a"),
        (("m0", "m12", "m18"), None, "m18"),
        (("a", "b", "c"), ("age", "60", "64", "64.5"), "c"),
        (("a", "b", "c"), ("acq_time", "2010-01-01T09:00:00", "2013-05-01", "2014-01-01T10:00:00"), "c"),
        (("a", "b", "c"), ("acq_time", "2010-01-01", "n/a", "2014-01-01"), "a"),
    ],
)
def test_the_nearest_t1w(tmp_path, add, sessions, table, expected):
    add(f"ses-{sessions[0]}_T1w")
    add(f"ses-{sessions[1]}_trc-FDG_pet")
    add(f"ses-{sessions[2]}_T1w")
    if table:
        rows = zip(("session_id", *(f"ses-{session}" for session in sessions)), table, strict=True)
        (tmp_path / "sub-01" / "sub-01_sessions.tsv").write_text("\n".join(map("\t".join, rows)))
    everything = find_acquisitions(tmp_path, "01")
    (pet,) = find_acquisitions(tmp_path, "01", sessions=[f"ses-{sessions[1]}"])
    assert nearest_t1w(tmp_path, pet, everything).session == expected
    assert nearest_t1w(tmp_path, pet, [pet]) is None


def test_every_real_layout_gives_what_a_plain_search_finds(shared):
    trees = [tree for tree in (shared / "layouts").iterdir() if not tree.name.startswith("_")]
    assert len(trees) == 16
    for tree in trees:
        found = [item for label in list_participants(tree) for item in find_acquisitions(tree, label)]
        expected = {path for end in ("T1w", "dwi", "pet") for path in tree.glob(f"sub-*/**/*_{end}.nii*")}
        reversed_references = {path for path in expected if "peAPA" in path.name}
        assert {path for item in found for path in paths(item)} == expected - reversed_references, tree.name
        assert not any(item.problem for item in found), tree.name
        if reversed_references:
            assert all(fieldmap_paths(item) & reversed_references for item in found if item.kind == "dwi")


@pytest.mark.parametrize(("echo", "labels"), [(0.08, ["high+low"]), (0.12, ["high", "low"])])
def test_the_parts_of_a_split_scan_are_one_acquisition(tmp_path, add, echo, labels):
    low = add("acq-low_dwi", {"MultipartID": "one", "EchoTime": 0.08}, FULL)
    high = add("acq-high_dwi", {"MultipartID": "one", "EchoTime": echo}, FULL)
    add("acq-other_dwi", {"MultipartID": "two"}, FULL)
    *found, other = find_acquisitions(tmp_path, "01")
    assert ([item.acq for item in found], other.acq) == (labels, "other")
    assert [path for item in found for path in paths(item)] == [high, low]


def test_a_reversed_sbref_is_a_field_map_only_where_it_is_named(tmp_path, add):
    add("acq-a_dwi", AP | {"B0FieldSource": "b0"}, FULL)
    add("acq-b_dwi", AP, FULL)
    reverse = add("dir-PA_sbref", PA | {"B0FieldIdentifier": "b0"})
    assert [fieldmap_paths(item) for item in find_acquisitions(tmp_path, "01")] == [{reverse}, set()]


def test_one_chunk_is_not_taken_for_the_head(tmp_path, add):
    add("chunk-1_T1w"), add("chunk-2_T1w")
    assert "Stitch" in find_acquisitions(tmp_path, "01")[0].problem
