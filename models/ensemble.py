"""The members of `AutoFusion`: tuning them on inner folds, and weighing them for a pattern of modalities.

An ensemble is plain data, so that it can be saved: its ``members`` and ``modalities``, and for the held-out
rows of the inner folds their ``evidence`` (rows, members, classes), modalities ``present`` and class ``y``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from brainbraid.models.base import expand
from brainbraid.models.blocks import Bools, Floats, same_featured
from brainbraid.models.calibration import best_calibrated
from brainbraid.models.dual_ridge import DualRidge
from brainbraid.models.folds import Fold, evidence_of
from brainbraid.models.registry import estimator_class
from brainbraid.models.stacking import stack
from brainbraid.models.subsets import (
    Columns,
    among,
    presence,
    restrict,
    restrict_fold,
)

Member = dict[str, Any]  # "model", "modalities" and, once tuned, "settings"

WIDE = "DualRidge"
WIDE_CANDIDATES = expand(DualRidge().default_grid())


@dataclass(frozen=True)
class Narrowed:
    """All that the members need of a fold, whose wide modalities are too large to keep."""

    fold: Fold  # with only its stable columns
    wide_scores: dict[str, Floats]  # the held-out scores of each wide modality on all of its features

    @classmethod
    def of(cls, fold: Fold, stable: Sequence[str]) -> Self:
        kept = among(fold.train.blocks.columns, stable)
        scores = {
            name: DualRidge()._grid_logits(WIDE_CANDIDATES, [own])[0]
            for name, columns in fold.train.blocks.columns.items()
            if len(kept[name]) < len(columns) and (own := restrict_fold(fold, {name: columns}))
        }
        train = replace(fold.train, blocks=restrict(fold.train.blocks, kept))
        return cls(replace(fold, train=train, test=restrict(fold.test, kept)), scores)


def find_ensemble(folds: Sequence[Narrowed]) -> dict[str, Any]:
    """Tune every member, and gather its evidence on the held-out rows of all folds."""
    narrow = [own.fold for own in folds]
    wide = list(dict.fromkeys(name for own in folds for name in own.wide_scores))
    modalities = sorted({name for fold in narrow for name in fold.train.blocks.columns})

    members, evidence = [], []
    for member in _members(modalities, wide, narrow[0].train.blocks.columns):
        restricted = {
            k: restrict_fold(fold, columns_of(member, fold.train.blocks.columns))
            for k, fold in enumerate(narrow)
        }
        usable = {k: fold for k, fold in restricted.items() if fold}
        if member["model"] == WIDE:
            name = member["modalities"][0]
            usable = {k: fold for k, fold in usable.items() if name in folds[k].wide_scores}
        if not sum(len(fold.test) for fold in usable.values()):
            continue
        if member["model"] == WIDE:
            scores = [folds[k].wide_scores[name] for k in usable]
            settings, logits = best_calibrated(WIDE_CANDIDATES, scores, list(usable.values()))
        else:
            model = estimator_class(member["model"])()
            settings, logits = model._search(model.default_grid(), list(usable.values()))
        parts = [np.zeros((len(fold.test), fold.train.n_classes)) for fold in narrow]
        for (k, fold), own_logits in zip(usable.items(), logits, strict=True):
            parts[k][fold.scored] = evidence_of(own_logits, fold.train.known_log_prior)
        members.append(member | {"settings": settings})
        evidence.append(np.concatenate(parts))
    y = np.concatenate([fold.y_test for fold in narrow])
    n_classes = narrow[0].train.n_classes
    return {
        "members": members,
        "modalities": modalities,
        "evidence": np.stack(evidence, axis=1) if evidence else np.zeros((len(y), 0, n_classes)),
        "present": np.concatenate([presence(fold.test, modalities) for fold in narrow]),
        "y": y,
    }


def _members(modalities: list[str], wide: list[str], columns: Columns) -> list[Member]:
    pairs = [(model, [name]) for name in modalities for model in ("Ridge", "Lasso")]
    pairs += [(WIDE, [name]) for name in wide]
    if len(modalities) > 1:
        pairs += [("Ridge", modalities), ("Lasso", modalities)]
    pairs += [("DiscriminativeFusion", family) for family in same_featured(columns) if len(family) > 1]
    return [{"model": model, "modalities": names} for model, names in pairs]


def member_weights(ensemble: Mapping[str, Any], pattern: Bools) -> Floats:
    """The weight of each member for people who have just these modalities."""
    have = {name for name, present in zip(ensemble["modalities"], pattern, strict=True) if present}
    fed = np.array([have.issuperset(member["modalities"]) for member in ensemble["members"]], bool)
    weights = np.zeros(len(fed))
    if fed.any():
        # People who lack part of the pattern still show what the rest is worth, but count for less.
        likeness = ensemble["present"][:, pattern].mean(axis=1) ** 2
        counts = np.bincount(ensemble["y"], minlength=ensemble["evidence"].shape[2]) + 0.5
        weights[fed] = stack(
            ensemble["evidence"][:, fed], np.log(counts / counts.sum()), ensemble["y"], likeness
        )
    return weights


def weigh(ensemble: Mapping[str, Any], evidence: Floats, present: Bools) -> Floats:
    """Each row's evidence times the weights of its pattern."""
    patterns, which = np.unique(present, axis=0, return_inverse=True)
    weights = np.array([member_weights(ensemble, pattern) for pattern in patterns]).reshape(
        len(patterns), evidence.shape[1]
    )
    weighted: Floats = evidence * weights[which.ravel(), :, None]
    return weighted


def columns_of(member: Member, columns: Columns) -> dict[str, list[str]]:
    return {name: list(columns[name]) for name in member["modalities"] if name in columns}
