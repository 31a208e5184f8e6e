"""Job progress on standard error: bars on a terminal, and a line for each job."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    Task,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from fsodbench.bench.jobs.job import Job, JobOutcome, read_progress
from fsodbench.bench.monitoring.events import EventWriter
from fsodbench.bench.monitoring.status import estimate_remaining_seconds
from fsodbench.store import Store


class _RemainingTimeColumn(TimeRemainingColumn):
    """Shows a task's field `remaining` if it has one, and otherwise rich's estimate from its speed."""

    def render(self, task: Task) -> Text:
        return Text(task.fields["remaining"]) if "remaining" in task.fields else super().render(task)


def create_progress_display(quiet: bool) -> Progress:
    console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        _RemainingTimeColumn(),
    )
    is_hidden = quiet or not console.is_terminal
    return Progress(*columns, console=console, transient=True, speed_estimate_period=900, disable=is_hidden)


@contextmanager
def show_progress(display: Progress, description: str) -> Iterator[Callable[[float, int], None]]:
    """A bar, and the callback that updates it with the completed and the total units of work."""
    task = display.add_task(description, total=1)
    try:
        yield lambda completed, total: display.update(task, completed=completed / total)
    finally:
        display.remove_task(task)


def _format_remaining_time(seconds: float | None) -> str:
    return "" if seconds is None else f"about {timedelta(seconds=round(seconds))} left"


class JobTracker:
    """One bar for the study and one for each running job. `jobs` come parents first."""

    def __init__(
        self,
        jobs: Sequence[Job],
        store: Store,
        workers: int,
        progress: Progress,
        write_results: Callable[[set[str]], None],
        events: EventWriter | None,
    ) -> None:
        self.pending_keys = {job.key for job in jobs}  # Neither ended, nor blocked by a failure.
        self.unfinished_keys = set(self.pending_keys)
        self.failures: dict[str, str] = {}
        self.jobs_run = 0
        self.print_message = progress.console.print
        self._jobs = jobs
        self._store = store
        self._workers = workers
        self._progress = progress
        self._write_results = write_results
        self._events = events
        self._lock = threading.Lock()
        self._overall_task = progress.add_task(
            "all jobs", total=sum(job.weight for job in jobs), remaining=""
        )
        self._running: dict[str, tuple[Job, TaskID]] = {}

    def mark_started(self, job: Job) -> None:
        with self._lock:
            if job.key not in self._running:
                self._running[job.key] = job, self._progress.add_task(job.name, total=1)

    def mark_ended(self, job: Job, outcome: JobOutcome, reason: str = "") -> None:
        if outcome == "busy":
            return
        with self._lock:
            if job.key in self._running:
                self._progress.remove_task(self._running.pop(job.key)[1])
            self.pending_keys.discard(job.key)
            self.jobs_run += outcome != "cached"
            if outcome == "failed":
                self.failures[job.name] = reason
                blocked_keys = {job.key}
                for other in self._jobs:
                    if not blocked_keys.isdisjoint(other.parents):
                        blocked_keys.add(other.key)
                self.pending_keys -= blocked_keys
            else:
                self.unfinished_keys.discard(job.key)
                if self._events:
                    self._events.write_finished_losses(job)
            descriptions = {"cached": "done by another process", "failed": "failed; see `fsodbench status`"}
            summary = "; ".join(filter(None, [descriptions.get(outcome, "done"), self._refresh_bars()]))
        self.print_message(
            f"[{len(self._jobs) - len(self.pending_keys)}/{len(self._jobs)}] {job.name}: {summary}"
        )

    def flush_results(self) -> None:
        """Write the results of finished jobs. Called after the ready jobs have been submitted."""
        self._write_results(self.unfinished_keys)

    def _refresh_bars(self) -> str:
        """Update the bars from the jobs' progress files; returns the formatted remaining time."""
        completed_weight = sum(job.weight for job in self._jobs if job.key not in self.pending_keys)
        for key, (job, task) in self._running.items():
            if progress_state := read_progress(self._store, key):
                self._progress.update(task, completed=progress_state.done / progress_state.total)
                completed_weight += job.weight * progress_state.done / progress_state.total
        remaining_text = _format_remaining_time(
            estimate_remaining_seconds(self._jobs, self.pending_keys, self._store, self._workers) or None
        )
        self._progress.update(self._overall_task, completed=completed_weight, remaining=remaining_text)
        return remaining_text

    @contextmanager
    def monitor_jobs(self) -> Iterator[None]:
        stop_event = threading.Event()

        def poll_jobs() -> None:
            while not stop_event.wait(1.0):
                with self._lock, suppress(OSError):  # The jobs report the same error.
                    if not self._progress.disable:
                        self._refresh_bars()
                    for job, _ in self._running.values():
                        if self._events:
                            self._events.write_running_losses(job)

        thread = threading.Thread(target=poll_jobs, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
