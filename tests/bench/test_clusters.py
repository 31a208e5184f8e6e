"""Distributed and SLURM runs give the results of a single process."""

import json
import signal
import subprocess

import pytest
import torch
from runner_cases import COMMAND, read_job_records, read_outputs, run_study, wait_until, write_scene_study
from slurm_cluster import start_slurm_cluster

from fsodbench.bench.jobs.job import CHECKPOINT
from fsodbench.methods.io.tensor_file import read_tensors
from fsodbench.store import Store


@pytest.mark.parametrize(
    ("method", "batch"),
    [("ffa", 4), *(pytest.param(x, 3, marks=pytest.mark.slow) for x in ("xqsa", "scalemix", "proto_rcnn"))],
)
def test_two_ranks_match_one_process_at_the_same_total_batch(
    scene_data, tmp_path, monkeypatch, method, batch
):
    base = {"steps": 5, "batch": batch, "optimiser": "sgd", "lr": 0.02}
    study = write_scene_study(tmp_path, scene_data, methods=[method], settings={"tiny": {"base": base}})
    trained = []
    for ranks in (1, 2):
        monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / f"home{ranks}"))
        plan, outcome = run_study(study, tmp_path / f"out{ranks}", ranks=ranks)
        assert not outcome.failures
        directory = Store().get_job_directory(next(iter(plan.runs.values())).trainings[0].key)
        trained.append(
            (
                json.loads((directory / "losses.json").read_bytes()),
                read_tensors(directory / "model.safetensors")[0],
            )
        )
    (losses, weights), (distributed_losses, distributed_weights) = trained
    assert distributed_losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(distributed_weights, weights, rtol=1e-4, atol=1e-6)
    assert any(
        not torch.equal(x, weights[name]) for name, x in distributed_weights.items()
    )  # Rounding differs.


@pytest.mark.slow
def test_slurm_run_recovers_from_cancellation_requeue_and_killed_submitter(
    scene_data, tmp_path, tmp_path_factory, home, monkeypatch
):
    pytest.importorskip("submitit")
    monkeypatch.setenv("FSODBENCH_CHECKPOINT_SECONDS", "0.2")
    # submitit ignores SIGTERM, so base training must outlast `KillWait` for a cancellation to interrupt it.
    study = write_scene_study(tmp_path, scene_data, methods=["ffa", "xqsa"], seeds=[0, 1], steps=(500, 10))
    command = [*COMMAND, "run", study, "--out", tmp_path / "slurm", "--threads", "1", "--precision", "fp32"]
    command += ["--slurm", "--sbatch", "partition=main", "--sbatch", "time=30"]
    with start_slurm_cluster(cluster_directory := tmp_path_factory.mktemp("slurm")) as command_prefix:
        rejected_process = subprocess.run(
            [
                *command_prefix,
                *command,
                "--sbatch",
                "account=a b",
                "--sbatch",
                "partition=none",
                "--device",
                "cpu",
            ],
            capture_output=True,
            text=True,
        )
        assert (
            rejected_process.returncode == 2
            and "SLURM rejected" in rejected_process.stderr
            and "Traceback" not in rejected_process.stderr
        )

        def find_checkpointed_task(excluded_id=None):
            """The id of a task whose base training has saved a checkpoint."""
            directories = (path.parent for path in home.glob(f"work/*/{CHECKPOINT}"))
            slurm_job_ids = {
                json.loads(path.read_bytes())["ticket"]
                for directory in directories
                for path in directory.glob("slurm.json")
            }
            return min(slurm_job_ids - {excluded_id}, default=None)

        with subprocess.Popen([*command_prefix, *command]) as first_process:
            try:
                cancelled_id = wait_until(find_checkpointed_task, 600)
                subprocess.run([*command_prefix, "scancel", cancelled_id], check=True)
                requeued_id = wait_until(lambda: find_checkpointed_task(excluded_id=cancelled_id), 600)
                # SLURM sends this signal before the time limit.
                subprocess.run([*command_prefix, "scancel", "--signal=USR2", requeued_id], check=True)
                wait_until(lambda: read_job_records(home), 900)
            finally:
                first_process.send_signal(signal.SIGKILL)
        assert subprocess.run([*command_prefix, *command], timeout=1800).returncode == 0
        completion_log = (cluster_directory / "ended.txt").read_text()

    logs = [path.read_text() for path in home.glob("slurm/*/*.out")]
    assert "JobState=CANCELLED" in completion_log and any("Requeued job" in log for log in logs)
    # The feature task, two base trainings and four runs each complete once.
    assert completion_log.count("JobState=COMPLETED") == 1 + 2 + 4, completion_log
    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "local-home"))
    run_study(study, tmp_path / "local")
    assert read_outputs(tmp_path / "slurm") == read_outputs(tmp_path / "local")
