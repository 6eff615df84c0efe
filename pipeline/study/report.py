"""The report of a study, and that of a validation on a new cohort."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Floats, Ints
from brainbraid.models.evaluation import scores
from brainbraid.pipeline.features import FeatureFolder
from brainbraid.pipeline.pages import write_page
from brainbraid.pipeline.people import key_columns, levels
from brainbraid.pipeline.study import brains, charts, checks, prose, results, snp_findings
from brainbraid.pipeline.study.crossval import Outcome
from brainbraid.pipeline.study.plan import CONCATENATION, CONFOUNDS_ALONE, Plan
from brainbraid.pipeline.study.saved import SavedStudy
from brainbraid.pipeline.table_writing import write_table

log = logging.getLogger(__name__)

SETTINGS = "settings.json"
"""Written last, so that it marks a finished study."""
TOP_FEATURES = 12
_AT_THE_TOP = ("scores", "predictions")


@dataclass(frozen=True)
class Findings:
    tables: dict[str, pd.DataFrame]
    works: bool
    """Whether the first model beats chance."""
    verdict: list[str]
    cautions: list[str]
    methods: str
    observed: float
    """The first model's AUC in the first repeat, which is what the permutations are compared with."""


def gather_findings(plan: Plan, outcome: Outcome, aucs: dict[str, float], device: str) -> Findings:
    design, lead = plan.design, plan.models[0].name
    truth = (design.y, design.groups, design.classes)
    held_out = outcome.probabilities[lead]
    ways = results.subgroups(design.people, design.roles, design.present)
    table, differences = results.score_tables(outcome.probabilities, *truth, outcome.folds)
    labels = pd.Series(np.array(design.classes)[design.y], design.people.index)
    tables = {
        "scores": table,
        "predictions": results.predictions_table(design, outcome),
        "differences": differences,
        "patterns": _counts(results.patterns(design.present), labels, design.classes),
        "left_out": key_columns(design.left_out.index).assign(reason=design.left_out.to_numpy()),
        "roc": results.roc_table(outcome.probabilities, design.y, outcome.folds),
        "calibration": results.calibration_table(held_out, design.y),
        "subgroups": results.subgroup_table(ways, held_out, *truth),
        "confounds": checks.confound_table(design, held_out, aucs),
        "modalities": results.modality_table(design, outcome, lead),
        "ranking": results.ranking_table(design, outcome, lead),
    }
    if outcome.site_out is not None:
        site = levels(design.people[design.roles["site"]])
        sites = {"all": pd.Series("sites", site.index), "site": site}
        folds = pd.factorize(site)[0][None]
        tables["leave_site_out"] = results.subgroup_table(sites, outcome.site_out[None], *truth, folds)
    if (joint := results.representation_table(design, outcome)) is not None:
        tables["representation"] = joint
    tables |= snp_findings.snp_tables(plan, outcome)
    widths = tables["modalities"].set_index("modality")["features"].to_dict()
    observed, p = scores(design.y, held_out[:1], outcome.folds[:1])["auc"], None
    if shuffled := outcome.permuted_aucs:
        tables["permutations"] = pd.DataFrame({"permutation": range(1, len(shuffled) + 1), "auc": shuffled})
        p = (1 + sum(auc >= observed for auc in shuffled)) / (1 + len(shuffled))
    return Findings(
        tables,
        prose.beats_chance(table.iloc[0], p, len(shuffled)),
        prose.verdict(design.target, design.classes, table, differences, p, len(shuffled)),
        checks.disguised_labels(design)
        + checks.cautions(design, table, differences, tables["confounds"])
        + snp_findings.snp_cautions(plan, tables),
        prose.methods(plan, widths, device, snp_findings.snp_methods(plan, tables)),
        observed,
    )


def write_report(study: Path, plan: Plan, findings: Findings) -> None:
    design, tables = plan.design, findings.tables
    _write_tables(study, tables)
    names = tables["scores"]["model"].tolist()
    curves = [
        name
        for name in dict.fromkeys([*plan.settings.models, CONCATENATION, CONFOUNDS_ALONE])
        if name in names
    ]
    pictures = _pictures(tables, curves) | {
        "scores": charts.intervals(tables["scores"], [*map(prose.label_arm, names)], len(plan.models)),
        "modalities": charts.modality_weights(tables["modalities"]),
    }
    if "representation" in tables:
        pictures["representation"] = charts.representation(tables["representation"])
    if "permutations" in tables:
        pictures["permutations"] = charts.permutations(tables["permutations"], findings.observed)
    write_page(
        study / "report.html",
        "study.html",
        target=design.target,
        classes=design.classes,
        outline=prose.outline(plan),
        findings=findings,
        tables=tables,
        pictures=pictures,
        notes=design.notes,
        left_out=design.left_out.groupby(design.left_out).groups,
        arms=prose.glossary(names),
        features=_leading_features(tables, plan.settings.max_features),
        genetics=snp_findings.snp_section(tables),
    )


