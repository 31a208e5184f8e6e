"""The checks that every method must pass. They need no data, and download nothing but external models.

Each takes a `Fixture` and raises `ConformanceError`. `check_method` runs those that apply to a method.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torchvision.ops import box_iou

from fsodbench.errors import UserError
from fsodbench.methods.config.parts import find_detector_type
from fsodbench.methods.config.recipes import Table, merge_tables
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import Settings, build_model
from fsodbench.methods.contract import (
    Batch,
    Boxes,
    ExternalModel,
    FewShotDetector,
    Images,
    Memory,
    Part,
    Support,
    Target,
)
from fsodbench.methods.inference import apply_rescorer, encode_support
from fsodbench.methods.io.model_file import SavedModel, load_model, save_model
from fsodbench.methods.registry import find_method, load_plugin
from fsodbench.methods.seeding import seed_global_rng
from fsodbench.methods.state import get_cacheable_trunk

_COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 70, 230)}  # The last is novel.
_SCENES = ({0: (6, 8, 26, 28), 2: (36, 34, 58, 54)}, {1: (34, 6, 54, 28), 0: (8, 36, 30, 58)})
_SIDE_PX = 64
_SHOT_COUNT = 3
_OVERFIT_STEPS = 300
_COMPARED_DETECTIONS = 5


class ConformanceError(UserError):
    """A method violates the contract."""


class Fixture:
    """A method's settings, with two images of coloured boxes and three shots of each colour."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.prepare_inference()
        self._rng = torch.Generator().manual_seed(0)
        self.images = Images.of([self._render_scene(scene, _SIDE_PX) for scene in _SCENES])
        self.targets = [
            Target(torch.tensor(list(scene.values())).float(), torch.tensor(list(scene)), torch.zeros(0, 4))
            for scene in _SCENES
        ]
        side = settings.support.side_px
        margins = [side // (4 + shot) for shot in range(_SHOT_COUNT)]
        boxes = [(margin, margin, side - margin, side - margin) for margin in margins]
        labels = torch.arange(len(_COLOURS))
        crops = [self._render_scene({label: box}, side) for label in labels.tolist() for box in boxes]
        corners = torch.tensor(boxes).float().repeat(len(labels), 1, 1)
        self.support = Support(Images.of(crops), corners, labels, None, tuple(_COLOURS), corners)

    def _render_scene(self, scene: dict[int, tuple[int, int, int, int]], side: int) -> Tensor:
        pixels = torch.full((3, side, side), 110)
        for label, (x1, y1, x2, y2) in scene.items():
            pixels[:, y1:y2, x1:x2] = torch.tensor(list(_COLOURS.values())[label]).view(3, 1, 1)
        return (pixels + torch.randint(-25, 25, pixels.shape, generator=self._rng)).to(torch.uint8)

    def build_model(self, *, perturb: bool = True) -> FewShotDetector:
        """A model of all classes. Perturbing its weights makes the gates that start at zero take effect."""
        model = build_model(self.settings.parts, len(_COLOURS) - 1, seed=1)  # Loading builds with seed 0.
        for module in list(model.modules()):
            if isinstance(module, ExternalModel):
                module.load_pretrained()
        model.eval()
        with torch.no_grad(), seed_global_rng(0):
            model.calibrate([self.images, self.support.crops])
            model.add_classes(self.support)
            model.fit_shots([(self.images.take([index]), x) for index, x in enumerate(self.targets)])
            for part in [module for module in model.modules() if isinstance(module, Part)]:
                part.start_stage(self.settings.list_stages()[-1])
            for x in model.parameters() if perturb else ():
                if x.requires_grad:
                    x.add_(0.3 * torch.randn(x.shape) * (x[0].numel() ** -0.5 if x.ndim else 1))
        return model.eval()

    @torch.no_grad()
    def detect_objects(
        self, model: FewShotDetector, images: Images | None = None, support: Support | Memory | None = None
    ) -> list[Boxes]:
        images = images or self.images
        memory = support if isinstance(support, Memory) else encode_support(model, support or self.support)
        detections = list(apply_rescorer(model, model.detect(images, memory), images, memory))
        _require_true(
            all(len(x.scores) for x in detections), "It detects nothing, so nothing can be compared."
        )
        return detections


def check_overfitting(fixture: Fixture) -> None:
    model = fixture.build_model(perturb=False)
    support = fixture.support.take_first_shots()
    images = precompute_maps(model, fixture.images)
    support = replace(support, crops=precompute_maps(model, support.crops))
    parameters = [x for x in model.parameters() if x.requires_grad]
    optimiser = torch.optim.AdamW(parameters, fixture.settings.finetune.lr, foreach=True)
    for step in range(1, _OVERFIT_STEPS + 1):
        targets = [replace(target, seed=2 * step + i) for i, target in enumerate(fixture.targets)]
        optimiser.zero_grad()
        _sum_losses(model.train().loss(Batch(images, targets, support, step))).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5.0)
        optimiser.step()
        if step % 10 == 0:
            with torch.no_grad():
                detections = model.eval().detect(images, encode_support(model, support))
            if all(map(_has_all_objects, detections, targets)):
                return
    raise ConformanceError(f"After {_OVERFIT_STEPS} steps its best detections are not the true objects.")


def check_support_use(fixture: Fixture) -> None:
    model = fixture.build_model()
    # Not a permutation, to which a sum over the classes is invariant.
    swapped = replace(fixture.support.take([1, 2, 1]), labels=fixture.support.labels)
    is_same = _are_close(fixture.detect_objects(model), fixture.detect_objects(model, support=swapped))
    _require_true(not (is_same and model.uses_support), "Another class's supports give the same detections.")
    _require_true(
        is_same or model.uses_support or model.rescorer is not None,
        "Supports change its detections, but `uses_support` is false.",
    )


