"""A usual diffusion scan beside a large one, both simulated, each with a b0 of the opposite encoding.

The usual one has 2 mm voxels and 33 volumes. The large one has 145 x 174 x 145 voxels of 1.25 mm, and 200
volumes on three shells. Seeds are the default in both, and compilation and the T1w are done beforehand.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.growth._diffusion_scans import LARGE, TINY, USUAL, Protocol, write_atlas, write_dwi, write_t1w
from benchmarks.timing import Bench, Cost, Growth, brainbraid, timed
from brainbraid.workflows.diffusion import build_connectomes, connectomes
from brainbraid.workflows.diffusion.tracking import local
from brainbraid.workflows.diffusion.tracking.settings import TRACKERS, TrackingSettings

SHARED = {
    "tensorfact": " and the tensor",
    "odffact": " and the order-4 peaks",
    "pico": " and the fibre ODFs",
    "ballstick": " and its MCMC",
}
"""A model is fitted once, and counts towards the first tracker that needs it."""


def rows(bench: Bench) -> Iterator[Growth]:
    bids, out = bench.scratch / "bids", bench.scratch / "out"
    sizes = (USUAL, LARGE)
    if bench.quick:
        sizes = Protocol("usual", 5.0, TINY.gradients), Protocol("large", 4.0, LARGE.gradients[6:56])
    seeds = 2000 if bench.quick else TrackingSettings.seeds
    work = sizes[1].samples / sizes[0].samples

    write_t1w(bids)
    costs = []
    for protocol in (TINY, *sizes):  # Each run finds the earlier scans done.
        write_dwi(bids, protocol)
        costs.append(brainbraid(bids, out, "participant", "--seeds", seeds, "--quiet"))
    yield Growth("DWI to nine networks: 2 mm, 33 volumes; 1.25 mm, 200", "command", *costs[1:], work)

    usual, large = (_inputs(out, protocol) for protocol in sizes)
    build_connectomes(*_inputs(out, TINY), seeds=100)
    small, big = _by_tracker(usual, seeds), _by_tracker(large, seeds)
    yield Growth("`build_connectomes` on those scans, corrected", "Python", small[""], big[""], work)
    for name in TRACKERS:
        yield Growth(f"Of that, `{name}`{SHARED.get(name, '')}", "Python", small[name], big[name], work)

    few, many = (
        timed(
            build_connectomes,
            *usual[:3],
            write_atlas(bench.scratch / f"{count}.nii", count),
            usual[4],
            seeds=seeds,
        )[0]
        for count in (113, 400)
    )
    yield Growth("`build_connectomes`, 2 mm: 113 regions; 400", "Python", few, many, 400 / 113)


def _inputs(out: Path, protocol: Protocol) -> list[Path]:
    """What the command wrote of a scan, as the arguments of ``build_connectomes``."""
    names = [f"desc-preproc_dwi.{end}" for end in ("nii.gz", "bval", "bvec")]
    names += ["atlas-HO113_dseg.nii.gz", "desc-brain_mask.nii.gz"]
    return [out / f"sub-01/dwi/sub-01_acq-{protocol.name}_{name}" for name in names]


def _by_tracker(inputs: list[Path], seeds: int) -> dict[str, Cost]:
    """The cost of one call of ``build_connectomes``, under the empty name, and of each tracker in it."""
    seconds: dict[str, float] = defaultdict(float)
    current = next(iter(TRACKERS))

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal current
            current = arguments[0] if isinstance(arguments[0], str) else current
            cost, result = timed(function, *arguments)
            seconds[current] += cost.seconds
            return result

        return call

    with (
        patch.object(local, "fit_tensors", clocked(local.fit_tensors)),
        patch.object(connectomes, "prepare_tracker", clocked(connectomes.prepare_tracker)),
        patch.object(connectomes, "trace_network", clocked(connectomes.trace_network)),
    ):
        whole, _ = timed(build_connectomes, *inputs, seeds=seeds)
    return {"": whole} | {name: Cost(spent) for name, spent in seconds.items()}
