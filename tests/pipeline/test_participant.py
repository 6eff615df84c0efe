"""The runner and the group level, on a tiny workflow that stands in for the imaging ones."""

import errno
import json
import os
import shutil
import signal
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nipype import Workflow

from brainbraid import workflows
from brainbraid.pipeline import atomic, batch, locks
from brainbraid.pipeline.errors import DataError, UsageError
from brainbraid.pipeline.features import read_features
from brainbraid.pipeline.group import build_group
from brainbraid.pipeline.kinds import KINDS, Kind
from brainbraid.pipeline.output import check_output, start_output
from brainbraid.pipeline.participant import ParticipantRun, process_participant
from brainbraid.pipeline.quality import find_outliers
from brainbraid.pipeline.records import DAMAGED, UNFINISHED, Record, ScanId, read_records, receipt_path
from brainbraid.pipeline.tables import read_table
from brainbraid.pipeline.workers import WorkerDiedError, Workers
from brainbraid.workflows.diffusion.settings import DiffusionSettings
from brainbraid.workflows.nodes import ports, step
from brainbraid.workflows.products import Derivative, Product
from brainbraid.workflows.scans import ANATOMY_FILES, ScanError


def measure(scans, settings, folder):
    """The "image" is a number, which becomes every measure."""
    text = scans[0].path.read_text()
    if not text.isdigit():
        raise ScanError(f"{scans[0].path.name} holds <b>{text}")
    table = folder / "table.tsv"
    if settings:
        table.write_text(f"name\tA\tB\tC\nA\t0\t{text}\tn/a\nB\t{text}\t0\t7\nC\tn/a\t7\t0\n")
        names = {f"desc-{tracker}_relmat.tsv": f"connectome_{tracker}" for tracker in settings.trackers}
    else:
        table.write_text(f"name\tvolume\nA\t{text}\nB\tn/a\n")
        names = dict.fromkeys(ANATOMY_FILES.values()) | {"volumes.tsv": "t1_volume"}
    derivatives = tuple(Derivative(name, table, modality=modality) for name, modality in names.items())
    return Product(derivatives, covariates={} if settings else {"head_size": 10.0 * int(text)})


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    class Cohort:
        bids, out = tmp_path / "bids", tmp_path / "out"

        def __init__(self):
            self.built = []

        def add(self, name, content):
            folders = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
            path = self.bids.joinpath(*folders, "dwi" if name.endswith("dwi") else "anat", f"{name}.nii.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(content))
            for ending in ("bval", "bvec") if name.endswith("dwi") else ():
                path.with_name(f"{name}.{ending}").write_text("0 " + "1000 " * 8)
            return path

        def run(self, label, trackers=("pico",), seeds=10, **options):
            self.built.clear()
            settings = {"dwi": DiffusionSettings(trackers=trackers, seeds=seeds)}
            records = process_participant(ParticipantRun(self.bids, self.out, settings, **options), label)
            return {record.scan.name: record for record in records}

    own = Cohort()

    def build(kind, scans, settings=None, **others):
        own.built.append(kind.datatype)
        workflow = Workflow("stand_in")
        workflow.connect(
            step(measure, scans=scans, settings=settings), "out", ports("outputnode", ["product"]), "product"
        )
        return workflow

    monkeypatch.setattr(Kind, "build", build)
    own.bids.mkdir()
    (own.bids / "dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.9.0"}')
    (own.bids / "participants.tsv").write_text("participant_id\tsite\nsub-1\t<i>A\nsub-2\tB\nsub-3\tB\n")
    return own


def test_a_rerun_redoes_only_what_changed(cohort):
    t1w, dwi = cohort.add("sub-1_T1w", 1), cohort.add("sub-1_dwi", 2)
    first = cohort.run("1")
    assert cohort.built == ["anat", "dwi"]
    t1w.touch()
    assert cohort.run("1") == first
    assert cohort.built == []
    for change, redone in (
        (lambda: dwi.write_text("3"), ["dwi"]),
        (lambda: t1w.write_text("4"), ["anat", "dwi"]),
        ((cohort.out / first["sub-1_dwi"].tables["connectome_pico"]).unlink, ["dwi"]),
    ):
        change()
        cohort.run("1")
        assert cohort.built == redone
    cohort.run("1", seeds=20)
    assert cohort.built == ["dwi"]


def test_asking_for_another_tracker_keeps_the_first(cohort):
    cohort.add("sub-1_dwi", 2)
    cohort.run("1")
    assert set(cohort.run("1", trackers=("hough",))["sub-1_dwi"].tables) == {
        "connectome_pico",
        "connectome_hough",
    }
    cohort.run("1")
    assert cohort.built == []


def test_a_bad_scan_fails_alone_and_loses_nothing(cohort):
    cohort.add("sub-1_T1w", 1)
    dwi = cohort.add("sub-1_dwi", 2)
    matrix = cohort.out / cohort.run("1")["sub-1_dwi"].tables["connectome_pico"]
    dwi.write_text("rubbish")
    assert [record.status for record in cohort.run("1").values()] == ["done", "failed"]
    assert matrix.exists()
    assert not (build_group(cohort.bids, cohort.out) / "connectome_pico.tsv").exists()
    status = read_table(cohort.out / "status.tsv").set_index(["participant_id", "scan"])
    assert status.loc["sub-1", "dwi"]["reason"] == "sub-1_dwi.nii.gz holds <b>rubbish"
    assert status.loc["sub-1", "pet"]["status"] == "absent"
    for page in ("sub-1.html", "group.html"):
        assert "holds &lt;b&gt;rubbish" in (cohort.out / page).read_text()
    dwi.write_text("2")
    assert cohort.run("1")["sub-1_dwi"].status == "done"
    assert cohort.built == []


def test_a_visit_without_a_t1w_borrows_the_nearest(cohort):
    cohort.add("sub-1_ses-1_T1w", 1)
    cohort.add("sub-1_ses-2_dwi", 2)
    assert cohort.run("1", sessions=("2",))["sub-1_ses-2_dwi"].facts["T1w used"] == "sub-1_ses-1_T1w"


def test_a_scan_that_was_removed_leaves_the_tables(cohort):
    cohort.add("sub-1_T1w", 1)
    dwi = cohort.add("sub-1_dwi", 2)
    cohort.run("1")
    features = build_group(cohort.bids, cohort.out)
    dwi.unlink()
    cohort.run("1")
    assert [record.status for record in read_records(cohort.out, "1")] == ["done", "absent"]
    assert list(read_features(build_group(cohort.bids, cohort.out)).present) == ["t1_volume"]
    assert not (features / "connectome_pico.tsv").exists()


def test_group_keeps_incomplete_people_and_takes_the_commonest_acquisition(cohort):
    scans = {"1_T1w": 1, "2_T1w": 2, "1_acq-a_dwi": 3, "1_acq-b_dwi": 4, "3_acq-b_dwi": 5}
    for name, value in scans.items():
        cohort.add(f"sub-{name}", value)
    for label in "123":
        cohort.run(label)
    data = read_features(build_group(cohort.bids, cohort.out))
    assert data.X.columns[:3].tolist() == [f"connectome_pico:{edge}" for edge in ("A--B", "A--C", "B--C")]
    assert data.X.fillna(-1).to_numpy().tolist() == [
        [4, -1, 7, 1, -1],
        [-1, -1, -1, 2, -1],
        [5, -1, 7, -1, -1],
    ]
    assert data.people["head_size"].fillna("").tolist() == ["10", "20", ""]
    described = json.loads((cohort.out / "features" / "features.json").read_text())
    assert described["modalities"]["connectome_pico"]["scans"] == ["sub-1_acq-b_dwi", "sub-3_acq-b_dwi"]
    data = read_features(build_group(cohort.bids, cohort.out, filters={"dwi": {"acq": ("a",)}}))
    assert data.X["connectome_pico:A--B"].dropna().tolist() == [3]


def test_group_keeps_what_the_user_added(cohort):
    cohort.add("sub-1_T1w", 1)
    cohort.run("1")
    features = build_group(cohort.bids, cohort.out)
    (features / "blood.tsv").write_text("participant_id\tabeta\nsub-2\t3\n")
    read_table(features / "participants.tsv").assign(dx=["a", "b", "c"]).to_csv(
        features / "participants.tsv", sep="\t"
    )
    data = read_features(build_group(cohort.bids, cohort.out))
    assert data.people["dx"].tolist() == ["a", "b", "c"]
    assert list(data.present) == ["blood", "t1_volume"]


def test_group_refuses_to_mix_settings(cohort):
    for label, seeds in (("1", 10), ("2", 20)):
        cohort.add(f"sub-{label}_dwi", 1)
        cohort.run(label, seeds=seeds)
    with pytest.raises(DataError, match="seeds 10 against 20"):
        build_group(cohort.bids, cohort.out)


def test_outliers_are_judged_within_their_site():
    values = {"A": [10, 11, 12, 13, 14, 15, 16, 52], "B": [50, 51, 52, 53, 54, 55, 56, 57]}
    sites = {(f"sub-{site}{k}", ""): site for site in values for k in range(8)}
    records = [
        Record(ScanId(f"{site}{k}", None, "T1w"), "done", metrics={"noise": value})
        for site, own in values.items()
        for k, value in enumerate(own)
    ]
    assert find_outliers(records, sites)["scan"].tolist() == ["sub-A7_T1w"]


def test_a_killed_worker_takes_down_only_its_own_job():
    def job(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.environ["OMP_NUM_THREADS"]

    with Workers(2, 3) as workers:
        results = dict(workers.map(job, range(4)))
    assert isinstance(results.pop(1), WorkerDiedError)
    assert results == {0: "3", 2: "3", 3: "3"}


def test_stats_files_and_a_participants_table_are_enough_for_group(shared, tmp_path, brainbraid):
    subjects = shared / "freesurfer" / "v7.4.1"
    assert brainbraid(subjects, tmp_path, "group", "--fs-measures", "dk136")[0] == 0
    table = pd.read_csv(tmp_path / "features" / "freesurfer.tsv", sep="\t", index_col=0)
    assert table.shape == (50, 136)
    stats = Path(subjects / "sub-001" / "stats" / "lh.aparc.stats").read_text().splitlines()
    cuneus = next(line.split() for line in stats if line.startswith("cuneus"))
    assert table.loc["sub-001", "lh_cuneus_thickness"] == float(cuneus[4])


def test_group_names_a_recon_all_folder_that_it_leaves_out(shared, tmp_path, brainbraid):
    for label in ("001", "1"):
        shutil.copytree(shared / "freesurfer" / "v7.4.1" / "sub-001", tmp_path / "subjects" / f"sub-{label}")
    (bids := tmp_path / "bids").joinpath("sub-001").mkdir(parents=True)
    status, said = brainbraid(bids, tmp_path / "out", "group", "--fs-subjects-dir", tmp_path / "subjects")
    assert (status, "not in the cohort, and are left out: 1." in said) == (0, True), said


def results(out):
    """Every file's content, less the receipts, which hold dates."""
    files = [path for path in out.rglob("*") if path.is_file() and path.name != "receipt"]
    return {path.relative_to(out): path.read_bytes() for path in files}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("fault", [Killed(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_run_that_dies_at_any_write_leaves_nothing_false(cohort, monkeypatch, fault):
    """From the n-th rename on nothing succeeds, cleaning up included, for every n of a run that updates."""
    scan = cohort.add("sub-1_dwi", 2)
    options = {"label": "1", "trackers": ("pico", "hough")}
    cohort.run(**options)
    earlier = shutil.copytree(cohort.out, cohort.out.with_name("earlier"))
    scan.write_text("3")
    cohort.run(**options)
    undisturbed, rename = results(cohort.out), Path.replace

    for survived in count():
        shutil.rmtree(cohort.out)
        shutil.copytree(earlier, cohort.out)
        renames = count()

        def failing(draft, target, renames=renames, survived=survived):
            if next(renames) >= survived:
                raise fault
            return rename(draft, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            patch.setattr(atomic, "_remove", lambda path: None)
            try:
                cohort.run(**options)
                break
            except type(fault):
                pass
        assert not receipt_path(cohort.out, "1").exists()
        (record,) = read_records(cohort.out, "1")
        assert len({(cohort.out / file).read_bytes() for file in record.tables.values()}) <= 1
        cohort.run(**options)
        assert results(cohort.out) == undisturbed
    assert survived >= 8


def test_a_full_disk_is_not_taken_for_a_bad_scan(cohort, monkeypatch):
    def build(*arguments, **options):
        raise RuntimeError("A library's own words.") from OSError(errno.EDQUOT, "Disk quota exceeded")

    cohort.add("sub-1_T1w", 1)
    cohort.add("sub-1_dwi", 2)
    monkeypatch.setattr(Kind, "build", build)
    with pytest.raises(OSError, match="quota"):
        cohort.run("1")
    assert [record.reasons for record in read_records(cohort.out, "1")] == [[UNFINISHED]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-3], "cut short"),
        (lambda text: text[: text.index("C\tn/a")], "no matrix of 3"),
        (lambda text: text.replace("\nC", "\nD"), "not its columns"),
        (lambda text: text.replace("\t7\n", "\n"), "cannot be read"),
        (lambda text: text.replace("\t7\n", "\t7\t7\n"), "no matrix of 3"),
        (lambda text: text.replace("\t7\n", "\t=A1\n"), "text among"),
    ],
)
def test_group_refuses_a_damaged_matrix(cohort, damage, message):
    cohort.add("sub-1_dwi", 2)
    matrix = cohort.out / cohort.run("1")["sub-1_dwi"].tables["connectome_pico"]
    matrix.write_text(damage(matrix.read_text()))
    with pytest.raises(DataError, match=message):
        build_group(cohort.bids, cohort.out)


def test_asking_for_one_tractogram_keeps_the_other_networks(cohort):
    cohort.add("sub-1_dwi", 2)
    cohort.run("1", trackers=("pico", "hough"))
    settings = {"dwi": DiffusionSettings(trackers=("pico",), seeds=10, save_tractograms=True)}
    assert len(process_participant(ParticipantRun(cohort.bids, cohort.out, settings), "1")[0].tables) == 2


def test_a_removed_scan_is_noticed_under_a_filter_too(cohort):
    t1w = cohort.add("sub-1_T1w", 1)
    cohort.add("sub-1_acq-a_dwi", 2)
    cohort.run("1")
    t1w.unlink()
    cohort.run("1", filters={"dwi": {"acq": "b"}})
    assert [record.status for record in read_records(cohort.out, "1")] == ["absent", "done"]


def test_group_for_some_people_does_not_drop_the_users_values_for_others(cohort):
    cohort.add("sub-1_T1w", 1)
    cohort.run("1")
    listing = build_group(cohort.bids, cohort.out) / "participants.tsv"
    read_table(listing).assign(mmse=[21, 22, 23]).to_csv(listing, sep="\t", index=False)
    with pytest.raises(DataError, match="your mmse for sub-2, sub-3"):
        build_group(cohort.bids, cohort.out, labels=["1"])


def test_a_pet_setting_for_a_tracer_that_nobody_has_is_refused(cohort, brainbraid):
    (cohort.bids / "sub-1" / "pet").mkdir(parents=True)
    (cohort.bids / "sub-1" / "pet" / "sub-1_trc-18FAV45_pet.nii.gz").write_text("1")
    assert brainbraid(cohort.bids, cohort.out, "group", "--pet-window", "AV45=50-70")[0] == 66
    status, said = brainbraid(cohort.bids, cohort.out, "group", "--pet-window", "AV54=50-70")
    assert (status, "No scan has the tracer av54. There are: av45." in said) == (64, True)


def test_a_lock_that_was_never_signed_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0.1)
    lock = tmp_path / ".lock"
    lock.touch()
    os.utime(lock, (0, 0))
    with locks.locked(lock, "it"):
        assert lock.stat().st_size


@pytest.mark.parametrize("text", ["", '{"format": "derivatives", "format_version": 1, "brainbraid": "0"}'])
def test_a_damaged_record_is_one_failed_scan_until_the_next_run(cohort, brainbraid, text):
    for label in "12":
        cohort.add(f"sub-{label}_ses-a_acq-x_T1w", label)
        cohort.run(label)
    (cohort.out / "sub-1" / "records" / "sub-1_ses-a_acq-x_T1w.json").write_text(text)
    assert read_records(cohort.out, "1") == [Record(ScanId("1", "a", "T1w", "x"), "failed", [DAMAGED])]
    status, said = brainbraid(cohort.bids, cohort.out, "group")
    assert (status, "left out: sub-1_ses-a_acq-x_T1w" in said, "t1_volume (1)" in said) == (0, True, True)
    assert (
        "1 to send: 1."
        in brainbraid("submit", cohort.bids, cohort.out, "--dry-run", "--max-array-size", 9)[1]
    )
    assert cohort.run("1")["sub-1_ses-a_acq-x_T1w"].status == "done"


def test_group_rewrites_a_table_only_if_it_or_a_source_has_changed(cohort):
    cohort.add("sub-1_T1w", 1)
    dwi = cohort.add("sub-1_dwi", 2)
    cohort.run("1")
    features = build_group(cohort.bids, cohort.out)
    volumes, edges = features / "t1_volume.tsv", features / "connectome_pico.tsv"
    written, text = volumes.stat().st_ino, volumes.read_text()
    dwi.write_text("3")
    cohort.run("1")
    build_group(cohort.bids, cohort.out)
    assert (volumes.stat().st_ino, read_table(edges)["A--B"].tolist()) == (written, ["3"])
    volumes.write_text("spoilt")
    build_group(cohort.bids, cohort.out)
    assert volumes.read_text() == text


def test_an_output_folder_serves_one_cohort_wherever_that_has_moved(cohort, tmp_path, brainbraid):
    for label in "12":
        cohort.add(f"sub-{label}_T1w", label)
        cohort.run(label)
    start_output(cohort.bids, cohort.out)
    other = shutil.copytree(cohort.bids, tmp_path / "other")
    first, second = sorted(other.glob("sub-*/anat/*"))
    first.write_text("7")  # a mended scan
    check_output(other, cohort.out)
    second.write_text("8")
    with pytest.raises(UsageError, match="another cohort"):
        check_output(other, cohort.out, whole=False)
    for label in "12":
        (other / f"sub-{label}").rename(other / f"sub-new{label}")
    check_output(other, cohort.out, whole=False)  # one job's copy of its own people
    assert "another cohort" in brainbraid(other, cohort.out, "group")[1]
    assert "is an output folder" in brainbraid(cohort.out, tmp_path / "next", "participant")[1]


TOY = """
from nipype import Workflow

from brainbraid.workflows.images import load_image
from brainbraid.workflows.nodes import ports, step
from brainbraid.workflows.products import Derivative, Product


def measure(scans, folder):
    table = folder / "mean.tsv"
    table.write_text(f"name\\tvalue\\nbrightness\\t{load_image(scans[0].path).data.mean()}\\n")
    return Product((Derivative("desc-mean_morph.tsv", table, modality="flair"),))


def init_toy_wf(*, scans, anatomy):
    workflow = Workflow("toy")
    workflow.connect(step(measure, scans=scans), "out", ports("outputnode", ["product"]), "product")
    return workflow
"""


def test_a_new_kind_of_scan_is_one_file_and_one_line(tmp_path, monkeypatch, brainbraid):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setattr(workflows, "__path__", [*workflows.__path__, str(tmp_path)])
    monkeypatch.setitem(KINDS, "FLAIR", Kind("anat", "toy:init_toy_wf"))

    class Inline:  # A worker process would know nothing of the two lines above.
        def map(self, function, jobs, holding):
            return ((job, function(job)) for job in jobs)

    monkeypatch.setattr(batch, "Workers", lambda *sizes: nullcontext(Inline()))
    bids, out = tmp_path / "bids", tmp_path / "out"
    for name, value in (("1_acq-a", 3), ("1_acq-b", 4), ("2_acq-b", 5)):
        (folder := bids / f"sub-{name[0]}" / "anat").mkdir(parents=True, exist_ok=True)
        image = nib.Nifti1Image(np.full((4, 4, 4), value, np.uint8), np.eye(4))
        image.to_filename(folder / f"sub-{name}_FLAIR.nii.gz")
    (tmp_path / "filter.json").write_text('{"flair": {"acquisition": "b"}}')
    which = ("--bids-filter-file", tmp_path / "filter.json")
    assert "2 FLAIR" in brainbraid("check", bids, *which)[1]
    assert "2 to send" in brainbraid("submit", bids, out, "--dry-run", "--max-array-size", 9, *which)[1]
    assert [brainbraid(bids, out, level, *which)[0] for level in ("participant", "group")] == [0, 0]
    assert read_features(out / "features").X.to_dict("list") == {"flair:brightness": [4, 5]}
    sidecar = json.loads((out / "sub-2" / "anat" / "sub-2_acq-b_desc-mean_morph.json").read_text())
    assert sidecar["Sources"] == ["bids:raw:sub-2/anat/sub-2_acq-b_FLAIR.nii.gz"]
    assert json.loads((out / "dataset_description.json").read_text())["DatasetLinks"] == {
        "raw": bids.as_uri()
    }
