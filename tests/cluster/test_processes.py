"""Locks, workers and limits, with real processes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from brainbraid.pipeline import batch, locks, resources
from brainbraid.pipeline.locks import locked
from brainbraid.pipeline.records import Record, ScanId, lock_path, receipt_path
from brainbraid.pipeline.status import update_status
from brainbraid.pipeline.workers import Workers

COMMAND = [sys.executable, "-m", "brainbraid.pipeline"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=signal.strsignal)
def test_a_stopped_run_leaves_no_worker_and_no_lock_that_holds(hollow_cohort, tmp_path, wait_until, number):
    bids, out = hollow_cohort("1"), tmp_path / "out"
    endless = bids / "sub-1" / "anat" / "sub-1_T1w.json"
    os.mkfifo(endless)  # The worker waits here, as it would over a long scan.
    run = subprocess.Popen([*COMMAND, bids, out, "participant", "--nprocs", "1"], stderr=subprocess.PIPE)
    with endless.open("w"):
        workers = psutil.Process(run.pid).children(recursive=True)
        assert workers
        assert lock_path(out, "1").exists()
        run.send_signal(number)
        said = run.communicate()[1]
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to end", 30)
    if number == signal.SIGTERM:
        assert (run.returncode, b"interrupted" in said, lock_path(out, "1").exists()) == (143, True, False)
    with locked(lock_path(out, "1"), "the person"):
        assert not receipt_path(out, "1").exists()


def test_a_second_run_on_a_person_waits_for_the_first(hollow_cohort, tmp_path):
    bids, out = hollow_cohort("1"), tmp_path / "out"
    impatient = "from brainbraid.pipeline import cli, locks; locks._PATIENCE_SECONDS = 0; exit(cli.main())"
    with locked(lock_path(out, "1"), "the person"):
        run = subprocess.Popen(
            [sys.executable, "-c", impatient, bids, out, "participant", "--quiet"], stderr=subprocess.PIPE
        )
        assert b"Waiting for another run that is writing sub-1" in run.stderr.readline()
        assert not (out / "sub-1" / "records").exists()
    assert b"1 failed" in run.communicate()[1]
    assert receipt_path(out, "1").exists()


def test_the_lock_of_a_dead_node_expires_and_needs_no_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)
    monkeypatch.delattr("fcntl.flock")
    path = tmp_path / ".lock"
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "node17")
        with locked(path, "it"):
            left = path.read_text()
    assert "node17" in left
    path.write_text(left)
    with locked(path, "it"):
        assert path.read_text() != left
    assert not path.exists()


def test_tasks_that_end_together_lose_no_row_of_the_status_table(tmp_path):
    def update(label):
        update_status(tmp_path, {label: [Record(ScanId(label, None, "T1w"), "done")]})

    with ThreadPoolExecutor(12) as tasks:
        list(tasks.map(update, map(str, range(24))))
    assert len((tmp_path / "status.tsv").read_text().splitlines()) == 25
    assert [path.name for path in tmp_path.iterdir()] == ["status.tsv"]


def test_a_worker_hands_back_any_error():
    class Stubborn(Exception):
        def __init__(self, one, two):
            super().__init__(one + two)

    def job(kind):
        raise KeyError("plain") if kind == "plain" else Stubborn("cannot be ", "rebuilt")

    with Workers(1, 1) as workers:
        errors = dict(workers.map(job, ["plain", "stubborn"]))
    assert isinstance(errors["plain"], KeyError)
    assert "cannot be rebuilt" in str(errors["stubborn"])


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": 2**30},
        ),
        (
            "4:memory:/job/step\n3:cpu,cpuacct:/job",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.cfs_quota_us": 300000,
                "cpu/job/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": 2**30,
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_allocation_counts_and_not_the_node(tmp_path, monkeypatch, membership, files):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 128)
    monkeypatch.setattr(os, "environ", {})
    assert (resources.granted_cores(), resources.granted_memory()) == (3, 1)
    os.environ.update(SLURM_CPUS_ON_NODE="2", SLURM_MEM_PER_CPU="256")
    assert (resources.granted_cores(), resources.granted_memory()) == (2, 0.5)


@pytest.mark.parametrize(("memory", "expected"), [("64G", (4, 2)), ("3G", (2, 4)), ("1G", (1, 8))])
def test_memory_bounds_the_people_at_a_time(
    hollow_cohort, tmp_path, brainbraid, monkeypatch, memory, expected
):
    def note(*asked):
        seen.append(asked)
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(batch, "Workers", note)
    bids = hollow_cohort(*"1234")
    brainbraid(bids, tmp_path / "out", "participant", "--nprocs", 8, "--mem", memory, status=130)
    assert seen == [expected]


def test_caches_find_a_place_without_a_home(tmp_path):
    (tmp_path / "file").touch()
    code = "from brainbraid.pipeline.resources import environment; print(environment(1)['NUMBA_CACHE_DIR'])"
    variables = {"HOME": tmp_path / "file" / "home", "TMPDIR": tmp_path}
    said = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True).stdout
    assert said.startswith(str(tmp_path / f"brainbraid-{os.getuid()}"))
