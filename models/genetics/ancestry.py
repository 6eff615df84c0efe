"""Principal components of ancestry (Price et al., 2006), fitted on the people of one training set."""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from brainbraid.models.blocks import Floats
from brainbraid.models.genetics.calls import Calls, Codes, centre, passes

MARKERS = 20_000


def read_markers(calls: Calls) -> Codes:
    """Take variants at even steps through the genome, which leaves little linkage between neighbours."""
    n_variants = calls.shape[0]
    return calls[np.linspace(0, n_variants - 1, min(MARKERS, n_variants)).round().astype(np.intp)]


def ancestry_components(markers: Codes, count: int) -> Floats:
    """Return (people, up to `count`) components of the markers that pass quality control in these people."""
    values, missing = centre(markers)
    n_people = markers.shape[1]
    total, called = values.sum(axis=1), (n_people - missing.sum(axis=1)).astype(np.float32)
    kept = passes(total, called, n_people)
    count = min(count, int(kept.sum()), n_people - 1)
    if count < 1:
        return np.empty((n_people, 0))
    mean = (total[kept] / called[kept])[:, None]
    values = (values[kept] - mean) * ~missing[kept] / np.sqrt(1 - mean**2)
    axes = randomized_svd(values, count, n_iter=7, transpose=False, random_state=0)[2]
    return np.asarray(axes.T, np.float64)
