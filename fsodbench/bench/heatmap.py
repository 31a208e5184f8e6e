"""The maps of a study's scored models for an image, a class and a point of the user's choice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsodbench.analysis.storage.results import Run
from fsodbench.bench.attention.extractor import AttentionExtractor, iterate_display_maps
from fsodbench.bench.config.study_data import SplitData
from fsodbench.bench.engine.stages import list_supports
from fsodbench.bench.jobs.tasks import load_predictor
from fsodbench.bench.planning.plan import Plan
from fsodbench.bench.planning.trained_runs import plan_trained_runs
from fsodbench.data.imaging.images import load_image, read_image_info
from fsodbench.data.names import find_class, get_image_stem
from fsodbench.errors import UserError
from fsodbench.store import Store
from fsodbench.types import ImageInfo, ImageSet, Objects

Point = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Heatmap:
    """A small map that covers `picture`: the query image or, for the last two kinds, the first support."""

    method: str
    kind: str  # attention, class_score, features, assigned, point_attention or feature_query
    index: int  # The index of the feature query.
    picture: NDArray[np.uint8]
    values: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Heatmaps:
    maps: list[Heatmap]
    name: str  # Of the class, as the dataset spells it.
    run: Run  # The first method's.
    point: Point  # In the image's pixels.
    window: tuple[int, int, int, int]  # The part of the image that the maps cover: all of it, or one tile.


def heatmap(
    study: str | Path,
    image: str | Path,
    name: str,
    methods: Sequence[str] = (),
    *,
    point: Point | None = None,
    split: str | None = None,
    shots: int | str | None = None,
    seed: int | None = None,
    **options: Any,
) -> Heatmaps:
    """Maps for the class `name`, from the checkpoints that `run` scored. `options` go to `plan_study`.

    `image` is a file, or the name of one of the study's images. The defaults are all methods, the largest
    shot count, the first seed, and as `point` the centre of the first method's best detection of the class.
    """
    plan, runs = plan_trained_runs(study, methods, split, shots, seed, **options)
    data = plan.data.splits[runs[0].split]
    label = data.split.classes.index(find_class(name, data.split.classes))
    query = _select_query(_find_image(Path(image), plan), data, point)
    window = query.window or (0, 0, query.width, query.height)
    corner = torch.tensor(window[:2])
    window_point = None if point is None else torch.tensor(point) - corner
    maps = []
    for run in runs:
        run_maps, window_point = _extract_run_maps(plan, run, query, label, window_point)
        maps += run_maps
    assert window_point is not None
    x, y = (window_point + corner).tolist()
    return Heatmaps(maps, data.split.classes[label], runs[0], (x, y), window)


def _find_image(path: Path, plan: Plan) -> ImageInfo:
    if path.is_file():
        return read_image_info(path)
    for candidate in (*plan.data.test.images, *plan.data.train.images):
        if path.as_posix() in (candidate.name, get_image_stem(candidate.name)):
            return candidate
    raise UserError(f"{path} is neither a file nor the name of one of the study's images.")


def _select_query(image: ImageInfo, data: SplitData, point: Point | None) -> ImageInfo:
    """The image or, where the study tiles, the tile that is best centred on the point."""
    x, y = point or (image.width / 2, image.height / 2)
    if not (0 <= x < image.width and 0 <= y < image.height):
        raise UserError(
            f"The point {x:g},{y:g} is outside the image, which is {image.width} x {image.height}."
        )

    def compute_distance(tile: ImageInfo) -> float:
        x1, y1, x2, y2 = tile.window or (0, 0, tile.width, tile.height)
        return math.dist((x, y), ((x1 + x2) / 2, (y1 + y2) / 2))

    images = ImageSet((), (image,), Objects.of())
    return min((data.tiles.tile_images(images).tiles if data.tiles else images).images, key=compute_distance)


def _extract_run_maps(
    plan: Plan, run: Run, image: ImageInfo, label: int, point: Tensor | None
) -> tuple[list[Heatmap], Tensor]:
    """One method's maps, and the point: `point`, or else the centre of its best detection."""
    jobs = plan.runs[run]
    supports = list_supports(jobs.inference.settings, jobs.inference.shots)
    extractor = AttentionExtractor(
        *load_predictor(jobs.inference, Store().get_job_directory(jobs.last_training.key), plan.runtime)
    )
    if point is None:
        image_box = torch.tensor([[0.0, 0.0, image.width, image.height]])
        detections = extractor.extract_maps(image, [label], image_box)[0].detections
        point = torch.cat([detections.boxes[detections.labels == label], image_box])[0].view(2, 2).mean(dim=0)
    (result,) = extractor.extract_maps(image, [label], torch.cat([point - 0.5, point + 0.5])[None])

    pixels_by_side = {"query": load_image(image)}
    if supports.crops:
        first_shot = supports.crops[label * len(supports.crops) // len(supports.labels)]
        pixels_by_side["support"] = first_shot.render_pixels().permute(1, 2, 0).byte().numpy()
    return [
        Heatmap(run.method, kind, index, pixels_by_side[side], values.numpy())
        for side, kind, index, _, values in iterate_display_maps(
            result, extractor.extract_feature_query_maps(label), shots=1
        )
    ], point
