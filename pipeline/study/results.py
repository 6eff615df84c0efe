"""The tables of a study, from its held-out probabilities."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from brainbraid.models.blocks import Bools, Floats, Ints, split_column
from brainbraid.models.evaluation import interval, most_provable_auc, resampled_auc, scores
from brainbraid.pipeline.people import key_columns, levels
from brainbraid.pipeline.study.crossval import Outcome
from brainbraid.pipeline.study.design import Design

MACRO = "macro average"
SCORE_COLUMNS = [
    *("model", "n", "positive_class", "auc", "auc_low", "auc_high"),
    *("accuracy", "balanced_accuracy", "sensitivity", "specificity", "brier"),
]
_CALIBRATION_BINS, _FEWEST_IN_A_BIN = 10, 12
_MOST_POINTS = 2000  # of a t-SNE; more take minutes and hide each other


def score_tables(
    probabilities: Mapping[str, Floats], y: Ints, groups: Ints, classes: list[str], folds: Ints | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each model's scores, and the first one's paired differences in AUC from the others."""
    samples = dict(
        zip(probabilities, resampled_auc(y, [*probabilities.values()], groups, folds), strict=True)
    )
    positive = classes[1] if len(classes) == 2 else MACRO
    table = pd.DataFrame(
        {"model": name, "n": len(np.unique(groups)), "positive_class": positive}
        | dict(zip(("auc_low", "auc_high"), interval(samples[name]), strict=True))
        | scores(y, own, folds)
        for name, own in probabilities.items()
    )[SCORE_COLUMNS]
    table["auc_low"] = table["auc_low"].clip(upper=most_provable_auc(y, groups))
    lead, *others = probabilities
    auc = table.set_index("model")["auc"]
    differences = pd.DataFrame(
        [(lead, name, auc[lead] - auc[name], *interval(samples[lead] - samples[name])) for name in others],
        columns=["model", "against", "auc_difference", "low", "high"],
    )
    return table, differences


def probability_columns(probabilities: Floats, classes: list[str]) -> pd.DataFrame:
    return pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])


def predictions_table(design: Design, outcome: Outcome) -> pd.DataFrame:
    keys, truth = key_columns(design.people.index), np.array(design.classes)[design.y]
    return pd.concat(
        keys.assign(model=name, repeat=repeat + 1, fold=outcome.folds[repeat] + 1, truth=truth).join(
            probability_columns(own, design.classes)
        )
        for name, repeats in outcome.probabilities.items()
        for repeat, own in enumerate(repeats)
    ).reset_index(drop=True)


def patterns(present: pd.DataFrame) -> pd.Series:
    """Name each row's set of modalities, by what it has or by what it lacks, whichever is shorter."""
    names = present.columns.to_numpy()

    def name(row: Bools) -> str:
        if row.all():
            return listed if len(listed := " + ".join(names)) < 30 else "all modalities"
        return " + ".join(names[row]) if 2 * row.sum() <= len(row) else "all but " + ", ".join(names[~row])

    return pd.Series([name(row) for row in present.to_numpy()], present.index, object)


