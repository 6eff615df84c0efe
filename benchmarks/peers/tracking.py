"""Kept steps per second of each tracker, beside MRtrix3, dipy and cuslines.

All take 1 mm steps from seeds where FA is 0.2 or more, keep streamlines of 10 to 250 mm, and use numba's
number of threads. The peers track on our fibre ODFs with a 30 degree limit. Fitting, compiling and
loading are left out for all. Our times include filling a 113 x 113 matrix.
"""

import argparse
import importlib.util
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel as nib
import numba
import numpy as np
from dipy.core.geometry import cart2sphere
from dipy.data import small_sphere
from dipy.reconst.shm import real_sh_tournier
from dipy.tracking.stopping_criterion import BinaryStoppingCriterion
from dipy.tracking.tracker import probabilistic_tracking

from brainbraid.workflows.atlas import REGIONS, template_labels
from brainbraid.workflows.diffusion.gradients import axes_of, read_gradients
from brainbraid.workflows.diffusion.masking import brain_mask
from brainbraid.workflows.diffusion.tracking.edges import EdgeCounter, Parcellation
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.networks import trace_network
from brainbraid.workflows.diffusion.tracking.settings import TRACKERS, TrackingSettings
from brainbraid.workflows.diffusion.tracking.shells import harmonics
from brainbraid.workflows.images import Image, load_image

PROBABILISTIC = ("pico", "ballstick")


def timed(function: Callable):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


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


def ours(name: str, models: LocalModels, counters: dict, folder: Path) -> tuple[float, int, float, float]:
    """Seconds to fit what is not yet fitted, kept steps, and seconds to trace without and with a file."""
    module = importlib.import_module(f"brainbraid.workflows.diffusion.tracking.trackers.{name}")
    tracker, fitting = timed(partial(module.prepare, models))
    network, tracing = timed(partial(trace_network, tracker, models, counters))
    _, writing = timed(partial(trace_network, tracker, models, counters, folder / "ours.tck"))
    return fitting, network.steps, tracing, writing


def mrtrix(dwi: Image, models: LocalModels, seeds: int, folder: Path) -> dict[str, tuple[int, float]]:
    order, vertices = models.finest_order, small_sphere.vertices
    theirs = real_sh_tournier(order, *cart2sphere(*vertices.T)[1:], legacy=False)[0]
    convert = np.linalg.lstsq(theirs, harmonics(order, vertices))[0]
    fa = models.tensors.fa
    images = {"fod": models.odfs(order).coefficients @ convert.T, "seeds": fa >= 0.2, "mask": fa >= 0}
    for name, values in images.items():
        dwi.like(models.on_grid(values)).save(folder / f"{name}.nii")
    dwi.save(folder / "dwi.nii")
    np.savetxt(folder / "grad.txt", np.column_stack([models.gradients.bvecs, models.gradients.bvals]))
    sources = {"Tensor_Det": "dwi.nii -grad grad.txt -cutoff 0.2", "SD_STREAM": "fod.nii", "iFOD1": "fod.nii"}
    results = {}
    for algorithm, source in sources.items():
        command = (
            f"tckgen {source} peer.tck -algorithm {algorithm} -seed_image seeds.nii -mask mask.nii -step 1 "
            "-angle 30 -minlength 10 -maxlength 250 -select 0 -force -quiet "
            f"-nthreads {numba.get_num_threads()}"
        )
        loading, whole = (
            timed(partial(subprocess.run, [*command.split(), "-seeds", str(count)], cwd=folder, check=True))[
                1
            ]
            for count in (1, seeds)
        )
        lines = nib.streamlines.load(folder / "peer.tck").streamlines
        results[f"MRtrix3 {algorithm}"] = lines.total_nb_rows - len(lines), whole - loading
    return results


