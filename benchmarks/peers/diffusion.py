"""The whole participant command on one real diffusion scan, beside MRtrix3's chain for one tractogram."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Bench, Cost, Versus, brainbraid, measure
from brainbraid.pipeline.resources import granted_cores

CHAIN = (
    "dwi2mask dwi.mif mask.mif",
    "dwidenoise dwi.mif clean.mif -mask mask.mif",
    "dwi2tensor clean.mif tensor.mif -mask mask.mif",
    "tensor2metric tensor.mif -fa fa.mif",
    "mrthreshold fa.mif seeds.mif -abs 0.2",
    "dwi2response tournier clean.mif response.txt -mask mask.mif",
    "dwi2fod csd clean.mif response.txt fod.mif -mask mask.mif -lmax 6",
    "tckgen fod.mif tracks.tck -algorithm iFOD2 -seed_image seeds.mif -mask mask.mif -step 1 -angle 30 "
    "-select 0 -seeds {seeds}",
)


def rows(bench: Bench) -> Iterator[Versus]:
    bids = bench.data / "scans"
    person, seeds = ("uih1", 2_000) if bench.quick else ("philips32", 200_000)
    options = ["--participant-label", person, "--seeds", seeds, "--quiet"]
    fresh = os.environ | {"NUMBA_CACHE_DIR": str(bench.scratch / "compiled")}
    first, later = (brainbraid(bids, bench.scratch / out, "participant", *options, env=fresh) for out in "ab")
    stem = bids / f"sub-{person}/dwi/sub-{person}_dwi"
    theirs = mrtrix(stem, seeds, bench.scratch) if shutil.which("tckgen") else None
    job, peer = f"DWI of 33 volumes to networks, {seeds:,} seeds", "MRtrix3, to one iFOD2 tractogram"
    yield Versus(
        job, later, peer, theirs, "Ours also corrects motion, places the atlas and runs nine trackers"
    )
    yield Versus("The same on the first run, which compiles", first, peer, theirs)


def mrtrix(stem: Path, seeds: int, folder: Path) -> Cost:
    convert = ["mrconvert", f"{stem}.nii.gz", "dwi.mif", "-fslgrad", f"{stem}.bvec", f"{stem}.bval"]
    steps = [convert, *(step.format(seeds=seeds).split() for step in CHAIN)]
    costs = [measure(*step, "-nthreads", granted_cores(), "-quiet", cwd=folder) for step in steps]
    return Cost.of_steps(costs)
