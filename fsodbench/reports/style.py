"""The display name, colour and marker of each method."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D


@dataclass(frozen=True)
class PlotStyle:
    name: str
    colour: str
    marker: Any  # A hashable matplotlib marker: a code, (sides, style, angle), or vertices.

    def format_svg_points(self, size_px: float) -> str:
        """Return the marker's outline as the `points` of an SVG polygon, centred on the origin."""
        marker = MarkerStyle(self.marker)
        # Curves are flattened to a tolerance of about one unit, so the outline is first enlarged.
        (outline,) = marker.get_path().to_polygons(marker.get_transform() + Affine2D().scale(100))
        return " ".join(f"{x:.1f},{-y:.1f}" for x, y in np.asarray(outline)[:-1] * size_px / 100)

    def create_legend_handle(self) -> Line2D:
        return Line2D([], [], color=self.colour, marker=self.marker, linestyle="", label=self.name)


PlotStyles = dict[str, PlotStyle]

_HOURGLASS = ((-1, -1), (1, -1), (-1, 1), (1, 1), (-1, -1))
_BOW_TIE = tuple((y, x) for x, y in _HOURGLASS)
_WIDE_RECTANGLE = ((-2, -1), (2, -1), (2, 1), (-2, 1), (-2, -1))
_TALL_RECTANGLE = tuple((y, x) for x, y in _WIDE_RECTANGLE)
_WIDE_DIAMOND = ((-5, 0), (0, -3), (5, 0), (0, 3), (-5, 0))
_LOWER_LEFT_TRIANGLE = ((-1, -1), (1, -1), (-1, 1), (-1, -1))
_LOWER_RIGHT_TRIANGLE = ((-1, -1), (1, -1), (1, 1), (-1, -1))
_UPPER_RIGHT_TRIANGLE = tuple((-x, -y) for x, y in _LOWER_LEFT_TRIANGLE)

# No two have the same colour or marker. The first ten colours are Paul Tol's colour-blind-safe "muted"
# scheme and black. The others are at least 0.12 in Oklab from all the rest and from `_FALLBACK_COLOURS`.
_BUILT_IN_STYLES = {
    "meta_rcnn": ("Meta R-CNN", "#332288", "s"),
    "drd": ("DRD", "#88CCEE", "v"),
    "ffa": ("FFA", "#117733", "o"),
    "xqsa": ("XQSA", "#CC6677", "D"),
    "frw": ("FRW", "#DDCC77", "^"),
    "dana": ("DANA", "#44AA99", "P"),
    "cam": ("CAM", "#999933", "X"),
    "tfa": ("TFA", "#882255", "p"),
    "scalemix": ("ScaleMix", "#AA4499", "h"),
    "proto_rcnn": ("Proto R-CNN", "#000000", "*"),
    "fsod_vfm": ("FSOD-VFM", "#FF88FF", "<"),
    "defrcn": ("DeFRCN", "#22DD44", ">"),
    "fsce": ("FSCE", "#9977FF", "d"),
    "mask_proto": ("MaskProto", "#6633DD", _HOURGLASS),
    "mpsr": ("MPSR", "#442233", _BOW_TIE),
    "retentive": ("Retentive R-CNN", "#004400", _WIDE_RECTANGLE),
    "fadi": ("FADI", "#00AA00", _TALL_RECTANGLE),
    "vfa": ("VFA", "#FF99AA", _WIDE_DIAMOND),
    "fsdetview": ("FSDetView", "#996600", _LOWER_LEFT_TRIANGLE),
    "dcnet": ("DCNet", "#770099", _LOWER_RIGHT_TRIANGLE),
    "meta_frcnn": ("Meta Faster R-CNN", "#66DDAA", (4, 1, 0)),
    "meta_detr": ("Meta-DETR", "#DD55CC", _UPPER_RIGHT_TRIANGLE),
    "fct": ("FCT", "#8877AA", (8, 1, 0)),
}
_, _BUILT_IN_COLOURS, MARKERS = zip(*_BUILT_IN_STYLES.values(), strict=True)
_FALLBACK_COLOURS = ("#EE7733", "#0077BB", "#555555", "#CC3311", "#AAAAAA", "#33BBEE", "#664400", "#EE3377")


def assign_styles(methods: Sequence[str]) -> PlotStyles:
    """Return a style for each method, in the order of `methods`.

    Up to `len(MARKERS)` methods differ in both colour and marker, and more differ in at least one. A label
    without a built-in style is hashed, so its style is stable across reports unless it collides.
    """
    styles = {
        method: PlotStyle(method if name in methods else name, colour, marker)
        for method, (name, colour, marker) in _BUILT_IN_STYLES.items()
        if method in methods
    }
    for method in sorted(set(methods) - styles.keys()):
        offset = zlib.crc32(method.encode()) % len(_FALLBACK_COLOURS)
        colours = (*_FALLBACK_COLOURS[offset:], *_FALLBACK_COLOURS[:offset], *_BUILT_IN_COLOURS)
        colour = min(colours, key=Counter(style.colour for style in styles.values()).__getitem__)
        # A marker that already has this colour is the last choice.
        penalties = Counter[Any]()
        for style in styles.values():
            penalties[style.marker] += len(styles) + 1 if style.colour == colour else 1
        marker = min((*MARKERS[offset:], *MARKERS[:offset]), key=penalties.__getitem__)
        styles[method] = PlotStyle(method, colour, marker)
    return {method: styles[method] for method in methods}
