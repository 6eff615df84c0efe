"""Every problem of a cohort that shows in its names, headers, sidecars and tables. No voxel is read."""

from brainbraid.pipeline.check.cohort import Findings, check, check_tables
from brainbraid.pipeline.check.scans import Problem, check_acquisition

__all__ = ["Findings", "Problem", "check", "check_acquisition", "check_tables"]
