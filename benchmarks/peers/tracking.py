"""Each tracker's tracing beside the fastest peer of its kind, on a real scan.

All take 1 mm steps from seeds where FA is 0.2 or more, and keep streamlines of 10 to 250 mm. Fitting,
compiling and loading are left out for all. A peer is run on fewer seeds, and its time is scaled to as many
kept steps as ours made. ``hough`` has no peer. MRtrix3's SD_STREAM and iFOD1 and dipy's probabilistic
tracker are slower than the peers here. Tensor_Det refits a tensor at each step, and cuslines draws from our
fibre ODFs.
"""

import importlib.util
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numba
import numpy as np
from dipy.data import small_sphere

from benchmarks.timing import Bench, Cost, Versus, measure, timed
from brainbraid.workflows.atlas import REGIONS, template_labels
from brainbraid.workflows.diffusion.gradients import axes_of, read_gradients
from brainbraid.workflows.diffusion.masking import brain_mask
from brainbraid.workflows.diffusion.tracking.edges import EdgeCounter, Parcellation
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.networks import prepare_tracker, trace_network
from brainbraid.workflows.diffusion.tracking.settings import TRACKERS, TrackingSettings
from brainbraid.workflows.diffusion.tracking.shells import harmonics
from brainbraid.workflows.images import Array, Image, load_image

PROBABILISTIC = ("pico", "ballstick")


def rows(bench: Bench) -> Iterator[Versus]:
    person, seeds = ("uih1", 8_000) if bench.quick else ("philips32", 200_000)
    dwi, models, counters = load(bench.data / f"scans/sub-{person}/dwi/sub-{person}_dwi", seeds)
    deterministic = tensor_det(dwi, models, seeds // 4, bench.scratch) if shutil.which("tckgen") else None
    probabilistic = cuslines(dwi, models, seeds // 4) if importlib.util.find_spec("cuslines") else None
    for name in (name for name in TRACKERS if name != "hough"):
        tracker = prepare_tracker(name, models)
        trace_network(replace(tracker, seeds=100), models, counters)
        if name in PROBABILISTIC:
            peer, rate, tractogram = "cuslines, on the CPU", probabilistic, None
            differences = "It returns streamlines; ours fills a matrix"
        else:
            peer, rate, tractogram = "MRtrix3 `Tensor_Det`", deterministic, bench.scratch / "ours.tck"
            differences = "Both write a .tck; ours fills a matrix too"
        cost, network = timed(trace_network, tracker, models, counters, tractogram)
        job = f"Tracing by `{name}`, {network.steps / 1e6:.1f} million steps"
        yield Versus(job, cost, peer, Cost(network.steps / rate) if rate else None, differences)


def load(stem: Path, seeds: int) -> tuple[Image, LocalModels, dict[str, EdgeCounter]]:
    """The scan cut to its brain, its models, and the atlas shifted onto it, which is enough for timing."""
    dwi = load_image(Path(f"{stem}.nii.gz"))
    gradients = read_gradients(f"{stem}.bval", f"{stem}.bvec", dwi.affine, dwi.data.shape[3])
    reference = dwi.data[..., gradients.reference].mean(axis=-1)
    mask = brain_mask(dwi.like(dwi.data[..., gradients.directed].mean(axis=-1))) & (reference > 0)
    box = dwi.box_around(mask, 4)
    dwi, mask = dwi.crop(box), mask[box]
    labels = template_labels("HO113")
    here, there = (
        nib.affines.apply_affine(image.affine, np.argwhere(image.data).mean(axis=0))
        for image in (dwi.like(mask), labels)
    )
    shift = nib.affines.from_matvec(np.eye(3), here - there)
    regions = Parcellation(Image(labels.data, shift @ labels.affine), dict(enumerate(REGIONS, 1)))
    settings = TrackingSettings(seeds=seeds)
    return (
        dwi,
        LocalModels(dwi, gradients, mask, settings),
        {"": EdgeCounter(regions, dwi.like(mask), settings)},
    )


def tensor_det(dwi: Image, models: LocalModels, seeds: int, folder: Path) -> float:
    """Its kept steps a second."""
    fa = models.tensors.fa
    for name, values in {"seeds": fa >= 0.2, "mask": fa >= 0}.items():
        dwi.like(models.on_grid(values)).save(folder / f"{name}.nii")
    dwi.save(folder / "dwi.nii")
    np.savetxt(folder / "grad.txt", np.column_stack([models.gradients.bvecs, models.gradients.bvals]))
    command = (
        "tckgen dwi.nii peer.tck -grad grad.txt -cutoff 0.2 -algorithm Tensor_Det -seed_image seeds.nii "
        "-mask mask.nii -step 1 -angle 30 -minlength 10 -maxlength 250 -select 0 -force -quiet "
        f"-nthreads {numba.get_num_threads()}"
    )
    loading, whole = (measure(*command.split(), "-seeds", count, cwd=folder) for count in (1, seeds))
    lines = nib.streamlines.load(folder / "peer.tck").streamlines
    return float(lines.total_nb_rows - len(lines)) / (whole.seconds - loading.seconds)


def cuslines(dwi: Image, models: LocalModels, seeds: int) -> float:
    """Its kept steps a second, on tabulated amplitudes of our fibre ODFs."""
    from cuslines.numba import CPUProbDirectionGetter, CPUTracker

    order, rng = models.finest_order, np.random.default_rng(0)
    fibrous = models.on_grid(models.tensors.fa) >= 0.2
    voxels = np.argwhere(fibrous)[np.sort(rng.integers(fibrous.sum(), size=seeds))]
    positions = voxels + rng.uniform(-0.5, 0.5, voxels.shape)
    # It steps in voxels, so each vertex stands for the world direction of that step.
    basis = harmonics(order, small_sphere.vertices * dwi.spacing @ axes_of(dwi.affine).T).astype(np.float32)
    peer = CPUTracker(
        CPUProbDirectionGetter(),
        models.on_grid(np.maximum(models.odfs(order).coefficients @ basis.T, 0)),
        fibrous,
        0.5,
        small_sphere.vertices,
        small_sphere.edges,
        sphere_symm=True,
        max_angle=np.radians(30),
        step_size=1 / dwi.spacing.mean(),
    ).seed_propagator

    def trace(batch: Array) -> int:
        peer.propagate(batch)
        return int((peer.sline_lens[(peer.sline_lens >= 11) & (peer.sline_lens <= 251)] - 1).sum())

    trace(positions[:10])
    cost, steps = timed(sum, map(trace, np.array_split(positions, seeds // 10_000 + 1)))
    return steps / cost.seconds
