"""The `heatmaps` directory of a study's results: example maps from one run of each method and split."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fsodbench.analysis.storage.archive import archive_rows
from fsodbench.analysis.storage.flags import get_archive_names
from fsodbench.analysis.storage.results import Results, Run
from fsodbench.bench.attention import maps as attention
from fsodbench.bench.results.result_index import RUN_COLUMNS, Row
from fsodbench.data.files import write_file

Tables = dict[str, pd.DataFrame]
_GENERATED_FILE_PATTERN = r"[0-9a-f]{16}\.jpg|maps\.(csv|npz)|boxes\.csv"


def read_attention_tables(directory: Path, labels: Row) -> Tables:
    """An attention job's non-empty tables, with the scores averaged over its images."""
    tables = {name: pd.read_parquet(directory / f"{name}.parquet") for name in attention.TABLES}
    tables = {name: table for name, table in tables.items() if len(table)}
    if "map_scores" in tables:
        by_kind = tables["map_scores"].groupby("kind")
        tables["map_scores"] = by_kind.mean().round(4).assign(maps=by_kind.size()).reset_index()
    if "level_draw" in tables:
        by_strides = tables["level_draw"].groupby(["query_stride", "support_stride"])
        tables["level_draw"] = by_strides.mean().round(4).reset_index()
    return {name: pd.DataFrame(labels | dict(frame.items())) for name, frame in tables.items()}


def update_examples(results: Results, new_examples: Mapping[Run, tuple[Path, Tables]]) -> None:
    """Replace methods' examples with those of `new`. `results` is that of an open transaction."""
    directory = results.directory / "heatmaps"
    replaced_keys = {run.key[:2] for run in new_examples}
    maps = results.read_table("heatmaps/maps")
    boxes = results.read_table("heatmaps/boxes")
    old_names = {"maps.csv", "maps.npz", "boxes.csv", *maps.get("picture", ()), *boxes.get("picture", ())}
    keys = list(maps.reindex(columns=RUN_COLUMNS).itertuples(index=False, name=None))
    kept_mask = [key[:2] not in replaced_keys for key in keys]
    all_maps = []
    all_boxes = []
    arrays = {}
    if any(kept_mask):
        kept_keys = {key[:2] for key, is_kept in zip(keys, kept_mask, strict=True) if is_kept}
        # Ground-truth boxes have no method. A split's new examples include them.
        kept_keys |= {("", split) for _, split in kept_keys} - {("", split) for _, split in replaced_keys}
        box_keys = zip(boxes["method"].fillna(""), boxes["split"], strict=True)
        all_maps.append(maps.loc[kept_mask])
        all_boxes.append(boxes.loc[[box_key in kept_keys for box_key in box_keys]])
        with np.load(directory / "maps.npz") as stored:
            arrays = {name: stored[name] for name in all_maps[0]["array"] if name in stored}
    for source, tables in new_examples.values():
        if "maps" in tables:
            prefix = f"run{source.name[:8]}"
            all_maps.append(tables["maps"].assign(array=prefix + tables["maps"]["array"]))
            new_boxes = tables["boxes"].drop(columns=["shots", "seed"])
            all_boxes.append(new_boxes.assign(method=new_boxes["method"].where(new_boxes["score"].notna())))
            with np.load(source / "maps.npz") as stored:
                arrays |= {prefix + name: stored[name].astype(np.float16) for name in stored}
            for image_path in (source / name for name in {*tables["maps"]["picture"], *new_boxes["picture"]}):
                write_file(results.get_write_path(directory / image_path.name), image_path.read_bytes())

    referenced_arrays = {name for table in all_maps for name in table["array"]}
    entries = zip(maps.get("array", ()), get_archive_names(maps), strict=True)
    archive_rows(
        results, {"heatmaps/maps": [name not in referenced_arrays and not entry for name, entry in entries]}
    )
    referenced_names = set()
    if all_maps:
        order = ["split", "method"]
        maps, boxes = (
            pd.concat(frames).sort_values(order, kind="stable") for frames in (all_maps, all_boxes)
        )
        np.savez_compressed(buffer := io.BytesIO(), **dict(sorted(arrays.items())))
        write_file(results.get_write_path(directory / "maps.npz"), buffer.getvalue())
        results.write_table("heatmaps/boxes", boxes.drop_duplicates())
        results.write_table("heatmaps/maps", maps)
        referenced_names = {*maps["picture"], *boxes["picture"], "maps.csv", "maps.npz", "boxes.csv"}
    for name in old_names - referenced_names:
        if re.fullmatch(_GENERATED_FILE_PATTERN, name) and (directory / name).is_file():
            results.delete_file(directory / name)
