"""The runner's GPU code paths, on a CPU: padded sizes, input workers, batched prediction and job groups.

To the runner, the device `cpu:0` is not a CPU. Streams are mocked, and nothing is captured.
"""

from functools import partial
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from runner_cases import read_job_records, run_study
from tiny import write_study

import fsodbench
from fsodbench.bench.engine import runtime
from fsodbench.bench.engine.inputs import loading
from fsodbench.bench.engine.inputs.prefetch import prefetch_results
from fsodbench.bench.engine.inputs.resident_features import get_resident_features
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.stages import initialise_weights, train_stage
from fsodbench.bench.execution import scheduler
from fsodbench.bench.execution.workers import WorkerConfig
from fsodbench.bench.jobs import tasks
from fsodbench.bench.planning.plan import plan_study
from fsodbench.data.names import find_class
from fsodbench.errors import UserError
from fsodbench.methods.state import get_model_state

CPU = Runtime("cpu", "fp32")
SIMULATED_GPU = Runtime("cpu:0", "fp32")


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    for name in ("Stream", "set_stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    monkeypatch.setattr(
        import_module("torch.optim.adam"), "_get_capturable_supported_devices", lambda **_: ["cpu"]
    )
    monkeypatch.setattr(runtime, "_get_gpu_name", lambda device: "A GPU")
    monkeypatch.setattr(loading, "_count_workers", lambda: 2)
    get_resident_features.cache_clear()


def run_on_simulated_gpu(study, monkeypatch):
    """Returns the outcome, and the size of each group of jobs."""
    monkeypatch.setattr(runtime, "resolve_device", lambda device: (SIMULATED_GPU.device, ""))
    monkeypatch.setattr(WorkerConfig, "group_size", 4)
    monkeypatch.setattr(scheduler, "_run_group", run_group := Mock(wraps=scheduler._run_group))
    return run_study(study)[1], [len(call.args[0]) for call in run_group.call_args_list]


def test_workers_return_results_in_order_and_raise_user_errors_unchanged():
    sizes = [*range(8), 2**20]  # The last tensor is passed as shared memory.
    for size, tensor in zip(sizes, prefetch_results(torch.arange, sizes, 2), strict=True):
        assert torch.equal(tensor, torch.arange(size))
    with pytest.raises(UserError) as error:
        list(prefetch_results(partial(find_class, classes=("cat",)), ["cat"] * 7 + ["dog"], 2))
    assert "dog" in str(error.value)
    assert "Traceback" not in str(error.value)


@pytest.mark.parametrize("method", ["ffa", "xqsa", "proto_rcnn"])
def test_batched_prediction_and_prefetched_training_match_the_cpu_path(method, tmp_path):
    study = write_study(tmp_path / "a.toml", methods=[method], settings={"tiny": {"base": {"steps": 130}}})
    jobs = next(iter(plan_study(study).runs.values()))
    base, finetune = (job.task.spec for job in jobs.trainings)
    weights = initialise_weights(base, CPU)
    saved, losses = train_stage(base, weights, SIMULATED_GPU)
    assert len(losses) == 130
    assert np.mean(losses[-20:]) < np.mean(losses[:20])
    saved, _ = train_stage(finetune, get_model_state(saved.model), SIMULATED_GPU)

    task = jobs.predict.task
    actual, expected = (
        task.spec.create_predictor(get_model_state(saved.model), device, use_cache=False)[0].predict(
            task.unlabelled
        )
        for device in (SIMULATED_GPU, CPU)
    )
    for image in range(len(task.unlabelled.images)):
        best_scores = [x.score[x.image == image][:3] for x in (actual, expected)]
        assert len(best_scores[1])
        np.testing.assert_allclose(*best_scores, rtol=0.02)


def test_grouped_jobs_have_their_own_results(tmp_path, home, monkeypatch):
    study = write_study(tmp_path / "a.toml", methods=["ffa", "xqsa"], seeds=[0, 1])
    outcome, group_sizes = run_on_simulated_gpu(study, monkeypatch)
    assert not outcome.failures
    assert max(group_sizes) == 4
    assert sum(group_sizes) == len(read_job_records(home)) == outcome.jobs_run
    assert len(fsodbench.load_results(outcome.folder)[["method", "seed"]].drop_duplicates()) == 4


def test_a_job_that_fails_in_a_group_is_retried_alone(tmp_path, monkeypatch):
    errors = [torch.OutOfMemoryError("CUDA out of memory")]

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return train_stage(*arguments)

    monkeypatch.setattr(tasks, "train_stage", fail_once)
    outcome, group_sizes = run_on_simulated_gpu(
        write_study(tmp_path / "a.toml", methods=["ffa", "xqsa"]), monkeypatch
    )
    assert not errors
    assert not outcome.failures
    assert sum(group_sizes) == outcome.jobs_run + 1
