import json
import os
import shutil
import socket
import sys
from collections import Counter

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from brainbraid.pipeline.discovery import Acquisition
from brainbraid.pipeline.freesurfer import reconstruct
from brainbraid.workflows.anatomical.freesurfer.recon import recon_all
from brainbraid.workflows.anatomical.freesurfer.settings import find_freesurfer
from brainbraid.workflows.anatomical.freesurfer.stats import MEASURES, read_stats
from brainbraid.workflows.anatomical.freesurfer.workflow import init_freesurfer_wf
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.scans import Scan, ScanError

# Refuses what recon-all refuses, leaves its markers, and dies after the stage that STOP_AFTER names.
RECON_ALL = """
import gzip, json, os, pathlib, shutil, sys
words = sys.argv[1:]
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps([words, os.environ["OMP_NUM_THREADS"], os.environ["FS_LICENSE"]]), file=calls)
subject = pathlib.Path(words[words.index("-sd") + 1], words[words.index("-subjid") + 1])
running = subject / "scripts/IsRunning.lh+rh"
if ("-i" in words) == subject.exists() or running.exists() or any(" " in word for word in words):
    sys.exit("ERROR: refused")
for folder in ("scripts", "mri/orig", "surf"):
    (subject / folder).mkdir(parents=True, exist_ok=True)
(subject / "scripts/recon-all.error").unlink(missing_ok=True)
running.touch()
for number, place in enumerate([i for i, word in enumerate(words) if word == "-i"], 1):
    shutil.copy(words[place + 1], subject / f"mri/orig/{number:03d}.mgz")
stages = [[], ["mri/orig.mgz"], ["mri/norm.mgz"], ["mri/brain.mgz"], ["surf/lh.sphere", "surf/rh.sphere"]]
for stage, files in enumerate(stages):
    for name in files:
        (subject / name).touch()
    if os.environ.get("STOP_AFTER") == str(stage):
        sys.exit("ERROR: out of memory")
shutil.copytree(os.environ["STATS"], subject / "stats", dirs_exist_ok=True, copy_function=shutil.copyfile)
(subject / "stats").chmod(0o755)
running.unlink()
"""
MRI_CONVERT = """
import os, sys
if "valid" not in open(os.environ["FS_LICENSE"]).read():
    sys.exit("ERROR: Invalid FreeSurfer license key")
"""


@pytest.fixture
def subject(shared, tmp_path):
    (tmp_path / "subject" / "stats").mkdir(parents=True)
    for path in (shared / "freesurfer/v7.4.1/sub-001/stats").iterdir():
        shutil.copyfile(path, tmp_path / "subject" / "stats" / path.name)
    return tmp_path / "subject"


def test_all_real_files_give_their_own_values(shared):
    subjects = sorted((shared / "freesurfer").glob("v*/*/stats"))
    assert len(subjects) == 54
    for folder in subjects:
        expected = {}
        for path in folder.iterdir():
            if path.name in ("aseg.stats", "wmparc.stats"):
                table = pd.read_csv(path, sep=r"\s+", comment="#", header=None)
                expected |= dict(zip(table[4].str.replace("-Proper", ""), table[3], strict=True))
            elif path.name[2:] == ".aparc.stats":
                table = pd.read_csv(path, sep=r"\s+", comment="#", header=None, index_col=0)
                for column, measure in ((2, "area"), (3, "volume"), (4, "thickness")):
                    expected |= (
                        table[column].add_prefix(f"{path.name[:2]}_").add_suffix(f"_{measure}").to_dict()
                    )
        text = (folder / "aseg.stats").read_text().replace("CorticalWhite", "CerebralWhite")
        for line in text.replace(" eTIV,", " EstimatedTotalIntraCranialVol,").splitlines():
            if line.startswith("# Measure"):
                expected[line.split(", ")[1]] = float(line.split(", ")[3])

        stats = read_stats(folder.parent)
        assert f"v{stats.version}" == folder.parents[1].name
        measures = pd.Series(stats.measures)
        assert measures.count() == (326 if (folder / "wmparc.stats").exists() else 256)
        pd.testing.assert_series_equal(measures, pd.Series(expected).reindex(MEASURES["all"]), rtol=1e-14)
        assert stats.intracranial_volume == expected["EstimatedTotalIntraCranialVol"]


def test_the_subset_is_volume_and_thickness():
    assert Counter(name.rpartition("_")[2] for name in MEASURES["dk136"]) == {"volume": 68, "thickness": 68}
    assert set(MEASURES["dk136"]) < set(MEASURES["all"])


def test_a_missing_region_is_not_a_number_and_the_old_name_of_etiv_is_read(subject):
    volume = read_stats(subject).intracranial_volume
    cortex, aseg = subject / "stats/lh.aparc.stats", subject / "stats/aseg.stats"
    cortex.write_text(
        "".join(line for line in cortex.read_text().splitlines(True) if "entorhinal" not in line)
    )
    aseg.write_text(aseg.read_text().replace("EstimatedTotalIntraCranialVol, eTIV", "IntraCranialVol, ICV"))
    stats = read_stats(subject)
    assert {name.rpartition("_")[0] for name, value in stats.measures.items() if np.isnan(value)} == {
        "lh_entorhinal"
    }
    assert "lh_entorhinal" in stats.notes[0]
    assert stats.intracranial_volume == volume


