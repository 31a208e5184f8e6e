"""The figure of `fsodbench heatmap`: a row and a colour scale per kind of map, and a column per method."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from fsodbench.data.files import write_file
from fsodbench.data.overwrite import CHECKSUM_PLACEHOLDER, check_output_file, embed_checksum
from fsodbench.errors import UserError
from fsodbench.reports.plots.rendering import use_paper_style
from fsodbench.reports.style import assign_styles

_CREATOR = "fsodbench heatmap"
_CREATOR_METADATA_KEYS = {".png": "Software", ".pdf": "Creator"}
_CELL_IN = 2.0
_MAX_IMAGE_PX = 640
_COLOUR_BAR_LABELS = {
    "attention": "Attention to the class's supports",
    "class_score": "Class score, not attention",
    "features": "Query features, scaled to [0, 1]",
    "assigned": "Assigned prototypes, scaled to [0, 1]",
    "point_attention": "Attention from the point (1 is uniform)",
    "feature_query": "Attention of each feature query",
}
_SUPPORT_MAP_KINDS = ("point_attention", "feature_query")


class Heatmap(Protocol):
    """The attributes that the figure reads from each map of `fsodbench.heatmap`."""

    @property
    def method(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def index(self) -> int: ...
    @property
    def picture(self) -> NDArray[np.uint8]: ...
    @property
    def values(self) -> NDArray[Any]: ...


def check_figure_path(path: Path, *, overwrite: bool = False) -> None:
    """Reject an unsupported extension and, without `overwrite`, any file but an unmodified earlier figure."""
    if path.suffix.lower() not in _CREATOR_METADATA_KEYS:
        raise UserError(f"The figure's name must end in .png or .pdf, got {path}.")
    check_output_file(path, overwrite=overwrite)


def write_map_figure(
    maps: Sequence[Heatmap], point: tuple[float, float], title: str, path: Path, *, overwrite: bool = False
) -> None:
    """Write `maps` to `path` as one figure. `point` is in the query image's pixels."""
    check_figure_path(path, overwrite=overwrite)
    if not maps:
        raise UserError(
            f"Cannot write {path}: the selected methods provide no attention or class score maps."
        )
    suffix = path.suffix.lower()
    buffer = io.BytesIO()
    with use_paper_style():
        figure = _create_map_figure(maps, point, title)
        figure.savefig(
            buffer, format=suffix[1:], dpi=200, metadata={_CREATOR_METADATA_KEYS[suffix]: _CREATOR}
        )
    # PNG readers ignore bytes after the last chunk, and in a PDF this line is a comment.
    write_file(path, embed_checksum(buffer.getvalue() + f"%{CHECKSUM_PLACEHOLDER}\n".encode()))


def _create_map_figure(maps: Sequence[Heatmap], point: tuple[float, float], title: str) -> Figure:
    rows = {
        kind: row
        for kind in _COLOUR_BAR_LABELS
        if (row := [heatmap for heatmap in maps if heatmap.kind == kind])
    }
    column_count = 1 + max(map(len, rows.values()))
    styles = assign_styles(list(dict.fromkeys(heatmap.method for heatmap in maps)))
    figure = Figure((_CELL_IN * column_count + 0.8, (_CELL_IN + 0.2) * len(rows) + 0.3), layout="constrained")
    figure.suptitle(title, wrap=True)
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False)
    for (kind, row), axes in zip(rows.items(), axes_grid, strict=True):
        norm = Normalize(0, max(float(heatmap.values.max()) for heatmap in row) or 1)
        for ax, heatmap in zip(axes, [row[0], *row], strict=False):
            image = Image.fromarray(heatmap.picture)
            extent = (0, image.width, image.height, 0)
            image.thumbnail((_MAX_IMAGE_PX, _MAX_IMAGE_PX))
            if ax is axes[0]:
                ax.imshow(image, extent=extent)
                ax.set_title("Support" if kind in _SUPPORT_MAP_KINDS else "Query")
                if kind not in _SUPPORT_MAP_KINDS and "point_attention" in rows:
                    ax.plot(*point, "P", color="white", mec="black", ms=8)
                continue
            # The image is converted to greyscale, so that its colours cannot be mistaken for values.
            ax.imshow(image.convert("L").convert("RGB"), extent=extent)
            overlay = ax.imshow(
                heatmap.values, "viridis", norm, alpha=0.7, extent=extent, interpolation="bilinear"
            )
            ax.set_title(styles[heatmap.method].name + f", query {heatmap.index}" * (kind == "feature_query"))
        colour_bar_ax = axes[len(row)].inset_axes((1.04, 0, 0.05, 1))
        figure.colorbar(overlay, cax=colour_bar_ax, label=_COLOUR_BAR_LABELS[kind])
        for ax in axes:
            ax.set_axis_off()
    return figure
