"""The synthetic cohorts of Wang 2020, as frames of ``modality:feature`` columns with their labels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import expit

from brainbraid.models.blocks import Floats, Ints

Cohort = tuple[pd.DataFrame, Ints]


def bottleneck_cohort(
    *, per_class: int = 500, useful: int = 20, extra: int = 5, noise: float = 1.0, seed: int = 0
) -> Cohort:
    """Section 5.2.1: two noisy, distorted views of the same Gaussian classes, with irrelevant extra features.

    The variance of a view's noise is `noise` times its largest absolute value. The extra features fall into
    two clusters of their own; we assign those at random, so that they say nothing about the class.
    """
    rng = np.random.default_rng(seed)
    n = 2 * per_class
    y = rng.permutation(n) % 2
    signal = rng.standard_normal((n, useful)) + (y[:, None] - 0.5)
    views = []
    for view, cluster in enumerate((n // 3, n // 6)):
        centres = np.where(rng.permutation(n) < cluster, 1.0, -1.0)
        source = np.hstack([signal, rng.standard_normal((n, extra)) + centres[:, None]])
        clean = np.tanh(np.tanh(source)) + 0.1 if view == 0 else expit(source) - 0.5
        views.append(clean + np.sqrt(noise * np.abs(clean).max()) * rng.standard_normal(clean.shape))
    return as_modalities(views), y


def distillation_cohort(*, per_class: int = 400, n_classes: int = 2, seed: int = 0) -> Cohort:
    """Section 6.2.1, setting 1: two independent modalities, labelled by a random ReLU network.

    Everyone is complete; see `hide_modalities`.
    """
    rng = np.random.default_rng(seed)
    n = 6 * per_class * n_classes
    views = [rng.normal(centre, 1, (n, 32)) for centre in (1, -1)]
    logits = sum(_random_logits(view, 64, n_classes, rng) for view in views)
    return _balance(views, np.asarray(logits), per_class, rng)


def five_modality_cohort(*, per_class: int = 1000, n_classes: int = 5, seed: int = 0) -> Cohort:
    """Section 6.2.1, setting 3. m3 is a mixture of m1, m4 one of half of m2, and m5 matters little."""
    rng = np.random.default_rng(seed)
    n = 6 * per_class * n_classes
    first, second, fifth = (rng.normal(centre, 1, (n, 32)) for centre in (1, -1, 0))
    third, fourth = first @ rng.standard_normal((32, 32)), second[:, :16] @ rng.standard_normal((16, 32))
    sources = (first, 64), (second, 64), (fifth[:, :16], 32)
    logits = sum(_random_logits(view, hidden, n_classes, rng) for view, hidden in sources)
    return _balance([first, second, third, fourth, fifth], np.asarray(logits), per_class, rng)


def factor_cohort(
    *, n: int = 600, widths: Sequence[int] = (40, 60), curved: bool = True, noise: float = 0.7, seed: int = 0
) -> Cohort:
    """Modalities that share six factors, with a label that is a quadratic or a linear function of them.

    This one is ours, not the paper's. Feature j < 6 of each modality measures factor j alone, which makes
    those the planted cross-modal pairs. Half of the other features mix the shared factors with four that
    belong to their modality, and the rest are noise.
    """
    rng = np.random.default_rng(seed)
    shared = rng.standard_normal((n, 6))
    score = shared[:, 0] + (shared[:, 1] * shared[:, 2] + shared[:, 3] ** 2 - 1 if curved else shared[:, 1])
    views = []
    for width in widths:
        loadings = rng.standard_normal((10, width)) / np.sqrt(10) * (np.arange(width) % 2)
        loadings[:, :6] = np.eye(10, 6)
        factors = np.hstack([shared, rng.standard_normal((n, 4))])
        views.append(factors @ loadings + noise * rng.standard_normal((n, width)))
    return as_modalities(views), (score > np.median(score)).astype(np.intp)


def hide_modalities(
    X: pd.DataFrame, complete: float, choices: Sequence[Sequence[str]], seed: int = 0
) -> pd.DataFrame:
    """Leave a share of the rows complete. The others, in equal parts, lose the modalities of one choice."""
    order = np.random.default_rng(seed).permutation(len(X))
    hidden = X.copy()
    for rows, names in zip(
        np.array_split(order[round(complete * len(X)) :], len(choices)), choices, strict=True
    ):
        hidden.iloc[rows, X.columns.str.startswith(tuple(f"{name}:" for name in names))] = np.nan
    return hidden


def as_modalities(views: Sequence[Floats]) -> pd.DataFrame:
    """A frame of the views, named m1, m2 and so on."""
    names = [f"m{m}:f{j}" for m, view in enumerate(views, start=1) for j in range(view.shape[1])]
    return pd.DataFrame(np.hstack(views), columns=names)


def _random_logits(view: Floats, hidden: int, n_classes: int, rng: np.random.Generator) -> Floats:
    for _ in range(2):
        view = np.maximum(view @ rng.standard_normal((view.shape[1], hidden)), 0)
    return view @ rng.standard_normal((hidden, n_classes))


def _balance(views: Sequence[Floats], logits: Floats, per_class: int, rng: np.random.Generator) -> Cohort:
    """Label by the largest logit and keep equal classes.

    The paper does not centre the logits, but without that some classes practically never occur.
    """
    y = (logits - logits.mean(axis=0)).argmax(axis=1)
    chosen = [rng.choice(np.flatnonzero(y == k), per_class, replace=False) for k in range(logits.shape[1])]
    rows = rng.permutation(np.concatenate(chosen))
    return as_modalities([view[rows] for view in views]), y[rows]
