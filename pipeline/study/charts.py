"""The charts of a report, each drawn from a table that is also written out."""

import io
from collections.abc import Sequence

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brainbraid.pipeline.pages import embed

BLUE, RED, GREY = "#1a5fb4", "#c01c28", "#7a8594"
STYLE = rc_context(
    {
        "text.parse_math": False,  # a dollar in a user's name is a dollar
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "font.size": 9,
        "legend.frameon": False,
    }
)
_LONGEST_LABEL = 62


def picture(figure: Figure) -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=105, bbox_inches="tight", metadata={"Software": None})
    return embed(stream.getvalue())


@STYLE
def intervals(table: pd.DataFrame, labels: Sequence[str], leading: int = 0) -> str:
    """Draw AUCs with their intervals; the first ``leading`` rows stand out."""
    figure, axes = rows_figure(labels)
    colours = [BLUE if row < leading or not leading else GREY for row in range(len(table))]
    axes.hlines(range(len(table)), table["auc_low"], table["auc_high"], colours)
    axes.scatter(table["auc"], range(len(table)), c=colours, zorder=3)
    axes.axvline(0.5, color=GREY, linestyle=":")
    axes.set(xlabel="AUC, with its 95% interval", xlim=(min(0.4, table["auc_low"].min() - 0.02), 1.01))
    return picture(figure)


@STYLE
def roc_and_calibration(roc: pd.DataFrame, calibration: pd.DataFrame, shown: Sequence[str]) -> str:
    figure = Figure((9.5, 4.2))
    left, right = figure.subplots(1, 2)
    for number, name in reversed(list(enumerate(shown))):
        curve = roc[roc["model"] == name]
        width = 1.1 if number else 2.2
        left.plot(
            curve["false_positive_rate"], curve["true_positive_rate"], f"C{number}", lw=width, label=name
        )
    left.legend(loc="lower right", reverse=True)
    left.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
    right.plot(calibration["predicted"], calibration["observed"], "o-")
    right.set(title=f"Calibration of {shown[0]}", xlabel="Predicted probability", ylabel="Observed share")
    for axes in (left, right):
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect=1)
    return picture(figure)


@STYLE
def modality_weights(table: pd.DataFrame) -> str:
    figure, axes = rows_figure(table["modality"].tolist())
    axes.barh(range(len(table)), table["weight"], color=BLUE, height=0.6)
    axes.hlines(range(len(table)), table["lowest"], table["highest"], "black")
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
    figure = Figure((5.5, 4.5))
    axes = figure.subplots()
    classes = dict(list(table.groupby("truth")))
    points = [axes.scatter(own["x"], own["y"], s=12, alpha=0.8) for own in classes.values()]
    axes.legend(points, list(classes), loc="center left", bbox_to_anchor=(1, 0.5))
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


def rows_figure(labels: Sequence[str]) -> tuple[Figure, Axes]:
    figure = Figure((5.5, 0.5 + 0.24 * len(labels)))
    axes = figure.subplots()
    half = _LONGEST_LABEL // 2
    short = [text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[-half:]}" for text in labels]
    axes.set_yticks(range(len(labels)), short)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    return figure, axes
