"""Applying a study's model to a new cohort."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Bools, Floats, modality_columns
from brainbraid.models.genetics import SNP
from brainbraid.models.genetics.calls import MOST_MISSING_SNPS
from brainbraid.pipeline.atomic import claim
from brainbraid.pipeline.errors import DataError, UsageError
from brainbraid.pipeline.features import FeatureFolder, find_tables, read_features, recorded_genotypes
from brainbraid.pipeline.kinds import recipe_difference
from brainbraid.pipeline.people import key_columns
from brainbraid.pipeline.study.covariates import encode_all
from brainbraid.pipeline.study.design import encode_classes
from brainbraid.pipeline.study.report import write_validation
from brainbraid.pipeline.study.results import probability_columns
from brainbraid.pipeline.study.saved import SavedStudy, load_study
from brainbraid.pipeline.study.snp_matching import match_snps
from brainbraid.pipeline.table_writing import write_table
from brainbraid.workflows.messages import some

log = logging.getLogger(__name__)

MOST_ABSENT = 0.1
"""The share of a modality's columns that may be absent, and imputed, before the table is refused."""
_MARGIN = 0.25  # of the training range, beyond either end
_MANY_CELLS = 0.1
_CELLS_AT_ONCE = 2**25


def predict_cohort(
    study: Path,
    features: Path,
    out: Path,
    *,
    model: str | None = None,
    modalities: Sequence[str] = (),
    genotypes: Sequence[Path] = (),
) -> pd.DataFrame:
    """Write ``predictions.tsv``, with a validation report if the cohort has labels, and return the table."""
    saved, name, pipeline = load_study(study, model)
    if genotypes and not saved.genotypes:
        raise UsageError(f"The model of {study} was fitted without genotypes. Leave out --genotypes.")
    has_genotypes = bool(genotypes or (saved.genotypes and recorded_genotypes(features)))
    offered = [*find_tables(features, required=not has_genotypes), *[SNP] * has_genotypes]
    usable = list(modalities) or [modality for modality in saved.modalities if modality in offered]
    if not usable or not set(usable) <= set(saved.modalities):
        raise DataError(
            f"The model knows {some(saved.modalities, 30)}, but was given {some(usable or offered, 30)}."
        )
    data = read_features(features, usable, keep_unlisted=True, genotypes=genotypes)
    _require_alike(saved, data, study)

    known = [column for column in pipeline[0].feature_names_in_ if not column.startswith("confound:")]
    notes = list(data.notes)
    matched = match_snps(saved.genotypes, data.genotyped) if saved.genotypes and data.genotyped else None
    if matched:
        data = replace(data, X=pd.concat([data.X, matched.frame.set_axis(data.X.index)], axis=1))
        notes += matched.notes
    notes += _absences(saved, data, known, features)
    claim(out, "predictions")
    confounds = [covariate for covariate in saved.covariates if covariate.name in saved.confounds]
    X = pd.concat([data.X.reindex(columns=known), encode_all(confounds, data.people)], axis=1)
    scored = data.present.any(axis=1).to_numpy()
    if not scored.any():
        raise DataError(f"Nobody in {features} has a value in {some(usable, 30)}.")
    parts = min(scored.sum(), 1 + X.size // _CELLS_AT_ONCE)
    probabilities = np.full((len(X), len(saved.classes)), np.nan)
    probabilities[scored] = np.vstack(
        [pipeline.predict_proba(X.iloc[rows]) for rows in np.array_split(np.flatnonzero(scored), parts)]
    )

    called = pd.Series(np.array(saved.classes)[np.nan_to_num(probabilities).argmax(axis=1)]).where(scored)
    table = (
        key_columns(X.index).assign(prediction=called).join(probability_columns(probabilities, saved.classes))
    )
    table["flags"] = _flags(saved, data, X)
    write_table(out / "predictions.tsv", table)
    if matched:
        write_table(out / "snps.tsv", matched.table)
    else:
        (out / "snps.tsv").unlink(missing_ok=True)
    for note in notes[len(data.notes) :]:
        log.warning(note)
    log.info("Wrote %s: %d rows, %d flagged", out / "predictions.tsv", len(table), table["flags"].count())
    y = encode_classes(data.people.get(saved.target, pd.Series(None, X.index, object)), saved.classes)
    write_validation(out, saved, name, data, np.where(scored, y, -1), probabilities, table["flags"], notes)
    return table


def _require_alike(saved: SavedStudy, data: FeatureFolder, study: Path) -> None:
    for modality, recipe in data.recipes.items():
        if difference := recipe_difference(recipe, saved.recipes.get(modality, recipe)):
            raise DataError(
                f"{modality} was made differently from the study's ({difference}). Make it again with "
                f"`--like {study}`, or leave it out with --modalities."
            )


def _absences(saved: SavedStudy, data: FeatureFolder, known: list[str], features: Path) -> list[str]:
    """Say what the whole cohort lacks, and refuse a table that lacks too many columns."""
    notes, given = [], set(data.X.columns)
    for modality, columns in modality_columns(known).items():
        absent = [column.partition(":")[2] for column in columns if column not in given]
        if modality not in data.present:
            notes.append(f"The cohort has no {modality}; people are scored on their other modalities.")
        elif len(absent) > MOST_ABSENT * len(columns):
            raise DataError(
                f"{modality} in {features} lacks {len(absent)} of the model's {len(columns)} columns: "
                f"{some(absent)}. Give them the same names, or leave it out with --modalities."
            )
        elif absent:
            notes.append(f"{modality} lacks the columns {some(absent)}; their training averages stand in.")
        if modality in saved.recipes and modality in data.present and modality not in data.recipes:
            notes.append(
                f"Nothing says how {modality} was made, so it cannot be checked against the study's."
            )
    notes += [
        f"The participants table has no {name}; its training average stands in."
        for name in saved.confounds
        if name not in data.people
    ]
    return notes


def _flags(saved: SavedStudy, data: FeatureFolder, X: pd.DataFrame) -> pd.Series:
    """Say, for each row, how it differs from those that the model was trained on."""
    flags = {"no features": ~data.present.any(axis=1)}
    for covariate in saved.covariates:
        try:
            values = covariate.encode(data.people)
        except DataError:  # only of one that the model does not use
            continue
        missing = values.isna().all(axis=1)
        if covariate.name in saved.confounds:
            flags[f"no {covariate.name}"] = missing
        if covariate.levels:
            flags[f"unseen {covariate.name}"] = ~missing & (values.sum(axis=1) == 0)
        else:
            inside = values.iloc[:, 0].between(np.float32(covariate.low), np.float32(covariate.high))
            flags[f"{covariate.name} out of range"] = ~missing & ~inside
    for modality, columns in modality_columns(saved.ranges).items():
        if modality in data.present:
            cells = X[columns].to_numpy()
            flags[f"{modality} out of range"] = _out_of_range(cells, [saved.ranges[c] for c in columns])
            flags[f"{modality} partly imputed"] = data.present[modality] & np.isnan(cells).any(axis=1)
    if data.genotyped:
        gaps = X.loc[:, X.columns.str.startswith(f"{SNP}:")].isna().mean(axis=1)
        flags[f"{SNP} partly imputed"] = data.present[SNP] & (gaps > MOST_MISSING_SNPS)
    raised = pd.DataFrame(flags)
    return pd.Series(["; ".join(raised.columns[row]) or None for row in raised.to_numpy()], dtype=object)


def _out_of_range(cells: Floats, ranges: Sequence[Sequence[float]]) -> Bools:
    """The rows with many cells outside the training range, or with one far outside."""
    low, high = np.array(ranges).T
    margin = _MARGIN * (high - low)
    outside = (cells < low - margin) | (cells > high + margin)
    far = (cells < low - 20 * margin) | (cells > high + 20 * margin)
    # In a sparse table, such as a network, nearly everyone has some rare feature far above the others'.
    rare = (low == 0) & (np.mean(low == 0) > 0.5)
    found: Bools = (outside.mean(axis=1) > _MANY_CELLS) | (far & (margin > 0) & ~rare).any(axis=1)
    return found
