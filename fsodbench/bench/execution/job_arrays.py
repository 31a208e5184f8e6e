"""Submitting job arrays within a cluster's limits on submitted jobs and on the size of an array."""

import getpass
import io
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from fsodbench.bench.config.cluster import run_slurm_command
from fsodbench.bench.config.sbatch import unset_option_variables
from fsodbench.errors import UserError

MAX_REQUEUES = 100
_DEFAULT_MAX_ARRAY_SIZE = 1000
# sbatch's closing "Job violates accounting/QOS policy" also covers permanent errors, such as too long a time
# limit. Only the reason before it identifies a submit limit of a QOS, an association or the controller.
_SUBMIT_LIMIT = re.compile(r"\w*(?:Max|Grp)SubmitJob\w*|MaxJobCount|Resource temporarily unavailable")
_PER_USER_LIMITS = ("QOSMaxSubmitJobPerUserLimit", "AssocMaxSubmitJobLimit")
_ARRAY_TOO_LARGE = "Invalid job array specification"
_MAX_IDLE_REJECTIONS = 3
_STALE_FILE_SECONDS = 60


class ArraySubmitter:
    """`log_directory` is passed to submitit, and `print_message` prints a line for the user."""

    def __init__(self, log_directory: Path, print_message: Callable[[str], None]) -> None:
        self.job_ids: list[str] = []  # Of every task submitted so far.
        self._log_directory = log_directory
        self._print_message = print_message
        self._array_size = self._max_array_size = _DEFAULT_MAX_ARRAY_SIZE
        self._idle_rejection_count = 0
        self._has_reported_limit = False

    def submit_tasks(
        self, tasks: Sequence[Callable[[], None]], parameters: Mapping[str, Any]
    ) -> Iterator[list[str]]:
        """Submit `tasks` in order, and yield the job ids of each array. Stops early at a submit limit.

        The limits are not readable on every cluster, so the array size halves on rejection, else doubles.
        """
        from submitit import SlurmExecutor
        from submitit.core.utils import FailedJobError

        executor = SlurmExecutor(self._log_directory, max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(**parameters)
        while array := tasks[: self._array_size]:
            try:
                # submitit prints sbatch's errors besides raising them.
                with unset_option_variables(), redirect_stderr(io.StringIO()):
                    job_ids = [job.job_id for job in executor.submit_array(array)]
            except FailedJobError as error:
                limit = _SUBMIT_LIMIT.search(str(error))
                if limit and len(array) == 1:
                    self._handle_full_queue(limit[0])
                    return
                if not limit:
                    if len(array) == 1 or _ARRAY_TOO_LARGE not in str(error):
                        raise UserError(f"SLURM rejected the job: {str(error).strip()}") from None
                    self._max_array_size = len(array) // 2
                self._array_size = len(array) // 2
                continue
            self.job_ids += job_ids
            self._array_size = min(2 * self._array_size, self._max_array_size)
            self._idle_rejection_count = 0
            tasks = tasks[len(array) :]
            yield job_ids

    def _handle_full_queue(self, limit: str) -> None:
        self._array_size = 1
        is_idle = False
        with suppress(UserError):  # A busy controller may not respond.
            user_jobs = run_slurm_command(
                "squeue", "--noheader", "--all", "--format=%i", "--user", getpass.getuser()
            )
            is_idle = limit in _PER_USER_LIMITS and not user_jobs.strip()
        self._idle_rejection_count = self._idle_rejection_count + 1 if is_idle else 0
        if self._idle_rejection_count >= _MAX_IDLE_REJECTIONS:
            raise UserError(
                f"SLURM rejects a single job ({limit}) although you have none queued. "
                "Choose another account, QOS or partition with --sbatch."
            )
        if not self._has_reported_limit:
            self._has_reported_limit = True
            self._print_message(
                f"SLURM's submit limit is reached ({limit}); the other tasks follow as jobs finish."
            )
        self._remove_rejected_files()

    def _remove_rejected_files(self) -> None:
        """submitit leaves the temporary files of a rejected submission, and rejections can recur for days."""
        for pattern in ("[0-9a-f]" * 32 + ".pkl", ".submission_file_*.sh"):
            for path in self._log_directory.glob(pattern):
                with suppress(OSError):
                    if time.time() - path.stat().st_mtime > _STALE_FILE_SECONDS:
                        path.unlink()
