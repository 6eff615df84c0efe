"""Every problem of a cohort that shows in its names, headers, sidecars and tables. No voxel is read."""

from brainbraid.pipeline.check.cohort import Findings, check
from brainbraid.pipeline.check.scans import Problem

__all__ = ["Findings", "Problem", "check"]
