"""Align simulated PET, offset by 30 mm and 15 degrees, to its T1w: error and time, beside ANTs.

Each head goes through the T1w workflow first. The error is the mean distance, over the brain's
voxels, from where the true pose puts them; of a 4D scan, the worst frame's.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from benchmarks import ants
from brainbraid.pipeline.simulate.cohort import draw_cohort
from brainbraid.pipeline.simulate.head import make_head, simulate_t1w
from brainbraid.pipeline.simulate.pet import draw_poses, simulate_pet
from brainbraid.workflows.anatomical.workflow import init_anatomical_wf
from brainbraid.workflows.images import Array, load_image
from brainbraid.workflows.nodes import run_workflow
from brainbraid.workflows.pet.frames import align_frames
from brainbraid.workflows.pet.uptake import align_to_anatomy
from brainbraid.workflows.scans import ANATOMY_FILES, Anatomy, Scan

CONTRASTS = {"FDG": (0.28, 0.14), "amyloid, negative": (1.9, 0.5), "tau, negative": (1.1, 0.7)}
"""The uptake of white matter and of the scalp, where that of the cortex is 1."""


def _ours(scan: Scan, anatomy: Anatomy, folder: Path) -> tuple[list[Array], bool]:
    frames, timing = align_frames((scan,), None, folder)
    to_pet, alignment = align_to_anatomy(frames, anatomy)
    in_order = sorted(frames, key=lambda frame: frame.path.name)
    return [frame.motion @ to_pet for frame in in_order], bool((timing + alignment).flags)


def _ants(scan: Scan, anatomy: Anatomy, folder: Path) -> tuple[list[Array], bool]:
    load_image(anatomy.t1w).save(folder / "fixed.nii")
    load_image(scan.path).save(folder / "moving.nii")
    return [ants.rigid(folder)], False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="not used: the scans are simulated")
    parser.add_argument("--quick", action="store_true")
    people = draw_cohort(1 if parser.parse_args().quick else 6, random_seed=1)
    tools = {"brainbraid": _ours} | ({"ANTs `Rigid`": _ants} if ants.installed() else {})
    results: dict[tuple[str, int, str], list[tuple[float, bool, float]]] = {}
    for person in people:
        with tempfile.TemporaryDirectory() as name:
            folder, head = Path(name), make_head(person)
            t1w = Scan(simulate_t1w(person, head).save(folder / "T1w.nii"))
            product = run_workflow(init_anatomical_wf(scans=(t1w,)), folder)["product"]
            files = {derivative.name: derivative.path for derivative in product.derivatives}
            anatomy = Anatomy(**{field: files[file] for field, file in ANATOMY_FILES.items()})
            mask = load_image(anatomy.mask)
            brain = apply_affine(mask.affine, np.argwhere(mask.data))
            for contrast, frames in ((contrast, frames) for contrast in CONTRASTS for frames in (1, 4)):
                scanned = replace(person, pet_frames=frames, label=f"{person.label} {contrast} {frames}")
                poses = draw_poses(scanned, shift=30, degrees=15)
                image, sidecar = simulate_pet(scanned, head, poses, *CONTRASTS[contrast])
                scan = Scan(image.save(folder / "pet.nii"), sidecar)
                for tool in list(tools)[: None if frames == 1 else 1]:
                    start = time.perf_counter()
                    matrices, flagged = tools[tool](scan, anatomy, folder)
                    seconds = time.perf_counter() - start
                    error = max(
                        np.linalg.norm(apply_affine(pose @ matrix, brain) - brain, axis=1).mean()
                        for pose, matrix in zip(poses, matrices, strict=True)
                    )
                    results.setdefault((contrast, frames, tool), []).append((error, flagged, seconds))

    print("| Contrast | Frames | Tool | Median error, mm | Worst error, mm | Flagged | Median seconds |")
    print("| --- " * 7 + "|")
    for (contrast, frames, tool), rows in results.items():
        errors, flags, times = np.array(rows).T
        print(
            f"| {contrast} | {frames} | {tool} | {np.median(errors):.2f} | {errors.max():.2f} "
            f"| {flags.sum():.0f} of {len(rows)} | {np.median(times):.2f} |"
        )
    if len(tools) == 1:
        print("\nANTsPy is not installed.")


if __name__ == "__main__":
    main()
