"""Age, sex, site and the like: which a study takes, and their columns of numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from brainbraid.pipeline.errors import DataError, UsageError
from brainbraid.pipeline.people import level_key, levels, numbers, plain_name
from brainbraid.workflows.messages import some

USUAL = ("age", "sex", "site")
HEAD_SIZES = ("head_size", "etiv", "icv")
_SYNONYMS = {"sex": "gender", "site": "site_id"}
_VOLUME = re.compile(r"vol(ume)?s?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Covariate:
    """A column of the participants table, and what the study saw of it."""

    name: str
    levels: list[str] = field(default_factory=list)
    """Empty for a number."""
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, people: pd.DataFrame, name: str, *, categorical: bool = False) -> Covariate:
        if people[name].isna().all():
            raise DataError(
                f"{people.attrs['origin'][name]}, column {name!r}, is empty for everyone studied."
            )
        categorical |= name in ("sex", "site", *_SYNONYMS.values())
        values = None if categorical else numbers(people, name)
        if values is not None:
            return cls(name, low=float(values.min()), high=float(values.max()))
        found = sorted(levels(people[name]).dropna().unique())
        if len(found) > max(10, people[name].count() / 2):
            raise DataError(
                f"{people.attrs['origin'][name]}, column {name!r}, has {len(found)} different texts "
                f"({some(found, 3)}): too many to remove as a confound. Give --confounds without it."
            )
        return cls(name, found)

    def encode(self, people: pd.DataFrame, prefix: str = "confound") -> pd.DataFrame:
        """Return one column for a number and one per level otherwise; an unknown level is all zeros."""
        column = f"{prefix}:{self.name}"
        text = people.get(self.name, pd.Series(None, people.index, object))
        if not self.levels:
            values = numbers(people, self.name) if text.notna().any() else text
            if values is None:
                raise DataError(f"Column {self.name!r} holds text ({some(text.dropna(), 3)}), not numbers.")
            return pd.DataFrame({column: values}, dtype=np.float32)
        keys = text.map(lambda cell: level_key(cell, self.name), na_action="ignore")
        matches = {f"{column}={level}": keys == level_key(level, self.name) for level in self.levels}
        return pd.DataFrame(matches, dtype=np.float32).where(text.notna(), axis=0)


def encode_all(
    covariates: Sequence[Covariate], people: pd.DataFrame, prefix: str = "confound"
) -> pd.DataFrame:
    return pd.concat([people[[]], *(covariate.encode(people, prefix) for covariate in covariates)], axis=1)


def find_column(people: pd.DataFrame, name: str, option: str) -> str:
    """Return the column that a user means."""
    if plain_name(name) not in people:
        raise UsageError(
            f"{option} {name}: the participants table has no such column. It has: {some(people.columns, 40)}."
        )
    return plain_name(name)


def usual_columns(people: pd.DataFrame) -> dict[str, str]:
    """Return the columns that hold age, sex and site, as far as they exist and are not empty."""
    filled = people.columns[people.notna().any()]
    names = {role: [name for name in (role, _SYNONYMS.get(role, role)) if name in filled] for role in USUAL}
    return {role: found[0] for role, found in names.items() if found}


def volumes_by_head_size(features: Sequence[str], head_sizes: Sequence[str]) -> dict[str, list[str]]:
    """Share out the features that scale with the head among the measures of its size.

    FreeSurfer's measures take FreeSurfer's intracranial volume where there is a choice.
    """
    shared: dict[str, list[str]] = {name: [] for name in head_sizes}
    for column in features if head_sizes else ():
        if column.startswith("freesurfer:") and not column.lower().endswith("thickness"):
            shared["etiv" if "etiv" in shared else head_sizes[0]].append(column)
        elif _VOLUME.search(column):
            shared[head_sizes[0]].append(column)
    return shared
