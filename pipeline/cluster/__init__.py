"""Cohorts on Slurm: plain job arrays, with no live driver and no need of accounting."""