def python_peers(dwi: Image, models: LocalModels, seeds: int) -> dict[str, tuple[int, float]]:
    """dipy and cuslines, on amplitudes tabulated along the voxel axes."""
    order, axes, rng = models.finest_order, axes_of(dwi.affine), np.random.default_rng(0)
    fibrous = models.on_grid(models.tensors.fa) >= 0.2
    voxels = np.argwhere(fibrous)[np.sort(rng.integers(fibrous.sum(), size=seeds))]
    positions = voxels + rng.uniform(-0.5, 0.5, voxels.shape)

    def amplitudes(directions, dtype):
        basis = harmonics(order, directions @ axes.T).astype(dtype)
        return models.on_grid(np.maximum(models.odfs(order).coefficients @ basis.T, 0))

    def kept(lines):
        return sum(len(line) - 1 for line in lines if 11 <= len(line) <= 251)

    trace = partial(
        probabilistic_tracking,
        positions * dwi.spacing,
        BinaryStoppingCriterion(fibrous.astype(float)),
        np.diag([*dwi.spacing, 1]),
        seed_directions=models.on_grid(models.tensors.principal)[tuple(voxels.T)] @ axes,
        sphere=small_sphere,
        step_size=1,
        max_angle=30,
        min_len=10,
        max_len=250,
        nbr_threads=numba.get_num_threads(),
        random_seed=1,
    )
    table = amplitudes(small_sphere.vertices, np.float64)
    results = {"dipy probabilistic": timed(lambda: kept(trace(sf=table)))}
    if importlib.util.find_spec("cuslines"):
        from cuslines.numba import CPUProbDirectionGetter, CPUTracker

        # It steps in voxels, so each vertex stands for the world direction of that step.
        table = amplitudes(small_sphere.vertices * dwi.spacing, np.float32)
        peer = CPUTracker(
            CPUProbDirectionGetter(),
            table,
            fibrous,
            0.5,
            small_sphere.vertices,
            small_sphere.edges,
            sphere_symm=True,
            max_angle=np.radians(30),
            step_size=1 / dwi.spacing.mean(),
        ).seed_propagator

        def trace_all(batches):
            steps = 0
            for batch in batches:
                peer.propagate(batch)
                steps += int((peer.sline_lens[(peer.sline_lens >= 11) & (peer.sline_lens <= 251)] - 1).sum())
            return steps

        trace_all([positions[:10]])
        results["cuslines, CPU"] = timed(partial(trace_all, np.array_split(positions, seeds // 10_000 + 1)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true", help="a smaller scan and a tenth of the seeds")
    options = parser.parse_args()
    small = options.data / "scans/sub-uih1/dwi/sub-uih1_dwi"
    stem = small if options.quick else options.data / "scans/sub-philips32/dwi/sub-philips32_dwi"
    seeds = 20_000 if options.quick else 200_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, models, counters = load(small, 200)
        for tracker in TRACKERS:  # compile
            ours(tracker, models, counters, folder)
        dwi, models, counters = load(stem, seeds)
        rows = {tracker: ours(tracker, models, counters, folder) for tracker in TRACKERS}
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        peers = mrtrix(dwi, models, seeds // 4, folder) if shutil.which("tckgen") else {}
    peers |= python_peers(dwi, models, seeds // 4)

    rates = {peer: steps / seconds for peer, (steps, seconds) in peers.items()}
    deterministic = {
        peer: rates[peer] for peer in ("MRtrix3 Tensor_Det", "MRtrix3 SD_STREAM") if peer in rates
    }
    probabilistic = {peer: rate for peer, rate in rates.items() if peer not in deterministic}
    print(f"{stem.name}, {numba.get_num_threads()} threads, {seeds:,} seeds ({seeds // 4:,} for the peers)\n")
    print(
        "| Tracker | Model, s | Tracing, s | Million kept steps/s | Over the best peer | Writing a .tck too |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for tracker, (fitting, steps, tracing, writing) in rows.items():
        rivals = {} if tracker == "hough" else probabilistic if tracker in PROBABILISTIC else deterministic
        ratios = [
            f"{steps / seconds / max(rivals.values()):.0f}x" if rivals else ""
            for seconds in (tracing, writing)
        ]
        print(
            f"| `{tracker}` | {fitting:.1f} | {tracing:.2f} | {steps / tracing / 1e6:.1f} |",
            " | ".join(ratios),
            "|",
        )
    for peer, (_, seconds) in peers.items():
        print(f"| {peer} | | {seconds:.2f} | {rates[peer] / 1e6:.2f} | | |")
    total = sum(fitting + tracing for fitting, _, tracing, _ in rows.values())
    print(f"\nAll nine with their models: {total:.1f} s, {memory:.1f} GB. A shared model counts once.")
    for absent in ("MRtrix3", "cuslines"):
        if not any(peer.startswith(absent) for peer in peers):
            print(f"{absent} is not installed.")


if __name__ == "__main__":
    main()
