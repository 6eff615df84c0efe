"""A simulated cohort that suits every model."""

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Ints
from brainbraid.models.planted import planted_sources

FACTORS = 5


def correlated_sources(
    n_people: int, *, n_features: int = 100, n_classes: int = 2, seed: int = 0
) -> tuple[pd.DataFrame, Ints]:
    """Three modalities on the same features, of which 30% of the people lack one or two.

    In two, each class but the first is shifted in ten features. A few factors run through all features, as
    head size and age do: independent features would flatter any solver.
    """
    X, _ = planted_sources(n_people, n_features=n_features, effect=0, complete=0.7, seed=seed)
    y, truth = np.arange(n_people) % n_classes, np.random.default_rng(0)
    loadings = 0.4 * truth.standard_normal((FACTORS, X.shape[1]))
    shifts = np.zeros((n_classes, 3, n_features))
    for own in shifts[1:]:
        own[:2, truth.choice(n_features, 10, replace=False)] = 0.3
    factors = np.random.default_rng([seed, 1]).standard_normal((n_people, FACTORS))
    return X + factors @ loadings + shifts.reshape(n_classes, -1)[y], y
