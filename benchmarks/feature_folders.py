"""Feature folders of random numbers, with a known difference between patients and controls."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.pipeline.features import EDGE
from brainbraid.pipeline.table_writing import write_rows, write_table
from brainbraid.workflows.atlas import REGIONS


def edges(regions: Sequence[str]) -> list[str]:
    return [EDGE.join(pair) for pair in combinations(regions, 2)]


EDGES = edges(REGIONS)


def labels(n: int) -> list[str]:
    return [f"{number:05d}" for number in range(n)]


def write_cohort(
    folder: Path,
    n: int,
    tables: Mapping[str, Sequence[str]],
    *,
    effect: float,
    seed: int = 0,
    shares: Mapping[str, float] | None = None,
) -> Path:
    """Write normal features, ten of each table shifted in patients. The 113-region networks correlate.

    ``shares`` are those of the people who have a table. With an effect, people have an age, sex and site.
    """
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    keys = pd.DataFrame({"participant_id": [f"sub-{label}" for label in labels(n)]})
    about = {
        "age": rng.normal(70, 6, n),
        "sex": rng.choice(["F", "M"], n),
        "site": rng.choice(list("ABCD"), n),
    }
    people = keys.assign(diagnosis=np.array(["CN", "AD"])[y], **about if effect else {})
    write_table(folder / "participants.tsv", people)
    common = rng.normal(size=(n, len(EDGES)))
    for name, columns in tables.items():
        rows = np.flatnonzero(rng.random(n) < shares[name]) if shares and name in shares else np.arange(n)
        values = rng.normal(size=(len(rows), len(columns)))
        if columns is EDGES:
            values += common[rows]
        values[:, :10] += effect * y[rows, None]
        cells = "\t".join(["%.7g"] * len(columns)).encode()
        lines = (cells % tuple(row.tolist()) for row in values)
        write_rows(folder / f"{name}.tsv", keys.iloc[rows], columns, lines)
    return folder
