"""Figures that contain a dataset's images: heatmaps and detections, with a column per method."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from PIL import Image

from fsodbench.errors import UserError
from fsodbench.reports.formatting import Record, format_heading, format_list
from fsodbench.reports.frames import select_rows, to_records
from fsodbench.reports.glossary import format_plot_footer
from fsodbench.reports.plots.mosaic import Tile, TileGrid, count_lines, create_mosaic
from fsodbench.reports.plots.rendering import RenderedFigure, render_figure
from fsodbench.reports.study import Setting, StudyResults
from fsodbench.types import Floats

_MAX_LINES = 6
_MAX_BOXES = 12
_GROUND_TRUTH_HEADING = "Ground truth"


class _FigureSpec(NamedTuple):
    name: str
    map_kinds: tuple[str, ...]
    colour_bar_label: str
    caption: str


_FIGURE_SPECS = (
    _FigureSpec(
        "attention", ("attention",), "Attention", "Attention from each position to the supports of the class."
    ),
    _FigureSpec(
        "class_score",
        ("class_score",),
        "Class score",
        "Class score maps, not attention: each detector's output.",
    ),
    _FigureSpec(
        "prototypes",
        ("features", "assigned"),
        "Scaled to [0, 1]",
        "Query features beside the prototypes assigned to them, summed over channels (as FPD's Figure 10).",
    ),
    _FigureSpec(
        "feature_queries",
        ("feature_query",),
        "Attention",
        "Each feature query's attention over a support of its class (as FPD's Figures 6 to 9).",
    ),
    _FigureSpec(
        "point_attention",
        ("point_attention",),
        "Attention",
        "Attention from the marked point over a support.",
    ),
)


def render_heatmap_figures(study: StudyResults) -> list[RenderedFigure]:
    """Render the first seed at each split's highest shot count. Call it inside `use_paper_style`."""
    directory = study.directory / "heatmaps"
    load_image = cache(partial(_load_image, directory))
    maps = study.get_table("heatmaps/maps")
    maps = maps.loc[maps["method"].isin(study.styles)]  # A method that left the study has no scores.
    arrays = _load_arrays(directory / "maps.npz", set(maps["array"]))
    maps = maps.assign(image=pd.Series([load_image(name) for name in maps["picture"]], maps.index, object))
    boxes = study.get_table("heatmaps/boxes")
    outdated = set(study.get_outdated_rows("heatmaps/maps")[["method", "split"]].itertuples(False, None))
    boxes = boxes.loc[[key not in outdated for key in boxes[["method", "split"]].itertuples(False, None)]]

    figures: list[RenderedFigure] = []
    for split in study.splits:
        split_maps = select_rows(maps, split=split)
        split_boxes = select_rows(boxes, split=split)
        mapped_counts = [shots for shots in study.shots if len(select_rows(split_maps, shots=shots))]
        # `boxes.csv` has no shot count: it is written with the maps, at the highest one.
        shots = max(mapped_counts or study.shots, key=lambda count: -1 if count == "all" else count)
        if mapped_counts:
            rows = select_rows(split_maps, shots=shots)
            rows = select_rows(rows, seed=rows["seed"].min())
            figures += _render_maps(study, (split, shots), rows, split_boxes, arrays)
        figures += _render_detections(study, (split, shots), split_boxes, load_image)
    return figures


def _load_image(directory: Path, name: str) -> Image.Image:
    if Path(name).name != name:
        raise UserError(f"`picture` must be the name of a file in {directory}, got {name!r}.")
    with Image.open(directory / name) as image:
        return image.convert("RGB")


def _load_arrays(path: Path, keys: set[str]) -> dict[str, Floats]:
    if not keys:
        return {}
    try:
        with np.load(path) as archive:
            arrays = {key: archive[key].astype(np.float64) for key in keys}
    except (KeyError, ValueError, EOFError, BadZipFile) as error:
        raise UserError(f"{path} does not contain the arrays that maps.csv names: {error}") from None
    for key, values in arrays.items():
        if values.ndim != 2 or not values.size or not np.isfinite(values).all():
            raise UserError(f"{path}: {key!r} is not a two-dimensional array of finite numbers.")
    return arrays


def _select_ground_truth(boxes: pd.DataFrame) -> tuple[Record, ...]:
    return tuple(to_records(boxes.loc[boxes["method"].isna()].drop(columns="example").drop_duplicates()))


