"""Who is in a study, with which label, features and confounds. Labels meet rows here and nowhere else."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Ints
from brainbraid.models.genetics import SNP
from brainbraid.pipeline.errors import DataError, UsageError
from brainbraid.pipeline.features import FeatureFolder, Genotyped, find_tables, read_features
from brainbraid.pipeline.people import level_key, levels, plain_name
from brainbraid.pipeline.study.covariates import (
    HEAD_SIZES,
    Covariate,
    find_column,
    usual_columns,
    volumes_by_head_size,
)
from brainbraid.pipeline.study.exclusions import read_exclusions
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.workflows.messages import some

log = logging.getLogger(__name__)

CONTROLS = (
    "control",
    "controls",
    "ctrl",
    "ctl",
    "cn",
    "nc",
    "hc",
    "cu",
    "healthy",
    "normal",
    "0",
    "no",
    "false",
)
SMALLEST_CLASS = 4  # of fewer, some inner training set would have none


@dataclass(frozen=True)
class Design:
    """The rows of a study. All frames share their index of participant and session."""

    target: str
    classes: list[str]
    """Of two, the second is positive."""
    y: Ints
    groups: Ints
    people: pd.DataFrame
    X: pd.DataFrame
    present: pd.DataFrame
    left_out: pd.Series
    """Why each other row of the feature folder is not in the study."""
    covariates: list[Covariate]
    """The confounds, and age, sex and site even where they are not removed."""
    confounds: list[Covariate]
    only: dict[str, list[str]]
    """The features that a measure of head size is removed from."""
    roles: dict[str, str]
    """The columns that hold ``age``, ``sex`` and ``site``."""
    recipes: dict[str, dict[str, Any]]
    notes: list[str]
    genotyped: Genotyped | None = None


def make_design(folder: Path, settings: StudySettings, work: Path | None = None) -> Design:
    scratch = work / "genotypes" if work else None
    data = read_features(folder, settings.modalities, genotypes=settings.genotypes, scratch=scratch)
    if settings.ancestry_components and not data.genotyped:
        raise UsageError("--ancestry-components needs --genotypes.")
    target = find_column(data.people, settings.target, "--target")
    present = data.present
    if settings.exclude:
        present = present & ~read_exclusions(
            settings.exclude, present, [*find_tables(folder, required=False), SNP]
        )
    classes = _classes(data.people[target][present.any(axis=1)], settings.classes)
    y = encode_classes(data.people[target], classes)
    why = np.select(
        [data.people[target].isna(), ~data.present.any(axis=1), ~present.any(axis=1), y < 0],
        [f"no {target}", "no features", "excluded by the user", "another class"],
        "",
    )
    rows = why == ""
    people, y = data.people[rows], y[rows]
    _require_people(people, target, classes, y, max(settings.folds, SMALLEST_CLASS))
    X, present, notes = _features(data, present, rows)
    genotyped = None
    if data.genotyped and SNP in present:
        genotyped = Genotyped(data.genotyped.calls, np.where(present[SNP], data.genotyped.columns[rows], -1))

    roles = usual_columns(people) | (
        {"site": find_column(people, settings.site, "--site")} if settings.site else {}
    )
    roles = {role: name for role, name in roles.items() if name != target}
    removed, only = _confounds(people, X.columns.tolist(), target, roles, settings)
    covariates = {
        name: Covariate.of(people, name, categorical=name == roles.get("site"))
        for name in dict.fromkeys([*removed, *roles.values()])
        if name in removed or name == plain_name(settings.site or "") or _readable(people, name, roles, notes)
    }
    for name in removed:
        if missing := int(people[name].isna().sum()):
            notes.append(f"{missing} rows have no {name}; its training average stands in for it.")
    return Design(
        target,
        classes,
        y,
        pd.factorize(people.index.get_level_values(0))[0],
        people,
        X,
        present,
        pd.Series(why, data.people.index)[~rows],
        list(covariates.values()),
        [covariates[name] for name in removed],
        only,
        {role: name for role, name in roles.items() if name in covariates},
        {name: recipe for name, recipe in data.recipes.items() if name in present},
        data.notes + notes,
        genotyped,
    )


def encode_classes(labels: pd.Series, classes: list[str]) -> Ints:
    """Return each row's position in ``classes``, or -1."""
    column = str(labels.name)
    codes = {level_key(name, column): code for code, name in enumerate(classes)}
    return np.array(
        [codes.get(level_key(x, column), -1) if isinstance(x, str) else -1 for x in labels], np.intp
    )


