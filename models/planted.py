"""Two-class cohorts with a planted truth, for trying the sparse models. Classes alternate, 0 then 1."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Floats, Ints

INFORMATIVE_NETWORKS = ("net2", "net6")


def planted_networks(
    n_people: int, *, n_edges: int = 6328, n_planted: int = 10, effect: float = 0.7, seed: int = 0
) -> tuple[pd.DataFrame, Ints]:
    """Nine networks in different units. In two, the first edges differ by `effect` deviations."""
    rng, y = np.random.default_rng(seed), np.arange(n_people) % 2
    networks = {f"net{m}": rng.standard_normal((n_people, n_edges)) for m in range(9)}
    for name in INFORMATIVE_NETWORKS:
        networks[name][:, :n_planted] += effect * y[:, None]
    return _frame({name: values * 10.0 ** (m % 3) for m, (name, values) in enumerate(networks.items())}), y


def planted_sources(
    n_people: int,
    *,
    n_signal: int = 2,
    n_noise: int = 1,
    n_features: int = 30,
    n_planted: int = 4,
    effect: float = 0.6,
    complete: float = 1.0,
    seed: int = 0,
) -> tuple[pd.DataFrame, Ints]:
    """Sources on the same features. In `signal0`, `signal1`... the first features differ by `effect`.

    All but the share `complete` of the people lack a random set of sources, never all of them.
    """
    rng, y = np.random.default_rng(seed), np.arange(n_people) % 2
    names = [f"signal{m}" for m in range(n_signal)] + [f"noise{m}" for m in range(n_noise)]
    values = rng.standard_normal((len(names), n_people, n_features))
    values[:n_signal, :, :n_planted] += effect * y[:, None]
    for person in rng.permutation(n_people)[round(complete * n_people) :]:
        values[rng.permutation(len(names))[: rng.integers(1, len(names))], person] = np.nan
    return _frame(dict(zip(names, values, strict=True))), y


def _frame(blocks: Mapping[str, Floats]) -> pd.DataFrame:
    columns = [f"{name}:f{j:04d}" for name, block in blocks.items() for j in range(block.shape[1])]
    return pd.DataFrame(np.hstack(list(blocks.values())), columns=columns)
