"""What a report says about the genotypes: its tables, figures and sentences."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from brainbraid.models.blocks import Floats, modality_columns, split_column
from brainbraid.models.genetics import SNP, calls
from brainbraid.models.genetics.calls import Singles
from brainbraid.pipeline.features import EDGE, Genotyped
from brainbraid.pipeline.study import brains
from brainbraid.pipeline.study.charts import BLUE, GREY, RED, STYLE, picture, rows_figure
from brainbraid.pipeline.study.crossval import Outcome
from brainbraid.pipeline.study.plan import Plan
from brainbraid.pipeline.study.prose import listed
from brainbraid.pipeline.study.snps import association_covariates, snp_names
from brainbraid.workflows.cohort.snps import ChosenSnps

GENOME_WIDE = 5e-8
INFLATED = 1.1
SHOWN = 12
_PLOTTED = 20_000
_QUANTILES = 500


def snp_tables(plan: Plan, outcome: Outcome) -> dict[str, pd.DataFrame]:
    """Describe the association among everyone, which is that of the saved model."""
    genotyped, final = plan.design.genotyped, outcome.final.snps
    if genotyped is None or final is None:
        return {}
    chosen, freedom = ChosenSnps.load(final, scores=True), len(plan.design.classes) - 1
    passed = chosen.scores[np.isfinite(chosen.scores)]
    summary = {
        "people": len(np.unique(genotyped.columns[genotyped.columns >= 0])),
        "variants": len(chosen.scores),
        "passed_quality_control": len(passed),
        "kept": len(chosen.table),
        "inflation": float(np.median(passed)) / stats.chi2.median(freedom),
    }
    tables = {
        "association": pd.DataFrame([summary]),
        "manhattan": _manhattan_table(genotyped, chosen.scores, freedom),
        "qq": _qq_table(passed, freedom),
        "snps": _selected(plan, chosen, freedom),
    }
    for name, pipeline in outcome.pipelines.items():
        if hasattr(pipeline[-1], "association"):
            regions = _regions(pipeline[-1], outcome.final.train, chosen)
            return tables | ({"snp_regions": regions.assign(model=name)} if len(regions) else {})
    return tables


def snp_cautions(plan: Plan, tables: dict[str, pd.DataFrame]) -> list[str]:
    if "association" not in tables:
        return []
    inflation, count, people = tables["association"].loc[0, ["inflation", "passed_quality_control", "people"]]
    # A score statistic is about n times a squared partial correlation, which runs high among few people.
    freedom, terms = len(plan.design.classes) - 1, 1 + plan.settings.ancestry_components
    terms += sum(max(1, len(own.levels) - 1) for own in association_covariates(plan.design))
    left = max(1, people - terms - freedom)
    by_chance = people * stats.beta.median(freedom / 2, left / 2) / stats.chi2.median(freedom)
    if inflation / by_chance - 2 * 2.33 / np.sqrt(count) < INFLATED:  # less twice its standard error
        return []
    return [
        f"The SNPs' tests are inflated {inflation:.2f} times, so the classes probably differ in ancestry or "
        "genotyping batch, and the model may predict that. "
        + (
            "Ancestry components did not mend it."
            if plan.settings.ancestry_components
            else "Try --ancestry-components 10."
        )
    ]


def snp_methods(plan: Plan, tables: dict[str, pd.DataFrame]) -> str:
    if "association" not in tables:
        return ""
    found, components = tables["association"].to_dict("records")[0], plan.settings.ancestry_components
    terms = [covariate.name for covariate in association_covariates(plan.design)]
    terms += [f"{components} principal components of ancestry (Price et al., 2006)"] * bool(components)
    return (
        f"{found['people']} people had genotypes with at most {calls.MOST_MISSING_SNPS:.0%} of "
        f"{found['variants']:,} biallelic autosomal variants missing. In each training set, variants with a "
        f"minor allele frequency under {calls.LEAST_FREQUENCY:.0%} or over {calls.MOST_MISSING_PEOPLE:.0%} "
        "missing calls were dropped, and the rest were screened by the score test of an additive logistic "
        f"regression on one visit per person{', adjusted for ' + listed(terms) if terms else ''}. The "
        f"leaders were fitted in full, and the {plan.settings.max_snps} with the strongest Wald tests were "
        f"one-hot coded (inflation factor among everyone: {found['inflation']:.2f})."
    )


def snp_section(tables: dict[str, pd.DataFrame]) -> dict[str, Any] | None:
    """Return the figures and the heads of the tables, for the page."""
    if "association" not in tables:
        return None
    summary, top = tables["association"].to_dict("records")[0], tables["snps"].head(SHOWN)
    by_modality = tables["snp_regions"].groupby("modality") if "snp_regions" in tables else ()
    return {
        "summary": summary,
        "manhattan": _manhattan(tables["manhattan"], summary["passed_quality_control"]),
        "qq": _qq(tables["qq"], summary["inflation"]),
        "chosen": _how_often(top),
        "top": top.assign(p=top["p"].map("{:.1e}".format), position=top["position"].astype(str)),
        "regions": [
            {
                "modality": modality,
                "top": own.head(SHOWN).drop(columns=["modality", "model"]),
                "brain": brains.draw(
                    dict(zip(own["feature"], own["association"], strict=True)),
                    floor=min(0.9, own["association"].median()),
                ),
            }
            for modality, own in by_modality
        ],
    }


def _minus_log_p(statistics: Any, freedom: int) -> Floats:
    p = stats.chi2.sf(np.asarray(statistics, np.float64), freedom)
    return np.asarray(np.abs(np.log10(p.clip(np.finfo(np.float64).tiny))))


def _manhattan_table(genotyped: Genotyped, scores: Singles, freedom: int) -> pd.DataFrame:
    passed = np.flatnonzero(np.isfinite(scores))
    if len(passed) > _PLOTTED:
        passed = np.sort(passed[np.argpartition(scores[passed], -_PLOTTED)[-_PLOTTED:]])
    table = genotyped.calls.describe(passed)
    table = table.assign(snp=snp_names(table), minus_log10_p=_minus_log_p(scores[passed], freedom))
    table = table[["snp", "chromosome", "position", "minus_log10_p"]]
    return table.sort_values("minus_log10_p", ascending=False, kind="stable", ignore_index=True)


def _qq_table(statistics: Singles, freedom: int) -> pd.DataFrame:
    """Take the first ranks one by one and the later ones ever more sparsely, with a 95% band for each."""
    count = len(statistics)
    ranks = np.unique(np.geomspace(1, count, _QUANTILES).round().astype(int))
    high, low = -np.log10(stats.beta.ppf([[0.025], [0.975]], ranks, count + 1 - ranks))
    observed = _minus_log_p(np.sort(statistics)[count - ranks], freedom)
    expected = -np.log10(ranks / (count + 1))
    return pd.DataFrame({"rank": ranks, "expected": expected, "observed": observed, "low": low, "high": high})


def _selected(plan: Plan, chosen: ChosenSnps, freedom: int) -> pd.DataFrame:
    """List the saved model's SNPs, then those that only outer folds chose."""
    outer = [part.outer for repeat in range(plan.settings.repeats) for part in plan.folds(repeat)]
    files = [own.snps.file(own.cohort, own.train, own.adjustment) for own in outer if own.snps]
    keys = ["chromosome", "position", "first", "second"]
    folds = pd.concat(ChosenSnps.load(path).table[[*keys, "name"]] for path in files)
    folds["folds_chosen"] = folds.groupby(keys)["name"].transform("size") / len(files)
    folds = folds.sort_values("folds_chosen", ascending=False, kind="stable").drop_duplicates(keys)
    own = chosen.table.merge(folds.drop(columns="name"), "left", keys).fillna({"folds_chosen": 0.0})
    table = pd.concat([own, folds]).drop_duplicates(keys).reset_index(drop=True)
    return pd.DataFrame(
        {
            "snp": table["name"],
            "chromosome": table["chromosome"],
            "position": table["position"],
            "other_allele": table["first"].where(~(table["effect"] < 0), table["second"]),
            "effect_allele": table["second"].where(~(table["effect"] < 0), table["first"]),
            "odds_ratio": np.exp(table["effect"].abs()),
            "p": stats.chi2.sf(table["statistic"], freedom),
            "folds_chosen": table["folds_chosen"],
            "in_saved_model": table.index < len(own),
        }
    ).drop(columns=[] if freedom == 1 else "odds_ratio")