def _render_detections(
    study: StudyResults, setting: Setting, boxes: pd.DataFrame, load_image: Callable[[str], Image.Image]
) -> Iterator[RenderedFigure]:
    if not (methods := [method for method in study.styles if method in set(boxes["method"])]):
        return
    grid: TileGrid = {}
    for name in boxes["picture"].unique():
        image_boxes = select_rows(boxes, picture=name)
        tiles = {_GROUND_TRUTH_HEADING: Tile(load_image(name), boxes=_select_ground_truth(image_boxes))}
        for method in methods:
            detections = select_rows(image_boxes, method=method).nlargest(_MAX_BOXES, "score")
            tiles[study.styles[method].name] = Tile(load_image(name), boxes=tuple(to_records(detections)))
        grid[name, ""] = tiles
    caption = f"Detections, at most {_MAX_BOXES} per image (as FPD's Figure 4)."
    caption += f" With {study.format_setting(setting)}."
    yield _render_grid(study, setting, "detections", caption, grid, methods)


def _render_maps(
    study: StudyResults, setting: Setting, maps: pd.DataFrame, boxes: pd.DataFrame, arrays: dict[str, Floats]
) -> Iterator[RenderedFigure]:
    method_indices = {method: index for index, method in enumerate(study.styles)}
    rows = sorted(to_records(maps), key=lambda row: (row["example"], method_indices[row["method"]]))
    queries = {row["example"]: row for row in rows if row["side"] == "query"}
    for spec in _FIGURE_SPECS:
        grid: TileGrid = {}
        figure_rows = [row for row in rows if row["kind"] in spec.map_kinds]
        substituted_methods = set[str]()
        if spec.name == "attention" and figure_rows:
            # A method without attention gets its class scores, so that every method has a column.
            methods = {row["method"] for row in figure_rows}
            figure_rows = [
                row
                for row in rows
                if row["kind"] == ("attention" if row["method"] in methods else "class_score")
            ]
            substituted_methods = {row["method"] for row in figure_rows} - methods
        for row in figure_rows:
            heading = study.styles[row["method"]].name
            tile = Tile(row["image"])
            key = row["example"], row["picture"], row["class"]
            leading_tiles = {"Support": tile}
            if row["kind"] == "feature_query":
                key = row["picture"], row["method"], f"{row['class']}, {heading}"
                heading = f"Query {row['index']:g}"
            elif row["kind"] == "point_attention":
                if query := queries.get(row["example"]):
                    query_tile = Tile(query["image"], point=(row["point_x"], row["point_y"]))
                    leading_tiles = {"Query": query_tile, **leading_tiles}
            else:
                if len(spec.map_kinds) > 1 or substituted_methods:
                    heading += f"\n{format_heading(row['kind']).lower()}"
                class_boxes = select_rows(boxes, picture=row["picture"], **{"class": row["class"]})
                query_tile = replace(tile, boxes=_select_ground_truth(class_boxes))
                leading_tiles = {_GROUND_TRUTH_HEADING if len(boxes) else "Query": query_tile}
            grid.setdefault(key, leading_tiles)[heading] = replace(tile, values=arrays[row["array"]])
        if not grid:
            continue
        caption = spec.caption
        colour_bar_label = spec.colour_bar_label
        if substituted_methods:
            names = [style.name for method, style in study.styles.items() if method in substituted_methods]
            caption += f" There is no attention in {format_list(names)}, so the class score is shown instead."
            colour_bar_label += " or class score"
        caption += f" With {study.format_setting(setting)}, seed {maps['seed'].min():g}."
        caption += " All maps use one colour scale."
        methods = {row["method"] for row in figure_rows}
        yield _render_grid(study, setting, spec.name, caption, grid, methods, colour_bar_label)


def _render_grid(
    study: StudyResults,
    setting: Setting,
    stem: str,
    caption: str,
    grid: TileGrid,
    methods: Collection[str],
    colour_bar_label: str = "",
) -> RenderedFigure:
    line_totals = accumulate(map(count_lines, grid.values()))
    example_count = max(1, sum(total <= _MAX_LINES for total in line_totals))
    if example_count < len(grid):
        caption += f" The first {example_count} of {len(grid)} examples."
    footer = format_plot_footer(study, (method for method in study.styles if method in methods))
    figure = create_mosaic(dict(list(grid.items())[:example_count]), colour_bar_label, footer)
    split, shots = setting
    name = study.get_file_name(stem, split)
    return render_figure(
        figure, name, "maps", caption, {"split": split, "shots": str(shots)}, has_images=True
    )
