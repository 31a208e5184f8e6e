"""`fsodbench export`: a model with its supports, as an ONNX graph or as a model file."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsodbench.bench.fitting.detector import get_threshold, load_saved_model
from fsodbench.data.files import write_file
from fsodbench.data.overwrite import (
    CHECKSUM_PLACEHOLDER,
    OVERWRITE_HINT,
    check_not_input,
    check_output_file,
    embed_checksum,
)
from fsodbench.errors import UserError
from fsodbench.methods.inference import encode_support
from fsodbench.methods.io import model_file
from fsodbench.methods.io.model_file import SavedModel

ONNX_FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportResult:
    path: Path
    classes: tuple[str, ...]
    threshold: float
    tile_px: int | None  # The side of the tiles that the model was trained on, in source image pixels.
    input_size_px: tuple[int, int] | None = None  # The width and height to which an ONNX graph resizes.


def export_model(
    model: str | Path,
    out: str | Path,
    *,
    size_px: tuple[int, int] | None = None,
    overwrite: bool = False,
    **run: Any,
) -> ExportResult:
    """Write a model file, or the model of a study's `run` (as for `load_detector`), to `out`.

    `out` ends in `.onnx` or, for a study, in `.safetensors`. An ONNX graph pads images to the aspect ratio
    of `size_px`, a width and a height. By default that is the most frequent size of the training images.
    """
    out = Path(out)
    check_not_input([out], [Path(model)])
    if out.suffix.lower() == ".onnx":
        return _export_onnx(model, out, size_px, overwrite, run)
    if out.suffix.lower() != ".safetensors":
        raise UserError(f"`out` must end in .onnx or .safetensors, got {out}.")
    if size_px:
        raise UserError("`size_px` (--size) is for ONNX; a model file takes images of any size.")
    if not overwrite and out.is_file() and out.stat().st_size:
        raise UserError(f"{out} exists; {OVERWRITE_HINT}.")
    model_file.check_output(out, overwrite=overwrite)
    saved = load_saved_model(model, **run)
    if saved.support is None:
        raise UserError(f"{model} is a model file already; to convert it, give `out` the suffix .onnx.")
    model_file.save_model(out, saved)
    return ExportResult(out, saved.classes, get_threshold(saved), saved.notes.get("tile_px"))


def _export_onnx(
    model: str | Path, out: Path, size_px: tuple[int, int] | None, overwrite: bool, run: dict[str, Any]
) -> ExportResult:
    if not find_spec("onnxscript"):
        raise UserError("Exporting to ONNX needs onnx and onnxscript: pip install 'fsodbench[onnx]'.")
    if size_px and min(size_px) < 1:
        raise UserError(f"`size_px` (--size) must be a positive width and height, got {size_px}.")
    check_output_file(out, overwrite=overwrite)
    from fsodbench.methods.io.onnx_file import encode_onnx_model

    saved = load_saved_model(model, **run)
    model_file.check_shareable(saved.settings)
    query = saved.settings.query
    width, height = size_px or _get_default_size(saved)
    height, width = query.compute_size(height, width)
    result = ExportResult(
        out, saved.classes, get_threshold(saved), saved.notes.get("tile_px"), (width, height)
    )
    metadata = {key: value for key, value in vars(result).items() if key != "path"}
    memory = encode_support(saved.model.eval(), saved.support) if saved.support else saved.memory
    assert memory is not None
    content = encode_onnx_model(
        saved.model,
        memory,
        (height, width),
        metadata | {"format_version": ONNX_FORMAT_VERSION, "checksum": CHECKSUM_PLACEHOLDER},
        antialias=query.antialias,
        box_offset_px=saved.notes.get("box_offset_px", 0),
    )
    write_file(out, embed_checksum(content))
    return result


def _get_default_size(saved: SavedModel) -> tuple[int, int]:
    """A square for a tiled model, and for one whose file does not record its training images' size."""
    width, height = (not saved.notes.get("tile_px") and saved.notes.get("image_size_px")) or (1, 1)
    return width, height
