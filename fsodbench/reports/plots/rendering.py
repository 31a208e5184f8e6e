"""Render figures to PNG and PDF deterministically."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

# One and two columns of a conference paper.
COLUMN_WIDTH_IN = 3.3
PAGE_WIDTH_IN = 6.9

_RC_PARAMS = {
    "font.family": "DejaVu Sans",  # Bundled with matplotlib, so the glyphs are the same on every machine.
    "font.size": 7.5,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), "0.15"
    ),
    "axes.axisbelow": True,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.solid_capstyle": "round",
    "lines.markersize": 3.8,
    "lines.markeredgewidth": 0.6,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.0,
    "legend.handletextpad": 0.4,
    "text.parse_math": False,  # A "$" in a label must not start mathtext.
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
}


@contextmanager
def use_paper_style() -> Iterator[None]:
    """Apply `_RC_PARAMS` over matplotlib's defaults, ignoring the user's configuration."""
    with matplotlib.style.context(["default", _RC_PARAMS]):
        yield


@dataclass(frozen=True)
class RenderedFigure:
    """An encoded figure. The page shows it when the menu selection matches `filters`."""

    name: str
    section: str
    caption: str
    files: dict[str, bytes]  # By file extension.
    preview: bytes  # Embedded in the page.
    preview_media_type: str
    width_in: float
    filters: dict[str, str] = field(default_factory=dict)


def _quantise_colours(image: Image.Image) -> Image.Image:
    """Return a palette image in which flat areas keep their exact colours."""
    quantised = image.quantize(192, Image.Quantize.MAXCOVERAGE)
    # The quantiser's entries are extreme colours. Each is replaced by the commonest colour that maps to it.
    indices = Image.frombytes("L", image.size, quantised.tobytes())
    counts = Image.merge("RGBA", (*image.split(), indices)).getcolors(image.width * image.height)
    palette = bytearray(3 * 192)
    for _, (*colour, index) in sorted(cast(list[tuple[int, tuple[int, ...]]], counts)):
        palette[3 * index : 3 * index + 3] = colour
    quantised.putpalette(bytes(palette))
    return quantised


def render_figure(
    figure: Figure,
    name: str,
    section: str,
    caption: str,
    filters: dict[str, str],
    *,
    has_images: bool = False,
) -> RenderedFigure:
    """Encode `figure` as PNG and PDF, without timestamps or versions. Call it inside `use_paper_style`."""
    figure.set_dpi(160 if has_images else 300)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    figure.set_layout_engine(None)  # The PDF reuses this layout, which takes half the rendering time.
    image = Image.frombytes("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba())).convert("RGB")
    pdf = io.BytesIO()
    with matplotlib.rc_context({"pdf.compression": 1 if has_images else 9}):
        figure.savefig(pdf, format="pdf", metadata=dict.fromkeys(("CreationDate", "Creator", "Producer")))
    png = io.BytesIO()
    if has_images:
        image.save(png, "PNG", compress_level=1)
        image.save(preview := io.BytesIO(), "JPEG", quality=82)
    else:
        _quantise_colours(image).save(preview := png, "PNG")
    files = {"png": png.getvalue(), "pdf": pdf.getvalue()}
    media_type = "image/jpeg" if has_images else "image/png"
    return RenderedFigure(
        name, section, caption, files, preview.getvalue(), media_type, figure.get_figwidth(), filters
    )