@pytest.mark.parametrize("fault", ["recon-all.error", "IsRunning.lh+rh", "lacks", "cut short"])
def test_an_unfinished_run_fails(subject, fault):
    path = subject / "stats/rh.aparc.stats"
    if fault == "lacks":
        path.unlink()
    elif fault == "cut short":
        path.write_text(path.read_text()[:-30])
    else:
        (subject / "scripts").mkdir()
        (subject / "scripts" / fault).touch()
    with pytest.raises(ScanError, match="error" if "error" in fault else fault.split(".")[0]):
        read_stats(subject)


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "freesurfer"
    (home / "bin").mkdir(parents=True)
    for name, code in (("recon-all", RECON_ALL), ("mri_convert", MRI_CONVERT)):
        (home / "bin" / name).write_text(f"#!{sys.executable}{code}")
        (home / "bin" / name).chmod(0o755)
    (home / "license.txt").write_text("valid")
    monkeypatch.setenv("PATH", str(home / "bin"))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    for name in ("FREESURFER_HOME", "FS_LICENSE"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def settings(home, subject, tmp_path, monkeypatch):
    monkeypatch.setenv("STATS", str(subject / "stats"))
    return find_freesurfer(tmp_path / "subjects", threads=3)


def scan(folder, name="T1w", value=1, shape=(4, 4, 4), size=1):
    path = folder / f"my {name}.nii.gz"
    nib.Nifti1Image(np.full(shape, value, np.uint8), np.diag([size, size, size, 1])).to_filename(path)
    return Scan(path)


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def test_the_program_and_licence_are_checked_first(home, tmp_path):
    (tmp_path / "bad.txt").write_text("expired")
    with pytest.raises(ValueError, match="Invalid FreeSurfer license key"):
        find_freesurfer(tmp_path, tmp_path / "bad.txt")
    for name, cause in (("my study", "' '"), ("study-version2", "'-version'")):
        with pytest.raises(ValueError, match=cause):
            find_freesurfer(tmp_path / name)
    (home / "license.txt").unlink()
    with pytest.raises(ValueError, match="--fs-license-file"):
        find_freesurfer(tmp_path)
    (home / "bin" / "recon-all").unlink()
    with pytest.raises(ValueError, match="not on the PATH"):
        find_freesurfer(tmp_path)


def test_the_workflow_runs_recon_all_once(settings, subject, home, tmp_path):
    scans = (scan(tmp_path, size=70), scan(tmp_path, "again"), scan(tmp_path, "other", shape=(4, 4, 5)))
    for _ in range(2):
        workflow = init_freesurfer_wf(scans=scans, subject_id="sub-01", settings=settings)
        (table,) = run_workflow(workflow, tmp_path / "work")["product"].derivatives
    ((words, threads, license_file),) = calls(tmp_path)
    assert words.count("-i") == 2
    assert words[-4:] == ["-all", "-openmp", "3", "-cw256"]
    assert (threads, license_file) == ("3", str(home / "license.txt"))
    assert np.allclose(
        pd.read_csv(table.path, sep="\t")["value"], list(read_stats(subject).measures.values())
    )


@pytest.mark.parametrize(
    ("stage", "left"),
    [(0, ["-all"]), (2, ["-all"]), (3, ["-autorecon2", "-autorecon3"]), (4, ["-autorecon3"])],
)
def test_an_interrupted_run_is_resumed(settings, tmp_path, monkeypatch, stage, left):
    scans = (scan(tmp_path),)
    monkeypatch.setenv("STOP_AFTER", str(stage))
    with pytest.raises(ScanError, match="out of memory"):
        recon_all(scans, "sub-01", settings)
    monkeypatch.delenv("STOP_AFTER")
    assert read_stats(recon_all(scans, "sub-01", settings)).version == "7.4.1"
    assert calls(tmp_path)[1][0][4:-2] == left


def test_recon_all_gets_the_threads_of_its_worker(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    reconstruct(Acquisition("01", None, "T1w", scans=(scan(tmp_path),)), None, settings, tmp_path / "work")
    ((words, threads, _),) = calls(tmp_path)
    assert words[-2:] == ["-openmp", threads] == ["-openmp", "5"]


def test_a_half_imported_run_starts_again(settings, tmp_path):
    scans = (scan(tmp_path),)
    (settings.subjects_dir / "sub-01/mri/orig").mkdir(parents=True)
    (settings.subjects_dir / "sub-01/mri/orig/001.mgz").write_bytes(scans[0].path.read_bytes()[:-12])
    recon_all(scans, "sub-01", settings)
    assert "-i" in calls(tmp_path)[0][0]


def test_a_changed_t1w_is_redone_and_the_old_folder_kept(settings, tmp_path):
    (recon_all((scan(tmp_path),), "sub-01", settings) / "edits").touch()
    assert not (recon_all((scan(tmp_path, value=2),), "sub-01", settings) / "edits").exists()
    assert len(list(settings.subjects_dir.rglob("edits"))) == 1


@pytest.mark.parametrize("first_run_ours", [False, True])
def test_someone_elses_live_run_is_left_alone(settings, tmp_path, first_run_ours):
    if first_run_ours:
        recon_all((scan(tmp_path),), "sub-01", settings)
    marker = settings.subjects_dir / "sub-01/scripts/IsRunning.lh+rh"
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_text(f"HOST {socket.gethostname()}\nPROCESSID {os.getpid()} \n")
    with pytest.raises(ScanError, match="Another recon-all"):
        recon_all((scan(tmp_path),), "sub-01", settings)
    assert marker.exists()
