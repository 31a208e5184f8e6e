"""Writing the explorer's directory: the page, its images and figures, and the tables."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from fsodbench.analysis.failures.analysis import ErrorAnalysis
from fsodbench.analysis.storage.csv_tables import encode_large_csv
from fsodbench.data.files import MAX_JSON_BYTES, read_bytes
from fsodbench.data.imaging.images import load_thumbnail, read_header
from fsodbench.data.output_manifest import read_unmodified_outputs, record_outputs
from fsodbench.data.overwrite import check_not_input, check_output_directory
from fsodbench.errors import DataError
from fsodbench.reports.explorer import plots
from fsodbench.reports.explorer.page_data import encode_page_data
from fsodbench.reports.plots.rendering import use_paper_style
from fsodbench.types import ImageInfo

_PLOTS: dict[str, Callable[[pd.DataFrame, Axes], Axes]] = {
    "class_errors": plots.plot_class_errors,
    "confusion": plots.plot_confusion,
    "precision_recall": plots.plot_precision_recall,
    "proposal_recall": plots.plot_proposal_recall,
}
_TABLE_NAMES = ("objects", "detections", *_PLOTS)
_STATIC_NAMES = ("explorer.css", "rows.js", "drawing.js", "explorer.js")
_SOURCE_DIRECTORY = Path(__file__).parent / "static"
_MAX_IMAGE_PX = 4096
_IMAGE_BATCH_SIZE = 64
_FIGURE_SIZE_IN = (4.4, 3.3)
_MAX_COMPACT_CLASSES = 8  # With more, the confusion matrix gets a larger figure.


def check_explorer_directory(directory: str | Path, *, overwrite: bool = False) -> None:
    """Raise if the page or a table would replace a file that is not unmodified output. Call it first."""
    names = ["index.html", "data.js", *_STATIC_NAMES, *(f"{name}.csv" for name in _TABLE_NAMES)]
    check_output_directory(Path(directory), names, overwrite=overwrite)


def write_explorer(analysis: ErrorAnalysis, directory: str | Path, *, overwrite: bool = False) -> Path:
    """Write a directory that holds everything its page needs, and return the page's path.

    Files of an earlier explorer are replaced or deleted, but edited ones only with `overwrite`.
    """
    directory = Path(directory)
    images, methods = analysis.truth.images, list(analysis.outputs)
    maps = {
        f"map-{method_index}-{image}-{label}.png": values
        for method_index, output in enumerate(analysis.outputs.values())
        for (image, label), values in output.maps.items()
    }
    figures = {
        f"{table}-{index}.png": (table, method) for table in _PLOTS for index, method in enumerate(methods)
    }
    image_names = [f"image-{index}.jpg" for index in range(len(images))]
    assets = directory / "assets"
    check_explorer_directory(directory, overwrite=overwrite)
    check_not_input((assets / name for name in image_names), (image.path for image in images if image.path))
    check_output_directory(assets, [*image_names, *maps, *figures], overwrite=overwrite)

    has_file = []
    with _replace_outputs(assets) as write_asset:
        for name, content in zip(image_names, _iterate_jpegs(images), strict=True):
            has_file.append(content is not None)
            if content is not None:
                write_asset(name, content)
        for name, values in maps.items():
            write_asset(name, _encode_map(values))
        for name, (table, method) in figures.items():
            write_asset(name, _render_figure(analysis, table, method))
    with record_outputs(directory) as write_output:
        for name in _TABLE_NAMES:
            write_output(f"{name}.csv", encode_large_csv(getattr(analysis, name)))
        for name in _STATIC_NAMES:
            write_output(name, (_SOURCE_DIRECTORY / name).read_bytes())
        write_output("data.js", encode_page_data(analysis, has_file))
        write_output("index.html", _render_page(analysis, has_file.count(False)).encode())
    return directory / "index.html"


@contextmanager
def _replace_outputs(directory: Path) -> Iterator[Callable[[str, bytes], None]]:
    """`record_outputs`, after the unmodified earlier outputs are deleted."""
    for name in read_unmodified_outputs(directory):
        (directory / name).unlink()
    with record_outputs(directory) as write_output:
        yield write_output


def _iterate_jpegs(images: tuple[ImageInfo, ...]) -> Iterator[bytes | None]:
    with ThreadPoolExecutor(4) as pool:
        for batch in batched(images, _IMAGE_BATCH_SIZE):
            yield from pool.map(_encode_jpeg, batch)


def _encode_jpeg(image: ImageInfo) -> bytes | None:
    """The upright image, or None if its file is missing or corrupt. A small upright JPEG is copied."""
    if image.path is None:
        return None
    try:
        header = read_header(image.path)
        is_displayable = header.orientation == 1 and max(header.width, header.height) <= _MAX_IMAGE_PX
        if is_displayable and image.path.suffix.lower() in (".jpg", ".jpeg"):
            return read_bytes(image.path, MAX_JSON_BYTES)
        load_thumbnail(image.path, _MAX_IMAGE_PX).save(
            content := io.BytesIO(), "JPEG", quality=92, subsampling=0
        )
    except DataError:
        return None
    return content.getvalue()


def _encode_map(values: NDArray[np.uint8]) -> bytes:
    image = Image.fromarray(values)
    image.putpalette(matplotlib.colormaps["inferno"](np.arange(256), bytes=True)[:, :3].tobytes())
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _render_figure(analysis: ErrorAnalysis, table: str, method: str) -> bytes:
    rows = getattr(analysis, table)
    with use_paper_style():
        scale = 1.5 if table == "confusion" and len(analysis.truth.classes) > _MAX_COMPACT_CLASSES else 1
        size_in = (scale * _FIGURE_SIZE_IN[0], scale * _FIGURE_SIZE_IN[1])
        figure = Figure(size_in, dpi=200, layout="constrained")
        FigureCanvasAgg(figure)  # Without it, measuring each label's extent creates a new renderer.
        _PLOTS[table](rows[rows["method"] == method], figure.subplots())
        figure.savefig(content := io.BytesIO(), format="png", metadata={"Software": None})
    return content.getvalue()


def _render_page(analysis: ErrorAnalysis, missing_image_count: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_SOURCE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("index.html").render(
        analysis=analysis,
        methods=list(analysis.outputs),
        ap50=analysis.class_errors.groupby("method")["ap50"].mean(),
        colours=plots.OUTCOME_COLOURS,
        missing_image_count=missing_image_count,
        table_names=_TABLE_NAMES,
    )
