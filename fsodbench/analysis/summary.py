"""Means over seeds, with their intervals."""

from dataclasses import fields

import pandas as pd
from scipy.special import stdtrit

from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.metrics.sizes import MIN_OBJECTS
from fsodbench.analysis.storage.flags import OUTDATED_COLUMNS

__all__ = ["MIN_OBJECTS", "summarise"]

_KEY_COLUMNS = ("study", "method", "dataset", "split", "shots", "group", "class", "size", "metric", "source")
_VALUE_COLUMNS = ["mean", "low", "high", "seeds", "objects", "too_few"]


def summarise(scores: pd.DataFrame) -> pd.DataFrame:
    """The mean over seeds and its 95% t-interval (NaN for one seed), in the order of `scores`.

    An interval over two or three seeds can exceed the range of AP, so it is clipped to [0, 1].
    Rows of different studies, classes, sources or protocols are never averaged together. Nor are
    outdated rows with current ones, or with those of another `archive` entry.
    """
    if scores.empty:
        return pd.DataFrame(
            columns=[*(key for key in _KEY_COLUMNS if key not in ("study", "class")), *_VALUE_COLUMNS]
        )
    candidates = (*_KEY_COLUMNS, *OUTDATED_COLUMNS, *(field.name for field in fields(Protocol)))
    keys = [key for key in candidates if key in scores.columns]
    summary = (
        scores.groupby(keys, sort=False, dropna=False)
        .agg(
            mean=("value", "mean"),
            error=("value", "sem"),
            seeds=("value", "size"),
            objects=("objects", "max"),
        )
        .reset_index()
    )
    margin = stdtrit(summary["seeds"].to_numpy() - 1, 0.975) * summary["error"]
    summary["low"], summary["high"] = ((summary["mean"] + offset).clip(0, 1) for offset in (-margin, margin))
    summary["too_few"] = summary["objects"] < MIN_OBJECTS
    return summary[[*keys, *_VALUE_COLUMNS]]
