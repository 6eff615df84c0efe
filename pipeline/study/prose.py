"""The sentences of a report: its verdict, and a methods paragraph made from what ran."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version

import pandas as pd

from brainbraid.models.blocks import Ints
from brainbraid.models.evaluation import RESAMPLES
from brainbraid.models.genetics import SNP
from brainbraid.models.registry import MODELS
from brainbraid.models.stability import INNER_SUBSAMPLES
from brainbraid.pipeline.study.plan import (
    CONCATENATION,
    CONFOUNDS_ALONE,
    PATTERN_ALONE,
    UNADJUSTED,
    Plan,
)

_WANG = "Wang, doctoral dissertation, Michigan State University, 2020"
_SOURCES = {
    **dict.fromkeys(("dfuse", "network-mean", "cdmf", "cmf", "deep-ib", "distill"), _WANG),
    "latent-ensemble": "Zhou et al., 2018",
}
_MEASURES = {
    "T1w": "T1-weighted scans were bias-corrected, segmented into tissues and registered nonlinearly to the "
    "ICBM 2009a template (Fonov et al., 2009), which carried the Harvard-Oxford and Desikan-Killiany regions "
    "(Desikan et al., 2006) to each person.",
    "freesurfer": "Morphometric measures were taken from FreeSurfer (Fischl, 2012).",
    "dwi": "Structural networks between 113 Harvard-Oxford regions were made by tractography from {seeds:,} "
    "seeds, as the share of streamlines that {verb} both regions, after {correction}.",
    "pet": "PET was registered to the T1-weighted scan, and uptake was divided by a reference region's.",
}


def beats_chance(lead: pd.Series, p: float | None = None, shuffles: int = 0) -> bool:
    """Judge a row of scores by its interval, and by the permutation test if there was one."""
    return bool(lead["auc_low"] > 0.5 and (p is None or p <= max(0.05, 1 / (1 + shuffles))))


def verdict(
    target: str,
    classes: list[str],
    table: pd.DataFrame,
    differences: pd.DataFrame,
    p: float | None = None,
    shuffles: int = 0,
) -> list[str]:
    """Say whether the first model beats chance, and whether it beats the best simpler one."""
    lead = table.iloc[0]
    task = f"tell {classes[1]} (positive) from {classes[0]}" if len(classes) == 2 else f"predict {target}"
    works = beats_chance(lead, p, shuffles)
    opening = (
        f"{lead['model']} can {task}" if works else f"There is no evidence that {lead['model']} can {task}"
    )
    sentences = [
        f"{opening}: {'AUC' if len(classes) == 2 else 'mean AUC'} {lead['auc']:.2f} (95% interval "
        f"{lead['auc_low']:.2f} to {lead['auc_high']:.2f}) in {lead['n']:,} people that it was not trained on"
        + ("." if p is None else f"; permutation p = {p:.3g}.")
    ]
    simple = differences[
        differences["against"].str.startswith("only:") | (differences["against"] == CONCATENATION)
    ]
    if works and len(simple):
        best = simple.loc[simple["auc_difference"].idxmin()]
        relation = (
            "better than"
            if best["low"] > 0
            else "worse than"
            if best["high"] < 0
            else "not clearly different from"
        )
        sentences.append(
            f"That is {relation} the best baseline, {describe_arm(best['against'])} "
            f"(difference {best['auc_difference']:+.3f}, {best['low']:+.3f} to {best['high']:+.3f})."
        )
    return sentences


def class_counts(y: Ints, classes: list[str]) -> str:
    return ", ".join(f"{(y == code).sum():,} {name}" for code, name in enumerate(classes))


def outline(plan: Plan) -> list[str]:
    """The study in a few phrases, for under the title."""
    design, count = plan.design, plan.design.present.shape[1]
    visits = " (visits)" if design.groups.max() + 1 < len(design.y) else ""
    removed = [covariate.name for covariate in design.confounds]
    return [
        class_counts(design.y, design.classes) + visits,
        f"{count} modalities" if count > 1 else design.present.columns[0],
        f"{listed(removed or ['no confounds'])} removed",
        f"nested {plan.settings.folds}-fold cross-validation",
    ]


def label_arm(name: str) -> str:
    """Name a row of the scores in a chart."""
    if name.startswith(UNADJUSTED):
        return f"{name.removeprefix(UNADJUSTED)}, confounds left in"
    if name == CONFOUNDS_ALONE:
        return "covariates alone"
    return f"{name.removeprefix('only:')} alone" if name.startswith("only:") else name


def describe_arm(name: str) -> str:
    special = {
        CONFOUNDS_ALONE: "the covariates alone",
        PATTERN_ALONE: "the pattern of missing modalities alone",
    }
    if name in special:
        return special[name]
    if name.startswith(UNADJUSTED):
        return f"{name.removeprefix(UNADJUSTED)} with no confounds removed"
    return label_arm(name) if name.startswith("only:") else MODELS[name].summary


def glossary(names: Iterable[str]) -> dict[str, str]:
    """Explain the rows of the scores, with one entry for all the single modalities."""
    entries = {}
    for name in names:
        if name.startswith("only:") and name not in (CONFOUNDS_ALONE, PATTERN_ALONE):
            entries["only:<modality>"] = "ridge on that modality alone"
        else:
            entries[name] = describe_arm(name)
    return entries


def methods(plan: Plan, widths: Mapping[str, int], device: str, genotypes: str = "") -> str:
    design, settings = plan.design, plan.settings
    recipes = {recipe["kind"]: recipe for recipe in design.recipes.values()}
    sentences = [f"The analysis used brainbraid {version('brainbraid')}."]
    for kind, sentence in _MEASURES.items():
        if recipe := recipes.get(kind):
            corrected = "denoising and correction of motion, eddy currents and distortion"
            correction = (
                "QSIPrep" if recipe.get("source") else corrected if recipe.get("correct") else "no correction"
            )
            verb = "end in" if recipe.get("edges") == "ends" else "pass through"
            sentences.append(sentence.format(seeds=recipe.get("seeds", 0), verb=verb, correction=correction))
    sentences.append(
        f"{design.target} was predicted in {design.groups.max() + 1} people ({len(design.y)} visits) from "
        + listed([f"{name} ({width:,} features)" for name, width in widths.items()])
        + ". People who lacked a modality were kept."
    )
    if design.confounds:
        among = (
            f"the training {design.classes[0]} group"
            if settings.confounds_from == "controls"
            else "the training rows"
        )
        names = [own.name + " (volumes only)" * (own.name in design.only) for own in design.confounds]
        sentences.append(f"The linear effects of {listed(names)} were estimated on {among} and removed.")
    if settings.combat:
        sentences.append("Sites were harmonised by ComBat (Johnson et al., 2007), fitted without the labels.")
    if genotypes:
        sentences.append(genotypes)
    if any(width > settings.max_features for name, width in widths.items() if name != SNP or not genotypes):
        sentences.append(
            f"Of each {'other ' * bool(genotypes)}modality with more, {settings.max_features} features were "
            "kept by stability selection "
            f"(Meinshausen and Bühlmann, 2010) on {settings.subsamples:,} half-samples "
            f"({min(INNER_SUBSAMPLES, settings.subsamples)} in inner folds)."
        )
    models = [
        f"{name} ({MODELS[name].summary}{'; ' + _SOURCES[name] if name in _SOURCES else ''})"
        for name in settings.models
    ]
    repeated = f", repeated {settings.repeats} times" if settings.repeats > 1 else ""
    sentences.append(
        f"{listed(models)} {'was' if len(models) == 1 else 'were'} fitted on the "
        f"{'GPU' if device == 'cuda' else 'CPU'} and evaluated by {settings.folds}-fold cross-validation"
        f"{repeated}, stratified by class and grouped by person. Settings were chosen on "
        f"{settings.inner_folds} inner folds (Varma and Simon, 2006), and every step that learns across "
        "people was refitted in each outer and inner fold. The AUC compares people within a fold. Intervals "
        f"come from {RESAMPLES:,} bootstrap samples of people's held-out predictions."
    )
    if settings.site:
        sentences.append("Sites were also held out in turn, wherever the other sites held every class.")
    if settings.permutations:
        sentences.append(
            f"The whole procedure was repeated on {settings.permutations} permutations of the labels "
            "(Ojala and Garriga, 2010)."
        )
    return " ".join(sentences)


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
