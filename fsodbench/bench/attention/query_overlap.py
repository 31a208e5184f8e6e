"""The overlap between the attention maps of a class's feature queries: the measure behind FPD's claim F8."""

from itertools import combinations

import pandas as pd
import torch
from torch import Tensor

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.methods.aggregator import get_aggregator
from fsodbench.methods.contract import FewShotDetector, Support


def compute_overlap(maps: Tensor) -> tuple[float, float]:
    """The histogram intersection of two queries' maps on one support, and its value by chance.

    `maps` is [K, queries, h, w]; both are means over shots and pairs. Identical maps give 1 and disjoint
    ones 0. Chance shuffles the cells of one map, so it is near 1 for flat maps and near 0 for sharp ones.
    """
    cells = maps.flatten(2) / maps.sum(dim=(2, 3))[..., None]
    pair_overlaps = [
        (a.minimum(b).sum(dim=1).mean(), a[:, :, None].minimum(b[:, None]).mean(dim=2).sum(dim=1).mean())
        for a, b in combinations(cells.unbind(dim=1), 2)
    ]
    overlap, chance = torch.tensor(pair_overlaps).mean(dim=0).tolist()
    return overlap, chance


@torch.no_grad()
def record_feature_query_maps(
    model: FewShotDetector, support: Support, label: int, runtime: Runtime
) -> tuple[Tensor, int] | None:
    """A class's maps [K, queries, h, w] over its supports, and their level; None without feature queries."""
    if (aggregator := get_aggregator(model)) is None:
        return None
    with aggregator.tap.record_maps() as taps, runtime.activate():
        model.encode(support.take([label]))
    return next(((x[0], level) for (kind, _, level), x in taps.items() if kind == "feature_query"), None)


def tabulate_query_overlap(
    model: FewShotDetector, support: Support, classes: tuple[str, ...], runtime: Runtime
) -> pd.DataFrame:
    """A row for each class; none unless classes have several feature queries."""
    rows = []
    for label, name in enumerate(classes):
        recorded = record_feature_query_maps(model, support, label, runtime)
        if recorded is None or recorded[0].shape[1] < 2:
            break
        rows.append((name, *compute_overlap(recorded[0].cpu())))
    return pd.DataFrame(rows, columns=["class", "overlap", "chance"])
