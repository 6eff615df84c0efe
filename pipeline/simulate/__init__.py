"""A small BIDS cohort with known effects, made from the template."""

from brainbraid.pipeline.simulate.dataset import simulate

__all__ = ["simulate"]
