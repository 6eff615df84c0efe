"""Time the whole participant command on one diffusion scan, beside MRtrix3's chain for one tractogram.

Ours corrects the scan, registers the atlas and builds nine networks. The chain is mask, denoising, tensor,
response function, CSD and iFOD2. Both get two threads. Memory is the peak of the largest process.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

THREADS = "2"


def measure(commands: Sequence[Sequence[object]], folder: Path) -> tuple[float, float, float]:
    """Run commands in turn. Returns wall seconds, CPU seconds and peak GB."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "compiled")}
    start, cpu, peak = time.perf_counter(), 0.0, 0.0
    for command in commands:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        cpu, peak = cpu + usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss / 2**20)
    return time.perf_counter() - start, cpu, peak


def mrtrix_chain(dwi: Path, seeds: int) -> list[list[object]]:
    stem = str(dwi).removesuffix(".nii.gz")
    steps = (
        "dwi2mask dwi.mif mask.mif",
        "dwidenoise dwi.mif clean.mif -mask mask.mif",
        "dwi2tensor clean.mif tensor.mif -mask mask.mif",
        "tensor2metric tensor.mif -fa fa.mif",
        "mrthreshold fa.mif seeds.mif -abs 0.2",
        "dwi2response tournier clean.mif response.txt -mask mask.mif",
        "dwi2fod csd clean.mif response.txt fod.mif -mask mask.mif -lmax 6",
        "tckgen fod.mif tracks.tck -algorithm iFOD2 -seed_image seeds.mif -mask mask.mif -step 1 -angle 30 "
        f"-select 0 -seeds {seeds}",
    )
    convert = ["mrconvert", str(dwi), "dwi.mif", "-fslgrad", f"{stem}.bvec", f"{stem}.bval"]
    return [[*step, "-nthreads", THREADS, "-quiet"] for step in (convert, *map(str.split, steps))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true", help="a smaller scan and a hundredth of the seeds")
    parser.add_argument("--no-peer", action="store_true", help="leave out MRtrix3")
    parser.add_argument(
        "--no-tenfold", action="store_true", help="leave out the run with ten times the seeds"
    )
    options = parser.parse_args()
    bids = options.data.resolve() / "scans"
    person, seeds = ("uih1", 2_000) if options.quick else ("philips32", 200_000)
    runs = {"first run, which compiles": seeds, "later run": seeds}
    if not options.no_tenfold:
        runs["ten times the seeds"] = 10 * seeds
    rows = {}
    with tempfile.TemporaryDirectory() as name:
        for number, (label, count) in enumerate(runs.items()):
            command = [Path(sys.executable).with_name("brainbraid"), bids, f"out{number}", "participant"]
            command += ["--participant-label", person, "--nprocs", THREADS, "--seeds", str(count), "--quiet"]
            rows[f"brainbraid, nine networks: {label}"] = measure([command], Path(name))
        peer = None
        if shutil.which("tckgen") and not options.no_peer:
            dwi = bids / f"sub-{person}" / "dwi" / f"sub-{person}_dwi.nii.gz"
            peer = rows["MRtrix3, one tractogram"] = measure(mrtrix_chain(dwi, seeds), Path(name))
    print(f"sub-{person}, {seeds:,} seeds, {THREADS} threads\n")
    print("| | Wall (s) | CPU (s) | Peak memory (GB) | Share of MRtrix3's time |\n" + "| --- " * 5 + "|")
    for label, (wall, cpu, peak) in rows.items():
        print(
            f"| {label} | {wall:.0f} | {cpu:.0f} | {peak:.2f} | {f'{wall / peer[0]:.2f}' if peer else ''} |"
        )
    if not peer:
        print("\nMRtrix3 is absent or was left out.")


if __name__ == "__main__":
    main()
