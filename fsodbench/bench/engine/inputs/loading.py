"""The device side of loading: from what an `InputReader` read to the tensors that a model takes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor

from fsodbench.bench.engine.inputs.feature_cache import get_feature_cache
from fsodbench.bench.engine.inputs.prefetch import prefetch_results
from fsodbench.bench.engine.inputs.reading import (
    REVISION,
    EpisodeReader,
    HostImages,
    HostSupport,
    InputReader,
    ModelInput,
)
from fsodbench.bench.engine.inputs.resident_features import get_resident_features
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.threads import ProgressCallback
from fsodbench.data.sampling.episodes import Episodes, Supports
from fsodbench.data.transforms.augment import View
from fsodbench.errors import UserError
from fsodbench.methods.backbones.trunk import CacheableTrunk
from fsodbench.methods.config.keys import compute_weights_digest
from fsodbench.methods.contract import Batch, FewShotDetector, Images, Support
from fsodbench.methods.ops.padding import round_up, stack_padded
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.methods.state import get_cacheable_trunk

__all__ = ["REVISION", "Loader", "ModelInput"]
GetInputs = Callable[[], Sequence[ModelInput]]
_MAX_WORKERS = 8
_SAMPLING_WORKERS = 2  # Enough where nothing is decoded.
_SAMPLING_CHUNK_STEPS = 16
_PIXEL_BUCKET_PX = 64
_TRUNK_BUCKET_MULTIPLES = 4
_MAX_TRUNK_BATCH_PIXELS = 2**23


class Loader:
    """With a frozen trunk it gives that trunk's maps, and otherwise pixels, on the runtime's device."""

    def __init__(self, trunk: CacheableTrunk | None, runtime: Runtime) -> None:
        self.trunk = trunk
        self.runtime = runtime
        self.cache = get_feature_cache()
        self.reader = InputReader(())
        self._is_cpu = runtime.device == "cpu"
        if trunk:
            weights = compute_weights_digest(trunk.weights)
            self.reader = InputReader(
                [(x, weights, runtime.precision) for x in trunk.members], trunk.multiple
            )

    @classmethod
    def for_model(cls, model: FewShotDetector, runtime: Runtime) -> Self:
        """Move a model to its device, and return its loader."""
        return cls(get_cacheable_trunk(model.to(runtime.device)), runtime)

    def compute_padded_size(self, model_input: ModelInput) -> tuple[int, int]:
        """Inputs for which this is equal can share a batch without changing their results."""
        height, width = model_input.size
        return round_up(height, self.reader.multiple), round_up(width, self.reader.multiple)

    def load_images(self, inputs: Sequence[ModelInput]) -> Images:
        return self._transfer_images(self.reader.read_images(inputs), lambda: inputs)

    def load_support(self, supports: Supports, class_names: tuple[str, ...] = ()) -> Support:
        if self.trunk and not self.trunk.encodes_crops:
            return Loader(None, self.runtime).load_support(supports, class_names)
        return self._transfer_support(self.reader.read_support(supports), lambda: supports.crops, class_names)

    def iterate_images(self, batches: Sequence[Sequence[ModelInput]]) -> Iterator[Images]:
        """`map(load_images, batches)`. On a GPU, workers decode ahead."""
        is_inline = self._is_cpu or (
            self.trunk and all(self.reader.is_cached(x) for batch in batches for x in batch)
        )
        results = prefetch_results(self.reader.read_images, batches, 0 if is_inline else _count_workers())
        for batch, host_images in zip(batches, results, strict=True):
            yield self._transfer_images(host_images, partial(list, batch))

    def cache_features(self, batches: Sequence[Sequence[ModelInput]], progress: ProgressCallback) -> None:
        """Compute and store the trunk's maps of these inputs, until the cache is full."""
        assert self.trunk is not None
        results = prefetch_results(self.reader.read_images, batches, 0 if self._is_cpu else _count_workers())
        for completed, (batch, host_images) in enumerate(zip(batches, results, strict=True), 1):
            if self.cache.is_full:
                break
            self._load_maps(self.trunk, host_images, partial(list, batch))
            progress(completed, len(batches))

    def iterate_batches(self, episodes: Episodes, steps: range, queries: slice) -> Iterator[Batch]:
        """Each step's batch, with only `queries`. On a GPU, workers sample ahead, and shapes are bucketed."""
        bucket_px = _TRUNK_BUCKET_MULTIPLES * self.trunk.multiple if self.trunk else _PIXEL_BUCKET_PX
        reader = EpisodeReader(self.reader, episodes, queries, 1 if self._is_cpu else bucket_px)
        worker_count, chunk_size = 0, 1
        if not self._is_cpu:
            is_cached = self.trunk and all(
                self.reader.is_cached(x.view) for step in steps[:8] for x in episodes[step].queries
            )
            worker_count = min(_count_workers(), _SAMPLING_WORKERS if is_cached else _MAX_WORKERS)
            chunk_size = _SAMPLING_CHUNK_STEPS if is_cached else 1

        def list_views(step: int) -> list[View]:
            return [query.view for query in episodes[step].queries[queries]]

        def list_crops(step: int) -> Sequence[ModelInput]:
            return episodes[step].supports.crops

        # An episode is a function of its step, so workers need not send its inputs.
        for step, host_batch in zip(
            steps, prefetch_results(reader, steps, worker_count, chunk_size), strict=True
        ):
            yield Batch(
                self._transfer_images(host_batch.queries, partial(list_views, step)),
                move_tensors(host_batch.targets, self.runtime.device),
                self._transfer_support(
                    host_batch.support, partial(list_crops, step), episodes.data.images.classes
                ),
                step,
            )

    def _transfer_support(
        self, host_support: HostSupport, get_inputs: GetInputs, class_names: tuple[str, ...]
    ) -> Support:
        crops = self._transfer_images(host_support.crops, get_inputs)
        return move_tensors(host_support.attach_crops(crops, class_names), self.runtime.device)

    def _transfer_images(self, host_images: HostImages, get_inputs: GetInputs) -> Images:
        images = host_images.images
        if images.pixel_batch is not None and not self._is_cpu:
            images = replace(images, pixel_batch=images.pixel_batch.pin_memory())
        map_batches = []
        if self.trunk and host_images.keys:
            outputs = zip(*self._load_maps(self.trunk, host_images, get_inputs), strict=True)
            height, width = host_images.padded_size
            for maps, stride in zip(outputs, self.trunk.strides, strict=True):
                size = (height // stride, width // stride) if stride else (maps[0].shape[2], maps[0].shape[3])
                is_full_size = all(x.shape[2:] == size for x in maps)
                map_batches.append(
                    torch.cat(maps) if is_full_size else stack_padded([x[0] for x in maps], size=size)
                )
        images = move_tensors(images, self.runtime.device)
        return replace(
            images, map_batches=tuple(map_batches), get_sources=lambda: [x.image for x in get_inputs()]
        )

    def _load_maps(
        self, trunk: CacheableTrunk, host_images: HostImages, get_inputs: GetInputs
    ) -> list[list[Tensor]]:
        """Each input's outputs [1, C, H, W]: from device memory, else from the disk, else from the trunk."""
        entries = get_resident_features(self.runtime.device).entries
        members = range(len(self.reader.member_ids))
        maps = [[entries.get(key) for key in keys] or [None for _ in members] for keys in host_images.keys]
        if not all(map(all, maps)):
            self._fill_missing_maps(trunk, maps, host_images, get_inputs())
        return [[x for outputs in row for x in outputs or ()] for row in maps]

    def _fill_missing_maps(
        self,
        trunk: CacheableTrunk,
        maps: list[list[list[Tensor] | None]],
        host_images: HostImages,
        inputs: Sequence[ModelInput],
    ) -> None:
        device = self.runtime.device

        def store_outputs(index: int, member: int, outputs: list[Tensor]) -> None:
            maps[index][member] = outputs
            # On a CPU the operating system's page cache serves whole images well enough.
            if host_images.keys[index] and not (self._is_cpu and isinstance(inputs[index], View)):
                get_resident_features(device).add_entry(host_images.keys[index][member], outputs)

        @cache
        def get_pixels(index: int) -> Tensor:
            return (
                host_images.pixels[index] if index in host_images.pixels else inputs[index].render_pixels()
            ).to(device)

        missing = defaultdict(list)
        for index, row in enumerate(maps):
            for member in (member for member, outputs in enumerate(row) if outputs is None):
                if host_images.keys[index] and (
                    stored := self.cache.read_entry(host_images.keys[index][member])
                ):
                    store_outputs(index, member, [_add_batch_axis(x.to(device)) for x in stored])
                else:
                    missing[member, self.compute_padded_size(inputs[index])].append(index)
        for (member, (height, width)), indices in missing.items():
            # On a CPU one input at a time, so that its maps never depend on what else was in a batch.
            batch_size = 1 if self._is_cpu else max(1, _MAX_TRUNK_BATCH_PIXELS // (height * width))
            for start in range(0, len(indices), batch_size):
                batch = indices[start : start + batch_size]
                with self.runtime.activate():
                    outputs = trunk(member, [get_pixels(index) for index in batch])
                _check_finite(outputs, [inputs[index] for index in batch])
                is_stored = not self.cache.is_full and any(host_images.keys[index] for index in batch)
                on_host = [x.cpu() for x in outputs] if is_stored else []
                for row_index, index in enumerate(batch):
                    store_outputs(index, member, [x[row_index : row_index + 1] for x in outputs])
                    if is_stored and host_images.keys[index]:
                        self.cache.write_entry(
                            host_images.keys[index][member], [x[row_index] for x in on_host]
                        )


def _check_finite(outputs: Sequence[Tensor], inputs: Sequence[ModelInput]) -> None:
    """Non-finite maps would give no detections, in this run and in each that reads them from the cache."""
    is_finite = torch.stack([x.isfinite().flatten(1).all(1) for x in outputs]).all(0).tolist()
    if not all(is_finite):
        raise UserError(
            f"The frozen features of {inputs[is_finite.index(False)].image.name} are not finite. Check "
            "`backbone.weights`; if they only exceed float16's range, use `--precision bf16`."
        )


def _add_batch_axis(maps: Tensor) -> Tensor:
    """[C, H, W] -> [1, C, H, W], with the strides by which `torch.cat` recognises channels-last tensors."""
    return maps.permute(1, 2, 0)[None].permute(0, 3, 1, 2)


def _count_workers() -> int:
    return min(_MAX_WORKERS, torch.get_num_threads())
