"""The ``participant`` command on a real 1 mm T1w, beside the stock ANTs chain.

That is N4, SyN and three-class Atropos at their defaults. ANTs is given our brain mask, and makes no labels,
thickness or pictures.
"""

import os
from collections.abc import Iterator

from benchmarks import ants
from benchmarks.growth._anatomical_scans import add_scan, real_t1w, resampled_t1w
from benchmarks.timing import Bench, Versus, brainbraid
from brainbraid.workflows import atlas
from brainbraid.workflows.images import load_image
from brainbraid.workflows.scans import ANATOMY_FILES


def rows(bench: Bench) -> Iterator[Versus]:
    bids = bench.scratch / "bids"
    image = resampled_t1w(bench.data, 3) if bench.quick else load_image(real_t1w(bench.data), None)
    t1w = add_scan(bids, "anat/sub-1_T1w", image)
    uncompiled = os.environ | {"NUMBA_CACHE_DIR": str(bench.scratch / "numba")}
    first, later = (
        brainbraid(bids, bench.scratch / out, "participant", "--quiet", env=uncompiled)
        for out in ("first", "later")
    )
    theirs, agreement = None, ""
    if ants.installed():
        mask, tissues = (
            bench.scratch / f"later/sub-1/anat/sub-1_{ANATOMY_FILES[name]}" for name in ("mask", "tissues")
        )
        inputs = {"t1w": load_image(t1w), "mask": load_image(mask), "moving": atlas.template()}
        for name, given in inputs.items():
            given.save(bench.scratch / f"{name}.nii")
        theirs = ants.segment(bench.scratch)
        own, other = (
            load_image(tissues).data[..., 2] > 0.5,
            load_image(bench.scratch / "classes.nii").data == 3,
        )
        agreement = f"White matter: Dice {2 * (own & other).sum() / (own.sum() + other.sum()):.2f}"
    job, peer = f"T1w of {image.spacing.max():.0f} mm to tissues and labels", "ANTs N4, SyN and Atropos"
    yield Versus(job, later, peer, theirs, agreement)
    yield Versus(f"{job}, first run, which compiles", first, peer, theirs)
