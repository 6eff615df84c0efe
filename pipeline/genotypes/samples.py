"""Which sample of a genotype file is which participant."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from brainbraid.pipeline.errors import DataError
from brainbraid.workflows.messages import some

ID_COLUMNS = ("genetic_id", "iid")
"""Columns of the participants table that hold the sample's id. The first is the one that BIDS names."""


def sample_ids(people: pd.DataFrame) -> pd.Series:
    """Return, by participant, the id to look for: their own, unless the table has a column for it."""
    labels = people.index.get_level_values(0)
    column = next((name for name in ID_COLUMNS if name in people and people[name].notna().any()), None)
    ids = people[column].to_numpy() if column else labels.str.removeprefix("sub-")
    return pd.Series(ids, labels, object).dropna().groupby(level=0).first()


def match_samples(samples: pd.DataFrame, wanted: pd.Series, path: Path) -> pd.Series:
    """Return, by participant, their line among ``samples``.

    One way of spelling ids holds for the whole file: the plainest of those that match the most people.
    """
    own = samples["iid"]
    spellings = [own, samples["fid"] + "_" + own, own.str.partition("_")[2], own.map(_undoubled)]
    ways: list[Callable[[str], str]] = [lambda text: text.removeprefix("sub-"), _as_bids_label]
    found, keys = max(
        ((names.map(way), wanted.map(way)) for way in ways for names in spellings),
        key=lambda pair: pair[1].isin(pair[0][pair[0] != ""]).sum(),
    )
    keys = keys[keys.isin(found[found != ""])]
    if keys.empty:
        raise DataError(
            f"No sample of {path} is a participant: it has {some(own, 3)}, and the participants table has "
            f"{some(wanted, 3)}. Use the same ids, or give the samples' ids in a column {ID_COLUMNS[0]}."
        )
    found = found[found.isin(keys)]
    if len(twice := found[found.duplicated()]):
        lines = found.index[found == twice.iloc[0]] + 1
        raise DataError(
            f"{path}: samples {some(lines)} are all {keys.index[keys == twice.iloc[0]][0]}. Keep one, or "
            f"name the right one as FID_IID in a column {ID_COLUMNS[0]} of the participants table."
        )
    if len(shared := keys[keys.duplicated(keep=False)].sort_values()):
        raise DataError(
            f"{some(shared.index[shared == shared.iloc[0]])} have the same sample in {path}. Mend their ids, "
            "or if they are one person, make them its sessions."
        )
    return keys.map(pd.Series(found.index, found.to_numpy())).astype(int)


def _as_bids_label(text: str) -> str:
    """A BIDS label has only letters and digits, so 002_S_0295 becomes sub-002S0295."""
    return re.sub(r"^sub-|[\W_]", "", text.casefold())


def _undoubled(text: str) -> str:
    """PLINK writes FID_IID into a VCF, and the two are often the same."""
    half = text[: len(text) // 2]
    return half if text == f"{half}_{half}" else text