def _regions(model: Any, train: pd.DataFrame, chosen: ChosenSnps) -> pd.DataFrame:
    """Give each feature the SNP with the genotype that is closest to it in the factors (Wang 2020, 4.2.5)."""
    copies = pd.DataFrame(np.where(chosen.codes < 0, np.nan, chosen.codes).T, columns=chosen.table["name"])
    seen = train.columns[train.nunique() > 1]  # a genotype that nobody has points nowhere
    rows = []
    for modality, columns in modality_columns(seen).items():
        if modality == SNP or all(EDGE in column for column in columns):
            continue
        cosines = model.association(SNP, modality)
        cosines = cosines.loc[cosines.index.isin(seen), columns].abs()
        for column, genotype in cosines.idxmax().items():
            snp = split_column(genotype)[1].rpartition("=")[0]
            with np.errstate(invalid="ignore", divide="ignore"):
                plain = abs(copies[snp].corr(train[column], min_periods=3))
            rows.append((modality, split_column(column)[1], snp, cosines.at[genotype, column], plain))
    table = pd.DataFrame(rows, columns=["modality", "feature", "snp", "association", "correlation"])
    return table.sort_values(["modality", "association"], ascending=[True, False], ignore_index=True)


@STYLE
def _manhattan(table: pd.DataFrame, tested: int) -> str:
    lengths = table.groupby("chromosome")["position"].max().astype(float)
    lengths += 0.004 * lengths.sum()
    starts = lengths.cumsum() - lengths
    x, y = table["position"] + table["chromosome"].map(starts), table["minus_log10_p"]
    figure = Figure((9.5, 3.2))
    axes = figure.subplots()
    for half, colour in enumerate((BLUE, GREY)):
        own = table["chromosome"].isin(lengths.index[half::2])
        axes.plot(x[own], y[own], ".", color=colour, markersize=4)
    axes.axhline(-np.log10(GENOME_WIDE), color=RED, linewidth=0.8, linestyle="--")
    axes.annotate(table["snp"][0], (x[0], y[0]), (0, 4), textcoords="offset points", ha="center")
    axes.set_xticks(starts + lengths / 2, lengths.index.astype(str), fontsize=7)
    axes.set(xlabel="Chromosome", ylabel="-log10 p", xlim=(0, lengths.sum()))
    axes.set_ylim(y.min() if len(table) < tested else 0, 1.1 * max(y[0], -np.log10(GENOME_WIDE)))
    return picture(figure)


@STYLE
def _qq(table: pd.DataFrame, inflation: float) -> str:
    figure = Figure((4.2, 3.6))
    axes = figure.subplots()
    axes.fill_between(table["expected"], table["low"], table["high"], color=GREY, alpha=0.25, linewidth=0)
    axes.plot(table["expected"], table["expected"], color=GREY, linestyle=":")
    axes.plot(table["expected"], table["observed"], ".", color=BLUE, markersize=4)
    axes.set(
        title=f"Inflation factor {inflation:.2f}", xlabel="Expected -log10 p", ylabel="Observed -log10 p"
    )
    return picture(figure)


@STYLE
def _how_often(top: pd.DataFrame) -> str:
    figure, axes = rows_figure(top["snp"].tolist())
    axes.barh(range(len(top)), top["folds_chosen"], color=BLUE, height=0.7)
    axes.set(xlabel="Share of the outer folds that chose it", xlim=(0, 1))
    return picture(figure)
