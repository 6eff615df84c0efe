"""A static PET beside a dynamic one of high resolution, both simulated, on a 1 mm T1w done beforehand.

The static one has 3 mm voxels. The dynamic one has the HRRT's 256 x 256 x 207 voxels of 1.22 mm and 16 frames
of five minutes, of which the last six count. The work is that of the frames that count.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.growth._anatomical_scans import add_scan
from benchmarks.timing import Bench, Growth, brainbraid, timed
from brainbraid.pipeline.simulate.cohort import draw_cohort
from brainbraid.pipeline.simulate.head import grid, make_head, random_pose, simulate_t1w
from brainbraid.pipeline.simulate.pet import draw_poses, simulate_pet
from brainbraid.workflows.diffusion.series import write_series
from brainbraid.workflows.images import Array, Image, read_header
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.pet.settings import PetSettings
from brainbraid.workflows.pet.workflow import init_pet_wf
from brainbraid.workflows.registration import Transform, resample
from brainbraid.workflows.registration.grids import reimage
from brainbraid.workflows.scans import ANATOMY_FILES, Anatomy, Scan

JOB = "PET to ratios: static, 3 mm; 16 frames, 1.2 mm"


def rows(bench: Bench) -> Iterator[Growth]:
    bids, out = bench.scratch / "bids", bench.scratch / "out"
    person = replace(draw_cohort(1, 0)[0], pet_frames=1)
    head = make_head(person)
    add_scan(bids, "anat/sub-1_T1w", reimage(simulate_t1w(person, head), np.full(3, 2 if bench.quick else 1)))
    brainbraid(bids, out, "participant", "--quiet")

    image, sidecar = simulate_pet(person, head, draw_poses(person))
    static = Scan(add_scan(bids, "pet/sub-1_trc-static_pet", image, sidecar), sidecar)
    small = brainbraid(bids, out, "participant", "--quiet")
    dynamic = write_dynamic(
        static.path.with_name("sub-1_trc-dynamic_pet.nii.gz"), image, 4 if bench.quick else 1.22
    )
    large = brainbraid(bids, out, "participant", "--quiet")
    work = 6 * float(np.prod(read_header(dynamic.path).shape[:3])) / image.data.size
    yield Growth(JOB, "command", small, large, work)

    anatomy = Anatomy(**{field: out / f"sub-1/anat/sub-1_{name}" for field, name in ANATOMY_FILES.items()})
    costs = [
        timed(
            run_workflow,
            init_pet_wf(scans=(scan,), tracer="fdg", anatomy=anatomy, settings=PetSettings()),
            bench.scratch / f"work{number}",
        )[0]
        for number, scan in enumerate((static, static, dynamic))  # The first loads the compiled code.
    ]
    yield Growth(JOB, "Python", costs[1], costs[2], work)


def write_dynamic(path: Path, static: Image, spacing: float, frames: int = 16) -> Scan:
    """Image a static scan again in short and noisy frames, with the head about 2 mm off in each."""
    voxels = grid(spacing, (312.3, 312.3, 252.5))
    top = 4.0 * static.data.max()

    def frame(number: int) -> Array:
        rng = np.random.default_rng(number)
        signal = resample(static, voxels, Transform(random_pose(rng, 1.5, 1))).data
        return np.asarray(signal * (1 + 0.4 * rng.standard_normal(signal.shape, np.float32)))

    sidecar = {"FrameTimesStart": list(range(0, 300 * frames, 300)), "FrameDuration": [300] * frames}
    path.with_name(path.name.replace(".nii.gz", ".json")).write_text(json.dumps(sidecar))
    return Scan(write_series(path, voxels, frames, frame, top), sidecar)
