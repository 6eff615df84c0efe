"""Try a built image in Slurm jobs that have no network, a read-only home and a read-only input. As root:

    python tests/cluster/loopback.py python -m benchmarks.image build/brainbraid.sif

One simulated person goes through `participant` and `group`. The study is of a table that a user has added.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.pipeline.cluster.history import read_history
from brainbraid.pipeline.cluster.progress import read_progress, show_status
from brainbraid.pipeline.simulate import simulate

OPTIONS = "--trackers tensorfact pico --seeds 5000"
STUDY = "--target dx --confounds none --modalities blood --folds 2 --inner-folds 2 --subsamples 5"


def write_cohort(bids: Path, out: Path) -> None:
    simulate(bids, participants=1)
    people = pd.DataFrame({"dx": ["control", "patient"] * 15}, [f"sub-{k:02d}" for k in range(1, 31)])
    people.to_csv(bids / "participants.tsv", sep="\t", index_label="participant_id")
    blood = np.random.default_rng(0).normal(size=(30, 4)) + np.arange(30)[:, None] % 2
    (out / "features").mkdir(parents=True)
    table = pd.DataFrame(blood, people.index, list("abcd"))
    table.to_csv(out / "features" / "blood.tsv", sep="\t", index_label="participant_id")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    image = parser.parse_args().image.resolve()
    print(f"{image.name}: {image.stat().st_size / 1e6:,.0f} MB", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        bids, out, home = root / "in 'a\" $HOME,b:c", root / "out 'a\" $HOME,b:c", root / "home"
        write_cohort(bids, out)
        home.mkdir()
        shut_in = ["--mount", f"type=bind,source={home},destination={Path.home()},ro"]

        submit = [sys.executable, "-m", "brainbraid.pipeline", "submit", bids, out, "--container", image]
        script = subprocess.check_output([*submit, "--dry-run", *OPTIONS.split(), *STUDY.split()], text=True)
        script = script.replace('"$(command -v apptainer', 'unshare --net "$(command -v apptainer')
        script = script.replace("--containall", f"--containall {shlex.join(shut_in)}")
        subprocess.run(["bash", "-c", script], check=True)
        while read_history(out).queued:
            time.sleep(2)
        show_status(out, everyone=True)
        print(*(log.read_text() for log in sorted(out.glob("jobs/001/*.log"))), sep="", flush=True)
        passed = all(own.state == "done" for part in read_progress(out) for own in part)

        # The entry point by hand, where nothing names a folder for compiled code.
        shutil.copytree(bids / "sub-01" / "anat", root / "plain" / "sub-01" / "anat")
        (root / "results").mkdir()
        binds = ["--bind", f"{root}/plain:/bids:ro", "--bind", f"{root}/results:/out", *shut_in]
        run = ["unshare", "--net", "apptainer", "run", "--no-privs", "--cleanenv", "--containall", *binds]
        status = subprocess.run([*run, image, "/bids", "/out", "participant", "--nprocs", "1"]).returncode
        print(f"Jobs: {'done' if passed else 'failed'}. Entry point: exit status {status}.")
    sys.exit(status or not passed)


if __name__ == "__main__":
    main()
