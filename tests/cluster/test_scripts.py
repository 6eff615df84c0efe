"""What ``submit --dry-run`` plans. None of this needs Slurm."""

import re
import shlex
import shutil

import nibabel as nib
import numpy as np
import pytest

from brainbraid.pipeline.cluster import slurm
from brainbraid.pipeline.cluster.history import OUT_OF_MEMORY, OUT_OF_TIME
from brainbraid.pipeline.cluster.launchers import work_out_binds
from brainbraid.pipeline.cluster.progress import read_progress
from brainbraid.pipeline.parsing import parse


@pytest.fixture
def plan(brainbraid, tmp_path, monkeypatch):
    """Return the files that a submission would write, with its own last lines under "send"."""
    monkeypatch.setattr(slurm, "is_installed", lambda: False)

    def call(bids, *options):
        script = brainbraid("submit", bids, tmp_path / "out", "--dry-run", *options).out
        files = re.findall(r"^cat > (\S+) <<'(\w+)'\n(.*?)^\2$", script, re.MULTILINE | re.DOTALL)
        return {name: text for name, _, text in files} | {"send": script.partition("send() {")[2]}

    return call


def directive(script, name):
    return re.findall(rf"^#SBATCH --{name}=(.*)", script, re.MULTILINE)[-1]


def options_of(script):
    words = shlex.split(
        script.replace("\\\n", "").partition("brainbraid.pipeline")[2].partition("--nprocs")[0]
    )
    return vars(parse(words))


def test_arrays_are_split_at_the_limit_and_share_the_throttle(plan, hollow_cohort):
    bids = hollow_cohort(*range(10))
    files = plan(bids, "--max-array-size", 4, "--max-running", 7)
    assert [directive(files[f"participants-{k}.sh"], "array") for k in "123"] == ["0-3%2", "0-3%2", "0-1%2"]
    assert "".join(files[f"participants-{k}.tsv"] for k in "123").split() == [f"sub-{k}" for k in range(10)]
    assert '"afterany:$participants_1:$participants_2:$participants_3" group.sh' in files["send"]

    files = plan(bids, "--max-array-size", 2, "--max-running", 1, "--people-per-task", 3)
    assert files["participants-2.tsv"] == "sub-6\tsub-7\tsub-8\nsub-9\n"
    assert '"afterany:$participants_1" participants-2.sh' in files["send"]


def test_a_dry_run_needs_no_controller(brainbraid, hollow_cohort, tmp_path, monkeypatch):
    for name in ("sbatch", "squeue", "scontrol"):
        (tmp_path / name).symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    said = brainbraid("submit", hollow_cohort("1"), tmp_path / "out", "--dry-run")
    assert ("usual 1001" in said.err, "--array=0-0" in said.out) == (True, True)


def test_each_job_reads_back_its_own_options(plan, hollow_cohort, tmp_path, monkeypatch):
    bids = hollow_cohort("1", "2")
    (bids / "participants.tsv").write_text("participant_id\t$dx\nsub-1\ta\nsub-2\tb\n")
    (tmp_path / "all.toml").write_text('seeds = 7\nfolds = 3\nsbatch = ["--qos=long", "exclude=n1"]')
    monkeypatch.chdir(tmp_path)
    files = plan(
        *("bids", "--config", "all.toml", "--participant-label", "2", "--no-correction", "--random-seed", 4),
        *("--target", "$dx", "--classes", "it's -1", "-2", "--confounds=-x", "--exclude", "left out.tsv"),
        *("--gpu", "--study-sbatch", "--partition=big", "--partition", "small", "--account", "lab"),
    )
    group, study = options_of(files["group.sh"]), options_of(files["study.sh"])
    assert group == {
        "command": "run",
        "bids": bids,
        "out": tmp_path / "out",
        "level": "group",
        "seeds": 7,
        "correct": False,
        "random_seed": 4,
    }
    assert study == {
        "command": "fit",
        "features": tmp_path / "out" / "features",
        "study": tmp_path / "out" / "study",
        "target": "$dx",
        "classes": ["it's -1", "-2"],
        "confounds": ["-x"],
        "folds": 3,
        "random_seed": 4,
        "exclude": tmp_path / "left out.tsv",
        "device": "cuda",
    }
    assert files["participants-1.tsv"] == "sub-2\n"
    assert [directive(files["study.sh"], name) for name in ("partition", "gres")] == ["big", "gpu:1"]
    asked = [directive(files["group.sh"], name) for name in ("partition", "account", "qos", "exclude")]
    assert (asked, "gres" in files["group.sh"]) == (["small", "lab", "long", "n1"], False)


