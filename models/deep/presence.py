"""Keeping a network from learning the label from who has which modality.

Who was given a test often follows from their diagnosis, and a network sees a missing branch at once. So in
training its logits get an offset that already says all that the pattern of modalities does, and there is
nothing left to gain from the pattern. Predictions leave the offset out.
"""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from brainbraid.models.blocks import Bools, Floats, Ints
from brainbraid.models.folds import Training

_COMMON = 10  # rows with a pattern, for it to get a term of its own beside those of its modalities
_TELLING = 0.3  # difference between two classes in the share who have a modality
_UNSEEN = 0.05  # expected rows of a class, under which a pattern is taken to rule it out
_NEVER = -40.0  # the log probability then. Adam follows the faintest gradient, so it must leave none.


def presence_offsets(present: Bools, y: Ints, usable: Bools, log_prior: Floats) -> Floats:
    """(rows, classes) log probabilities given the pattern alone, less `log_prior`, from the usable rows."""
    patterns, pattern, counts = np.unique(present[usable], axis=0, return_inverse=True, return_counts=True)
    classes, sizes = np.unique(y[usable], return_counts=True)
    log_p = np.full((len(y), len(log_prior)), _NEVER)
    log_p[:, classes] = np.log(sizes / sizes.sum())
    if len(patterns) > 1 and len(classes) > 1:
        terms = np.hstack([patterns, np.eye(len(patterns))[:, counts >= _COMMON]])
        cells, weights = np.unique(np.column_stack([pattern, y[usable]]), axis=0, return_counts=True)
        # Hardly any penalty: whatever it held back, the network would go on to learn.
        model = LogisticRegression(alpha=1e-3, solver="newton-cholesky", tol=1e-6)
        with threadpool_limits(1):
            model.fit(terms[cells[:, 0]], cells[:, 1], sample_weight=weights)
        fitted = model.predict_proba(terms)
        possible = fitted * counts[:, None] > _UNSEEN
        possible[cells[:, 0], np.searchsorted(classes, cells[:, 1])] = True
        log_p[np.ix_(np.flatnonzero(usable), classes)] = np.log(
            fitted, out=np.full_like(fitted, _NEVER), where=possible
        )[pattern]
    log_p -= log_prior
    return log_p


def with_reduced_copies(data: Training) -> Training:
    """Add a copy, without it, of each row that has a modality whose presence tells much about the label.

    An offset that gives a row's label away leaves nothing to learn from it. If only patients had PET, it is
    their copies without PET that can be compared with the controls.
    """
    blocks = data.blocks
    shares = [blocks.present[data.y == code].mean(axis=0) for code in np.unique(data.y)]
    telling = np.ptp(shares, axis=0) > _TELLING
    copied = np.flatnonzero(blocks.present[:, telling].any(axis=1) & blocks.present[:, ~telling].any(axis=1))
    if not len(copied):
        return data
    rows = np.append(np.arange(len(blocks)), copied)
    longer = blocks.take(rows)
    longer.present[len(blocks) :, telling] = False
    longer.matrix[len(blocks) :, np.repeat(telling, blocks.widths)] = 0
    return replace(data, blocks=longer, y=data.y[rows], groups=data.groups[rows])