def write_validation(
    out: Path,
    saved: SavedStudy,
    model: str,
    data: FeatureFolder,
    y: Ints,
    probabilities: Floats,
    flags: pd.Series,
    notes: list[str],
) -> None:
    """Score the rows that have a label (``y`` is -1 for the others), if they hold two classes."""
    rows = y >= 0
    if len(np.unique(y[rows])) < 2:
        log.info(
            "No validation report: the cohort's %r column does not hold two of the classes.", saved.target
        )
        for outdated in (out / "report.html", out / "scores.tsv", *out.glob("tables/*.tsv")):
            outdated.unlink(missing_ok=True)
        return
    people, held_out = data.people[rows], probabilities[None, rows]
    truth = (y[rows], pd.factorize(people.index.get_level_values(0))[0], saved.classes)
    table, differences = results.score_tables({model: held_out}, *truth)
    ways = results.subgroups(people, saved.roles, data.present[rows])
    tables = {
        "scores": table,
        "roc": results.roc_table({model: held_out}, y[rows], np.zeros(held_out.shape[:2], np.intp)),
        "calibration": results.calibration_table(held_out, y[rows]),
        "subgroups": results.subgroup_table(ways, held_out, *truth),
    }
    _write_tables(out, tables)
    verdict = prose.verdict(saved.target, saved.classes, table, differences)
    write_page(
        out / "report.html",
        "validation.html",
        target=saved.target,
        counts=prose.class_counts(y[rows], saved.classes),
        verdict=verdict,
        expected=saved.auc[model],
        unlabelled=int((~rows).sum()),
        flags=flags.dropna().str.split("; ").explode().value_counts(),
        tables=tables,
        pictures=_pictures(tables, [model]),
        notes=notes,
    )
    log.info("%s\nReport: %s", verdict[0], out / "report.html")


def _write_tables(folder: Path, tables: dict[str, pd.DataFrame]) -> None:
    for outdated in folder.glob("tables/*.tsv"):
        outdated.unlink()
    for name, table in tables.items():
        write_table(folder / ("" if name in _AT_THE_TOP else "tables") / f"{name}.tsv", table)


def _pictures(tables: dict[str, pd.DataFrame], curves: list[str]) -> dict[str, str]:
    pictures = {
        "roc": charts.roc(tables["roc"], {name: prose.label_arm(name) for name in curves}),
        "calibration": charts.calibration(tables["calibration"]),
    }
    for name in ("subgroups", "leave_site_out"):
        if name in tables and len(table := tables[name].dropna(subset="auc")):
            pictures[name] = charts.intervals(
                table,
                [f"{row.by} {row.level} ({row.n:,})".removeprefix("pattern ") for row in table.itertuples()],
            )
    return pictures


def _leading_features(tables: dict[str, pd.DataFrame], most_kept: int) -> list[dict[str, Any]]:
    """Draw each modality's most stable features, the weightiest modality first."""
    sections, ranking = [], tables["ranking"]
    for modality in tables["modalities"].sort_values("weight", ascending=False)["modality"]:
        kept = ranking[(ranking["modality"] == modality) & (ranking["rank"] <= most_kept)]
        top = kept.sort_values("stability", ascending=False, kind="stable").head(TOP_FEATURES)
        if len(top):
            sections.append(
                {
                    "modality": modality,
                    "bars": charts.stability(top),
                    "brain": brains.draw(brains.signed(top)),
                }
            )
    return sections


def _counts(rows: pd.Series, labels: pd.Series, classes: list[str]) -> pd.DataFrame:
    table = pd.crosstab(rows.to_numpy(), labels.to_numpy())[classes].add_prefix("n_")
    table.insert(0, "n", table.sum(axis=1))
    return table.sort_values("n", ascending=False).rename_axis(index="modalities", columns=None).reset_index()
