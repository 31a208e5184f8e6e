"""The one prediction loop, for studies, mining, `fit`, `predict` and profiling."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fsodbench.bench.engine.graphs import GraphCache
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.region_cache import RegionCache
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.threads import ProgressCallback, ignore_progress, run_in_threads
from fsodbench.data.transforms.augment import View
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.data.transforms.tiling import TileConfig, detect_with_tiling
from fsodbench.methods.contract import Boxes, FewShotDetector, Images, Memory, Support
from fsodbench.methods.inference import apply_rescorer, encode_support
from fsodbench.methods.ops.backend import Backend
from fsodbench.methods.ops.constants import TensorCache
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.types import Detections, ImageInfo, ImageSet

REVISION = 1
_GPU_BATCH_SIZE = 8


@dataclass(frozen=True)
class _DetectionStep:
    model: FewShotDetector
    memory: Memory
    runtime: Runtime
    tensor_cache: TensorCache

    @torch.no_grad()
    def __call__(self, images: Images, backend: Backend | None = None) -> Sequence[Boxes]:
        with self.tensor_cache.activate(), self.runtime.activate(backend):
            return self.model.detect(images, self.memory)


class Predictor:
    """A model with its supports encoded. It owns tiling, batching and transfers to and from the device.

    It keeps folded weights, so the model's weights must not change while it is in use.
    """

    def __init__(
        self,
        model: FewShotDetector,
        support: Support | Memory,
        query_size: QuerySize,
        loader: Loader,
        region_cache: RegionCache | None = None,
    ) -> None:
        self.model = model.to(loader.runtime.device).eval()
        self.query_size = query_size
        self.loader = loader
        self.runtime = loader.runtime
        self._region_cache = region_cache
        memory = self.encode(support) if isinstance(support, Support) else support
        self.memory = move_tensors(memory, self.runtime.device)
        self.tensor_cache = TensorCache(is_inference=True)
        self._step = _DetectionStep(model, self.memory, self.runtime, self.tensor_cache)
        description = f"Prediction with {type(model).__name__}"
        self.graphs = GraphCache(self._step, model, description, is_enabled=self.runtime.uses_graphs)

    def encode(self, support: Support) -> Memory:
        with self.runtime.activate():
            return encode_support(self.model, move_tensors(support, self.runtime.device))

    @torch.no_grad()
    def detect(self, images: Images, backend: Backend | None = None) -> Sequence[Boxes]:
        """The detections of one batch, on the device. With a `backend`, that one computes them, eagerly."""
        images = move_tensors(images, self.runtime.device)
        detections = self._step(images, backend) if backend else self.graphs(images)
        if self.model.rescorer is None:
            return detections
        with self.runtime.activate(backend):
            return apply_rescorer(self.model, detections, images, self.memory)

    def predict(
        self,
        images: ImageSet,
        tiles: TileConfig | None = None,
        progress: ProgressCallback = ignore_progress,
        query_size: QuerySize | None = None,
    ) -> Detections:
        """Detections in each image's own pixels, by image and then by descending score."""
        predict_inputs = partial(self._predict_inputs, size=query_size or self.query_size, progress=progress)
        return detect_with_tiling(predict_inputs, images, tiles)

    def _predict_inputs(
        self, images: Sequence[ImageInfo], size: QuerySize, progress: ProgressCallback
    ) -> Detections:
        views = [View.from_image(image, size) for image in images]
        batches = self._group_batches(views)
        shard_count = min(len(batches), torch.get_num_threads() if self.runtime.device == "cpu" else 1)
        shards = [partial(self._predict_batches, views, batches[i::shard_count]) for i in range(shard_count)]
        results = run_in_threads(
            shards,
            self.runtime.device,
            lambda completed, total: progress(completed / total * len(views), len(views)),
        )
        by_image = {index: detections for result in results for index, detections in result.items()}
        return Detections.concatenate([Detections.of(), *(by_image[index] for index in range(len(views)))])

    def _group_batches(self, views: Sequence[View]) -> list[list[int]]:
        """A batch holds images of one padded size, because padding changes the features near a border."""
        by_size = defaultdict(list)
        for index, view in enumerate(views):
            by_size[self.loader.compute_padded_size(view)].append(index)
        size = 1 if self.runtime.device == "cpu" or self._region_cache else _GPU_BATCH_SIZE
        return sorted(
            group[start : start + size] for group in by_size.values() for start in range(0, len(group), size)
        )

    def _predict_batches(
        self, views: Sequence[View], batches: Sequence[list[int]], progress: ProgressCallback
    ) -> dict[int, Detections]:
        if self._region_cache:
            outputs: Iterator[Sequence[Boxes]] = (
                self._region_cache.detect(views[index], self.memory) for (index,) in batches
            )
        else:
            outputs = map(
                self.detect, self.loader.iterate_images([[views[i] for i in batch] for batch in batches])
            )
        by_image = {}
        for completed, (batch, output) in enumerate(zip(batches, outputs, strict=True), 1):
            for index, boxes in zip(batch, move_tensors(output, "cpu"), strict=True):
                columns = (x.numpy() for x in (boxes.labels, boxes.boxes.float(), boxes.scores.float()))
                by_image[index] = Detections.of([index] * len(boxes.labels), *columns)
            progress(completed, len(batches))
        return by_image
