"""Weighing the evidence of several classifiers by how it fared on held-out people."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from brainbraid.models.blocks import Floats, Ints

EVENNESS = 16.0
"""The summed concentration of the prior on the shares: the higher, the closer they stay to equal."""
USUAL_TOTAL, TOTAL_FIRMNESS = 1.25, 6.0


def stack(evidence: Floats, log_prior: Floats, y: Ints, row_weights: Floats) -> Floats:
    """The most probable positive weights of (rows, members, classes) held-out evidence.

    The logits are `log_prior` plus the weighted evidence, as in stacking (Wolpert 1992). Free weights chase
    the noise of a small cohort, and equal ones are hard to beat there, so the members' shares have a
    symmetric Dirichlet prior. The total has a loose gamma prior of its own: it is what calibrates the sum.
    """
    members = evidence.shape[1]
    targets = np.eye(evidence.shape[2])[y]

    def cost(log_weights: Floats) -> tuple[float, Floats]:
        weights = np.exp(log_weights)
        log_p = log_softmax(log_prior + weights @ evidence, axis=1)
        slopes = np.einsum("nmk,nk->m", evidence, row_weights[:, None] * (np.exp(log_p) - targets))
        shares, total = softmax(log_weights), weights.sum() / USUAL_TOTAL
        value = (
            -row_weights @ (log_p * targets).sum(axis=1)
            - EVENNESS * np.log(shares).mean()
            + TOTAL_FIRMNESS * (total - np.log(total))
        )
        prior_slopes = EVENNESS * (shares - 1 / members) + TOTAL_FIRMNESS * (total - 1) * shares
        return value, weights * slopes + prior_slopes

    start = np.full(members, np.log(USUAL_TOTAL / members))
    weights: Floats = np.exp(
        minimize(cost, start, jac=True, method="L-BFGS-B", bounds=[(-20, 3)] * members).x
    )
    return weights
