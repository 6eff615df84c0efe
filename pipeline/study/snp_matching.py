"""A saved model's SNPs, and reading them from a new cohort's genotypes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from brainbraid.models.genetics import alleles
from brainbraid.models.genetics.calls import MISSING, frequencies, one_hot, swap
from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.features import Genotyped
from brainbraid.workflows.cohort.snps import ChosenSnps
from brainbraid.workflows.messages import some

MOST_UNUSABLE = 0.5
"""The share of a model's SNPs that may be imputed before the genotypes are refused."""
_LANDMARKS = 1000
_MOVED = 0.2  # a few rsIDs move between releases of one build; between builds nearly all do
_AT_ONCE = 2**17


@dataclass(frozen=True)
class Matched:
    frame: pd.DataFrame
    """The ``snp`` columns, row by row."""
    table: pd.DataFrame
    """What became of each of the model's SNPs."""
    notes: list[str]


def describe_snps(genotyped: Genotyped, chosen: ChosenSnps) -> dict[str, Any]:
    """Return what a saved model keeps: places, alleles and the study's frequencies, and nobody's calls."""
    calls = genotyped.calls
    people, first = np.unique(genotyped.columns, return_index=True)
    table = chosen.table.assign(frequency=frequencies(chosen.codes[:, first[people >= 0]]).round(2))
    spread = np.unique(np.linspace(0, calls.shape[0] - 1, _LANDMARKS).astype(np.intp))
    named = pd.concat([table, calls.describe(spread)])
    named = named[named["id"].str.fullmatch(r"rs\d+")]
    return {
        "snps": table.drop(columns=["id", "statistic", "effect"]).to_dict("list"),
        "landmarks": {row.id: [row.chromosome, row.position] for row in named.itertuples()},
    }


def match_snps(saved: dict[str, Any], genotyped: Genotyped) -> Matched:
    calls, wanted = genotyped.calls, pd.DataFrame(saved["snps"])
    _require_build(saved["landmarks"], genotyped)
    found = alleles.match_alleles(
        wanted, calls.describe(np.flatnonzero(np.isin(calls.positions, wanted["position"])))
    )
    usable = (found["variant"] >= 0).to_numpy()
    counts = "; ".join(f"{count} {status}" for status, count in found["status"].value_counts().items())
    if 1 - usable.mean() > MOST_UNUSABLE:
        raise DataError(
            f"{some(calls.paths)}: only {usable.sum()} of the model's {len(wanted)} SNPs can be used "
            f"({counts}). Impute the genotypes on the study's genome build, or predict without them."
        )
    codes = np.full((len(wanted), calls.shape[1]), MISSING, np.int8)
    codes[usable] = swap(calls[found["variant"].to_numpy()[usable]], found["swap"].to_numpy()[usable])
    table = wanted.rename(columns={"name": "snp", "frequency": "frequency_in_study"})
    table = table.assign(frequency_here=frequencies(codes), status=found["status"])
    rows = np.where(genotyped.columns >= 0, codes[:, genotyped.columns], np.int8(MISSING))

    notes = []
    if not found["status"].isin([alleles.SAME, alleles.SWAPPED]).all():
        notes.append(f"The model's SNPs: {counts}. See snps.tsv.")
    if not usable.all():
        notes.append(f"Their training averages stand in for {some(wanted['name'][~usable])}.")
    return Matched(one_hot(rows, wanted), table, notes)


def _require_build(landmarks: dict[str, list[int]], genotyped: Genotyped) -> None:
    calls = genotyped.calls
    places: dict[str, list[int]] = {}
    for start in range(0, calls.shape[0], _AT_ONCE):
        variants = np.arange(start, min(start + _AT_ONCE, calls.shape[0]))
        places |= {
            name: [int(calls.chromosomes[start + j]), int(calls.positions[start + j])]
            for j, name in enumerate(calls.ids(variants))
            if name in landmarks
        }
    moved = [name for name, place in places.items() if place != landmarks[name]]
    if len(moved) > _MOVED * len(places):
        here, there = (":".join(map(str, own[moved[0]])) for own in (places, landmarks))
        raise DataError(
            f"{some(calls.paths)} is on another genome build than the study: {len(moved)} of {len(places)} "
            f"shared rsIDs have moved, such as {moved[0]} from {there} to {here}. Lift it over."
        )
