"""The empirical Bayes step of parametric ComBat (Johnson, Li and Rabinovic 2007)."""

import numpy as np

from brainbraid.models.blocks import Floats

_MIN_FEATURES = 3  # to estimate a prior from


def shrink_site_effects(mean: Floats, squares: Floats, count: Floats) -> tuple[Floats, Floats]:
    """Posterior location and variance of one site, for each standardised feature.

    The arguments are each feature's mean, sum of squared deviations and number of rows at that site.
    Locations share a normal prior and variances an inverse gamma one, both matched to the moments across
    features. With too few features for a prior the estimates stand unshrunk, and a site with one row, or
    no spread, keeps the pooled variance of 1.
    """
    seen, varies = count > 0, (count > 1) & (squares > 1e-12)
    variance = np.where(varies, squares / np.maximum(count - 1, 1), 1.0)
    if seen.sum() < _MIN_FEATURES:
        return mean, variance
    centre, spread = mean[seen].mean(), mean[seen].var(ddof=1)
    pooled = varies.sum() >= _MIN_FEATURES
    if pooled:
        typical = variance[varies].mean()
        shape = 2 + typical**2 / max(variance[varies].var(ddof=1), 1e-12)
    for _ in range(200):
        location = (count * spread * mean + variance * centre) / (count * spread + variance)
        if not pooled:
            break
        previous = variance
        deviations = squares + count * (mean - location) ** 2
        variance = (typical * (shape - 1) + deviations / 2) / (count / 2 + shape - 1)
        if np.abs(variance / previous - 1).max() < 1e-8:
            break
    return location, variance
