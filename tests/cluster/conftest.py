import os
import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from brainbraid.pipeline.cli import main

LOOPBACK = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("loopback.py"))))


@pytest.fixture
def brainbraid(capsys):
    """Run the command line in this process; return what it printed, and check its exit status."""

    def call(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return call


@pytest.fixture
def wait_until():
    return LOOPBACK.wait_until


@pytest.fixture(scope="session")
def _daemons():
    if absent := LOOPBACK.absent():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Slurm: no {', '.join(absent)}")
    with LOOPBACK.running_slurm(cores=2, array_size=2) as configuration:
        yield configuration


@pytest.fixture
def slurm(_daemons, monkeypatch):
    """A real Slurm with two cores, whose arrays hold two tasks at most."""
    monkeypatch.setenv("SLURM_CONF", str(_daemons))

    class Slurm:
        def __call__(self, *words):
            return subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()

        def queue(self, fields="%j"):
            return self("squeue", "--noheader", "--array", f"--format={fields}")

        def wait(self):
            LOOPBACK.wait_until(lambda: not self.queue(), "an empty queue", 900)

        def wait_for(self, reason):
            LOOPBACK.wait_until(lambda: reason in self.queue("%r"), reason, 60)

    own = Slurm()
    yield own
    own("scancel", "--partition=main")
    own.wait()


@pytest.fixture
def hollow_cohort(tmp_path):
    """Write people whose T1w is an empty file: enough to be sent, and quick to fail."""

    def write(*labels):
        bids = tmp_path / "bids"
        for label in labels:
            (bids / f"sub-{label}" / "anat").mkdir(parents=True)
            (bids / f"sub-{label}" / "anat" / f"sub-{label}_T1w.nii.gz").touch()
        (bids / "dataset_description.json").write_text("{}")
        return bids

    return write
