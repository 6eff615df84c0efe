"""Time the built-in T1w path against the stock ANTs chain, each in a fresh process."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def ours(t1w: Path, folder: Path) -> None:
    from brainbraid.workflows.anatomical.workflow import init_anatomical_wf
    from brainbraid.workflows.nodes import run_workflow
    from brainbraid.workflows.scans import Scan

    run_workflow(init_anatomical_wf(scans=(Scan(t1w),)), folder)


def stock_ants(t1w: Path, folder: Path) -> None:
    """N4, SyN and three-class Atropos at their defaults. The brain mask is given, and not timed."""
    import ants

    image = ants.n4_bias_field_correction(ants.image_read(str(t1w)))
    mask = ants.image_read(str(folder / "mask.nii"))
    template = ants.image_read(str(folder / "template.nii"))
    ants.registration(image * mask, template, "SyN", outprefix=str(folder / "syn"))
    ants.atropos(a=image, x=mask, i="kmeans[3]", m="[0.2,1x1x1]", c="[5,0]")


def timed(chain: str, t1w: Path, folder: Path) -> tuple[float, float, float]:
    """Give the wall seconds, CPU seconds and peak GB of one chain, with an empty compiler cache."""
    call = f"from benchmarks.anatomical import *; {chain}(*map(Path, sys.argv[1:]))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "numba")}
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", call, str(t1w), str(folder)], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{chain} failed on {t1w}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--quick", action="store_true", help="use a 2 mm scan")
    arguments = parser.parse_args()
    person = "sub-xa30" if arguments.quick else "sub-uih1"
    t1w = (arguments.data / "scans" / person / "anat" / f"{person}_T1w.nii.gz").resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = {"brainbraid, first scan (compiles its kernels)": timed("ours", t1w, folder)}
        (folder / "anatomical").rename(folder / "first")
        rows["brainbraid, later scans"] = timed("ours", t1w, folder)
        peer = None
        if importlib.util.find_spec("ants"):
            from brainbraid.workflows import atlas
            from brainbraid.workflows.images import load_image

            atlas.template().save(folder / "template.nii")
            load_image(next(folder.rglob("desc-brain_mask.nii.gz"))).save(folder / "mask.nii")
            peer = rows["ANTsPy N4, SyN, Atropos (no mask, labels or thickness)"] = timed(
                "stock_ants", t1w, folder
            )
    print(f"T1w of {person}, start-up included\n")
    print("| Chain | Wall (s) | CPU (s) | Peak memory (GB) | Share of ANTs' wall time |")
    print("| --- | --- | --- | --- | --- |")
    for label, (wall, cpu, memory) in rows.items():
        share = f"{wall / peer[0]:.2f}" if peer else "n/a"
        print(f"| {label} | {wall:.1f} | {cpu:.1f} | {memory:.2f} | {share} |")
    if not peer:
        print("\nantspyx is not installed, so the peer was not run.")


if __name__ == "__main__":
    main()
