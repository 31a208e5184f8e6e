"""The one training loop, for every method, stage and device."""

import math
import time
from dataclasses import replace
from pathlib import Path

from torch import distributed

from fsodbench.bench.engine.checkpoints import get_checkpoint_interval, restore_checkpoint, save_checkpoint
from fsodbench.bench.engine.graphs import GraphCache
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.threads import ProgressCallback, ignore_progress
from fsodbench.bench.engine.training_step import TrainingError, TrainingStep
from fsodbench.data.sampling.episodes import Episodes
from fsodbench.methods.contract import FewShotDetector
from fsodbench.methods.seeding import seed_global_rng
from fsodbench.methods.stages import Stage

REVISION = 2  # Of episodes and of this loop.
_GPU_READ_INTERVAL = 50  # Steps between reads of the losses, each of which waits for the device.


def train_model(
    model: FewShotDetector,
    stage: Stage,
    episodes: Episodes,
    loader: Loader,
    progress: ProgressCallback = ignore_progress,
    checkpoint: Path | None = None,
) -> list[float]:
    """Train in place and return each step's loss.

    With `checkpoint`, training saves its state there periodically, and resumes from it. The step index
    determines the learning rate and every random draw, so neither is saved.
    In a process group, the ranks divide each batch's queries and all see its supports.
    """
    if not stage.steps:
        return []
    runtime = loader.runtime
    step = TrainingStep(model, stage, runtime)
    losses = (
        restore_checkpoint(checkpoint, model, step.optimiser) if checkpoint and checkpoint.exists() else []
    )
    step.index += len(losses)
    is_distributed = distributed.is_initialized()
    rank, rank_count = (distributed.get_rank(), distributed.get_world_size()) if is_distributed else (0, 1)
    description = f"Training {type(model).__name__}"
    run_step = GraphCache(step, model, description, is_enabled=runtime.uses_graphs and not is_distributed)
    read_interval = 1 if runtime.device == "cpu" else _GPU_READ_INTERVAL
    checkpoint_interval = get_checkpoint_interval()
    saved_at = time.monotonic()
    uses_global_rng = True  # Until the first step shows otherwise.

    first_index = len(losses)
    indices = range(first_index, stage.steps)
    try:
        for index, batch in zip(
            indices, loader.iterate_batches(episodes, indices, slice(rank, None, rank_count)), strict=True
        ):
            batch = replace(batch, step=0)  # `step` sets it on the device.
            if uses_global_rng:
                with seed_global_rng(int(batch.targets.seeds[0]), runtime.device) as was_used:
                    run_step(batch)
                    uses_global_rng = was_used() or index > first_index
                if uses_global_rng:
                    run_step.disable_capture("it draws from PyTorch's global random number generator")
            else:
                run_step(batch)
            if (index + 1) % read_interval and index + 1 < stage.steps:
                continue
            losses += _read_losses(step, range(len(losses), index + 1), episodes)
            progress(index + 1, stage.steps)
            if checkpoint and rank == 0 and time.monotonic() - saved_at >= checkpoint_interval:
                save_checkpoint(checkpoint, model, step.optimiser, losses)
                saved_at = time.monotonic()
    finally:
        run_step.release_graphs()
    model.eval().zero_grad()
    return losses


def _read_losses(step: TrainingStep, indices: range, episodes: Episodes) -> list[float]:
    """Raises `TrainingError` for the first of these steps whose loss or gradient is not finite."""
    rows = step.history[indices.start : indices.stop].tolist()
    for index, (loss, norm, failed_terms) in zip(indices, rows, strict=True):
        if not math.isfinite(loss + norm):
            names = [name for bit, name in enumerate(step.term_names) if int(failed_terms) >> bit & 1]
            quantity = f"loss ({', '.join(names)})" if names else "gradient"
            images = ", ".join(query.view.image.name for query in episodes[index].queries)
            raise TrainingError(
                f"The {quantity} is not finite at step {index + 1}, on {images}. "
                "Check those images, or lower `lr`."
            )
    return [loss for loss, _, _ in rows]
