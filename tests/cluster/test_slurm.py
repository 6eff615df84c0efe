"""``submit`` and ``status`` against a real Slurm."""

import re
import shutil
import subprocess

import pandas as pd

from brainbraid.pipeline.cluster.history import NEVER_STARTED
from brainbraid.pipeline.cluster.progress import read_progress
from brainbraid.pipeline.simulate import simulate

AWKWARD = "a b'c\"d$HOME`touch x`$(touch y);*,%j#:z"


def states(out):
    people, others = read_progress(out)
    return {own.name: own.state for own in [*people, *others]}


def sent(submission):
    lists = sorted(submission.glob("*.tsv"))
    return sorted(line for path in lists for line in path.read_text().splitlines())


def dates(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_corrupt_scan_fails_alone_and_is_redone_alone(slurm, brainbraid, tmp_path):
    """In folders, and with a label, that a careless script would expand."""
    simulate(tmp_path / "simulated", participants=3)
    bids, out = tmp_path / f"in\\ {AWKWARD}", tmp_path / f"out {AWKWARD}"
    odd = "sub-0 '$HOME\"`id`"
    names = {"sub-01": "sub-01", "sub-02": "sub-02", "sub-03": odd}
    scans = {name: bids / name / "anat" / f"{name}_T1w.nii.gz" for name in names.values()}
    for old, name in names.items():
        scans[name].parent.mkdir(parents=True)
        shutil.copy(tmp_path / "simulated" / old / "anat" / f"{old}_T1w.nii.gz", scans[name])
    whole = scans["sub-02"].read_bytes()
    scans["sub-02"].write_bytes(whole[: len(whole) // 2])
    before = dates(bids)

    said = brainbraid("submit", bids, out, "--partition", "main").err
    assert "Will fail: sub-02_T1w.nii.gz" in said
    assert [path.name for path in sorted(out.glob("jobs/001/*.sh"))] == [
        "group.sh",
        "participants-1.sh",
        "participants-2.sh",
    ]
    slurm.wait()
    assert states(out) == {"sub-01": "done", "sub-02": "failed", odd: "done", "group": "done"}
    report = brainbraid("status", out).out
    assert "2 done, 0 running, 0 pending, 1 failed" in report
    assert "sub-02: failed. sub-02_T1w: sub-02_T1w.nii.gz" in report
    log = next(own.log for own in read_progress(out)[0] if own.name == "sub-02")
    assert f"log: {log}" in report
    assert "sub-02_T1w failed" in log.read_text()
    table = out / "features" / "t1_volume.tsv"
    assert sorted(pd.read_csv(table, sep="\t")["participant_id"]) == [odd, "sub-01"]
    assert dates(bids) == before

    scans["sub-02"].write_bytes(whole)
    scans["sub-01"].touch()
    finished = dates(out / "sub-01") | dates(out / odd)
    brainbraid("submit", bids, out)
    assert sent(out / "jobs" / "002") == ["sub-02"]
    slurm.wait()
    assert set(states(out).values()) == {"done"}
    assert len(pd.read_csv(table, sep="\t")) == 3
    assert dates(out / "sub-01") | dates(out / odd) == finished
    assert not [*tmp_path.rglob("x"), *tmp_path.rglob("y")]

    def would_send(*options):
        lines = brainbraid("submit", bids, out, "--dry-run", *options).out.splitlines()
        return [line for line in lines if line.startswith("sub-")]

    assert would_send() == []
    shutil.copytree(tmp_path / "simulated" / "sub-03", bids / "sub-03")
    assert would_send() == ["sub-03"]
    scans["sub-01"].write_bytes(whole)
    next((out / "sub-02").rglob("*_dseg.nii.gz")).unlink()
    assert sorted(would_send()) == ["sub-01", "sub-02", "sub-03"]
    assert odd in would_send("--container", table)  # other software


def test_what_is_in_the_queue_is_not_sent_again(slurm, brainbraid, hollow_cohort, tmp_path, monkeypatch):
    bids, out = hollow_cohort("1", "2", "3"), tmp_path / "out"
    brainbraid("submit", bids, out, "--sbatch", "--hold")
    first = sorted(slurm.queue("%i %j"))
    assert len(first) == 4
    assert set(states(out).values()) == {"pending"}
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_STATES", "RUNNING")
        assert "Nothing was sent" in brainbraid("submit", bids, out, "--sbatch", "--hold").err
    assert sorted(slurm.queue("%i %j")) == first

    hollow_cohort("4")
    brainbraid("submit", bids, out, "--sbatch", "--hold")
    assert sent(out / "jobs" / "002") == ["sub-4"]
    (group,) = [line for line in slurm.queue("%j %E") if "-group-" in line]
    assert all(f"afterany:{job.split()[0]}" in group for job in slurm.queue("%F %j") if "participants" in job)

    slurm("scancel", "--partition=main")
    slurm.wait()
    assert {(own.state, own.cause) for own in read_progress(out)[0]} == {("failed", NEVER_STARTED)}


def test_a_saved_dry_run_can_be_edited_sent_and_followed(
    slurm, brainbraid, hollow_cohort, tmp_path, wait_until
):
    bids, out = hollow_cohort("1"), tmp_path / AWKWARD
    script = brainbraid("submit", bids, out, "--dry-run", "--sbatch", "comment='a #\"b\" $c\\d'").out
    assert not out.exists()
    edited = script.replace("IFS=$'\\t' read", "echo begun; sleep 100; read")
    subprocess.run(["bash", "-c", edited], check=True, capture_output=True)
    assert set(slurm.queue("%k")) == {'a #"b" $c\\d'}
    log = out / "jobs" / "001" / "participants-1_0.log"
    wait_until(lambda: log.exists() and "begun" in log.read_text(), "the task to start")
    assert states(out) == {"sub-1": "running", "group": "pending"}

    slurm("scancel", "--state=RUNNING", "--partition=main")
    slurm.wait()
    (person,), (group,) = read_progress(out)
    assert (person.state, person.cause, person.log) == ("failed", "The job was cancelled.", log)
    assert (group.state, "has no finished scan" in group.cause) == ("failed", True)


def test_a_refusal_is_passed_on(slurm, brainbraid, hollow_cohort, tmp_path):
    said = brainbraid("submit", hollow_cohort("1"), tmp_path / "out", "--partition", "none", status=69).err
    assert "invalid partition" in said
    assert slurm.queue() == []
    assert list((tmp_path / "out" / "jobs").iterdir()) == []


def test_a_users_profile_does_not_override_the_scripts(
    slurm, brainbraid, hollow_cohort, tmp_path, monkeypatch
):
    for name, value in {
        "PARTITION": "none",
        "TIMELIMIT": "1",
        "OUTPUT": "/dev/null",
        "ACCOUNT": "lab",
    }.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    options = ("--partition", "main", "--time", "7", "--sbatch", "--hold")
    brainbraid("submit", hollow_cohort("1"), tmp_path / "out", *options)
    assert sorted(slurm.queue("%P %l %a")) == ["main 5:00 lab", "main 7:00 lab"]


def test_a_study_spread_over_an_array_equals_one_run(slurm, brainbraid, shared, tmp_path):
    bids, out = tmp_path / "bids", tmp_path / "out"
    for subject in sorted((shared / "freesurfer" / "v7.4.1").glob("sub-*"))[:24]:
        shutil.copytree(subject, bids / subject.name)
    rows = [f"{path.name}\t{'ab'[number % 2]}\n" for number, path in enumerate(sorted(bids.iterdir()))]
    (bids / "participants.tsv").write_text("participant_id\tdx\n" + "".join(rows))
    study = ["--target", "dx", "--confounds", "none", "--models", "ridge", "--permutations", "1"]
    study += ["--folds", "2", "--inner-folds", "2", "--subsamples", "5"]
    options = ["--fs-measures", "dk136", "--study-tasks", 2, "--study-sbatch", "--cpus-per-task=1"]
    brainbraid("submit", bids, out, *study, *options)
    slurm.wait()
    assert set(states(out).values()) == {"done"}, brainbraid("status", out).out
    assert {"study-fits_0", "study-fits_1", "study-report"} < states(out).keys()
    fitted = [path.stat().st_mtime for path in out.glob("study/work/fits/*/*/_result.pklz")]
    assert len(fitted) == 5
    assert max(fitted) <= max(path.stat().st_mtime for path in out.glob("jobs/001/study-fits_*.log"))

    brainbraid("fit", out / "features", tmp_path / "whole", *study, "--nprocs", 1)
    for name in ("predictions.tsv", "scores.tsv"):
        assert (out / "study" / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_a_job_that_can_never_start_is_told_from_one_that_waits(slurm, brainbraid, hollow_cohort, tmp_path):
    brainbraid("submit", hollow_cohort("01"), tmp_path / "out", "--nprocs", 3)
    slurm.wait_for("PartitionConfig")
    report = brainbraid("status", tmp_path / "out").out
    assert "(PartitionConfig) asks for more than is allowed: `scancel " in report
    assert report.count("scancel") == 1


def test_the_study_asks_for_no_more_cores_than_a_node_has(slurm, brainbraid, hollow_cohort, tmp_path):
    bids = hollow_cohort("01", "02")
    (bids / "participants.tsv").write_text("participant_id\tdx\nsub-01\ta\nsub-02\tb\n")
    for partition in ([], ["--partition", "main"]):
        script = brainbraid("submit", bids, tmp_path / "out", "--target", "dx", "--dry-run", *partition).out
        assert re.findall(r"#SBATCH --cpus-per-task=(\d+)", script) == ["1", "1", "2"]