def check_shot_order(fixture: Fixture) -> None:
    model = fixture.build_model()
    shuffled = fixture.support.take(range(len(_COLOURS)), [2, 0, 1])
    is_same = _are_close(fixture.detect_objects(model), fixture.detect_objects(model, support=shuffled))
    _require_true(is_same, "The order of the shots changes its detections.")


def check_batch_independence(fixture: Fixture) -> None:
    model = fixture.build_model()
    separate = [
        fixture.detect_objects(model, fixture.images.take([index]))[0] for index in range(len(_SCENES))
    ]
    _require_true(
        _are_close(fixture.detect_objects(model), separate),
        "Another image in the batch changes its detections.",
    )


def check_class_independence(fixture: Fixture) -> None:
    model = fixture.build_model()
    memory = Memory.concatenate(
        [encode_support(model, fixture.support.take([way])) for way in range(len(_COLOURS))]
    )
    _require_true(
        all(len(x) == len(_COLOURS) for table in memory.get_tables().values() for x in table.values())
        and _are_close(fixture.detect_objects(model), fixture.detect_objects(model, support=memory)),
        "Row n of every tensor from `encode` must depend on class n alone: classes are encoded in chunks.",
    )


def check_empty_targets(fixture: Fixture) -> None:
    empty = Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long), torch.zeros(0, 4))
    model = fixture.build_model().train()
    for targets in ([empty, empty], [empty, fixture.targets[1]]):
        loss = _sum_losses(model.loss(Batch(fixture.images, targets, fixture.support.take_first_shots())))
        loss.backward()
        gradients = [x.grad for x in model.parameters() if x.grad is not None]
        _require_true(
            all(x.isfinite().all() for x in (loss, *gradients)) and any(x.any() for x in gradients),
            "An image without objects gives no gradient, or a loss or gradient that is not finite.",
        )


def check_serialisation(fixture: Fixture) -> None:
    model = fixture.build_model()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.safetensors"
        support = None if model.keeps_support_pixels else fixture.support
        save_model(path, SavedModel(model, fixture.settings, tuple(_COLOURS), support))
        loaded = load_model(path)
    pairs = zip(fixture.detect_objects(model), fixture.detect_objects(loaded.model), strict=True)
    _require_true(
        all(torch.equal(a.boxes, b.boxes) and torch.equal(a.scores, b.scores) for a, b in pairs),
        "Saving and loading changes its detections: some state is neither a parameter nor a buffer.",
    )


def check_cached_features(fixture: Fixture) -> None:
    model = fixture.build_model()
    support = replace(fixture.support, crops=precompute_maps(model, fixture.support.crops))
    from_maps = fixture.detect_objects(model, precompute_maps(model, fixture.images), support)
    _require_true(
        _are_close(fixture.detect_objects(model), from_maps),
        "Cached features and pixels give different detections.",
    )


# By the names that `check_method` returns.
CHECKS: dict[str, Callable[[Fixture], None]] = {
    "reads_its_supports": check_support_use,
    "ignores_shot_order": check_shot_order,
    "ignores_other_images": check_batch_independence,
    "encodes_classes_apart": check_class_independence,
    "trains_without_objects": check_empty_targets,
    "survives_saving": check_serialisation,
    "agrees_with_cached_features": check_cached_features,
    "overfits_two_images": check_overfitting,
}


def check_method(
    method: str, settings: Table | None = None, *, plugins: Sequence[str | Path] = ()
) -> dict[str, str | None]:
    """Each check's name, and why it failed or None, for a registered method under the `tiny` recipe.

    The two checks of training are omitted for a method without stages.
    """
    for plugin in plugins:
        load_plugin(plugin)
    detector_type = find_detector_type(find_method(method).detector)
    settings = merge_tables(detector_type.conformance_settings, settings or {})
    fixture = Fixture(resolve_settings(method, "tiny", variant=settings))
    failures: dict[str, str | None] = {}
    for name, check in CHECKS.items():
        if fixture.settings.stages or check not in (check_empty_targets, check_overfitting):
            try:
                check(fixture)
                failures[name] = None
            except ConformanceError as error:
                failures[name] = str(error)
    return failures


def precompute_maps(model: FewShotDetector, images: Images) -> Images:
    """The images as the feature cache would serve them."""
    trunk = get_cacheable_trunk(model)
    if trunk is None or model.rescorer is not None:  # These images have no files for a rescorer to load.
        return images
    return replace(images, pixel_batch=None, map_batches=trunk.compute_maps(images))


def _require_true(condition: bool, message: str) -> None:
    if not condition:
        raise ConformanceError(message)


def _sum_losses(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def _has_all_objects(detections: Boxes, target: Target) -> bool:
    best = slice(len(target.labels))
    is_match = (box_iou(target.boxes, detections.boxes[best]) >= 0.5) & (
        target.labels[:, None] == detections.labels[best]
    )
    return bool(is_match.any(dim=1).all())


def _are_close(first: Sequence[Boxes], second: Sequence[Boxes]) -> bool:
    """Whether each image's best detections are in both, up to rounding. Near ties may change their order."""

    def is_subset(a: Boxes, b: Boxes) -> bool:
        best = slice(_COMPARED_DETECTIONS)
        is_same = torch.isclose(a.scores[best, None], b.scores, rtol=1e-4, atol=0)
        is_same &= (a.boxes[best, None] - b.boxes).abs().amax(dim=2) < 0.01
        return bool((is_same & (a.labels[best, None] == b.labels)).any(dim=1).all())

    return all(is_subset(a, b) and is_subset(b, a) for a, b in zip(first, second, strict=True))
