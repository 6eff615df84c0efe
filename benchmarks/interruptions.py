"""Disturb real runs of a simulated person, and compare what a rerun then gives with an undisturbed run.

Each trial changes nothing but how the run ends. After every blow, whatever a record vouches for must already
be right; after the rerun, every file must be. The full disk is a small tmpfs, so that trial needs root.
"""

import argparse
import gzip
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from brainbraid.pipeline.records import read_records
from brainbraid.pipeline.simulate import simulate

OPTIONS = ("--nprocs", "1", "--trackers", "tensorfact", "pico", "--seeds", "5000", "--quiet")


def content(path: Path) -> object:
    """Return what a file holds, without the dates that archives keep."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return {name: arrays[name].tobytes() for name in arrays}
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def contents(out: Path) -> dict[str, object]:
    files = [path for path in out.rglob("*") if path.is_file() and not path.name.endswith("receipt")]
    return {str(path.relative_to(out)): content(path) for path in files}


class Trials:
    def __init__(self, bids: Path, out: Path) -> None:
        self.bids = bids
        self.finish(out)  # compiles
        self.expected = contents(out)

    def start(self, out: Path, level: str = "participant", *options: object) -> subprocess.Popen[bytes]:
        words = [sys.executable, "-m", "brainbraid.pipeline", self.bids, out, level, *OPTIONS, *options]
        return subprocess.Popen(list(map(str, words)))

    def finish(self, out: Path, *options: object) -> None:
        for level in ("participant", "group"):
            if status := self.start(out, level, *options).wait():
                raise SystemExit(f"The {level} level ended with status {status}.")

    def false_files(self, out: Path) -> int:
        vouched = [file for record in read_records(out, "01") for file in record.paths()]
        return sum(
            not (out / file).exists() or content(out / file) != self.expected[file] for file in vouched
        )

    def report(self, name: str, out: Path, blows: str, false: int) -> bool:
        found = contents(out)
        differing = sorted(n for n in found.keys() | self.expected if found.get(n) != self.expected.get(n))
        print(
            f"| {name} | {blows} | {false} | {len(differing)} of {len(self.expected)} |",
            *differing,
            flush=True,
        )
        return not false and not differing

    def kills(self, out: Path, count: int, *options: object) -> bool:
        """Strike at a random moment after a random sign of progress, so that every stage is hit."""
        rng, false, struck = random.Random(len(options)), 0, 0
        work = Path(str(options[-1])) if options else out / "sub-01" / ".work"
        signs: list[Callable[[], bool]] = [
            *(
                sign
                for scan, folder in (("T1w", "anat"), ("dwi", "dwi"), ("trc-fdg_pet", "pet"))
                for sign in (
                    lambda scan=scan: any(work.glob(f"sub-01_{scan}/*/*/result_*")),
                    lambda folder=folder: any(out.glob(f"sub-01/{folder}/sub-*")),
                )
            )
        ]
        for number in sorted(rng.sample(range(len(signs)), count)):
            run = self.start(out, "participant", *options)
            while run.poll() is None and not signs[number]():
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.005 if number % 2 else 1))
            run.send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            struck += run.wait() != 0
            time.sleep(0.5)
            false += self.false_files(out)
        self.finish(out, *options)
        return self.report("Killed" + ", with --work-dir" * bool(options), out, f"{struck} kills", false)

    def full_disk(self, disk: Path, megabytes: list[int]) -> bool:
        def mount(*options: str) -> None:
            subprocess.run(["mount", "-t", "tmpfs", "-o", ",".join(options), "none", disk], check=True)

        disk.mkdir()
        mount("size=1m")
        try:
            out, false, statuses = disk / "out", 0, []
            for size in megabytes:
                mount("remount", f"size={size}m")
                statuses.append(self.start(out).wait())
                false += self.false_files(out)
            mount("remount", "size=500m")
            self.finish(out)
            return self.report("Full disk", out, f"exit statuses {statuses}", false)
        finally:
            subprocess.run(["umount", disk], check=True)

    def twice(self, out: Path) -> bool:
        statuses = [run.wait() for run in [self.start(out), self.start(out)]]
        false = self.false_files(out)
        self.finish(out)
        return self.report("Two runs at once", out, f"exit statuses {statuses}", false) and not any(statuses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two kills only")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        simulate(root / "bids", participants=1)
        trials = Trials(root / "bids", root / "undisturbed")
        print(
            "| Trial | Blows | False files after a blow | Files that differ at the end |\n|---|---|---|---|"
        )
        passed = [trials.kills(root / "killed", 2 if quick else 6)]
        if not quick:
            if os.getuid():
                print("| Full disk | not run: needs root | | |")
            else:
                passed.append(trials.full_disk(root / "disk", [1, 7, 14]))
            passed.append(trials.twice(root / "twice"))
            passed.append(trials.kills(root / "resumed", 4, "--work-dir", root / "work"))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
