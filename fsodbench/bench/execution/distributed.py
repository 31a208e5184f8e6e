"""One base training across several GPUs of a machine, or CPU processes, with torchrun and DDP.

The ranks rendezvous through files in a private directory and communicate over the loopback interface, so
nothing listens on the network. `train_model` divides each batch among them.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock
from torch import distributed

from fsodbench.bench.engine.processes import exit_after_event
from fsodbench.bench.engine.runtime import count_usable_cores
from fsodbench.bench.execution.workers import prepare_process, require_positive
from fsodbench.bench.jobs.failures import KILLED_MESSAGE, explain_error
from fsodbench.bench.jobs.job import Context, Job, Task
from fsodbench.bench.planning.plan import Plan
from fsodbench.errors import UserError
from fsodbench.methods.plugins.loader import PluginSnapshot
from fsodbench.standalone.devices import list_usable_gpus
from fsodbench.store import make_key

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def validate_ranks(plan: Plan, ranks: int) -> None:
    require_positive(ranks=ranks)
    if ranks > 1 and plan.runtime.device != "cpu" and not plan.request.cluster:
        gpu_count = len(plan.runtime.list_devices())
        if ranks > gpu_count:
            raise UserError(
                f"--ranks {ranks} needs as many GPUs, and --device {plan.runtime.device} has {gpu_count}."
            )
    for label in dict.fromkeys(run.method for run in plan.runs):
        for stage in [
            spec.schedule for spec in plan.variants[label].settings.list_stages() if spec.data == "base"
        ]:
            if (batch := min(stage.batch, (stage.closeups or stage).batch)) < ranks:
                raise UserError(f"{label}'s base batch of {batch} cannot be divided among {ranks} ranks.")


def distribute_job(job: Job, ranks: int, threads: int | None, plugins: PluginSnapshot) -> Job:
    """`job` with its task run by `ranks` processes. The key is kept: results are equal within rounding."""
    if job.kind != "base" or ranks == 1 or not job.units:
        return job
    task = _DistributedTask(job.task, ranks, threads or max(1, count_usable_cores() // ranks), plugins)
    return replace(job, task=task, runs_alone=True, timing_key=make_key(job.timing_key, ranks))


@dataclass(frozen=True)
class _DistributedTask(Task):
    task: Task
    ranks: int
    threads: int
    plugins: PluginSnapshot

    def __call__(self, context: Context) -> None:
        _launch_ranks(self.task, self.ranks, self.threads, self.plugins, context)


def _launch_ranks(task: Task, ranks: int, threads: int, plugins: PluginSnapshot, context: Context) -> None:
    with tempfile.TemporaryDirectory(prefix="fsodbench-") as name, FileLock(Path(name) / "launcher"):
        directory = Path(name)
        (directory / "task").write_bytes(pickle.dumps((task, context, threads, plugins)))
        command = [
            *(
                sys.executable,
                "-m",
                "torch.distributed.run",
                f"--nproc-per-node={ranks}",
                "--local-addr=127.0.0.1",
            ),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={directory / 'agent'}"),
            *(f"--log-dir={directory}", "--module", __name__, name),
        ]
        environment = {
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK),
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # That store would listen on every interface.
            "OMP_NUM_THREADS": str(threads),
        }
        log_path = context.work_directory / "ranks.log"
        with log_path.open("wb") as file:
            process = subprocess.run(
                command, env=os.environ | environment, stdout=file, stderr=file, check=False
            )
        if process.returncode:
            if (directory / "error").exists():
                raise pickle.loads((directory / "error").read_bytes())
            hint = f" {KILLED_MESSAGE}" if b"SIGKILL" in log_path.read_bytes() else ""
            raise UserError(f"A rank exited with an error; see {log_path}.{hint}")


def _run_rank(directory: Path) -> None:
    exit_after_event(FileLock(directory / "launcher").acquire)
    task, context, threads, plugins = pickle.loads((directory / "task").read_bytes())
    rank = int(os.environ["RANK"])
    is_on_cpu = context.runtime.device == "cpu"
    if not is_on_cpu:
        context = replace(context, runtime=replace(context.runtime, device=list_usable_gpus()[rank]))
    if rank:  # Every rank ends with the same model, and that of rank 0 is kept.
        context = replace(context, output_directory=directory / f"out{rank}", reports_progress=False)
    prepare_process(context.runtime, threads, plugins)
    rendezvous_uri = (directory / "ranks").as_uri()
    distributed.init_process_group(
        "gloo" if is_on_cpu else "nccl", rendezvous_uri, rank=rank, world_size=int(os.environ["WORLD_SIZE"])
    )
    try:
        task(context)
    except Exception as error:
        # The first error is the cause; the other ranks fail with connection errors.
        reported_error = (
            error if explain_error(error) else RuntimeError(f"{type(error).__name__} in rank {rank}: {error}")
        )
        reported_error.add_note(traceback.format_exc())
        with FileLock(directory / "errors"):
            if not (directory / "error").exists():
                (directory / "error").write_bytes(pickle.dumps(reported_error))
        raise
    distributed.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
