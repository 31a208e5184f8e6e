"""Filling the feature cache before training, so that parallel trainings do not repeat that work."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from fsodbench.bench.engine.inputs.loading import Loader, ModelInput
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.threads import ProgressCallback, ignore_progress, run_in_threads
from fsodbench.data.transforms.augment import View
from fsodbench.methods.backbones.trunk import TrunkIdentity, create_trunk

_BATCH_SIZE = 32
_GPU_THREADS = 4  # Some write to the disk while the others compute.


def list_missing_inputs(
    identity: TrunkIdentity, inputs: Iterable[ModelInput], runtime: Runtime
) -> list[ModelInput]:
    """The cacheable inputs whose features the cache lacks. The entries of the others are marked as in use."""
    loader = Loader(trunk := create_trunk(identity), runtime)
    if loader.cache.capacity_bytes <= 0:
        return []
    encoded = {x for x in inputs if x.is_cacheable and (trunk.encodes_crops or isinstance(x, View))}
    missing = [x for x in encoded if not loader.reader.is_cached(x)]
    return sorted(missing, key=lambda x: str(x.image.path))  # A large scene is then decoded once.


def split_chunks[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def precompute_features(
    identity: TrunkIdentity,
    inputs: Sequence[ModelInput],
    runtime: Runtime,
    progress: ProgressCallback = ignore_progress,
) -> bool:
    """Returns whether the cache can store more."""
    trunk = create_trunk(identity)
    trunk.load_pretrained()
    loader = Loader(trunk.to(runtime.device), runtime)
    is_cpu = runtime.device == "cpu"
    # A GPU batches inputs of one size, and its workers decode in parallel.
    batches = split_chunks(
        inputs if is_cpu else sorted(inputs, key=loader.compute_padded_size), 1 if is_cpu else _BATCH_SIZE
    )
    shard_count = min(len(batches), torch.get_num_threads() if is_cpu else _GPU_THREADS)
    shards = [partial(loader.cache_features, batches[index::shard_count]) for index in range(shard_count)]
    run_in_threads(shards, runtime.device, progress)
    return not loader.cache.is_full