def _classes(labels: pd.Series, asked: tuple[str, ...]) -> list[str]:
    column = str(labels.name)
    found = {level_key(name, column): name for name in levels(labels).dropna().unique()}
    if not asked:
        order = sorted(found, key=lambda key: (key not in CONTROLS, key.zfill(20) if key.isdigit() else key))
        return [found[key] for key in order]
    if unknown := [name for name in asked if level_key(name, column) not in found]:
        raise UsageError(
            f"--classes {unknown[0]}: column {column!r} holds only {some(sorted(found.values()))}."
        )
    return list(dict.fromkeys(found[level_key(name, column)] for name in asked))


def _require_people(people: pd.DataFrame, target: str, classes: list[str], y: Ints, fewest: int) -> None:
    where = f"{people.attrs['origin'][target]}, column {target!r},"
    if len(classes) < 2:
        held = f"only {classes[0]!r}" if classes else "nothing"
        raise DataError(f"{where} holds {held} for the people who have features. Two classes are needed.")
    many = len(classes) > max(12, len(y) / 4)
    under_two_each = len(classes) > max(3, len(y) / 2)
    if many or under_two_each:
        raise DataError(
            f"{where} has {len(classes)} different values. brainbraid predicts classes: group them."
        )
    for code, name in enumerate(classes):
        members = people.index.get_level_values(0)[y == code].unique()
        if len(members) < fewest:
            raise DataError(
                f"{where} has {name!r} for only {len(members)} people with features ({some(members)}); "
                f"{fewest} are needed. Mend those rows, keep other classes with --classes, or lower --folds."
            )


def _features(
    data: FeatureFolder, present: pd.DataFrame, rows: Any
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Return the rows' features, blank where excluded, and without the modalities that none of them has."""
    values = data.X.to_numpy().T.compress(rows, axis=1).T
    present = present[rows]
    modality = pd.Index([name.partition(":")[0] for name in data.X.columns.tolist()])
    for name in present.columns[(present != data.present[rows]).any()]:
        values[np.ix_(~present[name], modality == name)] = np.nan
    X = pd.DataFrame(values, present.index, data.X.columns, copy=False)
    unused = present.columns[~present.any()]
    notes = [f"Nobody in the study has {name}." for name in unused]
    return X.loc[:, ~modality.isin(unused)] if notes else X, present.drop(columns=unused), notes


def _confounds(
    people: pd.DataFrame, features: list[str], target: str, roles: dict[str, str], settings: StudySettings
) -> tuple[list[str], dict[str, list[str]]]:
    if settings.confounds is None:
        sizes = [
            name for name in HEAD_SIZES if name != target and name in people and people[name].notna().any()
        ]
        only = {name: columns for name, columns in volumes_by_head_size(features, sizes).items() if columns}
        removed = [*roles.values(), *only]
    else:
        removed = list(dict.fromkeys(find_column(people, name, "--confounds") for name in settings.confounds))
        if target in removed:
            raise UsageError(f"{target} is the target, and cannot also be a confound.")
        only = volumes_by_head_size(features, [name for name in HEAD_SIZES if name in removed])
        volumes = [column for columns in only.values() for column in columns]
        only = {name: columns or volumes for name, columns in only.items() if volumes}
    if settings.combat and roles.get("site") not in removed:
        raise UsageError("--combat needs the site among the confounds. Name its column with --site.")
    if settings.site and "site" not in roles:
        raise UsageError(f"{target} is the target, and cannot also be the site.")
    return removed, only


def _readable(people: pd.DataFrame, name: str, roles: dict[str, str], notes: list[str]) -> bool:
    """Say whether a column that nobody asked for can serve the baselines; a fault in it stops nothing."""
    try:
        Covariate.of(people, name, categorical=name == roles.get("site"))
    except DataError as error:
        notes.append(f"The baselines do without {name}. {error}")
        return False
    return True