def test_a_larger_scan_asks_for_more(plan, hollow_cohort):
    bids = hollow_cohort("big", "small")
    for label, side in (("big", 500), ("small", 100)):
        header = nib.Nifti1Image(np.zeros((1, 1, 1), np.uint8), np.eye(4)).header
        header.set_data_shape([side] * 3)
        (scan,) = bids.glob(f"sub-{label}/anat/*")
        scan.rename(scan.with_suffix("")).write_bytes(header.binaryblock + bytes(4))
    files = plan(bids, "--max-array-size", 1)
    assert files["participants-2.tsv"] == "sub-big\n"
    small, big = (files[f"participants-{k}.sh"] for k in "12")
    assert int(directive(big, "mem")[:-1]) > 2 * int(directive(small, "mem")[:-1])
    assert directive(big, "time") > directive(small, "time")
    own = plan(bids, "--mem", "5G", "--time", "2-0", "--nprocs", 3)["participants-1.sh"]
    assert [directive(own, name) for name in ("mem", "time", "cpus-per-task")] == ["5120M", "2-0", "3"]


@pytest.mark.parametrize(
    ("line", "cause", "limit"),
    [
        (
            "error: *** JOB 7 ON n1 CANCELLED AT 2027-01-02T15:00:00 DUE TO TIME LIMIT ***",
            OUT_OF_TIME,
            "time",
        ),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch.", OUT_OF_MEMORY, "mem"),
        (
            "[2027-01-02T15:00:00.000] error: Detected 1 oom_kill event in StepId=7.batch.",
            OUT_OF_MEMORY,
            "mem",
        ),
    ],
)
def test_who_hit_a_limit_gets_more_next_time(plan, hollow_cohort, tmp_path, line, cause, limit):
    bids, folder = hollow_cohort("1"), tmp_path / "out" / "jobs" / "001"
    first = plan(bids)
    folder.mkdir(parents=True)
    for name, text in {
        **first,
        "participants-1_0.log": f"{line}\nbrainbraid: interrupted.",
    }.items():
        (folder / name).write_text(text)
    assert read_progress(tmp_path / "out")[0][0].cause == cause
    assert directive(plan(bids)["participants-1.sh"], limit) > directive(first["participants-1.sh"], limit)


def test_binds_follow_links_and_leave_the_input_read_only(tmp_path):
    bids, out, store = tmp_path / "out" / "raw", tmp_path / "out", tmp_path / "store"
    for folder in (bids / "sub-1", bids / "derivatives", store / "sub-2", store / "annex"):
        folder.mkdir(parents=True)
    for file in ("annex/1.nii", "sub-2/2.nii", "mine.nii.gz", "mine.tsv", "private.tsv"):
        (store / file).touch()
    (bids / "sub-1" / "1.nii").symlink_to(store / "annex" / "1.nii")
    (bids / "sub-2").symlink_to(store / "sub-2")
    scans = [bids / "sub-1" / "1.nii", bids / "sub-2" / "2.nii"]
    binds = work_out_binds(bids, [store / "mine.nii.gz", bids / "derivatives"], [out], scans)
    read = [bids, *(store / name for name in ("annex", "mine.nii.gz", "mine.tsv", "sub-2"))]
    assert list(binds.items()) == [(out, True), *((path, False) for path in read)]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--target", "dz"], 64, "no such column"),
        (["--gpu"], 64, "--target"),
        (["--container", "none.sif"], 66, "make sif"),
        (["--account", "a\nrm x"], 64, "line break"),
        (["--time", "soon"], 64, "H:MM:SS"),
        (["--session-id", "9"], 18, "No scan"),
        (["--work-dir", "bids/work"], 64, "lies in the input"),
    ],
)
def test_a_mistake_stops_the_submission(
    brainbraid, hollow_cohort, tmp_path, monkeypatch, options, status, message
):
    monkeypatch.setattr(slurm, "is_installed", lambda: False)
    monkeypatch.chdir(tmp_path)
    said = brainbraid("submit", hollow_cohort("1"), "out", "--dry-run", *options, status=status)
    assert (message in said.err, said.out) == (True, "")
