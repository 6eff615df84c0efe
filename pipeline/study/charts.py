"""The charts of a report, each drawn from a table that is also written out."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brainbraid.pipeline.pages import embed

BLUE, RED, GREY = "#1a5fb4", "#c01c28", "#7a8594"
_INK = "#3d4856"
_CURVES = (BLUE, GREY, "#e08a00", "#26a269", RED, "#813d9c", "#865e3c", "#33b1c9")
STYLE = rc_context(
    {
        "text.parse_math": False,  # a dollar in a user's name is a dollar
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": "#aab4c2",
        "axes.titlesize": 10,
        "font.size": 9,
        "legend.frameon": False,
        **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    }
)
_LONGEST_LABEL = 72
_SQUARE = 2.9  # inches


def picture(figure: Figure) -> str:
    """The page shows it at two thirds of its size, which keeps it sharp on a dense screen."""
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=150, bbox_inches="tight", metadata={"Software": None})
    return embed(stream.getvalue())


@STYLE
def intervals(table: pd.DataFrame, labels: Sequence[str], leading: int = 0) -> str:
    """Draw AUCs with their intervals; the first ``leading`` rows stand out."""
    figure, axes = rows_figure(labels, least=_SQUARE * bool(leading and len(labels) > 3))
    colours = [BLUE if row < leading or not leading else GREY for row in range(len(table))]
    axes.hlines(range(len(table)), table["auc_low"], table["auc_high"], colours, linewidth=2)
    axes.scatter(table["auc"], range(len(table)), c=colours, zorder=3)
    axes.axvline(0.5, color=GREY, linestyle=":", linewidth=1)
    for row, (label, auc) in enumerate(zip(axes.get_yticklabels(), table["auc"], strict=True)):
        number = axes.text(1.02, row, f"{auc:.2f}", transform=axes.get_yaxis_transform(), va="center")
        for text in (label, number) if row < leading else ():
            text.set(color=BLUE, weight="bold")
    axes.set(xlabel="AUC, with its 95% interval", xlim=(min(0.4, table["auc_low"].min() - 0.02), 1.01))
    return picture(figure)


@STYLE
def roc(table: pd.DataFrame, labels: Mapping[str, str]) -> str:
    """Draw the curves of the first of the models that have a label."""
    figure, axes = _unit_square("False positive rate", "True positive rate")
    lines: list[Any] = []
    for name, colour in zip(labels, _CURVES, strict=False):
        curve = table.loc[table["model"] == name, ["false_positive_rate", "true_positive_rate"]]
        lines += axes.plot(*curve.to_numpy().T, colour, lw=1.1 if lines else 2.2, zorder=2 if lines else 3)
    names = list(labels.values())[: len(lines)]
    axes.legend(lines, names, loc="lower right", handlelength=1, fontsize=8, frameon=True, edgecolor="none")
    return picture(figure)


@STYLE
def calibration(table: pd.DataFrame) -> str:
    figure, axes = _unit_square("Predicted probability", "Observed share")
    axes.plot(table["predicted"], table["observed"], "o-", color=BLUE, markersize=5)
    return picture(figure)


@STYLE
def modality_weights(table: pd.DataFrame) -> str:
    table = table.sort_values("weight", ascending=False)
    figure, axes = rows_figure(table["modality"].tolist())
    axes.barh(range(len(table)), table["weight"], color=BLUE, height=0.6)
    axes.hlines(range(len(table)), table["lowest"], table["highest"], _INK)
    axes.set(xlabel="Share in the saved model; lines span the outer folds", xlim=(0, 1))
    return picture(figure)


@STYLE
def stability(top: pd.DataFrame) -> str:
    """Draw a modality's leading features, red where the positive class is higher and blue where lower."""
    figure, axes = rows_figure(top["feature"].str.replace("_", " ").tolist())
    effects = top["effect"] if "effect" in top else [0] * len(top)
    colours = [RED if effect > 0 else BLUE if effect < 0 else GREY for effect in effects]
    axes.barh(range(len(top)), top["stability"], color=colours, height=0.7)
    axes.set(xlabel="Share of half-samples that select it", xlim=(0, 1))
    return picture(figure)


@STYLE
def representation(table: pd.DataFrame) -> str:
    figure = Figure((5, 4.2))
    axes = figure.subplots()
    classes = dict(list(table.groupby("truth")))
    size = min(16, 8000 / len(table))
    points = [axes.scatter(own["x"], own["y"], size, alpha=0.8, linewidths=0) for own in classes.values()]
    axes.legend(points, list(classes), loc="center left", bbox_to_anchor=(1, 0.5), markerscale=6 / size**0.5)
    axes.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
    return picture(figure)


@STYLE
def permutations(table: pd.DataFrame, observed: float) -> str:
    figure = Figure((5.5, 2.4))
    axes = figure.subplots()
    axes.hist(table["auc"], bins=20, color=GREY)
    axes.axvline(observed, color=BLUE, linewidth=2)
    axes.set(xlabel="AUC on shuffled labels (grey) and on the true ones (blue)", ylabel="Shuffles")
    return picture(figure)


def rows_figure(labels: Sequence[str], least: float = 0) -> tuple[Figure, Axes]:
    """Make axes with a labelled row for each label, and at least this many inches of figure."""
    figure = Figure((5.2, max(least, 0.3 + 0.25 * len(labels))))
    axes = figure.subplots()
    half = _LONGEST_LABEL // 2
    short = [text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[-half:]}" for text in labels]
    axes.set_yticks(range(len(labels)), short)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines.left.set_visible(False)
    axes.grid(axis="x", color="#e9edf2")
    axes.set_axisbelow(True)
    return figure, axes


def _unit_square(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((_SQUARE, _SQUARE))
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect=1)
    axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    return figure, axes
