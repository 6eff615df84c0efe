"""How well each tracker finds the 27 connections of the phantom, by end points, beside MRtrix3.

The first table has the whole scan. The second has only 32 directions at b = 1000, as a clinic would.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

from brainbraid.workflows.diffusion import build_connectomes
from brainbraid.workflows.diffusion.gradients import read_gradients, write_gradients
from brainbraid.workflows.images import load_image

SEEDS = 30_000


def write_scan(phantom: Path, clinical: bool, folder: Path) -> list[Path]:
    dwi = load_image(phantom / "dwi.nii.gz")
    gradients = read_gradients(phantom / "dwi.bval", phantom / "dwi.bvec", dwi.affine, dwi.data.shape[3])
    volumes = list(range(len(gradients)))
    if clinical:
        shell = gradients.shells()[1000]
        volumes = [0, shell[0]]
        while len(volumes) < 33:  # add the direction furthest from those taken
            volumes.append(
                shell[np.abs(gradients.bvecs[shell] @ gradients.bvecs[volumes].T).max(axis=1).argmin()]
            )
    files = [folder / name for name in ("dwi.nii", "dwi.bval", "dwi.bvec")]
    dwi.like(dwi.data[..., volumes]).save(files[0])
    write_gradients(gradients[np.array(volumes)], dwi.affine, *files[1:])
    return files


def mrtrix(labels: Path, mask: Path, folder: Path) -> dict[str, np.ndarray]:
    def run(command: str) -> None:
        subprocess.run([*command.split(), "-quiet", "-force"], cwd=folder, check=True, capture_output=True)

    shutil.copyfile(labels, folder / "labels.nii.gz")
    shutil.copyfile(mask, folder / "mask.nii.gz")
    run("mrconvert dwi.nii dwi.mif -fslgrad dwi.bvec dwi.bval")
    run("dwi2response fa dwi.mif response.txt -mask mask.nii.gz")
    run("dwi2fod csd dwi.mif response.txt fod.mif -mask mask.nii.gz")
    matrices = {}
    for algorithm, source in {"Tensor_Det": "dwi.mif", "SD_STREAM": "fod.mif", "iFOD1": "fod.mif"}.items():
        run(
            f"tckgen {source} peer.tck -algorithm {algorithm} -seed_image mask.nii.gz -mask mask.nii.gz "
            f"-step 1 -angle 30 -select 0 -seeds {SEEDS}"
        )
        run("tck2connectome peer.tck labels.nii.gz peer.csv")
        matrices[f"MRtrix3 {algorithm}"] = np.loadtxt(folder / "peer.csv", delimiter=",")
    return matrices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true", help="only the first table, without MRtrix3")
    parser.add_argument("--random-seed", type=int, default=0)
    options = parser.parse_args()
    phantom = options.data / "phantom"
    labels, mask = phantom / "rois.nii.gz", phantom / "wm_mask.nii.gz"
    truth = np.loadtxt(phantom / "connectivity.csv", delimiter=",") > 0
    upper = np.triu_indices(len(truth), 1)
    truth = truth[upper]
    for clinical in (False,) if options.quick else (False, True):
        with tempfile.TemporaryDirectory() as name:
            scan = write_scan(phantom, clinical, Path(name))
            settings = {"seeds": SEEDS, "edges": "ends", "random_seed": options.random_seed}
            matrices = {
                f"`{key}`": value for key, value in build_connectomes(*scan, labels, mask, **settings).items()
            }
            if shutil.which("tckgen") and not options.quick:
                matrices |= mrtrix(labels, mask, Path(name))
        print(f"\n| Tracker | True edges of {truth.sum()} | Share of valid streamlines | Average precision |")
        print("| --- | --- | --- | --- |")
        for tracker, matrix in matrices.items():
            weights = np.asarray(matrix)[upper]
            valid, precision = weights[truth].sum() / weights.sum(), average_precision_score(truth, weights)
            print(f"| {tracker} | {np.count_nonzero(weights[truth])} | {valid:.2f} | {precision:.3f} |")
    if not shutil.which("tckgen"):
        print("\nMRtrix3 is not installed.")


if __name__ == "__main__":
    main()
