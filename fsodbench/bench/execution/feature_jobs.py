"""Precomputing the frozen features of a study's jobs on its workers."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from rich.progress import Progress

from fsodbench.bench.engine.inputs.loading import ModelInput
from fsodbench.bench.engine.inputs.precompute import (
    list_missing_inputs,
    precompute_features,
    split_chunks,
)
from fsodbench.bench.execution.workers import WorkerPool
from fsodbench.bench.jobs.failures import KILLED_MESSAGE
from fsodbench.bench.jobs.job import Job
from fsodbench.bench.planning.plan import Plan
from fsodbench.errors import UserError
from fsodbench.methods.backbones.trunk import TrunkIdentity
from fsodbench.store import Store, make_key

_CPU_CHUNK_SIZE = 32
_GPU_CHUNK_SIZE = 8192  # Each chunk starts its own `DataLoader` workers.


def collect_job_inputs(plan: Plan, jobs: Sequence[Job]) -> dict[TrunkIdentity, set[ModelInput]]:
    """What `jobs` will read from the feature cache, by frozen trunk."""
    tasks = {(plan.variants[job.label].trunk, job.inputs_id): job.task for job in jobs}
    inputs: dict[TrunkIdentity, set[ModelInput]] = defaultdict(set)
    for (identity, inputs_id), task in tasks.items():
        if identity and inputs_id:
            inputs[identity].update(task.list_inputs())
    return inputs


def precompute_job_features(plan: Plan, jobs: Sequence[Job], pool: WorkerPool, progress: Progress) -> None:
    """Compute the features that `jobs` will read and the cache lacks, until the cache is full."""
    for identity, inputs in collect_job_inputs(plan, jobs).items():
        # Another run may be computing the same features. One on other data must not wait for this one.
        lock_key = make_key(str(identity), str(plan.data.directory))
        if Store().is_locked(lock_key):
            progress.console.print("Waiting for another run, which is computing frozen features of this data")
        with Store().get_lock(lock_key):
            if missing := list_missing_inputs(identity, inputs, plan.runtime):
                progress.console.print(f"Computing the frozen features of {len(missing):,} images and crops")
                _distribute_chunks(identity, missing, pool, progress)


def _distribute_chunks(
    identity: TrunkIdentity, inputs: list[ModelInput], pool: WorkerPool, progress: Progress
) -> None:
    task = progress.add_task("frozen features", total=len(inputs))
    chunks = split_chunks(
        inputs, _CPU_CHUNK_SIZE if pool.config.runtimes[0].device == "cpu" else _GPU_CHUNK_SIZE
    )
    while chunks or pool.running:
        while chunks and pool.idle_count:
            pool.submit_call(len(chunks[-1]), partial(precompute_features, identity, chunks.pop()))
        for input_count, has_capacity in pool.collect_results():
            if has_capacity is None:
                raise UserError(f"The frozen features could not be computed. {KILLED_MESSAGE}")
            if not has_capacity and chunks:
                chunks.clear()
                progress.console.print(
                    "The feature cache is full, so the rest are computed each time they are needed. "
                    "Raise FSODBENCH_CACHE_GB, or free some disk space, to train faster."
                )
            progress.advance(task, input_count)
    progress.remove_task(task)
