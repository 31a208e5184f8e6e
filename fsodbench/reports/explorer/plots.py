"""Plots of an `ErrorAnalysis`' tables. Each takes one method's rows and an `Axes`, and returns the `Axes`."""

from collections.abc import Iterable
from functools import partial

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fsodbench.analysis.failures.summaries import COUNTED_OUTCOMES

# Okabe and Ito's colour-blind-safe palette, which the page's boxes share.
OUTCOME_COLOURS = {
    "hit": "#009E73",
    "missed": "#D55E00",
    "wrong_class": "#CC79A7",
    "poor_box": "#E69F00",
    "duplicate": "#56B4E9",
    "background": "#0072B2",
    "ignored": "#999999",
}
_STAGE_COLOURS = {"proposals": "#56B4E9", "any_class": "#E69F00", "hit": "#009E73"}
_MAX_LABEL_LENGTH = 24
_MAX_LARGE_FONT_CLASSES = 12


def plot_class_errors(class_errors: pd.DataFrame, ax: Axes, max_classes: int = 20) -> Axes:
    """Stacked counts of each error type, for the `max_classes` classes with the most errors."""
    errors = [outcome for outcome in COUNTED_OUTCOMES if outcome != "hit"]
    rows = class_errors.assign(total=class_errors[errors].sum(axis=1)).nlargest(max_classes, "total")
    counts = rows.assign(position=range(len(rows))).melt("position", errors, "outcome", "count")
    sns.histplot(
        counts,
        y="position",
        weights="count",
        hue="outcome",
        palette=OUTCOME_COLOURS,
        multiple="stack",
        discrete=True,
        shrink=0.8,
        alpha=1,
        linewidth=0,
        ax=ax,
    )
    ax.set_yticks(range(len(rows)), _shorten_labels(rows["class"]))
    ax.set(xlabel="Errors", ylabel=None, ylim=(len(rows) - 0.5, -0.5))
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return _move_legend(ax)


def plot_confusion(confusion: pd.DataFrame, ax: Axes, max_classes: int = 20) -> Axes:
    """Counts among the `max_classes` most confused classes, coloured by their fraction of the whole row."""
    errors = confusion["count"].where(confusion["class"] != confusion["predicted_class"], 0)
    cells = confusion.assign(errors=errors).melt("errors", ["class", "predicted_class"], value_name="name")
    classes = sorted(cells.groupby("name")["errors"].sum().nlargest(max_classes).index)
    keys = [*classes, ""]  # No class has an empty name, so it stands for none.
    counts = confusion.fillna("").pivot_table("count", "class", "predicted_class", "sum", fill_value=0)
    fractions, counts = (
        table.reindex(index=keys, columns=keys, fill_value=0)
        for table in (counts.div(counts.sum(axis=1), axis=0), counts)
    )
    labels = _shorten_labels(classes)
    sns.heatmap(
        fractions,
        vmin=0,
        vmax=1,
        cmap="Blues",
        mask=counts == 0,
        annot=counts,
        fmt=".0f",
        annot_kws={"size": 7 if len(classes) <= _MAX_LARGE_FONT_CLASSES else 5},
        xticklabels=[*labels, "(no detection)"],
        yticklabels=[*labels, "(background)"],
        cbar_kws={"label": "Fraction of the row"},
        linewidths=0.3,
        linecolor="0.92",
        ax=ax,
    )
    ax.set(xlabel="Predicted class", ylabel="True class")
    ax.tick_params("x", labelrotation=90)
    ax.tick_params("y", labelrotation=0)
    return ax


def plot_precision_recall(precision_recall: pd.DataFrame, ax: Axes, max_classes: int = 10) -> Axes:
    """The mean curve of all classes in black, and the curves of the `max_classes` with the lowest AP50."""
    classes = precision_recall.groupby("class")["precision"].mean().nsmallest(max_classes).index
    draw_curve = partial(sns.lineplot, x="recall", y="precision", errorbar=None, drawstyle="steps-pre", ax=ax)
    for name, label in zip(classes, _shorten_labels(classes), strict=True):
        # The leading space keeps a name that starts with an underscore in the legend.
        draw_curve(precision_recall[precision_recall["class"] == name], label=f" {label}", linewidth=0.8)
    draw_curve(precision_recall, label=" (mean)", color="black", linewidth=1.6)
    ax.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    return _move_legend(ax)


def plot_proposal_recall(proposal_recall: pd.DataFrame, ax: Axes) -> Axes:
    """Recall after each stage, by size. Each size is labelled with its number of objects."""
    sizes = proposal_recall["size"] + "\n" + proposal_recall["objects"].map("{:,}".format)
    rows = proposal_recall.assign(size=sizes)
    sns.barplot(rows, x="size", y="recall", hue="stage", palette=_STAGE_COLOURS, saturation=1, ax=ax)
    ax.set(xlabel="Size, and number of objects", ylabel="Recall at IoU 0.5", ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _move_legend(ax)


def _shorten_labels(names: Iterable[str]) -> list[str]:
    return [name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: _MAX_LABEL_LENGTH - 1]}…" for name in names]


def _move_legend(ax: Axes) -> Axes:
    if ax.get_legend():
        sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1), title=None)
    return ax
