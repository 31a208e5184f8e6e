"""Profiling a method or a model file, against classes, shots and image size."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime, keep_freed_memory
from fsodbench.bench.profiling import cost
from fsodbench.bench.profiling.counting import count_fvcore_macs
from fsodbench.data.imaging.images import find_images
from fsodbench.data.transforms.augment import View
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.errors import UserError
from fsodbench.methods.backbones.trunk import Trunk
from fsodbench.methods.config.recipes import get_recipe_name
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import Settings, build_model
from fsodbench.methods.contract import ExternalModel, FewShotDetector, Images, Size, Support
from fsodbench.methods.io.model_file import load_model
from fsodbench.methods.ops.backend import Backend
from fsodbench.methods.rcnn.detector import RCNN
from fsodbench.methods.registry import load_plugin

LIMITS = {"classes": (1, 2000), "shots": (1, 200), "repeats": (1, 10_000), "size": (32, 4096)}
_DEFAULT_SIZE = (600, 1000)
_MAX_TIMED_CROPS = 20
_CONTENDED_NOTE = "The machine was busy, so these timings are too high to compare, and --out omits them."
_MAX_QUERY_IMAGES = 8


@dataclass(frozen=True)
class ProfileTarget:
    """A predictor with encoded supports, the encoding time, and notes for its rows."""

    predictor: Predictor
    support_ms: float
    notes: list[str]


def generate_noise_images(size: Size, count: int = 1) -> Images:
    rng = torch.Generator().manual_seed(0)
    return Images.of(torch.randint(256, (count, 3, *size), generator=rng, dtype=torch.uint8).unbind())


def prepare_synthetic_target(
    model: FewShotDetector, settings: Settings, classes: int, shots: int, runtime: Runtime
) -> ProfileTarget:
    """Encode noise supports. Classes cost the same, so those beyond `_MAX_TIMED_CROPS` crops are copies."""
    ways = min(classes, max(1, _MAX_TIMED_CROPS // shots))
    side = settings.support.side_px
    boxes = torch.tensor([0.2, 0.2, 0.8, 0.8]).expand(ways, shots, 4) * side
    names = tuple(f"class {label}" for label in range(classes))
    support = Support(
        generate_noise_images((side, side), ways * shots), boxes, torch.arange(ways), None, names, boxes
    )
    predictor = Predictor(model, support, settings.query, Loader(None, runtime))
    encoding_ms = cost.time_encoding(predictor, support)
    labels = torch.arange(classes, device=runtime.device)
    notes = ["The time to encode all supports is scaled up from that of a few classes."] * (ways < classes)
    memory = replace(predictor.memory[labels % ways], labels=labels)
    return ProfileTarget(
        Predictor(model, memory, settings.query, predictor.loader), encoding_ms * classes / ways, notes
    )


def disable_score_threshold(model: FewShotDetector) -> FewShotDetector:
    """Set `score_threshold` to 0: noise contains no objects, so a threshold would skip computation."""
    model.score_threshold = 0.0  # type: ignore[assignment]
    return model


def profile(
    method: str | None = None,
    *,
    model: str | Path | None = None,
    images: str | Path | None = None,
    recipe: str | None = None,
    classes: Sequence[int] = (),
    shots: Sequence[int] = (),
    sizes: Sequence[Size] = (),
    repeats: int = 5,
    cross_check: bool = False,
    plugins: Sequence[str | Path] = (),
    device: str = "auto",
    precision: str = "auto",
) -> list[dict[str, Any]]:
    """The cost of a method with synthetic weights, or of a model file, at each classes, shots and size.

    A method defaults to the `paper` recipe, 20 classes and 10 shots; a model has its own. Queries are noise
    of 600 x 1000 pixels, shrunk if the recipe's are smaller, or else some of `images`.
    """
    if (method is None) == (model is None):
        raise UserError("Give either --method, or --model with a model file.")
    if model and (recipe or classes or shots):
        raise UserError("A model file has its own recipe, classes and shots; use --method to vary them.")
    if images and (method or sizes):
        raise UserError("--images goes with --model, which resizes them itself, so leave out --size.")
    sides = [side for size in sizes for side in size]
    for name, values in {"classes": classes, "shots": shots, "repeats": [repeats], "size": sides}.items():
        low, high = LIMITS[name]
        if outside := [value for value in values if not low <= value <= high]:
            raise UserError(f"--{name} must be from {low} to {high:,}, not {outside[0]}.")
    runtime = Runtime.from_options(device, precision)
    for plugin in plugins:
        load_plugin(plugin)
    keep_freed_memory()  # As in a study's workers.
    measure_rows = partial(_measure_rows, runtime=runtime, repeats=repeats, cross_check=cross_check)

    if method is not None:
        recipe = recipe or "paper"
        settings = resolve_settings(method, recipe).prepare_inference()
        rows = []
        for class_count, k in product(classes or [20], shots or [10]):
            synthetic = build_model(settings.parts, class_count)
            for module in list(synthetic.modules()):
                # A third-party model may have no modules until it is loaded. A trunk has random ones.
                if isinstance(module, ExternalModel) and not isinstance(module, Trunk):
                    module.load_pretrained()
            target = prepare_synthetic_target(
                disable_score_threshold(synthetic.eval()), settings, class_count, k, runtime
            )
            label = {"method": method, "recipe": get_recipe_name(recipe), "weights": "synthetic", "shots": k}
            target.notes.insert(0, "The weights are synthetic and seeded; every class's branch runs.")
            rows += [
                label | row for row in measure_rows(target, _generate_noise_queries(sizes, settings.query))
            ]
        return rows

    assert model is not None
    saved = load_model(Path(model))
    if saved.support:
        k = saved.support.boxes.shape[1]
        predictor = Predictor(saved.model, saved.support, saved.settings.query, Loader(None, runtime))
        target = ProfileTarget(predictor, cost.time_encoding(predictor, saved.support), [])
    elif saved.memory is not None:
        target = prepare_synthetic_target(
            saved.model, saved.settings, len(saved.classes), k := saved.shot_count, runtime
        )
        target = replace(
            target,
            predictor=Predictor(saved.model, saved.memory, saved.settings.query, Loader(None, runtime)),
        )
        target.notes.append("The file's supports are already encoded, so encoding is timed on noise.")
    else:
        target = prepare_synthetic_target(saved.model, saved.settings, len(saved.classes), k := 10, runtime)
        target.notes.append("The file holds no supports, so they are noise.")
    queries = [_load_image_queries(images, saved.settings.query, runtime)] if images else []
    if not (images and saved.shot_count):
        disable_score_threshold(saved.model)
        target.notes.append("Without real images and supports, every class's branch is made to run.")
    label = {"method": Path(model).name, "recipe": None, "weights": "trained", "shots": k}
    return [
        label | row
        for row in measure_rows(target, queries or _generate_noise_queries(sizes, saved.settings.query))
    ]


def _generate_noise_queries(sizes: Sequence[Size], limits: QuerySize) -> list[list[Images]]:
    return [
        [generate_noise_images(size)]
        for size in sizes or [min(_DEFAULT_SIZE, limits.compute_size(*_DEFAULT_SIZE))]
    ]


def _load_image_queries(directory: str | Path, size: QuerySize, runtime: Runtime) -> list[Images]:
    images = find_images(directory)
    loader = Loader(None, runtime)
    sampled = images[:: max(1, len(images) // _MAX_QUERY_IMAGES)][:_MAX_QUERY_IMAGES]
    return [loader.load_images([View.from_image(image, size)]) for image in sampled]


@contextmanager
def _record_proposal_counts(model: FewShotDetector) -> Iterator[list[int]]:
    """Record the regions that R-CNN scores per call, with padding. A small image can be below the limit."""
    counts: list[int] = []
    with ExitStack() as hooks:
        if isinstance(model, RCNN):
            hooks.enter_context(
                model.regions.register_forward_hook(lambda _, __, x: counts.append(x.shape[1]))
            )
        yield counts


def _measure_rows(
    target: ProfileTarget, query_sets: list[list[Images]], runtime: Runtime, repeats: int, cross_check: bool
) -> list[dict[str, Any]]:
    model = target.predictor.model
    rows = []
    for queries in query_sets:
        with _record_proposal_counts(model) as proposals:
            row, counts = cost.measure_detection_cost(target.predictor, target.support_ms, queries, repeats)
        row |= {
            "proposals": statistics.median_low(proposals) if proposals else row["proposals"],
            "gflops": 2 * row["gmacs"],
            "repeats": repeats,
            "parts": cost.compute_part_costs(model, counts),
            "uncounted": sorted({name for x in counts for name in x.uncounted}),
            "notes": [*target.notes, *[_CONTENDED_NOTE] * (not row["timed_alone"])],
            "environment": runtime.describe_environment(),
        }
        if cross_check:
            fvcore_macs = count_fvcore_macs(partial(target.predictor.detect, queries[0], Backend()), model)
            row["cross_check"] = {
                "gmacs": counts[0].macs / 1e9,
                "fused_attention_gmacs": counts[0].fused_attention / 1e9,
                "fvcore_gmacs": fvcore_macs / 1e9,
            }
        rows.append(row)
    return rows
