"""One real head at 1.5 mm and at 0.7 mm, with noise added; and a user's atlas of 40 regions and of 400.

Compilation is done beforehand. The atlas is carried onto a simulated 2 mm diffusion scan, with one tracker.
"""

from collections.abc import Iterator

from benchmarks.growth._anatomical_scans import add_scan, resampled_t1w
from benchmarks.growth._diffusion_scans import TINY, USUAL, write_atlas, write_dwi, write_t1w
from benchmarks.timing import Bench, Growth, brainbraid, timed
from brainbraid.workflows.anatomical.workflow import init_anatomical_wf
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.scans import Scan


def rows(bench: Bench) -> Iterator[Growth]:
    yield _atlases(bench)
    yield from _resolutions(bench)


def _atlases(bench: Bench) -> Growth:
    bids = bench.scratch / "bids"
    write_t1w(bids)
    write_dwi(bids, TINY if bench.quick else USUAL)
    command = (bids, bench.scratch / "out", "participant", "--quiet", "--trackers", "tensorsl")
    brainbraid(*command)
    few, many = (
        brainbraid(*command, "--atlas", write_atlas(bench.scratch / f"atlas-Own{count}_dseg.nii.gz", count))
        for count in (40, 400)
    )
    return Growth("DWI to a network on a user's atlas: 40 regions; 400", "command", few, many, 10)


def _resolutions(bench: Bench) -> Iterator[Growth]:
    coarse, fine = (2.5, 2.0) if bench.quick else (1.5, 0.7)
    job, work = f"T1w to labels and measures: {coarse} mm; {fine} mm", (coarse / fine) ** 3
    folders = [bench.scratch / f"{spacing}" for spacing in (coarse, fine)]
    scans = [
        Scan(add_scan(folder / "bids", "anat/sub-1_T1w", resampled_t1w(bench.data, spacing)))
        for folder, spacing in zip(folders, (coarse, fine), strict=True)
    ]
    small, large = (brainbraid(own / "bids", own / "out", "participant", "--quiet") for own in folders)
    yield Growth(job, "command", small, large, work)
    _, small, large = (  # The first imports torch and loads the template.
        timed(run_workflow, init_anatomical_wf(scans=(scan,)), bench.scratch / f"work{number}")[0]
        for number, scan in enumerate((scans[0], *scans))
    )
    yield Growth(job, "Python", small, large, work)
