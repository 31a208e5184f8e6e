"""Using a trained model on new images."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fsodbench.bench.config.shipped_studies import list_shipped_paths
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime, keep_freed_memory
from fsodbench.bench.fitting.predictions import Predictions
from fsodbench.bench.fitting.sources import Source, iterate_chunks, list_images
from fsodbench.bench.fitting.study_model import load_study_model
from fsodbench.bench.monitoring.progress import create_progress_display, show_progress
from fsodbench.data.transforms.scale_search import ScaleCandidate, TrainingScale, search_scales
from fsodbench.data.transforms.tiling import TileConfig
from fsodbench.errors import UserError
from fsodbench.methods.io.model_file import SavedModel, load_model
from fsodbench.types import Detections, ImageSet, Objects

DEFAULT_THRESHOLD = 0.5
_MIN_TILE_PX = 64
_MIN_INPUT_PX = 32
TILE_OVERLAP = 0.2


class Detector:
    """A model with its supports encoded, ready for any number of images."""

    def __init__(self, saved: SavedModel, runtime: Runtime) -> None:
        self.classes = saved.classes
        self.threshold = get_threshold(saved)
        self._saved = saved
        support = saved.memory or saved.support
        assert support is not None
        # New images are seen once, so their features are not cached.
        self._predictor = Predictor(saved.model, support, saved.settings.query, Loader(None, runtime))

    def predict(
        self,
        images: Source | Iterable[Source],
        *,
        tile_px: int | None = None,
        frame_stride: int = 1,
        quiet: bool = False,
    ) -> Predictions:
        """All detections in `images`; `self.threshold` is the suggested score cutoff.

        They are image files, directories, video files, Pillow images, RGB arrays or tensors, or batches of
        those. Of a video, every `frame_stride`th frame is read.

        An image of about the training images' size is processed as they were. For any other, several scales
        are searched. `tile_px` replaces the search with tiles of that side, or with untiled images if 0.
        """
        if tile_px and tile_px < _MIN_TILE_PX:
            raise UserError(
                f"`tile_px` (--tile) must be at least {_MIN_TILE_PX}, or 0 for no tiles, got {tile_px}."
            )
        image_set = ImageSet(self.classes, tuple(list_images(images, frame_stride)), Objects.of())
        parts = [Detections.of()]
        offset = 0
        for chunk in iterate_chunks(image_set.images):
            part = self._search_scales(replace(image_set, images=tuple(chunk)), tile_px, quiet)
            parts.append(replace(part, image=part.image + offset))
            offset += len(chunk)
        detections = Detections.concatenate(parts)
        detections = replace(detections, boxes=detections.boxes + self._saved.notes.get("box_offset_px", 0))
        return Predictions(image_set, detections[np.lexsort((-detections.score, detections.image))])

    def _search_scales(self, images: ImageSet, tile_px: int | None, quiet: bool) -> Detections:
        training_scale = _read_training_scale(self._saved)
        candidates = [
            training_scale.list_candidates(max(image.width, image.height))
            if tile_px is None
            else [ScaleCandidate(tile_px)]
            for image in images.images
        ]
        return search_scales(partial(self._detect_at_scale, quiet=quiet), images, candidates, self.threshold)

    def _detect_at_scale(self, images: ImageSet, candidate: ScaleCandidate, quiet: bool) -> Detections:
        size = self._saved.settings.query
        short_px, long_px = (
            max(_MIN_INPUT_PX, round(side_px * candidate.input_scale))
            for side_px in (size.short_side_px, size.long_side_px)
        )
        size = replace(size, short_side_px=short_px, long_side_px=long_px)
        overlap = self._saved.notes.get("tile_overlap", TILE_OVERLAP)
        tiles = TileConfig(candidate.tile_px, overlap) if candidate.tile_px else None
        with create_progress_display(quiet) as display, show_progress(display, "predicting") as progress:
            return self._predictor.predict(images, tiles, progress, size)


def _read_training_scale(saved: SavedModel) -> TrainingScale:
    notes, input_px = saved.notes, saved.settings.query.long_side_px
    if "image_px" not in notes:  # A converted model: its authors enlarge every smaller image.
        return TrainingScale(input_px, (0, input_px))
    range_px = notes.get("image_range_px", [notes["image_px"]] * 2)  # Version 1 files have only the median.
    return TrainingScale(notes["image_px"], range_px, notes.get("tile_px"))


def get_threshold(saved: SavedModel) -> float:
    return float(saved.notes.get("threshold", DEFAULT_THRESHOLD))


def load_saved_model(
    model: str | Path, *, device: str = "auto", precision: str = "auto", **run: Any
) -> SavedModel:
    """A model that has supports, from a model file or from a study. The arguments are `load_detector`'s."""
    path = Path(model)
    if path.suffix.lower() == ".toml" or (not path.is_file() and str(model) in list_shipped_paths()):
        return load_study_model(model, device=device, precision=precision, **run)
    if not path.is_file():
        raise UserError(f"There is no model file {path}, and no study file or shipped study of that name.")
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path} is for ONNX Runtime; pass the model file that it was exported from.")
    if run:
        raise UserError(f"`{min(run)}` selects a study's model, but {path} is a model file.")
    saved = load_model(path)
    if saved.support is None and saved.memory is None:
        raise UserError(
            f"{path} holds no supports, so it cannot predict; `fit`, `export` and `convert --data` add them."
        )
    return saved


def load_detector(path: str | Path, *, device: str = "auto", precision: str = "auto", **run: Any) -> Detector:
    """Open a file that `fit`, `export` or `convert` wrote, or a trained model of the study `path`.

    `run` selects a study's model by `method`, `split`, `shots` and `seed`, and takes `plan_study`'s options.
    """
    runtime = Runtime.from_options(device, precision)
    saved = load_saved_model(path, device=device, precision=precision, **run)
    keep_freed_memory()
    return Detector(saved, runtime)
