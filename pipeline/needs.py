"""The time and memory that work will take, estimated from the sizes of its inputs.

Each kind of scan has its rates in ``KINDS``. Those of recon-all and the study are rough.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from brainbraid.pipeline.discovery import Acquisition
from brainbraid.pipeline.kinds import KINDS
from brainbraid.workflows.scans import Scan, ScanError

PROCESS_GB = 0.6
"""A worker with its libraries loaded."""
_COMPILING_SECONDS = 90
_SECONDS_PER_MILLION_SEEDS = 60
_RECON_ALL_HOURS, _RECON_ALL_GB = 10, 16


@dataclass(frozen=True)
class Need:
    seconds: float = 0
    """On one core."""
    gigabytes: float = 0

    def __add__(self, then: Need) -> Need:
        """One piece of work after another."""
        return Need(self.seconds + then.seconds, max(self.gigabytes, then.gigabytes))


def person_need(found: Sequence[Acquisition], diffusion: Any, recon_all: bool = False) -> Need:
    """Estimate for one person's scans, from their headers and the diffusion settings."""
    need = Need(_COMPILING_SECONDS, PROCESS_GB)
    for acquisition in found:
        millions = sum(map(_values, acquisition.scans)) / 1e6
        kind = KINDS[acquisition.kind]
        (seconds, seconds_each), (gigabytes, gigabytes_each) = kind.seconds, kind.gigabytes
        need += Need(seconds + seconds_each * millions, PROCESS_GB + gigabytes + gigabytes_each * millions)
        if acquisition.kind == "dwi":
            seeds = diffusion.seeds * len(diffusion.trackers) + 20 * (diffusion.hough_seeds or 0)
            need += Need(_SECONDS_PER_MILLION_SEEDS * seeds / 1e6)
        if acquisition.kind == "T1w" and recon_all:
            need += Need(_RECON_ALL_HOURS * 3600, _RECON_ALL_GB)
    return need


def group_need(visits: int) -> Need:
    return Need(30 + 0.05 * visits, 1 + visits / 2000)


def fit_gigabytes(values: int) -> float:
    """Estimate for one worker of a study whose table has this many cells."""
    return PROCESS_GB + 24 * values / 2**30


def study_need(visits: int, features: int, fits: int) -> Need:
    """Estimate for a study with one worker. A fit is one model on one outer fold, with its tuning."""
    values = visits * features
    return Need(60 + fits * (10 + 1.5 * values / 1e6), 2 * fit_gigabytes(values))


def _values(scan: Scan) -> int:
    from brainbraid.workflows.images import read_header

    try:
        return math.prod(read_header(scan.path).shape)
    except ScanError, OSError:
        return 0