def subgroups(people: pd.DataFrame, roles: Mapping[str, str], present: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the ways to divide the rows: by site, sex and pattern of modalities, where they differ in it."""
    ways = {role: levels(people[name]) for role, name in roles.items() if role != "age" and name in people}
    return {name: own for name, own in (ways | {"pattern": patterns(present)}).items() if own.nunique() > 1}


def subgroup_table(
    ways: Mapping[str, pd.Series],
    probabilities: Floats,
    y: Ints,
    groups: Ints,
    classes: list[str],
    folds: Ints | None = None,
) -> pd.DataFrame:
    """Score one model within each level. The AUC of a level with one class is n/a."""
    rows = []
    for way, values in ways.items():
        for level in sorted(values.dropna().unique()):
            own = (values == level).to_numpy() & np.isfinite(probabilities).all(axis=(0, 2))
            if own.any():
                own_folds = None if folds is None else folds[:, own]
                table, _ = score_tables({"": probabilities[:, own]}, y[own], groups[own], classes, own_folds)
                rows.append({"by": way, "level": level, **table.loc[0, ["n", *SCORE_COLUMNS[3:]]]})
    return pd.DataFrame(rows, columns=["by", "level", "n", *SCORE_COLUMNS[3:]]).astype({"n": int})


def roc_table(probabilities: Mapping[str, Floats], y: Ints, folds: Ints) -> pd.DataFrame:
    """Return each model's ROC curve, averaged over the folds and, of more than two, over the classes."""
    grid = np.linspace(0, 1, 201)
    curves = []
    for name, repeats in probabilities.items():
        labels = [1] if repeats.shape[-1] == 2 else np.unique(y)
        each = [
            np.interp(grid, *roc_curve(y[rows] == label, own[rows, label])[:2])
            for own, fold in zip(repeats, folds, strict=True)
            for rows in (fold == number for number in np.unique(fold))
            for label in labels
            if 0 < np.mean(y[rows] == label) < 1
        ]
        rates = {"false_positive_rate": [0, *grid], "true_positive_rate": [0, *np.mean(each, axis=0)]}
        curves.append(pd.DataFrame({"model": name, **rates}))
    return pd.concat(curves, ignore_index=True)


def calibration_table(probabilities: Floats, y: Ints) -> pd.DataFrame:
    """Bin the probability of the positive class, or with more classes that of the predicted one."""
    called = (
        np.ones(probabilities.shape[:2], int) if probabilities.shape[-1] == 2 else probabilities.argmax(-1)
    )
    stated = np.take_along_axis(probabilities, called[..., None], axis=-1).ravel()
    happened = (called == y).ravel()
    bins = np.array_split(np.argsort(stated), np.clip(len(y) // _FEWEST_IN_A_BIN, 2, _CALIBRATION_BINS))
    rows = [(stated[own].mean(), happened[own].mean(), len(own) // len(probabilities)) for own in bins]
    return pd.DataFrame(rows, columns=["predicted", "observed", "n"])


def modality_table(design: Design, outcome: Outcome, lead: str) -> pd.DataFrame:
    """Return each modality's share in the saved model, and the range of it over the outer folds."""
    names = design.present.columns
    columns = design.X.columns.union(outcome.final.train.columns, sort=False)  # those have the SNPs
    folds = (
        pd.DataFrame([fit.modality_importances for fit in outcome.lead_fits]).reindex(columns=names).fillna(0)
    )
    return (
        pd.DataFrame(
            {
                "n": design.present.sum(),
                "features": pd.Series([split_column(name)[0] for name in columns]).value_counts(),
                "weight": outcome.pipelines[lead][-1].modality_importances_,
                "lowest": folds.min(),
                "highest": folds.max(),
            },
            index=names,
        )
        .rename_axis("modality")
        .reset_index()
    )


def ranking_table(design: Design, outcome: Outcome, lead: str) -> pd.DataFrame:
    """Rank the features of each modality by their stability among everyone, as selection does.

    ``importance`` is the share in the saved model. ``effect`` is the positive class's adjusted mean less the
    other's, in pooled standard deviations, for the features that were kept.
    """
    table = outcome.final.selector.summary().rename(columns={"score": "stability"})
    table["importance"] = outcome.pipelines[lead][-1].feature_importances_.reindex(
        table.index, fill_value=0.0
    )
    if len(design.classes) == 2:
        by_class = outcome.final.train.groupby(design.y)
        mean, spread = by_class.mean(), np.sqrt(by_class.var().mean())
        table["effect"] = (mean.loc[1] - mean.loc[0]) / spread.where(spread > 0)
    names = pd.DataFrame([split_column(name) for name in table.index], table.index, ["modality", "feature"])
    return names.join(table.drop(columns="kept")).sort_values(["modality", "rank"]).reset_index(drop=True)


def representation_table(design: Design, outcome: Outcome) -> pd.DataFrame | None:
    """Return the t-SNE of the joint representation, for the first model that learns one."""
    for name, pipeline in outcome.pipelines.items():
        if hasattr(pipeline[-1], "transform"):
            from sklearn.manifold import TSNE

            rows = np.sort(np.random.default_rng(0).permutation(len(design.y))[:_MOST_POINTS])
            joint = np.nan_to_num(np.asarray(pipeline[-1].transform(outcome.final.train.iloc[rows]), float))
            tsne = TSNE(perplexity=min(30, (len(joint) - 1) / 3), init="random", max_iter=500, random_state=0)
            x, y = tsne.fit_transform(joint).T
            truth = np.array(design.classes)[design.y[rows]]
            keys = key_columns(design.people.index).iloc[rows]
            return keys.assign(model=name, truth=truth, x=x, y=y)
    return None
