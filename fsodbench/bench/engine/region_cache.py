"""Cached regions of test images, for a model whose stages on shots cannot change them.

With the backbone, RPN and region stage frozen and no aggregator, a test image's boxes and vectors are those
of the base model for every shot count and seed, so only the head runs for each.
"""

from collections.abc import Sequence
from typing import Self

import torch

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.data.transforms.augment import View
from fsodbench.methods.config.keys import describe_parts
from fsodbench.methods.config.settings import Settings
from fsodbench.methods.contract import Boxes, FewShotDetector, Images, Memory
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.methods.registry import get_revision
from fsodbench.methods.state import get_model_state
from fsodbench.store import make_key


class RegionCache:
    def __init__(self, model: FewShotDetector, settings: Settings, loader: Loader) -> None:
        self._model = model
        self._loader = loader
        # The key holds the weights themselves, so another model's regions can never match it.
        state = get_model_state(model)
        weights = {
            key: x.cpu().numpy() for key, x in state.items() if key.split(".")[0] in model.region_parts
        }
        parts = describe_parts({slot: settings.parts[slot] for slot in model.region_parts})
        revision = get_revision(type(model))
        self._key = make_key(parts, revision, weights, model.proposals, loader.runtime.precision)

    @classmethod
    def create_if_applicable(cls, model: FewShotDetector, settings: Settings, loader: Loader) -> Self | None:
        # The cache replaces `detect`, so it would bypass a subclass that overrides only that method.
        if "classify_regions" not in next(vars(x) for x in type(model).__mro__ if "detect" in vars(x)):
            return None
        schedules = [spec.schedule for spec in settings.list_stages() if spec.data == "shots"]
        is_frozen = all(set(model.region_parts) <= set(x.frozen) for x in schedules if x.steps)
        return (
            cls(model, settings, loader) if model.region_parts and is_frozen and not model.rescorer else None
        )

    @torch.no_grad()
    def detect(self, view: View, memory: Memory) -> Sequence[Boxes]:
        """The same detections as `model.detect`."""
        loader = self._loader
        key = make_key(self._key, *loader.reader.compute_keys(view))
        with loader.runtime.activate():
            if (regions := loader.cache.read_entry(key)) is None:
                regions = list(self._model.find_regions(loader.load_images([view])))
                loader.cache.write_entry(key, regions)
            sizes = Images.from_sizes([view.size], [(view.image.height, view.image.width)])
            tensors = tuple(x.contiguous() for x in regions)
            return self._model.classify_regions(
                *move_tensors((tensors, sizes), loader.runtime.device), memory
            )
