"""A grid of images overlaid with heatmaps and boxes. All heatmaps use one colour scale."""

import textwrap
from dataclasses import dataclass
from itertools import batched
from math import ceil

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from fsodbench.reports.formatting import Record
from fsodbench.types import Floats

_CELL_PX = 168
_GAP_PX = 8
_TEXT_HEIGHT_PX = 17
_CELL_IN = 1.1
_TILES_PER_LINE = 6  # Approximately the width of a page.
_COLOUR_MAP = "viridis"


@dataclass(frozen=True, eq=False)
class Tile:
    """An image and its overlays. `boxes` and `point` are in the image's pixels."""

    image: Image.Image
    values: Floats | None = None
    boxes: tuple[Record, ...] = ()
    point: tuple[float, float] | None = None


TileGrid = dict[tuple[object, ...], dict[str, Tile]]  # By row key, which ends in its label, then by heading.


def count_lines(row: dict[str, Tile]) -> int:
    return ceil(len(row) / _TILES_PER_LINE)


def create_mosaic(grid: TileGrid, colour_bar_label: str, footer: str) -> Figure:
    """Return the tiles under their headings, wrapping long rows.

    The tiles are pasted into one image, because an `Axes` per tile is slow.
    """
    maps = [tile.values for row in grid.values() for tile in row.values() if tile.values is not None]
    low = min([0.0, *(values.min() for values in maps)])
    high = max([0.0, *(values.max() for values in maps)])
    norm = Normalize(low, high if high > low else 1)
    stride_px = _CELL_PX + _GAP_PX
    lines = [
        (str(key[-1]), [(_wrap_label(heading), tile, _blend_heatmap(tile, norm)) for heading, tile in items])
        for key, row in grid.items()
        for items in batched(row.items(), _TILES_PER_LINE)
    ]
    heading_heights = [
        _GAP_PX + _TEXT_HEIGHT_PX * max(heading.count("\n") + 1 for heading, _, _ in tiles)
        for _, tiles in lines
    ]
    image_heights = [max(image.height for _, _, image in tiles) for _, tiles in lines]
    bottoms = np.cumsum(np.add(heading_heights, image_heights))
    canvas = Image.new("RGB", (stride_px * max(len(tiles) for _, tiles in lines), bottoms[-1]), "white")

    width_in = _CELL_IN * canvas.width / stride_px + (1.0 if maps else 0.2)
    footer = textwrap.fill(footer, round(width_in * 20))
    height_in = _CELL_IN * canvas.height / stride_px + 0.3 + 0.1 * footer.count("\n")
    figure = Figure((round(width_in, 1), round(height_in, 1)), layout="compressed")
    ax = figure.subplots()
    for (_, tiles), top in zip(lines, (bottoms - image_heights).tolist(), strict=True):
        for index, (heading, tile, image) in enumerate(tiles):
            left = index * stride_px + (stride_px - image.width) // 2
            canvas.paste(image, (left, top))
            centre = (index + 0.5) * stride_px
            ax.text(centre, top - 2, heading, ha="center", va="bottom", size=6.5, in_layout=False)
            _draw_annotations(ax, tile, left, top, image.width / tile.image.width)
    ax.imshow(canvas, extent=(0, canvas.width, canvas.height, 0), interpolation="none")
    ax.set_xticks([])
    labels = [_wrap_label(label) for label, _ in lines]
    ax.set_yticks(bottoms - np.divide(image_heights, 2), labels, va="center")
    ax.tick_params(length=0, labelrotation=90)
    ax.set_frame_on(False)
    if maps:
        mappable = ScalarMappable(norm, _COLOUR_MAP)
        figure.colorbar(mappable, ax=ax, label=colour_bar_label, aspect=12 * len(lines), pad=0.01)
    figure.supxlabel(footer, fontsize=6, color="0.35")
    return figure


def _wrap_label(text: str) -> str:
    return "\n".join(textwrap.fill(line, 20) for line in text.splitlines())


def _blend_heatmap(tile: Tile, norm: Normalize) -> Image.Image:
    image = ImageOps.contain(tile.image, (_CELL_PX, _CELL_PX))
    if tile.values is None:
        return image
    resized = Image.fromarray(tile.values.astype(np.float32)).resize(image.size, Image.Resampling.BILINEAR)
    heatmap = Image.fromarray(colormaps[_COLOUR_MAP](norm(np.asarray(resized)), bytes=True)[..., :3])
    # The image is converted to greyscale, so that its colours cannot be mistaken for values.
    return Image.blend(image.convert("L").convert("RGB"), heatmap, 0.7)


def _draw_annotations(ax: Axes, tile: Tile, left: int, top: int, scale: float) -> None:
    for box in tile.boxes:
        x1, y1, x2, y2 = scale * np.array([box[key] for key in ("x1", "y1", "x2", "y2")]) + [left, top] * 2
        is_ground_truth = not isinstance(box["method"], str)
        colour = "white" if is_ground_truth else "#FFE14D"
        for edge, width in (("black", 1.4), (colour, 0.7)):
            ax.add_artist(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=edge, linewidth=width))
        is_right_aligned = x1 - left > 0.6 * _CELL_PX
        ax.text(
            x2 if is_right_aligned else x1,
            y1,
            box["class"] if is_ground_truth else f"{box['class']} {box['score']:.2f}",
            fontsize=5,
            ha="right" if is_right_aligned else "left",
            va="bottom" if y1 - top > 12 else "top",
            bbox={"facecolor": colour, "linewidth": 0, "pad": 0.4, "alpha": 0.85},
            in_layout=False,
        )
    if tile.point:
        x, y = tile.point
        ax.plot(left + scale * x, top + scale * y, "P", color="white", mec="black", ms=7)
