"""Training losses as TensorBoard events, one TensorBoard run for each training."""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fsodbench.bench.jobs.job import CHECKPOINT, Job
from fsodbench.bench.jobs.tasks import LOSSES
from fsodbench.errors import UserError
from fsodbench.store import Store
from fsodbench.store_files import list_entries


class EventWriter:
    """Losses are read from the store, so those of any worker or node appear at each checkpoint."""

    def __init__(self, output_directory: Path, store: Store) -> None:
        if not find_spec("tensorboard"):
            raise UserError('--tensorboard needs TensorBoard: pip install "fsodbench[tensorboard]".')
        self._output_directory = output_directory
        self._store = store
        self._written_step_counts: dict[str, int] = {}
        self._checkpoint_times_ns: dict[str, int] = {}

    def write_running_losses(self, job: Job) -> None:
        path = self._store.get_work_directory(job.key) / CHECKPOINT
        with suppress(FileNotFoundError, SafetensorError):
            if (modified_ns := path.stat().st_mtime_ns) != self._checkpoint_times_ns.get(job.key):
                self._checkpoint_times_ns[job.key] = modified_ns
                with safe_open(path, "pt") as file:
                    self._write_events(job, json.loads(file.metadata()["fsodbench"])["losses"])

    def write_finished_losses(self, job: Job) -> None:
        if job.kind in ("base", "finetune"):
            self._write_events(
                job, json.loads((self._store.get_job_directory(job.key) / LOSSES).read_bytes())
            )

    def _write_events(self, job: Job, losses: list[float]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        name = re.sub(r"[^\w=.,\[\] -]", "_", job.name)[:120]
        directory = self._output_directory / f"{name} ({job.key[:6]})"
        if (
            job.key not in self._written_step_counts
        ):  # All steps are written again, which would duplicate earlier events.
            for path in list_entries(directory, r"events\.out\.tfevents\.\d+\..+\.\d+\.\d+"):
                path.unlink(missing_ok=True)
        with SummaryWriter(directory) as writer:
            for step in range(self._written_step_counts.get(job.key, 0), len(losses)):
                writer.add_scalar(f"loss/{job.kind}", losses[step], step + 1)
        self._written_step_counts[job.key] = len(losses)
