"""The default model: an ensemble that is weighed anew for each pattern of modalities."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd

from brainbraid.models.base import ClassWeight, FusionClassifier, Settings, check_positive
from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.ensemble import (
    WIDE,
    Narrowed,
    columns_of,
    find_ensemble,
    member_weights,
    weigh,
)
from brainbraid.models.folds import Fold, Training, evidence_of
from brainbraid.models.registry import estimator_class
from brainbraid.models.stability import INNER_SUBSAMPLES, StabilitySelection
from brainbraid.models.subsets import among, positions, presence, restrict, restrict_training


@dataclass(eq=False, repr=False)
class AutoFusion(FusionClassifier):
    """A weighted sum of the evidence of per-modality learners and of fusion models.

    Each modality has a ridge and a lasso model, fitted on the people who have it. A wide modality gives
    those its stable features, and has a third model on all of its features, so the weights decide whether
    selection helps. Ridge and lasso on all modalities join them, and `DiscriminativeFusion` where modalities
    share their features. A member's evidence is its logit less that of the class shares it was trained on,
    so the mere absence of a modality says nothing.

    Members are tuned and weighed on inner folds, with selection refitted in each. Every pattern of
    modalities gets weights of its own (see `stacking.stack`), from the held-out evidence of the members
    that it can feed. That calibrates it, whether or not anyone in training had just that pattern.

    Parameters
    ----------
    n_features, n_subsamples : int
        Those of `StabilitySelection`. A modality with more features than `n_features` is wide.
    ensemble : dict, optional
        The members, their settings and their held-out evidence. By default `fit` finds them.
    stable : list of str, optional
        The columns that selection keeps. By default `fit` selects them.

    Attributes
    ----------
    member_weights_ : pandas.Series
        Each member's weight for someone who has every modality.
    """

    selects_features = True

    n_features: int = 200
    n_subsamples: int = 1000
    _: KW_ONLY
    ensemble: dict[str, Any] | None = None
    stable: Sequence[str] | None = None
    class_weight: ClassWeight = None
    device: str = "auto"
    random_state: int | None = 0

    def _tunable(self) -> list[str]:
        return ["ensemble"]

    def _check_settings(self) -> None:
        check_positive(self, "n_features", "n_subsamples", whole=True)

    def _tune(self, folds: Iterable[Fold]) -> tuple[Settings, list[Floats]]:
        narrowed = list(map(self._narrow, folds))
        ensemble = find_ensemble(narrowed)
        evidence = weigh(ensemble, ensemble["evidence"], ensemble["present"]).sum(axis=1)
        parts = np.split(evidence, np.cumsum([len(own.fold.test) for own in narrowed])[:-1])
        logits = [part + own.fold.train.log_prior for part, own in zip(parts, narrowed, strict=True)]
        return {"ensemble": ensemble}, logits

    def _narrow(self, fold: Fold) -> Narrowed:
        subsamples = min(INNER_SUBSAMPLES, self.n_subsamples)
        return Narrowed.of(fold, fold.stable or self._select(fold.train, subsamples))

    def _fit(self, data: Training) -> None:
        ensemble = self.settings_["ensemble"]
        stable = among(data.blocks.columns, self.stable or self._select(data, self.n_subsamples))
        self.members_: list[dict[str, Any] | None] = []
        for member in ensemble["members"]:
            columns = columns_of(member, data.blocks.columns if member["model"] == WIDE else stable)
            own = restrict_training(data, columns)
            if own is None:
                self.members_.append(None)
                continue
            model = estimator_class(member["model"])()._fit_at(member["settings"], own)
            importances = model._importances(own)
            self.members_.append(
                {
                    "model": model,
                    "columns": columns,
                    "log_prior": own.known_log_prior,
                    "importances": importances,
                }
            )
        everything = np.ones(len(ensemble["modalities"]), bool)
        names = [f"{member['model']}({', '.join(member['modalities'])})" for member in ensemble["members"]]
        self.member_weights_ = pd.Series(member_weights(ensemble, everything), names, np.float64, "weight")

    def _logits(self, blocks: Blocks) -> Floats:
        ensemble = self.settings_["ensemble"]
        evidence = weigh(ensemble, self._evidence(blocks), presence(blocks, ensemble["modalities"]))
        logits: Floats = evidence.sum(axis=1) + self.log_prior_
        return logits

    def _evidence(self, blocks: Blocks) -> Floats:
        """(rows, members, classes), and zero where a row has none of a member's modalities."""
        evidence = np.zeros((len(blocks), len(self.members_), len(self.log_prior_)))
        for index, fitted in enumerate(self.members_):
            own = fitted and restrict(blocks, fitted["columns"])
            if fitted and own and len(rows := np.flatnonzero(own.has_any)):
                model = fitted["model"]
                logits = model._calibrate(model._logits(own.take(rows)))
                evidence[rows, index] = evidence_of(logits, fitted["log_prior"])
        return evidence

    def _importances(self, data: Training) -> Floats:
        """A member's share is its weight times the spread of its held-out evidence."""
        place = positions(data.blocks.columns)
        spreads = np.sqrt((self.settings_["ensemble"]["evidence"] ** 2).sum(axis=(0, 2)))
        importances = np.zeros(len(place))
        for fitted, share in zip(self.members_, self.member_weights_.to_numpy() * spreads, strict=True):
            if fitted and fitted["importances"].any():
                where = [place[name] for names in fitted["columns"].values() for name in names]
                importances[where] += share * fitted["importances"] / fitted["importances"].sum()
        return importances

    def _select(self, data: Training, n_subsamples: int) -> list[str]:
        blocks = data.blocks
        names = list(positions(blocks.columns))
        if max(blocks.widths) <= self.n_features:
            return names
        values = np.where(np.repeat(blocks.present, blocks.widths, axis=1), blocks.matrix, np.nan)
        selector = StabilitySelection(
            n_subsamples, n_features=self.n_features, score_all=False, random_state=data.seed
        )
        return list(
            selector.fit(pd.DataFrame(values, columns=names), data.y, data.groups).get_feature_names_out()
        )
