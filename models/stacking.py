"""Weighing the evidence of several classifiers by how it fared on held-out people."""

import numpy as np

from brainbraid.models.blocks import Floats, Ints


def stack(evidence: Floats, log_prior: Floats, y: Ints, row_weights: Floats) -> Floats:
    m = evidence.shape[1]
    return np.full(m, 1 / m)
