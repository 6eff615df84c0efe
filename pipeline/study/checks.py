"""Looking for the reasons why a good score may not mean what it seems to."""

import math

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from brainbraid.models.blocks import Floats
from brainbraid.models.evaluation import scores, separation
from brainbraid.models.folds import deal_people
from brainbraid.pipeline.errors import UsageError
from brainbraid.pipeline.study.covariates import Covariate
from brainbraid.pipeline.study.design import Design
from brainbraid.pipeline.study.plan import CONFOUNDS_ALONE, PATTERN_ALONE
from brainbraid.pipeline.study.prose import listed
from brainbraid.workflows.messages import some

DETERMINES = 0.95
"""The AUC from which one confound is the label in all but name."""
DISGUISE = 0.98
"""The AUC from which one feature is suspect."""
_NOTABLE_AUC, _NOTABLE_SHARE, _ALPHA = 0.6, 0.05, 0.01
_CELLS_AT_ONCE = 2**22


def covariate_aucs(design: Design) -> dict[str, float]:
    """Return the cross-validated AUC of each covariate alone."""
    fold = deal_people(design.y, design.groups, 4, 0)
    aucs = {}
    for covariate in design.covariates:
        values = _standardised(covariate, design)
        held_out = cross_val_predict(
            LogisticRegression(alpha=0.1), values, design.y, cv=PredefinedSplit(fold), method="predict_proba"
        )
        aucs[covariate.name] = scores(design.y, held_out[None], fold[None])["auc"]
    return aucs


def refuse_to_erase(design: Design, aucs: dict[str, float]) -> None:
    """Stop if a confound that nobody named nearly determines the label."""
    for covariate in design.confounds:
        if aucs[covariate.name] >= DETERMINES:
            others = [own.name for own in design.confounds if aucs[own.name] < DETERMINES]
            raise UsageError(
                f"{covariate.name} nearly determines {design.target} (AUC {aucs[covariate.name]:.2f}), "
                "so removing it as a confound would erase the signal. Say what to remove, such as "
                f"`--confounds {' '.join(others) or 'none'}`."
            )


def disguised_labels(design: Design) -> list[str]:
    """Call out features that alone tell the classes apart almost without error, beyond what chance allows.

    Of many classes, some two are often easy to tell apart, so it takes half of the pairs of
    classes, and from five classes up two thirds.
    """
    values = design.X.to_numpy()
    found: dict[str, float] = {}
    pairs = math.comb(len(design.classes), 2)
    needed, step = stats.norm.isf(0.05 / max(1, values.shape[1]) / pairs), 1 + _CELLS_AT_ONCE // len(values)
    spared = pairs // (2 if len(design.classes) < 5 else 3)
    for start in range(0, values.shape[1], step):
        auc = np.sort(separation(values[:, start : start + step], design.y, DISGUISE, needed), axis=0)[spared]
        found |= {design.X.columns[start + j]: auc[j] for j in np.flatnonzero(auc >= DISGUISE)}
    if not found:
        return []
    named = some(
        (f"{name} (AUC {found[name]:.2f})" for name in sorted(found, key=lambda name: -found[name])), 3
    )
    return [
        f"May be the label in disguise: {named}. Each alone separates the classes almost perfectly. "
        f"If it was used to define {design.target}, remove it, or the score means nothing."
    ]


def confound_table(design: Design, probabilities: Floats, aucs: dict[str, float]) -> pd.DataFrame:
    """Test whether the held-out predictions follow each covariate among people of the same class.

    Predictions are averaged over repeats and over a person's visits; each covariate joins the class in a
    linear model of their logits, with a square if it is a number, and gets an F-test of what it adds.
    """
    logits = logit(probabilities.clip(1e-6, 1 - 1e-6)).mean(axis=0)[:, 1:]
    response = _by_person(logits, design)
    classes = _by_person(np.eye(len(design.classes))[design.y], design)
    before, used = _residual(response, classes)
    rows = []
    for covariate in design.covariates:
        values = _standardised(covariate, design)
        terms = values if covariate.levels else np.hstack([values, values**2])
        after, rank = _residual(response, np.hstack([classes, _by_person(terms, design)]))
        share, p = np.nan, np.nan
        if used < rank < len(response) and after > 1e-12:
            ratio = (before - after) / (rank - used) / (after / (len(response) - rank))
            share = max(0.0, 1 - after / (len(response) - rank) / (before / (len(response) - used)))
            p = stats.f.sf(ratio, rank - used, len(response) - rank)
        rows.append((covariate.name, covariate in design.confounds, aucs[covariate.name], share, p))
    return pd.DataFrame(rows, columns=["covariate", "removed", "auc_alone", "share_of_predictions", "p"])


def cautions(
    design: Design, table: pd.DataFrame, differences: pd.DataFrame, confounds: pd.DataFrame
) -> list[str]:
    """Call out a label that covariates or missingness predict, and predictions that follow a covariate."""
    found = []
    by_model, gain = table.set_index("model"), differences.set_index("against")["low"]
    strongest = confounds.sort_values("auc_alone", ascending=False)
    drivers = strongest["covariate"][strongest["auc_alone"] >= _NOTABLE_AUC].tolist()
    drivers = drivers or strongest["covariate"][:1].tolist()
    drivers += ["the other covariates"] * (len(drivers) < len(confounds))
    causes = {
        CONFOUNDS_ALONE: listed(drivers or ["covariates"]),
        PATTERN_ALONE: "which modalities are missing",
    }
    for name, cause in causes.items():
        if name in gain and by_model["auc_low"][name] > 0.5 and by_model["auc"][name] >= _NOTABLE_AUC:
            ending = (
                "The model does better than that."
                if gain[name] > 0
                else "The model does not clearly beat that."
            )
            found.append(
                f"{design.target} can be predicted with no feature at all, from {cause} "
                f"(AUC {by_model['auc'][name]:.2f}). {ending}"
            )
    for row in confounds.itertuples():
        if row.p < _ALPHA and row.share_of_predictions >= _NOTABLE_SHARE:
            found.append(
                f"The predictions {'still ' * row.removed}follow {row.covariate}, which "
                f"{'was' if row.removed else 'was not'} removed: among people of one class it explains "
                f"{row.share_of_predictions:.0%} of their variance."
            )
    return found


def _standardised(covariate: Covariate, design: Design) -> Floats:
    values = covariate.encode(design.people).astype(float)
    values = values - values.mean()
    return np.asarray((values if covariate.levels else values / values.std()).fillna(0))


def _by_person(values: Floats, design: Design) -> Floats:
    return np.asarray(pd.DataFrame(values).groupby(design.groups).mean())


def _residual(response: Floats, terms: Floats) -> tuple[float, int]:
    coefficients, _, rank, _ = np.linalg.lstsq(terms, response, rcond=1e-8)
    return float(((response - terms @ coefficients) ** 2).sum()), int(rank)
